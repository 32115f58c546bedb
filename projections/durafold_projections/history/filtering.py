"""Which events `tail` shows, and where in the log they begin."""

from typing import Any

from msgspec import Struct

from durafold.log.entry import Entry
from durafold.log.projections.projection import Projection
from durafold.log.store import Source
from durafold_projections.history.points import Point, Time
from durafold_projections.history.selecting import Report, start_of_latest
from durafold_projections.history.tracing import start_of_latest_changes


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
