"""The state of the process machine: the values that it is made of, and its named stages."""

from typing import Literal

from msgspec import Struct

from durafold import State

RestartRule = Literal["always", "on-failure", "never"]
ExitKind = Literal["clean", "error", "signal", "requested", "unknown"]
HookName = Literal["quiet", "drain", "stop", "activate"]
Phase = Literal["starting", "running", "stopping", "stopped", "exited", "backoff", "failed"]
Role = Literal["service", "per_release", "companion", "proxied", "singleton"]
Ailment = Literal["not_ready", "not_live", "memory", "not_activated", "not_quieted"]
Activation = Literal["inactive", "activating", "active", "quieting", "doubtful"]
StopOrder = Literal["top-down", "at-once"]


class Backoff(Struct, frozen=True):
    delay: float = 0.25
    factor: float = 2.0
    max_delay: float = 30.0
    reset_after: float = 10.0
    attempts: int | None = None
    """Give up once this many runs in a row have ended before `reset_after`."""


class Probe(Struct, frozen=True):
    kind: Literal["http", "tcp", "command"]
    target: str
    """The digest of a spec that holds the URL, the address or the command."""
    interval: float
    timeout: float
    """Of one check."""
    failures: int = 1
    """It is no longer live after this many in a row."""
    patience: float | None = None
    """It has this long to get ready."""


class Hook(Struct, frozen=True):
    name: HookName
    command: str
    """The digest of a spec."""
    timeout: float | None


class Ports(Struct, frozen=True):
    """From `low` to `high`, both included."""

    low: int
    high: int

    @property
    def room(self) -> int:
        """For how many replicas. They count up from a fixed port."""
        return (LAST_PORT if self.low == self.high else self.high) - self.low + 1


LAST_PORT = 65535

# Below the range from which Linux takes the ports of outgoing connections.
ANY_PORT = Ports(20000, 32767)


class Timing(Struct, frozen=True):
    """When a scheduled task runs."""

    cron: str
    zone: str
    """Empty in a config that names none. The owner then puts in its own."""
    overlap: bool = False


class Policy(Struct, frozen=True, omit_defaults=True):
    """How a process is watched, restarted and stopped. Changing it restarts nothing."""

    restart: RestartRule = "always"
    stop_signal: str = "SIGTERM"
    stop_timeout: float | None = 10.0
    backoff: Backoff = Backoff()
    hooks: tuple[Hook, ...] = ()
    ready: Probe | None = None
    live: Probe | None = None
    memory: int | None = None
    ports: Ports | None = None
    """The spec says the same, so a change of this one does restart."""
    task: bool = False
    """Those that come after it wait for it to succeed, and not just to run."""
    after: tuple[str, ...] = ()
    has_dependents: bool = False
    replicas: int | None = None
    """As in the config."""
    scaled: int | None = None
    """What `scale` has made of that. Only replica 0 has it."""
    role: Role = "service"
    """All but a service belong to a release."""
    drain_at_switch: bool = False
    essential: bool = True
    """A container ends once it has failed for good."""
    stop_order: StopOrder = "top-down"
    autostart: bool = True
    """Whether `up`, a deploy and a reboot start it. They never start a scheduled task."""
    schedule: Timing | None = None
    routes: tuple[str, ...] = ()
    """Of a proxied process, such as "example.com/api". With none, it gets what no other does."""
    watch: tuple[str, ...] = ()
    """Patterns of files, from the process's folder. A change to one restarts it."""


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


class Foreigner(Struct, frozen=True):
    """A process that durafold did not start, and the files that it writes to."""

    child: Child
    stdout: str | None
    stderr: str | None
    port: int | None


class Watcher(Struct, frozen=True):
    """The owner (by epoch) and the guardian (by pid) that last saw a child."""

    epoch: int
    guardian: int


class Cause(Struct, frozen=True):
    """Why a child ended, where its exit status does not say."""

    reason: Ailment | Literal["oom"]
    detail: str


class Exit(Struct, frozen=True):
    kind: ExitKind
    code: int | None
    signal: str | None
    at: float
    cause: Cause | None = None


class OomKills(Struct, frozen=True):
    """How many processes of a generation the kernel has killed, and when the last was noticed."""

    generation: int
    count: int
    at: float
    detail: str


class Fault(Struct, frozen=True):
    ailment: Ailment
    detail: str


StopStep = Literal[
    "dependents",  # Those that come after the process stop first.
    "requests",  # A proxied process answers the requests that it has.
    "hook",  # The first of the remaining hooks runs.
    "signal",  # The stop signal is being sent or, after the timeout, SIGKILL.
    "descendants",  # The top of the tree has had the signal, and the rest gets it in turn.
    "grace",  # The signal has gone to all, or the stop hook has run. They have until the timeout.
    "killed",  # SIGKILL has been sent.
]


