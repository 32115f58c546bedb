"""When a release's tasks run, what they hold back, and what a singleton is in mid-deploy."""

import json
import subprocess

import pytest

from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.project import PATIENCE, SLEEP, kill_all_in


@pytest.fixture
def site(project):
    return Site(project)


def migration(site, **keys):
    """Like Alembic, it fails on a schema that is newer than its release."""
    schema = site.project.folder / "schema"
    command = (
        f'{site.say("migrate")}; [ ! -e broken ] && [ ! "$(cat {schema})" \\> $DURAFOLD_RELEASE ] '
        f"&& echo $DURAFOLD_RELEASE > {schema}"
    )
    return {"policy": "companion", "task": True, "command": command, **keys}


def migrations(site):
    return [line.split()[1] for line in site.written() if line.startswith("migrate")]


def go_down(project):
    project.run("down")


def reboot(project):
    """Nothing survives, and a copy of the data folder is of another boot as far as pids go."""
    kill_all_in(project.folder)
    project.data.rename(old := project.folder / "old-data")
    subprocess.run(["cp", "-a", old, project.data], check=True)


@pytest.mark.thorough
@pytest.mark.parametrize("outage", [go_down, reboot])
def test_a_rollback_leaves_out_the_migration_and_so_does_every_later_start(project, site, outage):
    seed = {"per_release": True, "task": True, "command": site.say("seed")}
    db = {"command": SLEEP, "ready": {"command": "test ! -e db.slow", "interval": "50ms"}}
    project.apply(PROXY, db=db, seed=seed, migrate=migration(site, after=["db"]), web=WEB)
    site.row("web:initial", state="running")
    site.deploy("v1")
    site.deploy("v2")
    site.await_state("v1", "stopped")
    assert "v1 starts without migrate, since a later deploy" in project.run("rollback").stderr
    assert site.get()[0] == "v1" and site.written().count("seed v1") == 2
    assert "is not run in v1" in str(project.refusal("start", name="migrate"))

    outage(project)
    project.cue("db.slow")
    project.apply()
    site.row("web:v1", waiting_for=["db"])  # As the migration would have been.
    (project.folder / "db.slow").unlink()
    assert site.get()[0] == "v1"
    assert "v1 starts without migrate" in project.run("status").stdout
    assert migrations(site) == ["initial", "v1", "v2"]

    assert site.rollback()["release"]["skipped_tasks"] == []
    assert migrations(site) == ["initial", "v1", "v2", "v2"]


def test_a_rollback_works_after_a_deploy_of_the_old_release_has_failed(project, site):
    project.apply(PROXY, migrate=migration(site), web=WEB)
    site.row("web:initial", state="running")
    site.deploy("v1")
    site.deploy("v2")
    site.await_state("v1", "stopped")
    assert "migrate exited with code 1" in str(site.refusal(site.deploy, "v1"))
    assert site.rollback()["release"]["skipped_tasks"] == ["migrate"]
    assert site.get()[0] == "v1"


@pytest.mark.thorough
@pytest.mark.parametrize("outage", [go_down, reboot])
def test_the_active_release_starts_again_after_a_failed_deploy_has_migrated(project, site, outage):
    web = {**WEB, "command": f"test ! -e web.broken && exec {' '.join(WEB['command'])}"}
    project.apply(PROXY, migrate=migration(site), web=web)
    site.row("web:initial", state="running")
    site.deploy("v1")
    assert "web exited" in str(site.refusal(site.deploy, "v2", "web.broken"))
    site.await_state("v2", "failed")
    outage(project)
    project.apply()
    assert site.get()[0] == "v1"
    assert migrations(site) == ["initial", "v1", "v2"]


@pytest.mark.parametrize("outage", [go_down, pytest.param(reboot, marks=pytest.mark.thorough)])
def test_a_failed_task_holds_back_the_proxied_process_and_singletons(project, site, outage):
    clock = {"policy": "singleton", "command": SLEEP}
    project.cue("broken")
    project.apply(PROXY, migrate=migration(site), web=WEB, clock=clock)
    site.row("migrate:initial", state="exited", exit_code=1)
    assert site.row("web:initial", waiting_for=["migrate"])["generation"] == 0
    site.deploy("v1")

    outage(project)
    site.folder("v1", "broken")
    project.apply()
    site.row("migrate:v1", state="exited", exit_code=1)
    for key in ("web:v1", "clock:v1"):
        assert site.row(key, waiting_for=["migrate"])["generation"] == 1
    assert "migrate" in project.run("wait", "web", status=1).stderr

    (site.folder("v1") / "broken").unlink()
    project.apply()
    assert site.get()[0] == "v1"


@pytest.mark.thorough
def test_a_task_of_the_configs_folder_that_never_succeeded_is_not_left_out(project, site):
    project.cue("broken")
    project.apply(PROXY, migrate=migration(site), web=WEB)
    site.row("migrate:initial", state="exited")
    site.deploy("v1")
    site.await_state("initial", "stopped")
    assert "v1 is still active: migrate exited" in str(site.refusal(site.rollback))


@pytest.mark.thorough
def test_a_task_that_is_scaled_to_nothing_holds_nothing_back(project, site):
    project.apply(PROXY, migrate=migration(site), web=WEB)
    site.row("web:initial", state="running")
    project.client.ask("scale", name="migrate", replicas=0)
    site.deploy("v1")
    project.client.ask("restart", name="web")
    assert site.get()[0] == "v1" and migrations(site) == ["initial"]


def test_a_singleton_can_be_named_at_every_step_of_a_deploy(project, site):
    worker = site.writer("worker", "companion")
    project.apply(worker=worker, clock=site.writer("clock", "singleton"))
    site.row("clock:initial", state="running")
    project.cue("clock.stubborn")
    deploy = site.meanwhile(site.deploy, "v1", "worker.slow")
    site.await_step("companions")
    assert "has yet to come to it" in str(project.refusal("restart", name="clock:v1"))
    (site.folder("v1") / "worker.slow").unlink()

    site.row("clock:initial", stop_step="exit")
    site.row("clock:v1", state="starting", waiting_for=["clock:initial"])
    late = project.run("wait", "clock", "--timeout", "0", "--json", status=1)
    assert "wait_timeout" in late.stdout + late.stderr
    refusal = project.refusal("signal", name="clock", signal="HUP")
    assert refusal.code == "not_running" and "once clock:initial has stopped" in str(refusal)
    assert "stopped for good" in str(project.refusal("restart", name="clock:initial"))
    assert project.refusal("restart", name="clocks").code == "unknown_process"
    restart = site.meanwhile(lambda: project.client.ask("restart", name="clock"))
    waiter = project.begin("wait", "clock", "--json")

    project.client.ask("signal", name="clock:initial", signal="KILL")
    assert restart.result(PATIENCE)["key"] == "clock:v1"
    assert json.loads(waiter.communicate(timeout=PATIENCE)[0])["key"] == "clock:v1"
    assert deploy.result(PATIENCE)["release"]["state"] == "active"
