"""The commands, events and effects of the instance machine. model.py has the rules."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event
from durafold.supervisor.instance.state import Failure, Match, Move, Setup, Wait, WakeCycle

ParkReason = Literal["asked", "idle", "ended", "changed", "down", "move", "reboot"]


class Holdings(Struct, frozen=True):
    """What our own listing found under one prefix."""

    objects: int = 0
    txid: int = 0
    """The highest that any of them names."""


# Commands from the user.


class Declare(Command):
    setup: Setup


class Remove(Command):
    pass


class Add(Command):
    setup: Setup
    replacing: bool = False
    """Settings that an earlier `Add` gave may go."""


class BeginRemoval(Command):
    """Of one that was added."""

    force: bool = False
    """Do not wait until its replica has all of its data. The local copy then stays."""


class Suspend(Command):
    """The supervisor is going down."""


class Wake(Command):
    pass


class Park(Command):
    pass


class BeginMove(Command):
    id: str
    target: str
    replacing: bool = False


class CancelMove(Command):
    """At either end."""


class Reclaim(Command):
    """The user vouches that no other supervisor runs this instance."""


# Commands from the other end of a move.


class Expect(Command):
    move: str
    replacing: bool = False
    """The data that the host has here may go."""


class Arrive(Command):
    move: str
    txid: int


class Withdraw(Command):
    move: str


# Commands from handlers and timers.


class Resume(Command):
    """The pause after a failure is over."""


class Report(Command):
    stint: str
    """The id of the wake cycle."""


class NoteSurveyed(Report):
    local: bool
    replica: Holdings = Holdings()
    staged: Holdings = Holdings()
    staged_by: str | None = None
    """The move that is named in staging."""
    claimed_by: str | None = None
    """Where another supervisor is that has claimed the replica."""
    noted: int = 0
    """The newest transaction that Litestream has read from the local copy."""
    forked: bool = False
    """The replica's newest transaction is not the one that the local copy had by that number."""


class NoteDone(Report):
    """The step has succeeded, and has nothing to tell."""

    step: str


class NoteWaiting(Report):
    """It is committed with the step's command to the process machine."""

    step: str
    wait: Wait


class NoteReplicated(Report):
    txid: int
    last: bool
    mark: str | None = None


class NoteMatched(Report):
    step: str
    match: Match


class NoteDiffered(Report):
    """The replica does not give the local copy back, or can't be brought to."""

    step: str
    why: str


class NoteFaltering(Report):
    failure: Failure
    seconds: float
    """Since the replica was last seen to have every write."""


class NoteKeepingUp(Report):
    pass


class NoteAwake(Report):
    socket: str


class NoteRebooted(Report):
    """The machine was rebooted while the app was starting."""


class NoteIdle(Report):
    pass


class NoteAppEnded(Report):
    how: str


class NoteFailed(Report):
    step: str
    failure: Failure


class MoveReport(Command):
    move: str


class NoteOfferAccepted(MoveReport):
    store: str


class NoteStaged(MoveReport):
    objects: int


class NoteHandedOver(MoveReport):
    pass


class NoteMoveFailed(MoveReport):
    """Once it is being handed over, only the target's own refusal may be reported so."""

    step: str
    failure: Failure


class NoteWithdrawn(MoveReport):
    pass


# Events.


class InstanceDeclared(Event):
    setup: Setup


class InstanceRemoved(Event):
    pass


class InstanceAdded(Event):
    setup: Setup


class InstanceRetired(Event):
    """`InstanceRemoved` follows once it is parked."""


class InstanceSuspended(Event):
    pass


class InstanceResumed(Event):
    pass


class WakeRequested(Event):
    pass


class ParkRequested(Event):
    reason: ParkReason


class WakeBegun(Event):
    id: str


class FreshBootChosen(Event):
    pass


class LocalCopyChosen(Event):
    txid: int
    anew: bool


class RestoreBegun(Event):
    txid: int


class StagingFound(Event):
    txid: int
    occupied: bool


class PromotionBegun(Event):
    txid: int


class StagingPromoted(Event):
    pass


class StagingDropped(Event):
    pass


class DatabaseReady(Event):
    txid: int = 0
    """The one that it was restored to, if it was."""


class DatabaseMarked(Event):
    mark: str


class DatabaseForgotten(Event):
    """The user has said that the database in the replica is the right one."""


class TransactionReplicated(Event):
    txid: int
    last: bool
    """The app had stopped, so no write follows it."""


class LaunchBegun(Event):
    strict: bool
    """A move demands it, whatever the config says."""


class LaunchSkipped(Event):
    pass


class WaitBegun(Event):
    wait: Wait


class InstanceAwake(Event):
    socket: str


class WakeFailed(Event):
    failure: Failure
    at: float


class AppEnded(Event):
    how: str


class ParkBegun(Event):
    reason: ParkReason


class RequestsDrained(Event):
    pass


class AppStopped(Event):
    pass


class DetachBegun(Event):
    """Without a replica there is nothing to sync, and only the app's socket to remove."""


class ParkFailed(Event):
    failure: Failure
    at: float


class ComparisonBegun(Event):
    pass


class ReplicaMatched(Event):
    match: Match


class RebuildBegun(Event):
    why: str


class ReplicaRebuilt(Event):
    pass


