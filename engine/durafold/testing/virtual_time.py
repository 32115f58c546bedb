"""Real engines and real handlers, on a clock that only the test moves."""

import asyncio
import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import trio

from durafold.core.errors import UsageError, WaitTimeout
from durafold.core.handlers import Handler
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.front_ends.process_hooks import close_all, reset_all
from durafold.runtime.host import Host
from durafold.testing.virtual_host import VirtualHost

_EPOCH, _START = datetime(1970, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_ROUNDING_SECONDS = 1e-6
"""A deadline that is worked out from the wall clock may be out by so much."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.005

When = float | timedelta | datetime


class VirtualTime:
    """Within its `with` block, each engine that this process opens is on its clock.

    A declared engine gets an empty log in a temporary folder, and is closed at the end.

    The clock starts at 2030-01-01 00:00 UTC, and until an engine opens, `advance` also takes an
    earlier datetime. It governs `ctx.now`, `run.now()`, timers, schedules, backoffs, rates, a
    handler's `timeout` and `retain`. The `timeout` of `wait`, `lock_timeout` and `close_timeout`
    stay real.

    - Time passes while a handler is in `engine.wait`. A thread that has timed out holds up its
      effect until it ends.
    - Each stop takes a few milliseconds. The clock does not stop for `retain`: what has run out is
      erased at the next stop, or at the end of `advance`.
    - The log is not fsynced, and ids stay random.
    - A handler that outlives the block gets `EngineClosed` from a declared engine. So does a thread
      that started within it, if it would open the real log; during a later test it reaches that
      test's log.

    `pytest -p no:durafold` leaves out the plugin that has the fixture `virtual_time`.
    """

    patience = 30.0
    """For how many real seconds the work of one instant may go on."""

    def __init__(self) -> None:
        self._host: VirtualHost | None = None
        self._let_run: list[object] = []
        self._exits = contextlib.ExitStack()
        self._threads: set[threading.Thread] = set()

    def __enter__(self) -> Self:
        if Host.stand_in is not None:
            raise UsageError("engines are on virtual time already")
        reset_all()
        self._threads = set(threading.enumerate())
        folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="durafold-"))
        Host.stand_in = self._host = VirtualHost((_START - _EPOCH) // _MICROSECOND, folder)
        return self

    def __exit__(self, *raised: object) -> None:
        with self._exits:
            try:
                close_all()
            finally:
                Host.left_behind |= set(threading.enumerate()) - self._threads
                Host.stand_in = self._host = None
                reset_all()  # Only now that this test's handlers are refused.

    @property
    def now(self) -> datetime:
        """In UTC."""
        return _EPOCH + self._entered().microseconds() * _MICROSECOND

    def let_run(self, *handlers: Handler | Callable[..., Any]) -> None:
        """Time passes while these handlers run: for one that watches, or is meant to time out."""
        for it in handlers:
            if not (isinstance(it, Handler) or callable(it)):
                raise UsageError(f"let_run takes handlers and steps, not {type(it).__name__}")
        self._let_run += handlers

    def settle(self) -> None:
        """Return once all that is due by now has happened."""
        self._check_caller("settle")
        self._advance(0)

    def advance(self, when: When) -> None:
        """Move on by seconds or a timedelta, or to a datetime, and do all that comes due.

        The clock stops at each timer, backoff and timeout, until the work of that instant is done.
        """
        self._check_caller("advance")
        self._advance(when)

    async def asettle(self) -> None:
        """`settle`, for a test under asyncio or trio."""
        await self.aadvance(0)

    async def aadvance(self, when: When) -> None:
        """`advance`, for a test under asyncio or trio."""
        _refuse_handlers()
        if trio.lowlevel.in_trio_task():
            await trio.to_thread.run_sync(self._advance, when)
        else:
            await asyncio.to_thread(self._advance, when)

    def _entered(self) -> VirtualHost:
        if self._host is None:
            raise UsageError("a VirtualTime works only within its `with` block, or its test")
        return self._host

    def _check_caller(self, method: str) -> None:
        _refuse_handlers()
        if trio.lowlevel.in_trio_run() or asyncio._get_running_loop():
            raise UsageError(
                f"{method} would block the event loop that handlers need: write `await "
                f"virtual_time.a{method}(...)`"
            )

    def _advance(self, when: When) -> None:
        host, span = self._entered(), self._span(when)
        if span < timedelta(0):
            if host.has_hosted or not isinstance(when, datetime):
                raise UsageError(
                    f"it is {self.now}, and virtual time goes back only to a datetime, before "
                    "the first engine opens"
                )
            host.origin += span // _MICROSECOND
            return
        if host.has_lost_a_loop():
            raise UsageError(
                "a declared engine has closed with its event loop, so nothing would happen: keep "
                "the loop running, as by `with TestClient(app) as client:`"
            )
        end = (host.microseconds() - host.origin + span // _MICROSECOND) / 1e6
        began = time.monotonic()
        while True:
            self._wait_for_rest(host, began)
            alarm, now = host.next_alarm(), host.monotonic()
            if alarm > end + _ROUNDING_SECONDS and now >= end:
                return
            host.move_to(alarm if alarm <= end + _ROUNDING_SECONDS else end)
            if host.monotonic() > now + _ROUNDING_SECONDS:
                began = time.monotonic()

    def _span(self, when: When) -> timedelta:
        if isinstance(when, datetime):
            if when.utcoffset() is None:
                raise UsageError("a datetime to advance to needs a time zone")
            return when - self.now
        if isinstance(when, timedelta):
            return when
        if isinstance(when, bool) or not isinstance(when, (int, float)) or not math.isfinite(when):
            raise UsageError(f"advance takes seconds, a timedelta or a datetime, not {when!r}")
        return timedelta(seconds=when)

    def _wait_for_rest(self, host: VirtualHost, began: float) -> None:
        while (unfinished := host.unfinished(self._is_let_run)) is not None:
            if (waited := time.monotonic() - began) > self.patience:
                raise WaitTimeout(
                    f"virtual time has stood at {self.now} for {self.patience:g} real seconds, "
                    f"since {unfinished}. Pass a handler that is not meant to end to `let_run`, "
                    "or raise `patience`"
                )
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _is_let_run(self, handler: Handler) -> bool:
        return any(it is handler or it == handler.function for it in self._let_run)


def _refuse_handlers() -> None:
    if (acting := ACTING.get()) is not None and acting.ledger is not None:
        raise UsageError("a handler can't move virtual time, which waits for it to end")
