"""The rules for the supervisor itself. There is one instance, with the key `KEY`.

Invariants:

- Each owner has a higher epoch than all before it. What an earlier owner reports is dropped.
- An owner that a survivor brought back can't undo a `down`.
- Until it is down, the supervisor always has a guardian or is getting one.
- Going down, once begun, is finished by whichever owner comes next: first the processes, then the
  guardian.
"""

from typing import Literal

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace

KEY = "supervisor"


class Owner(State):
    phase: Literal["down", "up", "stopping", "dismissing"] = "down"
    epoch: int = 0
    pid: int | None = None
    realm: str = ""
    guardian: int | None = None
    """Its pid."""
    linked: bool = False
    """Whether the guardian has accepted the present epoch."""


class Claim(Command):
    """A new owner, which holds the owner's lock, takes charge."""

    pid: int
    realm: str
    revived: bool
    """Started by a survivor, and not by `up` or `down`."""
    fenced_at: int = 0
    """The highest epoch that a guardian has seen. A restored log may be behind it."""


class KeepUp(Command):
    """Sent along with whatever may start a process, so that none starts while going down."""


class Retire(Command):
    reason: str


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


class OwnerLost(Event):
    """Recorded by its successor."""

    epoch: int
    pid: int


class OwnerRetired(Event):
    epoch: int
    reason: str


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
    epoch: int


class DismissGuardian(Effect):
    epoch: int


OwnerCommand = (
    Claim
    | KeepUp
    | Retire
    | ShutDown
    | NoteGuardian
    | NoteGuardianLost
    | NoteProcessesStopped
    | NoteGuardianDismissed
)
OwnerEvent = (
    OwnerStarted
    | OwnerLost
    | OwnerRetired
    | GuardianStarted
    | GuardianSeenAgain
    | GuardianLost
    | ShutdownBegun
    | ProcessesStopped
    | ShutdownCompleted
)
OwnerEffect = LinkGuardian | WatchGuardian | AwaitProcesses | DismissGuardian


def decide(state: Owner, command: OwnerCommand, ctx: Context) -> list[OwnerEvent]:
    events: list[OwnerEvent] = []
    match command:
        case Claim(revived=True) if state.phase == "down":
            raise Refused("down", "the supervisor is down: start it with `durafold up`")
        case Claim(pid, realm, _, fenced_at):
            if state.pid is not None:
                events.append(OwnerLost(state.epoch, state.pid))
            if state.guardian is not None and realm != state.realm:
                events.append(GuardianLost(state.guardian))
            events.append(OwnerStarted(max(state.epoch, fenced_at) + 1, pid, realm))
        case KeepUp() | Retire() if state.phase != "up":
            raise Refused(
                "going_down", "the supervisor is going down: `durafold up` starts it anew"
            )
        case Retire(reason) if state.pid is not None:
            events.append(OwnerRetired(state.epoch, reason))
        case ShutDown() if state.phase == "up":
            events.append(ShutdownBegun())
        case Report(epoch) if epoch != state.epoch or state.phase == "down":
            pass
        case NoteGuardian(_, pid) if not state.linked:
            if state.guardian not in (None, pid):
                events.append(GuardianLost(state.guardian))
            events.append(GuardianSeenAgain(pid) if pid == state.guardian else GuardianStarted(pid))
        case NoteGuardianLost() if state.linked and state.guardian is not None:
            events.append(GuardianLost(state.guardian))
        case NoteProcessesStopped() if state.phase == "stopping":
            events.append(ProcessesStopped())
        case NoteGuardianDismissed() if state.phase == "dismissing":
            events.append(ShutdownCompleted())
    return events


def evolve(state: Owner, event: OwnerEvent) -> Owner:
    match event:
        case OwnerStarted(epoch, pid, realm):
            phase = "up" if state.phase == "down" else state.phase
            return replace(state, phase=phase, epoch=epoch, pid=pid, realm=realm, linked=False)
        case OwnerLost() | OwnerRetired():
            return replace(state, pid=None)
        case GuardianStarted(pid) | GuardianSeenAgain(pid):
            return replace(state, guardian=pid, linked=True)
        case GuardianLost():
            return replace(state, guardian=None, linked=False)
        case ShutdownBegun():
            return replace(state, phase="stopping")
        case ProcessesStopped():
            return replace(state, phase="dismissing")
        case ShutdownCompleted():
            return replace(state, phase="down", pid=None, guardian=None, linked=False)


def pending(state: Owner) -> list[OwnerEffect]:
    if state.phase == "down":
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
    return sum(isinstance(e, attending) for e in pending(state)) == (state.phase != "down")


owner = Machine(
    "owner",
    Owner,
    decide,
    evolve,
    pending,
    invariants=[down_means_nobody_is_left, the_guardian_is_attended_to_until_down],
)
