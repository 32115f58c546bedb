"""The rules for the supervisor itself. There is one instance, with the key `KEY`.

Invariants:

- Each owner has a higher epoch than all before it. What an earlier owner reports is dropped.
- An owner that a survivor brought back can't undo a `down`.
- Until it is down, the supervisor always has a guardian or is getting one.
- Going down, once begun, is finished by whichever owner comes next: first the processes, then the
  guardian.
- At most one replacement is prepared, and only against the present epoch and authority. Until it
  is aborted, or its candidate or another owner has taken charge, nothing may be asked of the
  supervisor.
- A prepared replacement ends: by its commit, its deadline, or the death of either party.
- An owner that a survivor brought back never changes the authority.
"""

from typing import Literal

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, Refused, Send, State, Timer, replace

KEY = "supervisor"

Force = Literal["deadline", "legacy"]
"""Why a candidate killed the incumbent."""

_WHY_KILLED: dict[Force, str] = {
    "deadline": "the incumbent did not retire in time, and was killed",
    "legacy": "the incumbent has no replacement protocol, and was killed",
}


class Authority(Struct, frozen=True):
    """The digests of what an owner runs with. Any other takes another owner.

    Unlike a `State`, it ignores unknown fields: it also comes from candidates of later versions.

    The config's digest covers its meaning and its env files, but not comments, layout or order. It
    is keyed, so it gives no secret away. The runtime's covers the files of the copy, durafold's
    version, and the interpreter's path and version.
    """

    config: str
    runtime: str


class Replacement(State):
    id: str
    authority: Authority
    pid: int
    start_ticks: int
    deadline: float


class Transition(State):
    mode: Literal["atomic", "deadline", "legacy"]
    reason: str


class Owner(State):
    phase: Literal["down", "up", "stopping", "dismissing"] = "down"
    """Going down is "stopping" the processes, and then "dismissing" the guardian."""
    epoch: int = 0
    pid: int | None = None
    realm: str = ""
    guardian: int | None = None
    """Its pid."""
    linked: bool = False
    """Whether the guardian has accepted the present epoch."""
    authority: Authority | None = None
    prepared: Replacement | None = None
    heir: str | None = None
    """The replacement that is committed, and whose candidate has yet to take charge."""
    transition: Transition | None = None
    """How the present authority came to be, if by a replacement."""
    begun_by: str | None = None
    """The id of the `up` that found nothing running. It outlasts owners, until `down`."""


class Claim(Command):
    """A new owner, which holds the owner's lock, takes charge."""

    pid: int
    realm: str
    revived: bool
    """Started by a survivor, and not by `up` or `down`."""
    fenced_at: int = 0
    """The highest epoch that a guardian has seen. A restored log may be behind it."""
    authority: Authority | None = None
    """None for whichever the log has."""
    replacement: str | None = None
    """The one that it was the candidate of, however far that got."""
    ousted: Force | None = None
    begun_by: str | None = None
    """The id of the `up` that it was started for, if that found nothing running."""


class Prepare(Command):
    id: str
    epoch: int
    expected: Authority | None
    authority: Authority
    pid: int
    start_ticks: int
    timeout: float


class Commit(Command):
    id: str


class Abort(Command):
    id: str
    reason: str


class KeepUp(Command):
    """Sent along with whatever may start a process, so that none starts while going down."""


class KeepAuthority(Command):
    """Sent along with any other request's commands, so that none gets past a fence."""


class ShutDown(Command):
    pass


class Report(Command):
    epoch: int


class NoteGuardian(Report):
    pid: int


class NoteGuardianLost(Report):
    pass


class NoteProcessesStopped(Report):
    pass


class NoteGuardianDismissed(Report):
    pass


class OwnerStarted(Event):
    epoch: int
    pid: int
    realm: str
    authority: Authority | None = None
    begun_by: str | None = None


class OwnerLost(Event):
    """Recorded by its successor."""

    epoch: int
    pid: int


class ReplacementPrepared(Event):
    replacement: Replacement


class ReplacementCommitted(Event):
    id: str
    epoch: int
    pid: int
    authority: Authority
    reason: str


class ReplacementAborted(Event):
    id: str
    reason: str


class IncumbentKilled(Event):
    mode: Force


class GuardianStarted(Event):
    pid: int


class GuardianSeenAgain(Event):
    pid: int


class GuardianLost(Event):
    pid: int


class ShutdownBegun(Event):
    pass


class ProcessesStopped(Event):
    pass


class ShutdownCompleted(Event):
    pass


class LinkGuardian(Effect):
    """Reach the guardian, starting one if there is none."""

    epoch: int


