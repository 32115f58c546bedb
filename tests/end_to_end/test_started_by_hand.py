"""What deploys do to processes with `autostart = false`."""

import pytest

from tests.end_to_end.deploying import Site
from tests.end_to_end.project import SLEEP, await_file

pytestmark = pytest.mark.thorough


def running(site):
    return {key for key, pid in site.pids().items() if pid}


def test_what_was_started_by_hand_goes_on_in_the_next_release_until_it_is_stopped(project):
    site = Site(project)
    idle = {"command": SLEEP, "autostart": False, "policy": "companion"}
    project.apply(
        idle=idle,
        pair={**idle, "replicas": 2},
        late=idle,
        worker=site.writer("worker", "companion", autostart=False),
        clock=site.writer("clock", "singleton", autostart=False),
    )
    site.deploy("v1")
    project.client.ask("start", names=["pair#1", "worker", "clock"])
    assert site.refusal(site.deploy, "bad", "worker.broken").code == "deploy_failed"
    site.await_state("bad", "failed")

    deploying = site.meanwhile(site.deploy, "v2", "worker.slow")
    site.await_line("start worker v2")
    project.client.ask("start", name="late")
    (site.folder("v2") / "worker.slow").unlink()
    deploying.result()
    site.await_state("v1", "stopped")
    site.row("late:v2", state="running")
    assert running(site) == {"pair:v2#1", "worker:v2", "clock:v2", "late:v2"}
    assert site.written().index("stop clock v1") < site.written().index("start clock v2")

    # The singleton of v3 never gets its turn, and is still owed after the rollback.
    project.client.ask("stop", names=["pair", "late"])
    site.folder("v2", "clock.stubborn")
    deploying = site.meanwhile(site.deploy, "v3")
    site.await_step("singletons")
    back = site.meanwhile(site.rollback, "v1")
    site.await_state("v1", "active")
    (site.folder("v2") / "clock.stubborn").unlink()
    deploying.result(), back.result()
    site.await_state("v2", "stopped")
    site.await_state("v3", "stopped")
    assert running(site) == {"worker:v1", "clock:v1"}


def test_a_deploy_lets_a_task_that_was_started_by_hand_finish_and_does_not_repeat_it(project):
    site = Site(project)
    work = f"{site.say('begin')}; {await_file('cue')}; {site.say('end')}"
    task = {"command": work, "task": True, "autostart": False, "policy": "companion"}
    project.apply(reindex={**task, "replicas": 2})
    site.deploy("v1")
    project.client.ask("start", name="reindex")
    project.client.ask("scale", name="reindex", replicas=1)
    site.deploy("v2")
    site.await_state("v1", "stopping")
    assert running(site) == {"reindex:v1#0"}
    site.folder("v1", "cue")
    site.await_state("v1", "stopped")
    assert [it for it in site.written() if it != "begin v1"] == ["end v1"]
