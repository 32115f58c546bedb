"""The copy of the runtime, and moving from one version of durafold to the next."""

import contextlib
import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from durafold.log.reading import read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner.housekeeping import may_restart_a_proxy
from durafold.supervisor.owner.runtimes import copies as runtimes
from tests.end_to_end.deploying import PROXY, WEB, Site
from tests.end_to_end.installation import Installation
from tests.end_to_end.project import (
    PATIENCE,
    SLEEP,
    alive,
    counter,
    exit_on_cue,
    kill,
    until,
)

pytestmark = pytest.mark.thorough

SINK = """
import pathlib

def keep(batch):
    for line in batch.lines:
        with open(pathlib.Path(__file__).with_name("imported"), "a") as file:
            print(__import__(line.text).__file__, file=file)
"""

# A version whose owner begins with an event that no earlier one can read.
A_NEW_EVENT = """
class Novelty(Event):
    pass

def decide(state, command: OwnerCommand, ctx, earlier=decide):
    return [*earlier(state, command, ctx), *[Novelty()] * isinstance(command, Claim)]

def evolve(state, event: OwnerEvent | Novelty, earlier=evolve):
    return state if isinstance(event, Novelty) else earlier(state, event)

owner = Machine("owner", Owner, decide, evolve, pending)
KEEP_UP, KEEP_AUTHORITY = Send(owner, KEY, KeepUp()), Send(owner, KEY, KeepAuthority())
"""
DIES_BEFORE_HELLO = """
def begin(link, epoch, begin=GuardianLink.begin):
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)
    begin(link, epoch)

GuardianLink.begin = begin
"""


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("newer")).edit()


def cmdline(pid):
    return Path(f"/proc/{pid}/cmdline").read_text()


def copies(project):
    return sorted(it.name for it in (project.data / "runtimes").iterdir())


