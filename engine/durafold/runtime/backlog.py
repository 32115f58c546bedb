"""Keeps in memory only the effects that come next. The rest wait in the table.

The effects of one class in one shard form a queue, in the order in which they are due. Those before
its `frontier` have jobs. When it has too many, the frontier is pulled back and the later jobs are
dropped; when it has few, the next instances are fetched. So timers that are far off, and a backlog
of any length, cost no memory, and one handler's backlog never stands in the way of another's.
"""

import logging
import math
from collections.abc import Callable, Iterator

import trio

from durafold.core.errors import Error
from durafold.core.indexing import spell_text
from durafold.log.table import finding
from durafold.log.table.cache import Cache
from durafold.log.table.reading import PAGE, Due
from durafold.log.table.rows import SHARDS, shard_number
from durafold.runtime.batch import Name
from durafold.runtime.bell import Bell
from durafold.runtime.ledger import Ledger
from durafold.runtime.reads import Reads

log = logging.getLogger("durafold")

_PAUSE_SECONDS = 0.02
_PAUSE_AFTER_FAILURE = 1.0


class Queue:
    def __init__(self, machine: str, effect: str, shard: int) -> None:
        self.machine, self.effect, self.shard = machine, effect, shard
        self.frontier: Due | None = None
        """None if every instance has its jobs."""
        self.waiting: dict[str, int] = {}
        """By key, when they are due, the instances that have jobs of which none is running."""
        self.passed_over: Due | None = None
        """The first that was given no jobs since the last fetch began."""

    def pass_over(self, due: Due) -> None:
        self.frontier = min(self.frontier or due, due)
        self.passed_over = min(self.passed_over or due, due)


