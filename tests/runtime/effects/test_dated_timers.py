"""Timers that are given a datetime. The test's clock stands for the monotonic one."""

import time
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
import trio

from durafold import Command, Event, Machine, MachineFault, State, Timer
from durafold.testing import Model, explore, given
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.fronts import front, location
from tests.support.hosts import EPOCH, VirtualHost, simulated

__all__ = ["front", "location"]

HOUR = 3600
BERLIN = ZoneInfo("Europe/Berlin")


class Diary(State):
    times: tuple[datetime, ...] = ()
    rang_at: tuple[float, ...] = ()


class Book(Command):
    times: tuple[datetime, ...]


class Ring(Command):
    pass


class Booked(Event):
    times: tuple[datetime, ...]


class Rang(Event):
    at: float


def decide(state, command: Book | Ring, ctx):
    return [Booked(command.times) if isinstance(command, Book) else Rang(ctx.now)]


def evolve(state, event: Booked | Rang):
    if isinstance(event, Booked):
        return Diary(event.times)
    left = tuple(it for it in state.times if it.timestamp() > event.at)
    return Diary(left, (*state.rang_at, event.at))


def pending(state) -> list[Timer]:
    return [Timer(it, Ring()) for it in state.times]


diary = Machine("diary", Diary, decide, evolve, pending)


def book(*seconds, zone=BERLIN):
    return Book(tuple(datetime.fromtimestamp(it, zone) for it in seconds))


def stepped(drive, offset=0):
    host = VirtualHost(SimulatedDisk(drive))
    host.offset = offset
    return host


@pytest.mark.parametrize("zone", [UTC, BERLIN, timezone(timedelta(hours=-9.5))])
async def test_a_datetime_is_stored_as_seconds_and_fires_at_its_instant(autojump_clock, zone):
    async with simulated(Drive(), [diary]) as engine:
        await engine.send(diary, "k", book(EPOCH + 7.25, zone=zone))
        (timer,) = engine.pending_effects(diary, "k")
        assert timer.data == {"at": EPOCH + 7.25, "command": "Ring"}
        await engine.wait(diary, "k", lambda it: it.rang_at)
    assert trio.current_time() == pytest.approx(7.25)


async def test_a_naive_datetime_is_refused_with_the_remedy():
    async with simulated(Drive(), [diary]) as engine:
        with pytest.raises(MachineFault, match=r"2030-01-01T00:00:00, has no time zone.*tzinfo"):
            await engine.send(diary, "k", Book((datetime(2030, 1, 1),)))
        assert engine.version(diary, "k") == 0


async def test_the_two_readings_of_a_repeated_hour_are_two_timers():
    first = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN)
    async with simulated(Drive(), [diary]) as engine:
        await engine.send(diary, "k", Book((first, first.replace(fold=1))))
        times = sorted(it.data["at"] for it in engine.pending_effects(diary, "k"))
    assert times == [first.timestamp(), first.timestamp() + HOUR]


async def test_many_datetimes_keep_their_keys_while_others_fire(autojump_clock):
    async with simulated(Drive(), [diary]) as engine:
        await engine.send(diary, "k", book(*range(EPOCH + 1, EPOCH + 101)))
        keys = {it.idempotency_key for it in engine.pending_effects(diary, "k")}
        await trio.sleep(10.5)
        left = {it.idempotency_key for it in engine.pending_effects(diary, "k")}
    assert left < keys and len(left) == 90


@pytest.mark.parametrize(
    ("steps", "fires_after"),
    [
        ([(10, -60)], 160),
        ([(99.99, -60)], 160),
        ([(10, 40)], 60),
        ([(10, 8 * HOUR)], 10),
        ([(10, 40), (10, 0)], 100),
        ([(10, -HOUR), (110, 0)], 120),
    ],
)
async def test_a_datetime_fires_when_the_wall_clock_shows_it(autojump_clock, steps, fires_after):
    host = stepped(drive := Drive())
    async with simulated(drive, [diary], host=host) as engine:
        await engine.send(diary, "k", book(EPOCH + 100))
        for pause, offset in steps:
            await trio.sleep(pause)
            host.offset = offset
        await engine.wait(diary, "k", lambda it: it.rang_at)
    assert trio.current_time() == pytest.approx(fires_after, abs=0.3)


async def test_a_datetime_waits_for_a_clock_that_was_set_back_between_engines(autojump_clock):
    async with simulated(drive := Drive(), [diary]) as engine:
        await engine.send(diary, "k", book(EPOCH + 10))
    async with simulated(drive, [diary], host=stepped(drive, -60)) as engine:
        await engine.wait(diary, "k", lambda it: it.rang_at)
    assert trio.current_time() == pytest.approx(70, abs=0.3)


def test_each_front_end_and_store_follows_the_wall_clock(front, location, monkeypatch):
    real, offset = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + offset[0] * 10**9)
    now = time.time()

    async def scenario():
        async with front.open(location, [diary]) as engine:
            offset[0] = -HOUR
            await front.call(engine.send(diary, "far", book(now + 2 * HOUR)))
        async with front.open(location, [diary]) as engine:
            offset[0] = -2 * HOUR
            # A server takes both for due. The later one shows when the first would have fired.
            await front.call(engine.send(diary, "back", book(now - HOUR)))
            await front.call(engine.send(diary, "near", book(time.time() - 2 * HOUR + 0.1)))
            await front.call(engine.wait(diary, "near", lambda it: it.rang_at, timeout=60))
            assert not engine.state(diary, "back").rang_at
            offset[0] = 8 * HOUR  # As after a suspend.
            for key in ("back", "far"):
                await front.call(engine.wait(diary, key, lambda it: it.rang_at, timeout=60))

    front.run(scenario)


def test_a_scenario_and_the_explorer_take_datetimes():
    wish = book(1_700_000_010, 1_700_000_020)
    given(diary).when(wish).then_pending(*(Timer(it, Ring()) for it in wish.times))
    assert explore(Model([diary], commands=[wish]), commands=1).complete
