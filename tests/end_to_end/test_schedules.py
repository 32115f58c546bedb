"""Tasks that run by cron."""

import json
import os
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest

from tests.end_to_end.deploying import Site
from tests.end_to_end.project import SLEEP, alive, await_file, kill, until

pytestmark = pytest.mark.thorough

EACH_SECOND = "* * * * * *"
NEVER_SOON = f"0 3 1 {(datetime.now().month + 5) % 12 + 1} *"


def schedule_of(project, name, look=lambda own: True):
    def seen():
        own = project.rows()[name]["schedule"]
        return own if own and look(own) else None

    return until(seen, f"the schedule of {name}")


def events(project, name, type):
    found = (it for it in project.history(name, machine="schedule") if it.type == type)
    return [msgspec.json.decode(it.data) for it in found]


def ended(project, name):
    return [it["run"] for it in events(project, name, "RunEnded")]


def skips(project, name):
    return [it["skip"] for it in events(project, name, "RunSkipped")]


def test_start_runs_a_scheduled_task_now_and_each_run_keeps_its_exit_and_output(shared):
    command = 'echo x >> count; n=$(wc -l < count); echo "out $n"; echo "err $n" >&2; exit $((n-1))'
    timing = {"cron": NEVER_SOON, "zone": "Asia/Tokyo"}
    row = shared.apply(report={"command": command, "schedule": timing})["report"]
    assert (row["generation"], row["schedule"]["state"]) == (0, "on")
    assert datetime.fromtimestamp(row["schedule"]["next_at"], ZoneInfo("Asia/Tokyo")).hour == 3
    for number in (1, 2):
        shared.client.ask("start", name="report")
        until(lambda number=number: len(ended(shared, "report")) == number)

    runs = list(map(json.loads, shared.run("runs", "report", "--json").stdout.splitlines()))
    assert [(it["outcome"], it["exit"]["code"]) for it in runs] == [("succeeded", 0), ("failed", 1)]
    assert "exited with code 1, started by hand" in shared.run("runs", "report", "-n", "1").stdout
    assert sorted(shared.run("runs", "report", "1").stdout.splitlines()) == ["err 1", "out 1"]
    assert "exited with code 1" in shared.run("wait", "report", status=1).stderr
    for said in (shared.run("status").stdout, shared.run("why", "report").stdout):
        assert "03:00:00 JST" in said and "run 2 exited with code 1" in said
    shared.apply(report={"command": "echo changed", "schedule": timing})
    assert shared.rows()["report"]["generation"] == 2


def test_a_slot_is_skipped_while_a_run_goes_on_and_stop_pauses_the_schedule(shared):
    task = {"command": SLEEP, "schedule": EACH_SECOND}
    shared.apply(slow=task)
    own = schedule_of(shared, "slow", lambda own: own["skipped"])
    assert (own["skipped"]["reason"], len(own["running"])) == ("running", 1)
    assert "was skipped: slow was still running" in shared.run("status").stdout
    pid = shared.client.ask("start", name="slow")["pid"]
    assert pid and shared.rows()["slow"]["generation"] == 1
    assert shared.refusal("scale", name="slow", replicas=2).code == "bad_request"

    assert shared.client.ask("restart", name="slow")["generation"] == 2 and not alive(pid)
    shared.client.ask("stop", name="slow")
    own = shared.apply(slow=task)["slow"]["schedule"]
    assert (own["state"], own["next_at"]) == ("paused", None)
    until(lambda: [it["outcome"] for it in ended(shared, "slow")] == ["stopped"] * 2)
    shared.client.ask("start", name="slow", later=True)
    own = schedule_of(shared, "slow", lambda own: own["running"])
    assert own["running"][0]["slot"] is not None
    shared.client.ask("stop", name="slow")


def test_runs_overlap_if_asked_and_outlast_the_removal_of_their_schedule(shared):
    timing = {"cron": EACH_SECOND, "overlap": True}
    shared.apply(many={"command": await_file("cue"), "schedule": timing})
    shared.row("many#1", state="running")
    shared.apply("# Nothing.")
    until(lambda: events(shared, "many", "TimingSet")[-1]["timing"] is None)
    begun = len(events(shared, "many", "RunBegun"))
    shared.cue()
    until(lambda: not shared.rows(), "the runs to end")
    until(lambda: [it["outcome"] for it in ended(shared, "many")] == ["succeeded"] * begun)


