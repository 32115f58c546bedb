"""Words for the instance machine."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from durafold.supervisor.instance.state import APP_PREFIX, LITESTREAM_PREFIX, Instance
from durafold.supervisor.process.model import process
from durafold_projections.why.explanation import Run, Subject
from durafold_projections.why.teller import Case, Phrase, Teller, hold_up, span
from durafold_projections.why.tellers.process import exit_of

_PARKS = {
    "idle": "it was idle",
    "ended": "its app had ended",
    "changed": "its config had changed",
    "down": "the supervisor was going down",
    "move": "it was to move",
}
_OF_LITESTREAM = (
    *("RestoreDatabase", "StartReplication", "ConfirmLastWrite", "StopReplication"),
    *("CompareReplica", "RebuildReplica"),
)
_PROCESSES = {
    "LaunchApp": APP_PREFIX,
    "StopApp": APP_PREFIX,
    **dict.fromkeys(_OF_LITESTREAM, LITESTREAM_PREFIX),
}


class OfInstance(Teller):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "InstanceDeclared": "it was configured",
        "InstanceRemoved": "it left the config",
        "InstanceSuspended": "it was not to wake any more",
        "InstanceResumed": "it could wake again",
        "WakeRequested": "it was wanted awake",
        "ParkRequested": "it was no longer wanted awake",
        "WakeBegun": "the wake began",
        "FreshBootChosen": "it had no data anywhere, so it was to boot fresh",
        "LocalCopyChosen": "its local database was to be used",
        "RestoreBegun": "its database was to be restored, up to transaction {txid}",
        "StagingFound": "a staged copy was found, up to transaction {txid}",
        "PromotionBegun": "the staged copy was to replace the replica",
        "StagingPromoted": "the staged copy had replaced the replica",
        "StagingDropped": "the staged copy was dropped",
        "DatabaseReady": "its database was sound",
        "TransactionReplicated": "the replica had transaction {txid}",
        "LaunchBegun": "its app was to start",
        "LaunchSkipped": "its app was not needed",
        "InstanceAwake": "its app was ready",
        "WakeFailed": "the wake failed: {failure[message]}",
        "AppEnded": "its app ended unasked: {how}",
        "ParkBegun": lambda it: (
            "parking began" + (f", since {why}" if (why := _PARKS.get(it["reason"])) else "")
        ),
        "RequestsDrained": "no request was open any more",
        "AppStopped": "its app had stopped",
        "ParkFailed": "parking failed: {failure[message]}",
        "ComparisonBegun": "a restore of its replica was to be compared with its local database",
        "ReplicaMatched": "a restore of transaction {match[txid]} was the same as its database",
        "RebuildBegun": "its replica was to be rebuilt, since {why}",
        "ReplicaRebuilt": "a new replica was the same as its local database",
        "ReplicaSwitched": "the new replica had taken the old one's place",
        "ReplicationFaltered": "its replication faltered: {failure[message]}",
        "ReplicationRecovered": "its replication had caught up",
        "DatabaseMarked": "its database was marked as its own",
        "DatabaseForgotten": "whichever database its replica held was to be taken as its own",
        "ConfirmationLapsed": "its replica was to be checked before it was copied",
        "RemovalBegun": "its local database was to be removed",
        "LocalCopyRemoved": "its local database was removed",
        "InstanceParked": "it was parked",
        "MoveBegun": "a move to {target} began",
        "MoveAccepted": "the target accepted it",
        "CopyBegun": "its replica was to be copied, up to transaction {txid}",
        "CopyStaged": "the copy was staged at the target",
        "InstanceMoved": "the target had taken it over",
        "MoveAbandoned": "the move was abandoned: {failure[message]}",
        "MoveWithdrawn": "the target knew that the move was off",
        "InstanceReclaimed": "it was reclaimed",
        "ArrivalExpected": "another supervisor offered to move it here",
        "InstanceArrived": "it arrived, with transaction {txid}",
        "ArrivalCalledOff": "the move to here was called off",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "Survey": "the listing of its replica",
        "VetStaging": "a trial restore of the staged copy",
        "PromoteStaging": "the staged copy to replace the replica",
        "DropStaging": "the staged copy to be dropped",
        "RestoreDatabase": "the restore of its database",
        "CheckDatabase": "the check of its database",
        "StartReplication": "Litestream to replicate",
        "LaunchApp": "its app to be ready",
        "WatchApp": "the end of its app, whenever that comes",
        "AwaitIdle": lambda it: f"{span(it['seconds'])} without a request",
        "DrainRequests": "its open requests to end",
        "StopApp": "its app to stop",
        "ConfirmLastWrite": "its last write to reach the replica",
        "StopReplication": "Litestream to stop",
        "CompareReplica": "a restore of its replica to be compared with its local database",
        "RebuildReplica": "a new replica to be made from its local database",
        "SwitchReplica": "the new replica to take the old one's place",
        "RemoveLocalCopy": "its local database to be removed",
        "OfferMove": "{move[target]} to accept the move",
        "StageCopy": "its replica to be copied to the target",
        "HandOver": "{move[target]} to take it over",
        "WithdrawMove": "{move[target]} to hear that the move is off",
    }
    timers: ClassVar[Mapping[str, str]] = {"Resume": "the next try"}

    def summary(self, case: Case) -> str:
        it: Instance = case.state
        said = f"is {case.trail.stage}"
        if case.trail.stage == "moved":
            said = f"has moved to {it.moved_to}"
        elif it.move:
            said += f" to {it.move.target}"
        elif it.setup is None and it.stint is None:
            said = "is no longer in the config"
        failure = f", after a failure: {it.failure.message}" if it.failure else ""
        if it.trouble and not failure:
            failure = f", but its replica may lack writes: {it.trouble.failure.message}"
        return said + (hold_up(case) or failure)

    def run(self, case: Case) -> Run | None:
        effect = case.trouble and case.trouble.effect
        prefix = LITESTREAM_PREFIX if effect and effect.name in _OF_LITESTREAM else APP_PREFIX
        it = case.log.states(process).get(key := prefix + case.subject.key)
        if it is None or not it.generation:
            return None
        last = it.last_exit if it.run is None or it.run.over else None
        return Run(key, it.generation, exit=last and exit_of(last))

    def related(self, case: Case) -> Iterator[Subject]:
        prefixes = (_PROCESSES[it.effect] for it in case.awaiting if it.effect in _PROCESSES)
        keys = (prefix + case.subject.key for prefix in prefixes)
        return (Subject(process.name, key) for key in keys if key in case.log.states(process))
