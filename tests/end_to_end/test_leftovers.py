"""What pruned releases and finished jobs leave behind is erased, and their names work again."""

import shutil

import pytest

from durafold import Refused, projections
from durafold.log.reading import read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.output.model import output
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from tests.end_to_end.deploying import Site
from tests.end_to_end.project import SLEEP, kill, until
from tests.end_to_end.test_full_disk import await_reserve, disk  # noqa: F401
from tests.end_to_end.test_jobs import CONFIG, Workspace
from tests.support.last_release import last_release  # noqa: F401

pytestmark = pytest.mark.thorough

KEEP_ONE = "[releases]\nkeep = 1\n"
WORKER = {
    "policy": "companion",
    "replicas": 2,
    "command": 'echo "in $(basename "$PWD")"; exec sleep 600',
    "ready": {"command": "true"},
}
SINK = """
import os
def keep(batch):
    folder = os.path.dirname(__file__)
    if os.path.exists(f"{folder}/refuse"):
        return False
    with open(f"{folder}/sunk", "a") as file:
        file.writelines(f"{batch.process} {batch.generation} {it.text}\\n" for it in batch.lines)
"""
TO_THE_SINK = '[output]\nsink = "sinks:keep"\n'


def keys(project):
    fold = read_log(project.data, MACHINES)
    return {*fold.states(process), *fold.states(output)}


def releases_left(project):
    return {family.release_of(key) for key in keys(project)} - {None}


def deploy(project, *names):
    site = Site(project)
    for name in names:
        site.deploy(name)
    return site


def test_a_pruned_release_is_erased_and_its_id_begins_afresh(project):
    (project.folder / "sinks.py").write_text(SINK)
    project.up(KEEP_ONE + TO_THE_SINK, worker=WORKER)
    site = deploy(project, "v1", "v2", "v3")
    until(lambda: releases_left(project) == {"v2", "v3"}, "the erasure")
    assert "in v2" in project.run("logs", "worker:v2").stdout

    site.deploy("again", release="v1")
    site.row("worker:v1#0", state="running", generation=1)
    until(lambda: "worker:v1#0 1 in again" in project.lines("sunk"), "the new line")
    assert project.output("worker:v1#0") == b"in again\n"
    until(lambda: releases_left(project) == {"v3", "v1"}, "the next erasure")
    site.await_state("v3", "stopped")
    project.run("down")
    assert set(projections.project(projections.processes, project.data)) == {
        "worker:v1#0",
        "worker:v1#1",
    }
    project.run("verify")


def test_a_pruned_release_stays_until_its_lines_are_delivered_through_a_kill(project):
    (project.folder / "sinks.py").write_text(SINK)
    project.cue("refuse")
    project.up(KEEP_ONE + TO_THE_SINK, worker=WORKER)
    site = deploy(project, "v1", "v2")
    until(lambda: "initial" not in site.states(), "the pruning")
    kill(project.owner)
    site.row("worker:v2#0", state="running")
    assert "initial" in releases_left(project)
    (project.folder / "refuse").unlink()
    project.run("retry")
    until(lambda: releases_left(project) == {"v1", "v2"}, "the erasure")
    assert "worker:initial#1 1 in project" in project.lines("sunk")


def test_a_finished_job_is_erased_and_a_repeat_does_not_run_it_again(project):
    (project.folder / "games").mkdir()
    project.up(f'{CONFIG}\nkeep_for = "1s"')
    brief, lasting = Workspace(project, "brief"), Workspace(project, "lasting")
    brief.install("echo $$ >> pids; echo said; [ -e stay ] && exec sleep 600")
    lasting.install("exec sleep 600")
    stays = lasting.run("process.start").process
    name = brief.run("process.start", command_id="once").process
    until(lambda: keys(project) == {stays}, "the erasure")
    assert not (project.data / "output" / name).exists()
    assert name not in project.rows()

    repeat = brief.run("process.start", command_id="once")
    assert (repeat.duplicate, repeat.state, repeat.generation) == (True, "stopped", 0)
    assert len(brief.pids()) == 1
    (brief.folder / "stay").touch()
    assert brief.run("process.start").generation == 1
    until(lambda: project.output(name) == b"said\n", "its output")
    assert lasting.run("process.status").state == "running"


