"""The front end for trio programs."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar

import trio

from durafold.core.errors import UsageError
from durafold.core.health import Health
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Receipt, Record, Send
from durafold.core.queries import Page
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, State
from durafold.log.file.headroom import Headroom
from durafold.log.reading import Location
from durafold.runtime.bell import Bell
from durafold.runtime.effects.threads import Around
from durafold.runtime.feed import Feed
from durafold.runtime.front_ends.arguments import check_count
from durafold.runtime.front_ends.blocking import Engine as BlockingEngine
from durafold.runtime.front_ends.front import Front
from durafold.runtime.front_ends.probe import HEALTH_TIMEOUT
from durafold.runtime.front_ends.unopened import explains_misuse
from durafold.runtime.front_ends.wiring import (
    CACHE_BYTES,
    CLOSE_TIMEOUT,
    LOCK_TIMEOUT,
    ROLLBACK_AFTER,
    Handlers,
    Machines,
    Options,
    Runtime,
    running,
)
from durafold.runtime.reads import off_the_loop

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)


class Engine(Front):
    """An open log, its machines' states and their running effects. Get one from `open_engine`."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        call, telemetry = runtime.pipeline.call, runtime.attempts.telemetry
        self._send = telemetry.around_async(call) if telemetry else call

    async def send(
        self,
        machine: Machine[S, C, Any],
        key: str,
        command: C,
        *,
        command_id: str | None = None,
        expected_version: int | None = None,
        cause: str = "",
    ) -> Receipt[S]:
        """Decide a command, and return once its events are on disk.

        A repeat of `command_id` returns the first result. `expected_version` refuses the command
        unless the instance has had exactly that many events. `cause` is stored with the events.
        If this call is cancelled, nothing was appended.

        A repeat always has the first `events` and `version`. It has the present `state` if the
        first one was not kept, since a machine's remembered states share 8 MiB. `cause` defaults to
        the program and its pid and uid, or within a handler to `during:` and the effect's
        idempotency key. A handler's result has `effect:` and that key.
        """
        request = self._send_request(machine, key, command, command_id, expected_version, cause)
        receipt: Receipt[S] = await self._send(request)
        return receipt

    async def send_all(
        self, sends: Iterable[Send], *, command_id: str | None = None, cause: str = ""
    ) -> list[Receipt[Any]]:
        """Commit all of these commands, in order, or none."""
        request = self._send_all_request(sends, command_id, cause)
        receipts: list[Receipt[Any]] = await self._send(request)
        return receipts

    async def read_and_send(
        self,
        machine: Machine[S, Any, Any],
        key: str,
        function: Callable[[Reader], Answer],
        *,
        command_id: str | None = None,
        cause: str = "",
    ) -> Receipt[S]:
        """Commit the commands that a pure function chooses from the states that it reads.

        It gives a command for this instance, a list of `Send`, or None, and may raise `Refused`.
        It is called again if what it read changes before the commit. The receipt is this
        instance's, which also remembers `command_id`.
        """
        request = self._read_and_send_request(machine, key, function, command_id, cause)
        receipt: Receipt[S] = await self._send(request)
        return receipt

    async def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        """The instance's state with all that has been committed anywhere; None if there is none."""
        is_quick, get = self._getting(machine, key)
        await trio.lowlevel.checkpoint()
        return await off_the_loop(self._ledger.host.threads and not is_quick, get, abandon=True)

    async def find(
        self,
        machine: Machine[S, Any, Any],
        *,
        where: Mapping[str, object] | None = None,
        order_by: str | None = None,
        limit: int = 100,
        after: str | None = None,
        count: bool = False,
    ) -> Page[S]:
        """A page of the instances whose indexed fields match, as fresh as `get`.

        `where` has a value, a set of values or a `Range` for each field. `order_by` is a field,
        or "key", with "-" in front for descending. `after` is the `next` of the page before.

        Ties go by key. `after` stays valid under writes and in other processes, and holds the last
        key and value. A page costs the same at any size for up to 16 values of one field and a
        range of the order's field. Any other query sorts the matches of its narrowest condition if
        there are under 2,000, and otherwise filters instances in order until the page is full.

        After a change of code, it raises `StorageError` while the table can't be written.
        """
        find = self._finding(machine, where, order_by, limit, after, count)
        await trio.lowlevel.checkpoint()
        return await off_the_loop(self._ledger.host.threads, find, abandon=True)

    async def erase(
        self, machine: AnyMachine, key: str, *, force: bool = False, cause: str = ""
    ) -> bool:
        """Take an instance out of the log for good. False if there was none.

        It returns once nothing but the key is left in any of the log's files. It is refused
        while effects are pending, unless `force` drops them.

        Waiters then see the initial state, and subscribers get `Erased`. If the disk is full, or a
        suspended process holds a folder's table, the instance is gone but its data is not, and this
        raises `StorageError`. Any engine finishes the work as it opens or closes, or within a
        minute. Calling this again waits for that.
        """
        return await self._runtime.eraser.erase(*self._erasure(machine, key, force, cause))

    async def wait(
        self,
        machine: Machine[S, Any, Any],
        key: str,
        predicate: Callable[[S], object],
        *,
        timeout: float | None = None,
    ) -> S:
        """The first durable state, from the present one on, for which `predicate` holds."""
        await trio.lowlevel.checkpoint()
        seconds, bell = self._prepare_wait(machine, key, timeout), Bell()
        if not self._view.fold.has((machine.name, key)):
            threads = self._ledger.host.threads and not self._is_at_hand(machine, key)
            await off_the_loop(threads, lambda: self._reads.fetch(machine.name, key), abandon=True)
        with self._view.watching(machine, key, bell.ring) as watch, trio.move_on_after(seconds):
            while (found := watch.first(predicate)) is None:
                await bell.wait()
            return found
        return self._time_out(watch, key, predicate, seconds)

    def subscribe(
        self, after: int = 0, *, machine: AnyMachine | None = None, key: str | None = None
    ) -> AsyncIterator[Record]:
        """The durable events whose `seq` is above `after`, then new ones, until closing.

        On PostgreSQL, `HistoryCompacted` is raised at the first record and not at this call.
        """
        return _Subscription(self._feed(after, machine, key))

    async def retry(
        self, machine: AnyMachine | None = None, key: str | None = None, *, cause: str = ""
    ) -> list[PendingEffect]:
        """Run the parked and the backing-off effects now. Returns them as they were.

        It commits 1,000 at a time, so after an error call it again for the rest.
        """
        finding, resuming = self._retry_requests(machine, key, cause)
        resumed: list[PendingEffect] = []
        for request in resuming(await self._runtime.pipeline.call(finding)):
            resumed += await self._runtime.pipeline.call(request)
        return resumed

    async def compact(self, *, keep_bytes: int = 0) -> int:
        """Fold all but the newest `keep_bytes` of history into a base, and delete it.

        Returns the sequence number of the first event that is kept.
        """
        check_count("keep_bytes", keep_bytes)
        return await self._runtime.upkeep.compact(keep_bytes)

    async def health(self, *, timeout: float = HEALTH_TIMEOUT) -> Health:
        """Whether it could commit now, and otherwise why not. It answers within `timeout`."""
        ask = functools.partial(BlockingEngine(self._runtime).health, timeout=timeout)
        return await off_the_loop(self._ledger.host.threads, ask, abandon=True)

    async def failed(self) -> NoReturn:
        """Wait until the engine can't go on, as after a failed fsync, and raise the reason."""
        bell = Bell()
        with self._view.ending(bell.ring):
            await bell.wait()
        raise self._reason()


