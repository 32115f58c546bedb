"""What the fields of a type allow: storing, hashing and sharing."""

import contextlib
import copy
import keyword
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect as info

from durafold.core import models
from durafold.core.errors import DefinitionError
from durafold.core.models import ModelType, Unfit

_CONTAINERS = (info.ListType, info.DictType, info.SetType)
_CLASSES: dict[type, type] = {
    info.BoolType: bool,
    info.IntType: int,
    info.FloatType: float,
    info.StrType: str,
    info.BytesType: bytes,
    info.ByteArrayType: bytearray,
    info.DateTimeType: datetime,
    info.TimeType: time,
    info.DateType: date,
    info.TimeDeltaType: timedelta,
    info.UUIDType: UUID,
    info.DecimalType: Decimal,
    info.ListType: list,
    info.SetType: set,
    info.FrozenSetType: frozenset,
    info.VarTupleType: tuple,
    info.TupleType: tuple,
    info.DictType: dict,
}
ARRAYS = (info.CollectionType, info.TupleType, info.NamedTupleType)
OBJECTS = (info.DictType, info.TypedDictType, info.DataclassType)

_DESCRIPTION = "__stored_description__"
"""Where a checked class keeps its description. Making it again would slow every command's start."""
_assign = msgspec.structs.force_setattr

ANY = info.AnyType()


def type_of(cls: Any) -> Any:
    """msgspec's description of a type: a graph of what this module calls nodes."""
    return getattr(cls, "__dict__", {}).get(_DESCRIPTION) or types_of([cls])[0]


def types_of(classes: Sequence[Any]) -> Sequence[Any]:
    """Together, so that a type which many of them hold is looked into once."""
    if not models.in_use():
        return info.multi_type_info(classes)
    with contextlib.suppress(TypeError):  # As for a union of models.
        found = info.multi_type_info(classes)
        if not any(models.is_model(it.cls) for it in walk(*found) if type(it) is info.CustomType):
            return found
    from durafold.core.model_types import describe

    return list(map(describe, classes))


def holds_model(node: Any) -> bool:
    return models.in_use() and any(type(it) is ModelType for it in walk(node))


def hint_of(node: Any) -> Any:
    """The annotation of a part that holds no model, within a type that does."""
    return node.extra["hint"]


def class_of(node: Any) -> type | None:
    """The class of the values that a node is read as, if there is just one."""
    if cls := getattr(node, "cls", None):
        found: type = get_origin(cls) or cls
        return found
    return _CLASSES.get(type(node))


def members(node: Any) -> list[Any]:
    """Those of a union, or else the node itself."""
    if type(node) is info.Metadata:
        return members(node.type)
    if type(node) is info.UnionType:
        return [it for part in node.types for it in members(part)]
    return [node]


def member(node: Any, *kinds: type) -> Any:
    for it in members(node):
        if isinstance(it, kinds):
            return it
    return None


def member_for(node: Any, tree: dict[str, Any] | list[Any]) -> Any:
    """The one that msgspec reads this JSON as. It allows no union in which that is open."""
    array = isinstance(tree, list)
    for it in (options := members(node)):
        if type(it) is ModelType and isinstance(tree, dict):
            return found[0] if len(found := models.matching(options, tree)) == 1 else ANY
        if isinstance(it, info.StructType):
            if it.array_like == array and (it.tag is None or _tag_in(tree, it) == it.tag):
                return it
        elif isinstance(it, ARRAYS if array else OBJECTS):
            return it
    return ANY


def _tag_in(tree: Any, node: Any) -> Any:
    return next(iter(tree), None) if node.array_like else tree.get(node.tag_field, node.tag)


def item_type(node: Any, index: int) -> Any:
    if isinstance(node, info.CollectionType):
        return node.item_type
    types = getattr(node, "item_types", None) or [it.type for it in getattr(node, "fields", ())]
    return types[index] if index < len(types) else ANY


def is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def inside(node: Any) -> Iterator[Any]:
    for attribute in ("item_type", "key_type", "value_type", "type"):
        if isinstance(child := getattr(node, attribute, None), info.Type):
            yield child
    yield from getattr(node, "item_types", ())
    yield from getattr(node, "types", ())
    yield from (field.type for field in getattr(node, "fields", ()))


def walk(*roots: Any, seen: set[int] | None = None) -> Iterator[Any]:
    seen = set() if seen is None else seen
    stack = list(roots)
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(inside(node))