class Stopping(Struct, frozen=True):
    """A stop that has begun. It keeps the signal, timeout and hooks that it began with."""

    since: float
    signal: str
    """The stop signal, and SIGKILL once the timeout has passed."""
    timeout: float | None
    sent_at: float | None = None
    behind_dependents: bool = False
    """The requests that a proxied process has yet to answer count among them."""
    hooks: tuple[Hook, ...] = ()
    """Those that have yet to end."""
    by_hook: bool = False
    """The stop hook took the place of the signal."""
    order: StopOrder = "at-once"
    requests_left: bool = False
    """Its dependents are gone, and only its requests are awaited."""

    @property
    def step(self) -> StopStep:
        if self.behind_dependents:
            return "requests" if self.requests_left else "dependents"
        if self.hooks:
            return "hook"
        if self.sent_at is None:
            return "signal"
        if self.by_hook:
            return "grace"
        if self.signal == "SIGKILL":
            return "killed"
        return "descendants" if self.order == "top-down" else "grace"

    @property
    def deadline(self) -> float | None:
        """The timeout counts from the signal, so that time without an owner does not use it up."""
        return None if self.sent_at is None or self.timeout is None else self.sent_at + self.timeout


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
    ports: Ports | None = None
    port: int | None = None
    foreigner: Foreigner | None = None
    signals: tuple[str, ...] = ()
    """The user's, yet to be passed on."""
    signals_passed: int = 0
    quieted: bool = False
    """Its quiet hook has run ahead of any stop."""
    activation: Activation = "inactive"
    """For a process with an `activate` hook. See rules/activation.py."""
    quiet_failure: str | None = None
    """Why it is `doubtful`."""

    @property
    def known_child(self) -> Child | None:
        return self.foreigner.child if self.foreigner else self.child


class Process(State):
    spec: str | None = None
    """The digest of the launch spec, or None if the config has no such process."""
    policy: Policy = Policy()
    wanted: Literal["up", "stopped", "down"] = "down"
    """`stopped` is the user's word about this process, which `up` respects."""
    start_owed: bool = False
    """A new generation is to begin as soon as there is no run, and its dependencies are met."""
    generation: int = 0
    run: Run | None = None
    realm: str = ""
    """Of the latest child."""
    last_exit: Exit | None = None
    spawn_error: str | None = None
    short_runs: int = 0
    restart_at: float | None = None
    gave_up: bool = False
    automatic: bool = False
    """The latest start is the restart rule's, so nobody is waiting to hear how it went."""
    spawn_code: str | None = None
    port: int | None = None
    """The latest one, which the next generation gets again if it can."""
    fault: Fault | None = None
    """Why the latest generation was stopped unasked."""
    quiet: bool = False
    """It is to go on running, but each generation gets its quiet hook once it is ready."""
    keeps_scale: bool = False
    """It is down only because the host ended the supervisor."""
    oom_kills: OomKills | None = None
    """Of the latest generation, or of the one before if the restart rule replaced it."""
    left_out: bool = False
    """It would have been started, had `up` not named other processes."""
    removal_owed: bool = False
    """It has left the config or its release, and is removed once its scheduled run has ended."""
    to_be_active: bool = False
    """Each generation gets its `activate` hook once it is ready."""
    insisted: bool = False
    """It is to be inactive, even if that takes a new generation."""
    watched_since: float | None = None
    """When the latest generation was begun, if files were watched then."""
    changed_file: str | None = None
    """What the latest start is owed to, if it was `watch`."""


Stage = Literal[
    # Without a run:
    "stopped",  # It is not wanted.
    "exited",  # It has ended, and the restart rule leaves it so.
    "failed",  # The restart rule has given up.
    "backoff",  # A restart is scheduled.
    "waiting",  # A start is owed, once what it comes after is ready.
    "due",  # A start is owed now. The same decision begins it, so no commit ends here.
    # With one:
    "spawning",  # It is getting its port and its child, or adopting a child.
    "cancelling",  # A stop came during the spawn, so it has to learn whether there is a child.
    "starting",  # The child runs, and is not ready.
    "ready",
    "stopping",  # The child runs, and `Stopping.step` says how far its stop has come.
    "clearing",  # The child has ended, or never was. Its descendants and output may remain.
]


def stage(state: Process) -> Stage:
    """Where the process stands. The rules go by this, which is derived and never stored."""
    if run := state.run:
        if run.over:
            return "clearing"
        if run.child is None:
            return "cancelling" if run.stopping else "spawning"
        return "stopping" if run.stopping else "ready" if run.ready else "starting"
    if state.wanted != "up":
        return "stopped"
    if state.start_owed:
        return "waiting" if state.policy.after else "due"
    if state.restart_at is not None:
        return "backoff"
    return "failed" if state.gave_up else "exited"


def phase(state: Process) -> Phase:
    """The one word that `status` shows."""
    match current := stage(state):
        case "waiting" | "due" | "spawning":
            return "starting"
        case "ready":
            return "running"
        case "cancelling" | "clearing":
            return "stopping"
    return current


def is_at_rest(state: Process) -> bool:
    """Whether it has no run, and none is to come unless somebody asks."""
    return stage(state) in ("stopped", "exited", "failed")


def known_kills(state: Process) -> int:
    """How many processes of the latest generation the kernel's OOM killer has ended."""
    kills = state.oom_kills
    return kills.count if kills and kills.generation == state.generation else 0
