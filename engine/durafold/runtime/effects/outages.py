"""Bounds what a handler's failures cost, however many of its effects wait.

Once 100 different effects have failed, their retries take turns:

    an attempt                                  starts
    a first one, or the first after `retry`     as ever, so that no failing effect holds it up
    under a Retry of at most 10 attempts        as ever: that bounds the cost, and it ends on time
    an effect's first three retries             as ever, while an allowance lasts
    any other                                   in its turn, of which there is one a second

A turn that succeeds earns ten more, and the outage is over when 100 have piled up. Waiting for a
turn is no attempt, and writes nothing. Each process judges by its own attempts.

The allowance is 1,000 for each handler. It grows back by one in 5 s, and by two for each retry that
succeeds. Timers and reactions take no turns.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from durafold.core.annotations import title
from durafold.core.handlers import Handler

if TYPE_CHECKING:
    from durafold.runtime.effects.jobs import Job

_MANY_FAILING = 100
_FEW_ATTEMPTS = 10
_EARLY_RETRIES, _EARLY_ALLOWANCE = 3, 1000
_TURNS_EARNED, _TURNS_TO_END = 10, 100
_SOON_SECONDS = 2.0
_CALM_SECONDS = 120.0
"""Failures that are further apart are not counted together."""


class Allowance:
    """Grows with time, up to a limit."""

    def __init__(
        self, now: Callable[[], float], most: float, a_second: float, left: float | None = None
    ) -> None:
        self._now, self._most, self._a_second = now, most, a_second
        self._left, self._at = most if left is None else left, self._now()

    @property
    def left(self) -> float:
        return min(self._left + (self._now() - self._at) * self._a_second, self._most)

    @property
    def ready_at(self) -> float:
        return self._at + (1 - self._left) / self._a_second

    def add(self, count: float) -> None:
        self._left, self._at = min(self.left + count, self._most), self._now()

    def take(self) -> bool:
        if has_one := self._now() >= self.ready_at:
            self.add(-1)
        return has_one


class Outage:
    """Of one handler."""

    def __init__(self, handler: Handler | None, now: Callable[[], float]) -> None:
        self._now = now
        self.is_on = self.had_the_last_start = False
        self.held: OrderedDict[Job, None] = OrderedDict()
        """The retries that are due, in the order of their turns."""
        self._title = title(handler.function) if handler else ""
        self._applies = (
            handler is not None
            and not handler.independent
            and (handler.retry.attempts or math.inf) > _FEW_ATTEMPTS
        )
        self._failing: set[str] = set()
        self._failed_at = -math.inf
        self._turns = Allowance(self._now, _TURNS_TO_END, 1.0)
        self._early = Allowance(self._now, _EARLY_ALLOWANCE, 0.2)

    def note_failure(self, job: "Job") -> None:
        if not self._applies or self.is_on:
            return
        if self._now() - self._failed_at > _CALM_SECONDS:
            self._failing.clear()
        self._failed_at = self._now()
        self._failing.add(job.id)
        if len(self._failing) >= _MANY_FAILING:
            self.is_on, self._failing = True, set()
            self._turns = Allowance(self._now, _TURNS_TO_END, 1.0, left=0)

    def note_success(self, job: "Job") -> None:
        """A first attempt says nothing of the effects that have been failing."""
        if not self.is_on:
            self._failing.discard(job.id)
        elif self.concerns(job):
            self._early.add(2)
            self._turns.add(1 if job.is_recent else _TURNS_EARNED)

    def concerns(self, job: "Job") -> bool:
        return self.is_on and job.owed is not None and job.owed.retry_at is not None

    def lets_by(self, job: "Job") -> bool:
        """Whether one that it concerns may start without a turn."""
        assert job.owed is not None
        is_early = job.is_recent and job.owed.failures - job.owed.forgiven <= _EARLY_RETRIES
        return is_early and self._early.left >= 1

    def is_soon_let_by(self, job: "Job") -> bool:
        """It is then kept in memory. In the table it would be behind all that wait for a turn."""
        is_soon = job.owed is not None and job.owed.backoff <= _SOON_SECONDS
        return is_soon and self.concerns(job) and self.lets_by(job)

    def hold(self, job: "Job") -> None:
        job.phase, job.is_recent = "held", False
        self.held[job] = None

    def begin(self, job: "Job") -> None:
        self.had_the_last_start = self.concerns(job) and not job.is_recent
        if self.concerns(job):
            (self._early if job.is_recent else self._turns).take()
        elif job.owed is not None and job.owed.retry_at is None:
            job.is_recent = True

    @property
    def next_turn(self) -> float:
        return self._turns.ready_at if self.held else math.inf

    def ends(self) -> bool:
        """True once. What is held is then to be queued."""
        if has_ended := self.is_on and self._turns.left >= _TURNS_TO_END:
            self.is_on = False
        return has_ended

    def reason(self) -> str | None:
        """From any thread."""
        if not self.held:
            return None
        return (
            f"many effects of handler {self._title} are failing, so their retries take turns, one "
            "a second, until they succeed again"
        )
