"""Makes `==` on an effect's class mean "the same effect", which is how the engine uses it.

An effect with a list, a dict or a model in it also gets a hash, and is copied for its handler.
"""

import copy
from datetime import datetime, timedelta
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as info

from durafold.core import defaults, models, shapes
from durafold.core.errors import DefinitionError
from durafold.core.sameness import attributes, leaves

T = TypeVar("T")


def settle_equality(cls: Any) -> None:
    nodes = list(shapes.walk(shapes.type_of(cls)))
    for node in nodes:
        if isinstance(node, (info.StructType, info.DataclassType)):
            held: Any = shapes.class_of(node)
            config = getattr(held, "__struct_config__", None)
            config = config or getattr(held, "__dataclass_params__", None)
            if config is not None and not config.eq and "__eq__" not in vars(held):
                raise DefinitionError(
                    f"{held.__name__} is not equal to a copy of itself, so the effect "
                    f"{cls.__name__} would get a new key at each commit: remove eq=False"
                )
        if type(node) is models.ModelType:
            _check_private_attributes(cls, node.cls)
    if any(map(shapes.changeable, nodes)):
        hash_by_content(cls)
    timed = any(isinstance(node, (info.DateTimeType, info.AnyType)) for node in nodes)
    if timed and not hasattr(cls.__eq__, "tells_instants"):
        _tell_instants(cls)


def _check_private_attributes(cls: Any, model: Any) -> None:
    for name, it in model.__private_attributes__.items():
        factory = it.default_factory
        if factory and defaults.varies(info.Field(name, name, shapes.ANY, default_factory=factory)):
            raise DefinitionError(
                f"{model.__name__}.{name} may differ each time, so the effect {cls.__name__} would "
                "get a new key at each commit: give it a constant default"
            )


def hash_by_content(cls: Any) -> None:
    """A hash that the class has been given stays."""
    if cls.__hash__ is msgspec.Struct.__hash__:
        cls.__hash__ = _hash
    cls.__changeable__ = True


def copy_of(effect: T) -> T:
    """For the application's code. What that does to a body must not reach the engine's own effect,
    which is a key in its tables, and is what the next attempt is given."""
    return copy.deepcopy(effect) if hasattr(type(effect), "__changeable__") else effect


def _hash(value: Any) -> int:
    return hash(tuple(map(_hashable, msgspec.structs.astuple(value))))


def _hashable(value: Any) -> Any:
    """Equal for equal values."""
    if isinstance(value, dict):
        return frozenset([(key, _hashable(it)) for key, it in value.items()])
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    if isinstance(value, (set, bytearray)):
        return frozenset(value) if isinstance(value, set) else bytes(value)
    try:
        return hash(value) if attributes(value.__class__) is not None else value
    except TypeError:
        return tuple(
            [_hashable(getattr(value, it, None)) for it in attributes(value.__class__) or ()]
        )


def _tell_instants(cls: Any) -> None:
    """Python takes the two 01:30s of the night that clocks go back for equal, an hour apart as
    they are. One effect would be dropped, or run under the other's key. The hash stays valid."""
    fields_equal = cls.__eq__

    def equal(self: Any, other: Any) -> Any:
        verdict = fields_equal(self, other)
        return _instants(self) == _instants(other) if verdict is True else verdict

    def unequal(self: Any, other: Any) -> Any:
        verdict = equal(self, other)
        return verdict if verdict is NotImplemented else not verdict

    equal.tells_instants = True  # type: ignore[attr-defined]
    cls.__eq__, cls.__ne__ = equal, unequal


def _instants(effect: Any) -> list[timedelta]:
    return sorted(
        it.replace(tzinfo=None) - datetime.min - offset
        for _, it in leaves(effect)
        if isinstance(it, datetime) and (offset := it.utcoffset()) is not None
    )
