"""`Cron.next`, against a brute force that watches a clock and shares no code with it."""

import bisect
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
import pytest

from durafold import UsageError
from durafold.schedules import Cron

BERLIN = ZoneInfo("Europe/Berlin")
DAY = 86_400
MINUTE = timedelta(minutes=1)

CHANGES = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("Australia/Lord_Howe", "2027-04-03"),  # By half an hour.
    ("Australia/Lord_Howe", "2027-10-02"),
    ("America/St_Johns", "2027-03-14"),  # Half an hour off UTC.
    ("America/St_Johns", "2010-11-07"),  # From 00:01 back into the day before.
    ("Pacific/Chatham", "2027-04-03"),  # At 03:45.
    ("America/Havana", "2027-03-14"),  # It has no midnight,
    ("America/Havana", "2027-11-07"),  # and then two.
    ("Antarctica/Troll", "2027-10-31"),  # By two hours.
    ("Europe/Dublin", "2027-10-31"),  # Its winter time is the exception.
    ("Pacific/Apia", "2011-12-30"),  # It has no such day.
    ("Asia/Kathmandu", "1985-12-31"),  # By a quarter of an hour.
]
EXPRESSIONS = [
    *("30 2 * * *", "0 2 * * *", "0 3 * * *", "0 0 * * *", "45 1 * * *", "30 23 * * *"),
    *("0,15,50 0-3 * * *", "15 2 * * 0", "0 12 30 * *", "0 1 1,14,31 * 6"),
    *("0 * * * *", "30 * * * *", "*/20 * * * *", "*/15 2 * * *", "10 */2 * * *", "*/30 0 * * 0"),
]


def values(field, low, high):
    found = set()
    for term in field.split(","):
        span, _, step = term.partition("/")
        ends = [low, high] if span == "*" else [int(it) for it in span.split("-")]
        found.update(range(ends[0], ends[-1] + 1, int(step or 1)))
    return found


