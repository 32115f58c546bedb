"""Keeps what is running equal to what is pending: starts, delays, queues and cancels attempts.

A job is a pending effect that is not parked. It moves

    unclaimed -> delayed -> (blocked) -> queued -> running -> and around again if it failed

Only a running job has a task, so a hundred thousand timers cost one heap.
"""

import heapq
import itertools
import logging
import math
from collections import deque
from typing import Literal

import trio

from durafold.core.errors import Error
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine
from durafold.core.values import Attempt, Effect, Timer
from durafold.log.fold import Owed
from durafold.log.store import Claim
from durafold.runtime.attempts import Attempts
from durafold.runtime.batch import Name
from durafold.runtime.bell import Bell
from durafold.runtime.claims import Load, Shard, shard_of
from durafold.runtime.handlers import choose
from durafold.runtime.ledger import Ledger
from durafold.runtime.neighbours import Neighbours
from durafold.runtime.pending import pair, pending_of

log = logging.getLogger("durafold")

_ENGINE_CONCURRENCY = 1024
"""Of timers that fire at once: enough to fill a batch."""

_ASK_AGAIN_SECONDS = 1.0
"""Between looks at the effects that every handler's `pool` declined."""

_HANDOVER_SECONDS = 2.0
"""A shard that is due to another engine starts nothing new while its attempts end, unless one has
run for longer than this: it may never end."""


class _Lane:
    """The jobs of one handler."""

    def __init__(self, limit: float) -> None:
        self.free = limit
        self.queue: deque[_Job] = deque()


class _Job:
    __slots__ = (
        "claim",
        "effect",
        "handler",
        "id",
        "machine",
        "name",
        "owed",
        "phase",
        "scope",
        "shard",
        "started",
        "ticket",
    )

    def __init__(
        self,
        machine: AnyMachine,
        name: Name,
        id: str,
        effect: Effect | None,
        handler: Handler | None,
        pool: str,
    ) -> None:
        self.machine = machine
        self.name = name
        self.id = id
        self.effect = effect
        """None for the job that records a difference between `pending` and the log."""
        self.handler = handler
        self.shard = None if pool == Handler.ALONE else shard_of(*name, pool)
        """None if it needs no claim."""
        self.owed: Owed | None = None
        self.phase: Literal["new", "unclaimed", "delayed", "blocked", "queued", "running", "gone"]
        self.phase = "new"
        self.ticket = 0
        """Tells its entry in the heap from the ones it has left behind there."""
        self.scope: trio.CancelScope | None = None
        self.claim: Claim | None = None
        self.started = 0.0


