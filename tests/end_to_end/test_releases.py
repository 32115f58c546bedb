"""Deploys and rollbacks on a real supervisor."""

import json
import os
import signal
import socket
import sys
from functools import partial

import pytest

from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.project import PATIENCE, SLEEP, alive, freeze, kill, until
from tests.support.cgroups import group_of, join, scratch_group


@pytest.fixture
def site(project):
    return Site(project)


def in_order(written, *lines):
    return [line for line in written if line in lines] == list(lines)


def test_a_deploy_starts_switches_replaces_drains_and_stops_in_that_order(project, site):
    processes = {
        "broker": site.writer("broker", per_release=True, stop={"quiet": site.say("quiet broker")}),
        "worker": site.writer("worker", "companion"),
        "eager": site.writer("eager", "companion", drain_at_switch=True),
        "web": {**WEB, "command": f"{site.say('start web')}; exec {' '.join(WEB['command'])}"},
        "clock": site.writer("clock", "singleton"),
    }
    project.apply(PROXY, **processes)
    assert site.get()[0] == site.status()["active_release"] == "initial"
    site.row("clock:initial", state="running")
    held = site.hold(".")
    project.configure(PROXY, cache=site.writer("cache"), **processes)

    assert site.deploy("v1")["release"]["state"] == "active"
    assert site.get()[0] == "v1"
    starts = [f"start {name} v1" for name in ("broker", "worker", "web")]
    assert in_order(site.written(), "start cache", *starts, "stop clock initial", "start clock v1")
    site.await_line("stop eager initial")
    site.await_line("quiet broker initial")
    assert site.states() == {"initial": "draining", "v1": "active"}
    assert site.status()["release_references"] == [
        {"id": "initial", "path": str(project.folder)},
        {"id": "v1", "path": str(project.folder / "v1")},
    ]
    old = {
        row["name"] for row in site.rows().values() if row["release"] == "initial" and row["ready"]
    }
    assert old == {"broker", "worker", "web"}
    assert os.readlink(f"/proc/{site.row('web:v1')['pid']}/cwd") == str(project.folder / "v1")

    site.folder(".", "worker.stubborn", "let-go")
    assert held.result(PATIENCE)[0] == "initial"
    until(lambda: "web:initial" not in site.rows(), "the old web to go")
    assert site.row("broker:initial")["state"] == "running"
    (project.folder / "worker.stubborn").unlink()
    site.await_state("initial", "stopped")
    assert in_order(
        site.written(), "quiet broker initial", "stop worker initial", "stop broker initial"
    )
    assert site.references() == ["v1"]


def test_a_release_that_exits_or_never_gets_ready_leaves_the_old_one_serving(project, site):
    dying = (
        "[ -e dies ] && { until [ -e cue ]; do sleep 0.02; done; echo bye; echo oh >&2; exit 3; }"
    )
    web = {**WEB, "command": f"{dying}; exec {' '.join(WEB['command'])}"}
    web["ready"] = {"tcp": True, "timeout": "unlimited"}
    processes = {"web": web, "worker": site.writer("worker", "companion")}
    project.apply(PROXY, **processes, clock=site.writer("clock", "singleton"))
    site.row("clock:initial", state="running")
    serving, pids = site.get(), site.pids()

    site.folder("v1", "dies")
    command = project.begin("deploy", "v1")
    assert any("web is not ready yet: connection refused" in line for line in command.stderr)
    site.folder("v1", "cue")
    assert command.stderr.read().splitlines() == [
        "durafold: v1 failed, and initial is still active: web exited with code 3",
        "last probe: connection refused",
        "last output (stdout):",
        "  bye",
        "last output (stderr):",
        "  oh",
    ]
    assert command.communicate()[0] == "" and command.returncode == 1

    assert "worker exited with code 7" in str(site.refusal(site.deploy, "v2", "worker.broken"))
    project.configure(PROXY, web={**WEB, "ready": {"command": "exit 5", "timeout": "0.3s"}})
    assert "web never got ready" in str(site.refusal(site.deploy, "v3"))
    project.configure(PROXY, worker={"policy": "companion", "command": ["/no/such/program"]})
    assert "worker did not start" in str(site.refusal(site.deploy, "v4"))
    project.configure(PROXY, worker={"policy": "companion", "command": ["true"]})
    assert "worker exited with code 0" in str(site.refusal(site.deploy, "v5"))

    until(lambda: site.references() == ["initial"], "the candidates to go")
    assert site.states() == {"initial": "active"} | {f"v{n}": "failed" for n in range(1, 6)}
    assert (site.get(), site.pids()) == (serving, pids)
    assert site.written().count("start clock initial") == 1
    assert site.refusal(site.rollback).code == "no_previous_release"
    assert site.refusal(site.rollback, "v2").code == "unknown_release"

    project.configure(PROXY, **processes)
    (site.folder("v2") / "worker.broken").unlink()
    assert site.deploy("v2", release="v2")["changed"]


