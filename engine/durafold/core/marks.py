"""Marks: what a value has that its JSON lacks, such as a datetime's zone or that a dict counts.

The JSON stays what msgspec would write, so that `jq`, filters and upcasters read it as usual. A
mark is `[path, kind, *details]`, where the path leads through that JSON. While the JSON is a tree
of Python values, each mark rides on its node, and so goes wherever an upcaster moves that node.

No mark names a class of the application, so reading one imports nothing and renaming is free.
"""

import contextlib
import enum
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.annotations import kind_of
from durafold.core.models import ModelType, TextType
from durafold.core.sameness import Path, attributes, is_mutable

Mark = list[Any]

MARKS = "$exact"
VALUE = "$value"
"""Holds a value that has marks and is not an object with fields, so has no place for them."""

_MAPPINGS: dict[str, Any] = {it.__name__: it for it in (Counter, OrderedDict, defaultdict)}
_SEQUENCES: dict[str, Any] = {it.__name__: it for it in (list, tuple, set, frozenset, deque)}
_FACTORIES: dict[str | None, Any] = {None: None} | {
    it.__name__: it
    for it in (int, float, str, bool, bytes, Decimal, timedelta, dict, Counter, OrderedDict)
}
_FACTORIES.update(_SEQUENCES.items())
_AS_TEXT = (bytes, bytearray, memoryview, date, timedelta, Decimal, UUID, enum.Enum)
_OF_ONE_NODE = ("zone", "offset", "int", "unset", "value")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MICROSECOND = timedelta(microseconds=1)


class Unwritable(Exception):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem


class Unusable(Exception):
    """A sound mark that this host or this durafold can't follow."""


class Marked:
    """A node of JSON with a mark on it."""

    mark: tuple[Any, ...] = ()
    shared = False


class _Text(Marked, str): ...


class _Whole(Marked, int): ...


class _Real(Marked, float): ...


class _Array(Marked, list[Any]): ...


class _Object(Marked, dict[Any, Any]): ...


_CARRIERS: dict[type, Any] = {str: _Text, int: _Whole, float: _Real, list: _Array, dict: _Object}


def _carrier(node: Any) -> Any:
    return node if isinstance(node, Marked) else _CARRIERS[type(node)](node)


def _with(node: Any, *mark: Any) -> Any:
    node = _carrier(node)
    node.mark = mark
    return node


