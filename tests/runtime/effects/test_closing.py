"""What becomes of the handlers that are running when their engine closes."""

import asyncio
import threading
import time

import pytest
import trio
import trio.testing

import durafold
from durafold import AttemptFailed, Handler, Send, aio, blocking
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.fronts import front, location
from tests.support.hosts import ROOT, simulated
from tests.support.machines import Finish, Want, Work, journal, task, write

__all__ = ["front", "location"]

settled = trio.testing.wait_all_tasks_blocked


def is_closing(engine):
    return engine._runtime.effects.is_closing


def left_in(location):
    with blocking.open_engine(location, [task]) as engine:
        return engine.state(task, "k").done, engine.pending_effects()


@pytest.mark.parametrize("plain", [True, False])
def test_the_result_of_a_handler_that_finishes_while_closing_is_committed(front, location, plain):
    attempts = []

    def in_a_thread(effect: Work, attempt, engine):
        attempts.append(attempt)
        while not is_closing(engine):
            time.sleep(0.005)
        engine.send(journal, "k", write("the engine still serves it"))
        return Finish()

    async def on_the_loop(effect: Work, attempt, engine):
        attempts.append(attempt)
        while not is_closing(engine):
            await (trio.sleep if front.name == "blocking" else front.sleep)(0.005)
        await engine.send(journal, "k", write("the engine still serves it"))
        return Finish()

    async def scenario():
        handler = in_a_thread if plain else Handler(on_the_loop, trio=front.name == "blocking")
        options = {"handlers": [handler], "close_timeout": 600}
        async with front.open(location, [task, journal], **options) as engine:
            await front.call(engine.send(task, "k", Want()))
            await front.until(lambda: attempts)

    front.run(scenario)
    assert left_in(location) == (("it",), [])
    assert [it.cancelled for it in attempts] == [False]


def test_a_handler_that_is_too_slow_is_cancelled_and_what_it_then_returns_is_dropped(
    front, location
):
    attempts = []

    def work(effect: Work, attempt):
        attempts.append(attempt)
        while not attempt.cancelled:
            time.sleep(0.005)
        return Finish("only half done")

    async def scenario():
        async with front.open(location, [task], handlers=[work], close_timeout=0.05) as engine:
            await front.call(engine.send(task, "k", Want()))
            await front.until(lambda: attempts)

    front.run(scenario)
    done, (pending,) = left_in(location)
    assert (done, pending.failures) == ((), 0)


def sleeper(runs):
    async def work(effect: Work, attempt):
        runs.append(effect.name)
        await trio.sleep(float(effect.name))
        return Finish(effect.name)

    return work


async def reopened(drive):
    async with simulated(drive, [task]) as engine:
        return engine.state(task, "k"), engine.pending_effects()


@pytest.mark.parametrize(
    ("options", "done", "took"),
    [({}, ("4",), 5), ({"close_timeout": 7}, ("4", "6"), 7), ({"close_timeout": 0}, (), 0)],
)
async def test_closing_waits_five_seconds_unless_told_otherwise(
    autojump_clock, tmp_path, monkeypatch, options, done, took
):
    monkeypatch.setattr("durafold.runtime.host.Host.threads", False)
    async with durafold.open_engine(tmp_path, [task], handlers=[sleeper([])], **options) as engine:
        await engine.send_all([Send(task, "k", Want(it)) for it in ("4", "6", "99")])
        await trio.sleep(0.001)
    assert trio.current_time() == pytest.approx(took, abs=0.01)
    async with durafold.open_engine(tmp_path, [task]) as engine:
        assert engine.state(task, "k").done == done


async def test_closing_starts_nothing_and_ends_with_the_last_handler(autojump_clock):
    drive, runs = Drive(), []
    handler = Handler(sleeper(runs), concurrency=1)
    async with simulated(drive, [task], [handler], close_timeout=60) as engine:
        await engine.send_all([Send(task, "k", Want(it)) for it in ("2", "3")])
        await settled()
    assert (runs, trio.current_time()) == (["2"], 2)
    assert (await reopened(drive))[0].wanted == ("3",)


async def test_closing_does_not_wait_for_an_interruptible_handler(autojump_clock):
    drive, handler = Drive(), Handler(sleeper([]), interruptible=True)
    async with simulated(drive, [task], [handler], close_timeout=60) as engine:
        await engine.send(task, "k", Want("2"))
        await settled()
    assert trio.current_time() == 0 and (await reopened(drive))[0].wanted == ("2",)


@pytest.mark.parametrize("how", ["cancelled", "exception"])
async def test_a_block_that_is_left_abruptly_commits_results_too(autojump_clock, how):
    drive = Drive()
    with pytest.raises((trio.TooSlowError, SystemExit)), trio.fail_after(1):
        async with simulated(drive, [task], [sleeper([])], close_timeout=5) as engine:
            await engine.send(task, "k", Want("2"))
            await trio.sleep(0.5 if how == "exception" else 99)
            raise SystemExit
    assert (await reopened(drive))[0].done == ("2",)


async def test_a_failure_while_closing_is_recorded(autojump_clock):
    async def work(effect: Work, attempt):
        await trio.sleep(1)
        raise AttemptFailed("busy", retry_after=30)

    async with simulated(drive := Drive(), [task], [work], close_timeout=5) as engine:
        await engine.send(task, "k", Want())
        await settled()
    assert [it.error for it in (await reopened(drive))[1]] == ["busy"]


@pytest.mark.parametrize(("locked_for", "done"), [(8, ("1",)), (99, ())])
async def test_a_result_that_came_in_time_waits_for_the_lock_as_a_send_would(
    autojump_clock, locked_for, done
):
    drive = Drive()
    other = SimulatedDisk(drive)

    async def let_go():
        await trio.sleep(locked_for)
        other.kill()

    async with trio.open_nursery() as nursery:
        async with simulated(drive, [task], [sleeper([])], close_timeout=5) as engine:
            await engine.send(task, "k", Want("1"))
            await settled()
            other.try_lock(other.open(ROOT, 0))
            nursery.start_soon(let_go)
        assert trio.current_time() < 5 + 10
    assert (await reopened(drive))[0].done == done


def test_a_thread_that_never_ends_is_left_behind(tmp_path):
    begun, released = threading.Event(), threading.Event()

    def work(effect: Work, attempt):
        begun.set()
        released.wait()
        return Finish()

    try:
        with blocking.open_engine(tmp_path, [task], handlers=[work], close_timeout=0) as engine:
            engine.send(task, "k", Want())
            begun.wait()
    finally:
        released.set()
    assert left_in(tmp_path)[0] == ()


def test_cancelling_the_tasks_of_a_closing_program_fails_no_attempt(tmp_path):
    async def main():
        begun = asyncio.Event()

        async def work(effect: Work, attempt, engine):
            begun.set()
            while not is_closing(engine):
                await asyncio.sleep(0.005)
            asyncio.current_task().cancel()
            await asyncio.sleep(600)

        async with aio.open_engine(tmp_path, [task], handlers=[work], close_timeout=600) as engine:
            await engine.send(task, "k", Want())
            await begun.wait()

    asyncio.run(main())
    assert [it.failures for it in left_in(tmp_path)[1]] == [0]


@pytest.mark.parametrize("seconds", [-1, None, "5", float("nan")])
def test_a_close_timeout_that_is_no_time_is_refused(tmp_path, seconds):
    with (
        pytest.raises(durafold.UsageError, match="close_timeout must be 0 or more seconds"),
        blocking.open_engine(tmp_path / "data", [task], close_timeout=seconds),
    ):
        pass
    assert not (tmp_path / "data").exists()
