"""Describes a type that holds pydantic models, as msgspec describes any other.

msgspec knows nothing of a model's fields, and refuses a union of models. So the way down to each
model is described here. A part that holds none is left to msgspec, and keeps its annotation, by
which msgspec will also read it.
"""

import collections.abc
import contextlib
import dataclasses
import enum
import types
import typing
from datetime import date, datetime
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import NODEFAULT
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.models import ModelType, TextType, Unfit

_STAND_INS: dict[str, Any] = {
    "EmailStr": str,
    "JsonValue": Any,
    **dict.fromkeys(("PastDate", "FutureDate"), date),
    **dict.fromkeys(("AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"), datetime),
}
"""pydantic's annotations whose values are of another class."""
_COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys((list, collections.abc.Sequence, collections.abc.Collection), info.ListType),
    **dict.fromkeys((set, collections.abc.Set, collections.abc.MutableSet), info.SetType),
    collections.abc.MutableSequence: info.ListType,
    frozenset: info.FrozenSetType,
}
_MAPPINGS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_TEXTS = (
    *(TextType, info.StrType, info.BytesType, info.ByteArrayType, info.DecimalType, info.UUIDType),
    *(info.DateTimeType, info.DateType, info.TimeType, info.TimeDeltaType),
    *(info.EnumType, info.LiteralType),
)


def describe(hint: Any) -> Any:
    return _Describer().node(hint, "") if _is_ours(hint, False, set()) else info.type_info(hint)


def _unwrapped(hint: Any) -> Any:
    """Without one `Annotated`, `Final`, `NewType`, alias or type variable around it."""
    if get_origin(hint) in (Annotated, typing.Final):
        return get_args(hint)[0]
    if isinstance(hint, typing.TypeVar):
        return hint.__bound__ or Any
    if type(hint).__name__ == "TypeAliasType":
        return hint.__value__
    return hint.__supertype__ if isinstance(hint, typing.NewType) else hint


def _stand_in(hint: Any) -> Any:
    name = getattr(hint, "__name__", "")
    is_theirs = str(getattr(hint, "__module__", "")).startswith("pydantic.")
    return _STAND_INS.get(name) if is_theirs else None


def field_hint(cls: type, name: str) -> Any:
    """Of a model's field, in terms of the classes of its values. None if it has no such field."""
    if (field := models.fields_of(cls).get(name)) is None:
        return None
    node = _Describer().node(field.annotation, f"{cls.__name__}.{name}")
    return shapes.hint_of(node) if type(node) is info.Metadata else field.annotation


def _enum_of(hint: Any) -> type | None:
    """Of a `Literal` of an enum's members, which msgspec does not take."""
    kinds = set(map(type, get_args(hint))) if get_origin(hint) is Literal else set()
    return kind if len(kinds) == 1 and issubclass(kind := kinds.pop(), enum.Enum) else None


def _field_hints(hint: Any) -> dict[str, Any]:
    """Of a record that is not a model. Empty for any other type."""
    cls = get_origin(hint) or hint
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, msgspec.Struct):
        return {it.name: it.type for it in msgspec.structs.fields(hint)}
    named = any(hasattr(cls, it) for it in ("__attrs_attrs__", "_fields", "__required_keys__"))
    return typing.get_type_hints(cls) if named or dataclasses.is_dataclass(cls) else {}


def _is_ours(hint: Any, in_model: bool, seen: set[int]) -> bool:
    """Whether msgspec can't be left to describe it."""
    if models.is_model(hint):
        return True
    if in_model and (_stand_in(hint) or models.is_text(hint) or _enum_of(hint)):
        return True
    if in_model and type(hint).__name__ == "TypeAliasType":
        return True
    if not get_args(hint):
        if id(hint) in seen:
            return False
        seen.add(id(hint))
    if (inner := _unwrapped(hint)) is not hint:
        return _is_ours(inner, in_model, seen)
    if any(_is_ours(it, in_model, seen) for it in get_args(hint)):
        return True
    if (origin := get_origin(hint)) is not None:
        return _is_ours(origin, False, seen)
    return any(_is_ours(it, False, seen) for it in _field_hints(hint).values())


