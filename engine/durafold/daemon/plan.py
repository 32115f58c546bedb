"""A checked config: what `up` hands to the owner."""

from typing import Annotated

from msgspec import Meta, Struct

from durafold.machines.process.vocabulary import Policy
from durafold.system import layout
from durafold.system.specs import Spec

# A name is also a folder. '#' and '@' are kept for the names that durafold makes from it.
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}\Z"


class Settings(Struct, frozen=True):
    """What an owner is started with. Changing any of it takes a new owner."""

    control_path: str = layout.CONTROL_SOCKET
    """Relative to the data folder if it is inside, so that the folder can be moved."""
    control_mode: int = 0o600
    history_limit: int | None = None


class Service(Struct, frozen=True):
    spec: Spec
    policy: Policy


class Plan(Struct, frozen=True):
    settings: Settings
    services: dict[Annotated[str, Meta(pattern=NAME_PATTERN)], Service]


class Config(Struct, frozen=True):
    data_dir: str
    plan: Plan
