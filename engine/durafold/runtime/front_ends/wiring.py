"""Opens a log and runs the parts of an engine, in trio. Every front end stands on this."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, cast

import trio

from durafold.core.errors import DiskFull, EngineClosed, Error, StorageError, UsageError
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine, Machine
from durafold.core.reactions import Reaction
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.file.headroom import Headroom
from durafold.log.fold import Fold
from durafold.log.location import Location, find
from durafold.log.reading import store_at
from durafold.log.revisions import LONGEST_ABSENCE
from durafold.log.table.cache import CACHE_BYTES as CACHE_BYTES
from durafold.runtime.bell import Bell
from durafold.runtime.commit.folder_ledger import FolderLedger
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.pipeline import Pipeline, lock_pause, lock_timeout
from durafold.runtime.commit.ranks import Ranks
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.composing import Composing
from durafold.runtime.effects.deaths import Deaths
from durafold.runtime.effects.handlers import (
    Spawn,
    Style,
    match_handlers,
    reactions_among,
    style_of,
)
from durafold.runtime.effects.lookout import Lookout
from durafold.runtime.effects.polling import Poller
from durafold.runtime.effects.scheduler import Effects
from durafold.runtime.effects.threads import Around, spawn_thread
from durafold.runtime.erasing import Eraser
from durafold.runtime.front_ends.arguments import (
    check_around,
    check_count,
    check_seconds,
)
from durafold.runtime.front_ends.neighbours import Neighbours
from durafold.runtime.front_ends.probe import Probe
from durafold.runtime.host import Host
from durafold.runtime.reads import Reads, off_the_loop
from durafold.runtime.server.ledger import ServerLedger
from durafold.runtime.server.polling import ServerPoller
from durafold.runtime.upkeep import Upkeep

log = logging.getLogger("durafold")

LOCK_TIMEOUT = 10.0
CLOSE_TIMEOUT = 5.0
ROLLBACK_AFTER = 30.0
_RECORDING_SECONDS = 2.0
"""For how long opening waits for the lock to record new code. After that it goes on trying."""
SMALLEST_HISTORY = 64 << 10
SMALLEST_CACHE = 64 << 10

# mypy takes a list of different machines, or of different handlers, for a list[object].
Machines = Iterable[AnyMachine | object]
Handlers = Iterable[Handler | Reaction | Callable[..., Any] | object]


class Options:
    """The arguments of `open_engine`, checked before anything is created.

    A `guest` records no revision.
    """

    def __init__(
        self,
        location: Location,
        machines: Machines,
        handlers: Handlers = (),
        lock_timeout: float = LOCK_TIMEOUT,
        history_limit: int | None = None,
        close_timeout: float = CLOSE_TIMEOUT,
        rollback_after: float = ROLLBACK_AFTER,
        cache_bytes: int = CACHE_BYTES,
        strict: bool = False,
        headroom: Headroom | None = None,
        *,
        front_end: Style = "trio",
        host: Host | None = None,
        run_effects: bool = True,
        every_effect: bool = False,
        guest: bool = False,
        threads: int | None = None,
        around_attempt: Around | None = None,
    ) -> None:
        if (
            isinstance(machines, Machine)
            or callable(handlers)
            or isinstance(handlers, (Handler, Reaction, dict))
        ):
            raise UsageError("open_engine takes a list of machines and a list of handlers")
        self.host = host or Host.stand_in or Host()
        self.place = find(location, self.host.disk)
        self.host.admit(self.place)
        self.headroom = headroom
        if headroom is not None:
            self.place = _with_headroom(location, headroom)
        self.neighbours = Neighbours(self.place)
        self.machines = cast(list[AnyMachine], list(dict.fromkeys(machines)))
        Fold(self.machines)
        self.given_handlers: tuple[Any, ...] = tuple(handlers)
        self.reactions = reactions_among(self.given_handlers)
        self.handlers, served = match_handlers(self.machines, self.given_handlers)
        self.served = frozenset(served if run_effects else ())
        for some in self.handlers.values():
            for handler in some:
                style_of(handler, front_end)
        self.lock_timeout = check_seconds("lock_timeout", lock_timeout)
        self.close_timeout = check_seconds("close_timeout", close_timeout)
        self.rollback_after = check_seconds("rollback_after", rollback_after)
        if self.rollback_after > LONGEST_ABSENCE:
            raise UsageError(f"rollback_after may be at most {LONGEST_ABSENCE:g} seconds")
        self.guest, self.strands = guest, not strict
        if history_limit is not None:
            check_count("history_limit", history_limit, SMALLEST_HISTORY)
        self.history_limit = history_limit
        check_count("cache_bytes", cache_bytes, SMALLEST_CACHE if self.host.threads else 0)
        self.cache_bytes = cache_bytes
        self.front_end = front_end
        self.every_effect = every_effect
        if threads is not None:
            check_count("threads", threads, 1)
        if around_attempt is not None:
            check_around(around_attempt)
        self.threads, self.around_attempt = threads, around_attempt
        self.spawners: dict[Style, Spawn] = {"blocking": spawn_thread}
        self.precondition: Callable[[], None] | None = None
        """May refuse the opening, before anything is created."""


def _with_headroom(location: Location, headroom: Headroom) -> Folder:
    if not isinstance(headroom, Headroom):
        raise UsageError("headroom must be a durafold.toolkit.Headroom")
    check_count("a Headroom's size", headroom.size)
    disk = Disk()
    disk.headroom = headroom
    if not isinstance(folder := find(location, disk), Folder):
        raise UsageError("headroom is for a log in a folder, not for one in PostgreSQL")
    headroom._last_file = lambda: folder.path(max(folder.numbers()))
    return folder


class Runtime:
    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.ledger = ledger
        self.neighbours = options.neighbours
        self.token = trio.lowlevel.current_trio_token()
        self.pipeline = Pipeline(ledger, options.lock_timeout)
        self.reads = Reads(ledger)
        self.eraser = Eraser(ledger, self.pipeline, self.reads)
        self.upkeep = Upkeep(ledger, self.pipeline, self.reads, self.eraser, options.history_limit)
        self.attempts = Attempts(
            ledger,
            self.pipeline,
            options.handlers,
            options.front_end,
            options.spawners,
            options.close_timeout,
        )
        self.attempts.threads, self.attempts.around = options.threads, options.around_attempt
        self.probe = Probe()
        self.place, self.headroom = options.place, options.headroom
        poll_now = Bell()
        self.deaths = Deaths(ledger, self.pipeline)
        composing = Composing(ledger, self.attempts, options.reactions)
        self.effects = Effects(
            ledger, self.reads, self.attempts, self.deaths, self.neighbours, poll_now, composing
        )
        self.lookout = Lookout(ledger, self.effects)
        self.closing = trio.CancelScope(shield=True)
        """Cancelling it makes closing wait for no result."""
        parts = (self.pipeline, self.effects, self.upkeep, poll_now)
        self._poller = (
            ServerPoller(ledger, *parts)
            if isinstance(ledger, ServerLedger)
            else Poller(cast(FolderLedger, ledger), *parts)
        )
        ledger.view.on_new_fold = self.upkeep.follow_new_fold
        self.reads.on_swept = self._follow_a_sweep

    def _follow_a_sweep(self) -> None:
        self.effects.backlog.bell.ring()
        self.eraser.bell.ring()

    async def record_revisions(self) -> None:
        """Any commit does it first. On a full disk the engine can still be read from."""
        with contextlib.suppress(Error):
            await self.pipeline.call(Request(lambda batch: True))

    async def _keep_trying_to_record(self) -> None:
        while not self.ledger.ranks.settled:
            await trio.sleep(_RECORDING_SECONDS / 2)
            await self.record_revisions()

    async def work(self) -> None:
        """Run effects and upkeep until the engine fails."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.effects.run)
            if not self.ledger.ranks.settled:
                nursery.start_soon(self._keep_trying_to_record)
            nursery.start_soon(self.upkeep.run)
            if self.ledger.claims.served and self.ledger.host.threads:
                nursery.start_soon(self.lookout.run)
            await self._poller.run()
            log.error("the engine has stopped: %s", self.ledger.view.ended)
            nursery.cancel_scope.cancel()
        await self.pipeline.exclusively(self.ledger.claims.release_all)