class Effects:
    def __init__(
        self, ledger: Ledger, attempts: Attempts, neighbours: Neighbours, want_claims: Bell
    ) -> None:
        self.shards: dict[Shard, int] = {}
        """How many jobs each has, counting those that are cancelled but have not ended."""
        self._ledger = ledger
        self._attempts = attempts
        self._neighbours = neighbours
        self._want_claims = want_claims
        self._bell = Bell()
        self._jobs: dict[Name, dict[str, _Job]] = {}
        self._unclaimed: dict[Shard, dict[_Job, None]] = {}
        self._heap: list[tuple[float, int, _Job]] = []
        self._tickets = itertools.count(1)
        self._delayed = self._releases = 0
        self._running: dict[tuple[Name, Effect | None], _Job] = {}
        self._declined: dict[Name, list[Effect]] = {}
        self._held_back: set[Shard] = set()
        self._asked_at = trio.current_time()
        self._lanes = {
            id(handler): _Lane(handler.concurrency or math.inf)
            for some in attempts.handlers.values()
            for handler in some
        }
        self._lanes[id(None)] = _Lane(_ENGINE_CONCURRENCY)
        ledger.view.on_effects = self._bell.ring
        ledger.claims.pool_of = self._pool_of

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                for name in self._ledger.view.take_touched():
                    self._compare(name)
                self._release_due()
                for lane in self._lanes.values():
                    while lane.queue and lane.free:
                        self._start(lane.queue.popleft(), lane, nursery)
                if self._heap:
                    with trio.move_on_at(self._heap[0][0]):
                        await self._bell.wait()
                else:
                    await self._bell.wait()

    @property
    def awaits_claims(self) -> bool:
        return bool(self._unclaimed)

    def load(self) -> Load:
        """Before each poll."""
        if not self._ledger.claims.leaving:
            return Load()
        now, running = trio.current_time(), dict[Shard, float]()
        for job in self._running.values():  # Oldest first.
            if job.shard:
                running.setdefault(job.shard, now - job.started)
        return Load(running, self._held_back - running.keys())

    def cancel_lapsed(self) -> None:
        if not all(claim.valid() for claim in list(self._ledger.claims.held.values())):
            for job in self._running.values():
                if job.scope and job.claim and not job.claim.valid():
                    job.scope.cancel()

    def follow_claims(self) -> None:
        """After each poll."""
        held, leaving = self._ledger.claims.held, self._ledger.claims.leaving
        running = self.load().running
        self._held_back = {it for it in leaving if running.get(it, 0) < _HANDOVER_SECONDS}
        for shard in [it for it in self._unclaimed if it in held and it not in self._held_back]:
            for job in list(self._unclaimed[shard]):
                self._schedule(job)
            self._bell.ring()
        if self._releases != self._ledger.claims.releases:
            self._releases = self._ledger.claims.releases
            for job in self._running.values():
                if job.scope and job.shard and job.claim is not held.get(job.shard):
                    job.scope.cancel()
        if self._declined and trio.current_time() - self._asked_at >= _ASK_AGAIN_SECONDS:
            self._asked_at = trio.current_time()
            for name, effects in self._declined.items():
                if any(self._choose(effect) for effect in effects):
                    self._ledger.view.touch(name)

    def _choose(self, effect: Effect | None) -> tuple[Handler | None, str] | None:
        if effect is None or isinstance(effect, Timer):
            return None, ""
        try:
            return choose(self._attempts.handlers[type(effect)], effect, self._neighbours)
        except Exception:
            log.exception("the pool of %s can't be told, so it is not run", effect.__stored_name__)
            return None

    def _pool_of(self, effect: Effect) -> str | None:
        chosen = self._choose(effect)
        return None if chosen is None or chosen[1] == Handler.ALONE else chosen[1]

    def _compare(self, name: Name) -> None:
        ledger, view = self._ledger, self._ledger.view
        wanted: dict[str, tuple[Effect | None, Owed | None]] = {}
        with view.lock:
            table = view.fold.tables[name[0]]
            machine, instance = table.machine, table.instances[name[1]]
            assert machine is not None
            owed = instance.owed or {}
            try:
                effects = pending_of(machine, name[1], instance.state)
                keys = pair(effects, owed, ledger.keys.get(name, {})) if owed else {}
            except Error as error:
                log.error("no effect of this instance can run: %s", error, exc_info=error)
                view.stuck[name] = error
                view.fail_watches(error, name.__eq__)
            else:
                view.stuck.pop(name, None)
                ledger.remember_keys(name, keys)
                wanted = {id: (it, owed[id]) for it, id in keys.items() if not owed[id].parked}
                if not len(effects) == len(keys) == len(owed):
                    wanted[""] = (None, None)
        self._declined.pop(name, None)
        if not wanted and name not in self._jobs:
            return
        jobs = self._jobs.setdefault(name, {})
        for id in [id for id in jobs if id not in wanted]:
            self._drop(jobs.pop(id))
        for id, (effect, record) in wanted.items():
            if (job := jobs.get(id)) is None:
                if (chosen := self._choose(effect)) is None:
                    assert effect is not None
                    self._declined.setdefault(name, []).append(effect)
                    continue
                job = jobs[id] = _Job(machine, name, id, effect, *chosen)
                if job.shard:
                    self.shards[job.shard] = self.shards.get(job.shard, 0) + 1
            changed, job.owed = job.owed != record, record
            if job.phase == "new" or (changed and job.phase in ("delayed", "queued")):
                self._schedule(job)
        if not jobs:
            del self._jobs[name]

    def _leave_phase(self, job: _Job) -> None:
        if job.phase == "delayed":
            self._delayed -= 1
        elif job.phase == "unclaimed" and (shard := job.shard):
            del self._unclaimed[shard][job]
            if not self._unclaimed[shard]:
                del self._unclaimed[shard]
        job.ticket = 0

    def _drop(self, job: _Job) -> None:
        self._ledger.fresh.pop(job.id, None)
        self._leave_phase(job)
        if job.scope is not None:
            job.scope.cancel()
        else:
            self._uncount(job)
        job.phase = "gone"

    def _uncount(self, job: _Job) -> None:
        if shard := job.shard:
            self.shards[shard] -= 1
            if not self.shards[shard]:
                del self.shards[shard]

    def _schedule(self, job: _Job) -> None:
        self._leave_phase(job)
        if job.shard and job.shard not in self._ledger.claims.held:
            self._await_claim(job, job.shard)
            return
        due = job.effect.at if isinstance(job.effect, Timer) else 0.0
        if job.owed is not None and job.owed.retry_at is not None:
            due = job.owed.retry_at
        # The wall clock is read once, here. From then on the wait is on the monotonic clock.
        delay = due - self._ledger.host.microseconds() / 1e6
        if delay <= 0:
            self._enqueue(job)
            return
        job.phase, job.ticket = "delayed", next(self._tickets)
        self._delayed += 1
        if len(self._heap) > 2 * self._delayed + 1000:
            self._heap = [entry for entry in self._heap if entry[1] == entry[2].ticket]
            heapq.heapify(self._heap)
        heapq.heappush(self._heap, (trio.current_time() + delay, job.ticket, job))

    def _await_claim(self, job: _Job, shard: Shard) -> None:
        job.phase = "unclaimed"
        if shard not in self._unclaimed:
            self._want_claims.ring()
        self._unclaimed.setdefault(shard, {})[job] = None

    def _release_due(self) -> None:
        now = trio.current_time()
        while self._heap and self._heap[0][0] <= now:
            _, ticket, job = heapq.heappop(self._heap)
            if ticket == job.ticket:
                self._leave_phase(job)
                self._enqueue(job)

    def _enqueue(self, job: _Job) -> None:
        job.phase = "queued"
        self._lanes[id(job.handler)].queue.append(job)

    def _start(self, job: _Job, lane: _Lane, nursery: trio.Nursery) -> None:
        if job.phase != "queued":
            return
        claim = self._ledger.claims.held.get(job.shard) if job.shard else None
        if job.shard and (claim is None or job.shard in self._held_back or not claim.valid()):
            self._await_claim(job, job.shard)
        elif (job.name, job.effect) in self._running:
            job.phase = "blocked"  # It left `pending` and came back before its last run ended.
        else:
            lane.free -= 1
            job.phase, job.scope, job.claim = "running", trio.CancelScope(), claim
            job.started = trio.current_time()
            self._running[job.name, job.effect] = job
            nursery.start_soon(self._attempt, job, job.scope, lane)

    async def _attempt(self, job: _Job, scope: trio.CancelScope, lane: _Lane) -> None:
        ledger = self._ledger
        with ledger.view.lock:
            instance = ledger.view.fold.tables[job.name[0]].instances[job.name[1]]
            owed = (instance.owed or {}).get(job.id)
            certain = ledger.fresh.pop(job.id, None) is job.claim and job.claim is not None
        if ledger.view.ended is not None:
            return
        if job.effect is None:
            with scope:
                await self._reconcile(job)
        # A commit may have come between the last comparison and now.
        elif owed is not None and owed == job.owed and not scope.cancel_called:
            attempt = Attempt(*job.name, job.id, owed.failures + 1, not certain)
            await self._attempts.run(
                job.machine, job.effect, job.handler, attempt, scope, job.claim
            )
        lane.free += 1
        job.scope = None
        del self._running[job.name, job.effect]
        if job.phase == "gone":
            self._uncount(job)
        else:
            job.phase = "new"
        for other in self._jobs.get(job.name, {}).values():
            if other.phase == "blocked":
                other.phase = "new"
        if job.name in self._jobs:
            self._ledger.view.touch(job.name)
        if lane.queue:
            self._bell.ring()

    async def _reconcile(self, job: _Job) -> None:
        try:
            await self._attempts.reconcile(job.machine, job.name[1])
        except Error as error:
            log.error("the new effects of %s %r can't be recorded: %s", *job.name, error)
            await trio.sleep_forever()  # Until the state changes and this job is dropped.