def test_a_job_keeps_its_result_and_its_output_through_a_restart(project):
    (project.folder / "games").mkdir()
    project.up(CONFIG)
    ran, unfit = Workspace(project, "ran"), Workspace(project, "unfit")
    ran.install("echo said; exit 3")
    name = ran.run("process.start").process
    ran.status("exited")
    unfit.install("")
    unfit.run("files.write", "bin/app", content="no program", executable=False)
    with pytest.raises(Refused, match="did not start"):
        unfit.run("process.start")
    project.run("down")
    project.up()
    assert unfit.run("process.status").generation == 1
    assert ran.run("process.status").exit.code == 3
    assert project.output(name) == b"said\n"
    assert len(keys(project)) == 2


def test_what_the_last_release_left_behind_goes_after_an_upgrade(project, last_release):  # noqa: F811
    today, project.command = project.command, last_release.command
    project.up(KEEP_ONE, worker=WORKER)
    for name in ("v1", "v2", "v3"):
        (project.folder / name).mkdir()
        project.run("deploy", name)
    until(lambda: not list(project.data.glob("output/worker:v1*")), "the pruning")
    assert releases_left(project) == {"initial", "v1", "v2", "v3"}
    pid = project.state("worker:v3#0").run.child.pid
    project.command = today
    project.up()
    until(lambda: releases_left(project) == {"v2", "v3"}, "the erasure")
    assert Site(project).pids()["worker:v3#0"] == pid
    project.run("rollback")
    project.run("verify")


def test_a_supervisor_with_a_table_outlasts_a_kill_a_replacement_and_a_restart(project):
    project.up(KEEP_ONE, worker=WORKER, clock={"command": SLEEP})
    site = deploy(project, "v1", "v2")
    until(lambda: releases_left(project) == {"v1", "v2"}, "the erasure")
    until(lambda: list(project.data.glob("table/*.sqlite")), "the table")
    pids = site.pids()

    kill(project.owner)
    project.adopted("clock")
    assert site.pids() == pids
    replaced = project.owner
    project.up(f'history_limit = "8MiB"\n{KEEP_ONE}', worker=WORKER, clock={"command": SLEEP})
    assert (project.owner != replaced, site.pids()) == (True, pids)
    project.run("down")
    project.assert_nothing_runs()
    project.up()
    site.row("worker:v2#1", state="running", generation=2)
    project.run("down")
    shutil.rmtree(project.data / "table")
    project.up()
    site.row("worker:v2#1", state="running", generation=3)
    assert releases_left(project) == {"v1", "v2"}
    assert not (project.data / "snapshots").exists()


def test_an_erasure_that_meets_a_full_disk_spoils_no_stop_and_is_finished_later(disk):  # noqa: F811
    project = disk.project
    project.up(KEEP_ONE, worker=WORKER)
    site = deploy(project, "v1", "v2")
    site.await_state("v1", "stopped")
    await_reserve(project)
    (project.folder / "sinks.py").write_text(SINK)
    project.cue("refuse")
    project.up(KEEP_ONE + TO_THE_SINK, worker=WORKER | {"command": "echo late; exec sleep 600"})
    deploy(project, "v3", "v4", "v5")
    until(lambda: set(site.states()) == {"v4", "v5"}, "the pruning")
    assert "v3" in releases_left(project)
    disk.fill()
    (project.folder / "refuse").unlink()
    project.run("retry")
    until(lambda: not list(project.data.glob("output/worker:v3*")), "the output to go")
    disk.fill()
    project.run("down")
    project.assert_nothing_runs()
    disk.free()
    project.up()
    until(lambda: releases_left(project) == {"v4", "v5"}, "the erasure")
    project.run("verify")
