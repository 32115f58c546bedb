"""What goes into the log, the table or a base comes out the same, or is refused at the send."""

import copy
import dataclasses
import enum
import functools
import logging
import math
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pytest
import trio
from hypothesis import HealthCheck, given, settings

from durafold import Event, Machine, Send, State, UnstorableEvent
from durafold import open_engine as durafold_engine
from durafold.blocking import open_engine
from durafold.log.reading import open_source, read_log
from durafold.projections import InFile, Projection, project
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import VirtualHost, simulated
from tests.support.invoking import invoke
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.values import (
    LISBON,
    Colour,
    Level,
    Pair,
    Put,
    Text,
    holding_in_events,
    holding_in_state,
    portrait,
    typed_values,
)

SECOND_HALF_PAST_ONE = datetime(2027, 10, 31, 1, 30, tzinfo=LISBON, fold=1)


def eagerly(drive, machine, **options):
    """An engine that saves the table when it closes."""
    host = VirtualHost(SimulatedDisk(drive))
    host.save_every = 10
    return simulated(drive, [machine], host=host, **options)


async def through_the_log(kind, value):
    machine, drive = holding_in_events(kind), Drive()
    async with simulated(drive, [machine]) as engine:
        try:
            await engine.send(machine, "k", Put(value))
        except UnstorableEvent as error:
            assert engine.version(machine, "k") == 0
            return error
    async with simulated(drive, [machine]) as engine:
        return (await anext(engine.subscribe())).event.value


async def from_the_table_and_a_base(machine, sends=1):
    """The value live, from the table and from a base, and whether events were kept for it."""
    drive, found = Drive(), []
    async with eagerly(drive, machine) as engine:
        for _ in range(sends):
            await engine.send(machine, "k", Put())
        found.append(engine.state(machine, "k").value)
    async with eagerly(drive, machine) as engine:
        assert engine._view.fold.table(machine).seq == sends
        found.append(engine.state(machine, "k").value)
        assert await engine.compact() == sends + 1
    async with eagerly(drive, machine) as engine:
        found.append(engine.state(machine, "k").value)
    base = next(bytes(file.data) for path, file in drive.files() if path.endswith("/base"))
    return found, b'"state":null,"events"' in base


def examples(usual, thorough):
    many = pytest.param(thorough, marks=pytest.mark.thorough)
    return pytest.mark.parametrize("count", [usual, many])


def for_all(count, strategy, check):
    @settings(
        max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(strategy)
    def run(typed):
        trio.run(check, *typed)

    run()


@examples(30, 400)
def test_any_event_that_matches_its_annotations_comes_back_the_same(count):
    async def check(kind, value):
        assert portrait(await through_the_log(kind, value)) == portrait(value)

    for_all(count, typed_values(), check)


@examples(30, 400)
def test_any_other_event_comes_back_the_same_or_is_refused_by_its_field(count):
    def widened(text):
        for whole in ("float(1.0)", "Decimal(Decimal('1'))"):
            text = text.replace(whole, "int(1)")
        return text.replace(f"Decimal(Decimal('{2**53 + 1}'))", f"int({2**53 + 1})")

    async def check(kind, value):
        again = await through_the_log(kind, value)
        if isinstance(again, UnstorableEvent):
            assert "Held.value" in str(again) or "$.value" in str(again)
        else:
            assert widened(portrait(again)) == widened(portrait(value))

    for_all(count, typed_values(strays=True), check)


@examples(15, 200)
@pytest.mark.parametrize("strays", [False, True], ids=["well typed", "any"])
def test_any_state_comes_back_from_the_table_and_a_base_the_same(count, strays):
    async def check(kind, value):
        machine = holding_in_state(kind, lambda _: copy.deepcopy(value))
        found, kept_events = await from_the_table_and_a_base(machine)
        assert [portrait(it, {}) for it in found] == [portrait(value, {})] * 3
        assert strays or not kept_events

    for_all(count, typed_values(strays), check)


@pytest.mark.parametrize("zone", ["Europe/Lisbon", "Australia/Lord_Howe"])
@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_zoned_datetime_keeps_its_zone_at_every_hour_of_the_year(tmp_path, zone, step):
    zone, start = ZoneInfo(zone), datetime(2027, 1, 1, 0, 10, tzinfo=UTC)
    year = [(start + timedelta(hours=hour)).astimezone(zone) for hour in range(365 * 24)]
    repeated = [
        it for it in year if it.replace(fold=0).utcoffset() != it.replace(fold=1).utcoffset()
    ]
    skipped = [datetime(2027, 3, 28, 1, 30, tzinfo=zone), datetime(2027, 10, 3, 2, 10, tzinfo=zone)]
    moments, machine = [*year[::step], *repeated, *skipped], holding_in_events(datetime)
    assert repeated
    with open_engine(tmp_path, [machine]) as engine:
        engine.send_all([Send(machine, "k", Put(it)) for it in moments])
        for moment, record in zip(moments, engine.subscribe(), strict=False):
            assert repr(record.event.value) == repr(moment)
            assert record.data["value"] == moment.isoformat().replace("+00:00", "Z")


class Seasonal(tzinfo):
    """As the zones of dateutil and pytz are: with rules, and no name to find them by."""

    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month > 3)


