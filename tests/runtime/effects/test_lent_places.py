"""Which waits of an attempt lend its place among its handler's `concurrency`, and for how long."""

import pytest
import trio

from durafold import AttemptFailed, Handler, Send, WaitTimeout
from durafold.testing.disk import Drive
from tests.support.hosts import simulated
from tests.support.machines import Finish, Want, Work, is_done, task


def two_places(parent):
    """One place is taken for good by "hog". Other keys than "parent" finish at once."""

    async def work(effect: Work, attempt, engine):
        if attempt.key == "hog":
            await trio.sleep_forever()
        if attempt.key == "parent":
            await parent(attempt, engine)
        return Finish()

    return simulated(Drive(), [task], [Handler(work, concurrency=2)])


async def fill_both(engine):
    await engine.send_all([Send(task, key, Want()) for key in ("hog", "parent")])
    await trio.sleep(1)


async def test_a_place_is_lent_while_one_of_two_waits_for_an_instance_lasts(autojump_clock):
    async def parent(attempt, engine):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(engine.wait, task, "child", is_done)
            with trio.move_on_after(0.5):
                await engine.wait(task, "child", is_done)

    async with two_places(parent) as engine:
        await fill_both(engine)
        await engine.send(task, "child", Want())
        await engine.wait(task, "parent", is_done, timeout=1)


async def test_a_subscription_to_every_instance_lends_no_chosen_place(autojump_clock):
    async def parent(attempt, engine):
        async for record in engine.subscribe():
            if record.key == "signal":
                return

    async with two_places(parent) as engine:
        await fill_both(engine)
        await engine.send(task, "other", Want())
        with pytest.raises(WaitTimeout):
            await engine.wait(task, "other", is_done, timeout=1)
        await engine.send(task, "signal", Finish())
        await engine.wait(task, "other", is_done, timeout=1)
        assert is_done(engine.state(task, "parent"))


async def test_a_wait_that_an_attempt_leaves_behind_lends_nothing_for_the_next(autojump_clock):
    may_end = trio.Event()

    async def parent(attempt, engine):
        if attempt.number == 1:
            nursery.start_soon(engine.wait, task, "child", is_done)
            await trio.sleep(0.1)
            raise AttemptFailed("once more")
        await may_end.wait()

    async with two_places(parent) as engine, trio.open_nursery() as nursery:
        await fill_both(engine)
        await trio.sleep(5)
        await engine.send(task, "child", Want())
        with pytest.raises(WaitTimeout):
            await engine.wait(task, "child", is_done, timeout=1)
        may_end.set()
        await engine.wait(task, "child", is_done, timeout=1)
        await engine.send(task, "later", Want())
        await engine.wait(task, "later", is_done, timeout=1)


async def test_attempts_that_wait_for_each_other_lend_each_place_once(autojump_clock):
    awaited = {"a": ("b", "c"), "b": ("a", "c"), "unrelated": ("nobody",)}
    running = []

    async def work(effect: Work, attempt, engine):
        if attempt.key == "c":
            running.append(effect.name)
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            for key in awaited[attempt.key]:
                nursery.start_soon(engine.wait, task, key, is_done)

    async with simulated(Drive(), [task], [Handler(work, concurrency=3)]) as engine:
        await engine.send_all([Send(task, key, Want()) for key in awaited])
        await trio.sleep(1)
        await engine.send_all([Send(task, "c", Want(name)) for name in "xyz"])
        await trio.sleep(1)
        assert len(running) == 2
