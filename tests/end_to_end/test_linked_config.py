"""A config that is inside the releases, behind a link that moves."""

import json
import re
import shutil
import subprocess

import pytest

from tests.end_to_end.project import alive

THROUGH = ("-c", "current/durafold.toml")


def release(project, name):
    (folder := project.folder / "releases" / name).mkdir(parents=True)
    (folder / "durafold.toml").write_text('[process.clock]\ncommand = "sleep 600"\ncwd = "/"\n')
    (link := project.folder / "current").unlink(missing_ok=True)
    link.symlink_to(f"releases/{name}")


def clock(project, *options):
    [row] = json.loads(project.run("up", "-d", "--json", *options).stdout)["processes"]
    return row["pid"]


@pytest.fixture(autouse=True)
def _no_clock_is_left(project):
    yield
    for data in (project.folder / ".durafold-current", project.folder / "releases/1/.durafold"):
        if data.exists():
            project.run("down", "--data-dir", str(data))


def test_the_supervisor_outlasts_the_move_of_the_link_and_the_old_release(project):
    release(project, "1")
    pid = clock(project, *THROUGH)
    release(project, "2")
    shutil.rmtree(project.folder / "releases/1")
    assert clock(project, *THROUGH) == pid
    project.run("down", *THROUGH)
    assert not alive(pid)


@pytest.mark.thorough
def test_a_supervisor_whose_data_is_inside_a_release_is_never_doubled(project):
    release(project, "1")
    (project.folder / "releases/1/.durafold").mkdir()
    pid = clock(project, *THROUGH)
    release(project, "2")
    said = project.run("up", "-d", *THROUGH, status=2).stderr
    assert not (project.folder / "releases/2/.durafold").exists()
    subprocess.run(re.search("`(ln .*?)`", said)[1], shell=True, check=True)
    assert clock(project, *THROUGH) == pid
