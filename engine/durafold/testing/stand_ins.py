"""The handlers that take the place of a flow's steps, whose bodies are never run.

Made-up results are each value of a bool, a literal, an enum or a union; 1 and 0; a text or a UUID
that is the call's own; and collections of no and one item. `check` draws no others. A refusal is
one fault, and so is running out of limited attempts.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import inspect as info

from durafold.core import annotations, shapes
from durafold.core.errors import AttemptFailed, DefinitionError, Error
from durafold.core.handlers import Handler, Retry
from durafold.core.machine import AnyMachine
from durafold.core.values import Attempt, Effect
from durafold.flows.errors import StepFailed
from durafold.flows.flow import Flow
from durafold.flows.history import History
from durafold.flows.state import EndWait, WaitBegun, line_of, place_of
from durafold.flows.steps import Step, StepEffect, last_attempt
from durafold.testing import phrases, samples
from durafold.testing.canonical import simulated_id
from durafold.testing.ledger import Call, Ledger, undone_by
from durafold.testing.services import Service, Services
from durafold.testing.world import Outcome, Scene, World

_MOST_REPEATS = 2
"""How often one call of a step is counted, however many of its attempts arrive."""

_FREE_CALLS = 3
"""So many equal calls in a run may each have any result. Later ones get the results in turn, and
another counts as a fault, or a loop that polls would have no end."""


def steps_of(machines: Iterable[AnyMachine]) -> list[Step[Any]]:
    return list({step: None for it in machines if isinstance(it, Flow) for step in it.steps})


def check_services(world: World[Any], machines: Sequence[AnyMachine]) -> None:
    steps = steps_of(machines)
    for it in world._services.values() if isinstance(world, Services) else ():
        if it._step not in steps:
            raise DefinitionError(
                f"the world describes {it._step.name}, which no flow of this model calls"
            )
        if any(it._step.effect in handler._effects for handler in world._handlers):
            raise DefinitionError(f"the world describes {it._step.name}, and has a handler for it")


def check_results(world: World[Any], machines: Sequence[AnyMachine]) -> None:
    """Not when a model is made, since a scenario has one and runs no step."""
    services = world._services.values() if isinstance(world, Services) else ()
    given = {it._step.name for it in services if it._returns is not None}
    given |= {cls.__stored_name__ for it in world._handlers for cls in it._effects}
    for it in steps_of(machines):
        if not (it.name in given or it._types.never_returns or _made_up(it, simulated_id(0))):
            raise DefinitionError(
                f"no result of {it.name} can be made up from its annotation: list some, as in "
                f"Services(Service({it.name}, returns=[...]))"
            )


def plain_steps(
    world: World[Any], handlers: Sequence[Handler], machines: Sequence[AnyMachine]
) -> set[type[Effect]]:
    """The effects whose outcomes depend neither on other calls nor on how often they have failed,
    unless their attempts are limited."""
    services = world._services.values() if isinstance(world, Services) else ()
    keyed = [it._step for it in services if it._key is not None]
    effects: set[type[Effect]] = {it.effect for it in steps_of(machines) if it not in keyed}
    return effects.difference(*(it._effects for it in handlers))


def with_steps(
    world: World[Any], handlers: Sequence[Handler], machines: Sequence[AnyMachine], by_name: bool
) -> list[Handler]:
    """Adds a handler for each step that has none. One that the user wrote gets the step's rules
    for failing. `by_name` is for two versions, where a service stands for the step of either."""
    steps = {it.effect: it for it in steps_of(machines)}
    found: list[Handler] = []
    for handler in handlers:
        if steps.keys().isdisjoint(handler._effects):
            found.append(handler)
            continue
        for cls in handler._effects:
            serve = _serving(cls, annotations.title(handler.function), handler.function)
            narrowed = dataclasses.replace(handler, function=serve)
            found.append(_as_step(steps[cls], narrowed) if cls in steps else narrowed)
    served = {cls for it in handlers for cls in it._effects}
    for step in (it for cls, it in steps.items() if cls not in served):
        stand_in = _StandIn(step, world, by_name)
        found.append(_as_step(step, Handler(_serving(step.effect, step.name, stand_in.outcomes))))
    return found


def _serving(cls: type[Effect], title: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def serve(effect: Effect, attempt: Attempt, scene: Scene[Any]) -> Any:
        given = function(effect, attempt, scene)
        is_step = isinstance(effect, StepEffect) and isinstance(given, Iterable)
        return map(_for_the_engine, given) if is_step else given

    serve.__name__, serve.__annotations__["effect"] = title, cls
    return serve


def _for_the_engine(it: Outcome) -> Outcome:
    if isinstance(it, Outcome) and isinstance(it.result, StepFailed):
        return dataclasses.replace(it, result=last_attempt(it.result))
    return it


def _as_step(step: Step[Any], handler: Handler) -> Handler:
    return dataclasses.replace(
        handler,
        retry=step.retry if handler.retry == Retry() else handler.retry,
        on_failure=step.on_failure,
        on_give_up=step.on_give_up,
        interruptible=handler.interruptible or step.interruptible,
    )


class _StandIn:
    def __init__(self, step: Step[Any], world: World[Any], by_name: bool) -> None:
        self._step = step
        self._service: Service | None = None
        self._undoes: list[Service] = []
        self._refuses = True
        if isinstance(world, Services):
            service = world._services.get(step.name)
            if service is not None and (by_name or service._step is step):
                self._service, self._undoes = service, world._undone_by(step)
                self._refuses = not self._undoes if service._refuses is None else service._refuses

    def outcomes(
        self, effect: StepEffect, attempt: Attempt, scene: Scene[Any]
    ) -> Iterator[Outcome]:
        """The caller adds attempts that don't arrive, and replies that are lost or late."""
        world = scene.world
        if (earlier := self._earlier(effect, attempt, world)) is not None:
            yield Outcome(EndWait(effect.number, earlier._result), note="as before")
            yield from self._running_out(attempt, [world])
            return
        results = self._results(effect, attempt)
        turn = _turn(effect, attempt, scene, len(results))
        worlds = [self._after(effect, attempt, it, world) for it in results]
        for place, (result, after) in enumerate(zip(results, worlds, strict=True)):
            yield Outcome(EndWait(effect.number, result), after, fault=turn not in (None, place))
        if self._refuses or not results:
            refusal = AttemptFailed(phrases.REFUSED, park=True, uncertain=False)
            yield Outcome(refusal, fault=bool(results))
        yield from self._running_out(attempt, list(dict.fromkeys([world, *worlds])), world)

    def _running_out(
        self, attempt: Attempt, worlds: list[Any], before: Any = None
    ) -> Iterator[Outcome]:
        """As one fault, or a step with more attempts than there are faults would never fail."""
        if attempt.number < (self._step.retry.attempts or 0):
            for after in worlds:
                note = "" if len(worlds) == 1 or after == before else "though it has happened"
                failure = AttemptFailed(phrases.EXHAUSTED, park=True)
                yield Outcome(failure, after, fault=True, note=note)

    def _results(self, effect: StepEffect, attempt: Attempt) -> list[str]:
        if (service := self._service) is None or service._returns is None:
            return _made_up(self._step, attempt.idempotency_key)
        if not callable(service._returns):
            return service._returns
        args, kwargs = self._step.arguments_of(effect)
        return service._written(service._returns(*args, **kwargs))

    def _earlier(self, effect: StepEffect, attempt: Attempt, ledger: Ledger) -> Call | None:
        """The call for which an idempotent service takes this one."""
        if (service := self._service) is None or not service._is_idempotent:
            return None
        calls = ledger.calls(self._step)
        same = [it for it in calls if it._idempotency_key == attempt.idempotency_key]
        if (key := service._key) is not None:

            def key_of(step: Step[Any], arguments: str) -> object:
                args, kwargs = step._types.read(arguments)
                return key(*args, **kwargs)

            wanted = key_of(self._step, effect.arguments)
            same = [
                it for it in calls if not it.undone and key_of(it.step, it._arguments) == wanted
            ]
        return same[0] if same else None

    def _after(self, effect: StepEffect, attempt: Attempt, result: str, ledger: Ledger) -> Ledger:
        if self._service is None:
            return ledger
        key = attempt.idempotency_key
        if sum(it._idempotency_key == key for it in ledger._calls) >= _MOST_REPEATS:
            return ledger
        step = self._step
        call = Call(
            step, attempt.machine, attempt.key, effect.number, key, effect.arguments, result
        )
        undone = [undone_by(call, ledger.calls(it._step), it._matches) for it in self._undoes]
        return ledger._with(call, [it for some in undone for it in some])