def test_a_rollback_to_a_draining_release_keeps_its_requests_and_waits_for_no_drain(project, site):
    hook = {"drain": "touch draining; until [ -e drained ]; do sleep 0.1; done"}
    project.apply(
        PROXY,
        web=WEB,
        broker=site.writer("broker", per_release=True, stop={"quiet": site.say("quiet broker")}),
        worker=site.writer("worker", "companion", drain_at_switch=True, stop=hook),
        clock=site.writer("clock", "singleton"),
    )
    site.row("worker:initial", state="running"), site.row("clock:initial", state="running")
    first, held = site.get(), site.hold(".")
    site.deploy("v1", "drained")
    until((site.folder(".") / "draining").exists, "the drain hook")
    site.await_line("quiet broker initial")

    assert site.rollback()["release"]["id"] == "initial"
    assert site.get() == first
    assert site.row("broker:initial")["generation"] == 2, "only a restart undoes its quiet hook"
    assert site.row("worker:initial")["stop_step"] == "drain"
    clocks = [line for line in site.written() if "clock" in line]
    assert clocks[-4:] == [
        "stop clock initial",
        "start clock v1",
        "stop clock v1",
        "start clock initial",
    ]
    site.folder(".", "let-go", "drained")
    assert held.result(PATIENCE) == first
    site.row("worker:initial", state="running", generation=2)
    site.await_state("v1", "stopped")

    kill(int(first[1]))
    site.row("web:initial", state="running", generation=2)
    project.configure(PROXY)  # It runs what was deployed, whatever the config says by now.
    assert project.run("rollback").stdout.startswith("v1 (")
    assert site.get()[0] == "v1"
    assert [it["id"] for it in site.status()["releases"]] == ["initial", "v1"]


def test_the_drain_deadline_ends_what_is_still_open(project, site):
    project.apply(PROXY + 'drain_timeout = "200ms"', web={**WEB, "replicas": 2})
    until(lambda: len({site.get(), site.get()}) == 2, "both replicas to answer")
    held = site.hold(".")
    site.deploy("v1")
    site.await_state("initial", "stopped")
    assert held.result(PATIENCE) == 503
    assert {site.get()[0] for _ in range(4)} == {"v1"}


