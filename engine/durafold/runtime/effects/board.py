"""Holds an engine's jobs, and moves them between the phases in which they wait."""

import math

from durafold.core.handlers import Handler
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.attempts import Attempts
from durafold.runtime.effects.claims import Held, Shard
from durafold.runtime.effects.deaths import Deaths
from durafold.runtime.effects.delays import Delays
from durafold.runtime.effects.jobs import Job, Lane, ThreadPool
from durafold.runtime.effects.lending import Lending
from durafold.runtime.effects.permits import Permits

_ENGINE_CONCURRENCY = 1024
"""Of timers that fire at once: enough to fill a batch."""


class Board:
    def __init__(
        self, ledger: Ledger, attempts: Attempts, deaths: Deaths, want_claims: Bell
    ) -> None:
        self.jobs: dict[Name, dict[str, Job]] = {}
        self.shards: dict[Shard, int] = {}
        """How many jobs each has, counting those that are cancelled but have not ended."""
        self.bell = Bell()
        """Has the scheduler go round again."""
        self.lending = Lending(self.bell.ring)
        self.unclaimed: dict[Shard, dict[Job, None]] = {}
        self.asked_for: set[Shard] = set()
        """The claims that the last poll tried to take."""
        self.delays = Delays(ledger.host, ledger.view.fold.seq)
        self.lanes = {
            id(it): Lane(
                ledger.host,
                it.concurrency or math.inf,
                not it.interruptible,
                it,
                attempts.is_threaded(it),
            )
            for some in attempts.handlers.values()
            for it in some
        }
        for lane in self.lanes.values():
            if lane.handler and lane.handler.rate:
                lane.permits = Permits(lane.handler, ledger, self.bell.ring)
        self.lanes[id(None)] = Lane(ledger.host, _ENGINE_CONCURRENCY, counted=False)
        if attempts.threads is not None:
            ThreadPool(attempts.threads, [it for it in self.lanes.values() if it.is_pooled])
        self._ledger, self._deaths, self._want_claims = ledger, deaths, want_claims

    def lane(self, handler: Handler | None) -> Lane:
        return self.lanes[id(handler)]

    def is_busy(self) -> bool:
        return len(self.lanes[id(None)].queue) > _ENGINE_CONCURRENCY

    def add(self, job: Job) -> None:
        self.jobs[job.name][job.id] = job
        if job.wants_claim:
            self.shards[job.shard] = self.shards.get(job.shard, 0) + 1

    def claim_of(self, job: Job) -> Held | None:
        claim = self._ledger.claims.held.get(job.shard) if job.wants_claim else None
        if claim is not None and claim.found is not None:
            self._deaths.read(job.shard, claim)
        return claim

    def schedule(self, job: Job) -> None:
        self.leave_phase(job)
        optional = job.alone and (not job.wants_claim or job.shard in self.asked_for)
        if self.claim_of(job) is None and not optional:
            self.await_claim(job)
        elif job.due and (seconds := self.delays.left(job)) > 0:
            job.phase = "delayed"
            self.delays.add(job, seconds)
        else:
            self.enqueue(job)

    def await_claim(self, job: Job) -> None:
        job.phase = "unclaimed"
        if job.shard not in self.unclaimed:
            self._want_claims.ring()
        self.unclaimed.setdefault(job.shard, {})[job] = None

    def enqueue(self, job: Job) -> None:
        if self._deaths.troubled and self._deaths.detain(job):
            job.phase = "suspected"
        else:
            job.phase = "queued"
            job.lane.queue.append(job)
            if job.name in self.lending.awaited:
                self.lending.offer(job)

    def leave_phase(self, job: Job) -> None:
        if job.phase == "delayed":
            self.delays.remove(job)
        elif job.phase == "suspected":
            del self._deaths.suspects[job]
        elif job.phase == "held":
            del job.lane.outage.held[job]
        elif job.phase == "unclaimed":
            del self.unclaimed[job.shard][job]
            if not self.unclaimed[job.shard]:
                del self.unclaimed[job.shard]
        job.phase = "new"

    def put_off(self, job: Job) -> None:
        """One that is not running. It is still owed, and comes back from the table in its turn."""
        jobs = self.jobs[job.name]
        self.leave_phase(jobs.pop(job.id))
        self._leave_shard(job)
        if self._deaths.troubled:
            self._deaths.hand_on(job)
        job.phase = "gone"
        if not jobs:
            del self.jobs[job.name]

    def drop(self, job: Job) -> None:
        self._ledger.fresh.pop(job.id, None)
        self.leave_phase(job)
        if job.scope is not None:
            job.scope.cancel()
        else:
            self.let_go(job)
        job.phase = "gone"

    def let_go(self, job: Job) -> None:
        if self._deaths.troubled:
            self._deaths.forget(job)
        self._leave_shard(job)

    def _leave_shard(self, job: Job) -> None:
        if job.wants_claim:
            self.shards[job.shard] -= 1
            if not self.shards[job.shard]:
                del self.shards[job.shard]