class _Subscription:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._bell = Bell()

    def __aiter__(self) -> "_Subscription":
        return self

    async def __anext__(self) -> Record:
        await trio.lowlevel.checkpoint()
        while not self._feed.finished:
            if (record := self._feed.take(self._bell.ring)) is not None:
                return record
            with self._feed.waiting():
                await self._bell.wait()
        raise StopAsyncIteration


@asynccontextmanager
async def open_with(options: Options) -> AsyncIterator[Engine]:
    """`open_engine`, with the options that are not for users, such as a simulated host."""
    async with running(options) as runtime:
        engine = runtime.attempts.engines["trio"] = Engine(runtime)
        runtime.attempts.engines["blocking"] = BlockingEngine(runtime)
        yield engine


@explains_misuse("durafold")
@asynccontextmanager
async def open_engine(
    location: Location,
    machines: Machines,
    *,
    handlers: Handlers = (),
    lock_timeout: float = LOCK_TIMEOUT,
    history_limit: int | None = None,
    close_timeout: float = CLOSE_TIMEOUT,
    rollback_after: float = ROLLBACK_AFTER,
    cache_bytes: int = CACHE_BYTES,
    strict: bool = False,
    headroom: Headroom | None = None,
    threads: int | None = None,
    around_attempt: Around | None = None,
) -> AsyncIterator[Engine]:
    """Open the log in a folder or at a postgresql:// URL, or create it, and run what is pending.

    A command gives up after waiting `lock_timeout` seconds for another process. With
    `history_limit`, old events are compacted away to keep the log within that many bytes. Closing
    gives the handlers that are running `close_timeout` seconds, and commits their results. This
    code takes over the work of newer code once that has been gone for `rollback_after` seconds.
    Instances that are not in use are kept in memory up to about `cache_bytes`. With `strict`, an
    event that this code can't read raises, where it would otherwise strand its instance. `headroom`
    keeps disk space for commits. The plain handlers that set no `concurrency` share `threads`
    threads. Each attempt of a plain handler runs within `with around_attempt(attempt):`.

    Closing goes in this order:

    - Nothing more starts, and interruptible handlers are cancelled.
    - The other handlers get `close_timeout` seconds, in which the engine still serves their calls.
      A result that came in time may wait one `lock_timeout` more for the log.
    - The rest are cancelled. A thread or an asyncio task that has not stopped a second later is
      left behind.
    - Unless `close_timeout` is 0, what `retain` has run out for is erased in the time that is left,
      and a scrub that is due runs to its end.

    `history_limit` compacts to half of itself. It does not count the base, and a burst can
    overshoot it for a moment. `cache_bytes` is at least 64 KiB, and counts 900 bytes and four times
    the JSON for each state and effect. The largest instance, watched ones, and up to 64 with many
    effects are kept beyond it.
    """
    if not trio.lowlevel.in_trio_task():
        raise UsageError(
            "durafold.open_engine is for trio programs: under asyncio, use durafold.aio.open_engine"
        )
    limits = (lock_timeout, history_limit, close_timeout, rollback_after, cache_bytes)
    options = Options(
        location,
        machines,
        handlers,
        *limits,
        strict,
        headroom,
        threads=threads,
        around_attempt=around_attempt,
    )
    async with open_with(options) as engine:
        yield engine
