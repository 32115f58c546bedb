"""What `find` is asked and what it answers."""

import base64
from collections.abc import Mapping, Sequence
from enum import Flag
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from durafold.core import limits
from durafold.core.errors import LimitExceeded, UsageError
from durafold.core.indexing import NOTHING, Field, spell
from durafold.core.machine import AnyMachine

S = TypeVar("S", covariant=True)

_NEXT = "\1"
"""A text with this after it is the first that sorts after that text."""


class Range(Struct, frozen=True, kw_only=True):
    """The values within the bounds that are given. None is in no range."""

    at_least: Any = None
    above: Any = None
    at_most: Any = None
    below: Any = None


class Page(Struct, Generic[S], frozen=True):
    """A part of what `find` has found."""

    states: Mapping[str, S]
    """By key, in the order that was asked for."""
    next: str | None
    """Give it as `after` for the page that follows. None if there is no more."""
    count: int | None = None
    """Of all that match, on any page, if that was asked for."""


class Between(NamedTuple):
    low: str
    high: str
    """The first that is too high."""


Place = tuple[str, str]
"""In a query's order: the spelled value that it goes by, and the spelled key."""


class Query(Struct, frozen=True):
    conditions: dict[int, frozenset[str] | Between]
    """By the field's position in the index."""
    order: int | None
    descending: bool
    limit: int
    after: Place | None
    counts: bool
    order_by: str

    def matches(self, fields: Sequence[str]) -> bool:
        return all(
            it.low <= fields[n] < it.high if isinstance(it, Between) else fields[n] in it
            for n, it in self.conditions.items()
        )

    def place(self, key: str, fields: Sequence[str]) -> Place:
        return "" if self.order is None else fields[self.order], key

    def is_ahead(self, place: Place) -> bool:
        return self.after is None or (place < self.after if self.descending else place > self.after)

    def cursor(self, place: Place) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode([self.order_by, *place])).decode()


def query_of(
    machine: AnyMachine,
    where: Mapping[str, object] | None,
    order_by: str | None,
    limit: int,
    after: str | None,
    count: bool,
) -> Query:
    if not isinstance(where, Mapping | None):
        raise UsageError('where takes a dict, such as {"phase": "open"}')
    if not isinstance(order_by, str | None):
        raise UsageError('order_by takes the name of one field, with "-" in front for descending')
    if type(limit) is not int or limit < 0:
        raise UsageError(f"limit must be a whole number, 0 or more, not {limit!r}")
    if limit > limits.PAGE_INSTANCES:
        raise LimitExceeded(
            f"a page has at most {limits.PAGE_INSTANCES:,} instances: go on with after=page.next"
        )
    conditions = {
        (n := position_of(machine, name)): _condition(machine._indexed[n], wanted)
        for name, wanted in (where or {}).items()
    }
    order_by = order_by or "key"
    name = order_by.removeprefix("-")
    order = None if name == "key" and name not in machine.index else position_of(machine, name)
    place = None if after is None else _place(after, order_by)
    return Query(conditions, order, name != order_by, limit, place, bool(count), order_by)


def position_of(machine: AnyMachine, name: str) -> int:
    if name not in machine.index:
        has = f"only {', '.join(machine.index)}" if machine.index else "no field"
        raise UsageError(
            f"{name!r} is not indexed: machine {machine.name} indexes {has}. Add it to index="
        )
    return machine.index.index(name)


def _condition(field: Field, wanted: object) -> frozenset[str] | Between:
    if isinstance(wanted, tuple):
        raise UsageError(f"for {field.name}, give a set of values or a Range, not a tuple")
    if isinstance(wanted, (set, frozenset, list)):
        if len(wanted) > limits.SET_VALUES:
            raise LimitExceeded(f"a set in where has at most {limits.SET_VALUES:,} values")
        return frozenset(_spelled(field, it) for it in wanted)
    if not isinstance(wanted, Range):
        return frozenset([_spelled(field, wanted)])
    lows, highs = [NOTHING + _NEXT], ["~"]
    for bound, bounds, suffix in (
        (wanted.at_least, lows, ""),
        (wanted.above, lows, _NEXT),
        (wanted.at_most, highs, _NEXT),
        (wanted.below, highs, ""),
    ):
        if isinstance(bound, str) and len(bound) > limits.SORTED_CHARACTERS:
            raise LimitExceeded(
                f"a bound of a Range has at most {limits.SORTED_CHARACTERS} characters"
            )
        if bound is not None:
            bounds.append((spelled := _spelled(field, bound)) + suffix)
            lows.append(spelled[0])
            highs.append("n5" if spelled[0] == "n" else "t")  # No NaN, and no other kind of value.
    return Between(max(lows), min(highs))


def _spelled(field: Field, value: object) -> str:
    if isinstance(value, Flag) and field.holds(type(value)):  # msgspec takes it for an int.
        return spell(value)
    try:
        return spell(msgspec.convert(value, field.type))
    except msgspec.ValidationError as error:
        raise UsageError(f"{field.name} can't be compared with that value: {error}") from None
    except TypeError:  # A property may have a union that msgspec can't tell apart.
        return spell(value)


def _place(after: str, order_by: str) -> Place:
    try:
        data = base64.urlsafe_b64decode(after)
        its_order, value, key = msgspec.json.decode(data, type=tuple[str, str, str])
        if "\0" in value + key:
            raise ValueError
    except (ValueError, TypeError):
        raise UsageError("after takes the `next` of a page, as it is") from None
    if its_order != order_by:
        raise UsageError(f"that cursor is of a page in the order of {its_order}, not {order_by}")
    return value, key