class Fixed(tzinfo):
    """As the offsets of boto3 and pydantic are."""

    def utcoffset(self, moment):
        return timedelta(hours=2)


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Line:
    price: int = 0
    note: Any = dataclasses.field(default="", compare=False)

    @functools.cached_property
    def double(self):
        return 2 * self.price


class DearLine(Line):
    pass


@attrs.define
class Private:
    _hidden: int = attrs.field(default=0, eq=False)


class Doubling(msgspec.Struct):
    number: int

    def __post_init__(self):
        self.number *= 2


def with_extra():
    line = Line()
    line.extra = 1
    return line


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (str, Colour.RED, "Held.value holds a Colour that would come back from the log as a str"),
        (Any, Level.ONE, "Held.value holds a Level"),
        (Colour, "red", "Held.value holds a str"),
        (tuple[int, ...], (0, Level.ONE), "Held.value[1] holds a Level"),
        (dict[str, int], {Colour.RED: 1}, "Held.value holds a dict whose contents"),
        (frozenset[int], frozenset([Level.ONE]), "Held.value holds a frozenset whose contents"),
        (str, Text("a"), "Held.value holds a Text"),
        (int, True, "$.value"),
        (int, 1.0, "$.value"),
        (float, 2**53 + 1, "Held.value holds an int"),
        (Decimal, 0.5, "Held.value holds a float"),
        (float | None, math.nan, "Held.value holds nan"),
        (list[float], [math.inf], "Held.value[0] holds inf"),
        (tuple[int, int], Pair(1, 2), "Held.value holds a Pair"),
        (Point, (1, 2), "Held.value holds a tuple"),
        (frozenset[int], {1}, "Held.value holds a set"),
        (bytes, bytearray(b"a"), "Held.value holds a bytearray"),
        (dict[str, Any], {"a": [(1,)]}, "Held.value['a'][0] holds a tuple"),
        (Any, SECOND_HALF_PAST_ONE, "Held.value holds a datetime"),
        (dict[str, int], defaultdict(lambda: 1), "Held.value holds a defaultdict whose factory"),
        (datetime, datetime(2027, 1, 1, tzinfo=Seasonal()), "Held.value has a Seasonal for its"),
        (list[Line], [Line(), Line(note=(1,))], "Held.value[1].note holds a tuple"),
        (Line, DearLine(), "Held.value holds a DearLine"),
        (Line, with_extra(), "Held.value.extra holds an int"),
        (Doubling, Doubling(1), "Held.value.number holds an int"),
    ],
)
async def test_a_look_alike_that_cannot_survive_is_refused_with_its_path(kind, value, said):
    error = await through_the_log(kind, value)
    assert isinstance(error, UnstorableEvent) and said in str(error)


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (float, 5, 5.0),
        (Decimal, 0, Decimal(0)),
        (
            datetime,
            datetime(2027, 1, 1, tzinfo=Fixed()),
            datetime(2027, 1, 1, tzinfo=timezone(timedelta(hours=2))),
        ),
    ],
)
async def test_whole_numbers_and_fixed_offsets_take_the_annotated_type(kind, value, expected):
    assert repr(await through_the_log(kind, value)) == repr(expected)


