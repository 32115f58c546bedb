"""What takes a reboot or hours to see, as given commands and the events that follow."""

from functools import reduce
from types import SimpleNamespace

from durafold.kits.schedule.model import Reach
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import Timing, phase
from durafold.supervisor.schedule import model as m
from durafold.supervisor.schedule.model import schedule

HOUR, START = 3600.0, 1_800_000_000.0
HOURLY = Timing("@hourly", "UTC")
STARTED = v.NoteStarted(1, v.Child("boot", 7, 1), START, v.Watcher(1, 1))


def after(machine, *commands, state=None, now=START):
    state, ctx = state or machine.state(), SimpleNamespace(key="job", now=now, new_id=lambda: "id")
    for command in commands:
        state = reduce(machine.evolve, machine.decide(state, command, ctx), state)
    return state


def test_after_a_long_outage_the_latest_slot_runs_once_and_the_others_show_as_skipped():
    state, late = after(schedule, m.Resume(HOURLY)), START + 5.5 * HOUR
    state = after(schedule, m.Resume(HOURLY), Reach(START + HOUR), state=state, now=late)
    begun = m.NoteBegun(START + 5 * HOUR, "job", 1)
    state = after(schedule, begun, begun, state=state, now=late)
    assert [run.slot for run in state.running] == [START + 5 * HOUR]
    assert state.skipped == m.Skip(START + HOUR, "missed", before=START + 5 * HOUR)


def test_a_pause_outlasts_a_shutdown_but_not_down():
    paused = after(schedule, m.Resume(HOURLY), m.Pause())
    assert after(schedule, m.Suspend(keep=True), m.Resume(HOURLY), state=paused).phase == "paused"
    assert after(schedule, m.Suspend(keep=False), m.Resume(HOURLY), state=paused).phase == "on"


def test_a_reboot_does_not_bring_back_what_has_no_autostart():
    policy = v.Policy(autostart=False)
    running = after(process, v.Declare("spec", policy, "boot"), v.Start(), STARTED)
    gone = v.NoteExited(1, other_realm=True), v.NoteCleared(1)
    state = after(process, v.Declare("changed", policy, "next boot"), *gone, state=running)
    assert (phase(state), state.generation) == ("stopped", 1)


def test_a_service_that_gets_a_schedule_is_stopped_since_it_would_never_end():
    running = after(process, v.Declare("spec", v.Policy(), "boot"), STARTED)
    policy = v.Policy("never", task=True, autostart=False, schedule=HOURLY)
    assert phase(after(process, v.Declare("spec", policy, "boot"), state=running)) == "stopping"