def test_a_proxied_process_answers_its_requests_before_it_is_signalled(project, site):
    web = {**WEB, "stop": {"timeout": "unlimited"}}
    project.apply(PROXY + 'drain_timeout = "unlimited"', web=web)
    ask = project.client.ask
    for verb, arguments in [("restart", {}), ("scale", {"replicas": 0}), ("stop", {})]:
        pid = site.row("web:initial", state="running")["pid"]
        held = site.hold(".")
        done = site.meanwhile(partial(ask, verb, name="web", **arguments))
        site.row("web:initial", stop_step="requests")
        if verb == "stop":
            kill(project.owner)
            site.row("web:initial", stop_step="requests")
        site.let_go(".")
        assert held.result(PATIENCE) == ("initial", str(pid))
        done.result(PATIENCE)
        for file in ("held", "let-go"):
            (project.folder / file).unlink()
        if verb == "scale":
            ask("scale", name="web", replicas=1)
    pid = ask("start", name="web")["pid"]
    held, down = site.hold("."), project.begin("down")
    site.row("web:initial", stop_step="requests")
    site.let_go(".")
    assert held.result(PATIENCE) == ("initial", str(pid))
    down.communicate(timeout=PATIENCE)


def test_a_release_that_is_ready_on_the_ipv6_loopback_gets_its_traffic(project, site):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("the kernel has no IPv6 loopback")
    (project.folder / "index.html").write_text("over ipv6")
    command = [sys.executable, "-m", "http.server", "--bind", "::1", "${PORT}"]
    project.apply(PROXY, web={**WEB, "command": command})
    assert site.get() == ("over", "ipv6")


def test_a_request_holds_up_a_stop_only_for_the_stop_timeout(project, site):
    project.apply(PROXY + 'drain_timeout = "unlimited"', web={**WEB, "stop": {"timeout": "200ms"}})
    held = site.hold(".")
    assert project.client.ask("restart", name="web")["generation"] == 2
    site.let_go(".")
    assert held.result(PATIENCE) == ("initial", str(site.pids()["web:initial"]))  # It is a GET.


def test_repeating_a_deploy_is_a_no_op_and_concurrent_ones_are_serialised(project, site):
    project.apply(worker=site.writer("worker", "companion"))
    first = site.meanwhile(site.deploy, "v1", "worker.slow")
    site.await_line("start worker v1")
    others = [site.meanwhile(site.deploy, name) for name in ("v2", "v2")]
    assert site.states() == {"initial": "active", "v1": "starting"}
    (site.folder("v1") / "worker.slow").unlink()
    assert first.result(PATIENCE)["changed"]
    assert sorted(it.result(PATIENCE)["changed"] for it in others) == [False, True]
    until(lambda: site.references() == ["v2"], "the others to stop")
    story = [(it["type"], it["data"].get("release")) for it in project.events("releases")]
    steps = [it for it in story if it[0] in ("DeployBegun", "TrafficSwitched")]
    assert steps == [
        (step, id) for id in ("v1", "v2") for step in ("DeployBegun", "TrafficSwitched")
    ]

    pids = site.pids()
    (project.folder / "current").symlink_to("v2")
    again = json.loads(project.run("deploy", "current", "--id", "v2", "--json").stdout)
    assert (again["changed"], again["release"]["id"]) == (False, "v2")
    assert not site.rollback("v2")["changed"]
    project.apply()
    assert site.pids() == pids and project.story("releases")[len(story) :] == 2 * ["ReleaseKept"]
    assert site.refusal(site.deploy, "v1", release="v2").code == "release_id_taken"
    assert site.deploy("v2", revision="0123456789abcdef")["release"]["id"] == "0123456789ab"


def test_a_releases_processes_change_at_the_next_deploy(project, site):
    def worker(level):
        return {"policy": "companion", "command": SLEEP, "env": {"LEVEL": level}, "cwd": "app"}

    site.folder("app")
    project.apply(worker=worker("1"), cache={"command": SLEEP})
    pids = site.pids()
    project.configure(
        worker=worker("2"),
        extra={"policy": "companion", "command": SLEEP},
        cache={"command": SLEEP, "policy": "singleton"},
    )
    assert "cache, extra, worker has changed" in project.up().stdout
    assert site.pids() == pids
    site.folder("v1"), site.folder("v1/app")
    site.deploy("v1")
    site.await_state("initial", "stopped")
    assert set(site.rows()) == {"worker:v1", "extra:v1", "cache:v1"}
    variables = project.environment("worker")
    assert (variables["LEVEL"], variables["DURAFOLD_RELEASE"]) == ("2", "v1")
    assert variables["PWD"] == str(project.folder / "v1" / "app")

    project.configure(worker=worker("3"), cache={"command": SLEEP})
    assert site.deploy("v1", release="v1")["awaiting_deploy"] == ["cache", "extra", "worker"]
    assert set(site.rows()) == {"worker:v1", "extra:v1", "cache:v1"}
    assert site.deploy("v1")["release"]["id"] == "v1-2"
    until(lambda: set(site.rows()) == {"worker:v1-2", "cache"}, "the service to take over")


