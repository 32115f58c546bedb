"""Keeps what is running equal to what is pending.

comparing.py makes a job of each pending effect, board.py holds the jobs while they wait, and
starting.py runs them. This is their loop, and what the pollers ask of them.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

import trio

from durafold.core.machine import AnyMachine
from durafold.core.values import Effect, Timer
from durafold.log.instances import Owed
from durafold.log.table.cache import Cache
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.board import Board
from durafold.runtime.effects.claims import Held, Load, Shard
from durafold.runtime.effects.comparing import Comparer
from durafold.runtime.effects.composing import Composing
from durafold.runtime.effects.deaths import Deaths
from durafold.runtime.effects.jobs import Job, Lane
from durafold.runtime.effects.lending import stuck_because
from durafold.runtime.effects.starting import Starter
from durafold.runtime.front_ends.neighbours import Neighbours
from durafold.runtime.reads import Reads

_HANDOVER_SECONDS = 2.0
"""A shard that is due to another engine starts nothing new while its attempts end, unless one has
run for longer than this: it may never end."""


class Effects:
    def __init__(
        self,
        ledger: Ledger,
        reads: Reads,
        attempts: Attempts,
        deaths: Deaths,
        neighbours: Neighbours,
        want_claims: Bell,
        composing: Composing,
    ) -> None:
        self._board = board = Board(ledger, attempts, deaths, want_claims)
        self._comparer = comparer = Comparer(ledger, reads, board, attempts, neighbours, composing)
        self._starter = Starter(
            ledger, board, comparer, attempts, deaths, composing, lambda: self.on_room()
        )
        self.shards, self.lending, self.unclaimed = board.shards, board.lending, board.unclaimed
        self.backlog, self.upgrading = comparer.backlog, comparer.upgrading
        self.on_room: Callable[[], None] = lambda: None
        """Is called when an attempt has ended, and nothing here waits for its place."""
        self._fold: Cache | None = None
        self._ledger, self._attempts = ledger, attempts
        self._composing, self._deaths = composing, deaths
        self._releases = 0
        ledger.view.on_effects = board.bell.ring
        ledger.in_use = lambda name: name in board.jobs or name in self.backlog.fetched
        ledger.claims.pool_of = comparer.pool_of
        ledger.claims.counted = {
            machine.name
            for machine in ledger.machines
            for effect in machine.effects
            if not all(it.interruptible for it in attempts.handlers.get(effect, ()))
        }

    async def run(self) -> None:
        starter = self._starter
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.backlog.run)
                while True:
                    if self._fold is not self._ledger.view.fold:
                        self._follow_new_fold()
                    if self._ledger.view.waits.is_lost:
                        self._ledger.view.waits.is_lost = False
                        for machine in self._ledger.claims.served:
                            self._call_all_again(machine)
                    if self._board.lending.news:
                        self._follow_waits()
                    for name in self._ledger.view.take_touched():
                        self._comparer.compare(name)
                    deadline = math.inf if starter.closing else starter.start_what_is_due(nursery)
                    if self._deaths.troubled and self._deaths.unsaved:
                        nursery.start_soon(self._deaths.save)
                    if deadline < math.inf:
                        with self._ledger.host.move_on_at(deadline):
                            await self._board.bell.wait()
                    else:
                        await self._board.bell.wait()
        finally:
            self._deaths.settle()

    def _follow_new_fold(self) -> None:
        view = self._ledger.view
        with view.lock:
            self._fold, partial = view.fold, view.partial
        for name in self._board.jobs:
            view.touch(name)
        for machine in partial:
            self.backlog.start_over(machine)

    def _call_all_again(self, machine: str) -> None:
        view = self._ledger.view
        with view.lock:
            for key in view.fold.tables[machine].instances:
                view.touch((machine, key))
        self.backlog.start_over(machine)

    def _follow_waits(self) -> None:
        for name in self._board.lending.take_news():
            for job in self._board.jobs.get(name, {}).values():
                self._board.lending.offer(job)
            if self.backlog.is_paging and name[0] in self._ledger.claims.served:
                self._ledger.view.touch(name)  # Its effects may be waiting in the table.
        self.on_room()

    def awaited(self) -> Iterator[tuple[Name, str, Owed]]:
        """Effects that have no job here, and could run in the place of an attempt that waits."""
        view = self._ledger.view
        lenders = [it for it in self._board.lanes.values() if it.waiting and it.can_lend]
        for name in self._board.lending.awaited if lenders and not self._starter.closing else ():
            names = {
                effect.__stored_name__
                for lane in lenders
                if lane.handler and self._board.lending.lender(name, lane)
                for effect in lane.handler._effects
            }
            with view.lock:
                instance, jobs = (
                    view.fold.tables[name[0]].instances.get(name[1]),
                    self._board.jobs.get(name, {}),
                )
                owed = (instance.owed or {}).items() if instance and names else ()
                found = [
                    (name, id, it)
                    for id, it in owed
                    if it.effect in names and not it.parked and id not in jobs
                ]
            yield from found

    def stuck(self, machine: AnyMachine) -> list[str]:
        """From any thread: why handlers of that machine start nothing though effects are due."""
        handlers = (it for one in machine.effects for it in self._attempts.handlers.get(one, ()))
        lanes = dict.fromkeys(map(self._board.lane, handlers))
        stuck = [stuck_because(it) for it in lanes if it.is_stuck]
        return stuck + [reason for it in lanes for reason in it.reasons()]

    def held_back(self) -> dict[tuple[str, str], str]:
        """By machine and class, why a rate or an outage keeps effects that are due waiting."""
        return {
            (machine.name, effect.__stored_name__): "; ".join(reasons)
            for lane in self._board.lanes.values()
            if lane.handler and (reasons := lane.reasons())
            for machine in self._ledger.machines
            for effect in set(lane.handler._effects).intersection(machine.effects)
        }

    def _has_more(self, lane: Lane) -> bool:
        assert lane.handler is not None
        names = {it.__stored_name__ for it in lane.handler._effects}
        is_crowded = any(it[1] in names for it in self._ledger.claims.crowded)
        return is_crowded or any(it.phase == "queued" for it in lane.queue)

    async def wind_down(self) -> None:
        await self._starter.wind_down()

    @property
    def awaits_claims(self) -> bool:
        return bool(self._board.unclaimed)

    @property
    def is_closing(self) -> bool:
        return self._starter.closing is not None

    def held_up(self) -> dict[Shard, int]:
        """How many jobs that are due wait for each shard."""
        counts = {
            shard: self._board.delays.count_due(jobs)
            for shard, jobs in self._board.unclaimed.items()
        }
        return {shard: count for shard, count in counts.items() if count}

    def load(self) -> Load:
        """Before each poll."""
        self._board.asked_for = set(self.shards)
        return self._load()

    def _load(self) -> Load:
        now, running, claims = trio.current_time(), dict[Shard, float](), self._ledger.claims
        elsewhere = self.upgrading.wanted_by_higher_code(list(claims.held))
        if not claims.leaving:
            return Load(wanted_elsewhere=elsewhere, now=now)
        for job in self._starter.running.values():  # Oldest first.
            if job.wants_claim:
                running.setdefault(job.shard, now - job.started)
        return Load(running, self._starter.handing_over - running.keys(), elsewhere, now)

    def cancel_lapsed(self) -> None:
        for job in self._starter.running.values():
            if job.scope and job.claim and not job.claim.valid():
                job.scope.cancel()

    @property
    def running(self) -> Collection[Job]:
        return self._starter.running.values()

    def running_claims(self) -> set[Held | None]:
        return {job.claim for job in self._starter.running.values()}

    def follow_claims(self) -> None:
        """After each poll."""
        held, leaving = self._ledger.claims.held, self._ledger.claims.leaving
        running = self._load().running
        self._starter.handing_over = {
            it for it in leaving if running.get(it, 0) < _HANDOVER_SECONDS
        }
        for shard, jobs in list(self._board.unclaimed.items()):
            usable = shard in held and shard not in self._starter.handing_over
            if usable or (next(iter(jobs)).alone and shard in self._board.asked_for):
                for job in list(jobs):
                    self._board.schedule(job)
                self._board.bell.ring()
        if self._releases != self._ledger.claims.releases:
            self._releases = self._ledger.claims.releases
            for job in self._starter.running.values():
                if job.scope and job.claim and job.claim is not held.get(job.shard):
                    job.scope.cancel()
        self._comparer.ask_pools_again()
        if self._board.lending.review(self._board.lanes.values(), self._has_more):
            self._board.bell.ring()
            self.on_room()
        self.upgrading.follow()
        if self._board.delays.follow_the_clock(self._ledger.view.fold.seq):
            self._board.bell.ring()

    def clear_queues(self) -> None:
        """Of the jobs that have left them, so that their lengths tell how much room there is."""
        for lane in self._board.lanes.values():
            if lane.queue:
                lane.clear_queue()

    def held_beyond(self, count: int) -> list[Job]:
        """The retries that have so many turns of their handler ahead of them."""
        every = (lane.outage.held for lane in self._board.lanes.values())
        return [job for held in every for job in itertools.islice(held, count, None)]

    def put_off(self, job: Job) -> None:
        self._board.put_off(job)

    def instances(self) -> Collection[Name]:
        """Those that have jobs."""
        return list(self._board.jobs)

    def waiting(self) -> Iterator[tuple[Job, float]]:
        """The jobs that have not started, each with the seconds until it is due."""
        for jobs in list(self._board.jobs.values()):
            for job in [
                it for it in jobs.values() if it.phase in ("unclaimed", "delayed", "queued", "held")
            ]:
                yield job, self._board.delays.left(job) if job.phase == "delayed" else 0.0

    def lanes_for(self, effect: type[Effect]) -> list[Lane]:
        """None once the engine is closing."""
        is_own = effect is Timer or effect in self._composing.classes
        handlers = [None] if is_own else self._attempts.handlers.get(effect, [])
        return [] if self._starter.closing else [self._board.lane(it) for it in handlers]
