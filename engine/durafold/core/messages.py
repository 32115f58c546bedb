"""What goes into an engine and what comes out of it."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import Command, Event

S = TypeVar("S", covariant=True)
C = TypeVar("C", bound=Command)


class Send(msgspec.Struct, frozen=True, gc=False):
    """One command of an atomic `send_all`."""

    machine: AnyMachine
    key: str
    command: Command
    expected_version: int | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            machine: Machine[Any, C, Any],
            key: str,
            command: C,
            expected_version: int | None = None,
        ) -> None: ...


class Receipt(msgspec.Struct, Generic[S], frozen=True, gc=False):
    """The durable result of a command."""

    events: tuple[Event, ...]
    state: S
    version: int
    """How many events the instance has had."""
    duplicate: bool = False
    """Whether this is the remembered result of an earlier command with the same `command_id`."""


class Record(msgspec.Struct, frozen=True):
    """An event, with its place in the log."""

    seq: int
    at: float
    machine: str
    key: str
    type: str
    """The stored name."""
    event: Event | None
    """None for a machine that is not loaded."""
    data: dict[str, Any]
    """The fields as they are stored."""
    command: str = ""
    """The name of the command that led to it."""
    cause: str = ""
    """Who sent that command: the sender's `cause`, or `effect:` and an idempotency key."""


class PendingEffect(msgspec.Struct, frozen=True):
    """An effect as the log knows it."""

    machine: str
    key: str
    effect: str
    """The stored name."""
    data: dict[str, Any]
    idempotency_key: str
    failures: int
    error: str
    """Why the last attempt failed."""
    retry_at: float | None
    parked: bool