class WatchGuardian(Effect):
    epoch: int
    pid: int


class AwaitProcesses(Effect):
    """Served by a reaction."""

    epoch: int


class DismissGuardian(Effect):
    epoch: int


class WatchCandidate(Effect):
    id: str
    pid: int
    start_ticks: int


OwnerCommand = (
    Claim
    | Prepare
    | Commit
    | Abort
    | KeepUp
    | KeepAuthority
    | ShutDown
    | NoteGuardian
    | NoteGuardianLost
    | NoteProcessesStopped
    | NoteGuardianDismissed
)
OwnerEvent = (
    OwnerStarted
    | OwnerLost
    | ReplacementPrepared
    | ReplacementCommitted
    | ReplacementAborted
    | IncumbentKilled
    | GuardianStarted
    | GuardianSeenAgain
    | GuardianLost
    | ShutdownBegun
    | ProcessesStopped
    | ShutdownCompleted
)
OwnerEffect = LinkGuardian | WatchGuardian | AwaitProcesses | DismissGuardian | WatchCandidate


def is_fenced(state: Owner) -> bool:
    return state.prepared is not None or state.heir is not None


def fenced() -> Refused:
    return Refused("fenced", "this owner is being replaced, and did nothing: ask again in a moment")


def going_down() -> Refused:
    return Refused("going_down", "the supervisor is going down: `durafold up` starts it anew")


def decide(state: Owner, command: OwnerCommand, ctx: Context) -> list[OwnerEvent]:
    match command:
        case Claim():
            return _claim(state, command, ctx)
        case Prepare():
            return _prepare(state, command, ctx)
        case Commit(id) if id == state.heir:
            return []  # A repeat.
        case Commit(id) if state.prepared and state.prepared.id == id:
            return [_committed(state, state.prepared)]
        case Commit():
            raise Refused("not_prepared", "that replacement was aborted, or never prepared")
        case Abort(id, reason):
            is_prepared = state.prepared is not None and state.prepared.id == id
            return [ReplacementAborted(id, reason)] if is_prepared else []
        case KeepUp() | KeepAuthority() | ShutDown() if is_fenced(state):
            raise fenced()
        case KeepUp() if state.phase != "up":
            raise going_down()
        case KeepUp() | KeepAuthority():
            return []
        case ShutDown():
            return [ShutdownBegun()] if state.phase == "up" else []
        case Report():
            return [] if _is_late(state, command) else _take_report(state, command)


def _is_late(state: Owner, report: Report) -> bool:
    """Whether it is an earlier owner's, or about a step that is over."""
    if report.epoch != state.epoch or state.phase == "down" or state.heir:
        return True
    match report:
        case NoteGuardian():
            return state.linked
        case NoteGuardianLost():
            return not state.linked
        case NoteProcessesStopped():
            return state.phase != "stopping"
        case _:
            return state.phase != "dismissing"


def _take_report(state: Owner, report: Report) -> list[OwnerEvent]:
    lost: list[OwnerEvent] = [] if state.guardian is None else [GuardianLost(state.guardian)]
    match report:
        case NoteGuardian(_, pid) if pid == state.guardian:
            return [GuardianSeenAgain(pid)]
        case NoteGuardian(_, pid):
            return [*lost, GuardianStarted(pid)]
        case NoteGuardianLost():
            return lost
        case NoteProcessesStopped():
            return [ProcessesStopped()]
        case _:
            return [ShutdownCompleted()]


def _prepare(state: Owner, prepare: Prepare, ctx: Context) -> list[OwnerEvent]:
    if prepare.id in (state.heir, state.prepared and state.prepared.id):
        return []  # A repeat.
    if is_fenced(state):
        raise fenced()
    if state.phase != "up":
        raise going_down()
    if (prepare.epoch, prepare.expected) != (state.epoch, state.authority):
        raise Refused("authority_changed", "another owner has taken charge meanwhile")
    candidate = prepare.id, prepare.authority, prepare.pid, prepare.start_ticks
    return [ReplacementPrepared(Replacement(*candidate, ctx.now + prepare.timeout))]


