"""Reads a log from a sequence number and, if asked, goes on as it grows."""

import time
from collections.abc import Callable, Iterator

from durafold.core.errors import HistoryCompacted
from durafold.log.entry import Entry
from durafold.log.reader import FileSource

_POLL_SECONDS = 0.05
_WATCH_TIMEOUT_MS = 250
"""Covers what a watcher misses: a writer that died holding the lock, or a network file system."""


def entries_after(
    source: FileSource, after: int, follow: bool, on_gap: Callable[[int, int], None]
) -> Iterator[list[Entry]]:
    """`on_gap` gets the first and the last event that compaction took before they were read."""
    changes = _changes(source.folder.log) if follow else iter(())
    while True:
        try:
            reader = source.reader(after)
            while True:
                for entries in reader.chunks():
                    after = entries[-1].seq
                    yield entries
                if next(changes, None) is None:
                    return
        except HistoryCompacted as compacted:
            on_gap(after + 1, compacted.first_kept - 1)
            after = compacted.first_kept - 1


def _changes(folder: str) -> Iterator[object]:
    import watchfiles

    try:
        yield from watchfiles.watch(
            folder,
            watch_filter=None,
            step=1,
            debounce=5,
            rust_timeout=_WATCH_TIMEOUT_MS,
            yield_on_timeout=True,
            recursive=False,
        )
    except (OSError, RuntimeError):  # No inotify instance or watch is left for this user.
        while True:
            time.sleep(_POLL_SECONDS)
            yield True
