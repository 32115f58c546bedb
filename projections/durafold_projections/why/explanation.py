"""What `why` finds out. `--json` prints these structs."""

from typing import NamedTuple

from msgspec import Struct

from durafold_projections.rollout.report import Strand, Waiting


class Subject(NamedTuple):
    machine: str
    key: str
    part: str | None = None
    """Of an instance that holds several things: the id of a release."""


class Link(Struct, frozen=True):
    """Another instance's effect, through which a request came."""

    machine: str
    key: str
    effect: str
    text: str


class Request(Struct, frozen=True):
    seq: int
    at: float
    command: str
    cause: str
    through: tuple[Link, ...]
    """From the request's side to this instance's."""


class Line(Struct, frozen=True):
    seq: int | None
    """None, like `at`, for the line that stands in for events that are left out."""
    at: float | None
    types: tuple[str, ...]
    text: str
    failure: bool = False


class Awaited(Struct, frozen=True):
    machine: str
    key: str | None
    """None for any of its instances."""


class Wait(Struct, frozen=True):
    effect: str
    idempotency_key: str
    text: str
    since: int | None
    """The event that made it pending."""
    failures: int
    error: str | None
    next_at: float | None
    """When the timer fires, or the next attempt is due."""
    parked: bool
    instances: tuple[Awaited, ...] = ()
    """A Tell's target, or the last few that a reaction which waits has read."""


class Exit(Struct, frozen=True):
    kind: str
    code: int | None
    signal: str | None
    at: float
    text: str


class OutputLine(Struct, frozen=True):
    stream: str
    text: str


class Run(Struct):
    """The generation of a process that tells most."""

    process: str
    generation: int
    command: list[str] | None = None
    cwd: str | None = None
    exit: Exit | None = None
    probe: str | None = None
    output: list[OutputLine] = []


class Explanation(Struct):
    machine: str
    key: str
    release: str | None
    seq: int
    """The event after which all this holds."""
    state: str | None
    """None if the machine's code was not given."""
    summary: str
    asked: Request | None
    chain: list[Line]
    awaiting: list[Wait]
    run: Run | None = None
    notes: list[str] = []
    related: "list[Explanation]" = []
    """What holds it up."""
    stranded: Strand | None = None
    waiting: list[Waiting] = []
    """For another revision. Only of the present."""
    erased: bool = False
