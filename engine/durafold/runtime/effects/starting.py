"""Starts the jobs that are due and have room, runs each in a task, and winds them down."""

import logging
import math
from collections.abc import Callable

import trio

from durafold.core.errors import Error
from durafold.core.notices import DEATHS
from durafold.core.values import Attempt, Effect
from durafold.log.instances import MANY, Instance, Owed
from durafold.log.table.rows import queue_of
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.board import Board
from durafold.runtime.effects.claims import Shard
from durafold.runtime.effects.comparing import Comparer
from durafold.runtime.effects.composing import Composing
from durafold.runtime.effects.deaths import Deaths
from durafold.runtime.effects.failures import Failure, failure_of
from durafold.runtime.effects.jobs import Job, Lane
from durafold.runtime.telemetry.fields import about

log = logging.getLogger("durafold")


class Starter:
    def __init__(
        self,
        ledger: Ledger,
        board: Board,
        comparer: Comparer,
        attempts: Attempts,
        deaths: Deaths,
        composing: Composing,
        on_room: Callable[[], None],
    ) -> None:
        self.running: dict[tuple[Name, Effect | None], Job] = {}
        self.closing: Bell | None = None
        """Rung by each attempt that ends once the engine is closing."""
        self.handing_over: set[Shard] = set()
        """These are about to go to another engine, and start nothing."""
        self._ledger, self._board, self._attempts = ledger, board, attempts
        self._backlog, self._upgrading = comparer.backlog, comparer.upgrading
        self._deaths, self._composing, self._on_room = deaths, composing, on_room
        self._blocked: dict[Name, list[Job]] = {}

    def start_what_is_due(self, nursery: trio.Nursery) -> float:
        """Returns when there will be more, if nothing else happens."""
        deaths = self._deaths
        for job in self._board.delays.ripe():
            self._board.leave_phase(job)
            self._board.enqueue(job)
        while deaths.troubled and (
            suspect := deaths.next_suspect(self._last_start, self._has_room)
        ):
            self._start(suspect, nursery)
        deadline, now = math.inf, self._ledger.host.monotonic()
        for lane in self._board.lanes.values():
            if not (deaths.exclusive and lane.counted):
                if lane.outage.is_on and not lane.outage.had_the_last_start:
                    self._give_turns(lane, nursery, most=1)
                if lane.queue:
                    self._start_queued(lane, nursery)
                if lane.outage.is_on:
                    self._give_turns(lane, nursery, most=math.inf)
                    if lane.free and (lane.outage.next_turn > now or not lane.permits):
                        deadline = min(deadline, lane.outage.next_turn)
            if lane.permits:
                deadline = min(deadline, lane.permits.end_round(nursery, lane.count_ready))
                if len(lane.queue) > 2 * lane.cleared_length + 1000:
                    lane.clear_queue()
        if deaths.troubled:
            deaths.end_round()
        return min(deadline, self._board.delays.deadline, deaths.deadline)

    def _has_room(self, job: Job) -> bool:
        return self._board.lending.has_room(job) and job.lane.has_permit()

    def _give_turns(self, lane: Lane, nursery: trio.Nursery, most: float) -> None:
        """If places or permits are short, turns and the queue get them alternately."""
        outage = lane.outage
        if outage.ends():
            for job in list(outage.held):
                self._board.leave_phase(job)
                self._board.enqueue(job)
            self._board.bell.ring()
            self._on_room()
        now = self._ledger.host.monotonic
        while most and outage.next_turn <= now() and lane.free and lane.has_permit():
            most -= 1
            self._start(next(iter(outage.held)), nursery)

    def _start_queued(self, lane: Lane, nursery: trio.Nursery) -> None:
        for job in self._board.lending.borrowers(lane) if lane.awaited else ():
            if not lane.has_permit():
                self._board.lending.offer(job)
                break
            self._start(job, nursery)
        while lane.queue and lane.free:
            if (job := lane.queue.popleft()).phase != "queued":
                continue
            if lane.must_take_turns(job):
                lane.outage.hold(job)
            elif lane.has_permit():
                self._start(job, nursery)
            else:
                lane.queue.appendleft(job)
                break

    def _last_start(self) -> float:
        counted = (it.started for it in reversed(self.running.values()) if it.lane.counted)
        return next(counted, -math.inf)

    def _start(self, job: Job, nursery: trio.Nursery) -> None:
        has_turn = job.phase == "suspected"
        self._board.leave_phase(job)
        claim = self._board.claim_of(job)
        if not job.alone and (claim is None or job.shard in self.handing_over or not claim.valid()):
            self._board.await_claim(job)
        elif (job.name, job.effect) in self.running:
            job.phase = "blocked"  # It left `pending` and came back before its last run ended.
            self._blocked.setdefault(job.name, []).append(job)
        elif self._deaths.troubled and not has_turn and self._deaths.detain(job):
            job.phase = "suspected"  # Its claim has changed hands since it was queued.
            self._board.bell.ring()
        else:
            if job.lane.waiting:
                self._board.lending.begin(job)
            job.lane.outage.begin(job)
            if job.lane.permits:
                job.lane.permits.left -= 1
            job.lane.running += 1
            job.phase, job.scope = "running", trio.CancelScope()
            job.claim, job.started = None if job.alone else claim, self._ledger.host.monotonic()
            self.running[job.name, job.effect], job.lane.moved_at = job, trio.current_time()
            if claim is not None:
                claim.has_run = True
            if self._backlog.is_paging and job.owed and job.name not in self._ledger.view.crowds:
                self._backlog.follow(job.name, [queue_of(job.owed)])
            if self._deaths.troubled and claim is not None and job.lane.counted:
                self._deaths.begin(job, claim)
            nursery.start_soon(self._run, job, job.scope)

    async def _run(self, job: Job, scope: trio.CancelScope) -> None:
        try:
            await self._attempt(job, scope)
        finally:
            job.scope = None
            if self._deaths.troubled:
                self._deaths.end(job)
            if self.closing:
                self.closing.ring()
        if self._ledger.view.ended is not None:
            return
        job.lane.running -= 1
        self._board.lending.end(job)
        del self.running[job.name, job.effect]
        if was_dropped := job.phase == "gone":
            self._board.let_go(job)
        elif self._composing.is_done_with(job):
            self._board.put_off(job)
            self._ledger.view.touch(job.name, job.id)  # It may have been woken already.
        else:
            job.phase = "new"
        view = self._ledger.view
        for other in self._blocked.pop(job.name, ()):
            if other.phase == "blocked":
                other.phase = "new"
                view.touch(job.name, other.id)
        if len(self._ledger.keys.get(job.name, ())) >= MANY:
            with view.lock:
                if (displaced := view.crowds.follow(job.name)) is not None:
                    view.touch(displaced)
        # A job is dropped by a comparison, so another would find nothing new.
        if job.name in self._board.jobs and (not was_dropped or job.name in view.crowds):
            view.touch(job.name, job.id)
        if not job.lane.queue or job.lane.queue[-1].phase != "queued":
            self._on_room()
        if (
            job.lane.queue
            or job.lane.pool
            or job.lane.outage.is_on
            or (self._deaths.troubled and self._deaths.is_busy)
        ):
            self._board.bell.ring()

    async def _attempt(self, job: Job, scope: trio.CancelScope) -> None:
        ledger, deaths = self._ledger, self._deaths
        if deaths.troubled and job.lane.counted and deaths.is_saving:
            await deaths.save()
            if job.claim is not None and not job.claim.valid():
                return
        with ledger.view.lock:
            fold = ledger.view.fold
            instance = fold.tables[job.name[0]].instances.get(job.name[1])
            if instance is None and not fold.has(job.name):
                return  # The fold is a new one. The end of this job has it fetched.
            instance = instance or Instance(None)
            owed = (instance.owed or {}).get(job.id)
            outranked = instance.revision > (ledger.ranks.numbers[job.name[0]] or instance.revision)
            certain = ledger.fresh.pop(job.id, None) is job.claim and job.claim is not None
        if ledger.view.ended is not None:
            return
        if job.effect is None:
            with scope:
                await trio.sleep(self._upgrading.pause_before_amending(job.name, instance))
                await self._reconcile(job)
        elif owed is None or owed != job.owed or outranked or scope.cancel_called:
            pass  # A commit has come between the last comparison and now.
        elif type(job.effect) in self._composing.classes:
            with scope:
                await self._composing.run(job, owed)
        elif deaths.troubled and deaths.is_guilty(job):
            count = deaths.count(job)
            reason = (
                f"{DEATHS} {count.deaths} times while it ran, "
                f"the last {count.strikes} with no other suspect"
            )
            with scope:
                if await self._attempts.park(job.name, job.effect, job.id, reason, job.claim):
                    deaths.forget(job)
        else:
            await self._call_handler(job, job.effect, owed, certain, scope)

    async def _call_handler(
        self, job: Job, effect: Effect, owed: Owed, certain: bool, scope: trio.CancelScope
    ) -> None:
        lane, attempt = job.lane, Attempt(*job.name, job.id, owed.failures + 1, not certain)
        untouched = certain or (job.claim is not None and job.untouched_under is job.claim)
        job.untouched_under = None

        async def judge(error: Exception, text: str) -> Failure:
            failure = failure_of(error, text, job.handler, owed, untouched)
            job.untouched_under = None if failure.uncertain else job.claim
            if not failure.is_last:
                lane.outage.note_failure(job)
            if failure.retry_after and lane.permits and not lane.is_independent:
                await lane.permits.pause(failure.retry_after)
            return failure

        on_wait = self._board.lending.reporter(job)
        if await self._attempts.run(
            job.machine, effect, job.handler, attempt, judge, scope, job.claim, on_wait, owed
        ):
            lane.outage.note_success(job)

    async def _reconcile(self, job: Job) -> None:
        try:
            await self._attempts.reconcile(job.machine, job.name[1])
        except Error as error:
            log.error(
                "the new effects of %s %r can't be recorded: %s",
                *job.name,
                error,
                extra=about(*job.name),
            )
            await trio.sleep_forever()  # Until the state changes and this job is dropped.

    async def wind_down(self) -> None:
        """Start nothing more, and commit the results of the handlers that end in time."""
        self.closing, recording = Bell(), self._attempts.recording
        deadline = self._attempts.close()
        awaited = []
        for job in self.running.values():
            if job.scope and not job.lane.counted:
                job.scope.cancel()
            elif job.scope and not job.scope.cancel_called:
                awaited.append(job)
        with trio.move_on_at(deadline):
            for job in awaited:
                while job.scope:
                    await self.closing.wait()
        for job in awaited:
            if job.scope and job.id not in recording:
                job.scope.cancel()
        # One that is being committed has a last try, which `lock_timeout` bounds.
        for job in awaited:
            while job.scope and job.id in recording:
                with trio.move_on_after(self._ledger.host.poll_seconds):
                    await self.closing.wait()
