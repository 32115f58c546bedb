"""The state, commands, events and effects of the release machine. model.py has the rules."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event, State
from durafold.supervisor.process.state import Exit, Policy

INITIAL = "initial"
"""The id of the release that the config's own folder is."""

Phase = Literal[
    "starting", "active", "retiring", "draining", "drained", "stopping", "closing", "stopped"
]
Stage = Literal["services", "companions", "proxied"]


class Rules(Struct, frozen=True):
    """None is no limit."""

    drain_timeout: float | None = 60.0
    keep: int = 10
    keep_for: float | None = 30 * 86400.0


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


class Rollout(Struct, frozen=True):
    release: str
    stage: Stage = "services"
    services: tuple[str, ...] = ()
    """Those that were missing, and were started for it."""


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


class Resume(Command):
    """`up` found something of the active release to start."""


class Halt(Command):
    """Sent along with `down`."""


class RequireActive(Command):
    """Sent along with whatever else declares a process of that release."""

    release: str


# Commands from handlers and timers.


class Report(Command):
    release: str


class NoteStageReady(Report):
    stage: Stage


class NoteFailure(Report):
    failure: Failure


class NoteSwitched(Report):
    pass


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


class RollbackBegun(Event):
    release: str
    request: str
    at: float
    superseded: tuple[str, ...] = ()


class StageBegun(Event):
    release: str
    stage: Stage


class DeployFailed(Event):
    release: str
    failure: Failure


class ReleaseActivated(Event):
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


class ReleasesResumed(Event):
    pass


# Effects.


class AwaitStage(Effect):
    """Wait for this stage's processes and those before them, then start the next stage's."""

    release: str
    stage: Stage


class Switch(Effect):
    release: str


class Staff(Effect):
    release: str
    singletons: bool


class AwaitSingletons(Effect):
    release: str


class Quieten(Effect):
    """Do to a replaced release what is done at the switch."""

    release: str


class AwaitDrained(Effect):
    release: str


class Dismiss(Effect):
    release: str


class AwaitClients(Effect):
    """Wait until only the release's own services are left, then stop those."""

    release: str


class AwaitStopped(Effect):
    release: str


class Discard(Effect):
    release: str


Wish = Deploy | RollBack | UseConfigFolder | SetRules | Resume | Halt | RequireActive | Prune
ReleaseCommand = (
    Wish
    | (NoteStageReady | NoteFailure | NoteSwitched | NoteStaffed | NoteSingletonsGone)
    | (NoteQuieted | NoteDrained | EndDrain | NoteDismissed | NoteClientsGone)
    | (NoteStopped | NoteDiscarded)
)
ReleaseEvent = (
    (RulesChanged | ConfigFolderUsed | ReleasesHalted | ReleasesResumed)
    | (DeployBegun | RollbackBegun | StageBegun | DeployFailed)
    | (ReleaseActivated | TrafficSwitched | ReleaseStaffed | SingletonsVacated)
    | (ReleaseQuieted | ReleaseDrained | ReleaseDismissed | ReleaseServicesDismissed)
    | (ReleaseStopped | ReleasePruned | OutputDiscarded)
)
ReleaseEffect = (AwaitStage | Switch | Staff | AwaitSingletons) | (
    Quieten | AwaitDrained | Dismiss | AwaitClients | AwaitStopped | Discard
)