class Backlog:
    def __init__(
        self,
        ledger: Ledger,
        reads: Reads,
        compare: Callable[[Name], None],
        release: Callable[[Name, str], None],
        is_busy: Callable[[], bool],
    ) -> None:
        """`release` drops an instance's jobs of one class. `is_busy` holds up all fetching."""
        self._ledger, self._reads = ledger, reads
        self._compare, self._release, self._is_busy = compare, release, is_busy
        self._most = ledger.host.queue_length
        self._queues: dict[tuple[str, str, int], Queue] = {}
        self._hungry: dict[Queue, None] = {}
        self._absent: dict[Name, None] = {}
        self._reviews: dict[str, Iterator[list[str]] | None] = {}
        self.fetched: set[Name] = set()
        """These must stay in memory until they have been compared."""
        self.bell = Bell()

    def _queue(self, machine: str, effect: str, shard: int) -> Queue:
        if (queue := self._queues.get(name := (machine, effect, shard))) is None:
            queue = self._queues[name] = Queue(*name)
        return queue

    def start_over(self, machine: str) -> None:
        """Look at every instance of it that is not in memory, and may have something to do."""
        fold = self._ledger.view.fold
        if (code := fold.tables[machine].machine) is None:
            return
        self._reviews[machine] = None
        for effect in code.effects if machine in self._ledger.claims.served else ():
            for shard in range(SHARDS):
                queue = self._queue(machine, effect.__stored_name__, shard)
                queue.pass_over(finding.FIRST_DUE)
                self._hungry[queue] = None
        self.bell.ring()

    def fetch_later(self, name: Name) -> None:
        self._absent[name] = None
        self.bell.ring()

    def admits(self, name: Name, effect: str, at: int) -> bool:
        """Whether an instance that has no jobs of that class is to get them."""
        queue = self._queue(name[0], effect, shard_number(name[1]))
        if queue.frontier is None or (due := (at, spell_text(name[1]))) < queue.frontier:
            return True
        queue.pass_over(due)
        self._feed(queue)
        return False

    def note(self, name: Name, effect: str, at: int | None) -> None:
        """When the instance's jobs of that class are due. None if one runs, or there are none."""
        queue = self._queue(name[0], effect, shard_number(name[1]))
        if at is None:
            if queue.waiting.pop(name[1], None) is not None and queue.frontier is not None:
                self._feed(queue)
            return
        queue.waiting[name[1]] = at
        if len(queue.waiting) > self._most:
            ordered = sorted((at, spell_text(key), key) for key, at in queue.waiting.items())
            later = ordered[(self._most + 1) // 2 :]
            queue.pass_over(later[0][:2])
            for _, _, key in later:
                del queue.waiting[key]
                self._release((queue.machine, key), effect)

    def _feed(self, queue: Queue) -> None:
        if len(queue.waiting) <= self._most // 4 and queue not in self._hungry:
            self._hungry[queue] = None
            self.bell.ring()

    async def run(self) -> None:
        has_failed = False
        while True:
            await self.bell.wait()
            try:
                while await self._step():
                    has_failed = False
                    await trio.lowlevel.checkpoint()
            except Error as error:
                if self._ledger.view.ended is not None:
                    await trio.sleep_forever()
                level = logging.DEBUG if has_failed or self._ledger.outage else logging.WARNING
                log.log(level, "some effects wait, since their instances can't be read: %s", error)
                has_failed, self._reviews = True, dict.fromkeys(self._reviews)
                await trio.sleep(_PAUSE_AFTER_FAILURE)
                self.bell.ring()
            finally:
                self.fetched = set()

    async def _step(self) -> bool:
        """False if there is nothing to do."""
        shelves = self._ledger.view.fold.shelves
        review = next((it for it in self._reviews if shelves[it].is_swept), None)
        if self._absent:
            names = [name for name, _ in zip(self._absent, range(PAGE), strict=False)]
            await self._fetch(lambda cache: names)
            for name in names:
                del self._absent[name]
            self._compare_fetched(names)
        elif (self._hungry or review) and self._is_busy():
            await trio.sleep(_PAUSE_SECONDS)
        elif self._hungry:
            await self._refill(next(iter(self._hungry)))
        elif review is not None:
            await self._review(review)
        else:
            return False
        return True

    async def _fetch(self, choose: Callable[[Cache], list[Name]]) -> list[Name]:
        def work(cache: Cache) -> list[Name]:
            self.fetched = set(names := choose(cache))
            cache.fetch(names)
            return names

        return await self._reads.aside(work)

    def _compare_fetched(self, names: list[Name]) -> None:
        for name in names:
            self._compare(name)
        self.fetched = set()

    async def _refill(self, queue: Queue) -> None:
        start, frontier = queue.frontier, None
        if start is None or len(queue.waiting) > self._most // 4:
            del self._hungry[queue]
            return

        def choose(cache: Cache) -> list[Name]:
            nonlocal frontier
            self._reads.save_much(cache)
            limit = math.ceil(self._most / 2)
            keys, frontier = finding.due(
                cache, queue.machine, queue.effect, queue.shard, start, limit
            )
            return [(queue.machine, key) for key in keys]

        queue.passed_over = None
        names = await self._fetch(choose)
        missed, queue.frontier = queue.passed_over, frontier
        self._compare_fetched(names)
        if missed is not None:
            queue.pass_over(missed)
        self._hungry[queue] = self._hungry.pop(queue)  # It goes last, and the others get a turn.

    async def _review(self, machine: str) -> None:
        def choose(cache: Cache) -> list[Name]:
            pages = self._reviews[machine] or finding.to_review(cache, machine)
            self._reviews[machine] = None  # If this fails, it starts over.
            keys, self._reviews[machine] = next(pages, []), pages
            return [(machine, key) for key in keys]

        if not (names := await self._fetch(choose)) and self._reviews[machine] is not None:
            del self._reviews[machine]
        fold, served = self._ledger.view.fold, machine in self._ledger.claims.served
        stranded = fold.tables[machine].stranded
        self._compare_fetched([it for it in names if served or it[1] in stranded])
