"""Random types with values of them, and a judge of sameness that owes nothing to durafold's."""

import dataclasses
import enum
import itertools
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
from hypothesis import strategies as st

from durafold import Command, Event, Machine, State

LISBON = ZoneInfo("Europe/Lisbon")


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    ONE = 1


class Text(str):
    pass


Pair = namedtuple("Pair", "a b")


def portrait(value, seen=None):
    """Text that differs wherever a program could tell two values apart. With `seen`, a dict, that
    includes which of their parts are one object."""
    kind = type(value)
    if seen is not None and isinstance(value, (list, dict, set, deque, bytearray)):
        if id(value) in seen:
            return f"<part {list(seen).index(id(value))} again>"
        seen[id(value)] = value
    if isinstance(value, (set, frozenset)):
        parts = sorted(portrait(it, seen) for it in value)
    elif isinstance(value, dict):
        parts = [f"{portrait(key)}: {portrait(it, seen)}" for key, it in value.items()]
        parts.append(getattr(getattr(value, "default_factory", None), "__name__", ""))
    elif isinstance(value, (list, tuple, deque)):
        parts = [*(portrait(it, seen) for it in value), str(getattr(value, "maxlen", ""))]
    elif isinstance(value, msgspec.Struct):
        parts = [portrait(it, seen) for it in msgspec.structs.astuple(value)]
    elif dataclasses.is_dataclass(value) or attrs.has(kind):
        parts = [f"{name}={portrait(it, seen)}" for name, it in sorted(vars(value).items())]
    else:
        parts = [repr(value)]
    return f"{kind.__name__}({', '.join(parts)})"


_ZONES = st.sampled_from(
    [
        None,
        UTC,
        LISBON,
        ZoneInfo("UTC"),
        ZoneInfo("Australia/Lord_Howe"),
        timezone(timedelta(hours=-3)),
        timezone(timedelta(hours=1), "CET"),
        timezone(timedelta(seconds=3601)),
    ]
)
_MOMENTS = st.datetimes(datetime(1800, 1, 1), datetime(2200, 1, 1), timezones=_ZONES)
_TEXT = st.text(max_size=3) | st.sampled_from(["$exact", '"$exact":', "$replay"])
_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | _FLOATS | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)
_KEYS = [
    (str, _TEXT),
    (int, st.integers()),
    (datetime, _MOMENTS),
    (UUID, st.uuids()),
    (Colour, st.just(Colour.RED)),
    (Decimal, st.decimals(allow_nan=False)),
]
_LEAVES = [
    *_KEYS,
    (bool, st.booleans()),
    (float, _FLOATS),
    (bytes, st.binary(max_size=3)),
    (date, st.dates()),
    (time, st.times(timezones=_ZONES)),
    (timedelta, st.timedeltas()),
    (Level, st.just(Level.ONE)),
    (int | float | None, st.sampled_from([1, 1.0, -0.0, None])),
    (Any, _JSON),
]
STRAYS = st.sampled_from(
    [
        *(1, 1.0, True, -0.0, 2**53 + 1, float("nan"), float("-inf"), None, "red", "\ud800"),
        *(Decimal("1.0"), Decimal("NaN"), Colour.RED, Level.ONE, Text("a"), b"a", Pair(1, 2)),
        *((), (1,), frozenset([1]), datetime(2027, 10, 31, 1, 30, tzinfo=LISBON, fold=1)),
    ]
) | st.sampled_from(
    [
        *(list, set, dict, Counter, lambda: [[1]] * 2, lambda: {1: 2}, lambda: deque([1], 2)),
        *(lambda: defaultdict(lambda: 0), lambda: bytearray(b"a")),
    ]
).map(lambda make: make())
_numbers = itertools.count()


def _records(one, other):
    name, fields = f"Part{next(_numbers)}", [("a", one), ("b", other)]
    attributes = {name: attrs.field(type=kind) for name, kind in fields}
    return st.sampled_from(
        [
            lambda: msgspec.defstruct(name, fields),
            lambda: msgspec.defstruct(name, fields, frozen=True, tag=True, rename="upper"),
            lambda: msgspec.defstruct(name, fields, array_like=True, tag=True),
            lambda: dataclasses.make_dataclass(name, fields),
            lambda: attrs.make_class(name, attributes),
            lambda: NamedTuple(name, fields),
            lambda: TypedDict(name, dict(fields)),
        ]
    ).map(lambda make: make())


def _reordered(items):
    ordered = OrderedDict(items)
    for key in list(ordered)[:1]:
        ordered.move_to_end(key)
    return ordered


@st.composite
def _types(draw, strays, depth):
    """An annotation, and a strategy for what is put where it stands."""
    shape = draw(st.sampled_from(["leaf", "list", "tuple", "set", "dict", "record", "optional"]))
    if shape == "leaf" or not depth:
        kind, values = draw(st.sampled_from(_LEAVES))
    elif shape == "set":
        kind, values = draw(st.sampled_from(_KEYS))
        kind, values = frozenset[kind], st.frozensets(values, max_size=3)
    else:
        kind, values = draw(_types(strays, depth - 1))
        if shape == "list":
            kind, values = list[kind], st.lists(values, max_size=3)
        elif shape == "tuple":
            kind, values = tuple[kind, ...], st.lists(values, max_size=3).map(tuple)
        elif shape == "optional":
            kind, values = kind | None, values | st.none()
        elif shape == "dict":
            key, keys = draw(st.sampled_from(_KEYS))
            makers = st.sampled_from([dict, Counter, _reordered, lambda it: defaultdict(list, it)])
            items = st.dictionaries(keys, values, max_size=3)
            kind, values = dict[key, kind], st.builds(lambda make, it: make(it), makers, items)
        else:
            other, others = draw(_types(strays, depth - 1))
            kind = draw(_records(kind, other))
            values = st.builds(lambda a, b, cls=kind: cls(a=a, b=b), values, others)
    if strays:
        values = st.sampled_from([values, values, values, STRAYS]).flatmap(lambda it: it)
    return kind, values


@st.composite
def typed_values(draw, strays=False):
    """With `strays`, some parts of the value are not what the annotation says."""
    kind, values = draw(_types(strays, 3))
    return kind, draw(values)


def define(base, title, fields, version=1, **namespace):
    """Each field is a name, a type and perhaps a default."""
    namespace["__annotations__"] = {name: kind for name, kind, *_ in fields}
    namespace |= {name: default[0] for name, _, *default in fields if default}
    return type(base)(title, (base,), namespace, version=version)


class Put(Command):
    value: Any = None


def holding_in_events(kind):
    """A machine whose event has the command's value, in a field of that type."""
    held = define(Event, "Held", [("value", kind)])

    def decide(state, command: Put, ctx):
        return [held(command.value)]

    def evolve(state, event: held):
        return state

    return Machine("holder", State, decide, evolve)


class Built(Event):
    pass


def holding_in_state(kind, build, **options):
    """A machine whose `evolve` puts `build(the value so far)` in a field of that type."""
    holder = define(State, "Holder", [("value", kind | None, None)])

    def decide(state, command: Put, ctx):
        return [Built()]

    def evolve(state, event: Built):
        return holder(build(state.value))

    return Machine("holder", holder, decide, evolve, **options)
