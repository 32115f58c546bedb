"""Whether a copy of a value would behave as the value does.

`==` can't tell: it takes a Counter for a dict, 1 for 1.0 and one zone for another, and a class may
leave fields out of it.
"""

import dataclasses
import enum
import functools
import math
import reprlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from datetime import datetime, time, timezone
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from durafold.core import models

Path = tuple[Any, ...]
"""Of attribute names, and of indexes and keys, each in a list of its own."""

SCALARS = frozenset({type(None), bool, int, str, bytes})
_MUTABLE = (list, dict, set, deque, bytearray)
_MISSING = object()


class Difference(NamedTuple):
    path: Path
    given: Any
    again: Any
    is_private: bool = False
    """Whether it is within a private attribute of a model."""


def spell_path(root: str, path: Path) -> str:
    """Such as `Placed.lines[2].price`."""
    steps = (f".{it}" if isinstance(it, str) else f"[{reprlib.repr(it[0])}]" for it in path)
    return root + "".join(steps)


@functools.lru_cache(maxsize=4096)
def attributes(cls: type) -> tuple[str, ...] | None:
    """The fields of a struct, a dataclass, an attrs class or a model. None for any other class."""
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_fields__
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return tuple(models.fields_of(cls)) if models.is_model(cls) else None


def is_mutable(value: Any) -> bool:
    """Whether it can be changed in place, so that it matters who else holds it."""
    if isinstance(value, msgspec.Struct):
        return not value.__struct_config__.frozen
    if parameters := getattr(type(value), "__dataclass_params__", None):
        return not parameters.frozen
    if hasattr(type(value), "__attrs_attrs__"):
        return type(value).__setattr__.__name__ != "_frozen_setattrs"
    if hasattr(type(value), "__pydantic_fields_set__"):
        return not models.is_frozen(type(value))
    return isinstance(value, _MUTABLE)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that an effect holds."""
    if isinstance(value, (tuple, frozenset, list, set)):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, [index]))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, [key]))
    elif (names := attributes(value.__class__)) is not None:
        for name in models.contents(value) if models.is_model(type(value)) else names:
            yield from leaves(getattr(value, name, None), (*path, name))
    else:
        yield path, value


def difference(given: Any, again: Any, as_event: bool = False) -> Difference | None:
    """The first place where `again` is not `given` over again.

    An event reaches `evolve` only as it is read back, so nothing can depend on what it shares. Its
    whole numbers may take the annotated type, and any fixed offset may become a `timezone`.
    """
    return _Comparison(as_event).of(given, again)


class _Comparison:
    def __init__(self, as_event: bool) -> None:
        self._as_event = as_event
        self._copies: dict[int, Any] = {}
        self._taken: dict[int, Any] = {}
        """The other way round. Between them they keep both alive, so that no id is used twice."""

    def of(self, given: Any, again: Any) -> Difference | None:
        kind = type(given)
        if kind is not type(again):
            widened = self._as_event and kind is int and type(again) in (float, Decimal)
            same = widened and given == again
        elif kind in SCALARS:
            same = given == again
        elif kind is float:
            same = given == again or (given != given and again != again)
            same = same and math.copysign(1, given) == math.copysign(1, again)
        elif kind is Decimal:
            same = given.as_tuple() == again.as_tuple()
        elif kind is datetime or kind is time:
            same = self._same_moment(given, again)
        elif isinstance(given, enum.Enum):
            same = given is again
        elif self._as_event or not is_mutable(given):
            return self._within(given, again)
        elif id(given) in self._copies or id(again) in self._taken:
            same = self._copies.get(id(given)) is again
        else:
            self._copies[id(given)] = again
            self._taken[id(again)] = given
            return self._within(given, again)
        return None if same else Difference((), given, again)

    def _within(self, given: Any, again: Any) -> Difference | None:
        whole = Difference((), given, again)
        if (names := attributes(given.__class__)) is not None:
            for name in (*names, *_other_attributes(given, again, names)):
                one, other = getattr(given, name, _MISSING), getattr(again, name, _MISSING)
                if found := self.of(one, other):
                    return found._replace(path=(name, *found.path))
            if hasattr(type(given), "__pydantic_fields_set__"):
                ours, theirs = models.hidden(given), models.hidden(again)
                for name in ours | theirs:
                    if found := self.of(ours.get(name, _MISSING), theirs.get(name, _MISSING)):
                        return found._replace(path=(name, *found.path), is_private=name[0] == "_")
        elif isinstance(given, (list, tuple, deque)):
            if len(given) != len(again) or _settings(given) != _settings(again):
                return whole
            for index, (one, other) in enumerate(zip(given, again, strict=True)):
                if found := self.of(one, other):
                    return found._replace(path=([index], *found.path))
        elif isinstance(given, dict):
            if len(given) != len(again) or _settings(given) != _settings(again):
                return whole
            for (key, one), (its_key, other) in zip(given.items(), again.items(), strict=True):
                if self.of(key, its_key):
                    return whole
                if found := self.of(one, other):
                    return found._replace(path=([key], *found.path))
        elif isinstance(given, (set, frozenset)):
            members = {member: member for member in again}
            if len(given) != len(again) or any(
                self.of(member, members.get(member, _MISSING)) for member in given
            ):
                return whole
        elif given != again:
            return whole
        return None

    def _same_moment(self, given: Any, again: Any) -> bool:
        if given.replace(tzinfo=None) != again.replace(tzinfo=None) or given.fold != again.fold:
            return False
        zone, other = given.tzinfo, again.tzinfo
        if zone is other:
            return True
        if zone is None or other is None:
            return False
        if type(zone) is timezone and type(other) is timezone:
            return zone == other and zone.tzname(None) == other.tzname(None)
        if type(other) is timezone and type(zone).__module__ != "zoneinfo":
            return self._as_event and zone.utcoffset(None) == other.utcoffset(None)
        return type(zone) is type(other) and getattr(zone, "key", 0) == getattr(other, "key", 1)


def _other_attributes(given: Any, again: Any, fields: tuple[str, ...]) -> list[str]:
    """Those that were set beside the fields. A cached property is worked out again."""
    names = getattr(given, "__dict__", {}).keys() | getattr(again, "__dict__", {}).keys()
    return sorted(
        name
        for name in names.difference(fields, ["__orig_class__"])
        if not isinstance(getattr(type(given), name, None), functools.cached_property)
    )


def _settings(container: Any) -> Any:
    if isinstance(container, deque):
        return container.maxlen
    if isinstance(container, defaultdict):
        return container.default_factory
    return vars(container) if isinstance(container, OrderedDict) else None
