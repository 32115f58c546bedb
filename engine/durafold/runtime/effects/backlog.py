"""Keeps in memory only the effects that come next. The rest wait in the table.

The effects of one class in one shard form a queue, in the order in which they are due. Those before
its `frontier` have jobs. When it has too many, the frontier is pulled back and the later jobs are
dropped; when it has few, the next instances are fetched. So timers that are far off, and a backlog
of any length, cost no memory, and one class's backlog never stands in the way of another's.
The retries of a class count as a class of their own.
While all instances together would not fill one queue, no queues are kept.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping

import trio

from durafold.core.errors import Error
from durafold.core.indexing import spell_text
from durafold.log.instances import Owed
from durafold.log.table import finding
from durafold.log.table.cache import Cache
from durafold.log.table.reading import PAGE, Due
from durafold.log.table.rows import SHARDS, due_at, first_due, queue_of, queues_of, shard_number
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.jobs import Job
from durafold.runtime.reads import Reads

log = logging.getLogger("durafold")

_PAUSE_SECONDS = 0.02
_PAUSE_AFTER_FAILURE = 1.0


class Queue:
    def __init__(self, machine: str, effect: str, shard: int) -> None:
        self.machine, self.effect, self.shard = machine, effect, shard
        self.frontier: Due | None = None
        """None if every instance has its jobs."""
        self.waiting: dict[str, Due] = {}
        """By key, the instances that have jobs of which none is running."""
        self.ahead = 0
        """How many of them are before the frontier. The others have been put off since they came,
        as by a backoff, and must not keep out those that are due sooner."""
        self.passed_over: Due | None = None
        """The first that was given no jobs since the last fetch began."""

    def is_ahead(self, due: Due) -> bool:
        return self.frontier is None or due < self.frontier

    def place(self, key: str, due: Due | None) -> None:
        if (old := self.waiting.pop(key, None)) is not None:
            self.ahead -= self.is_ahead(old)
        if due is not None:
            self.waiting[key] = due
            self.ahead += self.is_ahead(due)

    def move_frontier(self, due: Due | None) -> None:
        self.frontier = due
        self.ahead = sum(map(self.is_ahead, self.waiting.values()))

    def pass_over(self, due: Due) -> None:
        if self.is_ahead(due):
            self.move_frontier(due)
        self.passed_over = min(self.passed_over or due, due)


class Review:
    """Of the instances of one machine about which this code may have something to tell the log."""

    pages: Iterator[list[str]] | None = None


class Backlog:
    def __init__(
        self,
        ledger: Ledger,
        reads: Reads,
        jobs: Mapping[Name, Mapping[str, Job]],
        compare: Callable[[Name], None],
        release: Callable[[Name, str], None],
        is_busy: Callable[[], bool],
    ) -> None:
        """`release` drops an instance's jobs of one class. `is_busy` holds up all fetching."""
        self._ledger, self._reads, self._jobs = ledger, reads, jobs
        self._compare, self._release, self._is_busy = compare, release, is_busy
        self.most = ledger.host.queue_length
        self.is_paging = False
        self._queues: dict[tuple[str, str, int], Queue] = {}
        self._hungry: dict[Queue, None] = {}
        self._absent: dict[Name, None] = {}
        self._reviews: dict[str, Review] = {}
        self.fetched: set[Name] = set()
        """These must stay in memory until they have been compared."""
        self.bell = Bell()

    @property
    def has_work(self) -> bool:
        return bool(self._absent or self._hungry or self._reviews or self.fetched)

    def _queue(self, machine: str, effect: str, shard: int) -> Queue:
        if (queue := self._queues.get(name := (machine, effect, shard))) is None:
            queue = self._queues[name] = Queue(*name)
        return queue

    def begin_paging(self) -> None:
        if not self.is_paging:
            self.is_paging = True
            for name, jobs in list(self._jobs.items()):
                if name not in self._ledger.view.crowds:
                    self.follow(
                        name, sorted({queue_of(it.owed) for it in jobs.values() if it.owed})
                    )

    def _end_paging(self) -> None:
        is_calm = len(self._jobs) <= self.most // 4 and not self._hungry
        if is_calm and all(it.frontier is None for it in self._queues.values()):
            self.is_paging, self._queues = False, {}

    def start_over(self, machine: str) -> None:
        """Look at every instance of it that is not in memory, and may have something to do."""
        if (code := self._ledger.view.fold.tables[machine].machine) is None:
            return
        self._reviews[machine] = Review()
        for effect in queues_of(code) if machine in self._ledger.claims.served else ():
            self.begin_paging()
            for shard in range(SHARDS):
                queue = self._queue(machine, effect, shard)
                queue.pass_over(finding.FIRST_DUE)
                self._hungry[queue] = None
        self.bell.ring()

    def compared(self, name: Name, seq: int, jobs: Mapping[str, Job]) -> None:
        """An instance has been looked at, as it was at that event."""

    def about_to_fetch(self) -> set[tuple[str, int | str]]:
        """The machines and shard numbers whose next effects are still to be read from the table."""
        return {(queue.machine, queue.shard) for queue in self._hungry}

    def fetch_later(self, name: Name) -> None:
        self._absent[name] = None
        self.bell.ring()

    def turn_of(
        self,
        name: Name,
        jobs: Mapping[str, Job],
        wanted: Mapping[str, tuple[object, Owed | None]],
        is_urgent: bool,
    ) -> list[str]:
        """The classes of which an instance has jobs, or is to get them now."""
        turn = {queue_of(it.owed) for it in jobs.values() if it.owed}
        turn |= {queue_of(it) for id, (_, it) in wanted.items() if it and id in jobs}
        new = (it for _, it in wanted.values() if it and queue_of(it) not in turn)
        for effect, at in first_due(new).items():
            queue = self._queue(name[0], effect, shard_number(name[1]))
            if queue.is_ahead(due := (at, spell_text(name[1]))) or is_urgent:
                turn.add(effect)
            else:
                queue.pass_over(due)
                self._feed(queue)
        return sorted(turn)

    def follow(self, name: Name, effects: list[str]) -> None:
        """After an instance's jobs of these classes have changed."""
        jobs, key = self._jobs.get(name, {}).values(), name[1]
        for effect in effects:
            queue = self._queue(name[0], effect, shard_number(key))
            its = [(it.owed, it.phase) for it in jobs if it.owed and queue_of(it.owed) == effect]
            if its and all(phase != "running" for _, phase in its):
                queue.place(key, (min(due_at(owed) for owed, _ in its), spell_text(key)))
            else:
                queue.place(key, None)
            if len(queue.waiting) > self.most:
                self._shorten(queue)
            self._feed(queue)
        if not jobs:
            self._end_paging()

    def exempt(self, name: Name) -> None:
        """The instance keeps all of its jobs, until it is followed again."""
        machine = self._ledger.view.fold.tables[name[0]].machine
        for effect in queues_of(machine) if machine else ():
            queue = self._queue(name[0], effect, shard_number(name[1]))
            queue.place(name[1], None)
            self._feed(queue)

    def _shorten(self, queue: Queue) -> None:
        later = sorted((due, key) for key, due in queue.waiting.items())[(self.most + 1) // 2 :]
        queue.pass_over(later[0][0])
        for _, key in later:
            queue.place(key, None)
            self._release((queue.machine, key), queue.effect)

    def _is_hungry(self, queue: Queue) -> bool:
        return queue.frontier is not None and queue.ahead <= self.most // 4

    def _feed(self, queue: Queue) -> None:
        if self._is_hungry(queue) and queue not in self._hungry:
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
                has_failed = True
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
            self._end_paging()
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
        if start is None or not self._is_hungry(queue):
            del self._hungry[queue]
            return

        def choose(cache: Cache) -> list[Name]:
            nonlocal frontier
            self._reads.save_much(cache)
            limit = math.ceil(self.most / 2)
            keys, frontier = finding.due(
                cache, queue.machine, queue.effect, queue.shard, start, limit
            )
            return [(queue.machine, key) for key in keys]

        queue.passed_over = None
        names = await self._fetch(choose)
        missed = queue.passed_over
        queue.move_frontier(frontier)
        self._compare_fetched(names)
        if missed is not None:
            queue.pass_over(missed)
        self._hungry[queue] = self._hungry.pop(queue)  # It goes last, and the others get a turn.

    async def _review(self, machine: str) -> None:
        review = self._reviews[machine]

        def choose(cache: Cache) -> list[Name]:
            pages, review.pages = review.pages or finding.to_review(cache, machine), None
            names = [(machine, key) for key in next(pages, [])]
            self.fetched = set(names)
            cache.fetch(names)
            review.pages = pages  # After a failure it starts over.
            return names

        if not (names := await self._reads.aside(choose)) and self._reviews[machine] is review:
            del self._reviews[machine]
        fold, served = self._ledger.view.fold, machine in self._ledger.claims.served
        stranded = fold.tables[machine].stranded
        self._compare_fetched([it for it in names if served or it[1] in stranded])
