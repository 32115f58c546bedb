"""Keeps what is running equal to what is pending: starts, delays, queues and cancels attempts."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator

import trio

from durafold.core.errors import Error
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine
from durafold.core.notices import DEATHS
from durafold.core.values import Attempt, Effect, Timer
from durafold.log.instances import MANY, Instance, Owed
from durafold.log.revisions import FIRST
from durafold.log.table.cache import Cache
from durafold.log.table.rows import queue_of
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.backlog import Backlog
from durafold.runtime.effects.claims import Held, Load, Shard
from durafold.runtime.effects.composing import Composing
from durafold.runtime.effects.deaths import Deaths
from durafold.runtime.effects.delays import Delays
from durafold.runtime.effects.failures import Failure, failure_of
from durafold.runtime.effects.handlers import choose
from durafold.runtime.effects.jobs import Job, Lane
from durafold.runtime.effects.lending import Lending, stuck_because
from durafold.runtime.effects.permits import Permits
from durafold.runtime.effects.upgrading import Upgrading
from durafold.runtime.front_ends.neighbours import Neighbours
from durafold.runtime.reads import Reads
from durafold.runtime.server.intake import Intake

log = logging.getLogger("durafold")

_ENGINE_CONCURRENCY = 1024
"""Of timers that fire at once: enough to fill a batch."""

_WAITING = ("delayed", "queued", "suspected", "held")

_ASK_AGAIN_SECONDS = 1.0
"""Between looks at the effects that every handler's `pool` declined."""

