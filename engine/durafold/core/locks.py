"""Locks that Ctrl-C can't leave held.

Python 3.14 may raise KeyboardInterrupt after `with lock:` has acquired the lock, and before the
block that would release it has begun. Any lock that a caller's thread takes is made here.
"""

import sys
import threading
from typing import Any, TypeVar, cast

_L = TypeVar("_L")


class _Guarded:
    """Python looks for a signal after a call of C, and on entering a function, but not on leaving
    one. So `__enter__` is Python's, and `__exit__` is the lock's own."""

    __slots__ = ("__exit__", "_lock", "acquire", "locked", "release")

    def __init__(self, lock: Any) -> None:
        self._lock, self.__exit__ = lock, lock.__exit__
        self.acquire, self.release, self.locked = lock.acquire, lock.release, lock.locked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))  # One call of C, which acquires and notes it.
        except BaseException:
            if taken:
                self.release()
            raise


def _guarded(lock: _L) -> _L:
    return cast(_L, _Guarded(lock)) if sys.version_info >= (3, 14) else lock


def new_lock() -> "threading.Lock":
    return _guarded(threading.Lock())


def new_rlock() -> "threading.RLock":
    return _guarded(threading.RLock())