class Writer:
    """Makes a tree with marks on it out of a value.

    An event gets marks only for what its annotations allow and JSON can hold: anything else is a
    mistake that its sender can be told of. A state can't be turned down, and gets all there are.
    With `sorts_sets`, equal sets give the same tree in every process.
    """

    def __init__(self, as_event: bool, sorts_sets: bool = False) -> None:
        self._as_event, self._sorts_sets = as_event, sorts_sets
        self._takes_enum_values = False
        """Within a model that has `use_enum_values`."""
        self._written: dict[int, Any] = {}

    def write(self, value: Any, node: Any, path: Path = ()) -> Any:
        if self._as_event or not is_mutable(value) or isinstance(value, bytearray):
            return self._write(value, node, path)
        if id(value) in self._written:
            if (tree := self._written[id(value)]) is None:
                raise Unwritable(path, "holds itself")
            tree.shared = True
        else:
            self._written[id(value)] = None
            tree = self._written[id(value)] = _carrier(self._write(value, node, path))
        return tree

    def _write(self, value: Any, node: Any, path: Path) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if self._takes_enum_values and kind in (str, int) and _is_enum_value(value, node):
            return _with(value, "value")
        if kind is str:
            if _SURROGATE.search(value):
                raise Unwritable(path, "holds half a surrogate pair, which can't be stored as JSON")
            return value
        if kind is int:
            takes_int = shapes.member(node, info.IntType, info.LiteralType, info.AnyType)
            return value if takes_int or self._as_event else _with(value, "int")
        if kind is float:
            if math.isfinite(value):
                return value
            if self._as_event:
                raise Unwritable(path, f"holds {value}, which JSON lacks: use None in its place")
            sign = "-" if math.copysign(1, value) < 0 else ""
            return _with(value, "float", f"{sign}{abs(value)}")
        if kind is datetime or kind is time:
            return _moment(value, path)
        if isinstance(value, dict):
            return self._mapping(value, node, path)
        if isinstance(value, (list, tuple, set, frozenset, deque)):
            return self._sequence(value, node, path)
        if attributes(value.__class__) is not None:
            return self._record(value, node, path)
        if isinstance(value, _AS_TEXT) and not isinstance(value, datetime):
            try:
                return msgspec.to_builtins(value)
            except TypeError:
                pass
        if (text := shapes.member(node, TextType)) and models.is_text_of(text.cls, value):
            if getattr(value, "password", None):
                raise Unwritable(path, "holds a URL with a password, and secrets are never stored")
            return self._write(str(value), shapes.ANY, path)
        raise Unwritable(path, f"holds {kind_of(value)}, which can't be stored as JSON")

    def _mapping(self, value: Any, node: Any, path: Path) -> Any:
        node = shapes.member(node, info.DictType, info.TypedDictType)
        fields = {field.name: field.type for field in getattr(node, "fields", ())}
        tree, other = {}, getattr(node, "value_type", shapes.ANY)
        for key, item in value.items():
            tree[_key(key, path)] = self.write(item, fields.get(key, other), (*path, [key]))
        kind = type(value)
        if kind is defaultdict:
            name = getattr(value.default_factory, "__name__", None)
            if _FACTORIES.get(name, _FACTORIES) is not value.default_factory:
                raise Unwritable(
                    path,
                    "holds a defaultdict whose factory can't be stored: use a dict, or a factory "
                    "such as int or list",
                )
            return _with(tree, "defaultdict", name)
        return _with(tree, kind.__name__) if kind in (Counter, OrderedDict) else tree

    def _sequence(self, value: Any, node: Any, path: Path) -> Any:
        node = shapes.member(node, info.CollectionType, info.TupleType, info.NamedTupleType)
        tree = [
            self.write(item, shapes.item_type(node, index), (*path, [index]))
            for index, item in enumerate(value)
        ]
        kind = type(value)
        if self._sorts_sets and isinstance(value, (set, frozenset)):
            tree.sort(key=repr)
        expected = shapes.class_of(node) if node else list
        if kind is expected or self._as_event or _SEQUENCES.get(kind.__name__) is not kind:
            return tree
        return _with(tree, "deque", value.maxlen) if kind is deque else _with(tree, kind.__name__)

    def _record(self, value: Any, node: Any, path: Path) -> Any:
        members = shapes.members(node)
        found = (it for it in members if shapes.class_of(it) is type(value))
        if (node := next(found, None)) is None:
            raise Unwritable(
                path,
                f"holds {kind_of(value)}, which would not come back as one: "
                "name that class in the annotation",
            )
        if type(node) is ModelType:
            return self._model(value, node, members, path)
        tag = getattr(node, "tag", None)
        tree = {} if tag is None else {node.tag_field: tag}
        for field in node.fields:
            if (item := getattr(value, field.name, msgspec.UNSET)) is not msgspec.UNSET:
                tree[field.encode_name] = self.write(item, field.type, (*path, field.name))
        return list(tree.values()) if getattr(node, "array_like", False) else tree

    def _model(self, model: Any, node: Any, members: list[Any], path: Path) -> Any:
        outer, held = self._takes_enum_values, vars(model)
        self._takes_enum_values = bool(model.model_config.get("use_enum_values"))
        tree = {
            it.name: self.write(held[it.name], it.type, (*path, it.name))
            for it in node.fields
            if it.name in held
        }
        self._takes_enum_values = outer
        extras = model.__pydantic_extra__ or {}
        unset = [it for it in (*tree, *extras) if it not in model.__pydantic_fields_set__]
        if extras:
            tree[models.EXTRA] = self.write(extras, shapes.ANY, (*path, "model_extra"))
        if len(members) > 1 and len(models.matching(members, tree)) > 1:
            tree = {models.CLASS: node.cls.__name__, **tree}
        return _with(tree, "unset", *unset) if unset else tree


