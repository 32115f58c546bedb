"""The rules for which database a wake uses, and for when a replica is trusted.

Litestream can report a transaction as replicated that no restore gives back. So each park ends with
a comparison, and a replica that differs is made anew from the local copy:

    comparing --the same--> detaching, and on to the removal
        | differs                ^
    rebuilding -> switching -> rechecking

A step that fails keeps the local copy, and a later cycle begins again.

A rebuild needs a local copy that passes SQLite's integrity check. The new replica is built and
compared in `rebuilding/`. Then the old one is copied to `_replaced/`, the new one is uploaded
beside it with a higher transaction id, and only then are the old files deleted, so that the store
never looks empty.

A database gets a new random mark whenever durafold begins to fill an empty replica, and the log
records it. A restored database must have that mark and, if nothing was replicated since the last
park, that park's SHA-256. A log that has no mark takes the database that it finds.
"""

from durafold import replace
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import (
    DIFFERS,
    Failure,
    Instance,
    Setup,
    Step,
    Trouble,
    differs,
    outcome_of,
)

Origin = v.FreshBootChosen | v.LocalCopyChosen | v.RestoreBegun | v.StagingFound


def choose_origin(state: Instance, setup: Setup, found: v.NoteSurveyed) -> Origin | Failure:
    """Whatever is in doubt fails the wake, and changes nothing."""
    if found.claimed_by is not None:
        return Failure(
            "claimed",
            f"the supervisor at {found.claimed_by} has it awake on the same replica: park it "
            "there, or use `instance wake --force` if that one is gone for good",
        )
    if staged := _staged(state, setup, found):
        return staged
    replica = found.replica
    if found.local:
        if replica.objects and state.local != setup.store:
            return Failure(
                "two_databases",
                "it has a local database and a replica that are not known to belong together: "
                "remove the one that is not wanted",
            )
        # A power cut may take Litestream's note of the last transaction that it replicated.
        if found.forked or replica.txid > max(found.noted, state.txid) + 1:
            return Failure(
                "two_databases",
                "its replica has transactions that did not come from its local database: "
                "remove the one that is not wanted",
            )
        return v.LocalCopyChosen(replica.txid, anew=not replica.objects)
    if not state.txid and not replica.objects:
        return v.FreshBootChosen()
    if setup.store is None:
        return Failure(
            "replica_behind", "its data is in a replica, and the config names none: put that back"
        )
    if replica.txid < state.txid:
        has = f"ends at {replica.txid}" if replica.objects else "is empty"
        return Failure(
            "replica_behind",
            f"transaction {state.txid} was replicated, but the replica {has}: put its files back",
        )
    if not replica.txid:
        return Failure("replica_damaged", "the replica has files, but none of Litestream 0.5")
    # What is newer than the log knows was written after the last wake, and is not to be lost.
    return v.RestoreBegun(replica.txid)


def _staged(
    state: Instance, setup: Setup, found: v.NoteSurveyed
) -> v.StagingFound | Failure | None:
    staged, move = found.staged, found.staged_by
    if promotion := state.promotion:
        if setup.store is None or setup.staging == "keep":
            return Failure(
                "promotion_unfinished",
                'its data is in staging: it needs its `replica` and staging = "promote"',
            )
        if staged.txid < promotion.txid or move not in (None, promotion.move):
            return Failure(
                "staging_damaged", f"the staged copy does not reach transaction {promotion.txid}"
            )
        return v.StagingFound(staged.txid, found.local)
    # In a store that both ends share, the source finds its own copy until that is cleared away.
    over = outcome_of(state, move) is not None or any(own.id == move for own in state.withdrawals)
    if setup.staging == "keep" or not staged.objects or over:
        return None
    if move is not None:
        return Failure(
            "unknown_move",
            "staging has a copy from a move that this supervisor has no record of: delete its "
            "move.json to have it promoted, or all of it to go without",
        )
    if not staged.txid:
        return Failure("staging_damaged", "staging has files, but none of Litestream 0.5")
    return v.StagingFound(staged.txid, found.local)


def decide(state: Instance, report: v.Report, now: float) -> list[v.InstanceEvent]:
    """For a report about the present step."""
    match report:
        case v.NoteMatched(_, "comparing" | "rechecking", match):
            return [v.ReplicaMatched(match)]
        case v.NoteDiffered(_, "attaching" | "syncing" | "comparing", why):
            return [*faltering(state, _differing(why), now), v.RebuildBegun(why)]
        case v.NoteDiffered(_, "serving", why):
            return faltering(state, _differing(why), now)
        case v.NoteFaltering(_, failure, seconds):
            return faltering(state, failure, now - seconds)
        case v.NoteKeepingUp():
            return recovery(state)
    return []


def _differing(why: str) -> Failure:
    return Failure(DIFFERS, f"{why}. A park rebuilds the replica")


def faltering(state: Instance, failure: Failure, since: float) -> list[v.InstanceEvent]:
    """An outage is one event, however long it lasts and however its messages vary."""
    if (known := state.trouble) is None:
        return [v.ReplicationFaltered(failure, since)]
    if differs(state) or known.failure.code == failure.code:
        return []
    return [v.ReplicationFaltered(failure, known.since)]


def recovery(state: Instance) -> list[v.InstanceEvent]:
    return [v.ReplicationRecovered()] if state.trouble and not differs(state) else []


def evolve(state: Instance, event: v.ReplicaEvent) -> Instance:
    def at(step: Step) -> Instance:
        return replace(state, stint=state.stint and replace(state.stint, step=step))

    match event:
        case v.ComparisonBegun():
            return replace(at("comparing"), confirmed=None)
        case v.ReplicaMatched(match):
            store = state.stint.setup.store if state.stint else None
            return replace(
                at("detaching"), txid=match.txid, match=match, confirmed=store, trouble=None
            )
        case v.RebuildBegun():
            return replace(at("rebuilding"), match=None)
        case v.ReplicaRebuilt():
            return at("switching")
        case v.ReplicaSwitched():
            return replace(at("rechecking"), rebuilds=state.rebuilds + 1)
        case v.ReplicationFaltered(failure, since):
            return replace(state, trouble=Trouble(failure, since))
        case v.ReplicationRecovered():
            return replace(state, trouble=None)
        case v.DatabaseMarked(mark):
            return replace(state, mark=mark)
        case v.DatabaseForgotten():
            return replace(state, mark=None, match=None, txid=0)
