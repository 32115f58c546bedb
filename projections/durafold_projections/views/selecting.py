"""The events of one machine, key or instance, at less than the cost of reading them all."""

import sys
from collections import deque
from collections.abc import Callable, Iterator

from durafold.core.errors import CorruptLog
from durafold.log.entry import Entry
from durafold.log.store import Source

Report = Callable[[int, int], None]
"""Is told how many events have been gone through, and of how many."""

_FIRST_WINDOW = 4096


def end_of(source: Source) -> int:
    """The last `seq`. Where damage hides it, the first that can't be read: all before can."""
    try:
        return source.last_seq()
    except CorruptLog:
        selection = source.select(source.first_seq() - 1, None, None)
        try:
            deque(selection.chunks(), 0)
        except CorruptLog:
            return selection.seq + 1
        raise


def select(
    source: Source,
    machine: str | None = None,
    key: str | None = None,
    *,
    after: int | None = None,
    until: int | None = None,
    progress: Report | None = None,
) -> Iterator[list[Entry]]:
    """Oldest first, in lists that are not empty. `after` defaults to the start of what is kept."""
    start = source.first_seq() - 1 if after is None else after
    if until is not None and until <= start:
        return
    end = until if until is not None else end_of(source) if progress else sys.maxsize
    selection = source.select(start, machine, key)
    for entries in selection.chunks():
        if progress is not None:
            progress(min(max(selection.seq, start), end) - start, end - start)
        if entries and entries[-1].seq > end:
            entries = [entry for entry in entries if entry.seq <= end]
        if entries:
            yield entries
        if selection.seq >= end:
            return


def start_of_latest(
    source: Source,
    count: int,
    machine: str | None = None,
    key: str | None = None,
    *,
    wanted: Callable[[Entry], bool] = lambda entry: True,
    after: int,
    until: int,
    progress: Report | None = None,
) -> int:
    """The `seq` that the last `count` wanted events follow."""

    def find(start: int, end: int) -> Iterator[int]:
        chunks = select(source, machine, key, after=start, until=end, progress=progress)
        return (it.seq for entries in chunks for it in entries if wanted(it))

    return look_back(count, after, until, find)


def look_back(count: int, after: int, until: int, find: Callable[[int, int], Iterator[int]]) -> int:
    """The `seq` before the last `count` that `find` gives, which is asked in growing windows."""
    end, window = until, _FIRST_WINDOW
    while count and end > after:
        start = max(after, end - window)
        found = deque(find(start, end), count)
        if len(found) == count:
            return found[0] - 1
        count, end, window = count - len(found), start, window * 8
    return end


def latest(
    source: Source, count: int, machine: str | None = None, key: str | None = None
) -> list[Entry]:
    """The last `count` events, oldest first."""
    first, last = source.first_seq(), source.last_seq()
    after = start_of_latest(source, count, machine, key, after=first - 1, until=last)
    return [
        it for entries in select(source, machine, key, after=after, until=last) for it in entries
    ]


def end_of_commit(source: Source, seq: int) -> int:
    """The last event that was committed together with event `seq`."""
    if seq < source.first_seq():
        return seq
    for entries in select(source, after=seq):
        for entry in entries:
            if not entry.commit:
                return seq
            seq = entry.seq
    return seq