def changeable(node: Any) -> bool:
    if isinstance(node, info.StructType):
        return not (get_origin(node.cls) or node.cls).__struct_config__.frozen
    if type(node) is ModelType:
        cls: Any = node.cls
        has_more = models.takes_extras(cls) or bool(cls.__private_attributes__)
        return has_more or not models.is_frozen(cls)
    if isinstance(node, info.DataclassType):
        parameters = getattr(class_of(node), "__dataclass_params__", None)
        return parameters is None or not parameters.frozen
    return isinstance(node, (*_CONTAINERS, info.ByteArrayType, info.TypedDictType, info.AnyType))


def _describe_all(classes: Sequence[type]) -> Sequence[Any]:
    try:
        return types_of(classes)
    except Exception as error:
        if len(classes) == 1:
            name = classes[0].__name__
            raise DefinitionError(f"{name} can't be stored as JSON: {error}") from None
    return [_describe_all([cls])[0] for cls in classes]


def check_storable(classes: Sequence[type]) -> None:
    seen: set[int] = set()
    for cls, described in zip(classes, _describe_all(classes), strict=True):
        setattr(cls, _DESCRIPTION, described)
        for field in described.fields:
            for node in walk(field.type, seen=seen):
                if problem := _exclusion(node):
                    raise DefinitionError(f"in {cls.__name__}.{field.name}, {problem}")
                if isinstance(node, Unfit):
                    raise DefinitionError(f"in {cls.__name__}.{field.name}, {node.problem}")
                if isinstance(node, (info.CustomType, info.RawType)):
                    problem = unstorable(getattr(node, "cls", msgspec.Raw))
                    raise DefinitionError(f"{cls.__name__}.{field.name} {problem}")
        try:
            if not holds_model(described):
                msgspec.json.Decoder(cls)
        except Exception as error:
            raise DefinitionError(f"{cls.__name__} can't be stored as JSON: {error}") from None


def _exclusion(node: Any) -> str | None:
    records = (info.DataclassType, info.TypedDictType, info.NamedTupleType)
    if "pydantic" in sys.modules and isinstance(node, records):
        cls = get_origin(node.cls) or node.cls
        if name := models.excluded_field(cls):
            return f"{cls.__name__}.{name} {models.EXCLUDED}"
    return None


def unstorable(cls: type) -> str:
    """What is wrong with a field that holds this class."""
    kind = cls.__name__
    if kind in ("Counter", "defaultdict", "OrderedDict"):
        return (
            f"is annotated as {kind}: annotate it as dict[..., ...], in which any {kind} is "
            "stored and comes back as one"
        )
    if isinstance(cls, type) and models.is_secret(cls):
        return (
            f"holds a {kind}, and secrets are never stored: keep it in the command, or give it to "
            "the handler"
        )
    return (
        f"holds a {kind}, which can't be stored as JSON: use str, numbers, bytes, datetime, UUID, "
        "enums, containers or structs"
    )


def copier(cls: type) -> Callable[[Any], Any] | None:
    """A function that copies what could be changed in place; None if nothing can.

    What two fields share in the value they share in the copy, since `evolve` can tell.
    """
    flat, deep = [], []
    for field in type_of(cls).fields:
        if any(map(changeable, walk(field.type))):
            if isinstance(field.type, _CONTAINERS) and not any(
                map(changeable, walk(*inside(field.type)))
            ):
                flat.append(field.name)
            else:
                deep.append(field.name)

    def clone(value: Any) -> Any:
        copies: dict[int, Any] = {}
        result = copy.copy(value)
        for name in flat:
            if id(part := getattr(value, name)) not in copies:
                copies[id(part)] = copy.copy(part)
            _assign(result, name, copies[id(part)])
        for name in deep:
            _assign(result, name, copy.deepcopy(getattr(value, name), copies))
        return result

    return clone if flat or deep else None


def describe(cls: type) -> str:
    """Text that changes when the fields of `cls`, or of a type within it, do."""
    parts = []
    for node in walk(*types_of([cls])):
        parts.append(type(node).__name__)
        parts.append(repr(sorted(map(repr, getattr(node, "values", ())))))
        parts.extend(field.encode_name for field in getattr(node, "fields", ()))
    return " ".join(parts)


def classes_within(classes: Sequence[type]) -> list[type]:
    """Those, and the structs, dataclasses, models and enums that their fields hold."""
    return [node.cls for node in walk(*types_of(classes)) if hasattr(node, "cls")]
