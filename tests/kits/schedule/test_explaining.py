"""What the command says of a schedule."""

import time

import pytest

from durafold import Send
from durafold.blocking import open_engine
from durafold.schedules import Cron, Declare, Remove
from tests.kits.schedule.jobs import MACHINES, Shut, jobs, journal
from tests.support.hosts import EPOCH
from tests.views.support import explained, invoke, texts

APP = ("--app", "tests.kits.schedule.jobs:MACHINES")
NIGHTLY = Declare(Cron("0 3 * * *", "Europe/Berlin"))


@pytest.fixture
def days(monkeypatch):
    days = [0]
    monkeypatch.setattr(time, "time_ns", lambda: (EPOCH + days[0] * 86_400) * 10**9)
    return days


def test_why_tells_the_next_slot_and_what_was_skipped_and_refused(tmp_path, days):
    with open_engine(tmp_path, MACHINES) as engine:
        engine.send_all([Send(jobs, "k", NIGHTLY), Send(journal, "k", Shut())])
        days[0] = 3
        engine.wait(jobs, "k", lambda it: it.refusal, timeout=60)
    it = explained(tmp_path, "jobs", "k", *APP)
    assert it["summary"] == (
        "jobs k runs at 0 3 * * * (Europe/Berlin), next at 2027-01-19 03:00:00 CET"
    )
    assert "The command for 2027-01-18 03:00:00 CET was refused (shut)." in it["notes"]
    assert any("2027-01-16 02:00:00 UTC" in line and "skipped" in line for line in texts(it))
    assert "a secret" not in invoke("tail", data=tmp_path).stdout


def test_why_tells_what_holds_up_a_slot_and_that_a_schedule_was_removed(tmp_path, days):
    with open_engine(tmp_path, [jobs]) as engine:
        engine.send(jobs, "k", NIGHTLY)
        days[0] = 1
        engine.wait(jobs, "k", lambda it: it.last, timeout=60)
        engine.wait(jobs, "k", lambda _: engine.pending_effects(jobs, "k")[0].failures, timeout=60)
        summary = explained(tmp_path, "jobs", "k", *APP)["summary"]
        assert summary.startswith("jobs k is sending the slot of 2027-01-16 03:00:00 CET")
        assert "waits for a process that has the machine 'journal'" in summary
        engine.send(jobs, "k", Remove())
    assert explained(tmp_path, "jobs", "k", *APP)["summary"] == "jobs k was removed"
