"""What durafold knows of pydantic's models. It never imports pydantic: no model exists without it.

A model is stored as what it holds, by its fields' names, and is put together again as pickle does
it. Its aliases, validators and serializers are for the application's own input and output. None of
them need give the same value twice, so none takes part.

- Kept: `model_fields_set`, `use_enum_values`, extra fields, a `RootModel`, and a generic model of
  the annotated class (`Page[int](...)`, not `Page(...)`). So are `EmailStr`, URLs without a
  password, `AwareDatetime` and the like, `JsonValue`, constrained types, paths, IP addresses and
  `ZoneInfo`. A field that was added later is unset, and a renamed field never turns into an extra
  one.
- Private attributes come from today's defaults and `model_post_init`, which runs at each read. If
  that gives another value, the send is refused.
- Refused at definition: secrets, a field with `exclude=True` (also of a dataclass or a
  `TypedDict`), a union that JSON can't tell apart, `ByteSize`, `NameEmail` and other classes. A
  command may hold them, unless it is a flow's start or message, which are stored.
- A model that is not frozen is copied as a list is. As a state's default it needs
  `msgspec.field(default_factory=...)`.
- An edit of a model's fields, defaults, validators or settings makes a new revision.
- `durafold send` validates a command's models, but can't make a command whose own field is a union
  of them.

Each model in an event adds about 50 µs to its send and 10 µs to its replay, or 60 µs if it has a
zone, extra fields, private attributes or a field that was added since.
"""

import dataclasses
import sys
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import inspect as info

CLASS = "$class"
"""Names the member of a union, where its `Literal` fields don't."""
EXTRA = "$extra"
"""Holds the extra fields. Among the others, a renamed field would be taken for one."""
_TEXTS = {("pydantic.networks", "AnyUrl"), ("pathlib", "PurePath"), ("zoneinfo", "ZoneInfo")} | {
    ("ipaddress", f"IPv{version}{kind}") for version in "46" for kind in ("Address", "Network")
}
_OF_EITHER_VERSION = {
    ("pydantic.networks", f"IPvAny{it}") for it in ("Address", "Interface", "Network")
}
"""Calling one gives a value of a class of `ipaddress`."""
_TEXTS |= _OF_EITHER_VERSION


class ModelType(info.DataclassType):
    """The description of a model, among those that msgspec gives of other types."""

    literals: dict[str, tuple[Any, ...]] = msgspec.field(default_factory=dict)
    """The values that each `Literal` field allows, as JSON has them."""


class TextType(info.Type):
    """A URL, a path, a zone or an address in a model. `cls(str(value))` gives it back."""

    cls: type


class Unfit(info.CustomType):
    """What a model may hold in a command, but not where it is stored."""

    problem: str


def in_use() -> bool:
    return "pydantic.main" in sys.modules


def is_model(cls: object) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return (
        isinstance(cls, type)
        and base in cls.__mro__
        and hasattr(base, "__pydantic_fields_set__")  # Version 1 has none.
    )


def is_secret(cls: type) -> bool:
    return any(
        it.__module__ == "pydantic.types" and it.__name__.startswith("Secret") for it in cls.__mro__
    )


EXCLUDED = "has exclude=True, so it can be neither stored nor left out: store a class without it"


def excluded_field(cls: Any) -> str | None:
    """A field with `exclude=True` of a record that is not a model, such as a dataclass."""
    for name, annotation in typing.get_type_hints(cls, include_extras=True).items():
        declared = getattr(cls, "__dataclass_fields__", {}).get(name)
        settings = [annotation, getattr(declared, "default", None)]
        settings.append(getattr(cls, "__pydantic_fields__", {}).get(name))
        if any(map(_excludes, settings)) or (declared and declared.metadata.get("exclude")):
            return name
    return None


def _excludes(setting: Any) -> bool:
    """Whether it is a `Field(exclude=True)`, or an annotation with one in it."""
    if any(it.__name__ == "FieldInfo" for it in type(setting).__mro__):
        return bool(getattr(setting, "exclude", False))
    return any(map(_excludes, typing.get_args(setting)))


def is_text(cls: object) -> bool:
    """Whether it is stored as a `TextType`."""
    return isinstance(cls, type) and any(
        (it.__module__.removesuffix("._local"), it.__name__) in _TEXTS for it in cls.__mro__
    )


