"""The commands, events and effects of the process machine. model.py has the rules."""

from typing import Literal

from durafold import Command, Effect, Event
from durafold.supervisor.process.state import Activation as Activation
from durafold.supervisor.process.state import Ailment as Ailment
from durafold.supervisor.process.state import Backoff as Backoff
from durafold.supervisor.process.state import Cause as Cause
from durafold.supervisor.process.state import Child as Child
from durafold.supervisor.process.state import Exit as Exit
from durafold.supervisor.process.state import ExitKind as ExitKind
from durafold.supervisor.process.state import Fault as Fault
from durafold.supervisor.process.state import Foreigner as Foreigner
from durafold.supervisor.process.state import Generation as Generation
from durafold.supervisor.process.state import Hook as Hook
from durafold.supervisor.process.state import HookName as HookName
from durafold.supervisor.process.state import OomKills as OomKills
from durafold.supervisor.process.state import Policy as Policy
from durafold.supervisor.process.state import Ports as Ports
from durafold.supervisor.process.state import Probe as Probe
from durafold.supervisor.process.state import Process as Process
from durafold.supervisor.process.state import Run as Run
from durafold.supervisor.process.state import StopOrder as StopOrder
from durafold.supervisor.process.state import Stopping as Stopping
from durafold.supervisor.process.state import Watcher as Watcher

StartReason = Literal["up", "start", "restart", "changed", "reboot", "adopt", "files"]
StopReason = Literal["stop", "down", "removed", "reboot", "scheduled"]


# Commands from the user, or from the machine that declares the process.


class Declare(Command):
    """`up` found this process in the config."""

    spec: str
    policy: Policy
    realm: str
    chosen: bool | None = None
    """Whether `up` named it, or one that comes after it. None if `up` named no process."""


class Adopt(Command):
    spec: str
    policy: Policy
    foreigner: Foreigner


class Signal(Command):
    signal: str


class Quiet(Command):
    """No hook undoes the quiet one, so taking this back restarts the process."""

    on: bool


class SetActive(Command):
    """Ignored by a process that has no `activate` hook."""

    on: bool
    insist: bool = True
    """If the quiet hook fails, the generation is stopped."""


class Start(Command):
    pass


class Restart(Command):
    pass


class Stop(Command):
    reason: StopReason = "stop"
    keep_scale: bool = False
    """The host is ending the supervisor, so the next `up` still goes by what `scale` said."""


class Forget(Command):
    """It has been removed, and has left nothing behind. Its key is to be as if never used."""


# Commands from handlers and timers. Each names the generation that it is about.


class Report(Command):
    generation: int


class NoteDependenciesMet(Report):
    pass


class NotePort(Report):
    port: int


class NoteStarted(Report):
    child: Child
    at: float
    watcher: Watcher


class NoteNotStarted(Report):
    error: str | None
    """None if no spawn was tried."""
    code: str | None = None


class NoteReady(Report):
    pass


class NoteUnhealthy(Report):
    ailment: Ailment
    detail: str


class NoteFilesChanged(Report):
    file: str
    others: int


class NoteSignalPassed(Report):
    number: int


class NoteDependentsGone(Report):
    requests_left: bool = False


class NoteHookEnded(Report):
    hook: HookName
    failure: str | None


class NoteSeen(Report):
    watcher: Watcher


class NoteSignalled(Report):
    signal: str
    processes: int


class NoteDescendantsSignalled(Report):
    pids: tuple[int, ...]


class NoteOomKills(Report):
    kills: int
    """All of the generation so far."""
    detail: str


class NoteExited(Report):
    code: int | None = None
    signal: str | None = None
    at: float | None = None
    """None if nobody saw it happen."""
    leftovers: int = 0
    other_realm: bool = False
    unattended: bool = False


class NoteCleared(Report):
    lost_bytes: int = 0


class Escalate(Report):
    pass


class EndBackoff(Report):
    pass


# Events.


class ProcessDeclared(Event):
    spec: str
    policy: Policy


class StartRequested(Event):
    reason: StartReason


class StopRequested(Event):
    reason: StopReason
    keep_scale: bool = False


class RemovalDeferred(Event):
    """A scheduled run is left to end by itself."""


class LeftOut(Event):
    """`up` named other processes."""


class ProcessForgotten(Event):
    pass


class QuietRequested(Event):
    pass


class QuietLifted(Event):
    pass


class ProcessQuieted(Event):
    generation: int
    failure: str | None


class ActivationRequested(Event):
    pass


class DeactivationRequested(Event):
    insist: bool


class ActivationBegun(Event):
    generation: int


class ProcessActivated(Event):
    generation: int


class DeactivationBegun(Event):
    generation: int


class DeactivationEnded(Event):
    generation: int
    failure: str | None


class FilesChanged(Event):
    file: str
    others: int


class SpawnBegun(Event, omit_defaults=True):  # type: ignore[call-arg]
    generation: int
    id: str
    spec: str
    watched_since: float | None = None


class AdoptionBegun(Event):
    generation: int
    id: str
    spec: str
    foreigner: Foreigner


class PortAssigned(Event):
    generation: int
    port: int


class SpawnFailed(Event):
    generation: int
    error: str
    code: str | None = None


class SpawnAbandoned(Event):
    generation: int


class ProcessStarted(Event):
    generation: int
    pid: int
    epoch: int
    guardian: int
    at: float
    start_ticks: int
    realm: str


class ProcessReady(Event):
    generation: int


class ProcessUnhealthy(Event):
    generation: int
    ailment: Ailment
    detail: str


class SignalRequested(Event):
    generation: int
    signal: str


class SignalPassed(Event):
    generation: int
    signal: str


class ProcessSeenAgain(Event):
    """A new owner or a new guardian found the child still running."""

    generation: int
    pid: int
    epoch: int
    guardian: int


