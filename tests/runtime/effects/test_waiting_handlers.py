"""A handler that waits on the engine does not starve what it waits for, or else is reported."""

import contextlib
import threading

import pytest
import trio

from durafold import Effect, Handler, Machine, Send, WaitTimeout, blocking, open_engine
from durafold.runtime.effects import jobs, lending
from durafold.testing.disk import Drive
from tests.runtime.effects.test_backlog import paging
from tests.support.hosts import simulated
from tests.support.machines import (
    Finish,
    Task,
    Want,
    Work,
    decide_task,
    evolve_task,
    is_done,
    task,
)
from tests.support.programs import eventually


class Census:
    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def counting(self):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        try:
            yield
        finally:
            with self._lock:
                self.now -= 1


def parents(count):
    return [Send(task, str(it), Want()) for it in range(count)]


def tree(depth, census, threaded=False):
    """A key with fewer than `depth` slashes has a child."""

    async def work(effect: Work, attempt, engine):
        with census.counting():
            if attempt.key.count("/") < depth:
                await engine.send(task, attempt.key + "/", Want())
                await engine.wait(task, attempt.key + "/", is_done)
        return Finish()

    def in_a_thread(effect: Work, attempt, engine):
        with census.counting():
            if attempt.key.count("/") < depth:
                engine.send(task, attempt.key + "/", Want())
                engine.wait(task, attempt.key + "/", is_done)
        return Finish()

    return in_a_thread if threaded else work


async def all_done(engine, count):
    for it in range(count):
        await engine.wait(task, str(it), is_done, timeout=100)


def test_more_parents_than_the_usual_limit_finish(front, location):
    async def scenario():
        work = tree(1, Census(), threaded=front.name == "blocking")
        async with front.open(location, [task], handlers=[work]) as engine:
            await front.call(engine.send_all(parents(300)))
            for it in range(300):
                await front.call(engine.wait(task, str(it), is_done, timeout=100))

    front.run(scenario)


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_chosen_limit_runs_that_many_trees_at_once(location, threaded):
    handler = Handler(tree(2, census := Census(), threaded), concurrency=3)
    async with open_engine(location, [task], handlers=[handler]) as engine:
        await engine.send_all(parents(12))
        await all_done(engine, 12)
    assert census.most <= 3 * 3


async def test_a_child_that_waits_in_the_table_is_fetched_for_its_parent(autojump_clock):
    async with paging(Drive(), [task], [Handler(tree(1, Census()), concurrency=2)]) as engine:
        await engine.send_all(parents(50))
        await all_done(engine, 50)


async def test_a_place_is_lent_through_another_handlers_wait(autojump_clock):
    class Relay(Effect):
        pass

    def pending(state) -> list[Relay]:
        return [Relay()] if state.wanted else []

    middle = Machine("middle", Task, decide_task, evolve_task, pending)

    async def work(effect: Work, attempt, engine):
        if "/" not in attempt.key:
            await engine.send(middle, attempt.key, Want())
            await engine.wait(middle, attempt.key, is_done)
        return Finish()

    async def relay(effect: Relay, attempt, engine):
        await engine.send(task, attempt.key + "/", Want())
        await engine.wait(task, attempt.key + "/", is_done)
        return Finish()

    async with simulated(Drive(), [task, middle], [Handler(work, concurrency=2), relay]) as engine:
        await engine.send_all(parents(10))
        await all_done(engine, 10)


async def test_a_handler_in_a_subscription_lends_its_place(autojump_clock):
    async def work(effect: Work, attempt, engine):
        if "/" not in attempt.key:
            await engine.send(task, attempt.key + "/", Want())
            async for record in engine.subscribe(machine=task, key=attempt.key + "/"):
                if record.type == "Finished":
                    break
        return Finish()

    async with simulated(Drive(), [task], [Handler(work, concurrency=2)]) as engine:
        await engine.send_all(parents(10))
        await all_done(engine, 10)


def at_a_gate(census):
    """Each waits for an instance that only the effect of "opener" moves on."""

    async def work(effect: Work, attempt, engine):
        if attempt.key == "opener":
            return [
                Send(task, "gate", Want()),
                Send(task, "gate", Finish()),
                Send(task, "opener", Finish()),
            ]
        with census.counting():
            await engine.wait(task, "gate", is_done)
        return Finish()

    return work


async def test_under_the_usual_limit_even_an_unrelated_effect_gets_a_place(location):
    async with open_engine(location, [task], handlers=[at_a_gate(Census())]) as engine:
        await engine.send_all(parents(300))
        await engine.send(task, "opener", Want())
        await all_done(engine, 300)


@pytest.mark.parametrize(
    ("limit", "most", "reason"),
    [
        ({"concurrency": 256}, 256, "only an awaited instance's effect can take a place"),
        ({}, 256 + 10, "no more may wait at once"),
    ],
)
async def test_waits_that_can_get_no_place_are_bounded_and_reported_once(
    autojump_clock, caplog, monkeypatch, limit, most, reason
):
    monkeypatch.setattr(jobs, "MOST_TASKS", 40)
    async with simulated(Drive(), [task], [Handler(at_a_gate(census := Census()), **limit)]) as it:
        await it.send_all([*parents(300), Send(task, "opener", Want())])
        with pytest.raises(WaitTimeout, match=reason):
            await it.wait(task, "0", is_done, timeout=15)
    assert census.most == most
    (message,) = caplog.messages
    assert "possible deadlock" in message and reason in message and "task 'gate'" in message


def test_a_limit_of_one_stays_a_lock_and_its_deadlock_is_reported(location, caplog, monkeypatch):
    monkeypatch.setattr(lending, "_STUCK_SECONDS", 0.3)
    handler = Handler(tree(1, census := Census(), threaded=True), concurrency=1)
    with blocking.open_engine(location, [task], handlers=[handler], close_timeout=0) as engine:
        engine.send(task, "0", Want())
        eventually(lambda: "concurrency=1 never lets two attempts overlap" in caplog.text)
        assert "The attempt for task '0' waits for task '0/'" in caplog.text and census.most == 1


async def test_no_attempt_starts_while_the_limit_is_at_work(autojump_clock):
    working = Census()

    async def work(effect: Work, attempt, engine):
        if "/" not in attempt.key:
            await engine.send_all(Send(task, f"{attempt.key}/{n}", Want()) for n in range(5))
            async with trio.open_nursery() as nursery:
                for n in range(5):
                    nursery.start_soon(engine.wait, task, f"{attempt.key}/{n}", is_done)
        with working.counting():
            await trio.sleep(1)
        return Finish()

    async with simulated(Drive(), [task], [Handler(work, concurrency=3)]) as engine:
        await engine.send_all(parents(7))
        await all_done(engine, 7)
    assert working.most == 3
