"""What a newcomer is told after the usual mistakes, from a Procfile to a broken release."""

from durafold.supervisor.owner.runtimes import files as runtime_files
from durafold_projections.status.releases import progress
from tests.end_to_end.deploying import Site
from tests.end_to_end.project import SLEEP, until
from tests.views.support import explained, invoke, texts

WORKER = {"policy": "companion", "command": ["sh", "worker.sh"]}


def test_a_missing_command_the_wrong_verb_and_another_version_are_pointed_out(project, monkeypatch):
    site = Site(project)
    web = {"command": "no-such-program --serve", "restart": "never"}
    project.apply('instance."notes.test".command = "true"', web=web)
    project.row("web", state="exited")
    shown = invoke("status", data=project.data)
    assert "web exited with 127: a command was not found" in shown.stdout and not shown.stderr

    assert "there is nothing to deploy" in str(site.refusal(site.deploy, "v1"))
    assert site.status()["releases"] == []
    for name in ("notes.test", "Notes.Test", "instance@notes.test"):
        assert "`durafold instance park notes.test`" in str(project.refusal("stop", name=name))

    running = runtime_files.version()
    assert site.status()["runtime"]["version"] == running is not None
    monkeypatch.setattr(runtime_files, "version", lambda: "99.0")
    note = invoke("status", "--json", data=project.data).stderr
    assert f"runs version {running}: `durafold up -d` moves it to 99.0" in note


def test_a_worker_that_crashes_after_its_deploy_or_fails_the_next_one_is_not_overlooked(project):
    site = Site(project)
    crash_once = "[ -e crashed ] && exec sleep 600; until [ -e cue ]; do sleep 0.02; done"
    (site.folder("v1") / "worker.sh").write_text(f"{crash_once}; touch crashed; echo oops; exit 5")
    (site.folder("v2") / "worker.sh").write_text("seq 50; exit 6")
    project.apply(worker={"command": SLEEP})
    project.configure(worker=WORKER)
    site.deploy("v1")
    assert explained(project.data, "deploy")["related"] == []

    site.folder("v1", "cue")
    pid = site.row("worker:v1", state="running", generation=2)["pid"]
    until(lambda: "worker" not in site.rows(), "the service of that name to be gone")
    assert "last time: exit code 5" in invoke("status", data=project.data).stdout
    worker = explained(project.data, "worker")
    assert worker["summary"] == (
        f"process worker:v1 is running as pid {pid}, generation 2; "
        "the one before exited with code 5"
    )
    assert texts(worker)[0].startswith("by release v1: ") and worker["notes"] == []
    [related] = explained(project.data, "deploy")["related"]
    assert related["run"]["output"] == [{"stream": "stdout", "text": "oops"}]

    refusal = site.refusal(site.deploy, "v2")
    assert str(refusal).endswith("  50\n`durafold logs worker:v2` has all of its output")
    site.await_state("v2", "failed")
    assert "see `durafold why release v2`" in explained(project.data, "worker")["notes"][0]


def test_a_deploy_does_not_say_that_it_stops_a_task_which_has_ended_by_itself():
    task = {"key": "migrate:v1", "release": "v1", "state": "stopping", "policy": "companion"}
    status = {"deploy": {"release": "v1", "step": "companions"}}
    for step, said in (None, []), ("exit", ["v1: waiting for migrate:v1 to stop"]):
        assert list(progress({**status, "processes": [{**task, "stop_step": step}]}))[1:] == said


def test_a_deploy_names_the_port_that_a_process_does_not_listen_on():
    web = {"name": "web", "key": "web:v1", "release": "v1", "state": "starting", "waiting_for": []}
    web |= {"port": 20001, "probe_error": "connection refused"}
    *_, line = progress({"deploy": {"release": "v1", "step": "proxied"}, "processes": [web]})
    assert line == "v1: web is not ready yet: connection refused (its $PORT is 20001)"


def test_a_verb_in_the_wrong_folder_says_where_it_looked(project):
    assert f"in {project.data}: " in str(project.refusal("rollback"))
