"""What a client may send over the control socket."""

from typing import Annotated, get_args

from msgspec import Meta, Struct

from durafold.os.surroundings import Surroundings
from durafold.supervisor.config.plan import MOST_PROCESSES, Plan
from durafold.supervisor.instance import requests
from durafold.supervisor.job import operations as jobs
from durafold.supervisor.one_off import requests as one_off_requests
from durafold.supervisor.process.state import Foreigner
from durafold.supervisor.proxy.requests import MaintenanceRequest
from durafold.supervisor.release import requests as release_requests

_Id = Annotated[str, Meta(min_length=1, max_length=200)]


class _Request(Struct, tag_field="command", forbid_unknown_fields=True):
    pass


class PingRequest(_Request, tag="ping"):
    pass


class StatusRequest(_Request, tag="status"):
    pass


class UpRequest(_Request, tag="up"):
    id: _Id
    plan: Plan
    surroundings: Surroundings | None = None
    """With `--update-env`: what children are to get from now on."""
    only: tuple[str, ...] = ()
    """If there are any, it starts just these and what they come after."""
    for_deploy: bool = False
    """A deploy is to follow, so nothing starts that has not run here before."""


class DownRequest(_Request, tag="down"):
    keep: bool = False
    """What `stop` and `scale` said still holds at the next `up`."""


class ProcessRequest(_Request):
    name: str
    id: _Id | None = None


NO_NAME = "-"
"""The `name` of a request that has none. No process can be called that."""


class _ForSeveral(ProcessRequest):
    """It has one of `name`, `names` and `all`."""

    name: str = NO_NAME
    names: Annotated[tuple[str, ...], Meta(max_length=MOST_PROCESSES)] = ()
    all: bool = False


class StartRequest(_ForSeveral, tag="start"):
    later: bool = False
    """A scheduled task's schedule is resumed, and it is not run now."""


class StopRequest(_ForSeveral, tag="stop"):
    pass


class RestartRequest(_ForSeveral, tag="restart"):
    pass


class SignalRequest(_ForSeveral, tag="signal", kw_only=True):
    signal: str


class ScaleRequest(ProcessRequest, tag="scale", kw_only=True):
    replicas: Annotated[int, Meta(ge=0, le=MOST_PROCESSES)]


class AdoptRequest(ProcessRequest, tag="adopt", kw_only=True):
    plan: Plan
    process: Foreigner


class MeterRequest(_Request, tag="meter"):
    pass


class PreflightRequest(_Request, tag="preflight"):
    name: str | None = None


class AlertTestRequest(_Request, tag="alert.test"):
    name: str | None = None


Request = (
    (PingRequest | StatusRequest | UpRequest | DownRequest)
    | (StartRequest | StopRequest | RestartRequest | SignalRequest | ScaleRequest | AdoptRequest)
    | (MeterRequest | AlertTestRequest | PreflightRequest | MaintenanceRequest | jobs.Request)
    | (release_requests.Request | requests.Request | one_off_requests.Request)
)
COMMANDS: tuple[str, ...] = tuple(it.__struct_config__.tag for it in get_args(Request))
