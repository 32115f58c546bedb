"""Coroutines are kept only to save replays, and never change an answer."""

import contextlib
import gc
import logging
import sys
import warnings
from types import CoroutineType

import pytest

from durafold import Attempt, Context, Send
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step
from durafold.flows.cache import RUNNERS
from durafold.testing import Model, Outcome, World, check, explore
from tests.flows.playing import Ping, do


@step
def double(attempt: Attempt, number: int) -> int:
    return 2 * number


def apply(flow, state, command, key="k"):
    for event in flow.decide(state, command, Context(key, 0.0, str)):
        state = flow.evolve(state, event)
    flow.pending(state)
    return state


@pytest.mark.thorough
def test_a_long_run_enters_its_function_once(location, caplog):
    @flow
    async def long(run: Run) -> int:
        logging.getLogger("test").warning("entered")
        total = sum(await run.all(map(double, range(300))))
        for number in range(20):
            total += await double(number)
        return total

    with open_engine(location, [long], handlers=[double], cache_bytes=1 << 16) as engine:
        engine.send(long, "k", long.start())
        assert engine.wait(long, "k", lambda it: it.done, timeout=60).result == 299 * 300 + 19 * 20
    assert caplog.messages.count("entered") == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_an_earlier_state_of_a_long_run_that_has_ended_needs_no_replay(restarts, caplog):
    """The table is saved in a thread, which may ask for `pending` of a state after the end."""

    @flow(receives=[Ping])
    async def long(run: Run, count: int) -> None:
        logging.getLogger("test").warning(f"entered with {count}")
        for _ in range(count):
            await run.receive(Ping)
        if restarts:
            run.restart(long.start(1))

    earlier = apply(long, apply(long, long.state(), long.start(2)), Ping("a" * 3000))
    later = apply(long, earlier, Ping())
    assert later.done != restarts
    long.pending(earlier)
    long.pending(later)
    assert caplog.messages == ["entered with 2", *["entered with 1"] * restarts]
    assert apply(long, earlier, Ping()) == later


@flow(receives=[Ping])
async def collecting(run: Run, count: int) -> str:
    return "".join([(await run.receive(Ping)).text for _ in range(count)])


def test_branches_of_one_state_each_get_their_own_answer():
    states = {"": apply(collecting, collecting.state(), collecting.start(3))}
    for _ in range(3):
        states = {
            said + text: apply(collecting, state, Ping(text))
            for text in ("a" * 3000, "b" * 3000, "")
            for said, state in states.items()
        }
    assert [it.result for it in states.values()] == list(states)


@pytest.mark.thorough
def test_two_engines_take_turns_at_one_run(location):
    other = flow(collecting.function, receives=[Ping])
    with open_engine(location, [collecting]) as first, open_engine(location, [other]) as second:
        first.send(collecting, "k", collecting.start(6))
        for text in "abc":
            second.send(other, "k", Ping(text))
            state = first.send(collecting, "k", Ping(text.upper())).state
    assert state.result == "aAbBcC"


@pytest.mark.thorough
def test_sleeping_runs_keep_few_coroutines_and_dropping_one_does_nothing(tmp_path, capfd):
    @flow(receives=[Ping])
    async def sleeper(run: Run) -> None:
        async def branch():
            try:
                await run.receive(Ping, timeout=3600)
            finally:
                run.now()

        try:
            await run.all([branch(), branch()], limit=1)
        finally:
            await do("last")

    keys = [str(it) for it in range(600)]
    with warnings.catch_warnings(action="error"), open_engine(tmp_path, [sleeper]) as engine:
        engine.send_all([Send(sleeper, key, sleeper.start()) for key in keys])
        alive = [it for it in gc.get_objects() if type(it) is CoroutineType and it.cr_frame]
        assert sum(it.cr_code is sleeper.function.__code__ for it in alive) < 256
        assert {it.effect for it in engine.pending_effects()} == {"Timer"}
        engine.send_all([Send(sleeper, "0", Ping())] * 2)
        assert [it.name for it in engine.state(sleeper, "0").waits] == ["do"]
    assert capfd.readouterr().err == ""


def test_a_run_that_catches_everything_can_be_dropped(monkeypatch):
    @flow(receives=[Ping])
    async def stubborn(run: Run) -> None:
        while True:
            with contextlib.suppress(BaseException):
                await run.receive(Ping)

    monkeypatch.setattr(sys, "unraisablehook", lambda complaint: None)
    state = apply(stubborn, stubborn.state(), stubborn.start())
    assert apply(stubborn, state, Ping("a")).waits == apply(stubborn, state, Ping("b")).waits
    RUNNERS.clear()


@flow
async def adding(run: Run) -> list[int]:
    order = []

    async def branch(number):
        order.append(await double(number))

    await run.all([branch(1), branch(2)])
    return [*order, await double(sum(order))]


def double_or_not(effect: double.effect, attempt, scene):
    """The world lists the results in the order of their steps' numbers."""
    if known := dict(scene.world).get(effect.number):
        yield Outcome(double.reply(effect, known))
        return
    (number,), _ = double.arguments_of(effect)
    for result in (number, 10 * number):
        yield Outcome(double.reply(effect, result), scene.world | {(effect.number, result)})


@pytest.mark.thorough
def test_the_explorer_and_the_checker_get_each_branch_its_own_results():
    seen = set()

    def results_are_the_worlds(scene):
        if (state := scene.state(adding, "a")).done:
            seen.add(tuple(state.result))
            return sorted(state.result) == sorted(it for _, it in scene.world)
        return None

    world = World(frozenset(), [double_or_not])
    model = Model([adding], world, commands=[adding.start()], invariants=[results_are_the_worlds])
    explore(model)
    assert len(seen) == 2 * 2 * 2 * 2
    check(model, histories=10)