def test_up_mends_the_configs_own_release_and_brings_back_a_deployed_one(project, site):
    project.apply(worker={"policy": "companion", "command": "exit 1"})
    site.row("worker:initial", state="backoff")
    project.apply(
        worker=site.writer("worker", "companion"), clock=site.writer("clock", "singleton")
    )
    site.row("worker:initial", state="running")
    site.deploy("v1")
    candidate = site.meanwhile(site.deploy, "v2", "worker.slow")
    site.await_line("start worker v2")

    project.run("down")
    assert "told to go down" in str(candidate.exception(PATIENCE))
    project.assert_nothing_runs()
    assert site.references() == ["v1"]
    rows = project.apply()
    assert {name: (row["release"], bool(row["pid"])) for name, row in rows.items()} == {
        "worker": ("v1", True),
        "clock": ("v1", True),
    }


def test_the_verbs_take_the_plain_name_for_the_active_release(project, site):
    script = 'trap "echo hup" HUP; echo "$DURAFOLD_RELEASE"; while :; do sleep 600 & wait; done'
    project.apply(
        worker={"policy": "companion", "command": script, "env_file": ".env"},
        clock={"policy": "singleton", "command": SLEEP},
    )
    until(lambda: project.output("worker:initial"), "its first line")
    ask = project.client.ask
    site.deploy("v1")
    assert ask("restart", name="worker")["key"] == "worker:v1"
    assert ask("stop", name="worker")["state"] == "stopped"
    assert ask("start", name="worker:v1")["generation"] == 3
    until(lambda: (project.data / "output/worker:v1/3/stdout.0").exists(), "its trap")
    ask("signal", name="worker", signal="HUP")
    until(lambda: b"hup" in project.output("worker:v1"), "the signal")
    assert project.run("logs", "worker", "--raw", "-n", "2").stdout == "v1\nhup\n"
    lines = project.run("logs", "worker", "--raw").stdout.split()
    assert lines[0] == "initial" and set(lines[1:]) == {"v1", "hup"}
    logged = json.loads(project.run("logs", "worker:initial", "--json").stdout)
    assert (logged["process"], logged["release"]) == ("worker", "initial")
    assert json.loads(project.run("env", "worker", "--json").stdout)["shadowed"] == []

    assert len(ask("scale", name="worker", replicas=2)["processes"]) == 2
    assert "singleton" in str(project.refusal("scale", name="clock", replicas=2))
    assert "'worker'" in str(project.refusal("stop", name="wroker"))
    leaving = project.begin("wait", "worker:v1", "--for", "exit")
    site.deploy("v2")
    leaving.communicate(timeout=PATIENCE)
    assert leaving.returncode == 0
    waited = json.loads(project.run("wait", "worker", "--json").stdout)["processes"]
    assert [row["key"] for row in waited] == ["worker:v2", "worker:v2#1"]
    ask("scale", name="worker", replicas=0)
    site.deploy("v3")
    assert site.row("worker:v3", state="stopped")["last_exit"] is None


