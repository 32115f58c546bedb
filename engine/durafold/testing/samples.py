"""A few values of each type: enough for two commands to agree, and to differ."""

import datetime as dt
import decimal
import functools
import itertools
import math
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect as info

from durafold.core import models, shapes
from durafold.core.errors import DefinitionError

Leaf = Callable[[Any], list[Any]]

_MOST_COMBINATIONS = 16
"""Beyond this many, the fields of a struct are varied one at a time."""

_PLAIN: dict[type, list[Any]] = {
    info.NoneType: [None],
    info.BoolType: [False, True],
    info.AnyType: [1, "a"],
    info.DateType: [dt.date(2020, 1, 1), dt.date(2020, 1, 2)],
    info.TimeDeltaType: [dt.timedelta(seconds=1), dt.timedelta(seconds=2)],
    info.DecimalType: [decimal.Decimal(1), decimal.Decimal(2)],
    info.UUIDType: [uuid.UUID(int=1), uuid.UUID(int=2)],
}
COLLECTIONS: dict[type, type] = {
    info.ListType: list,
    info.VarTupleType: tuple,
    info.SetType: set,
    info.FrozenSetType: frozenset,
}
RECORDS = (
    *(info.StructType, info.DataclassType, info.NamedTupleType, info.TypedDictType),
    models.ModelType,
)
_SPELLINGS = (
    *("a", "b", "https://a.example/", "https://b.example/", "10.0.0.1", "10.0.0.2", "::1"),
    *("UTC", "Europe/Lisbon"),
)
"""For a path, a secret, a URL, an address or a zone in a pydantic model."""


@functools.lru_cache(maxsize=1024)
def samples(cls: type) -> list[Any]:
    try:
        values = of_type(shapes.type_of(cls))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    else:
        if values:
            return values
        problem = "a field has a type, or a constraint, that no simple value fits"
    raise DefinitionError(
        f"no {cls.__name__} can be made from its field types ({problem}): "
        f"list some in the Model's commands, as in commands=[{cls.__name__}(...)]"
    )


def of_type(node: Any, within: tuple[type, ...] = (), leaf: Leaf | None = None) -> list[Any]:
    """`within` holds the records that are being built, to end a recursive type. Where `leaf` gives
    values for a type, they take the place of the usual ones."""
    kind = type(node)
    if kind is info.Metadata and (node.extra or {}).get("name") == "EmailStr":
        return [
            "a@example.com",
            "b@example.com",
            *[None] * bool(shapes.member(node, info.NoneType)),
        ]
    if leaf is not None and (own := leaf(node)):
        return own
    if kind is models.TextType or (kind is models.Unfit and models.is_secret(node.cls)):
        return [it for text in _SPELLINGS if (it := _spelled(node.cls, text)) is not None][:2]
    if kind in _PLAIN:
        return _PLAIN[kind]
    if kind in COLLECTIONS:
        items = of_type(node.item_type, within, leaf)
        return _sized(node, [COLLECTIONS[kind](some) for some in _runs(node, items)])
    match node:
        case info.Metadata():
            return of_type(node.type, within, leaf)
        case info.IntType() | info.FloatType():
            return _numbers(node)
        case info.StrType():
            return _texts(node)
        case info.BytesType() | info.ByteArrayType():
            make = bytes if kind is info.BytesType else bytearray
            return [make(text.encode()) for text in _texts(node)]
        case info.DateTimeType() | info.TimeType():
            zone = None if node.tz is False else dt.UTC
            moments = [dt.datetime(2020, 1, 1, hour, tzinfo=zone) for hour in (1, 2)]
            return moments if kind is info.DateTimeType else [it.timetz() for it in moments]
        case info.LiteralType():
            return list(node.values)
        case info.EnumType():
            return list(node.cls)
        case info.UnionType():
            return [value for member in node.types for value in of_type(member, within, leaf)]
        case info.TupleType():
            return combine([of_type(item, within, leaf) for item in node.item_types])
        case info.DictType():
            keys, values = (of_type(it, within, leaf) for it in (node.key_type, node.value_type))
            pairs = list(zip(keys, itertools.cycle(values)))
            return _sized(node, [dict(some) for some in _runs(node, pairs)])
        case _ if kind in RECORDS and node.cls not in within:
            names = [field.name for field in node.fields]
            columns = [of_field(field, (*within, node.cls), leaf) for field in node.fields]
            built = (build(node.cls, dict(zip(names, r, strict=True))) for r in combine(columns))
            return [value for value in built if value is not None]
    return []


