"""Finds events, at less than the cost of reading them all: those of one machine, key or instance,
and the one at a point in time.
"""

import heapq
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct

from durafold.core.errors import CorruptLog, Refused, StorageError
from durafold.log.entry import Entry
from durafold.log.file.reader import FileSource
from durafold.log.spans import clip
from durafold.log.store import Selection, Source

Report = Callable[[int, int], None]
"""Is told how many events have been gone through, and of how many."""

_FIRST_WINDOW = 4096
_MERGED_AT_ONCE = 1000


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
    selection = _selection(source, start, machine, key)
    for entries in selection.chunks():
        if progress is not None:
            progress(min(max(selection.seq, start), end) - start, end - start)
        if entries and entries[-1].seq > end:
            entries = [entry for entry in entries if entry.seq <= end]
        if entries:
            yield entries
        if selection.seq >= end:
            return


def _selection(source: Source, after: int, machine: str | None, key: str | None) -> Selection:
    """A server has an index of keys. A folder's table is by machine, so each of those is asked."""
    is_by_key = machine is None and key is not None and isinstance(source, FileSource)
    if key is None or not is_by_key or not source.database.exists():
        return source.select(after, machine, key)
    from durafold.log.table.history import Located, locate
    from durafold.log.table.reading import Reading

    try:
        names = Reading(source.database).survey().names
    except StorageError:
        names = []
    found = {name: it for name in names if (it := locate(source, name, key, after))}
    if not found or len(found) < len(names) or after < source.first_seq() - 1:
        return source.select(after, None, key)
    upto = min(it[1] for it in found.values())
    each = [source.events(name, key, clip(it[0], after, upto)) for name, it in found.items()]
    return Located(_merged(each), after, upto, source.select(upto, None, key))


def _merged(each: list[Iterator[list[Entry]]]) -> Iterator[list[Entry]]:
    """No list splits a commit."""
    some: list[Entry] = []
    for entry in heapq.merge(*map(itertools.chain.from_iterable, each), key=lambda it: it.seq):
        if len(some) >= _MERGED_AT_ONCE and entry.commit != (some[-1].commit or some[-1].seq):
            yield some
            some = []
        some.append(entry)
    if some:
        yield some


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


class Time(Struct, frozen=True):
    """In microseconds since the epoch. A time copied from a line of `tail` spans a millisecond."""

    start: int
    end: int


Point = int | Time


def resolve(
    source: Source,
    point: Point,
    machine: str | None = None,
    key: str | None = None,
    progress: Report | None = None,
) -> int:
    """The `seq` of the last event that had happened by then. It must be in the log."""
    last = end_of(source)
    if isinstance(point, int):
        if point > last and point > (last := source.last_seq()):
            raise Refused("no_such_event", f"there is no event {point}: the log ends at {last}")
        return point
    first = source.first_seq()
    if first > 1:
        oldest = next(select(source, after=first - 1, until=min(first, last)), None)
        if oldest is None or oldest[0].at > point.end:
            raise Refused(
                "history_compacted",
                f"the events before {first} were compacted away, and their times with them: "
                f"give a later time, or a sequence number from {first - 1} on",
            )
    return _before_first_from(source, point.end + 1, machine, key, last, progress)


def resolve_start(
    source: Source,
    point: Point,
    machine: str | None = None,
    key: str | None = None,
    progress: Report | None = None,
) -> int:
    """The `seq` that the events from that point on follow."""
    if isinstance(point, int):
        return max(resolve(source, point) - 1, 0)
    return _before_first_from(source, point.start, machine, key, end_of(source), progress)


def _before_first_from(
    source: Source,
    at: int,
    machine: str | None,
    key: str | None,
    last: int,
    progress: Report | None,
) -> int:
    """A scan, and no bisection: a clock that was set back leaves times out of order."""
    for entries in select(source, machine, key, until=last, progress=progress):
        for entry in entries:
            if entry.at >= at:
                return entry.seq - 1
    return last
