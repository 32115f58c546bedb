"""A schedule that starts flows, and a flow that keeps to a `Cron` itself."""

import time
from datetime import datetime

import pytest

from durafold import Attempt, Send
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step
from durafold.schedules import Cron, Declare, Schedule
from tests.support.fronts import location

__all__ = ["location"]

AT_HALF_PAST_TWO = Cron("30 2 * * *", "Europe/Berlin")


@step
def describe(attempt: Attempt, at: datetime) -> str:
    return f"{at:%d %H:%M %Z}"


@flow
async def report(run: Run, at: datetime) -> str:
    return await describe(at)


@flow
async def twice(run: Run, cron: Cron) -> list[str]:
    said = []
    for _ in range(2):
        await run.sleep(at := cron.next(run.now()))
        said.append(await describe(at))
    return said


reports = Schedule("reports", lambda slot: Send(report, slot.key, report.start(slot.at)))


@pytest.fixture
def set_clock(monkeypatch):
    real, offset = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + offset[0])

    def set_clock(text):
        offset[0] = round(datetime.fromisoformat(text).timestamp() * 1e9) - real()

    set_clock("2025-03-28T12:00Z")
    return set_clock


def test_a_schedule_starts_a_flow_for_each_slot_across_a_change_of_the_clocks(location, set_clock):
    with open_engine(location, [reports, report], handlers=[describe]) as engine:
        engine.send(reports, "de", Declare(AT_HALF_PAST_TWO, missed="all"))
        set_clock("2025-03-31T12:00Z")
        expected = {
            "reports:de:2025-03-29T01:30:00Z": "29 02:30 CET",
            "reports:de:2025-03-30T01:00:00Z": "30 03:00 CEST",
            "reports:de:2025-03-31T00:30:00Z": "31 02:30 CEST",
        }
        for key, result in expected.items():
            assert engine.wait(report, key, lambda it: it.done, timeout=60).result == result
        assert engine.states(report).keys() == expected.keys()


def test_a_flow_sleeps_until_the_times_of_a_cron(tmp_path, set_clock):
    with open_engine(tmp_path, [twice], handlers=[describe]) as engine:
        first = engine.send(twice, "k", twice.start(AT_HALF_PAST_TWO)).state.waits
        set_clock("2025-03-29T12:00Z")
        engine.wait(twice, "k", lambda it: it.waits != first and it.waits[0].until, timeout=60)
    with open_engine(tmp_path, [twice], handlers=[describe]) as engine:
        set_clock("2025-03-30T12:00Z")
        state = engine.wait(twice, "k", lambda it: it.done, timeout=60)
    assert state.result == ["29 02:30 CET", "30 03:00 CEST"]