def _turn(effect: StepEffect, attempt: Attempt, scene: Scene[Any], count: int) -> int | None:
    """Which of so many results is due. None while any may come."""
    if count < 2:
        return None
    state = scene.state(scene._machines[attempt.machine], attempt.key)
    if (place := place_of(state.waits, effect.number)) < 0:
        return None
    calls: int = state.history.lines_after(History()).count(line_of(WaitBegun(state.waits[place])))
    return None if calls <= _FREE_CALLS else calls % count


@functools.lru_cache(maxsize=4096)
def _made_up(step: Step[Any], key: str) -> list[str]:
    """A text or a UUID is this call's own, so that an undo can be told which call it is for."""

    def leaf(node: Any) -> list[Any]:
        text = f"{step.name}-{key}"
        match node:
            case info.AnyType():
                return [text]
            case info.StrType() if not node.pattern:
                fits = (node.min_length or 0) <= len(text) <= (node.max_length or len(text))
                return [text] if fits else []
            case info.UUIDType():
                return [uuid.UUID(key)]
            case info.IntType() | info.FloatType():
                make = int if isinstance(node, info.IntType) else float
                return [make(it) for it in (1, 0) if samples.fits(node, it)]
        return []

    written: dict[str, None] = {}
    if not step._types.never_returns:
        payload = step._types.result
        for value in samples.of_type(shapes.type_of(payload._hint), leaf=leaf):
            with contextlib.suppress(Error):
                written[payload.write(value)] = None
    return list(written)
