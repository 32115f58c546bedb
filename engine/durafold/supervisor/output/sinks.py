"""The sinks as tasks use them: their blocking work goes to threads, a bounded number at a time."""

import math
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

import trio

from durafold import AttemptFailed
from durafold.supervisor.output.lines import Batch, Origin, Position
from durafold.supervisor.output.python_sink import Feed, Function
from durafold.supervisor.output.spool import Spool

T = TypeVar("T")

_SPOOL_THREADS = 4
_CALLS_AT_ONCE = 16


class Sink(Protocol):
    """One stream's."""

    @property
    def accepted(self) -> Position: ...

    async def take(self, final: bool) -> bool:
        """Accepts some of the lines after `accepted`, or raises. True if more are waiting."""


class Recipient(Protocol):
    """What a spool is drained to."""

    async def deliver(self, batch: Batch) -> int:
        """Returns how many of its lines have been acknowledged, or raises."""


class Sinks:
    """Hands out the sink of each stream, and the same one to all who use it at once."""

    def __init__(self) -> None:
        self._spools: weakref.WeakValueDictionary[Origin, SpoolSink] = weakref.WeakValueDictionary()
        self._feeds: dict[Origin, Feed] = {}
        self._threads = trio.CapacityLimiter(_SPOOL_THREADS)
        self._calls = trio.CapacityLimiter(_CALLS_AT_ONCE)

    def spool(self, origin: Origin, committed: Position, delivered: int) -> "SpoolSink":
        if (sink := self._spools.get(origin)) is None:
            spool = Spool(origin, committed, delivered)
            sink = self._spools[origin] = SpoolSink(spool, self._threads, self._calls)
        sink.spool.catch_up(committed, delivered)
        return sink

    def function(self, origin: Origin, committed: Position, function: Function) -> "FunctionSink":
        feed = self._feeds.setdefault(origin, Feed(origin, committed))
        feed.accepted = max(feed.accepted, committed)
        return FunctionSink(feed, function, self._calls)

    def release(self, origin: Origin) -> None:
        """The function has had all that there is for it."""
        self._feeds.pop(origin, None)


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


class FunctionSink:
    def __init__(self, feed: Feed, function: Function, calls: trio.CapacityLimiter) -> None:
        self._feed, self._function, self._calls = feed, function, calls

    @property
    def accepted(self) -> Position:
        return self._feed.accepted

    async def take(self, final: bool) -> bool:
        async with self._calls:
            return await self._call(self._feed.take, final)

    async def deliver(self, batch: Batch) -> int:
        await self._call(self._feed.pass_spooled, batch)
        return len(batch.lines)

    async def _call(self, method: Callable[..., T], argument: object) -> T:
        with trio.move_on_after(self._function.timeout):
            # A call that hangs is left behind, and counts against no limit that others need.
            return await trio.to_thread.run_sync(
                method,
                self._function,
                argument,
                abandon_on_cancel=True,
                limiter=trio.CapacityLimiter(math.inf),
            )
        raise AttemptFailed(f"the sink did not return in {self._function.timeout:g} s")
