"""Keeps the handlers that wait on the engine from starving the effects that they wait for.

An attempt in `wait`, or in a subscription, still has its task or its thread. What becomes of its
place among its handler's `concurrency` depends on who chose that limit:

    the limit    the place of an attempt that waits
    1            is kept: such a limit is a lock
    a user's     is lent to one effect of an instance that it waits for, or that those wait for
    the default  is lent likewise. While nothing borrows, it goes to whatever is next in the queue

Lending finishes one tree of work before it begins the next, so it takes the limit times the depth
in threads, however many parents are queued. A handler that is stuck all the same is reported.

A default limit's places go to any effect after 0.2 s without a loan, for up to 1,024 threads or
16,384 tasks. An attempt whose wait ends goes on at once, beside its borrower. So if a limit guards
something that a parent holds while it waits, give the children a handler of their own. Polling with
`get` or `state` does not count as waiting.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator

import trio

from durafold.core.annotations import title
from durafold.runtime.commit.batch import Name
from durafold.runtime.effects.acting import OnWait
from durafold.runtime.effects.jobs import Job, Lane

log = logging.getLogger("durafold")

_CALM_SECONDS = 0.2
"""Without a loan, after which the attempts are taken to wait for something else."""

_STUCK_SECONDS = 5.0


class Lending:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.awaited: dict[Name, dict[Job, int]] = {}
        """The attempts that wait for each instance, and how many times over."""
        self.news: deque[tuple[Job, object, Name | None, int]] = deque()
        self._wake = wake
        self._waits: dict[Job, list[Name | None]] = {}
        self._lenders: dict[Job, Job] = {}
        """By borrower."""
        self._lent: set[Job] = set()

    def reporter(self, job: Job) -> OnWait:
        """For one attempt. A task that it leaves behind does not speak for the next."""
        scope = job.scope

        def report(name: Name | None, change: int) -> None:
            self.news.append((job, scope, name, change))
            self._wake()

        return report

    def take_news(self) -> list[Name]:
        """Returns the instances that have come to be awaited."""
        fresh = []
        while self.news:
            job, scope, name, change = self.news.popleft()
            if job.scope is not scope:
                continue
            if change < 0:
                self._leave(job, name)
                continue
            if job not in self._waits:
                job.lane.waiting += 1
            self._waits.setdefault(job, []).append(name)
            if name is not None:
                if name not in self.awaited:
                    fresh.append(name)
                waiters = self.awaited.setdefault(name, {})
                waiters[job] = waiters.get(job, 0) + 1
        return [it for it in fresh if it in self.awaited]

    def _leave(self, job: Job, name: Name | None) -> None:
        self._waits[job].remove(name)
        if not self._waits[job]:
            del self._waits[job]
            job.lane.waiting -= 1
        if name is not None:
            waiters = self.awaited[name]
            waiters[job] -= 1
            if not waiters[job]:
                del waiters[job]
            if not waiters:
                del self.awaited[name]

    def end(self, job: Job) -> None:
        """Its attempt has ended."""
        while job in self._waits:
            self._leave(job, self._waits[job][-1])
        if job in self._lenders:
            self._lent.discard(self._lenders.pop(job))

    def offer(self, job: Job) -> None:
        """One of an awaited instance, if it is queued."""
        if job.phase == "queued" and job.lane.most_lent:
            job.lane.awaited.setdefault(job.name, deque()).append(job)

    def borrowers(self, lane: Lane) -> Iterator[Job]:
        """Those that may start now in the place of another. Each is to be started at once."""
        for name in list(lane.awaited):
            jobs = lane.awaited[name]
            while jobs and name in self.awaited:
                if jobs[0].phase != "queued":
                    jobs.popleft()
                elif not lane.can_lend:
                    return
                elif self.lender(name, lane) is None:
                    break
                else:
                    yield jobs.popleft()
            else:
                del lane.awaited[name]

    def lender(self, name: Name, lane: Lane) -> Job | None:
        """The nearest attempt that has a place to lend, and can't go on without that instance."""
        names, seen = deque([name] if lane.can_lend else ()), {name}
        while names:
            for job in self.awaited.get(names.popleft(), ()):
                if job.lane is lane and job not in self._lent:
                    return job
                if job.name not in seen:
                    seen.add(job.name)
                    names.append(job.name)
        return None

    def has_room(self, job: Job) -> bool:
        return bool(job.lane.free or self.lender(job.name, job.lane))

    def begin(self, job: Job) -> None:
        """Before it counts as running."""
        if (lender := self.lender(job.name, job.lane)) is not None:
            self._lenders[job] = lender
            self._lent.add(lender)
            job.lane.lent_at, job.lane.spare = trio.current_time(), 0

    def review(self, lanes: Collection[Lane], has_more: Callable[[Lane], bool]) -> bool:
        """After each poll. True if that has made room."""
        now, has_room = trio.current_time(), False
        for lane in lanes:
            if not lane.waiting:
                lane.lent_at, lane.spare = now, 0
                continue
            if lane.spare < lane.most_spare and now - lane.lent_at >= _CALM_SECONDS:
                lane.spare, has_room = lane.most_spare, True
            is_overdue = lane.moved_at != lane.reported and now - lane.moved_at >= _STUCK_SECONDS
            if is_overdue and lane.is_stuck and has_more(lane):
                lane.reported = lane.moved_at
                job = next(it for it in self._waits if it.lane is lane)
                name = self._waits[job][0]
                awaited = f"{name[0]} {name[1]!r}" if name else "a subscription"
                log.warning(
                    "possible deadlock: %s. The attempt for %s %r waits for %s",
                    stuck_because(lane),
                    *job.name,
                    awaited,
                )
        return has_room


def stuck_because(lane: Lane) -> str:
    assert lane.handler is not None
    if not lane.most_lent:
        why = "concurrency=1 never lets two attempts overlap"
    elif lane.running >= lane.limit + (lane.most_spare or lane.most_lent):
        why = "no more may wait at once"
    else:
        why = f"with concurrency={lane.limit} only an awaited instance's effect can take a place"
    return (
        f"handler {title(lane.handler.function)} starts no more effects, since every attempt that "
        f"it runs ({lane.running:,}) waits on the engine, and {why}. Give the awaited effects a "
        "handler of their own, or wait in a reaction"
    )
