"""Makes `==` on an effect's class mean "the same effect", which is how the engine uses it."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import inspect as info

from durafold.core import shapes
from durafold.core.errors import DefinitionError
from durafold.core.sameness import leaves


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
    timed = any(isinstance(node, (info.DateTimeType, info.AnyType)) for node in nodes)
    if timed and not hasattr(cls.__eq__, "tells_instants"):
        _tell_instants(cls)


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
