"""Where a wake gets its database from. Whatever is in doubt fails the wake, and changes nothing."""

from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.state import Failure, Instance, Setup, outcome_of

Origin = v.FreshBootChosen | v.LocalCopyChosen | v.RestoreBegun | v.StagingFound


def choose(state: Instance, setup: Setup, found: v.NoteSurveyed) -> Origin | Failure:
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
    over = outcome_of(state, move) is not None or any(it.id == move for it in state.withdrawals)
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
