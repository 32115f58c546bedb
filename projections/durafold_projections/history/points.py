"""A point in a log's history, given as a sequence number or as a time."""

from msgspec import Struct

from durafold.core.errors import Refused
from durafold.log.store import Source
from durafold_projections.history.selecting import Report, end_of, select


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