def _is_enum_value(value: str | int, node: Any) -> bool:
    found = shapes.member(node, info.EnumType)
    return found is not None and any(it.value == value for it in found.cls)


def _key(key: Any, path: Path) -> str:
    if type(key) is datetime or type(key) is time:
        return _moment(key, path)
    try:
        text: str = next(iter(msgspec.to_builtins({key: None}, str_keys=True)))
    except TypeError:
        raise Unwritable(path, f"has {kind_of(key)} for a key, which JSON can't") from None
    return text


def _moment(value: datetime | time, path: Path) -> str:
    from zoneinfo import ZoneInfo  # Slow to import, and few programs come here.

    text: str = msgspec.to_builtins(value)
    zone = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key and type(zone) is ZoneInfo:
        text = _with(text, "zone", value.fold, zone.key)
    elif zone is None:
        text = _with(text, "zone", value.fold, None) if value.fold else text
    elif (offset := zone.utcoffset(None)) is None:
        raise Unwritable(
            path, f'has {kind_of(zone)} for its zone, which can\'t be stored: use ZoneInfo("NAME")'
        )
    else:
        named = type(zone) is timezone and zone.tzname(None) != timezone(offset).tzname(None)
        if named or value.fold or offset % timedelta(minutes=1):
            name = zone.tzname(None) if named else None
            text = _with(text, "offset", value.fold, offset // _MICROSECOND, name)
    return text


def mark_moments(tree: Any, path: Path = ()) -> Any:
    """An upcaster's result as a tree: it may have put any value that msgspec encodes in it."""
    if type(tree) is datetime or type(tree) is time:
        with contextlib.suppress(Unwritable):  # History is never refused: the offset has to do.
            return _moment(tree, path)
        return msgspec.to_builtins(tree)
    if isinstance(tree, Marked):
        if isinstance(tree, dict):
            tree.update({key: mark_moments(it, (*path, [key])) for key, it in tree.items()})
        elif isinstance(tree, list):
            tree[:] = [mark_moments(it, (*path, [index])) for index, it in enumerate(tree)]
        return tree
    if isinstance(tree, dict):
        return {
            key if isinstance(key, Marked) else _key(key, path): mark_moments(it, (*path, [key]))
            for key, it in tree.items()
        }
    if isinstance(tree, (list, tuple, set, frozenset)):
        return [mark_moments(it, (*path, [index])) for index, it in enumerate(tree)]
    plain = msgspec.to_builtins(tree, builtin_types=(datetime, time), enc_hook=_bare)
    return mark_moments(plain, path) if isinstance(plain, (dict, list, tuple)) else plain


def _bare(node: Any) -> Any:
    for kind, carrier in _CARRIERS.items():
        if type(node) is carrier:
            return kind(node)
    raise TypeError(f"{kind_of(node)} can't be stored as JSON")


def detach(tree: Any) -> tuple[Any, list[Mark]]:
    """The bare tree, and its marks."""
    found: list[Mark] = []
    places: dict[int, list[Any]] = {}

    def bare(node: Any, path: list[Any], noting: bool) -> Any:
        if isinstance(node, Marked) and noting:
            if node.shared and (first := places.setdefault(id(node), path)) is not path:
                found.append([path, "same", first])
                noting = False
            elif node.mark:
                found.append([path, *node.mark])
        if isinstance(node, dict):
            keys = {str(key): key.mark for key in node if isinstance(key, Marked)}
            if keys and noting:
                found.append([path, "keys", keys])
            return {str(key): bare(it, [*path, str(key)], noting) for key, it in node.items()}
        if isinstance(node, list):
            return [bare(it, [*path, index], noting) for index, it in enumerate(node)]
        return _bare(node) if isinstance(node, Marked) else node

    return bare(tree, [], True), found


def attach(tree: Any, marks: list[Mark]) -> Any:
    """Undoes `detach`."""
    top = [tree]

    def place(path: list[Any]) -> tuple[Any, Any]:
        holder, step = top, 0
        for following in path:
            holder, step = holder[step], following
        return holder, step

    for path, kind, *details in marks:
        holder, step = place(path)
        if kind == "same":
            its_holder, its_step = place(details[0])
            holder[step] = its_holder[its_step] = _carrier(its_holder[its_step])
            holder[step].shared = True
        elif kind == "keys":
            keys, items = details[0], list(holder[step].items())
            holder[step].clear()
            holder[step].update((_with(k, *keys[k]) if k in keys else k, it) for k, it in items)
        elif kind == "float":
            holder[step] = _with(float(details[0]), kind, *details)
        elif kind in _OF_ONE_NODE or kind in _MAPPINGS or kind in _SEQUENCES:
            holder[step] = _with(holder[step], kind, *details)
        else:
            raise Unusable(f"a later durafold marked it as {kind!r}: upgrade durafold")
    return top[0]


def leaf(tree: Any, node: Any) -> Any:
    """What `msgspec.convert` is given for a marked text or number."""
    moment = shapes.member(node, info.DateTimeType, info.TimeType)
    if moment is None or not isinstance(tree, str):
        return _bare(tree)
    kind, fold, *details = tree.mark  # type: ignore[attr-defined]
    zone: Any = None
    if kind == "offset":
        zone = timezone(details[0] * _MICROSECOND, *details[1 : 1 + (details[1] is not None)])
    elif details[0] is not None:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        try:
            zone = ZoneInfo(details[0])
        except ZoneInfoNotFoundError:
            raise Unusable(f"this host lacks the zone {details[0]!r}: install tzdata") from None
    # The wall clock's reading is taken, since msgspec rounds an offset to whole minutes.
    cls = datetime if isinstance(moment, info.DateTimeType) else time
    return cls.fromisoformat(tree).replace(tzinfo=zone, fold=fold)


def refit(tree: Any, value: Any, shared: dict[int, Any]) -> Any:
    """`value`, which msgspec has just built from `tree`, with the classes that the marks name.

    A mark is passed over where an upcaster has given its node a type that it makes no sense for.
    """
    if id(tree) in shared and isinstance(shared[id(tree)], type(value)):
        return shared[id(tree)]
    kind, *details = getattr(tree, "mark", None) or [None]
    if kind == "int":
        return int(tree) if type(value) in (float, Decimal) else value
    if kind == "value":
        return value.value if isinstance(value, enum.Enum) else value
    if not isinstance(tree, (dict, list)):
        return value
    if attributes(value.__class__) is not None:
        struct = isinstance(value, msgspec.Struct)
        assign: Any = msgspec.structs.force_setattr if struct else object.__setattr__
        for name, part in _fields(tree, value):
            old = getattr(value, name)
            if (new := refit(part, old, shared)) is not old:
                assign(value, name, new)
    elif isinstance(value, dict) and isinstance(tree, dict) and len(tree) == len(value):
        pairs = zip(tree.values(), value.items(), strict=True)
        value = {key: refit(part, it, shared) for part, (key, it) in pairs}
        if kind == "defaultdict":
            value = defaultdict(_FACTORIES[details[0]], value)
        elif kind in _MAPPINGS:
            value = _MAPPINGS[kind](value)
    elif isinstance(value, (list, tuple, set, frozenset)) and isinstance(tree, list):
        items = list(value)
        if isinstance(value, (list, tuple)):  # A set's members can't be paired with their nodes.
            items[: len(tree)] = [refit(*it, shared) for it in zip(tree, value, strict=False)]
        if kind == "deque":
            value = deque(items, *details)
        else:
            value = _SEQUENCES.get(kind, getattr(value, "_make", type(value)))(items)
    if isinstance(tree, Marked) and tree.shared:
        shared[id(tree)] = value
    return value


def _fields(tree: Any, record: Any) -> Iterator[tuple[str, Any]]:
    names = attributes(record.__class__) or ()
    if isinstance(tree, list):
        yield from zip(names, tree[record.__struct_config__.tag is not None :], strict=False)
    else:
        stored = getattr(record, "__struct_encode_fields__", names)
        yield from ((name, tree[it]) for name, it in zip(names, stored, strict=True) if it in tree)
        if models.EXTRA in tree and models.is_model(type(record)):
            yield "__pydantic_extra__", tree[models.EXTRA]
