"""Schedules on real stores, front ends and processes."""

import contextlib
import random
import time

import pytest

from durafold.blocking import open_engine
from durafold.schedules import Cron, Declare
from tests.kits.schedule.jobs import MACHINES, jobs, journal
from tests.support.fronts import front, location
from tests.support.programs import hear, program

__all__ = ["front", "location"]

HOUR, DAY = 3600, 86_400


def test_each_front_end_and_store_follows_the_clock_both_ways(front, location, monkeypatch):
    real, offset = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + round(offset[0] * 1e9))
    daily = Declare(Cron("0 3 * * *", "Asia/Kolkata"))
    # A week ago, so that a server takes each slot for due and leaves the waiting to the engine.
    first = daily.cron.next(time.time() - 7 * DAY).timestamp()

    async def slots_at(engine, moment, count):
        offset[0] = moment - time.time()
        state = await front.call(
            engine.wait(journal, "k", lambda it: len(it.slots) >= count, timeout=60)
        )
        return [(it - first) / DAY for it in state.slots]

    async def scenario():
        async with front.open(location, MACHINES) as engine:
            await slots_at(engine, first - HOUR, 0)
            await front.call(engine.send(jobs, "k", daily))
            assert await slots_at(engine, first, 1) == [0]
            await slots_at(engine, first - HOUR, 0)
        async with front.open(location, MACHINES) as engine:
            assert not (await front.call(engine.send(jobs, "k", daily))).events
            assert await slots_at(engine, first + DAY, 2) == [0, 1]
            assert await slots_at(engine, first + 20.5 * DAY, 3) == [0, 1, 20]

    front.run(scenario)


WORKER = """
    from durafold.schedules import Cron, Declare
    from tests.kits.schedule.jobs import MACHINES, jobs

    real, start = time.time_ns, int(sys.argv[2])
    time.time_ns = lambda: start + (real() - start) * 10  # A slot every 100 ms.
    with open_engine(sys.argv[1], MACHINES) as engine:
        for key in "abc":
            engine.send(jobs, key, Declare(Cron("* * * * * *"), missed="all"))
        say("declared")
        sys.stdin.read()
"""


@pytest.mark.parametrize(
    "kills", [pytest.param(3, marks=pytest.mark.thorough), pytest.param(40, marks=pytest.mark.soak)]
)
def test_each_slot_is_sent_once_by_processes_that_are_killed(location, kills):
    rng, start = random.Random(kills), time.time_ns()
    location += "&lease=2" * ("://" in location)
    with contextlib.ExitStack() as stack, open_engine(location, [journal]) as engine:

        def worker():
            return stack.enter_context(program(WORKER, location, start))

        def await_more(key, count):
            wanted = len(engine.state(journal, key).slots) + count
            engine.wait(journal, key, lambda it: len(it.slots) >= wanted, timeout=60)

        workers = [worker() for _ in range(3)]
        for _ in range(kills):
            assert hear(workers[0]) == "declared"
            await_more(rng.choice("abc"), rng.randint(1, 3))
            workers.pop(0).kill()
            workers.append(worker())
        for key in "abc":
            await_more(key, 2)
            slots = engine.state(journal, key).slots
            assert slots == tuple(slots[0] + it for it in range(len(slots)))
