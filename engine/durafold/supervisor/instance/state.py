"""The state of the instance machine, and what follows from it."""

from typing import Literal, get_args

from msgspec import Struct

from durafold import Retry, State
from durafold.supervisor.process.state import Policy

APP_PREFIX, LITESTREAM_PREFIX = "instance@", "litestream@"
"""With the host, the keys of its two processes."""

Staging = Literal["promote", "keep"]
Phase = Literal["asleep", "waking", "awake", "parking", "moving", "arriving", "moved", "removing"]
StagingStep = Literal["vetting", "promoting", "dropping"]
WakeStep = Literal["surveying", StagingStep, "restoring", "checking", "attaching", "launching"]
RepairStep = Literal["rebuilding", "switching", "rechecking"]
ParkStep = Literal[
    "draining", "halting", "syncing", "detaching", "comparing", RepairStep, "removing"
]
Step = Literal[WakeStep, "serving", ParkStep]


class Setup(Struct, frozen=True, omit_defaults=True):
    """What the config says, or what `instance add` said."""

    spec: str
    """The digest of a launch spec that lacks the host and its paths."""
    policy: Policy = Policy()
    idle_timeout: float | None = None
    store: str | None = None
    """The folder or the URL that holds the replica."""
    tools: str | None = None
    """The digest of a spec with the path of Litestream and the keys for S3."""
    staging: Staging = "promote"
    replica_timeout: float = 120.0
    added: str | None = None
    """The digest of a spec with the table that `instance add` gave. None for one of the config."""


class Wait(Struct, frozen=True):
    """A step has sent its command to the process machine, and only waits for the outcome."""

    until: Literal["ready", "stopped", "closed"]
    """The app is ready, or has stopped. "closed" is for a cgroup that `down` did not wait for."""
    socket: str = ""
    """Where the app is to listen."""
    realm: str = ""
    """Of the boot in which the app was told to start."""


class WakeCycle(Struct, frozen=True):
    """From the first step of a wake to the last of its parking. Its stored name is `stint`."""

    id: str
    setup: Setup
    step: Step = "surveying"
    txid: int = 0
    """The newest transaction that the survey found, in the replica or in staging."""
    fresh: bool = False
    anew: bool = False
    """Litestream's own notes beside the database are about another replica, and must go."""
    occupied: bool = False
    """A local copy is in the way of the staged one."""
    strict: bool = False
    """A move demanded it of the app's spawn."""
    socket: str | None = None
    wait: Wait | None = None


class Promotion(Struct, frozen=True):
    """A staged copy is to replace the replica."""

    txid: int
    move: str | None
    """None for a copy that was staged by hand."""
    restored: bool = False


class Move(Struct, frozen=True):
    id: str
    target: str
    """The other supervisor's data folder or control socket."""
    setup: Setup
    step: Literal["offering", "leaving", "copying", "handing_over"] = "offering"
    store: str | None = None
    """The target's."""
    replacing: bool = False
    """The user has said that data of the target's own may go."""


class Arrival(Struct, frozen=True):
    """How a move to this supervisor ended."""

    move: str
    accepted: bool


class Failure(Struct, frozen=True):
    code: str
    message: str


class Match(Struct, frozen=True):
    """A restore of the replica, up to `txid`, was the same as the local copy."""

    txid: int
    digest: str


class Trouble(Struct, frozen=True):
    """Why the replica may lack writes that the local copy has."""

    failure: Failure
    since: float


LAGGING, DIFFERS = "replication_lagging", "replica_differs"
"""Codes of a trouble. Only a comparison ends the second, whatever Litestream says."""
ANOTHER_DATABASE = "another_database"


class Instance(State):
    setup: Setup | None = None
    suspended: bool = False
    """The supervisor is down, or going down."""
    wanted: bool = False
    stint: WakeCycle | None = None
    txid: int = 0
    """The newest transaction that is known to be in the replica."""
    local: str | None = None
    """The store that the local copy is replicated to: "" for none, and None without a copy."""
    confirmed: str | None = None
    """The store that has the last transaction. Only with a `match` is its content known too."""
    promotion: Promotion | None = None
    failure: Failure | None = None
    failed_at: float = 0.0
    failures: int = 0
    """In a row, up to `MOST_COUNTED_FAILURES`."""
    refusals: int = 0
    """How often those who waited for a wake were turned away."""
    move: Move | None = None
    moved_to: str | None = None
    withdrawals: tuple[Move, ...] = ()
    """Abandoned moves whose target has yet to hear of that."""
    expected: str | None = None
    """The id of a move to this supervisor."""
    newcomer: bool = False
    """It has arrived, and has not been awake here since."""
    arrivals: tuple[Arrival, ...] = ()
    mark: str | None = None
    """What is written in its database, to tell that from any other."""
    match: Match | None = None
    """It lasts until Litestream next replicates."""
    trouble: Trouble | None = None
    rebuilds: int = 0
    """How often a new replica has taken the place of one that differed."""
    removing: bool = False
    """It has no route any more, and keeps its setup until its replica has all of its data."""


