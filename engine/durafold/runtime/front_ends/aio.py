"""The front end for asyncio programs. Async handlers run as tasks of the caller's loop."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from durafold.core.health import Health
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Receipt, Record, Send
from durafold.core.queries import Page
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, State
from durafold.log.file.headroom import Headroom
from durafold.log.reading import Location
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.handlers import Deliver
from durafold.runtime.effects.threads import Around
from durafold.runtime.feed import Feed
from durafold.runtime.front_ends import blocking
from durafold.runtime.front_ends.arguments import check_seconds
from durafold.runtime.front_ends.background import Background
from durafold.runtime.front_ends.front import Front
from durafold.runtime.front_ends.probe import HEALTH_TIMEOUT, overdue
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
)

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)


def _soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody is waiting.
        loop.call_soon_threadsafe(callback, *args)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


async def await_answer(answer: Future[Health], seconds: float) -> Health:
    await asyncio.wait([asyncio.wrap_future(answer)], timeout=min(seconds, threading.TIMEOUT_MAX))
    return answer.result() if answer.done() else overdue(seconds)


class Engine(Front):
    """`durafold.Engine`, for asyncio."""

    def __init__(self, runtime: Runtime, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(runtime)
        self._loop = loop
        self._gathered: dict[Request, asyncio.Future[None]] = {}
        telemetry = runtime.attempts.telemetry
        self._send = telemetry.around_async(self._call) if telemetry else self._call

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

        If this call is cancelled, the command may or may not have been committed.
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
        """Commit the commands that a pure function chooses from the states that it reads."""
        request = self._read_and_send_request(machine, key, function, command_id, cause)
        receipt: Receipt[S] = await self._send(request)
        return receipt

    async def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        """The instance's state with all that has been committed anywhere; None if there is none."""
        is_quick, get = self._getting(machine, key)
        await asyncio.sleep(0)
        return get() if is_quick else await asyncio.to_thread(get)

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
        """A page of the instances whose indexed fields match, as fresh as `get`."""
        return await asyncio.to_thread(self._finding(machine, where, order_by, limit, after, count))

    async def erase(
        self, machine: AnyMachine, key: str, *, force: bool = False, cause: str = ""
    ) -> bool:
        """Take an instance out of the log for good. False if there was none."""
        erase = blocking.Engine(self._runtime).erase
        return await asyncio.to_thread(erase, machine, key, force=force, cause=cause)

    async def wait(
        self,
        machine: Machine[S, Any, Any],
        key: str,
        predicate: Callable[[S], object],
        *,
        timeout: float | None = None,
    ) -> S:
        """The first durable state, from the present one on, for which `predicate` holds."""
        seconds, changed = self._prepare_wait(machine, key, timeout), asyncio.Event()
        if not self._is_at_hand(machine, key):
            await asyncio.to_thread(self._reads.fetch, machine.name, key)
        elif not self._ledger.remote:
            self._reads.fetch(machine.name, key)
        loop = asyncio.get_running_loop()
        deadline = None if seconds == float("inf") else loop.time() + seconds
        wake = functools.partial(_soon, loop, changed.set)
        with self._view.watching(machine, key, wake) as watch:
            while (found := watch.first(predicate)) is None:
                if deadline is not None and loop.time() >= deadline:
                    return self._time_out(watch, key, predicate, seconds)
                try:
                    async with asyncio.timeout_at(deadline):
                        await changed.wait()
                except TimeoutError:
                    return self._time_out(watch, key, predicate, seconds)
                changed.clear()
        return found

    def subscribe(
        self, after: int = 0, *, machine: AnyMachine | None = None, key: str | None = None
    ) -> AsyncIterator[Record]:
        """The durable events whose `seq` is above `after`, then new ones, until closing."""
        return _Subscription(self._feed(after, machine, key))

    async def retry(
        self, machine: AnyMachine | None = None, key: str | None = None, *, cause: str = ""
    ) -> list[PendingEffect]:
        """Run the parked and the backing-off effects now. Returns them as they were."""
        finding, resuming = self._retry_requests(machine, key, cause)
        resumed: list[PendingEffect] = []
        for request in resuming(await self._call(finding)):
            resumed += await self._call(request)
        return resumed

    async def compact(self, *, keep_bytes: int = 0) -> int:
        """Fold all but the newest `keep_bytes` of history into a base, and delete it."""
        compact = blocking.Engine(self._runtime).compact
        return await asyncio.to_thread(compact, keep_bytes=keep_bytes)

    async def health(self, *, timeout: float = HEALTH_TIMEOUT) -> Health:
        """Whether it could commit now, and otherwise why not. It answers within `timeout`."""
        seconds = check_seconds("timeout", timeout)
        return await await_answer(blocking.Engine(self._runtime)._ask_health(), seconds)

    async def failed(self) -> NoReturn:
        """Wait until the engine can't go on, as after a failed fsync, and raise the reason."""
        ended = asyncio.Event()
        with self._view.ending(functools.partial(_soon, asyncio.get_running_loop(), ended.set)):
            await ended.wait()
        raise self._reason()

    async def _call(self, request: Request) -> Any:
        self._ledger.check_open()
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        if loop is not self._loop:
            request.notify = functools.partial(_soon, loop, _resolve, done)
            self._runtime.pipeline.submit([request])
        else:
            if not self._gathered:
                loop.call_soon(self._commit_gathered)
            self._gathered[request] = done
        try:
            await done
        finally:
            request.withdrawn = True  # If we were cancelled, and it is not too late.
        return request.unwrap()

    def _commit_gathered(self) -> None:
        """All that this turn of the loop sent shares one fsync."""
        gathered, self._gathered = self._gathered, {}
        requests = [request for request, done in gathered.items() if not done.cancelled()]
        pipeline = self._runtime.pipeline
        try:
            if requests and self._ledger.quick:
                pipeline.commit_here(requests)
        finally:
            left = []
            for request in requests:
                if request.settled:
                    _resolve(gathered[request])
                else:
                    request.notify = functools.partial(
                        _soon, self._loop, _resolve, gathered[request]
                    )
                    left.append(request)
            if left:
                pipeline.submit(left)