class _Describer:
    """`place` is the field of a model that a type is within, such as `Order.lines`, if it is."""

    def __init__(self) -> None:
        self._records: dict[Any, Any] = {}

    def node(self, hint: Any, place: str) -> Any:
        if not _is_ours(hint, bool(place), set()):
            return _plain(hint, place)
        if models.is_model(hint):
            return self._records.get(hint) or self._model(hint)
        if (plain := _stand_in(hint) or _enum_of(hint)) is not None:
            return _plain(plain, place, getattr(hint, "__name__", ""))
        if models.is_text(hint):
            return TextType(hint)
        if (inner := _unwrapped(hint)) is not hint:
            return self.node(inner, place)
        origin, arguments = get_origin(hint), get_args(hint)
        if origin in (Union, types.UnionType):
            return self._union(arguments, place)
        if origin in _COLLECTIONS:
            return _COLLECTIONS[origin](self.node(arguments[0], place))
        if origin is tuple and arguments[-1] is ...:
            return info.VarTupleType(self.node(arguments[0], place))
        if origin is tuple:
            return info.TupleType(tuple(self.node(it, place) for it in arguments))
        if origin in _MAPPINGS:
            key, value = (self.node(it, place) for it in arguments)
            if type(key) is not info.Metadata:
                return Unfit(dict, f"{place or 'it'} has keys that JSON can't: use text or numbers")
            return info.DictType(key, value)
        if _field_hints(hint):
            return self._records.get(hint) or self._record(hint)
        return info.CustomType(origin or hint)

    def _union(self, hints: tuple[Any, ...], place: str) -> Any:
        ours = [self.node(it, place) for it in hints if _is_ours(it, bool(place), set())]
        nodes = [it for node in ours for it in getattr(node, "types", [node])]
        theirs = [it for it in hints if not _is_ours(it, bool(place), set())]
        theirs += [shapes.hint_of(it) for it in nodes if type(it) is info.Metadata]
        nodes = [it for it in nodes if type(it) is not info.Metadata]
        if theirs:
            named = (it.extra["name"] for it in ours if type(it) is info.Metadata and it.extra)
            nodes.append(_plain(Union[tuple(theirs)], place, next(named, "")))  # noqa: UP007
        union = info.UnionType(tuple(nodes))
        if problem := _ambiguity(shapes.members(union)):
            return Unfit(object, f"{place or 'it'} is a union of {problem}")
        return union if len(nodes) > 1 else nodes[0]

    def _record(self, hint: Any) -> Any:
        cls = get_origin(hint) or hint
        if issubclass(cls, msgspec.Struct):
            config = cls.__struct_config__
            settings = config.tag_field, config.tag, config.array_like, config.forbid_unknown_fields
            node: Any = info.StructType(hint, (), *settings)
            fields = [
                info.Field(
                    *(it.name, it.encode_name, shapes.ANY, it.required),
                    default=NODEFAULT if it.default is msgspec.UNSET else it.default,
                    default_factory=it.default_factory,
                )
                for it in msgspec.structs.fields(hint)
            ]
        else:
            node = typing.cast(Any, info.type_info(hint))
            fields = node.fields
        self._records[hint], hints = node, _field_hints(hint)
        node.fields = tuple(
            msgspec.structs.replace(it, type=self.node(hints.get(it.name, Any), ""))
            for it in fields
        )
        return node

    def _model(self, cls: Any) -> Any:
        if cls.__module__ == "pydantic.main":
            return Unfit(cls, "a BaseModel could be of any class: name the model's own")
        node = self._records[cls] = ModelType(cls, ())
        fields = []
        for name, given in models.fields_of(cls).items():
            place = f"{cls.__name__}.{name}"
            if given.exclude:
                inner = Unfit(cls, f"{place} {models.EXCLUDED}")
            else:
                inner = _bounded(self.node(given.annotation, place), given.metadata)
            if get_origin(given.annotation) is Literal:
                node.literals[name] = tuple(msgspec.to_builtins(get_args(given.annotation)))
            fields.append(info.Field(name, name, inner, given.is_required(), *_default(cls, given)))
        node.fields = tuple(fields)
        return node


def _plain(hint: Any, place: str, name: str = "") -> Any:
    """`name` is that of pydantic's annotation, if `hint` stands in for one."""
    try:
        node = info.type_info(hint)
    except Exception as error:
        if not place:
            raise
        return Unfit(object, f"{place} can't be stored as JSON: {error}")
    for it in shapes.walk(node) if place else ():
        if isinstance(it, info.CustomType):
            return Unfit(it.cls, f"{place} {shapes.unstorable(it.cls)}")
    return info.Metadata(node, extra={"hint": hint, "name": name})


def _bounded(node: Any, constraints: list[Any]) -> Any:
    """For the values that the checker makes up. What is stored is not checked against them."""
    for member in shapes.members(node) if type(node) is info.Metadata else ():
        for name in set(_BOUNDS).intersection(member.__struct_fields__):
            for it in constraints:
                if (bound := getattr(it, name, None)) is not None:
                    setattr(member, name, bound)
    return node


def _default(cls: Any, field: Any) -> tuple[Any, Any]:
    if field.default_factory is not None or field.is_required():
        return NODEFAULT, field.default_factory or NODEFAULT
    default = field.default
    if field.validate_default or cls.model_config.get("validate_default"):
        from pydantic import TypeAdapter

        with contextlib.suppress(Exception):  # As in `price: Decimal = "0.00"`.
            default = TypeAdapter(field.annotation).validate_python(default)
    return default, NODEFAULT


def _ambiguity(members: list[Any]) -> str:
    """Why JSON would not tell which member of a union it is, if it would not."""
    names = [it.cls.__name__ for it in members if type(it) is ModelType]
    if len(set(names)) < len(names):
        return "models that have the same name: rename one"
    objects: set[object] = set()
    arrays: set[object] = set()
    for it in members:
        if type(it) is ModelType:
            objects.add(ModelType)
        elif isinstance(it, info.StructType):
            (arrays if it.array_like else objects).add(it.tag_field or id(it))
        elif isinstance(it, (*shapes.OBJECTS, *shapes.ARRAYS)):
            (arrays if isinstance(it, shapes.ARRAYS) else objects).add(id(it))
    texts = [it for it in members if isinstance(it, _TEXTS)]
    if len(objects) > 1 or len(arrays) > 1 or (len(texts) > 1 and TextType in map(type, texts)):
        return "types that look alike in JSON: keep one of them, or make each a model"
    return ""
