"""An effect may carry a JSON body."""

from typing import Any

import pytest

from durafold import (
    AttemptFailed,
    Command,
    Effect,
    Event,
    Handler,
    Machine,
    Retry,
    State,
    UnstorableEvent,
)
from durafold.blocking import open_engine


class Hook(State):
    round: int = 0


class Next(Command):
    pass


class Advanced(Event):
    pass


class Call(Effect):
    body: dict[Any, Any] | list[Any]


def hook(*bodies):
    """A machine that owes the first body after one command, the second after two, and so on."""

    def decide(state, command: Next, ctx):
        return [Advanced()]

    def evolve(state, event: Advanced):
        return Hook(state.round + 1)

    def pending(state) -> list[Call]:
        return [Call(it) for it in bodies[state.round - 1 : state.round] if state.round]

    return Machine("hook", Hook, decide, evolve, pending)


def test_equal_bodies_are_one_effect_in_any_order_and_after_a_restart(tmp_path):
    first = {"a": [1, {"b": None}], "c": {2: "two"}}
    machine, keys = hook(first, dict(reversed(first.items())), {**first, "a": [1]}), []
    for _ in range(3):
        with open_engine(tmp_path, [machine]) as engine:
            engine.send(machine, "k", Next())
            (owed,) = engine.pending_effects()
            keys.append(owed.idempotency_key)
    assert keys[0] == keys[1] != keys[2]
    assert owed.data == {"body": {"a": [1], "c": {"2": "two"}}}


@pytest.mark.parametrize(("item", "problem"), [(float("nan"), "nan"), (object(), "an object")])
def test_a_body_that_is_not_json_is_refused_with_its_path(tmp_path, item, problem):
    with (
        open_engine(tmp_path, [machine := hook([{"a": item}])]) as engine,
        pytest.raises(UnstorableEvent, match=rf"Call.body\[0\]\['a'\] holds {problem}"),
    ):
        engine.send(machine, "k", Next())


def test_each_attempt_gets_a_body_of_its_own(tmp_path):
    machine, seen = hook({"to": ["ada"]}), []

    def call(effect: Call, attempt):
        seen.append(effect.body.pop("to"))
        if attempt.number == 1:
            raise AttemptFailed("again")
        return Next()

    with open_engine(tmp_path, [machine], handlers=[Handler(call, retry=Retry(delay=0))]) as engine:
        engine.send(machine, "k", Next())
        engine.wait(machine, "k", lambda state: state.round == 2, timeout=60)
    assert seen == [["ada"], ["ada"]]