@pytest.mark.parametrize(
    "zone", [ZoneInfo("UTC"), ZoneInfo("Etc/GMT+3"), timezone(timedelta(0), "GMT")]
)
async def test_a_zone_that_never_changes_keeps_its_name(zone):
    moment = datetime(2027, 1, 1, tzinfo=zone)
    assert repr(await through_the_log(datetime, moment)) == repr(moment)


async def test_a_cached_property_and_a_field_left_out_of_equality_are_no_obstacle():
    line = Line(2, "note")
    assert line.double == 4
    assert repr(await through_the_log(Line, line)) == repr(line)


async def test_a_private_attribute_is_never_dropped():
    again = await through_the_log(Private, Private(7))
    assert isinstance(again, UnstorableEvent) or again._hidden == 7


def count_on(seen):
    seen = Counter() if seen is None else seen
    seen.update(["a"])
    return seen


def group_on(groups):
    groups = defaultdict(list) if groups is None else groups
    groups[str(len(groups))].append(1)
    return groups


def touch_oldest(cache):
    cache = OrderedDict(a=1, b=2, c=3) if cache is None else cache
    cache.move_to_end(next(iter(cache)))
    return cache


def append_to_one(both):
    both = dict.fromkeys("ab", []) if both is None else both  # noqa: RUF024
    both["a"].append(1)
    return both


def keep_two(recent):
    recent = deque(maxlen=2) if recent is None else recent
    recent.append(sum(recent) + 1)
    return recent


def tally_by_lambda(tally):
    tally = defaultdict(lambda: 10) if tally is None else tally
    tally[str(len(tally))] += 1
    return tally


def hold_itself(ring):
    ring = [] if ring is None else ring
    ring.append(ring)
    return ring


class Phase(enum.Enum):
    OPEN = "open"


GROWING = {
    "zone": (
        datetime,
        lambda due: due + timedelta(days=80) if due else SECOND_HALF_PAST_ONE,
        False,
    ),
    "Counter": (dict[str, int], count_on, False),
    "defaultdict": (dict[str, list[int]], group_on, False),
    "OrderedDict": (dict[str, int], touch_oldest, False),
    "shared list": (dict[str, list[int]], append_to_one, False),
    "deque": (list[int], keep_two, False),
    "int for float": (float, lambda total: (total or 2**53) + 1, False),
    "NaN": (float, lambda mean: math.nan if mean is None else -mean, False),
    "exponent": (Decimal, lambda total: (total or Decimal("1.0")) * Decimal("1.0"), False),
    "tuple in Any": (Any, lambda path: (path, 1), False),
    "lambda": (dict[str, int], tally_by_lambda, True),
    "True for int": (int, lambda flag: not flag, True),
    "enum for str": (str, lambda _: Phase.OPEN, True),
    "cycle": (list[Any], hold_itself, True),
}


@pytest.mark.parametrize("name", GROWING)
async def test_a_state_goes_on_from_the_table_and_bases_as_it_would_in_a_replay(name):
    kind, build, kept_events = GROWING[name]
    machine, drive, expected = holding_in_state(kind, build), Drive(), None
    for step in range(6):
        async with eagerly(drive, machine) as engine:
            assert engine._view.fold.table(machine).seq == step
            receipt = await engine.send(machine, "k", Put(), command_id=str(step))
            expected = build(expected)
            assert portrait(receipt.state.value, {}) == portrait(expected, {})
            if step in (2, 3):
                assert await engine.compact() == step + 2
            assert (await engine.send(machine, "k", Put(), command_id="0")).duplicate
    assert (await from_the_table_and_a_base(machine, 2))[1] == kept_events