_MOST_DECLINED, _ASK_ALL_SECONDS = 10_000, 60.0
"""Of more instances than that, the rest are looked at less often, through the table."""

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
        self.shards: dict[Shard, int] = {}
        """How many jobs each has, counting those that are cancelled but have not ended."""
        self._jobs: dict[Name, dict[str, Job]] = {}
        self.backlog = (Intake if ledger.remote else Backlog)(
            ledger, reads, self._jobs, self._look_at, self._release, self._is_busy
        )
        self.upgrading = Upgrading(ledger, self.backlog.start_over)
        self._fold: Cache | None = None
        self._ledger = ledger
        self._attempts = attempts
        self._composing = composing
        self._deaths = deaths
        self._neighbours = neighbours
        self._want_claims = want_claims
        self._bell = Bell()
        self._lending = Lending(self._bell.ring)
        self._unclaimed: dict[Shard, dict[Job, None]] = {}
        self._asked_for: set[Shard] = set()
        """The claims that the last poll tried to take."""
        self._delays = Delays(ledger.host, ledger.view.fold.seq)
        self._releases = 0
        self._blocked: dict[Name, list[Job]] = {}
        self._running: dict[tuple[Name, Effect | None], Job] = {}
        self._closing: Bell | None = None
        """Rung by each attempt that ends once the engine is closing."""
        self._declined: dict[Name, set[Effect]] = {}
        self._unlisted: set[str] = set()
        """The machines that have more declined effects than are listed."""
        self._listed_at = trio.current_time()
        self._held_back: set[Shard] = set()
        self._asked_at = trio.current_time()
        self._lanes = {
            id(it): Lane(
                it.concurrency or math.inf, not it.interruptible, it, attempts.is_threaded(it)
            )
            for some in attempts.handlers.values()
            for it in some
        }
        for lane in self._lanes.values():
            if lane.handler and lane.handler.rate:
                lane.permits = Permits(lane.handler, ledger, self._bell.ring)
        self._lanes[id(None)] = Lane(_ENGINE_CONCURRENCY, counted=False)
        ledger.view.on_effects = self._bell.ring
        ledger.in_use = lambda name: name in self._jobs or name in self.backlog.fetched
        self.on_room: Callable[[], None] = lambda: None
        """Is called when an attempt has ended, and nothing here waits for its place."""
        ledger.claims.pool_of = self._pool_of
        ledger.claims.counted = {
            machine.name
            for machine in ledger.machines
            for effect in machine.effects
            if not all(it.interruptible for it in attempts.handlers.get(effect, ()))
        }

    async def run(self) -> None:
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
                    if self._lending.news:
                        self._follow_waits()
                    for name in self._ledger.view.take_touched():
                        self._compare(name)
                    deadline = math.inf if self._closing else self._start_what_is_due(nursery)
                    if self._deaths.troubled and self._deaths.unsaved:
                        nursery.start_soon(self._deaths.save)
                    if deadline < math.inf:
                        with trio.move_on_at(deadline):
                            await self._bell.wait()
                    else:
                        await self._bell.wait()
        finally:
            self._deaths.settle()

    def _follow_new_fold(self) -> None:
        view = self._ledger.view
        with view.lock:
            self._fold, partial = view.fold, view.partial
        for name in self._jobs:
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
        for name in self._lending.take_news():
            for job in self._jobs.get(name, {}).values():
                self._lending.offer(job)
            if self.backlog.is_paging and name[0] in self._ledger.claims.served:
                self._ledger.view.touch(name)  # Its effects may be waiting in the table.
        self.on_room()

    def awaited(self) -> Iterator[tuple[Name, str, Owed]]:
        """Effects that have no job here, and could run in the place of an attempt that waits."""
        view = self._ledger.view
        lenders = [it for it in self._lanes.values() if it.waiting and it.can_lend]
        for name in self._lending.awaited if lenders and not self._closing else ():
            names = {
                effect.__stored_name__
                for lane in lenders
                if lane.handler and self._lending.lender(name, lane)
                for effect in lane.handler._effects
            }
            with view.lock:
                instance, jobs = (
                    view.fold.tables[name[0]].instances.get(name[1]),
                    self._jobs.get(name, {}),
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
        lanes = dict.fromkeys(map(self._lane, handlers))
        stuck = [stuck_because(it) for it in lanes if it.is_stuck]
        return stuck + [reason for it in lanes for reason in it.reasons()]

    def held_back(self) -> dict[tuple[str, str], str]:
        """By machine and class, why a rate or an outage keeps effects that are due waiting."""
        return {
            (machine.name, effect.__stored_name__): "; ".join(reasons)
            for lane in self._lanes.values()
            if lane.handler and (reasons := lane.reasons())
            for machine in self._ledger.machines
            for effect in set(lane.handler._effects).intersection(machine.effects)
        }

    def _has_more(self, lane: Lane) -> bool:
        assert lane.handler is not None
        names = {it.__stored_name__ for it in lane.handler._effects}
        is_crowded = any(it[1] in names for it in self._ledger.claims.crowded)
        return is_crowded or any(it.phase == "queued" for it in lane.queue)

    def _look_at(self, name: Name) -> None:
        with self._ledger.view.lock:
            self._ledger.view.crowds.doubt(name)
        self._compare(name)
        self._bell.ring()

    def _is_busy(self) -> bool:
        return len(self._lanes[id(None)].queue) > _ENGINE_CONCURRENCY

    def _start_what_is_due(self, nursery: trio.Nursery) -> float:
        """Returns when there will be more, if nothing else happens."""
        deaths = self._deaths
        for job in self._delays.ripe():
            self._leave_phase(job)
            self._enqueue(job)
        while deaths.troubled and (
            suspect := deaths.next_suspect(self._last_start, self._has_room)
        ):
            self._start(suspect, nursery)
        deadline, now = math.inf, trio.current_time()
        for lane in self._lanes.values():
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
        return min(deadline, self._delays.deadline, deaths.deadline)

    def _has_room(self, job: Job) -> bool:
        return self._lending.has_room(job) and job.lane.has_permit()

    def _give_turns(self, lane: Lane, nursery: trio.Nursery, most: float) -> None:
        """If places or permits are short, turns and the queue get them alternately."""
        outage = lane.outage
        if outage.ends():
            for job in list(outage.held):
                self._leave_phase(job)
                self._enqueue(job)
            self._bell.ring()
            self.on_room()
        while most and outage.next_turn <= trio.current_time() and lane.free and lane.has_permit():
            most -= 1
            self._start(next(iter(outage.held)), nursery)

    def _start_queued(self, lane: Lane, nursery: trio.Nursery) -> None:
        for job in self._lending.borrowers(lane) if lane.awaited else ():
            if not lane.has_permit():
                self._lending.offer(job)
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
        counted = (it.started for it in reversed(self._running.values()) if it.lane.counted)
        return next(counted, -math.inf)

    async def wind_down(self) -> None:
        """Start nothing more, and commit the results of the handlers that end in time."""
        self._closing, recording = Bell(), self._attempts.recording
        deadline = self._attempts.close()
        awaited = []
        for job in self._running.values():
            if job.scope and not job.lane.counted:
                job.scope.cancel()
            elif job.scope and not job.scope.cancel_called:
                awaited.append(job)
        with trio.move_on_at(deadline):
            for job in awaited:
                while job.scope:
                    await self._closing.wait()
        for job in awaited:
            if job.scope and job.id not in recording:
                job.scope.cancel()
        # One that is being committed has a last try, which `lock_timeout` bounds.
        for job in awaited:
            while job.scope and job.id in recording:
                with trio.move_on_after(self._ledger.host.poll_seconds):
                    await self._closing.wait()

    @property
    def awaits_claims(self) -> bool:
        return bool(self._unclaimed)

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    def held_up(self) -> dict[Shard, int]:
        """How many jobs that are due wait for each shard."""
        counts = {shard: self._delays.count_due(jobs) for shard, jobs in self._unclaimed.items()}
        return {shard: count for shard, count in counts.items() if count}

    def load(self) -> Load:
        """Before each poll."""
        self._asked_for = set(self.shards)
        return self._load()

    def _load(self) -> Load:
        now, running, claims = trio.current_time(), dict[Shard, float](), self._ledger.claims
        elsewhere = self.upgrading.wanted_by_higher_code(list(claims.held))
        if not claims.leaving:
            return Load(wanted_elsewhere=elsewhere, now=now)
        for job in self._running.values():  # Oldest first.
            if job.wants_claim:
                running.setdefault(job.shard, now - job.started)
        return Load(running, self._held_back - running.keys(), elsewhere, now)

    def cancel_lapsed(self) -> None:
        for job in self._running.values():
            if job.scope and job.claim and not job.claim.valid():
                job.scope.cancel()

    def running_claims(self) -> set[Held | None]:
        return {job.claim for job in self._running.values()}

    def follow_claims(self) -> None:
        """After each poll."""
        held, leaving = self._ledger.claims.held, self._ledger.claims.leaving
        running = self._load().running
        self._held_back = {it for it in leaving if running.get(it, 0) < _HANDOVER_SECONDS}
        for shard, jobs in list(self._unclaimed.items()):
            usable = shard in held and shard not in self._held_back
            if usable or (next(iter(jobs)).alone and shard in self._asked_for):
                for job in list(jobs):
                    self._schedule(job)
                self._bell.ring()
        if self._releases != self._ledger.claims.releases:
            self._releases = self._ledger.claims.releases
            for job in self._running.values():
                if job.scope and job.claim and job.claim is not held.get(job.shard):
                    job.scope.cancel()
        if self._declined and trio.current_time() - self._asked_at >= _ASK_AGAIN_SECONDS:
            self._asked_at = trio.current_time()
            for name, effects in self._declined.items():
                if any(self._choose(effect) for effect in effects):
                    self.backlog.fetch_later(name)
        if self._unlisted and trio.current_time() - self._listed_at >= _ASK_ALL_SECONDS:
            self._listed_at = trio.current_time()
            self._declined = (
                {it: one for it, one in self._declined.items() if it[0] not in self._unlisted}
                if self._ledger.remote
                else self._declined
            )
            while self._unlisted:
                self.backlog.start_over(self._unlisted.pop())
        if self._lending.review(self._lanes.values(), self._has_more):
            self._bell.ring()
            self.on_room()
        self.upgrading.follow()
        if self._delays.follow_the_clock(self._ledger.view.fold.seq):
            self._bell.ring()

    def _choose(self, effect: Effect | None) -> tuple[Handler | None, str] | None:
        if effect is None:
            return None, Handler.ALONE  # The log's lock is all that it needs.
        if isinstance(effect, Timer):
            return None, ""
        if type(effect) in self._composing.classes:
            return None, self._composing.pool_of(effect)
        try:
            return choose(self._attempts.handlers[type(effect)], effect, self._neighbours)
        except Exception:
            log.exception("the pool of %s can't be told, so it is not run", effect.__stored_name__)
            return None

    def _pool_of(self, effect: Effect) -> str | None:
        chosen = self._choose(effect)
        return None if chosen is None or chosen[1] == Handler.ALONE else chosen[1]

    def _compare(self, name: Name) -> None:
        view, backlog = self._ledger.view, self.backlog
        if view.crowds and self._compare_changes(name):
            return
        with view.lock:
            table = view.fold.tables[name[0]]
            machine, instance = table.machine, table.instances.get(name[1])
            assert machine is not None
            if instance is None and not view.fold.has(name):
                backlog.fetch_later(name)
                return
            instance = instance or Instance(machine.state())
            owed, verdict = instance.owed or {}, self.upgrading.judge(machine, name, instance)
            wanted: dict[str, tuple[Effect | None, Owed | None]] = {
                id: (it, owed[id]) for it, id in verdict.runnable.items() if not owed[id].parked
            }
            finishing = set(verdict.may_finish)
            if verdict.amends:
                wanted[""] = (None, None)
            self._declined.pop(name, None)
            if crowd := view.crowds.get(name):
                is_own = instance.revision == self._ledger.ranks.numbers[name[0]]
                is_plain = is_own and not instance.extra and not verdict.amends
                if is_plain and len(verdict.runnable) == len(owed) >= MANY:
                    crowd.effects = {id: it for it, id in verdict.runnable.items()}
                else:
                    crowd = None
                    del view.crowds[name]
            last_seq = trace.seq if (trace := view.fold.trace(name)) else 0
            if not wanted and name not in self._jobs:
                backlog.compared(name, last_seq, {})
                return
            jobs = self._jobs.setdefault(name, {})  # From here on it stays in memory.
        is_urgent = crowd is not None or name in self._lending.awaited
        turn = backlog.turn_of(name, jobs, wanted, is_urgent) if backlog.is_paging else None
        for id in [id for id in jobs if id not in wanted]:
            if not (id in finishing and jobs[id].phase == "running"):
                self._drop(jobs.pop(id))
        for id, (effect, record) in wanted.items():
            if turn is None or record is None or queue_of(record) in turn:
                self._want(machine, name, id, effect, record, last_seq)
        if not jobs:
            del self._jobs[name]
        backlog.compared(name, last_seq, jobs)
        if turn is not None and crowd is not None:
            backlog.exempt(name)
        elif turn is not None:
            backlog.follow(name, turn)
        elif len(self._jobs) > backlog.most:
            backlog.begin_paging()

    def _compare_changes(self, name: Name) -> bool:
        """False if the whole instance has to be compared."""
        view = self._ledger.view
        with view.lock:
            if (crowd := view.crowds.get(name)) is None or (effects := crowd.effects) is None:
                return False
            table, trace = view.fold.tables[name[0]], view.fold.trace(name)
            owed = table.instances[name[1]].owed or {}
            changes = [(id, effects.get(id), owed.get(id)) for id in crowd.changed]
            view.crowds.doubt(name)
            for id, _, record in changes:
                if record is None:
                    self._declined.get(name, set()).discard(effects.pop(id, None))
            if len(owed) < MANY or len(effects) != len(owed) or not (trace and table.machine):
                return False
            crowd.effects, last_seq, jobs = effects, trace.seq, self._jobs.setdefault(name, {})
        for id, effect, record in changes:
            if record is not None and not record.parked:
                self._want(table.machine, name, id, effect, record, last_seq)
            elif id in jobs:
                self._drop(jobs.pop(id))
        if not jobs:
            del self._jobs[name]
        self.backlog.compared(name, last_seq, jobs)
        return True

    def _want(
        self,
        machine: AnyMachine,
        name: Name,
        id: str,
        effect: Effect | None,
        record: Owed | None,
        last_seq: int,
    ) -> None:
        """Makes its job, or brings that up to date."""
        jobs = self._jobs[name]
        if (job := jobs.get(id)) is None:
            if not self._composing.has_work(id, effect, record):
                return
            if (chosen := self._choose(effect)) is None:
                assert effect is not None
                self._decline(name, effect)
                return
            lane, revision = self._lane(chosen[0]), record.revision if record else FIRST
            job = Job(machine, name, id, effect, *chosen, lane, revision)
            if not self._ledger.claims.admits(job):
                return
            jobs[id] = job
            if job.wants_claim:
                self.shards[job.shard] = self.shards.get(job.shard, 0) + 1
        if job.phase != "running":
            job.effect = effect  # Fields outside its identity may have changed.
        if changed := job.owed != record:
            job.owed = record
            self._delays.reckon(job, last_seq, self._ledger.claims.longest_wait(job))
        if job.phase == "new" or (changed and job.phase in _WAITING):
            self._schedule(job)

    def _release(self, name: Name, effect: str) -> None:
        if name in self._lending.awaited or name in self._ledger.view.crowds:
            return
        for job in [it for it in self._jobs.get(name, {}).values() if it.owed]:
            if (
                job.owed
                and queue_of(job.owed) == effect
                and not job.lane.outage.is_soon_let_by(job)
            ):
                self.put_off(job)

    def put_off(self, job: Job) -> None:
        """One that is not running. It is still owed, and comes back from the table in its turn."""
        jobs = self._jobs[job.name]
        self._leave_phase(jobs.pop(job.id))
        self._leave_shard(job)
        if self._deaths.troubled:
            self._deaths.hand_on(job)
        job.phase = "gone"
        if not jobs:
            del self._jobs[job.name]

    def clear_queues(self) -> None:
        """Of the jobs that have left them, so that their lengths tell how much room there is."""
        for lane in self._lanes.values():
            if lane.queue:
                lane.clear_queue()

    def held_beyond(self, count: int) -> list[Job]:
        """The retries that have so many turns of their handler ahead of them."""
        every = (lane.outage.held for lane in self._lanes.values())
        return [job for held in every for job in itertools.islice(held, count, None)]

    def instances(self) -> Collection[Name]:
        """Those that have jobs."""
        return list(self._jobs)

    def waiting(self) -> Iterator[tuple[Job, float]]:
        """The jobs that have not started, each with the seconds until it is due."""
        for jobs in list(self._jobs.values()):
            for job in [
                it for it in jobs.values() if it.phase in ("unclaimed", "delayed", "queued", "held")
            ]:
                yield job, self._delays.left(job) if job.phase == "delayed" else 0.0

    def lanes_for(self, effect: type[Effect]) -> list[Lane]:
        """None once the engine is closing."""
        is_own = effect is Timer or effect in self._composing.classes
        handlers = [None] if is_own else self._attempts.handlers.get(effect, [])
        return [] if self._closing else [self._lane(it) for it in handlers]

    def _decline(self, name: Name, effect: Effect) -> None:
        if name in self._declined or len(self._declined) < _MOST_DECLINED:
            self._declined.setdefault(name, set()).add(effect)
        if self._ledger.remote or name not in self._declined:  # A server does not say what is over.
            self._unlisted.add(name[0])

    def _lane(self, handler: Handler | None) -> Lane:
        return self._lanes[id(handler)]

    def _leave_phase(self, job: Job) -> None:
        if job.phase == "delayed":
            self._delays.remove(job)
        elif job.phase == "suspected":
            del self._deaths.suspects[job]
        elif job.phase == "held":
            del job.lane.outage.held[job]
        elif job.phase == "unclaimed":
            del self._unclaimed[job.shard][job]
            if not self._unclaimed[job.shard]:
                del self._unclaimed[job.shard]
        job.phase = "new"

    def _drop(self, job: Job) -> None:
        self._ledger.fresh.pop(job.id, None)
        self._leave_phase(job)
        if job.scope is not None:
            job.scope.cancel()
        else:
            self._let_go(job)
        job.phase = "gone"

    def _let_go(self, job: Job) -> None:
        if self._deaths.troubled:
            self._deaths.forget(job)
        self._leave_shard(job)

    def _leave_shard(self, job: Job) -> None:
        if job.wants_claim:
            self.shards[job.shard] -= 1
            if not self.shards[job.shard]:
                del self.shards[job.shard]

    def _claim_of(self, job: Job) -> Held | None:
        claim = self._ledger.claims.held.get(job.shard) if job.wants_claim else None
        if claim is not None and claim.found is not None:
            self._deaths.read(job.shard, claim)
        return claim

    def _schedule(self, job: Job) -> None:
        self._leave_phase(job)
        optional = job.alone and (not job.wants_claim or job.shard in self._asked_for)
        if self._claim_of(job) is None and not optional:
            self._await_claim(job)
        elif job.due and (seconds := self._delays.left(job)) > 0:
            job.phase = "delayed"
            self._delays.add(job, seconds)
        else:
            self._enqueue(job)

    def _await_claim(self, job: Job) -> None:
        job.phase = "unclaimed"
        if job.shard not in self._unclaimed:
            self._want_claims.ring()
        self._unclaimed.setdefault(job.shard, {})[job] = None

    def _enqueue(self, job: Job) -> None:
        if self._deaths.troubled and self._deaths.detain(job):
            job.phase = "suspected"
        else:
            job.phase = "queued"
            job.lane.queue.append(job)
            if job.name in self._lending.awaited:
                self._lending.offer(job)

    def _start(self, job: Job, nursery: trio.Nursery) -> None:
        has_turn = job.phase == "suspected"
        self._leave_phase(job)
        claim = self._claim_of(job)
        if not job.alone and (claim is None or job.shard in self._held_back or not claim.valid()):
            self._await_claim(job)
        elif (job.name, job.effect) in self._running:
            job.phase = "blocked"  # It left `pending` and came back before its last run ended.
            self._blocked.setdefault(job.name, []).append(job)
        elif self._deaths.troubled and not has_turn and self._deaths.detain(job):
            job.phase = "suspected"  # Its claim has changed hands since it was queued.
            self._bell.ring()
        else:
            if job.lane.waiting:
                self._lending.begin(job)
            job.lane.outage.begin(job)
            if job.lane.permits:
                job.lane.permits.left -= 1
            job.lane.running += 1
            job.phase, job.scope = "running", trio.CancelScope()
            job.claim, job.started = None if job.alone else claim, trio.current_time()
            self._running[job.name, job.effect], job.lane.moved_at = job, job.started
            if claim is not None:
                claim.has_run = True
            if self.backlog.is_paging and job.owed and job.name not in self._ledger.view.crowds:
                self.backlog.follow(job.name, [queue_of(job.owed)])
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
            if self._closing:
                self._closing.ring()
        if self._ledger.view.ended is not None:
            return
        job.lane.running -= 1
        self._lending.end(job)
        del self._running[job.name, job.effect]
        if job.phase == "gone":
            self._let_go(job)
        elif self._composing.is_done_with(job):
            self.put_off(job)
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
        if job.name in self._jobs:
            view.touch(job.name, job.id)
        if not job.lane.queue or job.lane.queue[-1].phase != "queued":
            self.on_room()
        if (
            job.lane.queue
            or job.lane.outage.is_on
            or (self._deaths.troubled and self._deaths.is_busy)
        ):
            self._bell.ring()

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
                await trio.sleep(self.upgrading.pause_before_amending(job.name, instance))
                await self._reconcile(job)
        elif owed is None or owed != job.owed or outranked or scope.cancel_called:
            pass  # A commit has come between the last comparison and now.
        elif type(job.effect) in self._composing.classes:
            with scope:
                await self._composing.run(job)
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
            if failure.retry_after and lane.permits:
                await lane.permits.pause(failure.retry_after)
            return failure

        on_wait = self._lending.reporter(job)
        if await self._attempts.run(
            job.machine, effect, job.handler, attempt, judge, scope, job.claim, on_wait
        ):
            lane.outage.note_success(job)

    async def _reconcile(self, job: Job) -> None:
        try:
            await self._attempts.reconcile(job.machine, job.name[1])
        except Error as error:
            log.error("the new effects of %s %r can't be recorded: %s", *job.name, error)
            await trio.sleep_forever()  # Until the state changes and this job is dropped.
