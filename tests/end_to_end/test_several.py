"""`autostart`, verbs with several names, and rolling restarts."""

import json
import threading

import pytest

from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.project import SLEEP, await_file, kill, until

pytestmark = pytest.mark.thorough

GATED = {
    "command": "[ -e broken ] && exit 7; exec sleep 600",
    "ready": {"command": "test ! -e slow -a ! -e broken", "interval": "50ms"},
}


def column(project, field):
    return {name: row[field] for name, row in project.rows().items()}


def steps(project, *keys, after=0):
    entries = (it for it in project.history(*keys) if it.seq > after)
    return [(it.key, it.type) for it in entries if it.type in ("StopBegun", "ProcessReady")]


def test_without_autostart_only_start_starts_a_process(shared):
    def apply(seconds):
        command = ["sleep", seconds]
        chore = {"command": ["true", seconds], "autostart": False, "task": True}
        return shared.apply(spare={"command": command, "autostart": False}, chore=chore)

    assert {row["generation"] for row in apply("600").values()} == {0}
    assert "autostart = false" in shared.run("why", "spare").stdout
    assert shared.client.ask("start", all=True) == {"processes": []}
    shared.client.ask("start", names=["spare", "chore"])
    shared.row("chore", state="exited")
    apply("601")
    shared.row("spare", state="running", generation=2)
    assert shared.rows()["chore"]["generation"] == 1
    shared.client.ask("scale", name="spare", replicas=2)
    shared.row("spare#1", state="running")


def test_verbs_take_several_names_or_all_in_order_and_a_bad_name_changes_nothing(shared):
    shared.apply(
        setup={"command": "true", "task": True},
        store={"command": SLEEP, "after": ["setup"]},
        shop={"command": SLEEP, "after": ["store"]},
        billing={"command": "true", "schedule": "0 0 29 2 *"},
    )
    shared.row("shop", state="running")
    pids = column(shared, "pid")
    for verb, more in (("stop", {}), ("restart", {}), ("signal", {"signal": "TERM"})):
        assert "Did you mean 'shop'" in str(shared.refusal(verb, names=["store", "shpo"], **more))
    assert shared.refusal("signal", names=["store", "setup"], signal="TERM").code == "not_running"
    assert shared.refusal("stop").code == "bad_request"
    assert "--all" in shared.run("stop", "shop", "--all", status=2).stderr
    assert column(shared, "pid") == pids

    shared.run("restart", "shop", "store")
    story = [(it.key, it.type) for it in shared.history("shop", "store")]
    last = {step: place for place, step in enumerate(story)}
    assert last["shop", "ProcessExited"] < last["store", "SignalSent"]
    assert last["store", "ProcessReady"] < last["shop", "SpawnBegun"]

    signalled = json.loads(shared.run("signal", "--all", "CONT", "--json").stdout)["processes"]
    assert {row["name"] for row in signalled if row["pid"]} == {"shop", "store"}
    shared.client.ask("stop", all=True)
    assert not any(column(shared, "pid").values())
    assert shared.rows()["billing"]["schedule"]["state"] == "paused"
    shared.client.ask("start", all=True)
    shared.client.ask("restart", all=True)
    shared.run("wait", "--all")
    assert column(shared, "generation") == {"setup": 1, "store": 4, "shop": 4, "billing": 0}
    assert shared.rows()["billing"]["schedule"]["state"] == "on"


def test_replicas_restart_in_turn_after_what_they_come_after_and_a_failure_ends_it(shared):
    shared.apply(
        base={**GATED, "replicas": 2}, app={"command": SLEEP, "replicas": 2, "after": ["base"]}
    )
    keys = ["base#0", "base#1", "app#0", "app#1"]
    until(lambda: all(column(shared, "ready").values()))
    before = shared.history(*keys)[-1].seq
    shared.client.ask("restart", names=["app", "base"])
    in_turn = [(key, step) for key in keys for step in ("StopBegun", "ProcessReady")]
    assert steps(shared, *keys, after=before) == in_turn
    without_a_probe = ["TurnBegun", "ProbationBegun", "ProbationEnded", "TurnEnded"] * 2
    assert [it.type for it in shared.history("app", machine="restart")][1:-1] == without_a_probe

    pids = column(shared, "pid")
    shared.cue("broken")
    said = str(shared.refusal("restart", all=True))
    assert "base#0 exited with code 7" in said and "left as they are: 1" in said
    assert shared.refusal("restart", name="app").code == "start_deferred"
    assert [key for key in keys if column(shared, "pid")[key] != pids[key]] == ["base#0"]
    assert "rolling restart of base has failed" in shared.run("why", "base").stdout


def test_a_rolling_restart_goes_on_after_a_kill_and_fails_no_request(project):
    site = Site(project)
    project.apply(PROXY, web={**WEB, "replicas": 2, "ready": {"http": "/"}})
    until(lambda: all(column(project, "ready").values()))
    port, answers, over = site.status()["proxy"]["port"], [], threading.Event()
    site.status = lambda: {"proxy": {"port": port}}

    def load():
        while not over.wait(0.01):
            answers.append(site.get())

    loading = site.meanwhile(load)
    try:
        project.cue("unready")
        restarting = site.meanwhile(lambda: project.client.ask("restart", name="web", id="once"))
        project.row("web#0", generation=2)
        assert "waits for web#0 to be ready" in project.run("why", "web").stdout
        kill(project.owner)
        assert project.rows()["web#1"]["generation"] == 1
        (project.folder / "unready").unlink()
        rows = restarting.result()["processes"]
        served = len(answers)
        until(lambda: len(answers) > served or loading.done())
    finally:
        over.set()
    loading.result()
    assert [(row["generation"], row["state"]) for row in rows] == [(2, "running")] * 2
    assert {answer[0] for answer in answers} == {"initial"}


def test_why_gives_the_exit_of_a_process_whose_descendants_are_being_stopped(shared):
    command = f"trap '' TERM; ({await_file('leave')}) & exit 3"
    shared.apply(leaky={"command": command, "restart": "never", "stop": {"timeout": "unlimited"}})
    try:
        until(lambda: shared.rows()["leaky"]["state"] == "stopping")
        said = shared.run("why", "leaky").stdout
        assert "leaky exited with code 3, and is stopping what it left behind" in said
    finally:
        (shared.folder / "leave").touch()