def test_a_deploy_runs_its_tasks_first_and_says_what_holds_it_up(project, site):
    project.apply(cache={"command": SLEEP})
    assert site.status()["active_release"] is None
    project.configure(
        cache={"command": SLEEP},
        migrate={"policy": "companion", "task": True, "command": "test ! -e conflict"},
        web={**WEB, "after": ["cache"]},
        warm=site.writer("warm", "companion", after=["web"]),
        clock=site.writer("clock", "singleton"),
    )
    refused = str(site.refusal(site.deploy, "v1", "conflict"))
    assert "no release is active: migrate exited with code 1" in refused
    assert project.state("web:v1").generation == 0
    project.client.ask("stop", name="cache")
    assert "comes after cache, which is stopped" in str(site.refusal(site.deploy, "v2"))
    project.client.ask("start", name="cache")
    refusal = site.refusal(site.deploy, "v3", "clock.broken")
    assert refusal.code == "singleton_failed" and "clock exited with code 7" in str(refusal)
    assert site.status()["active_release"] == "v3"
    assert site.row("migrate:v3")["generation"] == 1


def test_stopped_releases_are_pruned_by_count_and_age_with_their_output_and_secrets(project, site):
    def worker(secret):
        command = "echo hello; test ! -e broken"
        return {"policy": "companion", "task": True, "command": command, "env": {"KEY": secret}}

    def is_on_disk(secret):
        try:
            return any(secret in it.read_text() for it in (project.data / "specs").glob("*.json"))
        except FileNotFoundError:
            return True

    project.apply("[releases]\nkeep = 1", worker=worker("first-secret"))
    project.configure("[releases]\nkeep = 1", worker=worker("second-secret"))
    site.deploy("v1")
    site.await_state("initial", "stopped")
    assert is_on_disk("first-secret") and project.output("worker:initial")
    site.deploy("v2")
    for name in ("v3", "v4"):
        site.refusal(site.deploy, name, "broken")
    kept = {"v1": "stopped", "v2": "active", "v4": "failed"}
    until(lambda: site.states() == kept, "all but the last and the one to roll back to to go")
    until(lambda: not is_on_disk("first-secret"), "its spec to go")
    until(lambda: not (project.data / "output/worker:initial").exists(), "its output to go")

    (project.folder / "v1").rmdir()
    assert site.refusal(site.rollback).code == "no_such_folder"
    project.apply('[releases]\nkeep_for = "300ms"', worker=worker("second-secret"))
    site.deploy("v5")
    until(lambda: site.states() == {"v5": "active"}, "the rest to age")


def test_a_deploy_converges_when_the_command_and_the_owner_are_killed_at_each_step(project, site):
    processes = {
        "worker": site.writer("worker", "companion"),
        "web": WEB,
        "clock": site.writer("clock", "singleton"),
    }
    project.apply(PROXY, **processes)
    site.row("clock:initial", state="running")
    held, proxy = site.hold("."), site.status()["proxy"]["pid"]
    project.configure(PROXY, cache=site.writer("cache"), **processes)
    here = site.folder(".", "cache.slow", "clock.stubborn", "worker.stubborn")
    there = site.folder("v1", "worker.slow", "unready")

    def kill_the_owner():
        kill(dead := project.owner)
        until(lambda: project.owner not in (None, dead), "another owner")

    doomed, patient = project.begin("deploy", "v1"), None
    for step, gate in [
        ("services", here / "cache.slow"),
        ("companions", there / "worker.slow"),
        ("proxied", there / "unready"),
    ]:
        site.await_step(step)
        doomed.kill()
        patient = patient or site.meanwhile(site.deploy, "v1")
        kill_the_owner()
        assert site.get()[0] == "initial"
        if step == "proxied":
            freeze(proxy)
        gate.unlink()
    doomed.communicate()
    site.await_step("switch")
    kill_the_owner()
    assert "stop clock initial" not in site.written()
    os.kill(proxy, signal.SIGCONT)
    site.row("clock:initial", state="stopping")
    kill_the_owner()
    assert site.get()[0] == "v1" and site.states()["initial"] == "draining"
    (here / "clock.stubborn").unlink()
    site.let_go(".")
    site.row("worker:initial", state="stopping")
    kill_the_owner()
    (here / "worker.stubborn").unlink()

    assert held.result(PATIENCE)[0] == "initial"
    assert patient.result(PATIENCE)["release"]["id"] == "v1"
    site.await_state("initial", "stopped")
    site.row("clock:v1", state="running")
    assert {key: row["generation"] for key, row in site.rows().items()} == dict.fromkeys(
        ("cache", "worker:v1", "web:v1", "clock:v1"), 1
    )
    assert in_order(site.written(), "start clock initial", "stop clock initial", "start clock v1")


