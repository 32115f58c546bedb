"""Given these events, when this command comes, then these events follow."""

from typing import Any, Generic, TypeVar

from durafold.core.errors import Refused, UsageError
from durafold.core.machine import Machine
from durafold.core.messages import Send
from durafold.core.values import Command, Effect, Event, State
from durafold.log.fold import wrong_result
from durafold.log.instances import Instance
from durafold.runtime.arguments import check_name, check_seconds, check_sends
from durafold.runtime.pending import pending_of
from durafold.testing.decisions import judge
from durafold.testing.model import Broken, Model
from durafold.testing.situations import Situation, beginning, commit

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)
E = TypeVar("E", bound=Event)


def given(machine: Machine[S, C, E], *events: E, key: str = "a") -> "Scenario[S, C, E]":
    """The instance that has had these events."""
    _refuse_lists("given", events)
    model, state = Model([machine], commands=()), machine.state()
    for event in events:
        if type(event) not in machine.events:
            raise UsageError(f"{event!r} is not an event of machine {machine.name!r}")
        stored: Any = machine._codec.encode_event(event)[1]
        state = machine.evolve(state, stored)
        if type(state) is not machine.state:
            raise AssertionError(f"evolve failed on {event!r}: {wrong_result(machine, state)}")
    instances = {(machine.name, check_name("a key", key)): Instance(state, len(events))}
    return Scenario(model, key, beginning(model)._replace(instances=instances))


class Scenario(Generic[S, C, E]):
    """Each method returns a scenario, so they chain. The machine's invariants are checked too."""

    def __init__(
        self,
        model: Model,
        key: str,
        situation: Situation,
        decided: tuple[C, tuple[Event, ...] | Refused] | None = None,
    ) -> None:
        __tracebackhide__ = True
        self._model = model
        self._machine: Machine[S, C, E] = model.machines[0]
        self._key = key
        self._situation = situation
        self._decided = decided
        try:
            judge(self._machine, key, self.state)
        except Broken as broken:
            raise AssertionError(f"{broken}, in {self.state!r}") from broken.__cause__

    @property
    def state(self) -> S:
        return self._machine._copy(self._situation.instances[self._machine.name, self._key].state)

    def when(self, command: C, *, now: float | None = None) -> "Scenario[S, C, E]":
        """Decide `command` at the time `now`. The default is that of the command before it."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        sends = check_sends(self._model._fold, [Send(self._machine, self._key, command)])
        at = self._situation
        if now is not None:
            at = at._replace(microseconds=round(check_seconds("now", now) * 1e6))
        try:
            done = commit(self._model, at, lambda batch: batch.send(sends, "", ""))
        except Refused as refusal:
            return Scenario(self._model, self._key, at, (command, refusal))
        except Broken as broken:
            raise AssertionError(str(broken)) from broken.__cause__
        events = done.transitions[0][1].events if done.transitions else ()
        return Scenario(self._model, self._key, done.situation, (command, events))

    def then(self, *events: E) -> "Scenario[S, C, E]":
        """The command led to exactly these events. With none: it was ignored."""
        __tracebackhide__ = True
        _refuse_lists("then", events)
        command, result = self._decision()
        self._expect_no_refusal()
        if result != events:
            raise _mismatch(f"{command!r} led to other events", events, result)
        return self

    def then_refused(self, code: str) -> "Scenario[S, C, E]":
        __tracebackhide__ = True
        command, result = self._decision()
        if not isinstance(result, Refused):
            raise _mismatch(f"{command!r} was not refused", [code], result)
        if result.code != code:
            raise _mismatch(f"{command!r} was refused for another reason", [code], [result.code])
        return Scenario(self._model, self._key, self._situation)

    def then_pending(self, *effects: Effect) -> "Scenario[S, C, E]":
        """Exactly these effects are pending, in any order."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        _refuse_lists("then_pending", effects)
        found = list(pending_of(self._machine, self._key, self.state))
        matched = all(it in found for it in effects) and all(it in effects for it in found)
        if not matched or len(found) != len(effects):
            raise _mismatch("other effects are pending", effects, found)
        return self

    def _decision(self) -> tuple[C, tuple[Event, ...] | Refused]:
        if self._decided is None:
            raise UsageError("there is no decision to look at: call when(command) first")
        return self._decided

    def _expect_no_refusal(self) -> None:
        __tracebackhide__ = True
        if self._decided is not None and isinstance(refusal := self._decided[1], Refused):
            raise AssertionError(f"{self._decided[0]!r} was refused ({refusal.code}): {refusal}")


def _refuse_lists(function: str, values: tuple[object, ...]) -> None:
    if any(isinstance(value, (list, tuple)) for value in values):
        raise UsageError(f"{function} takes each as an argument, not a list: write *[...]")


def _mismatch(what: str, expected: Any, found: Any) -> AssertionError:
    def listed(values: Any) -> str:
        return ", ".join(map(repr, values)) or "none"

    return AssertionError(f"{what}\n  expected: {listed(expected)}\n  found:    {listed(found)}")
