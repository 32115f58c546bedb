"""A ready-made world for flows: what the service behind each step does with a call."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from durafold.core.annotations import kind_of, signature
from durafold.core.errors import DefinitionError, Error
from durafold.flows.steps import Step
from durafold.testing.ledger import Call, Ledger
from durafold.testing.world import Outcome, Scene, World


class Service:
    """A step that happens each time that an attempt arrives, so a retry repeats it.

    `returns` lists its possible results, or is a function of its arguments that gives such a list.
    By default they are made up from its annotation. `refuses` is whether it may raise `StepFailed`
    without having happened: by default it may, unless it is another's `undo`.

    Each time that `undo` happens, it undoes one call that its arguments refer to, or one for which
    `matches(call, undo_call)` is true. An `undo` that is not described itself is `Idempotent`.

    To refer to a call, the undo's parameters that share a name with the call's must be equal.
    Another argument may be the call's result, a part of that, one of its arguments or its run's
    key. If any of those others has the type of the result or of a part of it, one such must be
    that, or the run's key. So `refund(item, cents)` does not undo a `charge(cents)` that returned a
    payment. An undo with no parameters is for a call of its own run. One that finds no call does
    nothing, and one with limited attempts can still run out of them.
    """

    _is_idempotent: ClassVar[bool] = False

    def __init__(
        self,
        step: Step[Any],
        *,
        returns: Iterable[Any] | Callable[..., Iterable[Any]] | None = None,
        refuses: bool | None = None,
        undo: Step[Any] | None = None,
        matches: Callable[[Call, Call], bool] | None = None,
    ) -> None:
        if not isinstance(step, Step):
            raise DefinitionError(f"{type(self).__name__} takes a @step, not {kind_of(step)}")
        self._title = f"{type(self).__name__}({step.name})"
        if undo is not None and (undo is step or not isinstance(undo, Step)):
            raise DefinitionError(f"the undo of {self._title} must be another @step")
        if matches is not None:
            if undo is None:
                raise DefinitionError(f"{self._title} has matches=, and so needs undo=")
            signature(matches, f"matches of {self._title}", "call, undo_call")
        self._step, self._undo, self._matches, self._refuses = step, undo, matches, refuses
        self._key: Callable[..., object] | None = None
        self._returns: list[str] | Callable[..., Iterable[Any]] | None = None
        if callable(returns):
            self._returns = self._of_its_arguments("returns", returns)
        elif returns is not None:
            self._returns = self._written(returns)

    def _of_its_arguments(self, option: str, function: Callable[..., Any]) -> Callable[..., Any]:
        types = self._step._types
        names, count = types._names, types._positional
        try:
            inspect.signature(function).bind(*names[:count], **dict.fromkeys(names[count:]))
        except (TypeError, ValueError):
            raise DefinitionError(
                f"{option} of {self._title} must be a function of ({', '.join(names)})"
            ) from None
        return function

    def _written(self, results: object) -> list[str]:
        """As the flow would store them."""
        wanted = f"returns of {self._title} must be a list of its possible results"
        if isinstance(results, (str, bytes, dict)) or not isinstance(results, Iterable):
            raise DefinitionError(f"{wanted}, not {kind_of(results)}")
        try:
            written = list(dict.fromkeys(map(self._step._types.result.write, results)))
        except Error as error:
            raise DefinitionError(f"{wanted}, and {error}") from None
        if not written:
            raise DefinitionError(f"{wanted}, and it is empty")
        return written


class Idempotent(Service):
    """A step that happens once for each `attempt.idempotency_key`, and then repeats its result.

    `key` is for a service that goes by the step's arguments: it is a function of those, and while
    a call with the same key stands, another does nothing.
    """

    _is_idempotent = True

    def __init__(
        self,
        step: Step[Any],
        *,
        returns: Iterable[Any] | Callable[..., Iterable[Any]] | None = None,
        refuses: bool | None = None,
        undo: Step[Any] | None = None,
        matches: Callable[[Call, Call], bool] | None = None,
        key: Callable[..., object] | None = None,
    ) -> None:
        super().__init__(step, returns=returns, refuses=refuses, undo=undo, matches=matches)
        self._key = None if key is None else self._of_its_arguments("key", key)


class Services(World[Ledger]):
    """A world that counts the steps which it describes. `scene.world` is a `Ledger`.

    `handlers` and `changes` are as for any `World`, and leave the ledger as it is.

    For a service with state of its own, use a plain `World` with a handler whose effect is
    annotated `step.effect`. `step.arguments_of(effect)` gives its arguments, and its outcome's
    result is `step.reply(effect, result)` or a `StepFailed`.
    """

    def __init__(
        self,
        *services: Service,
        handlers: Iterable[object] = (),
        changes: Iterable[Callable[[Scene[Ledger]], Iterable[Outcome]]] = (),
    ) -> None:
        self._services: dict[str, Service] = {}
        for it in services:
            if not isinstance(it, Service):
                raise DefinitionError(
                    f"Services takes a Service(step) or an Idempotent(step) as each argument, "
                    f"not {kind_of(it)}"
                )
            if self._services.setdefault(it._step.name, it) is not it:
                raise DefinitionError(f"Services describes the step {it._step.name} twice")
        for it in services:
            if it._undo is not None:
                self._services.setdefault(it._undo.name, Idempotent(it._undo))
        super().__init__(Ledger(tuple(self._services)), handlers, changes)

    def _undone_by(self, step: Step[Any]) -> list[Service]:
        return [it for it in self._services.values() if it._undo and it._undo.name == step.name]
