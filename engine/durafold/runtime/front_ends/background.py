"""Runs an engine in a thread of its own, for the front ends that are not trio's."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import trio

from durafold.log.file.headroom import Headroom
from durafold.log.reading import Location
from durafold.runtime.bell import Bell
from durafold.runtime.effects.threads import Around
from durafold.runtime.front_ends import blocking
from durafold.runtime.front_ends.engine import open_with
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


class Background:
    """`attach` is called in that thread, before any effect starts."""

    def __init__(self, options: Options, attach: Callable[[Runtime], None] | None = None) -> None:
        self.opened: Future[Runtime] = Future()
        self.closed: Future[None] = Future()
        for future in (self.opened, self.closed):
            future.set_running_or_notify_cancel()  # An impatient waiter can't cancel them.
        self._options = options
        self._attach = attach
        self._pid = os.getpid()
        self._stopping = False
        self._bell: Bell | None = None
        threading.Thread(target=self._main, name="durafold", daemon=True).start()

    def stop(self) -> bool:
        """False in a forked child, where there is nothing to stop."""
        self._stopping = True
        if os.getpid() != self._pid:
            return False
        if self._bell is not None:
            self._bell.ring()
        return True

    def _main(self) -> None:
        try:
            trio.run(self._serve)
        except BaseException as error:
            if self.opened.done():
                self.closed.set_exception(error)
                return
            self.opened.set_exception(error)
        self.closed.set_result(None)

    async def _serve(self) -> None:
        self._bell = Bell()
        async with open_with(self._options) as engine:
            if self._attach is not None:
                self._attach(engine._runtime)
            self.opened.set_result(engine._runtime)
            while not self._stopping:
                await self._bell.wait()


@explains_misuse("durafold.blocking")
@contextmanager
def open_blocking(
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
) -> Iterator[blocking.Engine]:
    """`durafold.open_engine` for a plain `with`. Handlers are plain functions, run in threads."""
    limits = (lock_timeout, history_limit, close_timeout, rollback_after, cache_bytes)
    options = Options(
        location,
        machines,
        handlers,
        *limits,
        strict,
        headroom,
        front_end="blocking",
        threads=threads,
        around_attempt=around_attempt,
    )
    with open_blocking_with(options) as engine:
        yield engine


@contextmanager
def open_blocking_with(options: Options) -> Iterator[blocking.Engine]:
    background = Background(options)
    try:
        yield blocking.Engine(background.opened.result())
    finally:
        if background.stop():
            background.closed.result()
