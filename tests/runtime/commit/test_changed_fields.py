"""Today's classes never drop a stored field, and never make up one that was not stored."""

import dataclasses
import datetime
import functools
import itertools
import os
import time
import uuid
from collections import Counter, defaultdict
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict

import attrs
import msgspec
import pytest

from durafold import DefinitionError, Event, Machine, State, Stranded, Upcaster
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import VirtualHost, simulated
from tests.support.values import (
    LISBON,
    Built,
    Put,
    define,
    holding_in_events,
    holding_in_state,
    portrait,
)

RECORDS = {
    "struct": lambda field: msgspec.defstruct("Price", [(field, int, 0)]),
    "tagged": lambda field: msgspec.defstruct("Price", [(field, int, 0)], tag=True),
    "dataclass": lambda field: dataclasses.make_dataclass("Price", [(field, int, 0)]),
    "attrs": lambda field: attrs.make_class("Price", {field: attrs.field(type=int, default=0)}),
    "TypedDict": lambda field: TypedDict("Price", {field: int}, total=False),
}
PLACES = {
    "Held.value": (lambda cls: cls | None, lambda it: it),
    "Held.value['a'][0]": (lambda cls: dict[str, list[cls]], lambda it: {"a": [it]}),
    "Held.value[1]": (lambda cls: tuple[int, cls], lambda it: (1, it)),
}
NOON = datetime.datetime(2027, 3, 1, 12, tzinfo=LISBON)


async def stored_by(machine, value=None, compact=False):
    async with simulated(drive := Drive(), [machine]) as engine:
        await engine.send(machine, "k", Put(value))
        if compact:
            await engine.compact()
    return drive


async def first_event(drive, machine):
    async with simulated(drive, [machine]) as engine:
        return (await anext(engine.subscribe())).event


async def state_in(drive, machine):
    async with simulated(drive, [machine]) as engine:
        return engine.state(machine, "k")


async def refusal(reading):
    try:
        await reading
    except* Stranded as group:
        said = str(group.exceptions[0])
    return said


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("record", RECORDS)
async def test_a_renamed_field_at_any_depth_is_refused_in_an_event_and_in_a_base(record, place):
    (annotate, put), old, new = PLACES[place], RECORDS[record]("amount"), RECORDS[record]("cents")
    drive = await stored_by(holding_in_events(annotate(old)), put(old(amount=42)))
    said = await refusal(state_in(drive, holding_in_events(annotate(new))))
    assert f"{place} was stored with the unknown field `amount`. Give Held version=2" in said
    before = holding_in_state(annotate(old), lambda _: put(old(amount=42)))
    drive = await stored_by(before, compact=True)
    said = await refusal(state_in(drive, holding_in_state(annotate(new), lambda it: it)))
    assert "unknown field `amount`" in said


async def test_a_field_removed_from_a_struct_that_is_stored_as_an_array_is_refused():
    old = msgspec.defstruct("Price", [("cents", int), ("tax", int)], array_like=True)
    new = msgspec.defstruct("Price", [("cents", int)], array_like=True)
    drive = await stored_by(holding_in_events(old), old(42, 7))
    assert "2 stored items" in await refusal(state_in(drive, holding_in_events(new)))


def reading(fields, convert=None, **namespace):
    """A later version of `holding_in_events`."""
    held = define(Event, "Held", fields, 2 if convert else 1, **namespace)

    def evolve(state, event: held):
        return state

    upcasters = [Upcaster(held, 1, convert)] if convert else []
    return Machine("holder", State, decide_nothing, evolve, upcasters=upcasters)


def decide_nothing(state, command: Put, ctx):
    return []


async def test_an_upcaster_must_rename_a_nested_field_too():
    old, new = RECORDS["dataclass"]("amount"), RECORDS["dataclass"]("cents")
    drive = await stored_by(holding_in_events(old), old(42))
    said = await refusal(state_in(drive, reading([("value", new)], lambda fields: fields)))
    assert "unknown field `amount`. Correct its upcaster" in said
    mended = reading([("value", new)], lambda it: {"value": {"cents": it["value"]["amount"]}})
    assert (await first_event(drive, mended)).value == new(42)


async def test_a_zone_and_a_counter_follow_their_field_through_an_upcaster():
    value = (NOON, Counter({NOON: 2}))
    kind = tuple[datetime.datetime, dict[datetime.datetime, int]]
    drive = await stored_by(holding_in_events(kind), value)

    def convert(fields):
        at, counts = fields["value"]
        return {"times": [at], "text": at, "counts": counts}

    fields = [("times", list[datetime.datetime]), ("text", str), ("counts", kind.__args__[1])]
    event = await first_event(drive, reading(fields, convert))
    assert portrait(msgspec.structs.astuple(event)) == portrait(
        ([NOON], "2027-03-01T12:00:00Z", value[1])
    )


async def test_a_zone_that_an_upcaster_gives_is_kept():
    def convert(fields):
        return {"at": datetime.datetime.fromisoformat(fields["value"]).replace(tzinfo=LISBON)}

    drive = await stored_by(holding_in_events(datetime.datetime), NOON.replace(tzinfo=None))
    event = await first_event(drive, reading([("at", datetime.datetime)], convert))
    assert repr(event.at) == repr(NOON)


