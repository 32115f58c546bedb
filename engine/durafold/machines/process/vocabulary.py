"""The state, commands, events and effects of the process machine. model.py has the rules."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event, State

RestartRule = Literal["always", "on-failure", "never"]
ExitKind = Literal["clean", "error", "signal", "requested", "unknown"]
StartReason = Literal["up", "start", "restart", "changed", "reboot"]
StopReason = Literal["stop", "down", "removed"]


class Backoff(Struct, frozen=True):
    delay: float = 0.25
    factor: float = 2.0
    max_delay: float = 30.0
    reset_after: float = 10.0
    attempts: int | None = None
    """Give up once this many runs in a row have ended before `reset_after`."""


class Policy(Struct, frozen=True):
    """How a process is restarted and stopped. Changing it restarts nothing."""

    restart: RestartRule = "always"
    stop_signal: str = "SIGTERM"
    stop_timeout: float = 10.0
    backoff: Backoff = Backoff()


class Generation(Struct, frozen=True):
    number: int
    id: str
    """Unique everywhere; spawning is idempotent by it."""


class Child(Struct, frozen=True):
    """A process of the operating system. A pid alone may be anybody's."""

    realm: str
    """The boot and the data folder within which the rest means something."""
    pid: int
    start_ticks: int


class Watcher(Struct, frozen=True):
    """The owner (by epoch) and the guardian (by pid) that last saw a child."""

    epoch: int
    guardian: int


class Exit(Struct, frozen=True):
    kind: ExitKind
    code: int | None
    signal: str | None
    at: float


class Stopping(Struct, frozen=True):
    since: float
    signal: str
    """The stop signal, and SIGKILL once the timeout has passed."""
    timeout: float
    sent_at: float | None = None


class Run(Struct, frozen=True):
    """A generation, from before its spawn until the last of its descendants is gone."""

    generation: Generation
    spec: str
    child: Child | None = None
    started_at: float = 0.0
    watcher: Watcher | None = None
    ready: bool = False
    stopping: Stopping | None = None
    over: bool = False
    """The child has exited, or it is known that there never was one."""


class Process(State):
    spec: str | None = None
    """The digest of the launch spec, or None if the config has no such process."""
    policy: Policy = Policy()
    wanted: Literal["up", "stopped", "down"] = "down"
    """`stopped` is the user's word about this process, which `up` respects."""
    start_owed: bool = False
    """A new generation is to begin as soon as there is no run."""
    generation: int = 0
    run: Run | None = None
    realm: str = ""
    """Of the latest child."""
    last_exit: Exit | None = None
    spawn_error: str | None = None
    short_runs: int = 0
    restart_at: float | None = None
    gave_up: bool = False


# Commands from the user.


class Declare(Command):
    """`up` found this process in the config."""

    spec: str
    policy: Policy
    realm: str


class Start(Command):
    pass


class Restart(Command):
    pass


class Stop(Command):
    reason: StopReason = "stop"


# Commands from handlers and timers. Each names the generation that it is about.


class Report(Command):
    generation: int


class NoteStarted(Report):
    child: Child
    at: float
    watcher: Watcher


class NoteNotStarted(Report):
    error: str | None
    """None if no spawn was tried."""


class NoteSeen(Report):
    watcher: Watcher


class NoteSignalled(Report):
    signal: str
    processes: int


class NoteExited(Report):
    code: int | None = None
    signal: str | None = None
    at: float | None = None
    """None if nobody saw it happen."""
    leftovers: int = 0
    other_realm: bool = False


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


class SpawnBegun(Event):
    generation: int
    id: str
    spec: str


class SpawnFailed(Event):
    generation: int
    error: str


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


class ProcessSeenAgain(Event):
    """A new owner or a new guardian found the child still running."""

    generation: int
    pid: int
    epoch: int
    guardian: int


class StopBegun(Event):
    generation: int
    signal: str
    timeout: float
    at: float


class SignalSent(Event):
    generation: int
    signal: str
    processes: int
    at: float


class StopTimedOut(Event):
    generation: int


class ProcessExited(Event):
    generation: int
    kind: ExitKind
    code: int | None
    signal: str | None
    at: float


class GenerationEnded(Event):
    """No descendant is left, and the output is in its files, but for `lost_bytes`."""

    generation: int
    lost_bytes: int


class RestartScheduled(Event):
    short_runs: int
    delay: float
    at: float


class GaveUp(Event):
    short_runs: int


# Effects.


class Spawn(Effect):
    generation: Generation
    spec: str


class FindChild(Effect):
    """Learn whether a spawn that is no longer wanted has happened."""

    generation: Generation


class Watch(Effect):
    generation: Generation
    child: Child
    watcher: Watcher


class SendSignal(Effect):
    """To the child and all its descendants."""

    generation: Generation
    child: Child
    signal: str


class Clear(Effect):
    """See the last descendant gone, and the last output kept."""

    generation: Generation
    child: Child | None
    kill: bool


ProcessCommand = (
    Declare
    | Start
    | Restart
    | Stop
    | NoteStarted
    | NoteNotStarted
    | NoteSeen
    | NoteSignalled
    | NoteExited
    | NoteCleared
    | Escalate
    | EndBackoff
)
RunEvent = SpawnAbandoned | ProcessReady | ProcessSeenAgain | StopBegun | SignalSent | StopTimedOut
"""The events that change nothing but the run."""
ProcessEvent = (
    ProcessDeclared
    | StartRequested
    | StopRequested
    | SpawnBegun
    | SpawnFailed
    | ProcessStarted
    | ProcessExited
    | GenerationEnded
    | RestartScheduled
    | GaveUp
    | RunEvent
)
ProcessEffect = Spawn | FindChild | Watch | SendSignal | Clear