def is_text_of(cls: type, value: object) -> bool:
    """Whether the `TextType` of that class takes this value."""
    if (cls.__module__, cls.__name__) in _OF_EITHER_VERSION:
        return type(value).__module__ == "ipaddress"
    return isinstance(value, cls)


def fields_of(cls: Any) -> dict[str, Any]:
    """pydantic's `FieldInfo`s, with forward references resolved as far as they can be."""
    if not cls.__pydantic_complete__ and cls.__module__ != "pydantic.main":
        cls.model_rebuild(raise_errors=False)
    fields: dict[str, Any] = cls.model_fields
    return fields


def is_frozen(cls: Any) -> bool:
    return bool(cls.model_config.get("frozen"))


def takes_extras(cls: Any) -> bool:
    return bool(cls.model_config.get("extra") == "allow")


def contents(model: Any) -> dict[str, Any]:
    """Its fields and its extra fields."""
    held = vars(model)
    fields = {name: held[name] for name in type(model).model_fields if name in held}
    return fields | (model.__pydantic_extra__ or {})


def shown(value: Any) -> Any:
    """A model or a text type as it is stored, for a view. None for any other value."""
    if is_model(type(value)):
        return contents(value)
    return str(value) if is_text(type(value)) else None


def parsed(cls: Any, tree: Any) -> Any:
    """msgspec's `dec_hook` for input from outside, which a model validates as it does any other."""
    if not is_model(cls):
        return tree  # msgspec says what it has expected.
    return cls.model_validate_json(msgspec.json.encode(tree))


def hidden(model: Any) -> dict[str, Any]:
    """What it has beside its fields, under the names by which it is reached."""
    return {
        "model_extra": model.__pydantic_extra__ or {},
        "model_fields_set": frozenset(model.__pydantic_fields_set__),
        **(model.__pydantic_private__ or {}),
    }


def construct(cls: Any, fields: dict[str, Any], extras: dict[str, Any], unset: Any) -> Any:
    """Not by `model_construct`, which takes a field's name for another's alias."""
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": {*fields, *extras}.difference(unset),
            "__pydantic_extra__": extras if extras or takes_extras(cls) else None,
            "__pydantic_private__": None,
        }
    )
    if cls.__pydantic_post_init__:
        model.model_post_init(None)  # It also gives the private attributes their defaults.
    return model


def matching(members: Sequence[Any], tree: dict[str, Any]) -> list[ModelType]:
    """The models among the members of a union that this JSON could stand for."""
    return [
        it
        for it in members
        if type(it) is ModelType
        and tree.get(CLASS, it.cls.__name__) == it.cls.__name__
        and all(tree[name] in values for name, values in it.literals.items() if name in tree)
    ]


def rules_of(cls: Any) -> Iterator[object]:
    """What decides how a model behaves, and is not among its class's plain attributes."""
    yield from fields_of(cls).items()
    yield sorted(cls.model_config.items())
    yield [
        (name, it.default, it.default_factory) for name, it in cls.__private_attributes__.items()
    ]
    decorators = cls.__pydantic_decorators__
    for group in dataclasses.fields(decorators):
        yield [(it.func, it.info) for it in getattr(decorators, group.name).values()]


def settings_of(thing: Any) -> list[tuple[str, object]] | None:
    """Of a `Field(...)`, a constraint or a validator's wrapper. None for anything else."""
    kind = type(thing)
    if not str(kind.__module__).startswith(("pydantic.", "annotated_types")):
        return None
    if dataclasses.is_dataclass(kind):
        names: Sequence[str] = [it.name for it in dataclasses.fields(kind)]
    elif kind.__name__ == "FieldInfo":
        names = _OF_A_FIELD
    elif kind.__name__.endswith("Metadata"):
        names = sorted(vars(thing))
    else:
        return None
    # Without those that say nothing, since each version of pydantic may add some.
    return [(name, it) for name in names if (it := getattr(thing, name, None)) is not None]


_OF_A_FIELD = (
    *("annotation", "default", "default_factory", "metadata", "discriminator", "exclude"),
    *("alias", "validation_alias", "serialization_alias", "frozen", "validate_default"),
)