def test_no_kill_loses_or_doubles_a_slot_and_one_that_came_while_down_is_not_run(project):
    project.configure(tick={"command": "echo x >> ticks", "schedule": EACH_SECOND})
    project.run("up", "-d", env={**os.environ, "TZ": "Asia/Kolkata"})
    assert project.apply()["tick"]["schedule"]["zone"] == "Asia/Kolkata"  # Not this shell's.
    for both in (False, True):
        project.lines("ticks", len(project.lines("ticks")) + 1)
        kill(until(lambda: project.owner), *([project.guardian] if both else []))
    project.apply()
    project.lines("ticks", len(project.lines("ticks")) + 1)
    project.client.ask("stop", name="tick")
    schedule_of(project, "tick", lambda own: not own["running"])

    runs = ended(project, "tick")
    slots = [it["slot"] for it in runs]
    for skip in skips(project, "tick"):
        slots += range(int(skip["slot"]), int(skip["before"] or skip["slot"] + 1))
    assert sorted(slots) == list(range(int(min(slots)), int(max(slots)) + 1))
    assert (
        len(runs) - (runs[-1]["outcome"] == "stopped") <= len(project.lines("ticks")) <= len(runs)
    )

    project.client.ask("start", name="tick", later=True)
    project.run("down")
    (suspended,) = events(project, "tick", "ScheduleSuspended")
    until(lambda: time.time() > suspended["due"])
    project.apply(tick={"command": "echo x >> ticks", "schedule": NEVER_SOON})
    own = schedule_of(project, "tick")
    assert (own["skipped"]["reason"], own["running"]) == ("down", [])
    assert all(it["slot"] < suspended["due"] for it in ended(project, "tick"))


def test_a_deploy_neither_runs_a_scheduled_task_nor_cuts_short_or_overlaps_its_run(project):
    site = Site(project)
    work = f"{site.say('begin')}; {await_file('cue')}; {site.say('end')}"
    processes = {
        "app": {"command": SLEEP, "policy": "companion", "ready": {"command": "true"}},
        "nightly": {"command": site.say("nightly"), "schedule": NEVER_SOON},
        "by-hand": {"command": site.say("by-hand"), "policy": "companion", "autostart": False},
    }
    project.apply(**processes)
    project.configure(**processes, job={"command": work, "schedule": EACH_SECOND, "after": ["app"]})
    site.deploy("v1")
    site.await_line("begin v1")
    site.deploy("v2", "cue")
    since = time.time()
    until(lambda: any(it["slot"] > since for it in skips(project, "job")), "a skipped slot")
    assert site.written() == ["begin v1"] and site.states()["v1"] != "stopped"
    assert site.row("app:v1", stop_step="dependents")["pid"]
    assert project.refusal("start", name="nightly:v1").code in ("bad_request", "unknown_process")

    site.folder("v1", "cue")
    site.await_line("end v2")
    site.await_state("v1", "stopped")
    assert site.written()[:4] == ["begin v1", "end v1", "begin v2", "end v2"]
    first = ended(project, "job")[0]
    assert (first["process"], first["outcome"]) == ("job:v1", "succeeded")

    project.configure(**processes)
    site.deploy("v3")
    until(lambda: events(project, "job", "TimingSet")[-1]["timing"] is None)
    assert not [line for line in site.written() if line.startswith(("nightly", "by-hand"))]
    project.client.ask("start", name="nightly")
    site.await_line("nightly v3")


def test_a_run_that_is_waiting_to_start_moves_to_the_next_release(project):
    site = Site(project)
    job = {"command": site.say("job"), "schedule": NEVER_SOON, "after": ["db"]}
    project.apply(
        db={"command": SLEEP, "autostart": False},
        app={"command": SLEEP, "policy": "companion", "ready": {"command": "true"}},
        job=job,
    )
    assert project.refusal("start", name="job").code == "start_deferred"
    site.deploy("v1")
    site.row("job:v1", state="starting")
    assert "in v1" in project.run("runs", "job").stdout
    project.client.ask("start", name="db")
    (run,) = until(lambda: ended(project, "job"))
    assert (run["number"], run["outcome"], site.written()) == (1, "succeeded", ["job v1"])
    assert "release machine" not in project.run("why", "job").stdout
