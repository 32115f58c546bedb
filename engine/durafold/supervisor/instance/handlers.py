"""The handlers of a stint. They report what the world did, and decide nothing."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import trio

from durafold import Attempt, AttemptFailed, Engine, Handler, Retry, replace
from durafold.supervisor.instance import replica_handlers
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.replicas import database
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.supervisor.instance.replicas.objects import Listing
from durafold.supervisor.instance.site import Differs, Site
from durafold.supervisor.instance.state import Wait, needs_claim
from durafold.supervisor.instance.storage import failure_of, in_thread
from durafold.supervisor.process import specs
from durafold.supervisor.process.state import Backoff, Policy

_RETRY = Retry(max_delay=5.0)
_REPLICATING = Policy(stop_timeout=5.0, backoff=Backoff(delay=0.05, max_delay=2.0))


class Traffic(Protocol):
    """The proxy. `durafold.supervisor.proxy.traffic.Traffic` is the real one."""

    async def drained(self, group: str) -> None: ...
    async def idle(self, name: str, seconds: float) -> None: ...


def group_of(host: str) -> str:
    """What the proxy counts the host's requests under."""
    return f"host:{host}"


def _holdings(listing: Listing) -> v.Holdings:
    return v.Holdings(len(listing.sizes), listing.newest)


async def _survey(site: Site) -> v.NoteSurveyed:
    def look() -> v.NoteSurveyed:
        found = v.NoteSurveyed(site.stint.id, site.home.has_database())
        if claim and (holder := claim.take()):
            return replace(found, claimed_by=holder)
        if site.setup.store and site.setup.staging == "promote":
            staged, move = site.replica.list_staging()
            found = replace(found, staged=_holdings(staged), staged_by=move)
        if not site.setup.store:
            return found
        listing, notes = site.replica.list(), site.home.notes()
        if found.local and (latest := listing.latest) and latest.last in notes:
            found = replace(found, forked=not site.replica.begins_alike(latest, notes[latest.last]))
        return replace(found, replica=_holdings(listing), noted=max(notes, default=0))

    claim = site.claim if site.setup.store else None
    if site.setup.store:
        await site.litestream.require_version()
    return await site.look(look)


async def _vet(site: Site) -> None:
    await site.restore(site.replica, site.replica.staging, site.stint.txid)
    await site.check_integrity(site.home.restored)


async def _promote(site: Site) -> None:
    await site.helper.stop()
    if site.stint.occupied:
        await in_thread(lambda: site.home.set_aside(site.stint.id))
    await in_thread(site.home.remove)
    await in_thread(site.replica.promote)
    await _restore(site)


async def _drop(site: Site) -> None:
    await in_thread(site.replica.drop_staging)


async def _restore(site: Site) -> None:
    # An earlier attempt's. Should this one fail, it would pass for a database of the user's.
    await in_thread(site.home.remove)
    await site.restore(site.replica, site.replica.own, site.stint.txid)
    state = site.state
    await site.check_integrity(site.home.restored)
    await in_thread(lambda: replica_handlers.require_own(site, state.mark, state.match))
    await in_thread(site.home.install)


async def _check(site: Site) -> None:
    if site.stint.fresh:
        await in_thread(site.home.create)
    await site.check_integrity(site.home.database)
    if site.stint.anew:
        await in_thread(site.home.forget_replica)


async def _start_replicating(site: Site) -> None:
    spec = site.litestream.replicating(site.replica.store.for_litestream(site.replica.own))
    await site.start_helper(spec, _REPLICATING)


async def _attach(site: Site) -> v.NoteReplicated:
    stint, path, mark = site.stint, site.home.database, site.state.mark
    if not (mark or stint.anew):  # A database that is imported may be a copy of another instance's.
        mark = await in_thread(lambda: database.read_mark(path))
    mark = mark or database.new_mark(stint.id)
    await in_thread(lambda: database.write_mark(path, mark))
    await _start_replicating(site)
    return v.NoteReplicated(stint.id, await site.replicate(stint.txid), last=False, mark=mark)


async def _launch(site: Site) -> v.NoteWaiting:
    if (spec := specs.load(site.setup.spec)) is None:
        raise ReplicaError("start_failed", "its launch spec is gone: run `durafold up`")
    if site.app.state.run is None:
        site.home.clear_socket(site.stint.id)
    socket = site.home.prepare_socket(site.stint.id)
    spec = replace(spec, host=site.host, socket=socket, db=site.home.database)
    spec = replace(spec, strict=spec.strict or site.stint.strict)
    waiting = v.NoteWaiting(site.stint.id, site.stint.step, Wait("ready", socket))
    await site.start_app(spec, waiting)
    return waiting


async def _sync(site: Site) -> v.NoteReplicated:
    site.require_same_file()
    if site.helper.state.spec is None:  # A `down` that could not wait for this step stopped it.
        await _start_replicating(site)
    return v.NoteReplicated(site.stint.id, await site.replicate(site.state.txid), last=True)


async def _detach(site: Site) -> None:
    await site.helper.stop()
    with contextlib.suppress(OSError):
        site.home.clear_socket(site.stint.id)
    with contextlib.suppress(OSError):
        await in_thread(site.home.discard_restored)
        await in_thread(site.home.discard_rebuilt)
    if site.setup.store and not needs_claim(site.state, site.stint):
        await site.release_claim()


async def _remove(site: Site) -> v.NoteFailed | None:
    match = site.state.match
    try:
        await in_thread(lambda: replica_handlers.remove_if_compared(site.home, match))
    except ReplicaError as error:
        return v.NoteFailed(site.stint.id, site.stint.step, failure_of(error))
    await site.release_claim()
    return None


_STEPS: dict[type[v.Work], Callable[[Site], Awaitable[Any]]] = {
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
_Dogged = v.WatchReplication | v.StopReplication | v.RemoveLocalCopy


def handlers(traffic: Traffic) -> list[Handler]:
    async def take_step(effect: v.Work, attempt: Attempt, engine: Engine) -> v.Report:
        stint = effect.stint
        report: v.Report | None = await _STEPS[type(effect)](Site(stint, attempt, engine))
        return report or v.NoteDone(stint.id, stint.step)

    async def try_step(effect: _Fallible, attempt: Attempt, engine: Engine) -> v.Report:
        try:
            return await take_step(effect, attempt, engine)
        except Differs as difference:
            return v.NoteDiffered(effect.stint.id, effect.stint.step, str(difference))
        except (ReplicaError, OSError) as error:
            return v.NoteFailed(effect.stint.id, effect.stint.step, failure_of(error))

    async def insist(effect: _Dogged, attempt: Attempt, engine: Engine) -> v.Report:
        try:
            return await take_step(effect, attempt, engine)
        except OSError as error:
            raise AttemptFailed(failure_of(error).message) from None

    async def await_idle(effect: v.AwaitIdle, attempt: Attempt) -> v.NoteIdle:
        await traffic.idle(attempt.key, effect.seconds)
        return v.NoteIdle(effect.stint.id)

    async def drain(effect: v.DrainRequests, attempt: Attempt) -> v.NoteDone:
        stint, group = effect.stint, group_of(attempt.key)
        timeout = stint.setup.policy.stop_timeout
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await traffic.drained(group)
        # What is still open ends with the app, which then gets to close it in its own way.
        return v.NoteDone(stint.id, stint.step)

    functions = (try_step, insist, await_idle, drain)
    return [Handler(function, retry=_RETRY, concurrency=None) for function in functions]
