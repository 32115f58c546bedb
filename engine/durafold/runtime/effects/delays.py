"""The jobs that wait for a time: timers and backoffs. A hundred thousand of them cost one heap.

A wait ends when the wall clock shows its time, or when its length has passed on the monotonic
clock, whichever comes first. The former covers a suspend and a step forward, the latter a step
back. The log has each wait's length, so that holds across a restart too. A timer that was given
a datetime goes by the wall clock alone.

After a step back, a timer that sets the next one keeps its pace, with `ctx.now` ahead of the wall
clock. Such a chain runs 1% slow until the two agree. Commands from callers always get the wall
clock. After a step forward, what is overdue runs within 0.25 s, or 1 s on PostgreSQL.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator

from durafold.core.values import Timer
from durafold.log.instances import Owed
from durafold.log.table.rows import SLEW
from durafold.runtime.effects.jobs import Job
from durafold.runtime.host import Host

_STEP_SECONDS = 0.25
"""The two clocks must have moved apart by this much for the waits to be worked out again."""

_MOST_STEPS = 100

_ROUNDING_SECONDS = 0.001


def _timer_wait(timer: Timer, owed: Owed, wall: float) -> float:
    left, length = timer.at - wall, timer.at - owed.since
    if length >= 0:
        return min(left, length * SLEW)
    # It is before its own commit's time. Either it was overdue when it was set, or its time was
    # read from a clock that had been set back already. It goes by the nearer of the two clocks.
    return 0.0 if -length < left else left


class Delays:
    def __init__(self, host: Host, seq: int) -> None:
        self._host = host
        self._heap: list[tuple[float, int, Job]] = []
        self._tickets = itertools.count(1)
        self._count, self._seq = 0, seq
        self._opening = (seq, self._wall(), self._host.monotonic())
        self._offset = self._wall() - self._host.monotonic()
        self._steps = deque[tuple[int, float]](maxlen=_MOST_STEPS)
        """At each step of the wall clock, the log's `seq` and the offset until then."""

    def _wall(self) -> float:
        return self._host.microseconds() / 1e6

    @property
    def deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def reckon(self, job: Job, seq: int, longest: float) -> None:
        """When a job is new, or the log has news of it. `seq` is its instance's last."""
        owed, timer = job.owed, job.effect
        opened_seq, wall, now = self._opening  # One that was in the table has waited since then.
        if owed is None or (owed.retry_at is None and not isinstance(timer, Timer)):
            job.due = 0.0
            return
        if seq > opened_seq:
            wall, now = self._wall(), self._host.monotonic()
        if owed.retry_at is not None:
            job.due, wait = owed.retry_at, min(owed.retry_at - wall, owed.backoff)
        elif isinstance(timer, Timer) and timer.wall_clock and not owed.failures:
            job.due, job.latest = timer.at, math.inf
            return
        elif isinstance(timer, Timer) and not owed.failures:
            job.due, wait = timer.at, _timer_wait(timer, owed, wall)
        else:
            job.due = 0.0
            return
        job.latest = min(now + wait, self._host.monotonic() + longest)
        # It may have been waiting in the table when the clock was set back.
        if (offset := next((it for at, it in self._steps if at >= seq), None)) is not None:
            job.latest = min(job.latest, job.due - offset)

    def left(self, job: Job) -> float:
        """Of a job that has a `due`."""
        return min(job.due - self._wall(), job.latest - self._host.monotonic())

    def count_due(self, jobs: Iterable[Job]) -> int:
        wall, now = self._wall(), self._host.monotonic()
        return sum(job.due <= wall or job.latest <= now for job in jobs)

    def add(self, job: Job, seconds: float) -> None:
        job.ticket = next(self._tickets)
        self._count += 1
        if len(self._heap) > 2 * self._count + 1000:
            self._rebuild()
        heapq.heappush(self._heap, (self._host.monotonic() + seconds, job.ticket, job))

    def remove(self, job: Job) -> None:
        job.ticket = 0
        self._count -= 1

    def follow_the_clock(self, seq: int) -> bool:
        """True if the wall clock has been stepped, so that `deadline` may have changed."""
        offset = self._wall() - self._host.monotonic()
        if abs(offset - self._offset) < _STEP_SECONDS:
            self._seq = seq
            return False
        self._steps.append((self._seq, self._offset))
        self._offset, self._seq = offset, seq
        self._rebuild()
        return True

    def _rebuild(self) -> None:
        offset = self._wall() - self._host.monotonic()
        self._heap = [
            (min(job.due - offset, job.latest), ticket, job)
            for _, ticket, job in self._heap
            if ticket == job.ticket
        ]
        heapq.heapify(self._heap)

    def ripe(self) -> Iterator[Job]:
        """Each is still to be removed."""
        now = self._host.monotonic() if self._heap else 0.0
        while self._heap and self._heap[0][0] <= now:
            _, ticket, job = heapq.heappop(self._heap)
            if ticket != job.ticket:
                continue
            # The clock may have been set back since `follow_the_clock` last looked.
            if job.latest == math.inf and (left := self.left(job)) > _ROUNDING_SECONDS:
                heapq.heappush(self._heap, (now + left, ticket, job))
            else:
                yield job
