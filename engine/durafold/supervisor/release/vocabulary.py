"""The state, commands, events and effects of the release machine. model.py has the rules."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event, State
from durafold.supervisor.process.state import Exit, Policy

INITIAL = "initial"
"""The id of the release that the config's own folder is."""

CRASHES = 3
"""So many of one process are a crash loop."""

Phase = Literal[
    "starting", "active", "retiring", "draining", "drained", "stopping", "closing", "stopped"
]
Stage = Literal["services", "companions", "proxied", "handover", "quieting", "activating"]
Step = Stage | Literal["switch", "singletons", "reactivating"]
"""Of a deploy or rollback: its stages, and what follows once it has succeeded or failed."""
Means = Literal["deploy", "rollback", "automatic", "none"]
"""How a release was started. "none" is for a request that found it active already."""


class Rules(Struct, frozen=True):
    """None is no limit."""

    drain_timeout: float | None = 60.0
    keep: int = 10
    keep_for: float | None = 30 * 86400.0
    rollback_within: float = 0.0


class Member(Struct, frozen=True):
    """A process of a release, as it was configured when that was deployed."""

    name: str
    spec: str
    policy: Policy


class Failure(Struct, frozen=True, omit_defaults=True):
    what: str
    """What the process did, or else what happened to the deploy."""
    process: str | None = None
    generation: int = 0
    exit: Exit | None = None
    probe: str | None = None


class CrashLoop(Struct, frozen=True):
    """Its rollback is owed until one of the last two fields is set."""

    failure: Failure
    at: float
    rolled_back_to: str | None = None
    obstacle: Failure | None = None
    """Why it was not rolled back."""


class Watch(Struct, frozen=True):
    """Over the active release, for as long as a crash loop would roll it back."""

    since: float
    until: float
    replaced_a_failing_one: bool = False
    crashes: tuple[Failure, ...] = ()


class Release(Struct, frozen=True):
    id: str
    path: str
    revision: str | None
    members: tuple[Member, ...]
    phase: Phase
    request: str
    """Of its latest deploy or rollback."""
    deployed_at: float
    turn: int = 0
    """Rises with each release that becomes active. 0 if this one never has."""
    drain_until: float | None = None
    stopped_at: float | None = None
    failure: Failure | None = None
    superseded: bool = False
    """Another release's deploy has begun since its own. Ask `model.is_superseded`."""
    means: Means | None = None
    crash_loop: CrashLoop | None = None


class Rollout(Struct, frozen=True):
    release: str
    stage: Stage = "services"
    services: tuple[str, ...] = ()
    """Those that were missing, and were started for it."""
    probation_until: float | None = None
    """All of it is ready, but a process that has no probe must still be running at this time."""
    proven_until: float | None = None
    """The end of the last probation, after which they were seen to be running."""
    failure: Failure | None = None
    """It has failed, and ends once the last probe of this process has been added."""


class Releases(State):
    releases: tuple[Release, ...] = ()
    """In deploy order."""
    active: str | None = None
    rollout: Rollout | None = None
    switching: bool = False
    """Requests may still be sent to the release that was active before."""
    staffed: bool = False
    """The processes of the active release have been declared."""
    vacated: bool = False
    """The singletons of all other releases are gone, so that its own are among those."""
    halted: bool = False
    rules: Rules = Rules()
    discarding: tuple[str, ...] = ()
    """Pruned releases whose output has yet to be deleted."""
    only: tuple[str, ...] = ()
    """The processes that the latest `up` was to start, if it named some."""
    deactivated: bool = False
    """The active release's own services were quieted for a candidate, and not activated since."""
    watch: Watch | None = None
    awaiting_first: bool = False
    """A deploy started the supervisor, and nothing runs but for it until a release is active."""
    config: str | None = None
    """The path of the config, for a deploy that does not bring one."""
    answered: tuple[Release, ...] = ()
    """The latest requests that `releases` does not name, each with what became of it."""
    by_hand: tuple[str, ...] = ()
    """Processes that somebody had started in the release before, and that have yet to start."""

    def get(self, id: str | None) -> Release | None:
        return next((it for it in self.releases if it.id == id), None)

    def __getitem__(self, id: str) -> Release:
        found = self.get(id)
        assert found is not None
        return found


