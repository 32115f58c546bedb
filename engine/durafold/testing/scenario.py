"""Given these events, when this command comes, then these events follow."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from durafold.core.errors import Refused, UsageError
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import Send
from durafold.core.reactions import Answer, Reaction, Reader
from durafold.core.values import Command, Effect, Event, State, in_seconds
from durafold.log.fold import wrong_result
from durafold.log.instances import Instance
from durafold.runtime.commit.pending import pending_of
from durafold.runtime.effects.handlers import reactions_among
from durafold.runtime.front_ends.arguments import check_name, check_seconds, check_sends
from durafold.testing import moves, phrases
from durafold.testing.decisions import is_notice, judge
from durafold.testing.model import Broken, Model
from durafold.testing.requests import Asking, ReadAndSend
from durafold.testing.situations import Committed, Situation, beginning, commit

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)
E = TypeVar("E", bound=Event)
T = TypeVar("T", bound=State)


def given(machine: Machine[S, C, E], *events: E, key: str = "a") -> "Scenario[S, C, E]":
    """The instance that has had these events.

    `key` is what `decide` sees as `ctx.key`. Match a fresh id with `unittest.mock.ANY`.
    """
    _refuse_lists("given", events)
    model = Model([machine], commands=())
    instances = {(machine.name, check_name("a key", key)): _instance(machine, events)}
    return Scenario(model, key, beginning(model)._replace(instances=instances))


def _instance(machine: AnyMachine, events: tuple[Event, ...]) -> Instance:
    state = machine.state()
    for event in events:
        if type(event) not in machine.events:
            raise UsageError(f"{event!r} is not an event of machine {machine.name!r}")
        stored: Any = machine._codec.encode_event(event)[1]
        state = machine.evolve(state, stored)
        if type(state) is not machine.state:
            raise AssertionError(f"evolve failed on {event!r}: {wrong_result(machine, state)}")
    return Instance(state, len(events))


class Scenario(Generic[S, C, E]):
    """Each method returns a scenario, so they chain. The machine's invariants are checked too."""

    def __init__(
        self,
        model: Model,
        key: str,
        situation: Situation,
        decided: tuple[str, tuple[Event, ...] | Refused] | None = None,
    ) -> None:
        __tracebackhide__ = True
        self._model = model
        self._machine: Machine[S, C, E] = model.machines[0]
        self._key = key
        self._situation = situation
        self._decided = decided
        try:
            for (name, its_key), it in situation.instances.items():
                judge(model._named[name], its_key, state := model._named[name]._copy(it.state))
        except Broken as broken:
            raise AssertionError(f"{broken}, in {state!r}") from broken.__cause__

    @property
    def state(self) -> S:
        return self._machine._copy(self._situation.instances[self._machine.name, self._key].state)

    def state_of(self, machine: Machine[T, Any, Any], key: str) -> T:
        """Of any instance of the machines that were given."""
        return self._situation.scene(self._model).state(machine, key)

    def and_given(self, machine: AnyMachine, *events: Event, key: str) -> "Scenario[S, C, E]":
        """Another instance, for sends and reactions to meet."""
        _refuse_lists("and_given", events)
        at, name = self._situation, (machine.name, check_name("a key", key))
        if name in at.instances:
            raise UsageError(f"{phrases.instance(name)} is there already: give it another key")
        at = at._replace(instances={**at.instances, name: _instance(machine, events)})
        return Scenario(Model([*self._model.machines, machine], commands=()), self._key, at)

    def when(self, command: C, *, now: float | None = None) -> "Scenario[S, C, E]":
        """Decide `command` at the time `now`. The default is that of the command before it."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        sends = check_sends(self._model._fold, [Send(self._machine, self._key, command)])
        at = self._situation
        if now is not None:
            at = at._replace(microseconds=round(check_seconds("now", now) * 1e6))
        return self._after(repr(command), at, lambda: moves.request(self._model, at, tuple(sends)))

    def when_read(self, function: Callable[[Reader], Answer]) -> "Scenario[S, C, E]":
        """As `engine.read_and_send` does for this instance."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        at, asking = self._situation, Asking.of(ReadAndSend(self._machine, self._key, function))
        return self._after(phrases.sent(asking), at, lambda: moves.request(self._model, at, asking))

    def when_served(self, *reactions: Reaction) -> "Scenario[S, C, E]":
        """Serve the instance's first `Tell`, or effect of these reactions, that does not wait."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        if not all(isinstance(it, Reaction) for it in reactions):
            raise UsageError("when_served takes each Reaction as an argument")
        model, name = copy.copy(self._model), (self._machine.name, self._key)
        model._reactions = reactions_among(reactions)  # Its other effects need no handlers here.

        def serve() -> Committed:
            # Events that were given have opened no effects.
            at = commit(
                model, self._situation, lambda it: it.reconcile(self._machine, name[1], True)
            ).situation
            found = [it for it in at.keys.get(name, {}).items() if model._composes(it[0])]
            if not found:
                raise Broken("no Tell is pending, and no effect that these reactions serve")
            for effect, key in found:
                if (done := moves.serve(model, at, name, effect, key)) is None:
                    continue
                if is_notice(done.entries[0]):
                    error = (done.situation.instances[name].owed or {})[key].error
                    raise Broken(f"{phrases.effect(effect)} failed: {error}")
                return done
            return Committed(at, [], [])

        return self._after("serving it", self._situation, serve)

    def _after(
        self, title: str, at: Situation, work: Callable[[], Committed]
    ) -> "Scenario[S, C, E]":
        __tracebackhide__ = True
        try:
            done = work()
        except Refused as refusal:
            return Scenario(self._model, self._key, at, (title, refusal))
        except Broken as broken:
            raise AssertionError(str(broken)) from broken.__cause__
        events = tuple(event for _, it in done.transitions for event in it.events)
        return Scenario(self._model, self._key, done.situation, (title, events))

    def then(self, *events: Event) -> "Scenario[S, C, E]":
        """The commit has exactly these events, whichever their instance. With none: no commit."""
        __tracebackhide__ = True
        _refuse_lists("then", events)
        command, result = self._decision()
        self._expect_no_refusal()
        if result != events:
            raise _mismatch(f"{command} led to other events", events, result)
        return self

    def then_refused(self, code: str) -> "Scenario[S, C, E]":
        __tracebackhide__ = True
        command, result = self._decision()
        if not isinstance(result, Refused):
            raise _mismatch(f"{command} was not refused", [code], result)
        if result.code != code:
            raise _mismatch(f"{command} was refused for another reason", [code], [result.code])
        return Scenario(self._model, self._key, self._situation)

    def then_pending(self, *effects: Effect) -> "Scenario[S, C, E]":
        """Exactly these effects are pending, in any order."""
        __tracebackhide__ = True
        self._expect_no_refusal()
        _refuse_lists("then_pending", effects)
        effects = tuple(map(in_seconds, effects))
        found = list(pending_of(self._machine, self._key, self.state))
        matched = all(it in found for it in effects) and all(it in effects for it in found)
        if not matched or len(found) != len(effects):
            raise _mismatch("other effects are pending", effects, found)
        return self

    def _decision(self) -> tuple[str, tuple[Event, ...] | Refused]:
        if self._decided is None:
            raise UsageError("there is no decision to look at: call when(command) first")
        return self._decided

    def _expect_no_refusal(self) -> None:
        __tracebackhide__ = True
        if self._decided is not None and isinstance(refusal := self._decided[1], Refused):
            raise AssertionError(f"{self._decided[0]} was refused ({refusal.code}): {refusal}")


def _refuse_lists(function: str, values: tuple[object, ...]) -> None:
    if any(isinstance(value, (list, tuple)) for value in values):
        raise UsageError(f"{function} takes each as an argument, not a list: write *[...]")


def _mismatch(what: str, expected: Any, found: Any) -> AssertionError:
    def listed(values: Any) -> str:
        return ", ".join(map(repr, values)) or "none"

    return AssertionError(f"{what}\n  expected: {listed(expected)}\n  found:    {listed(found)}")
