"""Timers and backoffs when the wall clock jumps. The test's clock stands for the monotonic one."""

import itertools
import time

import pytest
import trio

from durafold import (
    AttemptFailed,
    Command,
    Effect,
    Event,
    Handler,
    Machine,
    Retry,
    State,
    Timer,
)
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.fronts import front, location
from tests.support.hosts import EPOCH, VirtualHost, simulated
from tests.support.machines import Arm, Finish, Want, Work, alarm, is_done, task

__all__ = ["front", "location"]

HOUR = 3600


class Beat(State):
    next: float = 0.0
    count: int = 0
    working: bool = False


class Tick(Command):
    pass


class Rest(Command):
    pass


class Ticked(Event):
    next: float
    count: int
    working: bool = False


class Chore(Effect):
    pass


def beating(style, period=10):
    """Each way of writing a recurring timer."""

    def decide(state, command: Tick | Rest, ctx):
        if isinstance(command, Rest):
            after = ctx.now + period if style == "from the end of its work" else state.next
            return [Ticked(after, state.count)]
        start = state.next if style.startswith("fixed rate") and state.next else ctx.now
        return [Ticked(start + period, state.count + 1, "work" in style)]

    def evolve(state, event: Ticked):
        return Beat(event.next, event.count, event.working)

    def pending(state) -> list[Timer | Chore]:
        return [Chore()] if state.working else [Timer(state.next, Tick())] if state.next else []

    return Machine("beat", Beat, decide, evolve, pending)


async def chore(effect: Chore, attempt):
    await trio.sleep(0.1)
    return Rest()


STYLES = ["fixed delay", "fixed rate", "with work", "fixed rate, work", "from the end of its work"]


def stepped(drive, offset=0):
    host = VirtualHost(SimulatedDisk(drive))
    host.offset = offset
    return host


async def gaps_between_ticks(engine, beat, how_many):
    times, first = [], engine.state(beat, "k").count
    for count in range(first + 1, first + how_many + 2):
        await engine.wait(beat, "k", lambda it, count=count: it.count >= count, timeout=11)
        times.append(trio.current_time())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("moment", [0.05, 5])
async def test_a_recurring_timer_keeps_its_pace_after_a_step_back(autojump_clock, style, moment):
    beat, host = beating(style), stepped(drive := Drive())
    async with simulated(drive, [beat], [chore], host=host) as engine:
        await engine.send(beat, "k", Tick())
        await trio.sleep(moment)
        host.offset = -HOUR
        assert await gaps_between_ticks(engine, beat, 3) == pytest.approx([10] * 3, abs=0.25)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("between", ["nothing", "saving", "compaction"])
async def test_a_recurring_timer_keeps_its_pace_across_restarts(autojump_clock, style, between):
    beat, drive = beating(style), Drive()
    async with simulated(drive, [beat], [chore]) as engine:
        await engine.send(beat, "k", Tick())
        await trio.sleep(5)
    for _ in range(2):
        async with simulated(drive, [beat], [chore], host=stepped(drive, -HOUR)) as engine:
            assert await gaps_between_ticks(engine, beat, 1) == pytest.approx([10], abs=0.25)
            await trio.sleep(1)
            if between == "saving":
                await engine._runtime.upkeep.save()
            elif between == "compaction":
                await engine.compact()


async def test_a_recurring_timer_comes_back_in_step_with_the_wall_clock(autojump_clock):
    beat, host = beating("fixed rate"), stepped(drive := Drive())
    async with simulated(drive, [beat], [chore], host=host) as engine:
        await engine.send(beat, "k", Tick())
        await trio.sleep(1)
        host.offset = -0.5
        await engine.wait(beat, "k", lambda it: it.count == 9)
        assert host.microseconds() / 1e6 == pytest.approx(EPOCH + 80, abs=0.001)


async def test_a_timer_that_is_set_after_a_step_back_goes_by_the_new_time(autojump_clock):
    beat, host = beating("fixed delay"), stepped(drive := Drive())
    async with simulated(drive, [beat, alarm], [chore], host=host) as engine:
        await engine.send(beat, "k", Tick())
        host.offset = -HOUR
        await trio.sleep(15)
        await engine.send(alarm, "k", Arm(20))
        state = await engine.wait(alarm, "k", lambda it: it.rang_at)
        assert (trio.current_time(), *state.rang_at) == pytest.approx((35, EPOCH - HOUR + 35))


@pytest.mark.parametrize("restart", [False, True])
async def test_no_backoff_outlasts_its_length_after_a_step_back(autojump_clock, restart):
    host, times = stepped(drive := Drive()), []

    async def work(effect: Work, attempt):
        times.append(trio.current_time())
        if attempt.number < 3:
            raise AttemptFailed("down")
        return Finish()

    handler = Handler(work, retry=Retry(delay=10, jitter=0))
    async with simulated(drive, [task], [handler], host=host) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(4)
        host.offset = -HOUR
        if not restart:
            await engine.wait(task, "k", is_done, timeout=60)
    async with simulated(drive, [task], [handler], host=stepped(drive, -HOUR)) as engine:
        await engine.wait(task, "k", is_done, timeout=60)
    assert times == pytest.approx([0, 14, 34] if restart else [0, 10, 30], abs=0.01)


@pytest.mark.parametrize(
    ("offsets", "fires_after"),
    [([-HOUR], 100), ([8 * HOUR], 10), ([40], 60), ([40, 0], 100), ([-HOUR, 0], 100)],
)
async def test_a_timer_fires_when_either_clock_says_so(autojump_clock, offsets, fires_after):
    host = stepped(drive := Drive())
    async with simulated(drive, [alarm], host=host) as engine:
        await engine.send(alarm, "k", Arm(100))
        for offset in offsets:
            await trio.sleep(10)
            host.offset = offset
        state = await engine.wait(alarm, "k", lambda it: it.rang_at)
    assert trio.current_time() == pytest.approx(fires_after, abs=0.3)
    assert state.rang_at[0] >= EPOCH + 100


async def test_a_backoff_that_ran_out_during_a_suspend_ends_soon(autojump_clock):
    async def work(effect: Work, attempt):
        if attempt.number == 1:
            raise AttemptFailed("busy", retry_after=HOUR)
        return Finish()

    host = stepped(drive := Drive())
    async with simulated(drive, [task], [work], host=host) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(10)
        host.offset = HOUR
        await engine.wait(task, "k", is_done, timeout=0.3)


def test_each_front_end_and_store_follows_a_step_either_way(front, location, monkeypatch):
    real, offset = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + offset[0] * 10**9)
    beat = beating("with work", period=0.01)

    async def scenario():
        handlers = [Handler(chore, trio=True)]
        async with front.open(location, [alarm], handlers=[]) as engine:
            await front.call(engine.send(alarm, "k", Arm(HOUR)))
            if "://" not in location:  # A server's engine takes it only when it is nearly due.
                await front.until(
                    lambda: engine._runtime.effects._board.delays.deadline < float("inf")
                )
            offset[0] = 8 * HOUR
            await front.call(engine.wait(alarm, "k", lambda it: it.rang_at, timeout=60))
        async with front.open(location, [beat], handlers=handlers) as engine:
            await front.call(engine.send(beat, "k", Tick()))
        offset[0] = 0
        async with front.open(location, [beat], handlers=handlers) as engine:
            await front.call(engine.wait(beat, "k", lambda it: it.count > 2, timeout=60))

    front.run(scenario)
