"""The instances of a checked config."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from durafold.supervisor.instance.state import Staging
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Policy

LONGEST_HOST = 200
MOST_INSTANCES = 4000
_LABEL = r"[a-z0-9](?:[a-z0-9_-]{0,61}[a-z0-9])?"
HOST_PATTERN = rf"^(?!moves\Z){_LABEL}(?:\.{_LABEL})*\Z"
"""A host is also a folder in its store, where `moves` is taken."""

Host = Annotated[str, Meta(pattern=HOST_PATTERN, max_length=LONGEST_HOST)]


def canonical(host: str) -> str:
    return host.lower().removesuffix(".")


class InstancePlan(Struct, frozen=True, omit_defaults=True):
    spec: Spec
    """Without the host and its paths, so that a thousand instances can share one file."""
    policy: Policy
    errands: dict[str, Spec] = {}
    idle_timeout: float | None = 300.0
    store: str | None = None
    staging: Staging = "promote"
    replica_timeout: float = 120.0


class Shared(Struct, frozen=True):
    """What the config says of any instance, and so of those that are added at run time."""

    folder: str
    """The config's."""
    document: dict[str, Any]
    """Those of its keys that concern an instance, as they are written."""
    routed: tuple[str, ...] = ()
    """The hosts that its processes' routes name. An instance would take all their requests."""


class InstancesPlan(Struct, frozen=True):
    hosts: Annotated[dict[Host, InstancePlan], Meta(max_length=MOST_INSTANCES)] = {}
    tools: Spec | None = None
    """The path of Litestream and the keys for S3, as `up` found them."""
    shared: Shared | None = None
