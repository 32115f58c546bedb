"""The sinks: the spool, or a user's function.

Their blocking work goes to threads, a bounded number at a time.

The function runs in the owner, in the data folder, and never twice at once for one stream. An async
one gets an asyncio loop of its own for each call. `up` imports its module again if the file has
changed. It gets a line without a newline only when the stream ends, or as a piece of a long line.
"""

import importlib
import inspect
import math
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

import trio

from durafold import AttemptFailed
from durafold.supervisor import layout
from durafold.supervisor.output import lines
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.lines import Batch, Origin, Position
from durafold.supervisor.output.spool import Spool
from durafold.supervisor.owner.runtimes import copies

T = TypeVar("T")

_SPOOL_THREADS = 4
_CALLS_AT_ONCE = 16


class Recipient(Protocol):
    """What a spool is drained to."""

    async def deliver(self, batch: Batch) -> int:
        """Returns how many of its lines have been acknowledged, or raises."""


class Function:
    """`MODULE:FUNCTION`, imported when the first batch comes. Calls block."""

    def __init__(self, name: str, folder: str, timeout: float) -> None:
        self.timeout = timeout
        self._module, _, self._attribute = name.partition(":")
        self._folder = folder
        self._imported: tuple[str, int] | None = None

    def forget_if_edited(self) -> None:
        if self._imported and self._imported != _version(self._imported[0]):
            sys.modules.pop(self._module, None)
            self._imported = None

    def _find(self) -> Callable[[Batch], object]:
        if self._module not in sys.modules:
            copies.reach_origin()
            importlib.invalidate_caches()
        if self._folder not in sys.path:
            sys.path.append(self._folder)  # Last: the user's files must not replace our modules.
            sys.stdout = sys.stderr  # So that what it prints can be read, in the diagnostics.
        module = importlib.import_module(self._module)
        self._imported = self._imported or _version(module.__file__ or "")
        function: Callable[[Batch], object] | None = getattr(module, self._attribute, None)
        if not callable(function):
            raise AttemptFailed(f"the module {self._module} has no function {self._attribute}")
        return function

    def __call__(self, batch: Batch) -> None:
        try:
            result = self._find()(batch)
            if inspect.isawaitable(result):
                result = self._await(result)
        except Exception:
            raise
        except BaseException as error:  # `sys.exit()` in a sink must not end the owner.
            raise AttemptFailed(f"the sink was ended by {type(error).__name__}") from error
        if result is False:
            raise AttemptFailed("the sink returned False")
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise AttemptFailed("the sink is a generator, so it never ran: remove its `yield`")

    def _await(self, result: Awaitable[object]) -> object:
        import asyncio  # Only for those who use it: it would cost every owner memory.

        return asyncio.run(asyncio.wait_for(result, self.timeout))


def _version(file: str) -> tuple[str, int]:
    try:
        return file, os.stat(file).st_mtime_ns
    except OSError:
        return file, 0


class FunctionSink:
    """One stream's way to the function. It outlives attempts, so only a crash repeats a line."""

    def __init__(self, origin: Origin, function: Function, calls: trio.CapacityLimiter) -> None:
        self.accepted, self.function = Position(0, 0), function
        self._origin, self._calls = origin, calls
        self._calling = threading.Lock()
        self._unspooled: tuple[int, int] | None = None

    async def take(self, final: bool) -> bool:
        """Passes one batch on, or raises. Returns whether more are waiting."""
        origin = self._origin
        captured = Captured(layout.output_folder(origin.process, origin.generation), origin.stream)

        def pass_on(function: Function) -> bool:
            run = captured.read(self.accepted.offset, lines.BATCH_BYTES)
            more = len(run.data) == lines.BATCH_BYTES or run.before_hole
            closed = run.before_hole or (final and not more)
            batch, after = lines.make_batch(origin, captured, self.accepted, run, closed)
            if after != self.accepted:
                function(batch)
                self.accepted = after
            return more or len(batch.lines) == lines.BATCH_LINES

        async with self._calls:
            return await self._in_turn(pass_on)

    async def deliver(self, batch: Batch) -> int:
        """Passes on a spooled batch, unless a call that outlasted its attempt has accepted it."""

        def pass_on(function: Function) -> int:
            if self._unspooled != (batch.start, batch.end):
                function(batch)
                self._unspooled = batch.start, batch.end
            return len(batch.lines)

        return await self._in_turn(pass_on)

    async def _in_turn(self, work: Callable[[Function], T]) -> T:
        function = self.function

        def call() -> T:
            if not self._calling.acquire(timeout=function.timeout):
                raise AttemptFailed("the sink has not returned from its last call")
            try:
                return work(function)
            finally:
                self._calling.release()

        with trio.move_on_after(function.timeout):
            # A call that hangs is left behind, and counts against no limit that others need.
            unlimited = trio.CapacityLimiter(math.inf)
            return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=unlimited)
        raise AttemptFailed(f"the sink did not return in {function.timeout:g} s")


class Sinks:
    """Hands out the sink of each stream, and the same one to all who use it at once."""

    def __init__(self) -> None:
        self._spools: weakref.WeakValueDictionary[Origin, SpoolSink] = weakref.WeakValueDictionary()
        self._functions: dict[Origin, FunctionSink] = {}
        self._threads = trio.CapacityLimiter(_SPOOL_THREADS)
        self._calls = trio.CapacityLimiter(_CALLS_AT_ONCE)

    def spool(self, origin: Origin, committed: Position, delivered: int) -> "SpoolSink":
        if (sink := self._spools.get(origin)) is None:
            spool = Spool(origin, committed, delivered)
            sink = self._spools[origin] = SpoolSink(spool, self._threads, self._calls)
        sink.spool.catch_up(committed, delivered)
        return sink

    def function(self, origin: Origin, committed: Position, function: Function) -> FunctionSink:
        sink = self._functions.setdefault(origin, FunctionSink(origin, function, self._calls))
        sink.accepted, sink.function = max(sink.accepted, committed), function
        return sink

    def release(self, origin: Origin) -> None:
        """The function has had all that there is for it."""
        self._functions.pop(origin, None)


class SpoolSink:
    def __init__(
        self, spool: Spool, threads: trio.CapacityLimiter, calls: trio.CapacityLimiter
    ) -> None:
        self.spool = spool
        self.filled = trio.Event()
        """Set, and replaced, whenever it may have accepted something."""
        self._threads, self._calls = threads, calls

    @property
    def accepted(self) -> Position:
        return self.spool.index.accepted

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._threads)

    async def take(self, final: bool) -> bool:
        try:
            return await self._in_thread(self.spool.take, final)
        finally:
            self.wake()

    def wake(self) -> None:
        self.filled.set()
        self.filled = trio.Event()

    async def ship(self, recipient: Recipient) -> None:
        """Delivers the oldest batch, and removes what was acknowledged."""
        async with self._calls:
            batch, after = await self._in_thread(self.spool.first)
            if left := batch.lines[await recipient.deliver(batch) :]:
                after = Position(left[0].offset, left[0].number - 1)
        with trio.CancelScope(shield=True):  # Or an orderly end would repeat the batch.
            await self._in_thread(self.spool.remove, after)


Sink = SpoolSink | FunctionSink
