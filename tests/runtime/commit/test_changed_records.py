"""An edit of a class within an event never gives stored JSON another meaning."""

import dataclasses
import enum
from collections import Counter, defaultdict
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

import attrs
import msgspec
import pytest

from durafold import (
    DefinitionError,
    Event,
    Machine,
    State,
    Stranded,
    UnstorableEvent,
    Upcaster,
    replace,
)
from durafold.blocking import open_engine
from tests.support.values import LISBON, Built, Put, define, holding_in_state, portrait

T = TypeVar("T")


def keeping(kind, version=1, convert=lambda fields: fields):
    """A machine whose state has the values of all its events."""
    held = define(Event, "Held", [("value", kind)], version)
    kept = define(State, "Kept", [("values", tuple[kind, ...], ())], version)

    def decide(state, command: Put, ctx):
        return [held(command.value)]

    def evolve(state, event: held):
        return kept((*state.values, event.value))

    def convert_all(fields):
        return {"values": [convert({"value": it})["value"] for it in fields["values"]]}

    upcasters = [Upcaster(held, 1, convert), Upcaster(kept, 1, convert_all)]
    return Machine("keeper", kept, decide, evolve, upcasters=upcasters if version > 1 else [])


def put(folder, machine, value, key="k", compact=False):
    with open_engine(folder, [machine], rollback_after=0) as engine:
        values = engine.send(machine, key, Put(value)).state.values
        if compact:
            engine.compact()
    return values


def attrs_class(name, fields):
    attributes = {it[0]: attrs.field(type=it[1], default=it[2]) for it in fields}
    return attrs.make_class(name, attributes)


def set_by_the_class(name, fields):
    late = [(it[0], it[1], dataclasses.field(default=it[2], init=False)) for it in fields[1:]]
    return dataclasses.make_dataclass(name, [fields[0], *late])


COMPACT = pytest.mark.parametrize("compact", [False, True], ids=["events", "base"])
NET = ("net", int, 0)


@COMPACT
@pytest.mark.parametrize("version", [1, 2], ids=["same version", "upcast"])
@pytest.mark.parametrize(
    "make", [dataclasses.make_dataclass, set_by_the_class, attrs_class, msgspec.defstruct]
)
def test_a_changed_default_within_an_event_changes_no_history(tmp_path, make, version, compact):
    first, second = make("Line", [NET]), make("Line", [NET, ("vat", int, 19)])
    third = make("Line", [NET, ("vat", int, 21)])
    put(tmp_path, keeping(first), first(1), compact=compact)
    put(tmp_path, keeping(second), second(2), compact=compact)
    put(tmp_path, keeping(third, version), third(3), compact=compact)
    lines = put(tmp_path, keeping(third, version), third(4))
    assert [(it.net, it.vat) for it in lines] == [(1, 19), (2, 19), (3, 21), (4, 21)]


NOON = datetime(2027, 3, 1, 12, tzinfo=LISBON)
LOOK_ALIKES = pytest.mark.parametrize(
    ("kind", "first", "later"),
    [
        (dict[str, int], lambda: Counter(), dict),
        (dict[str, list[int]], lambda: defaultdict(list), lambda: {"a": []}),
        (datetime, lambda: NOON, lambda: datetime(2028, 1, 1)),
    ],
    ids=["Counter", "defaultdict", "zone"],
)


def with_extra(kind, factory):
    return ("extra", kind, msgspec.field(default_factory=factory))


@LOOK_ALIKES
@pytest.mark.parametrize("array_like", [False, True])
def test_a_first_default_keeps_its_class_and_its_zone(tmp_path, kind, first, later, array_like):
    old, new, newer = (
        msgspec.defstruct("Line", [NET, *extra], array_like=array_like)
        for extra in ([], [with_extra(kind, first)], [with_extra(kind, later)])
    )
    put(tmp_path, keeping(old), old(1))
    put(tmp_path, keeping(new), new(2))
    assert put(tmp_path, keeping(old), old(3)) == (old(1), old(2), old(3))
    extras = [it.extra for it in put(tmp_path, keeping(newer), newer(4))]
    assert portrait(extras) == portrait([first(), first(), first(), later()])


