"""Simulated ids and times, and a form of a value in which neither matters for its own sake.

Two situations that differ only in which fresh ids they use, or in when they began, behave alike.
The form is used only to tell that a situation was met before: the machines see real values.

An id is recognised only where it appears whole.
"""

import dataclasses
import datetime as dt
import enum
import re
import uuid
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from durafold.core import models

EPOCH = 1_700_000_000
"""When every simulation begins, in seconds."""

_EARLIEST, _LATEST = EPOCH - 10**7, EPOCH + 29 * 10**7
"""A number in this range is taken for a time."""

_MARK = "-1d1d-4d1d-8d1d-"
ID = re.compile(r"(\d{8})-?1d1d-?4d1d-?8d1d-?\d{12}")
_MOST_REMEMBERED = 200_000


def simulated_id(number: int) -> str:
    """A UUID that can be recognised inside any text."""
    return f"{number:08}{_MARK}{number:012}"


def is_time(number: float) -> bool:
    return _EARLIEST < number < _LATEST


class Form(NamedTuple):
    shape: int
    """Equal for values that are equal but for their ids and times."""
    ids: tuple[str, ...]
    times: tuple[float, ...]


class Canon:
    """Times that are more than `horizon` seconds ago count as equal."""

    def __init__(self, horizon: float) -> None:
        self._horizon = horizon
        self._shapes: dict[object, int] = {}
        self._forms: dict[object, Form] = {}

    def key(self, parts: Iterable[object], now: float) -> Hashable:
        shapes: list[int] = []
        ids: list[str] = []
        times: list[float] = []
        for part in parts:
            form = self.form(part)
            shapes.append(form.shape)
            ids += form.ids
            times += form.times
        names: dict[str, int] = {}
        return (
            tuple(shapes),
            tuple([names.setdefault(it, len(names)) for it in ids]),
            tuple([self._age(now - time) for time in times]),
        )

    def _age(self, seconds: float) -> float | None:
        return None if seconds > self._horizon else round(seconds, 4)

    def form(self, value: Any) -> Form:
        try:
            known = self._forms.get((type(value), value))
        except TypeError:
            return self._take_apart(value)
        if known is None:
            if len(self._forms) > _MOST_REMEMBERED:
                self._forms.clear()
            known = self._forms[type(value), value] = self._take_apart(value)
        return known

    def _take_apart(self, value: Any) -> Form:
        kind = type(value)
        if isinstance(value, (enum.Enum, type)):
            return self._leaf(value)
        if isinstance(value, (str, bytes, bytearray, uuid.UUID)):
            text = value.decode("latin-1") if isinstance(value, (bytes, bytearray)) else str(value)
            return self._leaf((kind, ID.sub("\0", text)), ids=tuple(ID.findall(text)))
        if isinstance(value, (int, float, dt.datetime)):
            seconds = value.timestamp() if isinstance(value, dt.datetime) else value
            if is_time(seconds):
                return self._leaf("time", times=(seconds,))
        if (parts := parts_of(value)) is None:
            return self._leaf((kind, value if isinstance(value, Hashable) else repr(value)))
        forms = [self.form(part) for part in parts]
        if isinstance(value, (set, frozenset)):
            forms.sort(key=lambda form: (form.shape, form.times, form.ids))
        return self._leaf(
            (kind, *(form.shape for form in forms)),
            tuple(it for form in forms for it in form.ids),
            tuple(it for form in forms for it in form.times),
        )

    def _leaf(
        self, shape: object, ids: tuple[str, ...] = (), times: tuple[float, ...] = ()
    ) -> Form:
        return Form(self._shapes.setdefault(shape, len(self._shapes)), ids, times)


def field_names(value: Any) -> list[str] | None:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if models.is_model(type(value)):
        return list(type(value).model_fields)
    names = getattr(value, "__struct_fields__", getattr(value, "_fields", None))
    return None if names is None else list(names)


def parts_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (tuple, list, set, frozenset)):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Exception):
        return (*value.args, vars(value))
    if models.is_model(type(value)):
        return (models.contents(value), models.hidden(value))
    names = field_names(value)
    return None if names is None else [getattr(value, name) for name in names]
