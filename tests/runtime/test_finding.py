"""`find` gives what a filter and a sort in plain Python would, wherever the instances are."""

import enum
import operator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from durafold import (
    Command,
    DefinitionError,
    Event,
    LimitExceeded,
    Machine,
    Range,
    Send,
    State,
    UsageError,
)
from durafold.blocking import open_engine
from durafold.log.table import search
from tests.runtime.tickets import (
    SMALL,
    Close,
    Note,
    Noted,
    Open,
    address,
    openings,
    saved,
    ticket,
    tickets,
)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


TEXT = st.text("\0\1\2 a'\"\\%_\n$1~é\uffff😀", max_size=3)
KINDS = {
    "text": (str, TEXT),
    "int": (int, st.integers(-3, 3) | st.integers(-(10**30), 10**30)),
    "float": (float, st.floats(allow_nan=False, allow_infinity=False)),
    "bool": (bool, st.booleans()),
    "decimal": (Decimal, st.decimals(allow_nan=False)),
    "enum": (Colour, st.sampled_from(Colour)),
    "uuid": (UUID, st.uuids()),
    "date": (date, st.dates()),
    "datetime": (datetime, st.datetimes(timezones=st.just(UTC))),
    "timedelta": (timedelta, st.timedeltas(timedelta(-9999), timedelta(9999))),
}
BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def holding(kind):
    class Row(State):
        group: int = 0
        value: kind | None = None

    class Put(Command):
        group: int
        value: object

    class Stored(Event):
        group: int
        value: kind | None

    def decide(state, command: Put, ctx):
        return [Stored(command.group, command.value)]

    def evolve(state, event: Stored):
        return Row(event.group, event.value)

    return Machine("row", Row, decide, evolve, index=("group", "value")), Put


def rank(value):
    return (0,) if value is None else (1, getattr(value, "value", value))


def satisfies(value, wanted):
    if not isinstance(wanted, Range):
        return value in wanted if isinstance(wanted, list) else value == wanted
    bounds = [(test, getattr(wanted, name)) for name, test in BOUNDS.items()]
    return value is not None and all(
        test(rank(value), rank(it)) for test, it in bounds if it is not None
    )


def conditions(values):
    bounds = st.dictionaries(st.sampled_from(list(BOUNDS)), values, max_size=2)
    return values | st.lists(values, max_size=3) | bounds.map(lambda it: Range(**it))


def pages(engine, machine, **query):
    found = [engine.find(machine, **query)]
    while found[-1].next is not None:
        found.append(engine.find(machine, after=found[-1].next, **query))
    return found


@pytest.mark.parametrize("name", KINDS)
def test_find_agrees_with_a_filter_and_a_sort(location, name, monkeypatch):
    monkeypatch.setattr(search, "_MOST_SORTED", 8)
    monkeypatch.setattr(search, "_MOST_MERGED", 2)
    (machine, put), known = holding(KINDS[name][0]), {}

    @settings(
        max_examples=25, deadline=None, suppress_health_check=list(HealthCheck), database=None
    )
    @given(st.data())
    def check(data):
        values = KINDS[name][1] | st.none()
        for _ in range(2):
            row = st.builds(put, st.integers(0, 2), values)
            for key, it in data.draw(st.dictionaries(TEXT.filter(bool), row, max_size=3)).items():
                known[key] = engine.send(machine, key, it).state
            if data.draw(st.booleans()):
                saved(engine)
        seen, picks = [it.value for it in known.values()] or [None], st.integers(0, 999)
        either = {
            "group": conditions(st.integers(0, 2)),
            "value": conditions(values | picks.map(lambda n: seen[n % len(seen)])),
        }
        where = data.draw(st.fixed_dictionaries({}, optional=either))
        by, sign = data.draw(st.tuples(*map(st.sampled_from, [["key", *either], ["", "-"]])))
        expected = sorted(
            (
                (key, it)
                for key, it in known.items()
                if all(satisfies(getattr(it, field), wanted) for field, wanted in where.items())
            ),
            key=lambda it: (rank(getattr(it[1], by, None)), it[0]),
            reverse=bool(sign),
        )
        limit = data.draw(st.integers(3, 12))
        found = pages(engine, machine, where=where, order_by=sign + by, limit=limit, count=True)
        assert [it for page in found for it in page.states.items()] == expected
        assert {page.count for page in found} == {len(expected)}
        assert all(len(page.states) == limit for page in found[:-1])

    with open_engine(location, [machine]) as engine:
        check()


def test_a_cursor_stays_valid_under_writes_and_in_another_engine(front, location):
    async def scenario():
        query, seen = {"where": {"phase": "open"}, "order_by": "rank", "limit": 100}, []
        async with front.open(location, [ticket], **SMALL) as engine:
            await front.call(engine.send_all(openings(300)))
            page = await front.call(engine.find(ticket, **query))
            seen += page.states
            changes = [Send(ticket, key, Close()) for key in ("t5", "t150")]
            changes += [Send(ticket, "early", Open("", -1)), Send(ticket, "late", Open("", 999))]
            await front.call(engine.send_all(changes))
            assert await front.call(engine.erase(ticket, "t99"))
        async with front.open(location, [ticket], **SMALL) as engine:
            while page.next is not None:
                page = await front.call(engine.find(ticket, after=page.next, **query))
                seen += page.states
        assert seen == [*(f"t{n}" for n in range(300) if n != 150), "late"] and page.count is None

    front.run(scenario)