@pytest.mark.parametrize("name", ["zone", "Counter", "shared list", "NaN", "lambda"])
def test_a_base_is_exact_in_postgresql_and_through_exports(tmp_path, postgres_url, name):  # noqa: F811
    kind, build, _ = GROWING[name]
    machine, folder, file = holding_in_state(kind, build), tmp_path / "data", tmp_path / "export"
    events = Machine("events", State, *functions_of(holding_in_events(dict[datetime, int])))
    value, expected = Counter([SECOND_HALF_PAST_ONE]), None

    def go_on(place):
        nonlocal expected
        with open_engine(place, [machine, events]) as engine:
            engine.send(machine, "k", Put())
            first = engine.compact()
            engine.send(events, "k", Put(value))
            expected = build(expected)
        assert portrait(read_log(place, [machine]).state(machine, "k").value, {}) == portrait(
            expected, {}
        )
        return first

    first = go_on(folder)
    for source, target in ((folder, postgres_url), (postgres_url, tmp_path / "back")):
        for verb, place in (("export", source), ("import", target)):
            invoke(verb, file, "--data-dir", place)
        file.unlink()
        with open_engine(target, [machine, events]) as engine:
            assert repr(next(engine.subscribe(after=first - 1)).event.value) == repr(value)
        first = go_on(target)


def test_a_kept_projection_goes_on_with_the_very_result_that_it_had(tmp_path):
    def count(result, record):
        result = result or Counter()
        result.update([record.event.value])
        return result

    machine, folder = holding_in_events(datetime), tmp_path / "data"
    counts = Projection("counts", dict[datetime, int], count, [machine])
    for times in (1, 2, 3):
        with open_engine(folder, [machine]) as engine:
            engine.send(machine, "k", Put(SECOND_HALF_PAST_ONE))
        result = project(counts, folder, InFile(tmp_path / "kept"))
        assert repr(result) == repr(Counter({SECOND_HALF_PAST_ONE: times}))


def functions_of(machine):
    return machine.decide, machine.evolve


class Mean(State):
    mean: Any = 0.0


class Measured(Event):
    odd: bool
    padding: str


def measure(state, command: Put, ctx):
    return [Measured(command.value, "x" * 2000)]


def average(state, event: Measured):
    return Mean(complex(0, 1) if event.odd else 1.0)


mean = Machine("mean", Mean, measure, average)


async def test_a_state_that_cannot_be_stored_stops_no_saving_and_no_history_limit(
    autojump_clock, caplog
):
    drive = Drive()
    async with eagerly(drive, mean, history_limit=65536) as engine:
        await engine.send(mean, "odd", Put(True), command_id="first")
        for number in range(100):
            await engine.send(mean, str(number), Put(False))
            await trio.sleep(0.1)
    assert sum(len(file.data) for path, file in drive.files() if "/log/" in path) < 80_000
    warnings = {it.getMessage() for it in caplog.records if it.levelno == logging.WARNING}
    assert warnings == {
        "the state of mean 'odd' can't be stored, so its events are kept in its place: "
        "Mean.mean holds a complex, which can't be stored as JSON"
    }
    async with eagerly(drive, mean) as engine:
        assert engine._view.fold.table(mean).seq == 101
        assert (engine.state(mean, "odd"), len(engine.states(mean))) == (Mean(1j), 101)
        assert (await engine.send(mean, "odd", Put(True), command_id="first")).duplicate


async def test_the_events_that_stood_in_for_a_state_go_once_it_can_be_stored():
    async with simulated(drive := Drive(), [mean]) as engine:
        for odd in (False, True, True, False):
            await engine.send(mean, "k", Put(odd))
            await engine.compact()
            base = next(file.data for path, file in drive.files() if path.endswith("/base"))
            assert (b"Measured" in base) == odd


async def test_two_compactions_at_once_both_succeed(tmp_path):
    async with durafold_engine(tmp_path, [mean]) as one, durafold_engine(tmp_path, [mean]) as other:
        for version in range(1, 4):
            expected = (await one.send(mean, "k", Put(False))).state
            async with trio.open_nursery() as nursery:
                nursery.start_soon(one.compact)
                nursery.start_soon(other.compact)
            assert open_source(tmp_path).base().seq == version
    assert read_log(tmp_path, [mean], use_table=False).state(mean, "k") == expected