@LOOK_ALIKES
def test_an_upcaster_is_given_a_first_default_with_its_class_and_its_zone(
    tmp_path, kind, first, later
):
    def machine(*extra, version=1):
        state = define(State, "Kept", [NET, *extra], version)

        def decide(_, command: Put, ctx):
            return [Built()]

        def evolve(before, event: Built):
            return replace(before, net=1)

        upcasters = [Upcaster(state, 1, lambda fields: fields)] if version > 1 else []
        return Machine("keeper", state, decide, evolve, upcasters=upcasters)

    with open_engine(tmp_path, [old := machine()]) as engine:
        engine.send(old, "k", Put())
        engine.compact()
    with open_engine(tmp_path, [machine(with_extra(kind, first))]):
        pass
    with open_engine(tmp_path, [new := machine(with_extra(kind, later), version=2)]) as engine:
        assert portrait(engine.state(new, "k").extra) == portrait(first())


def named_tuple(*names):
    return NamedTuple("Price", [(it, int) for it in names])


def array(*names):
    return msgspec.defstruct("Price", [(it, int, 0) for it in names], array_like=True)


@COMPACT
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (named_tuple("net", "tax")(100, 19), named_tuple("tax", "net")(19, 100)),
        (array("net", "tax")(100, 19), array("net", "discount", "tax")(100, 0, 19)),
        (enum.Enum("Price", "net tax").tax, enum.Enum("Price", "net discount tax").tax),
        (enum.Enum("Price", "net tax duty").tax, enum.Enum("Price", "net duty").duty),
        (enum.Flag("Price", "net tax").tax, enum.Flag("Price", "tax net").tax),
    ],
    ids=["swapped fields", "inserted field", "inserted member", "removed member", "swapped flags"],
)
def test_a_value_is_never_read_or_stored_as_its_neighbour(tmp_path, old, new, compact):
    put(tmp_path, keeping(type(old)), old, compact=compact)
    with pytest.raises(Stranded, match=r"Price\.\w+ would be stored as Price\.\w+ was.*version=2"):
        put(tmp_path, keeping(type(new)), new)
    with pytest.raises(UnstorableEvent, match=r"Held has changed: Price\..*Upcaster"):
        put(tmp_path, keeping(type(new)), new, key="another")
    mended = keeping(type(new), 2, lambda _: {"value": msgspec.to_builtins(new)})
    assert put(tmp_path, mended, new) == (new, new)


def test_a_field_that_was_refused_in_the_middle_can_be_moved_to_the_end(tmp_path):
    old, wrong = array("net", "tax"), array("net", "discount", "tax")
    right = array("net", "tax", "discount")
    put(tmp_path, keeping(old), old(100, 19))
    with pytest.raises(Stranded):
        put(tmp_path, keeping(wrong), wrong())
    assert put(tmp_path, keeping(right), right(1, 2, 3)) == (right(100, 19, 0), right(1, 2, 3))


def test_a_member_may_be_renamed_and_one_with_its_own_value_added_anywhere(tmp_path):
    old = enum.Enum("Status", {"new": 1, "paid": 2})
    new = enum.Enum("Status", {"new": 1, "held": 3, "settled": 2})
    put(tmp_path, keeping(old), old.paid)
    assert put(tmp_path, keeping(new), new.held) == (new.settled, new.held)
    assert put(tmp_path, keeping(new), new.new) == (new.settled, new.held, new.new)


class Boxed(msgspec.Struct, Generic[T], frozen=True):
    content: T


def test_a_state_holds_a_generic_struct(tmp_path):
    put(tmp_path, machine := keeping(Boxed[int]), Boxed(1), compact=True)
    assert put(tmp_path, machine, Boxed(2)) == (Boxed(1), Boxed(2))


def test_a_field_annotated_as_a_counter_is_told_the_annotation_that_keeps_one():
    with pytest.raises(DefinitionError, match=r"Holder\.value .* annotate it as dict"):
        holding_in_state(Counter[str], lambda it: it)