def _claim(state: Owner, claim: Claim, ctx: Context) -> list[OwnerEvent]:
    authority, id, prepared = claim.authority or state.authority, claim.replacement, state.prepared
    if claim.revived and state.phase == "down":
        raise Refused("down", "the supervisor is down: start it with `durafold up`")
    if claim.revived and state.authority not in (None, authority):
        raise Refused("superseded", "a replacement has superseded this owner: run `durafold up`")
    events: list[OwnerEvent] = []
    if prepared and prepared.id != id:
        events.append(ReplacementAborted(prepared.id, "another owner took charge"))
        prepared = None
    epoch, inherits = state.epoch, id is not None and id == state.heir
    # The incumbent is dead, so the candidate records what was left for the incumbent to record.
    if id and authority and claim.ousted and not prepared and not inherits:
        prepared = Replacement(id, authority, claim.pid, 0, ctx.now)
        events.append(ReplacementPrepared(prepared))
    if prepared:
        events.append(_committed(state, prepared))
    elif state.pid is not None and not inherits:
        events.append(OwnerLost(state.epoch, state.pid))
    if claim.ousted:
        events.append(IncumbentKilled(claim.ousted))
    if state.guardian is not None and claim.realm != state.realm:
        events.append(GuardianLost(state.guardian))
    epoch = max(epoch if inherits else epoch + 1, claim.fenced_at + 1)
    return [*events, OwnerStarted(epoch, claim.pid, claim.realm, authority, claim.begun_by)]


def _committed(state: Owner, replacement: Replacement) -> ReplacementCommitted:
    old, new = state.authority, replacement.authority
    same = {
        "config": old and old.config == new.config,
        "code": old and old.runtime == new.runtime,
    }
    reason = f"the {' and the '.join(part for part in same if not same[part]) or 'owner'} changed"
    return ReplacementCommitted(replacement.id, state.epoch + 1, replacement.pid, new, reason)


def evolve(state: Owner, event: OwnerEvent) -> Owner:
    match event:
        case OwnerStarted(epoch, pid, realm, authority, begun_by):
            if authority != state.authority:
                state = replace(state, authority=authority, transition=None)
            phase = "up" if state.phase == "down" else state.phase
            state = replace(state, phase=phase, epoch=epoch, pid=pid, realm=realm)
            return replace(state, linked=False, heir=None, begun_by=begun_by or state.begun_by)
        case OwnerLost():
            return replace(state, pid=None)
        case ReplacementPrepared(replacement):
            return replace(state, prepared=replacement)
        case ReplacementAborted():
            return replace(state, prepared=None)
        case ReplacementCommitted(id, epoch, pid, authority, reason):
            state = replace(state, epoch=epoch, pid=pid, authority=authority, linked=False)
            return replace(state, prepared=None, heir=id, transition=Transition("atomic", reason))
        case IncumbentKilled(mode):
            return replace(state, transition=Transition(mode, _WHY_KILLED[mode]))
        case GuardianStarted(pid) | GuardianSeenAgain(pid):
            return replace(state, guardian=pid, linked=True)
        case GuardianLost():
            return replace(state, guardian=None, linked=False)
        case ShutdownBegun():
            return replace(state, phase="stopping")
        case ProcessesStopped():
            return replace(state, phase="dismissing")
        case ShutdownCompleted():
            return Owner(epoch=state.epoch, realm=state.realm)


def pending(state: Owner) -> list[OwnerEffect | Timer]:
    if (prepared := state.prepared) is None:
        return [*_for_the_guardian(state)]
    expiry = Timer(prepared.deadline, Abort(prepared.id, "the candidate did not commit in time"))
    watch = WatchCandidate(prepared.id, prepared.pid, prepared.start_ticks)
    return [*_for_the_guardian(state), watch, expiry]


def _for_the_guardian(state: Owner) -> list[OwnerEffect]:
    if state.phase == "down" or state.heir:
        return []
    if state.phase == "dismissing":
        return [DismissGuardian(state.epoch)]
    if not state.linked or state.guardian is None:
        return [LinkGuardian(state.epoch)]
    watch = WatchGuardian(state.epoch, state.guardian)
    return [watch, AwaitProcesses(state.epoch)] if state.phase == "stopping" else [watch]


def down_means_nobody_is_left(state: Owner) -> bool:
    return state.phase != "down" or (state.pid is None and state.guardian is None)


def the_guardian_is_attended_to_until_down(state: Owner) -> bool:
    attending = (LinkGuardian, WatchGuardian, DismissGuardian)
    in_charge = state.phase != "down" and state.heir is None
    return sum(isinstance(effect, attending) for effect in pending(state)) == in_charge


def only_a_settled_owner_that_is_up_has_a_candidate(state: Owner) -> bool:
    return state.prepared is None or (state.phase == "up" and state.heir is None)


owner = Machine(
    "owner",
    Owner,
    decide,
    evolve,
    pending,
    invariants=[
        down_means_nobody_is_left,
        the_guardian_is_attended_to_until_down,
        only_a_settled_owner_that_is_up_has_a_candidate,
    ],
)

KEEP_UP = Send(owner, KEY, KeepUp())
KEEP_AUTHORITY = Send(owner, KEY, KeepAuthority())