@pytest.mark.parametrize("factory", [list, list], ids=["marked", "kept as events"])
async def test_a_base_stays_exact_through_an_upcaster_of_the_state(factory):
    def build(_):
        return defaultdict(factory, dict.fromkeys("ab", [float("inf"), 1]))  # noqa: RUF024

    class Later(State, version=2):
        moved: dict[str, list[float]] | None = None

    def evolve(state, event: Built):
        return Later(build(None))

    drive = await stored_by(holding_in_state(dict[str, list[float]], build), compact=True)
    upcaster = Upcaster(Later, 1, lambda fields: {"moved": fields["value"]})
    later = Machine("holder", Later, decide_nothing, evolve, upcasters=[upcaster])
    assert portrait((await state_in(drive, later)).moved, {}) == portrait(build(None), {})


async def test_a_zone_that_this_host_lacks_is_named():
    form = holding_in_events(datetime.datetime)._codec
    data = b'{"value":"2027-03-01T12:00:00Z","$exact":[[["value"],"zone",0,"Moon/Tycho"]]}'
    with pytest.raises(Exception, match="lacks the zone 'Moon/Tycho': install tzdata"):
        form.decode_event("Held", 1, data)


class Stamp(msgspec.Struct):
    ref: uuid.UUID = msgspec.field(default_factory=uuid.uuid4)


class Limits(msgspec.Struct):
    tags: list[str] = msgspec.field(default_factory=list)


class Size(NamedTuple):
    width: int = 1


NUMBERS, USUAL = itertools.count(), {"a": 1}
VARYING = {
    "uuid4": (uuid.UUID, uuid.uuid4),
    "today": (datetime.date, datetime.date.today),
    "this year": (int, lambda: datetime.datetime.now().year),
    "the day's number": (int, lambda: int(time.time() // 86400)),
    "pid": (int, os.getpid),
    "environment": (str, lambda: os.environ.get("HOME", "")),
    "counter": (int, functools.partial(next, NUMBERS)),
    "within a struct": (Stamp, Stamp),
}
CONSTANT = {
    "list": (list[int], list[int]),
    "literal": (list[str], lambda: ["a"]),
    "copy": (dict[str, int], USUAL.copy),
    "constant": (dict[str, int], lambda: dict(USUAL)),
    "decimal": (Decimal, lambda: Decimal("0.00")),
    "moment": (datetime.datetime, lambda: datetime.datetime(2000, 1, 1, tzinfo=LISBON)),
    "defaultdict": (dict[str, list[int]], functools.partial(defaultdict, list)),
    "struct": (Limits, Limits),
    "built struct": (Limits, lambda: Limits(tags=["a"])),
    "named tuple": (Size, Size),
}


@pytest.mark.parametrize("name", VARYING)
async def test_a_default_that_is_not_constant_never_invents_a_past(name):
    kind, factory = VARYING[name]
    drive = await stored_by(holding_in_events(int), 1)
    later = reading([("value", int), ("added", kind, msgspec.field(default_factory=factory))])
    assert "Held.added was not stored" in await refusal(state_in(drive, later))

    old = dataclasses.make_dataclass("Line", [])
    new = dataclasses.make_dataclass(
        "Line", [("added", kind, dataclasses.field(default_factory=factory))]
    )
    drive = await stored_by(holding_in_events(list[old]), [old()])
    later = holding_in_events(list[new])
    assert "Held.value[0].added was not stored" in await refusal(state_in(drive, later))
    assert (await first_event(await stored_by(later, value := [new()]), later)).value == value
    drive = await stored_by(holding_in_state(old, lambda _: old()), compact=True)
    said = await refusal(state_in(drive, holding_in_state(new, lambda it: it)))
    assert "Holder.value.added was not stored" in said


def with_state_default(kind, factory):
    fields = [("added", kind, msgspec.field(default_factory=factory))]

    def evolve(state, event: Built):
        return state

    state = define(State, "Holder", fields)
    return Machine("holder", state, decide_nothing, evolve)


@pytest.mark.parametrize("name", VARYING)
def test_an_initial_state_that_is_not_constant_is_refused(name):
    with pytest.raises(DefinitionError, match=r"the default of Holder\.added may differ"):
        with_state_default(*VARYING[name])


@pytest.mark.parametrize("name", CONSTANT)
async def test_a_constant_factory_fills_in_an_added_field(name):
    kind, factory = CONSTANT[name]
    drive = await stored_by(holding_in_events(int), 1)
    later = reading([("value", int), ("added", kind, msgspec.field(default_factory=factory))])
    assert portrait((await first_event(drive, later)).added) == portrait(factory())
    assert with_state_default(kind, factory).state().added == factory()


async def test_post_init_never_invents_a_past_either():
    def fill_in(self):
        msgspec.structs.force_setattr(self, "ref", self.ref or str(uuid.uuid4()))

    drive = await stored_by(holding_in_events(int), 1)
    later = reading([("value", int), ("ref", str, "")], __post_init__=fill_in)
    assert "Held.ref gets another value" in await refusal(state_in(drive, later))


async def test_a_state_from_the_table_is_more_than_equal():
    machine = holding_in_state(dict[str, Any], lambda _: Counter("a"))
    host = VirtualHost(SimulatedDisk(drive := Drive()))
    host.save_every = 10
    async with simulated(drive, [machine], host=host) as engine:
        await engine.send(machine, "k", Put())
    async with simulated(drive, [machine]) as engine:
        assert engine._view.fold.table(machine).seq == 1
        assert type(engine.state(machine, "k").value) is Counter
