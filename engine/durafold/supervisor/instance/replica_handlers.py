"""The handlers that compare a replica with the local copy, rebuild it, and watch over it."""

import contextlib
import math
import os

import trio

from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.context import (
    Differs,
    RunFailed,
    StepContext,
    failure_of,
    in_thread,
)
from durafold.supervisor.instance.replicas import database
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.litestream import NotListening, empty_transaction
from durafold.supervisor.instance.replicas.local import Home
from durafold.supervisor.instance.replicas.objects import Replica
from durafold.supervisor.instance.replicas.stores import Folder
from durafold.supervisor.instance.state import ANOTHER_DATABASE, LAGGING, Failure, Match

_LOOK_EVERY, _LOOK_AGAIN_AFTER, _LIST_EVERY = 5.0, 1.0, 60.0
_LAGGING_AFTER = 10.0
_FAILURES_TO_REPORT = 2  # One may be no more than a restart of Litestream.


def require_own(context: StepContext, mark: str | None, match: Match | None) -> None:
    """Of a database that was just restored. It blocks."""
    path, txid = context.home.restored, context.cycle.txid
    if match and match.txid == txid and database.digest(path) != match.digest:
        why = f"at transaction {txid} it differs from the one that was parked"
    elif mark and database.read_mark(path) != mark:
        why = "it lacks this instance's mark"
    else:
        return
    raise ReplicaError(
        ANOTHER_DATABASE,
        f"the replica holds another database, since {why}: put the right files back, or take "
        "this one with `instance wake --force`",
    )


async def compare(context: StepContext) -> v.NoteMatched:
    path, state = context.home.database, context.state
    await context.replicator.stop()
    await in_thread(lambda: database.settle(path))
    with contextlib.suppress(ReplicaError):  # What is not deleted only takes up space.
        await in_thread(context.replica.expire)  # First, so that what is compared is what stays.
    # Litestream may have added a transaction as it stopped, and a wake restores the newest.
    txid = max((await context.look(context.replica.list)).newest, state.txid)
    await context.confirm(txid)
    match = await _match(context, context.replica, txid)
    if state.mark and await in_thread(lambda: database.read_mark(path)) != state.mark:
        raise Differs("the app has put another database in its place, which is yet to be marked")
    return v.NoteMatched(context.cycle.id, context.cycle.step, match)


async def _match(context: StepContext, replica: Replica, txid: int) -> Match:
    try:
        await context.restore(replica, replica.own, txid)
    except RunFailed as error:
        raise Differs(str(error)) from None
    paths = context.home.database, context.home.restored
    local, restored = await in_thread(lambda: [database.digest(path) for path in paths])
    if local != restored:
        raise Differs(f"a restore of transaction {txid} is not the same as the local copy")
    return Match(txid, local)


def remove_if_compared(home: Home, match: Match | None) -> None:
    """Any program may have written since the comparison, which a crash can put long ago. It blocks.

    The log of an earlier release can be at this step without a comparison.
    """
    if home.has_database():
        database.settle(home.database)
        written = _last_written(home.database)
        if not match or database.digest(home.database) != match.digest:
            raise ReplicaError("replication_failed", "the replica is yet to be compared with it")
        if _last_written(home.database) != written[:1]:  # A WAL means that it is open again.
            raise database.in_use(home.database)
    home.remove()


def _rebuilt(context: StepContext) -> Replica:
    return Replica(Folder(context.home.rebuilt), context.host, trio.from_thread.check_cancelled)


async def rebuild(context: StepContext) -> None:
    home, new, mark = context.home, _rebuilt(context), context.state.mark

    def prepare() -> None:
        home.discard_restored()
        home.discard_rebuilt()
        if mark:
            database.write_mark(home.database, mark)
        database.settle(home.database)
        if noted < newest:
            raise ReplicaError(
                "replica_damaged",
                f"Litestream can't go on from the replica's transaction {newest}: empty the "
                "replica, to have it made anew from the local copy",
            )
        if noted:
            name, data = empty_transaction(noted)
            new.store.write(f"{new.own}/{new.store.level(0)}/{name}", [data], len(data))

    def finish() -> None:
        """Should the local copy be kept, Litestream goes on from the new transactions."""
        new.store.flush(new.own)
        for segment in new.list().segments:
            if segment.level == 0 and segment.last > noted:
                home.add_note(os.path.join(home.rebuilt, new.own, segment.name))

    await context.replicator.stop()
    await context.check_integrity(home.database)
    newest = (await context.look(context.replica.list)).newest
    noted = max(await in_thread(home.notes), default=0)
    spec = context.litestream.snapshotting(new.store.for_litestream(new.own))
    await context.run_litestream("the rebuild", "replication_failed", spec, prepare)
    await in_thread(lambda: database.settle(home.database))
    try:
        await _match(context, new, (await in_thread(new.list)).newest)
    except Differs as error:
        raise ReplicaError(error.code, f"a new replica is no better: {error}") from None
    await in_thread(finish)


async def switch(context: StepContext) -> None:
    await in_thread(lambda: context.replica.switch_to(_rebuilt(context)))


async def watch(context: StepContext) -> v.NoteDiffered:
    """Reports whenever replication falters or recovers. Without writes it only stats two files."""
    good_at = listed_at = trio.current_time()
    replicated, failures, txid, listed = None, 0, 0, 0

    async def falter(failure: Failure) -> None:
        await context.report(
            v.NoteFaltering(context.cycle.id, failure, trio.current_time() - good_at)
        )

    async def lag() -> None:
        await trio.sleep(math.inf if context.state.trouble else _LAGGING_AFTER)
        await falter(Failure(LAGGING, "its latest writes have yet to reach the replica"))

    while True:
        await trio.sleep(_LOOK_AGAIN_AFTER if 0 < failures < _FAILURES_TO_REPORT else _LOOK_EVERY)
        began, written = trio.current_time(), _last_written(context.home.database)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lag)
            try:
                context.require_same_file()
                if written != replicated or context.state.trouble:
                    txid = await context.litestream.sync()
                if txid != listed and (failures or began - listed_at > _LIST_EVERY):
                    await context.confirm(txid)
                    listed, listed_at = txid, began
            except Differs as error:
                nursery.cancel_scope.cancel()
                return v.NoteDiffered(context.cycle.id, context.cycle.step, str(error))
            except (ReplicaError, OSError) as error:
                if (failures := failures + 1) >= _FAILURES_TO_REPORT:
                    await falter(_explained(context, error))
            else:
                good_at, replicated, failures = began, written, 0
                if context.state.trouble:
                    await context.report(v.NoteKeepingUp(context.cycle.id))
            nursery.cancel_scope.cancel()


def _explained(context: StepContext, error: ReplicaError | OSError) -> Failure:
    if isinstance(error, NotListening):
        return Failure(error.code, f"{error}: see `durafold logs {context.replicator.key}`")
    return failure_of(error)


def _last_written(path: str) -> list[tuple[int, int]]:
    found = []
    for file in (path, f"{path}-wal"):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            found.append((status.st_mtime_ns, status.st_size))
    return found
