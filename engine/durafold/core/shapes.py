"""What the fields of a type allow: storing, hashing and sharing."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core.errors import DefinitionError

_CONTAINERS = (info.ListType, info.DictType, info.SetType)


def _inside(node: Any) -> Iterator[Any]:
    for attribute in ("item_type", "key_type", "value_type", "type"):
        if isinstance(child := getattr(node, attribute, None), info.Type):
            yield child
    yield from getattr(node, "item_types", ())
    yield from getattr(node, "types", ())
    yield from (field.type for field in getattr(node, "fields", ()))


def _walk(*roots: Any) -> Iterator[Any]:
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(_inside(node))


def _changeable(node: Any) -> bool:
    if isinstance(node, info.StructType):
        return not node.cls.__struct_config__.frozen
    if isinstance(node, info.DataclassType):
        parameters = getattr(node.cls, "__dataclass_params__", None)
        return parameters is None or not parameters.frozen
    return isinstance(node, (*_CONTAINERS, info.ByteArrayType, info.TypedDictType, info.AnyType))


def _fields(cls: type) -> tuple[info.Field, ...]:
    try:
        node = info.type_info(cls)
    except Exception as error:
        raise DefinitionError(f"{cls.__name__} can't be stored as JSON: {error}") from None
    assert isinstance(node, info.StructType)
    return node.fields


def check_storable(cls: type) -> None:
    for field in _fields(cls):
        for node in _walk(field.type):
            if isinstance(node, (info.CustomType, info.RawType)):
                kind = node.cls.__name__ if isinstance(node, info.CustomType) else "Raw"
                raise DefinitionError(
                    f"{cls.__name__}.{field.name} holds a {kind}, which can't be stored as JSON: "
                    "use str, numbers, bytes, datetime, UUID, enums, containers or structs"
                )
    try:
        msgspec.json.Decoder(cls)
    except Exception as error:
        raise DefinitionError(f"{cls.__name__} can't be stored as JSON: {error}") from None


def check_hashable(cls: type) -> None:
    for field in _fields(cls):
        if any(_changeable(n) and not isinstance(n, info.AnyType) for n in _walk(field.type)):
            raise DefinitionError(
                f"{cls.__name__}.{field.name} is not hashable, and an effect must be: "
                "use a tuple, a frozenset or a frozen struct"
            )


def copier(cls: type) -> Callable[[Any], Any] | None:
    """A function that copies what could be changed in place; None if nothing can."""
    plan: dict[str, Callable[[Any], Any]] = {}
    for field in _fields(cls):
        if any(map(_changeable, _walk(field.type))):
            flat = isinstance(field.type, _CONTAINERS) and not any(
                map(_changeable, _walk(*_inside(field.type)))
            )
            plan[field.name] = copy.copy if flat else copy.deepcopy
    if not plan:
        return None
    return lambda value: msgspec.structs.replace(
        value, **{name: clone(getattr(value, name)) for name, clone in plan.items()}
    )


def describe(cls: type) -> str:
    """Text that changes when the fields of `cls`, or of a type within it, do."""
    parts = []
    for node in _walk(info.type_info(cls)):
        parts.append(type(node).__name__)
        parts.append(repr(sorted(map(repr, getattr(node, "values", ())))))
        parts.extend(field.encode_name for field in getattr(node, "fields", ()))
    return " ".join(parts)


def classes_within(cls: type) -> list[type]:
    """`cls`, and the structs, dataclasses and enums that its fields hold."""
    return [node.cls for node in _walk(info.type_info(cls)) if hasattr(node, "cls")]
