"""The rules for a session: one target at a time, served by a client in the process that opened it.

Invariants:

- There is at most one run. The next begins only once the lease of the last is known to be gone.
- A client is started only after its lease is recorded, and every run that ends is handed to that
  lease. Whether its cleanup is still pending is the lease's fact, and is not copied here.
- One open goes on at a time. A run is new or starting only as part of it.
- An open has one primary cause of failure: whichever came first of a cancellation and a bad start.
- An open tries its target once and, if that fails, the target that it closed, once.
- A run or an open is touched by another process only once its holder is gone.
- A session is erased only once the lease of its last run was seen to be gone.

    run:   new -> starting -> open -> ended -> retired
    open:  clearing -> trying -> reopening
"""

from typing import Literal

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace
from durafold.kits.lifetimes import RETAIN

CLIENT = "client"
"""The kind of the first step of every run's lease: the provider's `close`."""
DOCUMENTS = "documents"

Health = Literal["starting", "healthy", "unhealthy"]
Ending = Literal["closed", "switched", "cancelled", "start_failed", "holder_gone"]
Verdict = Literal["opened", "cancelled", "start_failed", "blocked", "holder_gone"]


def scope_of(name: str) -> str:
    """The cleanup scope that has the leases of that session's runs."""
    return f"session/{name}"


class Lineage(Struct, frozen=True, forbid_unknown_fields=True):
    launcher_pid: int
    process_group: int


