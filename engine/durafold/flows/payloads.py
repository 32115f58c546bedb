"""Arguments, results and messages as JSON text that gives them back exactly, as for an event."""

import copy
import inspect
import typing
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import msgspec

from durafold import DefinitionError, LimitExceeded, UnstorableEvent, UsageError
from durafold.core import limits, marks, shapes
from durafold.core.forms import Form, Inexact
from durafold.flows.upcasting import Upcast, convert_records

_MOST_BYTES = limits.EVENT_BYTES // 2 - (24 << 10)
"""Escaping may double the text, and its event needs room as well."""


class Payload:
    """The values of one type. `role` names them in errors."""

    def __init__(self, hint: Any, role: str, upcast: Upcast | None = None) -> None:
        self._hint, self._role, self._upcast = hint, role, upcast
        try:
            shapes.check_storable([msgspec.defstruct(role, [("value", hint)])])
        except DefinitionError as error:
            raise DefinitionError(str(error).replace(f"{role}.value", role)) from None
        self._form = Form(hint, as_event=True)

    def __digest_parts__(self) -> Iterator[object]:
        yield shapes.describe(self._hint)
        yield shapes.classes_within([self._hint])
        yield from (self._upcast or {}).items()

    def write(self, value: object) -> str:
        try:
            data = self._form.dump(value)[0]
        except Inexact as error:
            raise UnstorableEvent(f"{self._role} can't be stored: {error}") from None
        if len(data) > _MOST_BYTES:
            raise LimitExceeded(
                f"{self._role} would take {len(data):,} bytes, and the limit is {_MOST_BYTES:,}: "
                "keep the content elsewhere and pass its name"
            )
        return data.decode()

    def read(self, text: str) -> Any:
        try:
            return self._form.read(text.encode())
        except msgspec.ValidationError:
            if not self._upcast:
                raise
        tree, _ = self._form.parse(text.encode())
        convert_records(tree, self._form._root, self._upcast)
        return self._form.build(marks.mark_moments(tree), marked=True)

    def are_equal(self, stored: str, text: str) -> bool:
        """Equal values differ as text if a default was added since, or a set has another order."""
        try:
            return stored == text or bool(self.read(stored) == self.read(text))
        except Exception:
            return False


def _default_of(parameter: inspect.Parameter) -> Any:
    if (default := parameter.default) is parameter.empty:
        return msgspec.NODEFAULT
    if isinstance(default, Hashable):
        return default
    return msgspec.field(default_factory=partial(copy.deepcopy, default))


class Signature:
    """Of a step or a flow, without its first parameter."""

    def __init__(
        self, function: Callable[..., Any], name: str, role: str, first: type, upcast: Upcast
    ) -> None:
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            parameters = list(inspect.signature(function).parameters.values())
        except Exception as error:
            raise DefinitionError(
                f"the annotations of {role} can't be evaluated ({error}): define those classes "
                "above it, at the top level of the module"
            ) from None
        if not parameters or hints.get(parameters[0].name, first) is not first:
            usual = first.__name__
            raise DefinitionError(f"{role} must take `{usual.lower()}: {usual}` first")
        fields: list[Any] = []
        for it in (parameters := parameters[1:]):
            if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
                raise DefinitionError(f"{role} takes {it}: name each parameter, or take a tuple")
            fields.append((it.name, hints.get(it.name, Any), _default_of(it)))
        self._role = role
        self._bind = inspect.Signature(parameters).bind
        self._positional = sum(it.kind is not it.KEYWORD_ONLY for it in parameters)
        self._names = tuple(it.name for it in parameters)
        self._struct = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        shapes.check_storable([self._struct])
        self.arguments = Payload(self._struct, f"the arguments of {role}", upcast)
        result = hints.get("return", Any)
        self.never_returns = result in (typing.NoReturn, typing.Never)
        self.result = Payload(
            None if self.never_returns else result, f"the result of {role}", upcast
        )

    def __digest_parts__(self) -> Iterator[object]:
        yield from (self.arguments, self.result)

    def write(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if kwargs or not len(args) == self._positional == len(self._names):
            try:
                named = self._bind(*args, **kwargs).arguments
            except TypeError as error:
                raise UsageError(f"{self._role}: {error}") from None
        else:
            named = dict(zip(self._names, args, strict=True))
        return self.arguments.write(self._struct(**named))

    def by_name(self, text: str) -> dict[str, Any]:
        return msgspec.structs.asdict(self.arguments.read(text))

    def read(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values, count = msgspec.structs.astuple(self.arguments.read(text)), self._positional
        return values[:count], dict(zip(self._names[count:], values[count:], strict=True))
