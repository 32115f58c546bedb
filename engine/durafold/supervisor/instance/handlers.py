"""The handlers of a wake cycle. They report what the world did, and decide nothing."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from durafold import Attempt, AttemptFailed, Engine, Handler, Retry, replace
from durafold.os.processes import identity
from durafold.supervisor.instance import replica_handlers
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.context import Differs, StepContext, failure_of, in_thread
from durafold.supervisor.instance.replicas import database
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.objects import Listing
from durafold.supervisor.instance.state import Wait, needs_claim
from durafold.supervisor.process import specs
from durafold.supervisor.process.state import Backoff, Policy
from durafold.supervisor.proxy.traffic import Traffic

_RETRY = Retry(max_delay=5.0)
_REPLICATING = Policy(stop_timeout=5.0, backoff=Backoff(delay=0.05, max_delay=2.0))


def group_of(host: str) -> str:
    """What the proxy counts the host's requests under."""
    return f"host:{host}"


def _holdings(listing: Listing) -> v.Holdings:
    return v.Holdings(len(listing.sizes), listing.newest)


async def _survey(context: StepContext) -> v.NoteSurveyed:
    def look() -> v.NoteSurveyed:
        found = v.NoteSurveyed(context.cycle.id, context.home.has_database())
        if claim is None:
            return found
        if holder := claim.take():
            return replace(found, claimed_by=holder)
        if context.setup.staging == "promote":
            staged, move = context.replica.list_staging()
            found = replace(found, staged=_holdings(staged), staged_by=move)
        listing, notes = context.replica.list(), context.home.notes()
        if found.local and (latest := listing.latest) and latest.last in notes:
            found = replace(
                found, forked=not context.replica.begins_alike(latest, notes[latest.last])
            )
        return replace(found, replica=_holdings(listing), noted=max(notes, default=0))

    claim = context.claim if context.setup.store else None
    if context.setup.store:
        await context.litestream.require_version()
    return await context.look(look)


async def _vet(context: StepContext) -> None:
    await context.restore(context.replica, context.replica.staging, context.cycle.txid)
    await context.check_integrity(context.home.restored)


async def _promote(context: StepContext) -> None:
    await context.replicator.stop()
    if context.cycle.occupied:
        await in_thread(lambda: context.home.set_aside(context.cycle.id))
    await in_thread(context.home.remove)
    await in_thread(context.replica.promote)
    await _restore(context)


async def _drop(context: StepContext) -> None:
    await in_thread(context.replica.drop_staging)


async def _restore(context: StepContext) -> None:
    # An earlier attempt's. Should this one fail, it would pass for a database of the user's.
    await in_thread(context.home.remove)
    await context.restore(context.replica, context.replica.own, context.cycle.txid)
    state = context.state
    await context.check_integrity(context.home.restored)
    await in_thread(lambda: replica_handlers.require_own(context, state.mark, state.match))
    await in_thread(context.home.install)


async def _check(context: StepContext) -> None:
    if context.cycle.fresh:
        await in_thread(context.home.create)
    await context.check_integrity(context.home.database)
    if context.cycle.anew:
        await in_thread(context.home.forget_replica)


async def _start_replicating(context: StepContext) -> None:
    spec = context.litestream.replicating(context.replica.store.for_litestream(context.replica.own))
    await context.start_litestream(spec, _REPLICATING)


async def _attach(context: StepContext) -> v.NoteReplicated:
    cycle, path, mark = context.cycle, context.home.database, context.state.mark
    if not (mark or cycle.anew):  # A database that is imported may be a copy of another instance's.
        mark = await in_thread(lambda: database.read_mark(path))
    mark = mark or database.new_mark(cycle.id)
    await in_thread(lambda: database.write_mark(path, mark))
    await _start_replicating(context)
    return v.NoteReplicated(cycle.id, await context.replicate(cycle.txid), last=False, mark=mark)


async def _launch(context: StepContext) -> v.NoteWaiting:
    if (spec := specs.load(context.setup.spec)) is None:
        raise ReplicaError("start_failed", "its launch spec is gone: run `durafold up`")
    if context.app.state.run is None:
        context.home.clear_socket(context.cycle.id)
    socket = context.home.prepare_socket(context.cycle.id)
    spec = replace(spec, host=context.host, socket=socket, db=context.home.database)
    spec = replace(spec, strict=spec.strict or context.cycle.strict)
    wait = Wait("ready", socket, identity.realm())
    waiting = v.NoteWaiting(context.cycle.id, context.cycle.step, wait)
    await context.start_app(spec, waiting)
    return waiting


