"""A cron expression in a time zone, and the instants that it names.

cronsim parses the expression and finds the readings of a clock that match it. It is given no zone,
since with one it can answer with a time in the past during a repeated hour, and misses slots where
clocks move by half an hour. The readings are turned into instants here, by the rules of Debian's
cron:

    a reading that        at a fixed time of day            with * in the minute or the hour
    is skipped            fires as the clocks change        does not fire
    is repeated           fires the first time              fires both times
"""

import bisect
import functools
import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import msgspec

from durafold import UsageError

# zoneinfo and cronsim are imported where they are used, so that a supervisor without schedules
# does not pay for them.
if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONGEST_EXPRESSION = 1000
_YEARS_SEARCHED = 50
_LAST_SECOND = 250_000_000_000
"""In the year 9892, which leaves room for a search before `datetime` ends."""
_CHECKED_FROM = 1_767_225_600
"""The start of 2026. A constant, so that whether an expression is valid never depends on today."""
_SECOND = timedelta(seconds=1)


class BadCron(UsageError, ValueError):
    """It is a ValueError so that msgspec reports it as a field that can't be read."""


class Cron(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The times of a cron expression in an IANA zone, as `Cron("0 3 * * *", "Europe/Berlin")`.

    It reads no clock, so rules and flows may use it, and states and events may hold it.
    """

    expression: str
    zone: str = "UTC"

    def __post_init__(self) -> None:
        if not (isinstance(self.expression, str) and isinstance(self.zone, str)):
            raise BadCron('Cron takes two strings, as in Cron("0 3 * * *", "Europe/Berlin")')
        _check(self.expression, self.zone)

    def __str__(self) -> str:
        return f"{self.expression} ({self.zone})"

    def next(self, after: datetime | float) -> datetime:
        """The first time that is later than `after`, in this zone.

        `after` is a datetime with a zone, or seconds since the epoch such as `ctx.now`.
        """
        from zoneinfo import ZoneInfo

        zone = ZoneInfo(self.zone)
        return datetime.fromtimestamp(_next(self.expression, zone, _whole_seconds(after)), zone)


@functools.lru_cache(maxsize=1024)
def _check(expression: str, zone: str) -> None:
    from zoneinfo import ZoneInfo

    from cronsim import CronSimError

    if len(expression) > _LONGEST_EXPRESSION:
        raise BadCron(
            f"a cron expression has {len(expression):,} characters, and the limit is "
            f"{_LONGEST_EXPRESSION:,}"
        )
    try:
        found = None if zone in ("localtime", "posixrules") else ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        found = None
    if found is None:
        raise BadCron(f"{zone!r} is not a time zone: give an IANA name, such as 'Europe/Berlin'")
    try:
        _next(expression, found, _CHECKED_FROM)
    except CronSimError as error:
        raise BadCron(
            f"{expression!r} is not a cron expression ({str(error).lower()}): write minute, hour, "
            "day of month, month and day of week, as in '30 3 * * MON-FRI'"
        ) from None


def _whole_seconds(time: object) -> int:
    if isinstance(time, datetime):
        if time.utcoffset() is None:
            raise UsageError(
                f"{time.isoformat()} has no time zone: give it a tzinfo, such as datetime.UTC"
            )
        time = time.replace(microsecond=0).timestamp()
    if isinstance(time, bool) or not isinstance(time, (int, float)) or not 0 <= time < _LAST_SECOND:
        raise UsageError(
            f"expected a datetime, or seconds since the epoch, from 1970 to 9891, not {time!r}"
        )
    return math.floor(time)


def _next(expression: str, zone: "ZoneInfo", after: int) -> int:
    expression = _ALIASES.get(expression.strip().lower(), expression)
    is_fixed = not any(it.startswith("*") for it in expression.split()[-5:-3])

    def first_after(reading: datetime) -> int:
        for match in _matches(expression, reading):
            for instant in _instants(match, zone, is_fixed):
                if instant > after:
                    return instant
        raise BadCron(f"{expression!r} names no time in {zone.key} for {_YEARS_SEARCHED} years")

    found = first_after(reading := _reading(after, zone))
    again = _seconds(reading, zone, fold=1)
    if again > after and not is_fixed and found >= (change := _change(after, again, zone)):
        # The clocks go back first, and then show earlier readings again.
        return first_after(_reading(change, zone) - _SECOND)
    return found


def _matches(expression: str, after: datetime) -> Iterator[datetime]:
    from cronsim import CronSim

    for match in CronSim(expression, after):
        if match.year > after.year + _YEARS_SEARCHED:
            return
        yield match


def _instants(reading: datetime, zone: "ZoneInfo", is_fixed: bool) -> tuple[int, ...]:
    first, second = _seconds(reading, zone, fold=0), _seconds(reading, zone, fold=1)
    if first > second:  # The clocks skip it.
        return (_change(second, first, zone),) if is_fixed else ()
    return (first,) if is_fixed else (first, second)


def _change(before: int, after: int, zone: "ZoneInfo") -> int:
    """The first second of the new offset from UTC, which lies between these two."""
    old = datetime.fromtimestamp(before, zone).utcoffset()

    def has_changed(second: int) -> bool:
        return datetime.fromtimestamp(second, zone).utcoffset() != old

    return before + bisect.bisect_left(range(before, after + 1), True, key=has_changed)


def _reading(second: int, zone: "ZoneInfo") -> datetime:
    return datetime.fromtimestamp(second, zone).replace(tzinfo=None, fold=0)


def _seconds(reading: datetime, zone: "ZoneInfo", fold: int) -> int:
    return round(reading.replace(tzinfo=zone, fold=fold).timestamp())