async def _open_ledger(options: Options) -> Ledger:
    host = options.host
    if options.precondition is not None:
        await off_the_loop(host.threads, options.precondition)
    segment_bytes = min(host.segment_bytes, (options.history_limit or 1 << 62) // 8)
    store = store_at(options.place, host.new_id, segment_bytes, options.lock_timeout)
    remote = store.lease is not None
    try:
        began = trio.current_time()
        while not await off_the_loop(host.threads, store.prepare):
            waited = trio.current_time() - began
            if waited >= options.lock_timeout:
                raise lock_timeout(await off_the_loop(remote, store.holder), options.lock_timeout)
            await trio.sleep(lock_pause(waited))
        machines, served = options.machines, options.served
        ranks = Ranks(store, machines, served, host, options.rollback_after, options.guest)
        folding = (options.every_effect, options.strands, options.cache_bytes)
        kind = ServerLedger if remote else FolderLedger
        ledger = kind(store, machines, served, host, ranks, *folding)
        for machine in machines:  # Of the code as it is before it builds any state.
            _ = machine._edition
        with contextlib.suppress(StorageError):  # The first commit tries again, and says why not.
            await off_the_loop(host.threads, ranks.look_up)
        await off_the_loop(host.threads, ledger.catch_up)
    except BaseException:
        with trio.CancelScope(shield=True):
            await off_the_loop(remote, store.close)
        raise
    return ledger


class _Service:
    """A task that outlives the cancellation of the block around it, to be stopped in its turn."""

    def __init__(self, nursery: trio.Nursery, work: Callable[[], Awaitable[None]]) -> None:
        self._scope = trio.CancelScope(shield=True)
        self._done = trio.Event()
        nursery.start_soon(self._run, work)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._scope:
                await work()
        finally:
            self._done.set()

    async def stop(self, then: Callable[[], None]) -> None:
        self._scope.cancel()
        then()
        with trio.CancelScope(shield=True):
            await self._done.wait()


@asynccontextmanager
async def running(options: Options) -> AsyncIterator[Runtime]:
    ledger = await _open_ledger(options)
    raised: BaseException | None = None
    telemetry = None
    try:
        options.neighbours.arrive()
        runtime = Runtime(options, ledger)
        if telemetry := runtime.attempts.telemetry:
            telemetry.watch(ledger, runtime.reads)
        async with trio.open_nursery() as nursery:
            services = [_Service(nursery, runtime.pipeline.run)]
            try:
                if not ledger.recovered:
                    await _await_recovery(runtime)
                if not ledger.ranks.settled:
                    with trio.move_on_after(min(options.lock_timeout, _RECORDING_SECONDS)):
                        await runtime.record_revisions()
                    ledger.check_open()
                if options.headroom is not None:
                    options.headroom.allocate()
                services.insert(0, _Service(nursery, runtime.work))
                with options.host.hosting(runtime):
                    yield runtime
            except BaseException as error:
                raised = error  # Past the nursery, which would wrap it in a group.
            try:
                with runtime.closing:
                    if ledger.view.ended is None:
                        deadline = trio.current_time() + options.close_timeout
                        await runtime.effects.wind_down()
                        _begin_closing(ledger)
                        if options.close_timeout:
                            await runtime.eraser.finish(deadline)
            except BaseException as error:  # Or the nursery would wait for the services for ever.
                raised = error
            closing = EngineClosed("the engine is closed")
            _begin_closing(ledger)
            for service in services:
                # A handler's thread may be in `wait`, and only this can get it out.
                await service.stop(lambda: ledger.view.fail_watches(closing, lambda name: True))
            with trio.CancelScope(shield=True):
                await runtime.eraser.stop()
                await runtime.upkeep.finish()
    except trio.Cancelled:
        if raised is None:
            raise
    finally:
        if telemetry:
            telemetry.unwatch(ledger)
        options.neighbours.leave()
        with trio.CancelScope(shield=True):
            await off_the_loop(options.host.threads, ledger.close)
    if raised is not None:
        try:
            raise raised
        finally:
            raised = None


def _begin_closing(ledger: Ledger) -> None:
    """Once the handlers' results have had their chance."""
    if isinstance(ledger, ServerLedger):
        ledger.server.begin_closing()


async def _await_recovery(runtime: Runtime) -> None:
    """Another process is writing, or mending the tail: take a turn at the lock to see the end."""
    try:
        await runtime.pipeline.call(Request(lambda batch: True))
    except DiskFull as error:
        log.warning("the log can be read, but not written: %s", error)