async def _sync(context: StepContext) -> v.NoteReplicated:
    context.require_same_file()
    # A `down` that could not wait for this step has stopped it.
    if context.replicator.state.spec is None:
        await _start_replicating(context)
    txid = await context.replicate(context.state.txid)
    return v.NoteReplicated(context.cycle.id, txid, last=True)


async def _detach(context: StepContext) -> None:
    await context.replicator.stop()
    with contextlib.suppress(OSError):
        context.home.clear_socket(context.cycle.id)
    with contextlib.suppress(OSError):
        await in_thread(context.home.discard_restored)
        await in_thread(context.home.discard_rebuilt)
    if context.setup.store and not needs_claim(context.state, context.cycle):
        await context.release_claim()


async def _remove(context: StepContext) -> v.NoteFailed | None:
    match = context.state.match
    try:
        await in_thread(lambda: replica_handlers.remove_if_compared(context.home, match))
    except ReplicaError as error:
        return v.NoteFailed(context.cycle.id, context.cycle.step, failure_of(error))
    await context.release_claim()
    return None


_STEPS: dict[type[v.Work], Callable[[StepContext], Awaitable[Any]]] = {
    v.Survey: _survey,
    v.VetStaging: _vet,
    v.PromoteStaging: _promote,
    v.DropStaging: _drop,
    v.RestoreDatabase: _restore,
    v.CheckDatabase: _check,
    v.StartReplication: _attach,
    v.LaunchApp: _launch,
    v.WatchReplication: replica_handlers.watch,
    v.ConfirmLastWrite: _sync,
    v.StopReplication: _detach,
    v.CompareReplica: replica_handlers.compare,
    v.RebuildReplica: replica_handlers.rebuild,
    v.SwitchReplica: replica_handlers.switch,
    v.RemoveLocalCopy: _remove,
}
_Fallible = (
    (v.Survey | v.VetStaging | v.PromoteStaging | v.DropStaging | v.RestoreDatabase)
    | (v.CheckDatabase | v.StartReplication | v.LaunchApp | v.ConfirmLastWrite)
    | (v.CompareReplica | v.RebuildReplica | v.SwitchReplica)
)
_Retried = v.WatchReplication | v.StopReplication | v.RemoveLocalCopy


def handlers(traffic: Traffic) -> list[Handler]:
    async def take_step(effect: v.Work, attempt: Attempt, engine: Engine) -> v.Report:
        cycle = effect.stint
        report: v.Report | None = await _STEPS[type(effect)](StepContext(cycle, attempt, engine))
        return report or v.NoteDone(cycle.id, cycle.step)

    async def try_step(effect: _Fallible, attempt: Attempt, engine: Engine) -> v.Report:
        try:
            return await take_step(effect, attempt, engine)
        except Differs as difference:
            return v.NoteDiffered(effect.stint.id, effect.stint.step, str(difference))
        except (ReplicaError, OSError) as error:
            return v.NoteFailed(effect.stint.id, effect.stint.step, failure_of(error))

    async def retry_step(effect: _Retried, attempt: Attempt, engine: Engine) -> v.Report:
        try:
            return await take_step(effect, attempt, engine)
        except OSError as error:
            raise AttemptFailed(failure_of(error).message) from None

    async def await_idle(effect: v.AwaitIdle, attempt: Attempt) -> v.NoteIdle:
        await traffic.idle(attempt.key, effect.seconds)
        return v.NoteIdle(effect.stint.id)

    async def drain(effect: v.DrainRequests, attempt: Attempt) -> v.NoteDone:
        cycle, group = effect.stint, group_of(attempt.key)
        timeout = cycle.setup.policy.stop_timeout
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await traffic.drained(group)
        # What is still open ends with the app, which then gets to close it in its own way.
        return v.NoteDone(cycle.id, cycle.step)

    functions = (try_step, retry_step, await_idle, drain)
    return [Handler(function, retry=_RETRY, concurrency=None) for function in functions]
