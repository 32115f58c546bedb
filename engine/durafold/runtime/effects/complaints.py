"""Reports a handler's failures to the program's logger, at a bounded pace."""

import logging

import trio

from durafold.core.handlers import Handler
from durafold.runtime.effects.outages import Allowance
from durafold.runtime.telemetry.fields import About

log = logging.getLogger("durafold")

_AT_ONCE, _EVERY_SECONDS = 100, 10.0


class _Reporter:
    """Of one kind of message, so that a flood of one hides none of another."""

    def __init__(self, level: int, is_bounded: bool) -> None:
        self._level, self._is_bounded = level, is_bounded
        self._allowance = Allowance(trio.current_time, _AT_ONCE, 1 / _EVERY_SECONDS)
        self._left_out, self._is_flooded = 0, False

    def __call__(
        self, message: str, *values: object, about: About, error: BaseException | None = None
    ) -> None:
        if self._is_bounded and not self._allowance.take():
            if self._is_flooded:
                self._left_out += 1
                return
            self._is_flooded = True
            message += f" (from here on, one such message in {_EVERY_SECONDS:g} s is shown)"
        elif self._left_out:
            message += f" ({self._left_out:,} more of this handler's were not shown)"
            self._left_out = 0
        else:
            self._is_flooded = False
        log.log(self._level, message, *values, exc_info=error, extra=about)


class Complaints:
    def __init__(self, handler: Handler | None) -> None:
        is_bounded = handler is None or not handler.independent
        self.failure = _Reporter(logging.WARNING, is_bounded)
        self.parking = _Reporter(logging.ERROR, is_bounded)
        self.hook = _Reporter(logging.ERROR, is_bounded)
