"""The commands that might matter in a state, where no world says which are sent.

A report names what it is about, such as a generation or an id, and `decide` drops one that names
anything else. So a field is tried first with what the state and its pending effects hold under the
same name, then with what they hold of the same type, and then with samples.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import inspect as info

from durafold.core import shapes
from durafold.core.values import Command
from durafold.testing import samples
from durafold.testing.canonical import field_names, is_time

_MOST_NAMESAKES = 2
_MOST_STRANGERS = 3
_DEEPEST = 8

_SCALARS: dict[type, type] = {info.IntType: int, info.FloatType: float, info.StrType: str}


class Clues:
    """The values within a state and its effects."""

    def __init__(self, wholes: Iterable[object], now: float) -> None:
        self.now = now
        self.by_name: dict[str, list[Any]] = {}
        self.by_type: dict[type, list[Any]] = {}
        for whole in wholes:
            self._gather("", whole, 0)

    def _gather(self, name: str, value: Any, depth: int) -> None:
        if value is None or depth > _DEEPEST:
            return
        for some in (
            self.by_name.setdefault(name, []),
            self.by_type.setdefault(type(value), []),
        ):
            if value != "" and value not in some:
                some.append(value)
        if isinstance(value, (str, int, float)):
            return
        if (names := field_names(value)) is not None:
            for field in names:
                self._gather(field, getattr(value, field), depth + 1)
        elif isinstance(value, (tuple, list, set, frozenset, Mapping)):
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            for item in sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items:
                self._gather(name, item, depth + 1)


def guesses(cls: type, clues: Clues) -> list[Command]:
    """None at all if no value of some field can be made."""
    return _records(_plan(cls), clues)


class _Field:
    """What is worked out once about a field."""

    def __init__(self, field: info.Field, within: tuple[type, ...]) -> None:
        self.name = field.name
        self.samples = samples.of_field(field, within)
        self.required = field.required
        self.members = shapes.members(field.type)
        records = [it for it in self.members if isinstance(it, samples.RECORDS)]
        self.types = [
            *(_SCALARS[type(it)] for it in self.members if type(it) in _SCALARS),
            *(it.cls for it in records),
        ]
        self.plans = [_Plan(it, within) for it in records if it.cls not in within]


class _Plan:
    def __init__(self, node: Any, within: tuple[type, ...] = ()) -> None:
        self.cls = node.cls
        self.fields = [_Field(field, (*within, node.cls)) for field in node.fields]


@functools.cache
def _plan(cls: type) -> _Plan | None:
    try:
        return _Plan(shapes.type_of(cls))
    except Exception:  # A command is never stored, so its fields may be of any type.
        return None


def _records(plan: _Plan | None, clues: Clues) -> list[Any]:
    if plan is None:
        return []
    columns = [_values(field, clues) for field in plan.fields]
    if not all(columns):
        return []
    names = [field.name for field in plan.fields]
    rows = samples.combine(columns)
    built = (samples.build(plan.cls, dict(zip(names, row, strict=True))) for row in rows)
    return [it for it in built if it is not None]


def _values(field: _Field, clues: Clues) -> list[Any]:
    if not field.types:
        return field.samples
    found = [it for it in clues.by_name.get(field.name, ()) if type(it) in field.types]
    found = found[:_MOST_NAMESAKES]
    if found and type(found[0]) is int:
        found.append(found[0] + 1)
    plain = field.samples
    if found and field.required and len(field.members) == 1:
        plain = [it for it in plain if it not in found][:1]
    if str in field.types and field.required and len(field.members) == 1:
        plain = [*plain, ""]  # It often stands for "none".
    if not found:
        for kind in field.types:
            strangers = clues.by_type.get(kind, [])
            if kind is float:
                strangers = [clues.now, *(it for it in strangers if not is_time(it))]
            found += strangers[:_MOST_STRANGERS]
        for plan in field.plans:
            if any(it.name in clues.by_name for it in plan.fields):
                found += _records(plan, clues)[:_MOST_NAMESAKES]
    values: list[Any] = []
    for value in found + plain if field.required else plain[:1] + found + plain[1:]:
        if value not in values:
            values.append(value)
    return values