class _Subscription:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._changed = asyncio.Event()

    @functools.cached_property
    def _wake(self) -> Callable[[], None]:
        """For the loop that iterates, which need not be the engine's."""
        return functools.partial(_soon, asyncio.get_running_loop(), self._changed.set)

    def __aiter__(self) -> "_Subscription":
        return self

    async def __anext__(self) -> Record:
        await asyncio.sleep(0)
        while not self._feed.finished:
            self._changed.clear()
            if (record := self._feed.take(self._wake)) is not None:
                return record
            with self._feed.waiting():
                await self._changed.wait()
        raise StopAsyncIteration


def spawn_task(
    loop: asyncio.AbstractEventLoop, call: Callable[[], Any], deliver: Deliver
) -> Callable[[], None]:
    tasks: list[asyncio.Task[Any]] = []

    async def run() -> Any:
        return await call()

    def report(task: "asyncio.Task[Any]") -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        deliver(None if error else task.result(), error)

    def start() -> None:
        tasks.append(loop.create_task(run(), name="durafold handler"))
        tasks[0].add_done_callback(report)

    loop.call_soon_threadsafe(start)
    return lambda: _soon(loop, lambda: tasks[0].cancel())


@explains_misuse("durafold.aio")
@contextlib.asynccontextmanager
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
    """`durafold.open_engine` for asyncio."""
    loop = asyncio.get_running_loop()
    options = Options(
        location,
        machines,
        handlers,
        lock_timeout,
        history_limit,
        close_timeout,
        rollback_after,
        cache_bytes,
        strict,
        headroom,
        front_end="asyncio",
        threads=threads,
        around_attempt=around_attempt,
    )
    options.spawners["asyncio"] = functools.partial(spawn_task, loop)
    engines: list[Engine] = []

    def attach(runtime: Runtime) -> None:
        engines.append(Engine(runtime, loop))
        runtime.attempts.engines["asyncio"] = engines[0]

    background = Background(options, attach)
    try:
        await asyncio.wrap_future(background.opened)
        yield engines[0]
    finally:
        if background.stop():
            await asyncio.wrap_future(background.closed)
