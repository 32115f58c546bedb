"""Judges the commits of sends, reactions and `read_and_send` by the states just before them.

It calls the user's functions anew, and shares nothing with the engine's serving of them.

That catches a second delivery and a stale read. Across an upgrade, only that the commit ends its
effect is checked.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from durafold.core import annotations
from durafold.core.errors import Error, Refused
from durafold.core.machine import Machine
from durafold.core.messages import Send
from durafold.core.reactions import Answer, Reader
from durafold.core.values import Command, Context, Effect, State, Tell
from durafold.log.entry import Entry
from durafold.log.instances import Owed
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.pending import pending_of
from durafold.testing import phrases
from durafold.testing.canonical import simulated_id
from durafold.testing.decisions import by_decision, is_notice, transition
from durafold.testing.model import Broken, Model
from durafold.testing.requests import ReadAndSend

S = TypeVar("S", bound=State)
States = Mapping[Name, Any]


class _Reader(Reader):
    def __init__(self, name: Name, states: States) -> None:
        super().__init__(*name)
        self._states = states

    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        found = self._states.get((machine.name, key))
        return None if found is None else machine._copy(found)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        found = self._states.items()
        return {key: machine._copy(it) for (name, key), it in found if name == machine.name}


def _answer(
    model: Model, name: Name, states: States, function: Callable[..., Answer], *args: object
) -> Sequence[Send] | None:
    """None as well if it raises, since nothing may be committed then either."""
    try:
        answer = function(*args, _Reader(name, states))
    except Exception:
        return None
    return [Send(model._named[name[0]], name[1], answer)] if isinstance(answer, Command) else answer


def check_ended(effect: Effect, key: str, commit: list[Entry]) -> None:
    if not is_notice(commit[0]) and not any(key in it.closed for it in commit):
        raise Broken(
            f"{phrases.effect(effect)} was served by a commit that leaves it pending, so its "
            "commands would be delivered twice"
        )


def check_served(
    model: Model, name: Name, effect: Effect, since: float, states: States, commit: list[Entry]
) -> None:
    """`states` are of the instances that have events, and `since` is when it became pending."""
    if is_notice(commit[0]):
        return
    title = f"{phrases.effect(effect)} of {phrases.instance(name)}"
    replay = _Replay(model, title, states, commit, since)
    if not isinstance(effect, Tell):
        function = model._reactions[type(effect)].function
        replay.expect(_answer(model, name, states, function, effect), function)
        return
    machine, reply = model._named[name[0]], effect.then
    try:
        replay.decide(Send(model._named[effect.machine], effect.key, effect.command))
    except Refused as refusal:
        (tell,) = (it for it in pending_of(machine, name[1], states[name]) if it == effect)
        if not isinstance(tell, Tell) or tell.refused is None:
            raise Broken(f"{title} was refused, and yet it was settled") from None
        reply = tell.refused(refusal)
    replay.expect([Send(machine, name[1], reply)], machine.pending)


def check_request(model: Model, request: ReadAndSend, states: States, commit: list[Entry]) -> None:
    name = (request.machine.name, request.key)
    replay = _Replay(model, f"read_and_send for {phrases.instance(name)}", states, commit, 0.0)
    replay.expect(_answer(model, name, states, request.function) or [], request.function)


def overdue(model: Model, owing: Iterable[tuple[Name, Effect, Owed]], states: States) -> str | None:
    """Names a send or a reaction that could be served now, and has not been tried."""
    for name, effect, owed in owing:
        if owed.failures or owed.parked or name[0] not in model._served:
            continue
        title = f"{phrases.effect(effect)} of {phrases.instance(name)}"
        if isinstance(effect, Tell):
            return f"{title} is not delivered"
        reaction = model._reactions.get(type(effect))
        if reaction and _answer(model, name, states, reaction.function, effect) is not None:
            return f"{title} is not woken, though its reaction has an answer"
    return None


class _Replay:
    """Decides commands anew, and ticks off the commit's decisions."""

    def __init__(
        self, model: Model, title: str, states: States, commit: list[Entry], since: float
    ) -> None:
        self._model, self._title, self._states = model, title, dict(states)
        self._left = [it for it in by_decision(commit) if not is_notice(it[0])]
        self._now = max(commit[0].at / 1e6, since)

    def decide(self, send: Send) -> None:
        machine, name, ids = send.machine, (send.machine.name, send.key), list[str]()

        def new_id() -> str:
            ids.append(simulated_id(10**7 + len(ids)))
            return ids[-1]

        state = self._states.get(name, machine.state())
        ctx = Context(send.key, self._now, new_id)
        if not (events := tuple(machine.decide(machine._copy(state), send.command, ctx))):
            return
        if not self._left or (self._left[0][0].machine, self._left[0][0].key) != name:
            raise self._differs(f"lacks {send.command!r} to {phrases.instance(name)}")
        found = transition(machine, state, self._left.pop(0))
        is_alike = list(map(type, events)) == list(map(type, found.events))
        if not is_alike or (not ids and events != found.events):
            raise self._differs(f"has {found.events!r} where {events!r} was due")
        self._states[name] = found.after

    def expect(self, sends: Sequence[Send] | None, source: object) -> None:
        if sends is None:
            raise self._differs(f"was made, though {annotations.title(source)} has no answer")
        for send in sends:
            try:
                self.decide(send)
            except Error as error:
                raise self._differs(f"was made, though {send.command!r} is refused") from error
        if self._left:
            extra = self._left[0][0]
            where = phrases.instance((extra.machine, extra.key))
            raise self._differs(f"has a {extra.command} to {where} too many")

    def _differs(self, problem: str) -> Broken:
        return Broken(
            f"by the states just before it, the commit of {self._title} {problem}. If your "
            "functions depend on nothing but their arguments, this is the engine's fault"
        )
