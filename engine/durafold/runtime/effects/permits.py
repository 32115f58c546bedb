"""Lets one handler's attempts start as its `Rate` allows. The store keeps the count.

Permits are asked for only when jobs could start at once, and any that are left over lapse. So what
the store has counted is what has started, and a process never hoards what another could use.
"""

import functools
import logging
import math
from collections.abc import Callable

import trio

from durafold.core.annotations import title
from durafold.core.errors import Error
from durafold.core.handlers import Handler
from durafold.log.rates import Asking, Grant
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.handlers import rate_name
from durafold.runtime.offloading import in_a_thread

log = logging.getLogger("durafold")

_BUSY_SECONDS, _FAILED_SECONDS = 0.005, 1.0
"""Before asking again."""
_LONGEST_JITTER = 0.02
_BUSY_TRIES = 20


class Permits:
    def __init__(self, handler: Handler, ledger: Ledger, wake: Callable[[], None]) -> None:
        assert handler.rate is not None
        self.count = handler.rate.count
        self.left = 0
        self._ledger, self._wake, self._title = ledger, wake, title(handler.function)
        self._window = handler.rate.seconds
        self._asking = Asking(rate_name(handler), self.count, round(self._window * 1e6), 0)
        self._is_wanted = self._is_asking = self._has_failed = False
        self._ask_at = self._paused_until = -math.inf
        self._is_pause_shared = True
        self._reason: str | None = None

    def has_one(self) -> bool:
        """For a job that could start now. If there is none, some will be asked for."""
        self._is_wanted = self._is_wanted or not self.left
        return self.left > 0

    def end_round(self, nursery: trio.Nursery, count_ready: Callable[[], int]) -> float:
        """After all that could start has started. Returns when to look again."""
        is_wanted, self._is_wanted, self.left = self._is_wanted, False, 0
        if not is_wanted:
            self._reason = None
        if self._is_asking or (self._is_pause_shared and not is_wanted):
            return math.inf
        if self._ledger.host.monotonic() < self._ask_at:
            return self._ask_at
        self._is_asking = True
        nursery.start_soon(self._fetch, max(count_ready(), 1) if is_wanted else 0)
        return math.inf

    async def pause(self, seconds: float) -> None:
        """Start nothing for so long, here or elsewhere."""
        self.left = 0
        self._paused_until = max(self._paused_until, self._ledger.host.monotonic() + seconds)
        self._is_pause_shared = False
        for _ in range(_BUSY_TRIES):
            if await self._ask(0) or self._has_failed:
                break
            await trio.sleep(_BUSY_SECONDS)
        self._wake()  # If it is not shared yet, that is tried again.

    async def _fetch(self, wanted: int) -> None:
        granted, now = await self._ask(wanted), self._ledger.host.monotonic()
        if granted is None:
            self._ask_at = now + (_FAILED_SECONDS if self._has_failed else _BUSY_SECONDS)
        else:
            self.left = granted.starts if now >= self._paused_until else 0
            # Those who wait for the same moment take turns at being first.
            jitter = min(self._window / 100, _LONGEST_JITTER) * self._ledger.host.chance()
            wait = granted.wait and granted.wait / 1e6 + jitter
            self._ask_at = now + min(wait, self._ledger.host.longest_pause)
            self._reason = self._explain(granted) if granted.wait else None
        self._is_asking = False
        self._wake()

    async def _ask(self, wanted: int) -> Grant | None:
        ledger, until = self._ledger, self._paused_until
        pause = 0.0 if self._is_pause_shared else max(until - self._ledger.host.monotonic(), 0)
        asking = self._asking._replace(wanted=wanted, pause=math.ceil(pause * 1e6))
        ask = functools.partial(ledger.store.take_starts, asking, ledger.host.microseconds())
        try:
            if ledger.remote:
                granted = await in_a_thread(ask, abandon=True)
            else:
                granted = ask()
        except Error as error:
            self._reason = f"handler {self._title} can't count its attempts: {error}"
            if not (self._has_failed or ledger.outage):
                log.warning("effects wait, since %s", self._reason)
            self._has_failed = True
            return None
        self._has_failed = False
        if granted is not None and until == self._paused_until:
            self._is_pause_shared = True
        return granted

    def _explain(self, granted: Grant) -> str:
        if granted.is_paused:
            seconds = math.ceil(granted.wait / 1e6)
            return (
                f"handler {self._title} is held back by a retry_after, for up to {seconds:,} s more"
            )
        return f"handler {self._title} has reached its rate of {self.count:,} in {self._window:g} s"

    def reason(self) -> str | None:
        """From any thread."""
        return self._reason
