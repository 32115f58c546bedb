"""Words for the instance machine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import (
    ANOTHER_DATABASE,
    APP_PREFIX,
    LITESTREAM_PREFIX,
    Failure,
    Instance,
    Match,
    Setup,
    Wait,
    phase,
)
from durafold.supervisor.process.model import process
from durafold.supervisor.process.words import exit_of
from durafold.words.amounts import span
from durafold.words.base import Case, Phrase, Run, Subject, Words, hold_up

_PARKS = {
    "idle": "it was idle",
    "ended": "its app had ended",
    "changed": "its config had changed",
    "down": "the supervisor was going down",
    "move": "it was to move",
    "reboot": "a reboot had cut its start short",
}
_WAITS = {
    "ready": "its app was told to start",
    "stopped": "its app was told to stop",
    "closed": "Litestream was told to stop, since a cgroup did not close for `down`",
}
_OF_LITESTREAM = (
    *("RestoreDatabase", "StartReplication", "ConfirmLastWrite", "StopReplication"),
    *("CompareReplica", "RebuildReplica"),
)
_PROCESSES = {
    "LaunchApp": APP_PREFIX,
    "AwaitApp": APP_PREFIX,
    "StopApp": APP_PREFIX,
    **dict.fromkeys(_OF_LITESTREAM, LITESTREAM_PREFIX),
}


class InstanceWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "InstanceDeclared": "it was configured",
        "InstanceAdded": "it was added",
        "InstanceRetired": "it was to be removed, once its data was safe",
        "InstanceRemoved": "it was removed",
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
        "WaitBegun": lambda event: _WAITS[event["wait"]["until"]],
        "LaunchSkipped": "its app was not needed",
        "InstanceAwake": "its app was ready",
        "WakeFailed": "the wake failed: {failure[message]}",
        "AppEnded": "its app ended unasked: {how}",
        "ParkBegun": lambda data: (
            "parking began" + (f", since {why}" if (why := _PARKS.get(data["reason"])) else "")
        ),
        "RequestsDrained": "no request was open any more",
        "AppStopped": "its app had stopped",
        "DetachBegun": "its app's socket was to be removed",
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
        "LaunchApp": "its app to be started",
        "AwaitApp": "its app to be ready",
        "WatchApp": "the end of its app, whenever that comes",
        "WatchReplication": "trouble with its replication, should there be any",
        "AwaitIdle": lambda data: f"{span(data['seconds'])} without a request",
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

    def stage(self, state: Instance) -> str:
        return phase(state)

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        return event in ("AppEnded", "MoveAbandoned")

    def reactions(self) -> Iterable[Reaction]:
        from durafold.supervisor.instance.reactions import REACTIONS

        return REACTIONS

    def summary(self, case: Case) -> str:
        state: Instance = case.state
        said = f"is {case.stage}"
        if case.stage == "moved":
            said = f"has moved to {state.moved_to}"
        elif state.removing:
            said = "is being removed, which takes a park that succeeds"
        elif state.move:
            said += f" to {state.move.target}"
        elif state.setup is None and state.stint is None:
            said = "has left the config, or was removed"
        failure = f", after a failure: {state.failure.message}" if state.failure else ""
        if state.trouble and not failure:
            failure = f", but its replica may lack writes: {state.trouble.failure.message}"
        return said + (hold_up(case) or failure)

    def run(self, case: Case) -> Run | None:
        effect = case.trouble and case.trouble.effect
        prefix = LITESTREAM_PREFIX if effect and effect.name in _OF_LITESTREAM else APP_PREFIX
        state = case.log.states(process).get(key := prefix + case.subject.key)
        if state is None or not state.generation:
            return None
        last = state.last_exit if state.run is None or state.run.over else None
        return Run(key, state.generation, exit=exit_of(last) if last else None)

    def related(self, case: Case) -> Iterator[Subject]:
        prefixes = (_PROCESSES[it.effect] for it in case.awaiting if it.effect in _PROCESSES)
        keys = (prefix + case.subject.key for prefix in prefixes)
        return (Subject(process.name, key) for key in keys if key in case.log.states(process))

    def examples(self, state: Instance) -> list[Command]:
        """One move and one failure at a time, and no change of config during a move."""
        cycle, step = (state.stint.id, state.stint.step) if state.stint else ("", "")
        failure, some = Failure("storage_error", "message"), v.Holdings(1, max(state.txid, 1))
        foreign = Failure(ANOTHER_DATABASE, "message")
        settled = not (state.move or state.expected or state.withdrawals or state.arrivals)
        if state.setup and not state.setup.store:  # Only for a park without a replica.
            reports = (
                v.NoteSurveyed(cycle, False),
                v.NoteDone(cycle, step),
                v.NoteAwake(cycle, "socket"),
            )
            return [*reports, v.NoteIdle(cycle), *([v.BeginRemoval()] if state.setup.added else ())]
        moving = [v.BeginMove("move", "target"), v.Expect("move")]
        configuring = [
            v.Declare(Setup("spec", idle_timeout=1, store="store")),
            v.Suspend(),
            v.Remove(),
        ]
        return [
            *([v.Declare(Setup("spec"))] if state == Instance() else ()),  # It has no replica.
            *([v.Add(Setup("spec", added="table"))] if state == Instance() else ()),
            *(configuring + moving if settled else ()),
            *(v.NoteSurveyed(cycle, local, some) for local in (False, True)),
            v.NoteSurveyed(cycle, False),
            v.NoteSurveyed(cycle, False, staged=some, staged_by="move" if state.newcomer else None),
            v.NoteDone(cycle, step),
            v.NoteReplicated(cycle, 1, step == "syncing", "mark"),
            v.NoteMatched(cycle, step, Match(1, "digest")),
            v.NoteDiffered(cycle if not (state.rebuilds or state.failures) else "", step, "why"),
            v.NoteWaiting(cycle, step, Wait("ready" if step == "launching" else "stopped")),
            v.NoteAwake(cycle, "socket"),
            v.NoteFaltering(cycle if settled else "", failure, 0.0),
            v.NoteKeepingUp(cycle),
            v.NoteIdle(cycle),
            v.NoteAppEnded(cycle, "how"),
            v.NoteFailed(
                cycle if not state.failures else "",
                step,
                foreign if step == "restoring" else failure,
            ),
            *([v.Reclaim()] if state.failure == foreign and state.mark else ()),
            v.NoteOfferAccepted("move", "store"),
            v.NoteStaged("move", 1),
            v.NoteHandedOver("move"),
            v.NoteMoveFailed("move", state.move.step if state.move else "", failure),
            v.NoteWithdrawn("move"),
            v.Arrive("move", 1),
            *([v.Withdraw("move")] if state.expected or not state.setup else ()),
        ]
