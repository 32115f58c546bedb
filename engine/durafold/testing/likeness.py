"""Compares the values of two versions of a machine, and carries one over to the other.

It works on the objects, and shares nothing with the engine's matching, which works on their JSON
and is what is being checked.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.values import Effect, Value
from durafold.testing.canonical import field_names

V = TypeVar("V", bound=Value)


class _Field(NamedTuple):
    name: str
    value: Any
    default: Any


def namesake(value: Value | type[Value], classes: Iterable[type[V]]) -> type[V] | None:
    """The class that is stored under the same name."""
    return next((it for it in classes if it.__stored_name__ == value.__stored_name__), None)


def carry(value: Value, cls: type[V]) -> V | None:
    """As another version's class has it, which drops the fields that it lacks."""
    if type(value) is cls:
        return value
    try:
        if shapes.holds_model(node := shapes.type_of(cls)):
            return _carried(value, node)  # type: ignore[no-any-return]
        return msgspec.convert(value, cls, from_attributes=True)
    except (msgspec.ValidationError, TypeError, ValueError):
        return None


def _carried(value: Any, node: Any) -> Any:
    """Down to the parts that hold no pydantic model, which msgspec can carry."""
    if type(node) is info.Metadata:
        return msgspec.convert(value, shapes.hint_of(node), from_attributes=True)
    if type(node) is info.UnionType:
        name = type(value).__name__
        for it in sorted(
            node.types, key=lambda it: getattr(shapes.class_of(it), "__name__", "") != name
        ):
            with contextlib.suppress(msgspec.ValidationError, TypeError, ValueError):
                return _carried(value, it)
        raise TypeError("it fits no member of the union")
    cls: Any = shapes.class_of(node)
    if type(node) is models.TextType and value is not None:
        return cls(str(value))
    if isinstance(node, info.DictType) and isinstance(value, Mapping):
        return {key: _carried(it, node.value_type) for key, it in value.items()}
    if cls in (list, tuple, set, frozenset) and isinstance(value, (list, tuple, set, frozenset)):
        return cls(_carried(it, shapes.item_type(node, at)) for at, it in enumerate(value))
    if not hasattr(node, "fields") or (names := field_names(value)) is None:
        raise TypeError("it is of another kind")
    fields = {
        it.name: _carried(getattr(value, it.name), it.type)
        for it in node.fields
        if it.name in names
    }
    if type(node) is not models.ModelType:
        return cls(**fields)
    if any(it.required and it.name not in fields for it in node.fields):
        raise TypeError("it lacks a field")
    whole = {
        name: fields[name] if name in fields else it.get_default(call_default_factory=True)
        for name, it in models.fields_of(cls).items()
    }
    unset = whole.keys() - getattr(value, "model_fields_set", fields.keys())
    return models.construct(cls, whole, dict(getattr(value, "model_extra", None) or {}), unset)


def is_same_effect(wanted: Effect, stored: Effect) -> bool:
    """By the identity of `wanted`. A field that only one has counts unless it is at its default."""
    if wanted.__stored_name__ != stored.__stored_name__:
        return False
    if wanted.__identity__ is None:
        return wanted == stored if type(wanted) is type(stored) else _same(wanted, stored)
    ours, theirs = _fields(wanted) or {}, _fields(stored) or {}
    return all(
        _same(it.value, theirs[name].value if name in theirs else it.default)
        for name, it in ours.items()
        if it.name in wanted.__identity__
    )


def is_plainly_readable(event: Value, cls: type[Value] | None) -> bool:
    """Whether that class of another version has room for all that the event says."""
    if cls is None or cls.__stored_version__ != event.__stored_version__:
        return False
    return (carried := carry(event, cls)) is not None and _same(event, carried)


def fields_in_common(one: Effect, other: Effect) -> int:
    ours, theirs = _fields(one) or {}, _fields(other) or {}
    return sum(_same(ours[name].value, theirs[name].value) for name in ours.keys() & theirs.keys())


def _same(one: Any, other: Any) -> bool:
    if type(one) is type(other) and one == other:
        return True
    ours, theirs = _fields(one), _fields(other)
    if ours is not None and theirs is not None:
        return all(
            _same(it.value, there[name].value) if name in there else it.value == it.default
            for here, there in ((ours, theirs), (theirs, ours))
            for name, it in here.items()
        )
    if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _same(list(one.items()), list(other.items()))
    try:
        return bool(msgspec.to_builtins(one) == msgspec.to_builtins(other))
    except TypeError:
        return False


def _fields(value: Any) -> dict[str, _Field] | None:
    """By their stored names. None unless it is a record."""
    fields: Iterable[Any]
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
    elif models.is_model(type(value)):
        extras = {
            name: _Field(name, it, msgspec.NODEFAULT)
            for name, it in (value.model_extra or {}).items()
        }
        return extras | {
            name: _Field(
                name,
                getattr(value, name),
                it.get_default(call_default_factory=True, validated_data=vars(value)),
            )
            for name, it in type(value).model_fields.items()
        }
    else:
        return None
    return {
        getattr(it, "encode_name", it.name): _Field(
            it.name,
            getattr(value, it.name),
            it.default_factory() if callable(it.default_factory) else it.default,
        )
        for it in fields
    }
