"""Wakes a follower when a file log's folder changes."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.01
_WATCH_MS = 2
_QUIET_SECONDS = 0.2
"""Covers what a watcher misses: a writer that died holding the lock, or a network file system."""
_IDLE_SECONDS, _DOZE_SECONDS = 1.0, 0.025
"""watchfiles looks at its queue every millisecond, so a follower that has long had no news dozes
between its looks. What happens meanwhile is queued."""


class _Hush(threading.local):
    """watchfiles logs each change at INFO. This drops that for our watches, and for no others."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.active or record.levelno > logging.INFO

    def over(self, items: Generator[T, None, None]) -> Iterator[T]:
        logging.getLogger("watchfiles.main").addFilter(self)
        with closing(items):
            while True:
                self.active = True
                try:
                    item = next(items)
                except StopIteration:
                    return
                finally:
                    self.active = False
                yield item


_hush = _Hush()


def watch(folder: str) -> Generator[object, None, None]:
    import watchfiles

    due, last_news = 0.0, time.monotonic()
    try:
        # The first timeout is the only sign that the watch is in place.
        changes = watchfiles.watch(
            folder,
            watch_filter=None,
            step=1,
            debounce=2,
            rust_timeout=_WATCH_MS,
            yield_on_timeout=True,
            recursive=False,
        )
        for changed in _hush.over(changes):
            if changed:
                last_news = time.monotonic()
            if changed or time.monotonic() >= due:
                yield None
                due = time.monotonic() + _QUIET_SECONDS
            elif time.monotonic() - last_news > _IDLE_SECONDS:
                time.sleep(_DOZE_SECONDS)
    except (OSError, RuntimeError):  # No inotify instance or watch is left for this user.
        while True:
            yield None
            time.sleep(_POLL_SECONDS)