def test_a_deploy_that_fails_while_its_owner_is_dead_is_reported_and_not_repeated(project, site):
    command = "[ -e dies ] || exec sleep 600; until [ -e cue ]; do sleep 0.02; done; exit 3"
    project.apply(worker={"policy": "companion", "command": command, "ready": {"command": "false"}})
    outcome = site.meanwhile(site.deploy, "v1", "dies")
    pid = until(lambda: site.pids().get("worker:v1"), "the candidate")
    freeze(owner := project.owner)
    site.folder("v1", "cue")
    until(lambda: not alive(pid), "its exit")
    kill(owner)
    assert "worker exited with code 3" in str(outcome.exception(PATIENCE))
    assert project.state("worker:v1").generation == 1


def test_releases_overlap_in_containment_slots_of_their_own(project, site):
    strict = site.writer("worker", "companion", containment="strict", replicas=2)
    with scratch_group() as root:
        project.configure(f"cgroup_root = {json.dumps(str(root))}", worker=strict)
        project.run("up", "-d", preexec_fn=lambda: join(root))
        site.folder(".", "worker.stubborn")
        site.row("worker:initial#1", state="running"), site.row("worker:initial#0", state="running")
        site.deploy("v1")
        groups = {key: group_of(pid) for key, pid in site.pids().items()}
        assert len(set(groups.values())) == 4
        assert {it.parent for it in groups.values()} == {root}
        assert len(project.client.ask("preflight", name="worker")["processes"]) >= 2
        (project.folder / "worker.stubborn").unlink()
        site.await_state("initial", "stopped")
        assert {key for key, it in groups.items() if it.exists()} == {"worker:v1#0", "worker:v1#1"}


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["missing"], 2, "does not exist"),
        ([".", "--id", "a/b"], 2, "ASCII letters"),
        ([".", "--revision", "a\nb"], 2, "on one line"),
        (["."], 1, "there is nothing to deploy"),
    ],
)
def test_a_deploy_that_cannot_begin_says_why(project, arguments, status, said):
    project.configure(web={"command": SLEEP})
    assert said in project.run("deploy", *arguments, status=status).stderr
    assert not project.data.exists()


@pytest.mark.thorough
def test_a_changed_env_file_waits_for_a_restart_and_not_for_a_deploy(project, site):
    def awaited():
        result = site.deploy("v1", release="v1")
        return result["awaiting_deploy"], result["awaiting_restart"]

    (file := project.folder / ".env").write_text("A=1")
    web, worker = WEB | {"replicas": 2}, site.writer("worker", "companion")
    project.configure(f'env_file = ".env"\n{PROXY}', web=web, worker=worker)
    project.run("deploy", str(site.folder("v1")))
    file.write_text("A=2")
    project.configure(f'env_file = ".env"\n{PROXY}', web=web, worker=worker | {"env": {"B": "1"}})
    assert awaited() == (["worker"], ["web"])
    said = project.run("up", "-d").stdout
    assert "the config of worker has changed" in said and "`durafold restart web`" in said
    project.client.ask("restart", name="web#0")
    assert awaited() == (["worker"], ["web"])
    project.client.ask("restart", name="web#1")
    assert awaited() == (["worker"], [])