def request_on(connection):
    connection.sendall(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
    received = b""
    while not received.partition(b"\r\n\r\n")[2]:
        data = connection.recv(4096)
        assert data, "the connection was closed"
        received += data
    assert b" 200 " in received
    return received.partition(b"\r\n\r\n")[2].split()[0].decode()


def test_owner_and_guardian_run_from_a_copy_named_by_digest_with_cached_bytecode(project):
    project.apply(web={"command": SLEEP})
    runtime = project.client.status()["runtime"]
    copy = project.data / "runtimes" / runtime["digest"]
    assert runtime["path"] == str(copy)
    assert all(runtime["digest"] in cmdline(pid) for pid in (project.owner, project.guardian))

    compiled = list(copy.glob("durafold/**/*.pyc"))
    assert len(compiled) == len(list(copy.glob("durafold/**/*.py"))) > 100
    made = (copy / "boot-id").stat().st_mtime_ns
    assert [it for it in compiled if it.stat().st_mtime_ns > made] == []

    owner = project.owner
    shutil.rmtree(copy / "trio")
    project.apply()
    assert (copy / "trio/__init__.py").exists() and project.owner == owner
    kill(project.owner, project.guardian)
    assert project.client.status()["runtime"] == runtime


def test_deleting_the_venv_harms_neither_owner_nor_its_restart_nor_proxy_nor_deploys(
    project, tmp_path
):
    site, venv = Site(project), Installation(tmp_path / "venv", standalone=True)
    (venv.site / "beside_durafold.py").touch()
    (project.folder / "sinks.py").write_text(SINK)
    asks = "echo beside_durafold; until [ -e cue ]; do sleep 0.02; done; echo obstore; sleep 600"
    project.command = venv.command
    project.up(PROXY + '[output]\nsink = "sinks:keep"', web=WEB, asks={"command": asks})
    assert project.lines("imported", 1) == [str(venv.site / "beside_durafold.py")]
    copy = site.status()["runtime"]["path"]

    venv.remove()
    project.cue()
    assert project.lines("imported", 2)[1] == f"{copy}/obstore/__init__.py"
    for role in ("owner", "guardian"):
        kill(victim := getattr(project, role))
        until(lambda role=role, victim=victim: getattr(project, role) not in (None, victim))
        project.adopted("asks")
    kill(proxy := site.status()["proxy"]["pid"])
    site.deploy("v2")
    assert site.get()[0] == "v2" and site.status()["proxy"]["pid"] != proxy
    assert site.status()["runtime"]["path"] == copy


def test_the_guardian_is_upgraded_by_exec_and_old_copies_are_pruned(project, newer, monkeypatch):
    job = {"command": exit_on_cue(7), "restart": "never"}
    before = project.apply(web=counter("web"), job=job)
    guardian, [old] = project.guardian, copies(project)
    (project.data / "runtimes/mine").mkdir()
    held = len(os.listdir(f"/proc/{guardian}/fd"))
    for receipt in project.data.glob("children/*/started.json"):
        receipt.unlink()

    project.command = newer.command
    monkeypatch.setenv("EDITION", "second")
    status = json.loads(project.run("up", "-d", "--update-env", "--json").stdout)
    new = status["runtime"]["digest"]
    assert status["owner_transition"]["reason"] == "the code changed" and new != old
    assert project.guardian == guardian and new in cmdline(guardian)
    assert project.adopted("web") == before["web"]
    until(lambda: len(os.listdir(f"/proc/{guardian}/fd")) == held, "no descriptor to be leaked")
    until(lambda: copies(project) == [new, "mine"], "the old copy to be pruned")

    project.cue()
    assert project.row("job", state="exited")["exit_code"] == 7
    until(lambda: not os.path.exists(f"/proc/{before['job']['pid']}"), "it to be reaped")
    project.client.ask("stop", name="web")
    project.assert_counted_without_loss("web")

    kill(project.owner)
    project.client.ask("start", name="web")
    assert new in cmdline(project.owner) and project.environment("web")["EDITION"] == "second"


def test_the_copy_of_a_killed_proxy_is_kept_for_its_restart(project):
    project.apply(PROXY)
    status = project.client.status()
    kill(project.owner, project.guardian, status["proxy"]["pid"])
    fold = read_log(project.data, MACHINES)
    with contextlib.chdir(project.data):
        assert may_restart_a_proxy(fold, runtimes.folder(status["runtime"]["digest"]))
        assert not may_restart_a_proxy(fold, runtimes.folder("0" * 24))


def test_releases_port_and_connections_are_kept_when_config_path_and_package_all_change(
    project, newer, monkeypatch
):
    site, cache = Site(project), {"command": SLEEP}
    project.apply(PROXY, web=WEB, cache=cache)
    site.deploy("v1")
    draining = site.hold("v1")
    site.deploy("v2")
    site.await_state("initial", "stopped")
    before, pids = site.status(), site.pids()
    assert site.states()["v1"] == "draining"
    port, old_copy = before["proxy"]["port"], before["runtime"]["digest"]

    with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as kept_alive:
        assert request_on(kept_alive) == "v2"
        newer.use(monkeypatch)
        top = f'history_limit = "1GiB"\n{PROXY}[control]\npath = "elsewhere.sock"'
        project.apply(top, web=WEB, cache=cache, worker={"policy": "companion", "command": SLEEP})
        assert request_on(kept_alive) == "v2"

    after = site.status()
    assert after["owner"] != before["owner"] and (project.folder / "elsewhere.sock").exists()
    assert after["owner_transition"]["reason"] == "the config and the code changed"
    assert (site.pids(), after["active_release"], after["proxy"]["port"]) == (pids, "v2", port)
    assert after["release_references"] == before["release_references"]
    assert site.states()["v1"] == "draining" and not draining.done()
    assert after["runtime"]["digest"] in cmdline(after["proxy"]["pid"])
    assert alive(before["proxy"]["pid"]) and old_copy in copies(project)

    site.let_go("v1")
    assert draining.result(PATIENCE) == ("v1", str(pids["web:v1"]))
    site.await_state("v1", "stopped")
    until(lambda: old_copy not in copies(project), "the old proxy's copy to be pruned")
    site.deploy("v3")
    assert [key for key, pid in site.pids().items() if "worker" in key and pid] == ["worker:v3"]


def test_a_plain_up_outlasts_a_replacement_and_brings_back_the_newer_owner(
    project, newer, monkeypatch
):
    project.configure(web={"command": SLEEP})
    follower = project.begin("up")
    assert "durafold is up" in follower.stdout.readline()
    newer.use(monkeypatch)
    project.apply()
    new = project.client.status()["runtime"]["digest"]
    before = project.adopted("web")
    kill(project.owner, project.guardian)
    assert project.adopted("web") == before and new in cmdline(project.owner)
    follower.send_signal(signal.SIGTERM)
    follower.communicate(timeout=PATIENCE)
    assert follower.returncode == 0


def test_an_old_guardian_brings_back_a_newer_owner_whose_log_the_old_code_cannot_read(
    project, tmp_path
):
    before = project.apply(web={"command": SLEEP})["web"]["pid"]
    guardian, [old] = project.guardian, copies(project)
    later = Installation(tmp_path / "later").edit(A_NEW_EVENT, "supervisor/owner/model.py")
    project.command = later.edit(DIES_BEFORE_HELLO, "supervisor/guardian/link.py").command
    assert "SIGKILL" in project.run("up", "-d", status=1).stderr

    until(lambda: old not in cmdline(guardian), "a newer owner to greet the guardian")
    assert project.row("web")["pid"] == before
    project.run("down")


def test_a_plain_up_outlasts_its_installation_and_a_log_that_it_cannot_read(project, tmp_path):
    first = Installation(tmp_path / "first")
    project.command = first.command
    project.configure(web={"command": SLEEP})
    follower = project.begin("up")
    assert "durafold is up" in follower.stdout.readline()
    first.remove()
    later = Installation(tmp_path / "later").edit(A_NEW_EVENT, "supervisor/owner/model.py")
    project.command = later.command
    before = json.loads(project.run("up", "-d", "--json").stdout)

    kill(project.owner, project.guardian)
    until(lambda: project.guardian, "both to be brought back")
    after = project.client.ask("status")
    assert (after["runtime"], after["processes"]) == (before["runtime"], before["processes"])
    project.run("down")
    assert follower.communicate(timeout=PATIENCE)[1].endswith("durafold is down\n")
    assert follower.returncode == 0


def test_an_owner_that_has_a_bug_is_reported_with_its_exception(project, tmp_path):
    faulty = Installation(tmp_path / "faulty").edit(
        "GuardianLink.begin = None", "supervisor/guardian/link.py"
    )
    project.command = faulty.command
    project.configure(web={"command": SLEEP})
    assert (
        "TypeError: 'NoneType' object is not callable" in project.run("up", "-d", status=1).stderr
    )