def test_long_keys_and_texts_are_told_apart(location):
    machine, texts = tickets(index=("email",)), ["😀" * 1000 + it for it in "abc"]
    with open_engine(location, [machine]) as engine:
        engine.send_all([Send(machine, it, Open(it * 5)) for it in texts])
        saved(engine)
        assert list(engine.find(machine, where={"email": texts[1] * 5}).states) == [texts[1]]
        found = pages(engine, machine, order_by="email", limit=1)
        assert sorted(key for it in found for key in it.states) == texts
        only = engine.find(machine, limit=0, count=True)
        assert (only.states, only.next, only.count) == ({}, None, 3)


@pytest.mark.parametrize("count", [20, 1200])
def test_an_index_that_is_added_later_fills_itself(location, count):
    with open_engine(location, [plain := tickets(index=())], **SMALL) as engine:
        engine.send_all(openings(count, plain))
        assert engine.find(plain, count=True).count == count
    with open_engine(location, [indexed := tickets(index=("email",))], **SMALL) as engine:
        assert list(engine.find(indexed, where={"email": address(17)}).states) == ["t17"]


class Place(State):
    town: str = ""


class Parcel(State):
    to: Place | None = None
    tags: tuple[str, ...] = ()

    @property
    def first(self) -> str | Decimal:
        return self.tags[0]


class Label(Command):
    parcel: Parcel


class Labelled(Event):
    parcel: Parcel


def label(state, command: Label, ctx):
    return [Labelled(command.parcel)]


def labelled(state, event: Labelled):
    return event.parcel


def test_nested_fields_and_properties_are_indexed_and_one_that_fails_is_none(tmp_path):
    machine = Machine("parcel", Parcel, label, labelled, index=("to.town", "first"))
    with open_engine(tmp_path, [machine]) as engine:
        engine.send(machine, "a", Label(Parcel(Place("Oslo"), ("x",))))
        engine.send(machine, "b", Label(Parcel()))
        for field, value, key in [
            ("to.town", "Oslo", "a"),
            ("to.town", None, "b"),
            ("first", "x", "a"),
            ("first", None, "b"),
        ]:
            assert list(engine.find(machine, where={field: value}).states) == [key]
            saved(engine)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"index": "tags"}, "takes a tuple"),
        ({"index": ("tag",)}, "no such field"),
        ({"index": ("tags",)}, "index a property"),
        ({"index": ("first", "first")}, "twice"),
        ({"retain": timedelta(1)}, "needs final="),
        ({"retain": 5, "final": bool}, "takes a timedelta"),
        ({"final": True}, "plain function"),
        ({"final": lambda state: state.tags[0]}, "fails on the initial state"),
        ({"remember_ids": timedelta(-1)}, "takes a timedelta"),
    ],
)
def test_a_wrong_definition_is_refused(options, words):
    with pytest.raises(DefinitionError, match=words):
        Machine("parcel", Parcel, label, labelled, **options)


def test_a_wrong_query_says_what_is_wrong(tmp_path):
    machine = tickets(index=("phase", "rank"))
    with open_engine(tmp_path, [machine]) as engine:
        engine.send_all(openings(2, machine))
        cursor = engine.find(machine, limit=1).next
        for query, words in [
            ({"where": {"email": "x"}}, "'email' is not indexed: .* only phase, rank"),
            ({"order_by": "-email"}, "'email' is not indexed"),
            ({"where": "phase"}, "takes a dict"),
            ({"order_by": ["rank"]}, "one field"),
            ({"where": {"rank": "1"}}, "rank can't be compared"),
            ({"where": {"rank": (1, 2)}}, "not a tuple"),
            ({"where": {"rank": set(range(1001))}}, "at most 1,000"),
            ({"where": {"phase": Range(above="x" * 129)}}, "at most 128"),
            ({"limit": -1}, "whole number"),
            ({"limit": 10_001}, "at most 10,000"),
            ({"after": "t0"}, "`next` of a page"),
            ({"after": 5}, "`next` of a page"),
            ({"after": "WyJrZXkiLCIiLCJcdTAwMDAiXQ=="}, "`next` of a page"),
            ({"after": cursor, "order_by": "rank"}, "in the order of key"),
        ]:
            with pytest.raises((UsageError, LimitExceeded), match=words):
                engine.find(machine, **query)
        with pytest.raises(UsageError, match="not one of the machines"):
            engine.find(ticket)


class Care(enum.Flag):
    COLD = 1
    DRY = 2


class Crate(State):
    notes: int = 0

    @property
    def care(self) -> Care | None:
        return Care(self.notes)


def test_a_flag_is_found_by_its_value(tmp_path):
    def decide(state, command: Note, ctx):
        return [Noted()]

    def evolve(state, event: Noted):
        return Crate(state.notes + 1)

    crate = Machine("crate", Crate, decide, evolve, index=("care",))
    with open_engine(tmp_path, [crate]) as engine:
        engine.send_all([Send(crate, key, Note()) for key in "abbccc"])
        assert list(engine.find(crate, where={"care": Care.COLD}).states) == ["a"]
        assert list(engine.find(crate, where={"care": Care.COLD | Care.DRY}).states) == ["c"]