# Commands from the user.


class Deploy(Command):
    request: str
    release: str
    path: str
    revision: str | None
    members: tuple[Member, ...]
    services: tuple[str, ...] = ()


class RollBack(Command):
    request: str
    release: str | None = None


class UseConfigFolder(Command):
    """It is ignored once another release is active, or on its way."""

    path: str
    members: tuple[Member, ...]


class SetRules(Command):
    rules: Rules
    config: str | None = None


class AwaitFirstRelease(Command):
    on: bool


class Choose(Command):
    only: tuple[str, ...]


class Resume(Command):
    """`up` found something of the active release to start."""


class Halt(Command):
    """Sent along with `down`."""


class RequireActive(Command):
    """Sent along with whatever else declares a process of that release."""

    release: str


# Commands from reactions, handlers and timers.


class Report(Command):
    release: str


class NoteStageReady(Report):
    stage: Stage
    started: tuple[float, ...] = ()
    """When each of its running processes that has no readiness probe was started."""
    failing_until: float = 0.0
    """Until then, the release that it replaces counts as being in a crash loop."""
    by_hand: tuple[str, ...] = ()


class EndProbation(Report):
    pass


class NoteFailure(Report):
    failure: Failure
    probed: bool = False
    """The process has a probe, whose last error is not in the log."""


class NoteLastProbe(Report):
    error: str | None


class NoteSwitched(Report):
    pass


class NoteReactivated(Report):
    pass


class NoteCrash(Report):
    failure: Failure
    decisive: bool = False
    """It is a crash loop, however few of its crashes were counted."""


class EndWatch(Report):
    pass


class NoteFallback(Report):
    obstacle: str | None


class NoteStaffed(Report):
    pass


class NoteSingletonsGone(Report):
    pass


class NoteQuieted(Report):
    pass


class NoteDrained(Report):
    pass


class EndDrain(Report):
    pass


class NoteDismissed(Report):
    pass


class NoteClientsGone(Report):
    pass


class NoteStopped(Report):
    pass


class NoteDiscarded(Report):
    pass


class Prune(Command):
    pass


# Events.


class RulesChanged(Event):
    rules: Rules


class ConfigNamed(Event):
    path: str


class FirstReleaseAwaited(Event):
    on: bool


class ReleaseKept(Event):
    """A request named the release that was active already."""

    release: str
    request: str


class ConfigFolderUsed(Event):
    path: str
    members: tuple[Member, ...]
    at: float


class DeployBegun(Event):
    release: str
    path: str
    revision: str | None
    members: tuple[Member, ...]
    services: tuple[str, ...]
    request: str
    at: float
    superseded: tuple[str, ...] = ()
    means: Means | None = None


class RollbackBegun(Event):
    release: str
    request: str
    at: float
    superseded: tuple[str, ...] = ()
    means: Means | None = None


class StageBegun(Event):
    release: str
    stage: Stage


class ProbationBegun(Event):
    release: str
    until: float


class ProbationEnded(Event):
    release: str


class FailureSeen(Event):
    release: str
    failure: Failure


class DeployFailed(Event):
    release: str
    failure: Failure


class ReleaseActivated(Event):
    release: str
    watch: Watch | None = None
    by_hand: tuple[str, ...] = ()


class ReleaseReactivated(Event):
    release: str


class CrashSeen(Event):
    release: str
    failure: Failure


class CrashLoopSeen(Event):
    release: str
    failure: Failure
    at: float


class RollbackForgone(Event):
    release: str
    obstacle: str


class WatchEnded(Event):
    release: str


class TrafficSwitched(Event):
    release: str


class ReleaseStaffed(Event):
    release: str