MOST_COUNTED_FAILURES = 10
_RETRY = Retry(delay=0.5, max_delay=256.0)
_LONGEST_PAUSE_FOR_A_REQUEST = 5.0


def is_here(state: Instance) -> bool:
    """Whether this supervisor may touch the database at all."""
    handed_out = state.move is not None and state.move.step in ("copying", "handing_over")
    return not (state.moved_to or state.expected or handed_out)


def is_leaving(state: Instance) -> bool:
    return state.move is not None and state.move.step != "offering"


def is_strict(state: Instance) -> bool:
    return state.move is not None or state.newcomer


def is_spawning(state: Instance) -> bool:
    """Whether a spawn may be under way, with the containment that was due when it began."""
    steps = ("vetting", "promoting", "restoring", "attaching", "launching")
    parking = ("comparing", "rebuilding", "rechecking")
    return state.stint is not None and state.stint.step in (*steps, *parking)


def is_replicating(state: Instance) -> bool:
    """Whether a Litestream that has been started is to run on, and be restarted if it exits."""
    steps = ("launching", "serving", "draining", "halting", "syncing")
    return state.stint is not None and state.stint.step in steps


def should_serve(state: Instance) -> bool:
    able = state.setup is not None and not state.suspended
    return state.wanted and able and is_here(state) and not is_leaving(state)


def is_outdated(state: Instance, cycle: WakeCycle) -> bool:
    now, then = state.setup, cycle.setup
    return now is None or (now.spec, now.store) != (then.spec, then.store)


def is_put_away(state: Instance) -> bool:
    """Whether the configured replica has all of the data, and nothing else has any."""
    confirmed = state.setup is not None and state.confirmed == (state.setup.store or "")
    return confirmed and state.stint is None and state.local is None


def owes_its_replica(state: Instance) -> bool:
    """Whether it has data here that its replica is to take over."""
    unfinished = state.local is not None or state.promotion is not None
    return unfinished and state.setup is not None and state.setup.store is not None


def differs(state: Instance) -> bool:
    return state.trouble is not None and state.trouble.failure.code == DIFFERS


def needs_claim(state: Instance, cycle: WakeCycle) -> bool:
    """Whether this supervisor has data that has yet to reach the cycle's replica, or may have."""
    return state.local == cycle.setup.store or state.promotion is not None


def next_cycle_at(state: Instance) -> float | None:
    """None if none is owed. One that nobody waits for only brings the replica up to date."""
    if state.stint or state.setup is None or state.suspended or not is_here(state):
        return None
    serve = should_serve(state)
    unconfirmed = is_leaving(state) and not is_put_away(state)
    if not (serve or unconfirmed or owes_its_replica(state)):
        return None
    if not state.failures:
        return 0.0
    pause = _RETRY.backoff(state.failures) or 0.0
    awaited = serve or unconfirmed
    return state.failed_at + (min(pause, _LONGEST_PAUSE_FOR_A_REQUEST) if awaited else pause)


def digests_of(state: Instance) -> set[str | None]:
    """The launch specs that it may still need."""
    used: set[str | None] = set()
    for holder in (state, state.stint, state.move, *state.withdrawals):
        if holder and (setup := holder.setup):
            policy = setup.policy
            used |= {setup.spec, setup.tools, setup.added, *(hook.command for hook in policy.hooks)}
            used |= {probe.target for probe in (policy.ready, policy.live) if probe}
    return used


def outcome_of(state: Instance, move: str | None) -> bool | None:
    """Whether a move to this supervisor was accepted. None if it has not ended, or is unknown."""
    return next((arrival.accepted for arrival in state.arrivals if arrival.move == move), None)


def phase(state: Instance) -> Phase:
    """The one word that `instance list` shows."""
    if state.removing:
        return "removing"
    if state.expected:
        return "arriving"
    if state.moved_to:
        return "moved"
    if state.move:
        return "moving"
    if state.stint is None:
        return "waking" if should_serve(state) else "asleep"
    if state.stint.step == "serving":
        return "awake"
    return "waking" if state.wanted and state.stint.step in get_args(WakeStep) else "parking"
