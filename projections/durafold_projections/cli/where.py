"""How `--where` is written on the command line."""

import contextlib
import datetime
import enum
import re
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from durafold import Range, UsageError
from durafold.core.indexing import Field
from durafold.core.machine import AnyMachine
from durafold.core.queries import Between, position_of, query_of
from durafold.supervisor.config import values
from durafold_projections.cli.points import microseconds

_CONDITION = re.compile(r"\s*([\w.]+)\s*(<=|>=|==?|<|>)(.*)", re.DOTALL)
_BOUNDS = {">=": "at_least", ">": "above", "<=": "at_most", "<": "below"}
_ITEM = re.compile(r'\s*("(?:[^"\\]|\\.)*")\s*(?:,|\Z)|([^,]*)(?:,|\Z)', re.DOTALL)
_A_TIME = re.compile(r"now|.*ago|[0-9]{4}-[0-9]{2}-[0-9]{2}.*")

_Condition = frozenset[str] | Between


def conditions_of(machine: AnyMachine, texts: tuple[str, ...]) -> dict[int, _Condition]:
    """As a query has them. All hold, also where several are of one field."""
    found: dict[int, _Condition] = {}
    for text in texts:
        if (parts := _CONDITION.fullmatch(text)) is None:
            raise UsageError(
                f"--where {text[:200]}: write FIELD=VALUE, FIELD=ONE,OTHER, or a bound such as "
                "'FIELD>=VALUE', in quotes for the shell"
            )
        name, sign, rest = parts.groups()
        n = position_of(machine, name)
        try:
            wanted = _wanted(machine._indexed[n], sign, rest)
        except ValueError as error:
            raise UsageError(f"--where {text[:200]}: {error}") from None
        condition = query_of(machine, {name: wanted}, None, 0, None, False).conditions[n]
        found[n] = _both(found[n], condition) if n in found else condition
    return found


def _both(one: _Condition, other: _Condition) -> _Condition:
    if not isinstance(other, Between):
        return _both(other, one) if isinstance(one, Between) else one & other
    if isinstance(one, Between):
        return Between(max(one.low, other.low), min(one.high, other.high))
    return frozenset(it for it in one if other.low <= it < other.high)


def _wanted(field: Field, sign: str, text: str) -> Range | list[Any]:
    if sign in _BOUNDS:
        return Range(**{_BOUNDS[sign]: _bound(field, text)})
    low, dots, high = text.partition("..")
    if dots and not _takes(field, ".."):
        bounds = {"at_least": low, "at_most": high}
        return Range(**{name: _bound(field, it) for name, it in bounds.items() if it.strip()})
    return [_value(field, it) for it in _items(text)]


def _items(text: str) -> Iterator[str]:
    for found in _ITEM.finditer(text):
        yield found[1] or found[2]
        if not found[0].endswith(","):
            return


def _takes(field: Field, value: object) -> bool:
    try:
        msgspec.convert(value, field.type)
    except msgspec.ValidationError:
        return False
    return True


def _bound(field: Field, text: str) -> Any:
    if (value := _value(field, text)) is None:
        raise ValueError("null is in no range")
    return value


def _value(field: Field, text: str) -> Any:
    text = text.strip()
    if text.startswith('"'):
        try:
            text = msgspec.json.decode(text, type=str)
        except ValueError:
            raise ValueError("a value in double quotes must be a JSON string") from None
    elif text in ("null", "None") and _takes(field, None):
        return None
    try:
        return msgspec.convert(text, field.type, strict=False)
    except msgspec.ValidationError as error:
        for value in _other_readings(field, text):
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(value, field.type)
        raise ValueError(f"{field.name} can't be {text[:200]!r}: {error}") from None


def _other_readings(field: Field, text: str) -> Iterator[Any]:
    kinds = get_args(field.type) or [field.type]
    for kind in kinds:
        if isinstance(kind, enum.EnumMeta) and text in kind.__members__:
            yield kind[text]
    if text.lower() in ("true", "false"):
        yield text.lower() == "true"
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if datetime.datetime in kinds and text[:4].isdecimal() and text[4:5] == "-":
            yield datetime.datetime.fromisoformat(text)
        elif _A_TIME.fullmatch(text):
            seconds = microseconds(text) / 1e6
            yield from (seconds, datetime.datetime.fromtimestamp(seconds, datetime.UTC))
    with contextlib.suppress(values.Mistake, OverflowError):
        yield datetime.timedelta(seconds=values.duration(text))