class ReplicaSwitched(Event):
    pass


class ReplicationFaltered(Event):
    failure: Failure
    since: float


class ReplicationRecovered(Event):
    pass


class RemovalBegun(Event):
    pass


class LocalCopyRemoved(Event):
    pass


class InstanceParked(Event):
    pass


class MoveBegun(Event):
    move: str
    target: str
    replacing: bool = False


class MoveAccepted(Event):
    store: str


class ConfirmationLapsed(Event):
    """Anything may have happened to the replica of an instance that slept."""


class CopyBegun(Event):
    txid: int


class CopyStaged(Event):
    objects: int


class InstanceMoved(Event):
    move: str
    txid: int


class MoveAbandoned(Event):
    move: str
    failure: Failure


class MoveWithdrawn(Event):
    move: str


class InstanceReclaimed(Event):
    pass


class ArrivalExpected(Event):
    move: str


class InstanceArrived(Event):
    move: str
    txid: int


class ArrivalCalledOff(Event):
    move: str


# Effects. Those of a wake cycle are one a step.


class Work(Effect):
    stint: WakeCycle


class Survey(Work):
    """Claim the replica, look for a local copy, and list the replica and staging."""


class VetStaging(Work):
    """Prove by a restore that the staged copy is sound, before anything makes way for it."""


class PromoteStaging(Work):
    """Make the replica equal to the staged copy, and restore from it."""


class DropStaging(Work):
    pass


class RestoreDatabase(Work):
    pass


class CheckDatabase(Work):
    """At a fresh boot, make it first."""


class StartReplication(Work):
    pass


class LaunchApp(Work):
    pass


class AwaitApp(Work):
    """Until it is ready, or has ended."""


class WatchApp(Work):
    """Until it is no longer ready."""


class WatchReplication(Work):
    """Report whenever it falters or recovers, until the replica is known to differ."""


class AwaitIdle(Work):
    seconds: float


class DrainRequests(Work):
    pass


class StopApp(Work):
    pass


class ConfirmLastWrite(Work):
    txid: int
    """The replica is known to have had this one."""


class StopReplication(Work):
    """And remove what the wake cycle has left on disk, other than the database."""


class CompareReplica(Work):
    """Restore the replica, and compare that with the local copy."""


class RebuildReplica(Work):
    """Make a new replica from the local copy, apart from the old one, and compare it."""


class SwitchReplica(Work):
    """Set the old replica aside, and put the new one in its place."""


class RemoveLocalCopy(Work):
    pass


class OfferMove(Effect):
    move: Move


class StageCopy(Effect):
    move: Move
    txid: int


class HandOver(Effect):
    move: Move
    txid: int


class WithdrawMove(Effect):
    move: Move


MoveCommand = (BeginMove | CancelMove | Reclaim | Expect | Arrive | Withdraw) | (
    NoteOfferAccepted | NoteStaged | NoteHandedOver | NoteMoveFailed | NoteWithdrawn
)
StepReport = (
    NoteSurveyed | NoteDone | NoteReplicated | NoteAwake | NoteIdle | NoteAppEnded | NoteFailed
) | (NoteWaiting | NoteRebooted | NoteMatched | NoteDiffered | NoteFaltering | NoteKeepingUp)
InstanceCommand = (Declare | Remove | Add | BeginRemoval | Suspend | Wake | Park | Resume) | (
    StepReport | MoveCommand
)
MoveEvent = (
    (MoveBegun | MoveAccepted | ConfirmationLapsed | CopyBegun | CopyStaged | InstanceMoved)
    | (MoveAbandoned | MoveWithdrawn | InstanceReclaimed)
    | (ArrivalExpected | InstanceArrived | ArrivalCalledOff)
)
CycleEvent = (
    (FreshBootChosen | LocalCopyChosen | RestoreBegun | DatabaseReady | TransactionReplicated)
    | (StagingFound | PromotionBegun | StagingPromoted | StagingDropped)
    | (LaunchBegun | LaunchSkipped | WaitBegun | InstanceAwake | WakeFailed | AppEnded)
    | (ParkBegun | RequestsDrained | AppStopped | DetachBegun | ParkFailed)
    | (RemovalBegun | LocalCopyRemoved | InstanceParked)
)
ReplicaEvent = (
    ComparisonBegun | ReplicaMatched | RebuildBegun | ReplicaRebuilt | ReplicaSwitched
) | (ReplicationFaltered | ReplicationRecovered | DatabaseMarked | DatabaseForgotten)
InstanceEvent = (
    (InstanceDeclared | InstanceRemoved | InstanceSuspended | InstanceResumed)
    | (InstanceAdded | InstanceRetired | WakeRequested | ParkRequested | WakeBegun)
    | (CycleEvent | ReplicaEvent | MoveEvent)
)
MoveEffect = OfferMove | StageCopy | HandOver | WithdrawMove
InstanceEffect = (
    (Survey | VetStaging | PromoteStaging | DropStaging | RestoreDatabase | CheckDatabase)
    | (StartReplication | LaunchApp | AwaitApp | WatchApp | WatchReplication | AwaitIdle)
    | (DrainRequests | StopApp | ConfirmLastWrite | StopReplication | RemoveLocalCopy)
    | (CompareReplica | RebuildReplica | SwitchReplica)
    | MoveEffect
)
