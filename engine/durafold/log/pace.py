"""Lets senders have their turn while a thread does long work in Python."""

import time

_WORK_SECONDS, _REST_SECONDS = 0.002, 0.0003


class Pace:
    """A commit gives up the interpreter at each of its system calls, and would wait 5 ms for it
    each time. A short sleep lets it go through them all."""

    def __init__(self) -> None:
        self._rested = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._rested > _WORK_SECONDS:
            time.sleep(_REST_SECONDS)
            self._rested = time.monotonic()
