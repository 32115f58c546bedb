"""The rules for a rolling restart. Its key is the name of the process, with its release.

    idle, ended --Begin--> next --> starting --> (proving) --> next ... --> ended

Invariants:

- Of the replicas that were ready, it has at most one out of service.
- A replica is told to restart in the commit that records its turn, so it has exactly one.
- After a failure, no other replica is touched.
- Until it has ended, an effect is pending that will move it on.

Replicas that are stopped or not ready go first, together. A restart waits for what the process
comes after, and ends if that is not on its way up. If the same command restarts that too, it goes
first, and its failure keeps this one from beginning.

It fails if a replica does not come up, or if one of the last 8 fails afterwards. `stop`, `down` and
a deploy end it, but a `stop` of a replica that is still waiting only takes away its turn. Another
`Begin` gives every replica a new turn after the present one.
"""

from typing import Literal

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, State, Timer, replace
from durafold.kits.lifetimes import RETAIN
from durafold.supervisor.release.model import PROBATION

_MOST_WATCHED = 8

Outcome = Literal["done", "failed", "cancelled"]


class Turn(Struct, frozen=True):
    key: str
    generation: int
    """The one that the restart begins."""


class Failure(Struct, frozen=True):
    code: str
    what: str
    """A sentence without its full stop."""
    turn: Turn | None = None


class Roll(State):
    phase: Literal["idle", "next", "starting", "proving", Outcome] = "idle"
    left: tuple[str, ...] = ()
    behind: tuple[str, ...] = ()
    """The restarts that come first, since the process comes after theirs."""
    turns: tuple[Turn, ...] = ()
    """Those under way. The replicas that were not ready anyway have theirs together."""
    proven_at: float | None = None
    """A replica that has no probe must still run at this time."""
    watched: tuple[Turn, ...] = ()
    """The last few that got ready. One of them may yet crash."""
    restarted: int = 0
    failure: Failure | None = None
    step: int = 0
    """Rises with each event, and tells a late report."""


class Begin(Command):
    """If one is under way, every replica gets another turn after the present one."""

    keys: tuple[str, ...]
    behind: tuple[str, ...] = ()


class Report(Command):
    step: int


class NoteTurn(Report):
    turns: tuple[Turn, ...]


class NoteReady(Report):
    has_probe: bool


class EndProbation(Report):
    pass


class NoteEnd(Report):
    outcome: Outcome
    failure: Failure | None = None


class RollBegun(Event):
    keys: tuple[str, ...]
    behind: tuple[str, ...]


class TurnBegun(Event):
    turns: tuple[Turn, ...]


class ProbationBegun(Event):
    until: float


class ProbationEnded(Event):
    pass


class TurnEnded(Event):
    pass


class RollEnded(Event):
    outcome: Outcome
    failure: Failure | None = None


class TakeTurn(Effect):
    step: int


class AwaitTurn(Effect):
    step: int


RollCommand = Begin | NoteTurn | NoteReady | EndProbation | NoteEnd
RollEvent = RollBegun | TurnBegun | ProbationBegun | ProbationEnded | TurnEnded | RollEnded


def is_rolling(state: Roll) -> bool:
    return state.phase in ("next", "starting", "proving")


def decide(state: Roll, command: RollCommand, ctx: Context) -> list[RollEvent]:
    if isinstance(command, Begin):
        return [RollBegun(command.keys, command.behind)]
    match command, state.phase:
        case _ if command.step != state.step or not is_rolling(state):
            return []  # It is late, or a repeat.
        case NoteTurn(_, turns), "next":
            return [TurnBegun(turns)]
        case NoteReady(_, False), "starting" if state.proven_at is None:
            return [ProbationBegun(ctx.now + PROBATION)]
        case NoteReady(), "starting":
            return [TurnEnded()]
        case EndProbation(), "proving":
            return [ProbationEnded()]
        case NoteEnd(_, outcome, failure), _:
            return [RollEnded(outcome, failure)]
    return []


def evolve(state: Roll, event: RollEvent) -> Roll:
    state = replace(state, step=state.step + 1)
    match event:
        case RollBegun(keys, behind) if is_rolling(state):
            return replace(state, left=keys, behind=behind, restarted=-len(state.turns))
        case RollBegun(keys, behind):
            return Roll("next", keys, behind, step=state.step)
        case TurnBegun(turns):
            taken = {turn.key for turn in turns}
            left = tuple(key for key in state.left if key not in taken)
            watched = tuple(it for it in state.watched if it.key not in taken)
            return replace(
                state, phase="starting", left=left, behind=(), turns=turns, watched=watched
            )
        case ProbationBegun(until):
            return replace(state, phase="proving", proven_at=until)
        case ProbationEnded():
            return replace(state, phase="starting")
        case TurnEnded():
            return replace(
                state,
                phase="next",
                turns=(),
                proven_at=None,
                watched=(*state.watched, *state.turns)[-_MOST_WATCHED:],
                restarted=state.restarted + len(state.turns),
            )
        case RollEnded(outcome, failure):
            return replace(state, phase=outcome, turns=(), proven_at=None, failure=failure)


def pending(state: Roll) -> list[TakeTurn | AwaitTurn | Timer]:
    match state.phase:
        case "next":
            return [TakeTurn(state.step)]
        case "starting":
            return [AwaitTurn(state.step)]
        case "proving" if state.proven_at is not None:
            return [Timer(state.proven_at, EndProbation(state.step))]
    return []


def has_ended(state: Roll) -> bool:
    return state.phase != "idle" and not is_rolling(state)


def it_is_never_left_half_way(state: Roll) -> bool:
    return is_rolling(state) == bool(pending(state))


restart = Machine(
    "restart",
    Roll,
    decide,
    evolve,
    pending,
    invariants=[it_is_never_left_half_way],
    final=has_ended,
    retain=RETAIN,
)
