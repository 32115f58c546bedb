"""The declared engine for asyncio programs. It belongs to the loop that opens it."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator
from typing import Self

import trio

from durafold.core.errors import EngineClosed, UsageError
from durafold.core.health import Health
from durafold.log.file.headroom import Headroom
from durafold.runtime.effects.threads import Around
from durafold.runtime.front_ends import blocking
from durafold.runtime.front_ends.aio import Engine, await_answer, spawn_task
from durafold.runtime.front_ends.arguments import check_seconds
from durafold.runtime.front_ends.declaration import THREADS, Declared, Opening, Place, forward
from durafold.runtime.front_ends.probe import HEALTH_TIMEOUT, unwell
from durafold.runtime.front_ends.wiring import (
    CACHE_BYTES,
    CLOSE_TIMEOUT,
    LOCK_TIMEOUT,
    ROLLBACK_AFTER,
    Handlers,
    Machines,
    Options,
)


class _OnALoop(Opening[Engine]):
    def __init__(self, options: Options, loop: asyncio.AbstractEventLoop, owner: object) -> None:
        options.spawners["asyncio"] = functools.partial(spawn_task, loop)
        super().__init__(options, lambda runtime: Engine(runtime, loop), owner)
        self._loop, self._is_loop_ending = loop, False
        self._keeper = loop.create_task(
            self._close_with_the_loop(), name="durafold", context=contextvars.Context()
        )

    @property
    def is_over(self) -> bool:
        return super().is_over or self._loop.is_closed()

    def has_ended_with_this_loop(self) -> bool:
        return self._is_loop_ending and self.is_over and self._loop is asyncio._get_running_loop()

    async def _close_with_the_loop(self) -> None:
        """`asyncio.run` cancels the tasks that are left, and waits for them."""
        closed = asyncio.wrap_future(self.background.closed)
        closed.add_done_callback(asyncio.Future.exception)  # That is for `close` to raise.
        try:
            await asyncio.wait([closed])
        except asyncio.CancelledError:
            self._is_loop_ending = True
            if self.background.opened.done() and not self.is_over:
                # Ahead of the news that the handlers were cancelled too, which is no failure.
                runtime = self.engine()._runtime
                with contextlib.suppress(trio.RunFinishedError):
                    runtime.token.run_sync_soon(runtime.attempts.close)
            self.stop()
            await asyncio.wait([closed])
            raise


class DeclaredEngine(Declared[Engine], Engine):
    """An engine that each process opens at its first use. Get one from `declare_engine`."""

    async def open(self) -> None:
        """Open it now, so that its effects run. This also opens one that was closed."""
        await self._ready(again=True)

    async def close(self) -> None:
        """Close it in this process, and wait for that. The end of its loop does so too."""
        for closed in self._begin_closing():
            await asyncio.wrap_future(closed)

    async def health(self, *, timeout: float = HEALTH_TIMEOUT) -> Health:
        """Whether it could commit now. It opens the engine, and answers within `timeout`."""
        seconds = check_seconds("timeout", timeout)
        try:
            opening = self._open()
        except Exception as error:
            return unwell(error)
        answer = self._probe.start(lambda: blocking.Engine(opening.engine()._runtime)._check())
        return await await_answer(answer, seconds)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=engine.lifespan)`, and other ASGI frameworks."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.close()

    async def _ready(self, again: bool = False) -> Engine:
        opening = self._open(again)
        if not opening.background.opened.done():
            await asyncio.wrap_future(opening.background.opened)
        return opening.engine()

    def _open(self, again: bool = False) -> Opening[Engine]:
        last = self._opening
        if not again and isinstance(last, _OnALoop) and last.has_ended_with_this_loop():
            raise EngineClosed("the engine is closed, since its event loop is ending")
        return super()._open(again)

    def _begin(self, options: Options) -> Opening[Engine]:
        if (loop := asyncio._get_running_loop()) is None:
            raise UsageError(
                "this engine is for asyncio, and is not open yet: first use it on its event loop, "
                "as by `await engine.open()`, or declare it with durafold.blocking"
            )
        return _OnALoop(options, loop, self)


forward(DeclaredEngine, Engine)


def declare_engine(
    location: Place,
    machines: Machines,
    *,
    handlers: Handlers = (),
    run_effects: bool = True,
    threads: int | None = THREADS,
    around_attempt: Around | None = None,
    lock_timeout: float = LOCK_TIMEOUT,
    history_limit: int | None = None,
    close_timeout: float = CLOSE_TIMEOUT,
    rollback_after: float = ROLLBACK_AFTER,
    cache_bytes: int = CACHE_BYTES,
    strict: bool = False,
    headroom: Headroom | None = None,
) -> DeclaredEngine:
    """`durafold.blocking.declare_engine` for asyncio. Its async handlers run on the loop that
    first uses it. It closes as that loop ends, and the next loop opens it again."""
    return DeclaredEngine(
        location,
        machines,
        handlers,
        run_effects=run_effects,
        threads=threads,
        around_attempt=around_attempt,
        lock_timeout=lock_timeout,
        history_limit=history_limit,
        close_timeout=close_timeout,
        rollback_after=rollback_after,
        cache_bytes=cache_bytes,
        strict=strict,
        headroom=headroom,
        front_end="asyncio",
    )
