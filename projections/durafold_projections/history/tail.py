"""Which events `tail` shows, and what each changes in a projection's result."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw, Struct

from durafold.core.errors import HistoryCompacted
from durafold.log.entry import Entry
from durafold.log.projections.projecting import Run
from durafold.log.projections.projection import Projection
from durafold.log.projections.rows import RowProjection
from durafold.log.store import Source
from durafold_projections.history.changes import Change, as_data, compare
from durafold_projections.history.selecting import (
    Point,
    Report,
    Time,
    look_back,
    select,
    start_of_latest,
)

_COMPACTED = "durafold.Compacted"


class Filter(Struct, frozen=True):
    machines: tuple[str, ...]
    keys: tuple[str, ...]
    types: tuple[str, ...]
    since: Point | None
    until: Point | None

    @property
    def narrowing(self) -> tuple[str | None, str | None]:
        """The machine and the key that the store can select by."""
        machines, keys = self.machines, self.keys
        return machines[0] if len(machines) == 1 else None, keys[0] if len(keys) == 1 else None

    @property
    def takes_all(self) -> bool:
        return self == Filter((), (), (), None, None)

    def wants(self, entry: Entry) -> bool:
        since, until = self.since, self.until
        return (
            (not self.machines or entry.machine in self.machines)
            and (not self.keys or entry.key in self.keys)
            and (not self.types or entry.type in self.types)
            and (entry.at >= since.start if isinstance(since, Time) else entry.seq >= (since or 0))
            and (
                until is None
                or (entry.at <= until.end if isinstance(until, Time) else entry.seq <= until)
            )
        )

    def start(
        self,
        source: Source,
        count: int | None,
        projection: Projection[Any] | None,
        first: int,
        last: int,
        progress: Report,
    ) -> int:
        """The `seq` to read on from: for all events, or the last `count` that make a line."""
        after = first - 1
        end = max(min(last, self.until), after) if isinstance(self.until, int) else last
        if isinstance(self.since, int):
            after = max(after, min(self.since - 1, end))
        if count is None or count >= end - after:
            return after
        within: dict[str, Any] = {"after": after, "until": end, "progress": progress}
        if projection is not None:
            return start_of_latest_changes(projection, source, count, wanted=self.wants, **within)
        if self.takes_all:
            return end - count
        return start_of_latest(source, count, *self.narrowing, wanted=self.wants, **within)


class Trace:
    """The result after event `after`, to which the events that follow are given one by one."""

    def __init__(
        self, projection: Projection[Any], source: Source, after: int, progress: Report | None
    ) -> None:
        self._projection, self._source = projection, source
        self._result = Run(projection, source, None, progress).advance(after)
        self._data = None if isinstance(projection, RowProjection) else as_data(self._result)

    def take(self, entry: Entry) -> list[Change]:
        projection = self._projection
        if not projection._wants(entry):
            return []
        if isinstance(projection, RowProjection):  # Only the rows that it can change are compared.
            old = projection.rows_of(self._result._fold, entry.machine, entry.key)
            projection._apply(self._result, [entry], self._source.lineage)
            new = projection.rows_of(self._result._fold, entry.machine, entry.key)
            return [] if old == new else list(compare(as_data(old), as_data(new)))
        self._result = projection._apply(self._result, [entry], self._source.lineage)
        before, self._data = self._data, as_data(self._result)
        return list(compare(before, self._data))

    def leap(self, seq: int) -> tuple[Entry, list[Change]]:
        """Over the events up to `seq`, which compaction has taken. One entry stands for them."""
        entry = Entry(seq, time.time_ns() // 1000, "", "", _COMPACTED, Raw(b"{}"))
        before = as_data(self._result)
        try:
            self._result = Run(self._projection, self._source).advance(seq)
        except HistoryCompacted as compacted:
            if compacted.first_kept == seq + 1:
                raise
            return entry, []  # Compaction has gone on, so another leap follows.
        self._data = as_data(self._result)
        return entry, list(compare(before, self._data))


def start_of_latest_changes(
    projection: Projection[Any],
    source: Source,
    count: int,
    *,
    wanted: Callable[[Entry], bool],
    after: int,
    until: int,
    progress: Report | None,
) -> int:
    """The `seq` that the last `count` wanted events that changed the result follow."""

    def find(start: int, end: int) -> Iterator[int]:
        trace = Trace(projection, source, start, progress)
        chunks = select(source, after=start, until=end, progress=progress)
        return (it.seq for entries in chunks for it in entries if trace.take(it) and wanted(it))

    return look_back(count, after, until, find)
