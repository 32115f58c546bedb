"""The threads that plain handlers run in.

An attempt never queues for a thread once it has started, or its timeout, its rate and its count of
deaths would all be wrong. So the pool's bound is kept by the scheduler: see `Lane.limit`.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import trio

from durafold.core.values import Attempt
from durafold.runtime.effects.handlers import Deliver

log = logging.getLogger("durafold")

Around = Callable[[Attempt], AbstractContextManager[object]]


def spawn_thread(call: Callable[[], Any], deliver: Deliver) -> Callable[[], None]:
    def run() -> Any:
        try:
            return call()
        finally:
            _close_django_connections()

    def report(outcome: Any) -> None:
        deliver(getattr(outcome, "value", None), getattr(outcome, "error", None))

    trio.lowlevel.start_thread_soon(run, report, name="durafold handler")
    return lambda: None  # A thread can't be stopped; it may poll `attempt.cancelled`.


def _close_django_connections() -> None:
    """Django opens one for each thread, and closes them only at the end of a request."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is not None and sys.modules["django.conf"].settings.configured:
        try:
            connections.close_all()
        except Exception:  # The handler's result is good all the same.
            log.exception("Django's connections could not be closed after an attempt")
