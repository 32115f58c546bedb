"""Keeps slow work off the engine's loop."""

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


def is_refused_at_exit(error: RuntimeError) -> bool:
    """Python 3.12 starts no thread in `atexit`, which is when a declared engine closes."""
    return "new thread" in str(error) and not threading.main_thread().is_alive()


async def in_a_thread(work: Callable[[], T], abandon: bool = False) -> T:
    """It never queues for a thread behind the program's own work."""
    try:
        limiter = trio.CapacityLimiter(1)
        return await trio.to_thread.run_sync(work, limiter=limiter, abandon_on_cancel=abandon)
    except RuntimeError as error:
        if not is_refused_at_exit(error):
            raise
    return work()
