"""The places at which a flow waits and the ways between them, found by playing runs of it.

A run's state holds its history, so no two are alike and a survey of states would not end. Each run
is given made-up results and failures, those that were not yet tried at that place first.
"""

import dis
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from msgspec import inspect as info

from durafold import Command, Context, Error
from durafold.core import digests, models, shapes
from durafold.flows import Cancel, Failure, Flow, FlowState, Start, Wait
from durafold.flows import state as flows
from durafold.flows.payloads import Payload
from durafold.testing import samples
from durafold.testing.canonical import EPOCH, simulated_id
from durafold.testing.survey import MOST_DECISIONS, PATIENCE

START, CANCELLED = "new", "cancelled"

_LONGEST_RUN = 1500
_RISKS = (0.0, 0.05, 0.3)
"""How often a run is given a failure or a cancel that was tried before. They take turns."""


class Way(NamedTuple):
    source: str
    target: str
    outcome: str
    command: str


class _Move(NamedTuple):
    place: str
    outcome: str
    command: Command
    is_usual: bool


class _Context(Context):
    __slots__ = ("_ids",)

    def __init__(self) -> None:
        self.key, self.now, self._ids = "a", float(EPOCH), 0

    def new_id(self) -> str:
        self._ids += 1
        return simulated_id(self._ids)


def place_of(wait: Wait) -> str:
    words = {"step": "", "sleep": "sleep", "send": "send to "}.get(wait.kind, f"{wait.kind} ")
    return f"{words}{wait.name} ({wait.line})"


class Playing:
    """`examples` are starts and messages to use in place of made-up ones."""

    def __init__(self, flow: Flow[..., Any, Any], examples: Sequence[Command]) -> None:
        self._flow, self._examples = flow, examples
        self._chance = random.Random(0)
        self._compared = _compared(flow.function.__code__)
        self._results = {("step", it.name): it._types.result for it in flow.steps}
        for child in (flow, *digests.reached(Flow, [flow.function], flow._own)):
            self._results["child", child.name] = child._types.result
        self._made_up: dict[Payload, list[str]] = {}
        self._tried: set[tuple[str, str, bool]] = set()
        self._ways: dict[tuple[Way, bool], None] = {}
        """With whether a cancel was yet to have its effect."""
        self._decisions = self._last_news = 0
        self.steps: set[str] = set()
        """Those that some run has called."""

    def ways(self, tick: Callable[[int], object]) -> list[Way]:
        starts = [it for it in self._examples if isinstance(it, Start)] or [
            Start(self._flow.name, it) for it in self._values(self._flow._types.arguments)
        ]
        log = logging.getLogger("durafold")  # Made-up values make runs fail, which is no news.
        was_disabled, log.disabled = log.disabled, True
        try:
            while starts and self._decisions < min(self._last_news + PATIENCE, MOST_DECISIONS):
                for risk in _RISKS:
                    self._play(self._chance.choice(starts), risk)
                tick(self._decisions)
        finally:
            log.disabled = was_disabled
        found = [
            way._replace(outcome=CANCELLED, command=Cancel.__stored_name__) if is_cancel else way
            for way, is_cancel in self._ways
            # Any wait may be cancelled, so that is drawn only where the flow does something then.
            if not is_cancel or (way.target != CANCELLED and (way, False) not in self._ways)
        ]
        return list(dict.fromkeys(found))

    def _play(self, start: Command, risk: float) -> None:
        flow, ctx = self._flow, _Context()
        state, is_cancel = flow.state(), False
        move = _Move(START, "started", start, True)
        for _ in range(_LONGEST_RUN):
            self._decisions += 1
            try:
                events = list(flow.decide(state, move.command, ctx))
            except Exception:  # The engine would not commit this either.
                return
            is_cancel |= isinstance(move.command, Cancel)
            outcome, targets = move.outcome, []
            for event in events:
                state = flow.evolve(state, event)
                if isinstance(event, flows.WaitBegun):
                    targets.append(place_of(event.wait))
                    self.steps.add(event.wait.name)
                elif isinstance(event, flows.Finished):
                    targets.append(event.phase)
                elif isinstance(event, flows.Restarted):
                    outcome = f"{move.outcome}, restarted"
            for target in targets:
                way = Way(move.place, target, outcome, move.command.__stored_name__)
                if (way, is_cancel) not in self._ways:
                    self._ways[way, is_cancel], self._last_news = None, self._decisions
            is_cancel &= not targets
            if state.done or (chosen := self._choose(state, risk)) is None:
                return
            move = chosen

    def _choose(self, state: FlowState[Any], risk: float) -> _Move | None:
        moves = list(self._moves(state, self._chance.choice(state.waits)))
        usual = [it for it in moves if it.is_usual] or moves
        new = [
            it for it in moves if (it.place, it.outcome, state.cancel_requested) not in self._tried
        ]
        if not moves:
            return None
        move = self._chance.choice(new or (moves if self._chance.random() < risk else usual))
        self._tried.add((move.place, move.outcome, state.cancel_requested))
        return move

    def _moves(self, state: FlowState[Any], wait: Wait) -> Iterator[_Move]:
        place, number, choice = place_of(wait), wait.number, self._chance.choice
        if wait.kind == "receive":
            payload = self._flow._messages[wait.name]
            given = [it for it in self._examples if it.__stored_name__ == wait.name]
            if given or self._values(payload):
                message = choice(given) if given else payload.read(choice(self._values(payload)))
                yield _Move(place, "received", message, True)
        if wait.until is not None:
            outcome = "elapsed" if wait.kind == "sleep" else "timed out"
            yield _Move(place, outcome, flows.EndWait(number), True)
        elif wait.kind == "send":
            yield _Move(place, "delivered", flows.EndWait(number), True)
            yield _Move(place, "refused", flows.FailWait(number, Failure("", "")), False)
        elif wait.kind != "receive":
            result = self._results.get((wait.kind, wait.name))
            if result is not None and (values := self._values(result)):
                yield _Move(place, "returned", flows.EndWait(number, choice(values)), True)
            failure = Failure("step_failed", "", "", wait.name, choice([True, False]))
            yield _Move(place, "failed", flows.FailWait(number, failure), False)
        if not state.cancel_requested:
            yield _Move(place, CANCELLED, Cancel(), False)

    def _values(self, payload: Payload) -> list[str]:
        """Samples of its type, and what the flow's code compares things with."""
        if payload not in self._made_up:
            node = shapes.type_of(payload._hint)
            values = samples.of_type(node)
            if isinstance(node, (info.StructType, models.ModelType)):
                names = [it.name for it in node.fields]
                values += [
                    samples.build(node.cls, {it: getattr(one, it) for it in names} | {name: value})
                    for one in list(values)
                    for name in names
                    for value in self._compared.get(name, ())
                ]
            else:
                values += [it for some in self._compared.values() for it in some]
            self._made_up[payload] = list(dict.fromkeys(_written(payload, values)))
        return self._made_up[payload]


def _written(payload: Payload, values: list[Any]) -> Iterator[str]:
    for value in values:
        try:
            yield payload.write(value)
        except Error:
            continue


def _compared(code: CodeType) -> dict[str, list[Any]]:
    """The constants in tests such as `cents >= 100`, and their neighbours, by that name."""
    found = defaultdict[str, list[Any]](list)
    each = list(dis.get_instructions(code))
    for subject, constant, test in zip(each, each[1:], each[2:], strict=False):
        if test.opname == "COMPARE_OP" and constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            value = constant.argval
            near = [value - 1, value + 1] if type(value) in (int, float) else []
            found[str(subject.argval)] += [value, *near]
    return found
