"""Wakes a follower when a file log's folder changes."""

import time
from collections.abc import Generator

_POLL_SECONDS = 0.01
_FIRST_WAKE_MS = 10
_QUIET_SECONDS = 0.2
"""Covers what a watcher misses: a writer that died holding the lock, or a network file system."""


def watch(folder: str) -> Generator[object, None, None]:
    import watchfiles

    due = 0.0
    try:
        # The first timeout is the only sign that the watch is in place.
        for changed in watchfiles.watch(
            folder,
            watch_filter=None,
            step=1,
            debounce=2,
            rust_timeout=_FIRST_WAKE_MS,
            yield_on_timeout=True,
            recursive=False,
        ):
            if changed or time.monotonic() >= due:
                yield None
                due = time.monotonic() + _QUIET_SECONDS
    except (OSError, RuntimeError):  # No inotify instance or watch is left for this user.
        while True:
            yield None
            time.sleep(_POLL_SECONDS)