class SingletonsVacated(Event):
    """For this release's own."""

    release: str


class ReleaseQuieted(Event):
    release: str
    drain_until: float | None


class ReleaseDrained(Event):
    release: str
    timed_out: bool


class ReleaseDismissed(Event):
    release: str


class ReleaseServicesDismissed(Event):
    release: str


class ReleaseStopped(Event):
    release: str
    at: float


class ReleasePruned(Event):
    release: str


class OutputDiscarded(Event):
    release: str


class ReleasesHalted(Event):
    pass


class ProcessesChosen(Event):
    only: tuple[str, ...]


class ReleasesResumed(Event):
    pass


# Effects.


class AwaitStage(Effect):
    """Wait for this stage's processes and those before them, then start the next stage's."""

    release: str
    stage: Stage
    on_probation: bool = False
    """Wait only for one of them to fail."""


class AwaitProbation(Effect):
    """Wait until then, and for the log to have every exit that has happened by then."""

    release: str
    until: float


class ReadLastProbe(Effect):
    """Get the latest error of a process's probe, which only the owner's memory has."""

    release: str
    process: str


class Switch(Effect):
    """Wait until the proxy sends new requests only to this release."""

    release: str


class Reactivate(Effect):
    """Wait until no other release's services may be active, then activate this one's."""

    release: str


class AwaitCrash(Effect):
    release: str
    counted: int


class CheckFallback(Effect):
    """See whether the release before this one still has what it needs on disk."""

    release: str


class Staff(Effect):
    """Declare the active release's processes, with or without its singletons."""

    release: str
    singletons: bool


class AwaitSingletons(Effect):
    """Wait until the singletons of all other releases are gone."""

    release: str


class Quieten(Effect):
    """Stop a replaced release's singletons and early drainers, and quiet its own services."""

    release: str


class AwaitDrained(Effect):
    release: str


class Dismiss(Effect):
    """Close the release's connections, then stop all of it but its own services."""

    release: str


class AwaitClients(Effect):
    """Wait until only the release's own services are left, then stop those."""

    release: str


class AwaitStopped(Effect):
    release: str


class Discard(Effect):
    """Delete a pruned release's output, and forget its processes."""

    release: str


UserCommand = (Deploy | RollBack | UseConfigFolder | SetRules | AwaitFirstRelease) | (
    Choose | Resume | Halt | RequireActive
)
ReleaseReport = (
    (NoteStageReady | EndProbation | NoteFailure | NoteLastProbe)
    | (NoteSwitched | NoteStaffed | NoteSingletonsGone)
    | (NoteQuieted | NoteDrained | EndDrain | NoteDismissed | NoteClientsGone)
    | (NoteStopped | NoteDiscarded)
    | (NoteReactivated | NoteCrash | EndWatch | NoteFallback)
)
ReleaseCommand = UserCommand | ReleaseReport | Prune
ReleaseEvent = (
    (RulesChanged | ConfigFolderUsed | ReleasesHalted | ReleasesResumed | ProcessesChosen)
    | (DeployBegun | RollbackBegun | StageBegun | ProbationBegun | ProbationEnded)
    | (ConfigNamed | FirstReleaseAwaited | ReleaseKept)
    | (FailureSeen | DeployFailed | ReleaseReactivated)
    | (CrashSeen | CrashLoopSeen | RollbackForgone | WatchEnded)
    | (ReleaseActivated | TrafficSwitched | ReleaseStaffed | SingletonsVacated)
    | (ReleaseQuieted | ReleaseDrained | ReleaseDismissed | ReleaseServicesDismissed)
    | (ReleaseStopped | ReleasePruned | OutputDiscarded)
)
ReleaseEffect = (
    (AwaitStage | AwaitProbation | ReadLastProbe | Switch | Staff | AwaitSingletons)
    | (Reactivate | AwaitCrash | CheckFallback)
    | (Quieten | AwaitDrained | Dismiss | AwaitClients | AwaitStopped | Discard)
)
