"""What the fields of a type allow: storing, hashing and sharing."""

import copy
from collections.abc import Callable, Iterator, Sequence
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


def _walk(*roots: Any, seen: set[int] | None = None) -> Iterator[Any]:
    seen = set() if seen is None else seen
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


def _describe_all(classes: Sequence[type]) -> Sequence[Any]:
    """Together, so that a type which many of them hold is looked into once."""
    try:
        return info.multi_type_info(classes)
    except Exception as error:
        if len(classes) == 1:
            name = classes[0].__name__
            raise DefinitionError(f"{name} can't be stored as JSON: {error}") from None
    return [_describe_all([cls])[0] for cls in classes]


def check_storable(classes: Sequence[type], hashable: bool = False) -> None:
    seen: set[int] = set()
    for cls, described in zip(classes, _describe_all(classes), strict=True):
        for field in described.fields:
            nodes = list(_walk(field.type, seen=seen))
            for node in nodes:
                if isinstance(node, (info.CustomType, info.RawType)):
                    kind = node.cls.__name__ if isinstance(node, info.CustomType) else "Raw"
                    raise DefinitionError(
                        f"{cls.__name__}.{field.name} holds a {kind}, which can't be stored as "
                        "JSON: use str, numbers, bytes, datetime, UUID, enums, containers or "
                        "structs"
                    )
            if hashable and any(_changeable(n) and not isinstance(n, info.AnyType) for n in nodes):
                raise DefinitionError(
                    f"{cls.__name__}.{field.name} is not hashable, and an effect must be: "
                    "use a tuple, a frozenset or a frozen struct"
                )
        try:
            msgspec.json.Decoder(cls)
        except Exception as error:
            raise DefinitionError(f"{cls.__name__} can't be stored as JSON: {error}") from None


def copier(cls: type) -> Callable[[Any], Any] | None:
    """A function that copies what could be changed in place; None if nothing can."""
    plan: dict[str, Callable[[Any], Any]] = {}
    for field in _describe_all([cls])[0].fields:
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