class StopBegun(Event):
    generation: int
    signal: str
    timeout: float | None
    at: float
    behind_dependents: bool = False
    hooks: tuple[Hook, ...] = ()
    order: StopOrder = "at-once"


class DependentsStopped(Event, omit_defaults=True):  # type: ignore[call-arg]
    generation: int
    requests_left: bool = False
    """Its requests are still to be awaited. A second such event follows when they have ended."""


class HookEnded(Event):
    generation: int
    hook: HookName
    failure: str | None
    at: float


class SignalSent(Event):
    generation: int
    signal: str
    processes: int
    at: float


class DescendantsSignalled(Event):
    """The stop signal has gone further down the tree."""

    generation: int
    signal: str
    pids: tuple[int, ...]


class OutOfMemory(Event):
    """The kernel has killed so many processes of the generation by now."""

    generation: int
    kills: int
    at: float
    detail: str


class StopTimedOut(Event):
    generation: int


class ProcessExited(Event):
    generation: int
    kind: ExitKind
    code: int | None
    signal: str | None
    at: float
    unattended: bool = False
    """It ended while there was neither owner nor guardian, so its last output may be lost."""
    cause: Cause | None = None


class GenerationEnded(Event):
    """No descendant is left, and the pipes are empty. The disk would not take `lost_bytes`."""

    generation: int
    lost_bytes: int


class RestartScheduled(Event):
    short_runs: int
    delay: float
    at: float


class RestartDeferred(Event):
    """The backoff is over, and the restart now waits for what the process comes after."""


class GaveUp(Event):
    short_runs: int


# Effects.


class AwaitDependencies(Effect):
    generation: int
    names: tuple[str, ...]


class ClaimPort(Effect):
    """Take a fixed port, once no process that is being stopped has it."""

    generation: Generation
    port: int


class ChoosePort(Effect):
    generation: Generation
    ports: Ports
    previous: int | None


class Spawn(Effect):
    generation: Generation
    spec: str
    port: int | None = None
    automatic: bool = False


class TakeOver(Effect):
    generation: Generation
    foreigner: Foreigner


class FindChild(Effect):
    """Learn whether a spawn that is no longer wanted has happened."""

    generation: Generation


class Watch(Effect):
    generation: Generation
    child: Child
    watcher: Watcher


class Check(Effect):
    """Probe until it is ready or, once it is, until it is no longer live."""

    generation: Generation
    purpose: Literal["ready", "live"]
    probe: Probe
    child: Child
    spec: str
    port: int | None


class WatchMemory(Effect):
    generation: Generation
    child: Child
    limit: int


class WatchFiles(Effect):
    """It also finds what changed while no owner was watching."""

    generation: int
    spec: str
    patterns: tuple[str, ...]
    since: float | None


class PassSignal(Effect):
    """To the child alone."""

    generation: Generation
    child: Child
    signal: str
    number: int


class AwaitDependents(Effect):
    generation: Generation


class AwaitRequests(Effect):
    """Those that a proxied process has yet to answer."""

    generation: Generation


class RunHook(Effect):
    generation: Generation
    hook: Hook
    child: Child
    spec: str
    port: int | None


class SendSignal(Effect):
    """To the child and all its descendants."""

    generation: Generation
    child: Child
    signal: str


class SignalTop(Effect):
    """To those that have no parent in the tree."""

    generation: Generation
    child: Child
    signal: str


class SignalOrphans(Effect):
    """To each of the others, as it loses its parent. It goes on for as long as it is pending."""

    generation: Generation
    child: Child
    signal: str
    deadline: float | None


class Clear(Effect):
    """See the last descendant gone, and the last output kept."""

    generation: Generation
    child: Child | None
    kill: bool


UserCommand = Declare | Adopt | Start | Restart | Stop | Signal | Quiet | SetActive | Forget
AnyReport = (
    (NoteDependenciesMet | NotePort | NoteStarted | NoteNotStarted | EndBackoff)
    | (NoteSeen | NoteReady | NoteUnhealthy | NoteSignalPassed)
    | (NoteDependentsGone | NoteHookEnded | NoteSignalled | Escalate | NoteExited | NoteCleared)
    | (NoteDescendantsSignalled | NoteOomKills | NoteFilesChanged)
)
ProcessCommand = UserCommand | AnyReport
StopEvent = DependentsStopped | HookEnded | SignalSent | DescendantsSignalled | StopTimedOut
"""The events that change nothing but a stop that has begun."""
ActivationEvent = ActivationBegun | ProcessActivated | DeactivationBegun | DeactivationEnded
RunEvent = (SpawnAbandoned | ProcessReady | ProcessSeenAgain | SignalRequested | SignalPassed) | (
    ProcessQuieted | ActivationEvent | StopBegun | StopEvent
)
"""The events that change nothing but the run."""
ProcessEvent = (
    (ProcessDeclared | StartRequested | StopRequested | QuietRequested | QuietLifted)
    | (ActivationRequested | DeactivationRequested)
    | (SpawnBegun | AdoptionBegun | PortAssigned | SpawnFailed | ProcessStarted)
    | (FilesChanged | ProcessUnhealthy | OutOfMemory | ProcessExited | GenerationEnded | RunEvent)
    | (RestartScheduled | RestartDeferred | GaveUp | ProcessForgotten | RemovalDeferred | LeftOut)
)
ProcessEffect = (
    (AwaitDependencies | ClaimPort | ChoosePort | Spawn | TakeOver | FindChild)
    | (Watch | Check | WatchMemory | WatchFiles | PassSignal)
    | (AwaitDependents | AwaitRequests | RunHook | SendSignal | SignalTop | SignalOrphans | Clear)
)