def build(cls: type, fields: dict[str, Any]) -> Any:
    """None if the class's own validation turns these fields down."""
    try:
        return _validated(cls, fields) if models.is_model(cls) else cls(**fields)
    except (ValueError, TypeError):
        return None


def _validated(cls: Any, fields: dict[str, Any]) -> Any:
    given = fields["root"] if cls.__pydantic_root_model__ else fields
    return cls.model_validate(given, by_name=True, by_alias=False)


def _spelled(cls: type, text: str) -> Any:
    try:
        return cls(text)
    except (ValueError, KeyError):
        return None


def of_field(field: info.Field, within: tuple[type, ...], leaf: Leaf | None = None) -> list[Any]:
    values = of_type(field.type, within, leaf)
    if field.default is not msgspec.NODEFAULT:
        default = field.default
    elif field.default_factory is not msgspec.NODEFAULT:
        default = field.default_factory()
    else:
        return values
    others = [value for value in values if value != default]
    first, *more = shapes.members(field.type)
    plain = not more and isinstance(first, (info.IntType, info.FloatType, info.StrType))
    return [default, *(others[:1] if plain else others)]


def combine(columns: list[list[Any]]) -> list[tuple[Any, ...]]:
    if math.prod(map(len, columns)) <= _MOST_COMBINATIONS:
        return list(itertools.product(*columns))
    first = tuple(column[0] for column in columns)
    return [first] + [
        (*first[:place], value, *first[place + 1 :])
        for place, column in enumerate(columns)
        for value in column[1:]
    ]


def _runs(node: Any, items: list[Any]) -> list[list[Any]]:
    least = node.min_length or 0
    return [list(itertools.islice(itertools.cycle(items), size)) for size in (least, least + 1)]


def _sized(node: Any, values: list[Any]) -> list[Any]:
    most = math.inf if node.max_length is None else node.max_length
    fitting = [value for value in values if (node.min_length or 0) <= len(value) <= most]
    return [value for place, value in enumerate(fitting) if value not in fitting[:place]]


def _texts(node: Any) -> list[str]:
    if getattr(node, "pattern", None):
        return []
    size = 0 if node.max_length == 0 else node.min_length or 1
    return _sized(node, ["a" * size, "b" * size])


def _numbers(node: info.IntType | info.FloatType) -> list[Any]:
    step = node.multiple_of or 1
    bounds = [it for it in (node.ge, node.gt, node.le, node.lt) if it is not None]
    near = [(bound // step + offset) * step for bound in bounds for offset in (0, 1, -1, 2, -2)]
    make = int if isinstance(node, info.IntType) else float
    middle = [sum(bounds) / 2, (3 * bounds[0] + bounds[1]) / 4] if len(bounds) == 2 else []
    candidates = dict.fromkeys(map(make, [step, 2 * step, *near, *middle]))
    return [number for number in candidates if fits(node, number)][:2]


def fits(node: info.IntType | info.FloatType, number: float) -> bool:
    return (
        (node.ge is None or number >= node.ge)
        and (node.gt is None or number > node.gt)
        and (node.le is None or number <= node.le)
        and (node.lt is None or number < node.lt)
        and (node.multiple_of is None or number % node.multiple_of == 0)
    )
