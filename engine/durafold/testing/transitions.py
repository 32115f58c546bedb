"""The unit of which an exploration's result is made."""

from typing import Any, NamedTuple

from durafold.core.machine import AnyMachine
from durafold.core.values import Event


class Transition(NamedTuple):
    """What one command did to one instance."""

    machine: AnyMachine
    before: Any
    command: str
    """Its stored name."""
    events: tuple[Event, ...]
    after: Any