class RunState(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    """Also the name of its lease."""
    target: str
    holder: str
    phase: Literal["new", "starting", "open", "ended", "retired"] = "new"
    """A retired run's lease has been told to release it, and may or may not have done so."""
    health: Health = "starting"
    lineage: Lineage | None = None

    @property
    def live(self) -> bool:
        return self.phase in ("new", "starting", "open")


class Opening(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    target: str
    holder: str
    fallback: str | None
    """The target that this open has closed."""
    retry: bool
    """Whether the release that it waits for was begun by an earlier call."""
    stage: Literal["clearing", "trying", "reopening"] = "clearing"
    cause: Literal["cancelled", "start_failed"] | None = None


class Outcome(Struct, frozen=True, forbid_unknown_fields=True):
    opening: str
    verdict: Verdict


class SessionState(State):
    run: RunState | None = None
    opening: Opening | None = None
    outcome: Outcome | None = None
    """Of the last open."""
    cleared: str | None = None
    """The latest run whose lease a caller has seen to be gone."""

    @property
    def holder(self) -> str | None:
        """The process that has the session to itself."""
        if self.opening is not None:
            return self.opening.holder
        return self.run.holder if self.run is not None and self.run.live else None


class Open(Command):
    opening: str
    target: str
    holder: str


class Cancel(Command):
    opening: str


class Close(Command):
    caller: str


class Reclaim(Command):
    """The sender has seen that this process is gone."""

    holder: str


class Report(Command):
    """About one run, and dropped if the session has moved on from it."""

    run: str


class RequireLive(Report):
    """Sent along with whatever adds to the run's lease."""


class Observe(Report):
    health: Health | None = None
    lineage: Lineage | None = None


class NoteLeased(Report):
    pass


class NoteStarted(Report):
    pass


class NoteStartFailed(Report):
    error: str


class NoteHandedOver(Report):
    pass


class NoteReleased(Report):
    pass


class NoteNotReleased(Report):
    pass


class NoteCleared(Report):
    """A call is about to return, and the run's lease is gone."""


class OpenBegun(Event):
    opening: str
    target: str
    holder: str
    fallback: str | None
    retry: bool


class CancellationSeen(Event):
    pass


class OpenEnded(Event):
    opening: str
    verdict: Verdict


class RunBegun(Event):
    run: str
    target: str
    holder: str


class RunLeased(Event):
    run: str


class RunOpened(Event):
    run: str


class RunFailedToStart(Event):
    run: str
    error: str


class HealthChanged(Event):
    run: str
    health: Health


class LineageSeen(Event):
    run: str
    lineage: Lineage


class RunEnded(Event):
    run: str
    reason: Ending


class RunRetired(Event):
    run: str


class RunCleared(Event):
    run: str


class TakeLease(Effect):
    run: str
    holder: str


class StartClient(Effect):
    run: str
    holder: str
    opening: str
    target: str
    reopening: bool


class HandOver(Effect):
    """Tell the run's lease to release it."""

    run: str


class AwaitRelease(Effect):
    """Served by a reaction. A caller whose time runs out ends it with `NoteNotReleased`."""

    run: str
    holder: str
    opening: str
    retry: bool


SessionCommand = (
    Open
    | Cancel
    | Close
    | Reclaim
    | RequireLive
    | Observe
    | NoteLeased
    | NoteStarted
    | NoteStartFailed
    | NoteHandedOver
    | NoteReleased
    | NoteNotReleased
    | NoteCleared
)
SessionEvent = (
    OpenBegun
    | CancellationSeen
    | OpenEnded
    | RunBegun
    | RunLeased
    | RunOpened
    | RunFailedToStart
    | HealthChanged
    | LineageSeen
    | RunEnded
    | RunRetired
    | RunCleared
)
SessionEffect = TakeLease | StartClient | HandOver | AwaitRelease


def decide(state: SessionState, command: SessionCommand, ctx: Context) -> list[SessionEvent]:
    run, opening = state.run, state.opening
    live = run if run is not None and run.live else None
    match command:
        case Open(_, _, holder):
            require_turn(state, holder, ctx.key)
            return _decide_open(run, command, ctx)
        case Cancel(id) if opening is not None and opening.id == id and opening.cause is None:
            return [CancellationSeen()]
        case Close(caller):
            require_turn(state, caller, ctx.key)
            return [RunEnded(live.id, "closed")] if live else []
        case Reclaim(holder) if holder == state.holder:
            ended: list[SessionEvent] = [RunEnded(live.id, "holder_gone")] if live else []
            return [*ended, OpenEnded(opening.id, "holder_gone")] if opening else ended
        case RequireLive(id) if live is None or live.id != id:
            raise Refused("no_active_target", f"run {id} of session {ctx.key!r} has ended")
        case NoteCleared(id) if run is not None and run.id == id and run.phase == "retired":
            return [] if state.cleared == id else [RunCleared(id)]
        case Report(id) if run is not None and run.id == id:
            return _decide_report(run, opening, command, ctx)
    return []  # A repeat, or a late report about a run that is no longer the session's.


def require_turn(state: SessionState, caller: str, name: str) -> None:
    if state.holder is not None and state.holder != caller:
        pid, _, _, *host = state.holder.split("@")
        raise Refused(
            "session_in_use",
            f"session {name!r} is held by process {' on host '.join([pid, *host])}: "
            "close it there, or end that process and call again on its host",
        )
    if state.opening is not None:
        raise Refused("session_busy", f"session {name!r} is still opening another target")


def _decide_open(run: RunState | None, command: Open, ctx: Context) -> list[SessionEvent]:
    id, target, holder = command.opening, command.target, command.holder
    if run is None:
        return [OpenBegun(id, target, holder, None, False), RunBegun(ctx.new_id(), target, holder)]
    if not run.live:
        return [OpenBegun(id, target, holder, None, retry=run.phase == "retired")]
    if run.target == target and run.health != "unhealthy":
        return []
    fallback = None if run.target == target else run.target
    return [OpenBegun(id, target, holder, fallback, False), RunEnded(run.id, "switched")]


def _decide_report(
    run: RunState, opening: Opening | None, report: Report, ctx: Context
) -> list[SessionEvent]:
    match report:
        case Observe(_, health, lineage):
            events: list[SessionEvent] = []
            if health is not None and health != run.health:
                events.append(HealthChanged(run.id, health))
            if lineage is not None and lineage != run.lineage:
                events.append(LineageSeen(run.id, lineage))
            return events
        case NoteHandedOver() if run.phase == "ended":
            return [RunRetired(run.id)]
    if opening is None:
        return []
    cancelled = opening.cause == "cancelled" and opening.stage == "trying"
    match report:
        case NoteLeased() if run.phase == "new":
            return [RunLeased(run.id)]
        case NoteStarted() | NoteStartFailed() if run.live and cancelled:
            return [RunEnded(run.id, "cancelled")]
        case NoteStarted() if run.phase == "starting":
            return [RunOpened(run.id), OpenEnded(opening.id, opening.cause or "opened")]
        case NoteStartFailed(_, error) if run.live:
            return [RunFailedToStart(run.id, error), RunEnded(run.id, "start_failed")]
        case NoteReleased() if run.phase == "retired":
            if opening.stage == "clearing" and opening.cause is None:
                return [RunBegun(ctx.new_id(), opening.target, opening.holder)]
            if opening.stage == "trying" and opening.fallback is not None:
                return [RunBegun(ctx.new_id(), opening.fallback, opening.holder)]
            return [OpenEnded(opening.id, opening.cause or "blocked")]
        case NoteNotReleased() if run.phase == "retired":
            return [OpenEnded(opening.id, opening.cause or "blocked")]
    return []


def evolve(state: SessionState, event: SessionEvent) -> SessionState:
    outcome = state.outcome
    if isinstance(event, OpenEnded):
        outcome = Outcome(event.opening, event.verdict)
    cleared = event.run if isinstance(event, RunCleared) else state.cleared
    run, opening = _evolve_run(state.run, event), _evolve_open(state.opening, event)
    return SessionState(run, opening, outcome, cleared)


def _evolve_run(run: RunState | None, event: SessionEvent) -> RunState | None:
    match event:
        case RunBegun(id, target, holder):
            return RunState(id, target, holder)
        case RunLeased() if run:
            return replace(run, phase="starting")
        case RunOpened() if run:
            health: Health = "healthy" if run.health == "starting" else run.health
            return replace(run, phase="open", health=health)
        case RunFailedToStart() if run:
            return replace(run, health="unhealthy")
        case HealthChanged(_, health) if run:
            return replace(run, health=health)
        case LineageSeen(_, lineage) if run:
            return replace(run, lineage=lineage)
        case RunEnded() if run:
            return replace(run, phase="ended")
        case RunRetired() if run:
            return replace(run, phase="retired")
    return run


def _evolve_open(opening: Opening | None, event: SessionEvent) -> Opening | None:
    match event:
        case OpenBegun(id, target, holder, fallback, retry):
            return Opening(id, target, holder, fallback, retry)
        case CancellationSeen() if opening:
            return replace(opening, cause="cancelled")
        case RunFailedToStart() if opening:
            return replace(opening, cause=opening.cause or "start_failed")
        case RunBegun() if opening:
            first = opening.stage == "clearing"
            return replace(opening, stage="trying" if first else "reopening", retry=False)
        case OpenEnded():
            return None
    return opening


def pending(state: SessionState) -> list[SessionEffect]:
    run, opening = state.run, state.opening
    if run is not None and run.phase == "ended":
        return [HandOver(run.id)]
    if run is None or opening is None:
        return []
    if run.phase == "new":
        return [TakeLease(run.id, run.holder)]
    if run.phase == "starting":
        reopening = opening.stage == "reopening"
        return [StartClient(run.id, run.holder, opening.id, run.target, reopening)]
    return [AwaitRelease(run.id, opening.holder, opening.id, opening.retry)]


def has_ended(state: SessionState) -> bool:
    return state.opening is None and (state.run is None or state.run.id == state.cleared)


def a_run_starts_only_within_an_open_of_its_holder(state: SessionState) -> bool:
    run, opening = state.run, state.opening
    if run is None or run.phase not in ("new", "starting"):
        return True
    return opening is not None and opening.holder == run.holder and opening.stage != "clearing"


def nothing_is_open_during_an_open(state: SessionState) -> bool:
    return state.opening is None or (state.run is not None and state.run.phase != "open")


def only_a_failed_open_reopens(state: SessionState) -> bool:
    if (opening := state.opening) is None or opening.stage != "reopening":
        return True
    return None not in (opening.cause, opening.fallback)


session = Machine(
    "session",
    SessionState,
    decide,
    evolve,
    pending,
    invariants=[
        a_run_starts_only_within_an_open_of_its_holder,
        nothing_is_open_during_an_open,
        only_a_failed_open_reopens,
    ],
    final=has_ended,
    retain=RETAIN,
)