def watch_the_clock(expression, readings):
    """Wakes each minute, as a cron daemon does, and gives the instants at which it would fire."""
    fields = expression.split()
    limits = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)]
    minutes, hours, days, months, weekdays = map(values, fields, *zip(*limits, strict=True))
    either = any if "*" not in (fields[2][0], fields[4][0]) else all

    def matches(it):
        is_time = it.minute in minutes and it.hour in hours and it.month in months
        return is_time and either([it.day in days, it.isoweekday() % 7 in weekdays])

    if "*" in (fields[0][0], fields[1][0]):
        return [at for at, reading in readings if matches(reading)]
    fired, seen = [], readings[0][1] - MINUTE
    for at, reading in readings:
        new = [seen + MINUTE * (it + 1) for it in range((reading - seen) // MINUTE)]
        fired += [at] * any(map(matches, new))
        seen = max(seen, reading)
    return fired


def compare(zone, day, expressions, stride):
    noon = int(datetime.fromisoformat(f"{day}T12:00Z").timestamp())
    start, end, tz = noon - 2 * DAY, noon + 2 * DAY, ZoneInfo(zone)
    readings = [
        (it, datetime.fromtimestamp(it, tz).replace(tzinfo=None)) for it in range(start, end, 60)
    ]
    assert readings[-1][1] - readings[0][1] != timedelta(seconds=end - start - 60), "no change"
    change = next(at for at, it in readings if it - readings[0][1] != timedelta(seconds=at - start))
    for expression in expressions:
        cron, fired = Cron(expression, zone), watch_the_clock(expression, readings)
        near = [*range(change - 7500, change + 7500, stride), change - 1, change - 0.5, change]
        for after in (start, *fired, *near):
            found, place = cron.next(after).timestamp(), bisect.bisect(fired, after)
            assert found == fired[place] if place < len(fired) else found >= end, (cron, after)


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_it_agrees_with_a_daemon_that_watches_the_clock_change(zone, day):
    compare(zone, day, EXPRESSIONS, stride=900)


@pytest.mark.soak
@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_it_agrees_for_random_expressions(zone, day):
    pick = random.Random(zone + day).choice
    minutes = ["*", "*/7", "0", "1", "29-31", "30", "44,45", "59", "0-59/10"]
    hours = ["*", "*/3", "0", "1", "2", "3", "23", "1-3", "0,2", "0-23"]
    days = ["* * *", "* * *", "* * 0", "* * 6", "*/2 * *", "1-15 * 5"]
    compare(zone, day, {f"{pick(minutes)} {pick(hours)} {pick(days)}" for _ in range(150)}, 61)


def following(cron, after, count):
    times = [after := cron.next(after) for _ in range(count)]
    return [f"{it:%d %H:%M:%S%z}" for it in times]


def test_a_skipped_time_fires_as_the_clocks_change():
    after = datetime(2027, 3, 27, 12, tzinfo=UTC)
    assert following(Cron("30 2 * * *", BERLIN.key), after, 2) == [
        "28 03:00:00+0200",
        "29 02:30:00+0200",
    ]


def test_a_repeated_time_fires_once_also_with_a_field_for_seconds():
    after = datetime(2027, 10, 30, 12, tzinfo=UTC)
    assert following(Cron("15 30 2 * * *", BERLIN.key), after, 2) == [
        "31 02:30:15+0200",
        "01 02:30:15+0100",
    ]


def test_an_hourly_time_fires_in_both_of_the_repeated_hours():
    after = datetime(2027, 10, 31, 2, tzinfo=BERLIN)
    assert following(Cron("30 * * * *", BERLIN.key), after, 2) == [
        "31 02:30:00+0200",
        "31 02:30:00+0100",
    ]


@pytest.mark.parametrize(
    ("expression", "first"),
    [
        ("@hourly", "2027-01-15T09:00"),
        ("@weekly", "2027-01-17T00:00"),
        ("0 0 29 feb *", "2028-02-29T00:00"),
        ("0 0 L * *", "2027-01-31T00:00"),
        ("0 0 LW * *", "2027-01-29T00:00"),
        ("0 0 * * MON#2", "2027-02-08T00:00"),
        ("0 0 * * 5L", "2027-01-29T00:00"),
        ("*/10 * * * * *", "2027-01-15T08:00:10"),
    ],
)
def test_names_aliases_and_seconds(expression, first):
    assert Cron(expression).next(1_800_000_000) == datetime.fromisoformat(first + "Z")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["0 3 * *"], "wrong number of fields"),
        ([""], "wrong number of fields"),
        (["@reboot"], "not a cron expression"),
        (["0 24 * * *"], "bad hour"),
        (["0 0 30 2 *"], "bad day-of-month"),
        (["0 0 */31 * MON#2"], "names no time"),
        (["* 2 * 3 0L", "Europe/Berlin"], "names no time in Europe/Berlin"),
        (["0," * 600 + "0 * * * *"], "the limit is 1,000"),
        (["@daily", "Berlin"], "'Berlin' is not a time zone"),
        (["@daily", "Europe"], "not a time zone"),
        (["@daily", ""], "not a time zone"),
        (["@daily", "localtime"], "not a time zone"),
        (["@daily", BERLIN], "two strings"),
    ],
)
def test_a_bad_expression_or_zone_is_refused_with_its_cause(arguments, words):
    with pytest.raises(UsageError, match=words):
        Cron(*arguments)


@pytest.mark.parametrize("after", [datetime(2027, 1, 1), float("nan"), 1.8e12, -1, "now", None])
def test_next_refuses_what_is_no_instant(after):
    with pytest.raises(UsageError, match=r"has no time zone|seconds since the epoch"):
        Cron("@daily").next(after)


def test_it_is_stored_as_its_two_strings_and_checked_when_read():
    stored = msgspec.json.encode(cron := Cron("@daily", BERLIN.key))
    assert msgspec.json.decode(stored, type=Cron) == cron
    with pytest.raises(msgspec.ValidationError, match="not a time zone"):
        msgspec.json.decode(stored.replace(b"Berlin", b"Bonn"), type=Cron)
