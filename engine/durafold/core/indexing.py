"""The indexed fields of a state, as text that sorts as their values do.

One spelling serves Python, SQLite and PostgreSQL, which all compare it by code point.
"""

import hashlib
import types
import typing
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin
from uuid import UUID

from durafold.core import limits, models
from durafold.core.errors import DefinitionError

NOTHING = "0"
"""None, which sorts before every value."""

_SCALARS = (str, int, float, Decimal, date, timedelta, UUID, Enum, types.NoneType)
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_COMPLEMENT = str.maketrans("0123456789", "9876543210")
_EXPONENTS = 5_000_000


class Field(NamedTuple):
    name: str
    """With a dot for each step into a nested value."""
    type: Any

    def holds(self, kind: object) -> bool:
        return kind in _options(self.type)

    def of(self, state: object) -> str:
        for step in self.name.split("."):
            state = None if state is None else getattr(state, step)
        return spell(state)


def fields_of(state: type, names: Iterable[str]) -> tuple[Field, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise DefinitionError(f"index= takes a tuple of field names, such as ({names!r},)")
    found = tuple(Field(name, _type_of(state, name)) for name in names)
    if len({it.name for it in found}) < len(found):
        raise DefinitionError("index= names a field twice")
    if len(found) > limits.INDEXED_FIELDS:
        raise DefinitionError(
            f"index= has {len(found)} fields, and the limit is {limits.INDEXED_FIELDS}"
        )
    return found


def _options(hint: Any) -> list[Any]:
    while hasattr(hint, "__supertype__") or hasattr(hint, "__value__"):
        hint = getattr(hint, "__supertype__", None) or hint.__value__
    if get_origin(hint) is typing.Annotated:
        return _options(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [it for member in get_args(hint) for it in _options(member)]
    return [hint]


def _type_of(state: type, name: str) -> Any:
    hint: Any = state
    optional = False
    for step in str(name).split("."):
        owners = [it for it in _options(hint) if it is not types.NoneType]
        optional |= len(owners) < len(_options(hint))
        owner = owners[0] if len(owners) == 1 and isinstance(owners[0], type) else object
        if isinstance(found := getattr(owner, step, None), property):
            hint = typing.get_type_hints(found.fget).get("return", Any)
        elif (hint := _field_hint(owner, step)) is None:
            raise DefinitionError(f"index= names {name!r}, and {state.__name__} has no such field")
    for it in _options(hint):
        if get_origin(it) is not Literal and not _is_scalar(it):
            raise DefinitionError(
                f"index= names {name!r}, whose type is not text, a number, a bool, an enum, a "
                "UUID, a date or a length of time: index a property that is"
            )
    return hint | None if optional else hint


def _field_hint(owner: type, name: str) -> Any:
    if not models.is_model(owner):
        return typing.get_type_hints(owner).get(name)
    from durafold.core.model_types import field_hint

    return field_hint(owner, name)


def _is_scalar(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, _SCALARS)


def spell(value: object) -> str:
    """Its first character tells the kind of value."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        return "s" + spell_text(value)
    if value is None:
        return NOTHING
    if isinstance(value, float):
        return _number(Decimal(float.__repr__(value)))
    if isinstance(value, (int, Decimal)):
        return _number(Decimal(value))
    if isinstance(value, datetime):
        value = (value if value.utcoffset() is not None else value.replace(tzinfo=UTC)) - _EPOCH
    if isinstance(value, timedelta):
        return _number(Decimal(value // _MICROSECOND))
    return "s" + spell_text(str(value))


def spell_text(text: str) -> str:
    """Without NUL, which PostgreSQL refuses, and short enough for its indexes."""
    if not text.isprintable():
        text = text.encode(errors="backslashreplace").decode()
        text = text.replace("\1", "\1\2").replace("\0", "\1\1")
    if len(text) <= limits.SORTED_CHARACTERS:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    return text[: limits.SORTED_CHARACTERS] + digest


def _number(number: Decimal) -> str:
    if not number.is_finite():
        return "n5" if number.is_nan() else "n0" if number < 0 else "n4"
    if not number:
        return "n2"
    mantissa = f"{number.copy_abs():e}".partition("e")[0].replace(".", "").rstrip("0")
    exponent = min(max(number.adjusted() + _EXPONENTS, 0), 2 * _EXPONENTS - 1)
    digits = f"{exponent:07}{mantissa}"
    return spell_text("n3" + digits if number > 0 else f"n1{digits.translate(_COMPLEMENT)}~")
