"""A checked config: what `up` hands to the owner."""

from typing import Annotated

from msgspec import Meta, Struct

from durafold.supervisor import layout
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.instance.plan import InstancesPlan
from durafold.supervisor.job.config import JobsConfig
from durafold.supervisor.output.config import OutputPlan
from durafold.supervisor.process.specs import Bounds, Spec
from durafold.supervisor.process.vocabulary import Policy
from durafold.supervisor.proxy.config import ProxyConfig
from durafold.supervisor.release.config import ReleasePlan

# A name is also a folder. '#', ':' and '@' are kept for the names that durafold makes from it.
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}\Z"
MOST_PROCESSES = 2000
"""Replicas count."""


class Settings(Struct, frozen=True):
    """What an owner is started with. Changing any of it takes a new owner."""

    control_path: str = layout.CONTROL_SOCKET
    """Relative to the data folder if it is inside, so that the folder can be moved."""
    control_mode: int = 0o600
    history_limit: int | None = None
    jobs: JobsConfig = JobsConfig()
    containment: Containment = Containment()
    control_uid: int = -1
    control_gid: int = -1
    replace_timeout: float = 10.0
    config_digest: str = ""
    """Of the whole plan. `up` adds it, since it takes the data folder's key."""
    bounds: Bounds = Bounds()
    has_alerts: bool = False


class Service(Struct, frozen=True):
    spec: Spec
    policy: Policy
    errands: dict[str, Spec] = {}
    """What its probes and hooks run or reach. `policy` has these keys where digests belong."""


class Receiver(Struct, frozen=True):
    """An `[alert.NAME]`. It is here so that an owner without one imports nothing of alerts."""

    on: tuple[str, ...]
    spec: Spec
    """Its command, if it has one, and its variables."""
    webhook: str | None = None
    headers: dict[str, str] = {}
    """As written, like the address: `${NAME}` is filled in at each delivery."""
    timeout: float = 10.0
    output: bool = True


class Plan(Struct, frozen=True):
    settings: Settings
    services: dict[Annotated[str, Meta(pattern=NAME_PATTERN)], Service]
    output: OutputPlan = OutputPlan()
    releases: ReleasePlan = ReleasePlan()
    proxy: ProxyConfig = ProxyConfig()
    instances: InstancesPlan = InstancesPlan()
    alerts: dict[str, Receiver] = {}

    @property
    def process_count(self) -> int:
        """Replicas count."""
        return sum(it.policy.replicas or 1 for it in self.services.values())


class Config(Struct, frozen=True):
    data_dir: str
    plan: Plan
    warnings: tuple[str, ...] = ()
