"""The state, commands, events and effects of the output machine. model.py has the rules."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event, State

StreamName = Literal["stdout", "stderr"]
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
GapReason = Literal["retention", "deleted", "disk_full", "unattended", "backlog"]


class Route(Struct, frozen=True):
    """Where lines go. The address and the token are secrets, which only the handlers have."""

    kind: Literal["spool", "http", "python"] = "spool"
    revision: str = ""
    """Changes with any of the destination's settings."""


class Stream(Struct, frozen=True):
    name: StreamName
    key: str
    offset: int = 0
    """The sink has accepted every byte before this that was still there to be read."""
    lines: int = 0
    drained: bool = False
    """The sink has accepted the last line that there will ever be."""
    delivered: int = 0
    """Everything before this has left the host. The spool may know of more."""


class Session(Struct, frozen=True):
    """The log session of one generation."""

    generation: int
    id: str
    started_at: float
    streams: tuple[Stream, ...]
    retired: bool = False
    """The generation has ended, so its captured output is complete."""


class Horizon(Struct, frozen=True):
    """Retention has dropped all of a stream that came before this generation and offset."""

    stream: StreamName
    generation: int
    offset: int


class Output(State):
    route: Route = Route()
    generation: int = 0
    """The latest that has had a session."""
    sessions: tuple[Session, ...] = ()
    horizons: tuple[Horizon, ...] = ()
    opened_at: float = 0.0
    """When the latest generation was started, or failed to be."""


# Commands.


class Reroute(Command):
    route: Route


class Open(Command):
    generation: int
    started_at: float | None = None
    stdout_key: str = "stdout"
    stderr_key: str = "stderr"


class Retire(Command):
    generation: int
    lost_bytes: int = 0


class NoteUnattended(Command):
    """The generation ended while nobody held its pipes, and what was in them went with it."""

    generation: int


class CommitOffset(Command):
    session: str
    stream: StreamName
    offset: int
    lines: int
    drained: bool = False
    deleted: tuple[tuple[int, int], ...] = ()
    """The ranges that were skipped because somebody had removed them."""
    horizons: tuple[Horizon, ...] = ()
    dropped: tuple[tuple[int, int], ...] = ()
    """Those that were skipped because the disk was full when they were written."""


class NoteDelivered(Command):
    session: str
    stream: StreamName
    offset: int


class Forget(Command):
    """Sent along with the process's, after which its generations are numbered from 1 again."""


# Events.


class RouteChanged(Event):
    route: Route


class LogSessionOpened(Event):
    generation: int
    id: str
    started_at: float
    stdout_key: str
    stderr_key: str


class OffsetCommitted(Event):
    generation: int
    stream: StreamName
    offset: int
    lines: int
    drained: bool


class DeliveryAcknowledged(Event):
    generation: int
    stream: StreamName
    offset: int


class GapRecorded(Event):
    """Bytes `start` to `end` are gone; with `retention`, so is all of the stream before them.

    Without a `stream`, it is the generation's last `end` bytes, or an unknown number of them. For
    `backlog` the bytes are still there, but all from `start` on will never be delivered.
    """

    generation: int
    stream: StreamName | None
    reason: GapReason
    start: int
    end: int | None


class LogSessionRetired(Event):
    generation: int


class LogSessionForgotten(Event):
    generation: int


class OutputForgotten(Event):
    pass


# Effects.


class Source(Struct, frozen=True):
    """One stream of one log session."""

    generation: int
    session: str
    started_at: float
    stream: StreamName
    key: str


class Tail(Effect):
    """Pass the lines from `offset` on to the sink; if `final`, to the last byte."""

    source: Source
    route: Route
    offset: int
    lines: int
    final: bool


class Ship(Effect):
    """Drain the spool: over HTTP, or to the function that has taken its place."""

    source: Source
    route: Route
    delivered: int


OutputCommand = Reroute | Open | Retire | NoteUnattended | CommitOffset | NoteDelivered | Forget
OutputEvent = (
    RouteChanged
    | LogSessionOpened
    | OffsetCommitted
    | DeliveryAcknowledged
    | GapRecorded
    | LogSessionRetired
    | LogSessionForgotten
    | OutputForgotten
)
