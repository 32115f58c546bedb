"""What each event changes in a projection's result."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw

from durafold.core.errors import HistoryCompacted
from durafold.log.entry import Entry
from durafold.log.projections.projecting import Run
from durafold.log.projections.projection import Projection
from durafold.log.projections.rows import RowProjection
from durafold.log.store import Source
from durafold_projections.history.changes import Change, as_data, compare
from durafold_projections.history.selecting import Report, look_back, select

_COMPACTED = "durafold.Compacted"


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
