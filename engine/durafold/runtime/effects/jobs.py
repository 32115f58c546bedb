"""A job is a pending effect that is not parked. It moves

    unclaimed -> delayed -> (blocked) -> queued or suspected -> (held) -> running

and around again if it failed. Only a running job has a task.
"""

import itertools
from collections import deque
from typing import Literal

import trio

from durafold.core.handlers import Handler, UsualLimit
from durafold.core.machine import AnyMachine
from durafold.core.values import Effect
from durafold.log.instances import Owed
from durafold.log.revisions import FIRST
from durafold.runtime.commit.batch import Name
from durafold.runtime.effects.claims import ALONE_POOL, Held, generation, shard_of
from durafold.runtime.effects.outages import Outage
from durafold.runtime.effects.permits import Permits
from durafold.runtime.host import Host

Phase = Literal[
    "new", "unclaimed", "delayed", "blocked", "queued", "suspected", "held", "running", "gone"
]

MOST_THREADS, MOST_TASKS = 4096, 65_536
"""Of one handler's attempts beyond its `concurrency`, in the places of those that wait."""

_MOST_PERMITS = 512
"""That are asked for at once."""


class Lane:
    """The jobs of one handler, or the engine's own."""

    def __init__(
        self,
        host: Host,
        limit: float,
        counted: bool,
        handler: Handler | None = None,
        threaded: bool = False,
    ) -> None:
        self._limit, self.handler = limit, handler
        self.is_pooled = threaded and isinstance(limit, UsualLimit)
        """Whether it is among those that share the engine's `threads`, if that is set."""
        self.pool: ThreadPool | None = None
        self.is_independent = handler is not None and handler.independent
        self.counted = counted
        """Whether closing waits for its attempts, and deaths are counted against them."""
        self.queue: deque[Job] = deque()
        self.running = self.waiting = 0
        """Its attempts, and those of them that wait on the engine. lending.py has the rules."""
        self.most_lent = 0 if limit == 1 else MOST_THREADS if threaded else MOST_TASKS
        self.most_spare = self.most_lent // 4 if isinstance(limit, UsualLimit) else 0
        """The rest is kept for loans, or the attempts in spare places could never end."""
        self.spare = 0
        """How many places of waiting attempts are open to any job just now."""
        self.awaited: dict[Name, deque[Job]] = {}
        """Those in `queue` that may be able to borrow a place."""
        self.lent_at = self.moved_at = trio.current_time()
        self.reported: float | None = None
        self.outage = Outage(handler, host.monotonic)
        self.permits: Permits | None = None
        """For a handler with a rate."""
        self.cleared_length = 0
        """Of `queue`, when the jobs that had left it were last taken out."""

    @property
    def limit(self) -> float:
        return self._limit if self.pool is None else min(self._limit, self.pool.places_of(self))

    def has_permit(self) -> bool:
        return self.permits is None or self.permits.has_one()

    def must_take_turns(self, job: "Job") -> bool:
        return self.outage.concerns(job) and not self.outage.lets_by(job)

    def count_ready(self) -> int:
        """How many jobs would start now, if they had permits."""
        first = itertools.islice(self.queue, int(min(self.free, _MOST_PERMITS)))
        return len({it for it in first if it.phase == "queued" and not self.must_take_turns(it)})

    def room(self, places: float) -> float:
        """How many more jobs are worth queueing for so many places."""
        most = min(self.permits.count, _MOST_PERMITS) if self.permits else places
        return min(places, most) - len(self.queue)

    def clear_queue(self) -> None:
        self.queue = deque(it for it in self.queue if it.phase == "queued")
        self.cleared_length = len(self.queue)

    def reasons(self) -> list[str]:
        """From any thread: why effects that are due don't start."""
        reasons = (self.permits.reason() if self.permits else None, self.outage.reason())
        return [it for it in reasons if it]

    @property
    def free(self) -> float:
        return max(self.limit - self.running + min(self.waiting, self.spare), 0)

    @property
    def can_lend(self) -> bool:
        return self.running < self.limit + min(self.waiting, self.most_lent)

    @property
    def is_stuck(self) -> bool:
        return self.running == self.waiting and not self.free


class ThreadPool:
    """Divides a number of threads among lanes.

    Each lane may always run one attempt, so a handler that hangs, or polls for another's result,
    can't stop the others. An attempt that waits on the engine takes no place from other lanes, and
    in its own, lending.py has the rules.
    """

    def __init__(self, size: int, lanes: list[Lane]) -> None:
        self._size, self._lanes = size, lanes
        for lane in lanes:
            lane.pool = self

    def places_of(self, lane: Lane) -> int:
        """What the others neither use nor have queued for, within an equal share."""
        others = [it for it in self._lanes if (it.running or it.queue) and it is not lane]
        left, share = self._size, self._size // (len(others) + 1)
        for other in others:
            busy = other.running - other.waiting
            ready = 0 if other.waiting or other.permits else len(other.queue)
            left -= max(busy, min(busy + ready, share))
        return max(left, 1)


class Job:
    __slots__ = (
        "alone",
        "claim",
        "due",
        "effect",
        "handler",
        "id",
        "is_recent",
        "lane",
        "latest",
        "machine",
        "name",
        "owed",
        "phase",
        "scope",
        "shard",
        "started",
        "ticket",
        "untouched_under",
        "wants_claim",
    )

    def __init__(
        self,
        machine: AnyMachine,
        name: Name,
        id: str,
        effect: Effect | None,
        handler: Handler | None,
        pool: str,
        lane: Lane,
        revision: int = FIRST,
    ) -> None:
        self.machine = machine
        self.name = name
        self.id = id
        self.effect = effect
        """None for the job that records a difference between `pending` and the log."""
        self.handler = handler
        self.lane = lane
        self.alone = pool == Handler.ALONE
        self.wants_claim = not self.alone or lane.counted
        """One that runs alone needs none, and asks only to keep its count of deaths there."""
        self.shard = shard_of(*name, ALONE_POOL if self.alone else pool + generation(revision))
        self.owed: Owed | None = None
        self.phase: Phase = "new"
        self.due = self.latest = 0.0
        """It may start at `due` on the wall clock, or at `latest` on the monotonic one."""
        self.ticket = 0
        """Tells its entry in the heap from the ones it has left behind there."""
        self.scope: trio.CancelScope | None = None
        self.claim: Held | None = None
        """Under which it runs."""
        self.started = 0.0
        self.is_recent = False
        """Its first attempt ran as this job, and it has not had to take turns since."""
        self.untouched_under: Held | None = None
        """The claim under which all of its attempts ran, if each has said that it did nothing."""
