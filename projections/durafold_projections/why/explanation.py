"""What `why` finds out. `--json` prints these structs."""

from msgspec import Struct

from durafold.words.base import Run, Wait
from durafold_projections.rollout.report import Strand, Waiting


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
