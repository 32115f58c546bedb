"""Owner replacement, and what can befall it."""

import fcntl
import json
import os
import shutil
import signal
import subprocess

import msgspec
import pytest

from durafold.daemon import launching, protocol
from durafold.daemon.client import advertised_socket
from durafold.daemon.owner_launcher import OwnerFailed
from durafold.system import identity, sockets
from tests.end_to_end.installation import Installation
from tests.end_to_end.project import (
    SLEEP,
    Project,
    alive,
    counter,
    freeze,
    kill,
    kill_all_in,
    until,
)

WEB = {"web": {"command": SLEEP}}
OTHER = 'history_limit = "300MiB"'
HASTY = '[control]\nreplace_timeout = "1s"'

# Each mishap happens once, to whichever owner finds the file of that name in the project.
MISHAPS = """
import signal

from durafold.daemon.incumbent import Incumbent


def _cued(name):
    try:
        os.unlink(f"../{name}")
    except FileNotFoundError:
        return False
    return True


def _ask(self, request, timeout, ask=Incumbent.ask):
    ask(self, request, timeout)
    if _cued(f"die after {request['command']}"):
        os.kill(os.getpid(), signal.SIGKILL)
    if _cued(f"stop after {request['command']}"):
        os.kill(os.getpid(), signal.SIGSTOP)


async def _perform(engine, request, cause, perform=replacing.perform):
    result = await perform(engine, request, cause)
    if isinstance(request, replacing.CommitRequest):
        if _cued("lose the reply"):
            await trio.sleep_forever()
        if _cued("linger"):
            os.kill(os.getpid(), signal.SIGSTOP)
    return result


Incumbent.ask, replacing.perform = _ask, _perform
if _cued("crash"):
    raise RuntimeError("a bug in the new version")
"""


@pytest.fixture(scope="module")
def unlucky(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("unlucky")).edit(MISHAPS, "daemon/owner.py")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("replacing"))
    try:
        project.apply(**WEB)
        yield project
    finally:
        kill_all_in(project.folder)


def story(project):
    entries = project.history("supervisor", machine="owner")
    return [it.type for it in entries if not it.type.startswith("Guardian")]


def logged(project):
    return launching.logged(str(project.data))


def say(project, command, **fields):
    """The result, or the error's code. Unlike `Client`, it does not wait out a fence."""
    with sockets.connect(advertised_socket(str(project.data))) as connection:
        connection.settimeout(30)
        connection.sendall(protocol.encode(command=command, **fields))
        with connection.makefile("rb") as replies:
            reply = json.loads(replies.readline())
    return reply["result"] if reply["ok"] else reply["error"]["code"]


@pytest.fixture
def candidate(running):
    """A process that does nothing, for the test to speak for."""
    with subprocess.Popen(SLEEP) as sleeper:

        def prepare(**changes):
            state = logged(running)
            fields = {
                "id": f"by {sleeper.pid}",
                "epoch": state.epoch,
                "expected": msgspec.to_builtins(state.authority),
                "authority": {"config": "new", "runtime": "new"},
                "pid": sleeper.pid,
                "start_ticks": identity.read_stat(sleeper.pid).start_ticks,
                "timeout": 600,
            }
            return say(running, "replace.prepare", **{**fields, **changes})

        sleeper.prepare = prepare
        yield sleeper
        sleeper.kill()
    until(lambda: not logged(running).prepared, "the abort")


def test_a_replacement_is_prepared_then_committed_with_a_rising_epoch_and_keeps_children(project):
    before = project.apply(web=counter("web"))["web"]
    first, guardian, old = project.owner, project.guardian, logged(project)
    assert project.client.status()["owner_transition"] is None
    project.configure(OTHER, web=counter("web"))
    status = json.loads(project.run("up", "-d", "--json").stdout)

    assert status["owner_transition"] == {
        "disruptive": False,
        "mode": "atomic",
        "reason": "the settings changed",
    }
    assert status["owner"]["pid"] == project.owner != first and not alive(first)
    assert (status["processes"], project.guardian) == ([before], guardian)
    assert story(project)[1:] == ["ReplacementPrepared", "ReplacementCommitted", "OwnerStarted"]
    new = logged(project)
    assert (new.epoch, new.authority.runtime) == (old.epoch + 1, old.authority.runtime)
    assert new.authority.config != old.authority.config
    project.client.ask("stop", name="web")
    project.assert_counted_without_loss("web")


def test_up_keeps_the_owner_when_only_processes_have_changed(running):
    owner = running.owner
    running.apply(**WEB, more={"command": SLEEP})
    running.apply(**WEB)
    assert running.owner == owner


def test_a_prepare_against_another_authority_or_epoch_is_refused(running, candidate):
    assert candidate.prepare(expected={"config": "a", "runtime": "b"}) == "authority_changed"
    assert candidate.prepare(epoch=logged(running).epoch + 1) == "authority_changed"
    assert say(running, "replace.commit", id="never prepared") == "not_prepared"
    assert logged(running).prepared is None


def test_while_one_is_prepared_mutations_are_fenced_and_status_answers(running, candidate):
    before = running.row("web")
    assert candidate.prepare() == candidate.prepare() == {"epoch": logged(running).epoch}
    for command in ("start", "stop", "restart"):
        assert say(running, command, name="web") == "fenced"
    assert say(running, "scale", name="web", replicas=2) == "fenced"
    assert say(running, "signal", name="web", signal="KILL") == "fenced"
    assert say(running, "down") == say(running, "rollback", id="r") == "fenced"
    assert candidate.prepare(id="a rival") == "fenced"
    assert say(running, "status")["processes"] == [before]


@pytest.mark.parametrize("ending", ["gave up", "did not commit in time", "died"])
def test_mutations_work_again_after_an_abort_a_timeout_or_the_candidates_death(
    running, candidate, ending
):
    owner, generation = running.owner, running.row("web")["generation"]
    candidate.prepare(id=ending, timeout=0.2 if "time" in ending else 600)
    if ending == "gave up":
        say(running, "replace.abort", id=ending)
    elif ending == "died":
        candidate.kill()
    # As the command does, this waits for the fence to go.
    assert running.client.ask("restart", name="web")["generation"] == generation + 1
    assert say(running, "replace.commit", id=ending) == "not_prepared"
    assert running.owner == owner
    last = running.history("supervisor", machine="owner")[-1]
    assert json.loads(bytes(last.data))["reason"] == f"the candidate {ending}"


def test_a_stopped_incumbent_that_holds_the_logs_lock_is_killed_at_the_deadline(project, tmp_path):
    stop_in_fsync = """
def _fdatasync(descriptor, real=os.fdatasync):
    if os.path.exists("../cue"):
        os.unlink("../cue")
        os.kill(os.getpid(), 19)
    real(descriptor)

os.fdatasync = _fdatasync
"""
    project.command = Installation(tmp_path / "old").edit(stop_in_fsync, "daemon/owner.py").command
    project.up('[control]\npath = "old.sock"', **WEB)
    before, incumbent = project.adopted("web"), project.owner
    project.cue()
    with sockets.connect(str(project.folder / "old.sock")) as connection:
        connection.sendall(protocol.encode(command="signal", name="web", signal="CONT"))
        until(lambda: not (project.folder / "cue").exists())
    lock = os.open(project.data, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(lock)

    assert project.apply(HASTY, **WEB)["web"] == before
    assert not alive(incumbent) and not (project.folder / "old.sock").exists()
    transition = project.client.status()["owner_transition"]
    assert (transition["disruptive"], transition["mode"]) == (True, "deadline")
    assert story(project)[-3:] == ["ReplacementCommitted", "IncumbentKilled", "OwnerStarted"]


def test_the_candidate_acts_only_once_an_incumbent_that_committed_has_died(project, unlucky):
    project.command = unlucky.command
    project.up(**WEB)
    incumbent = project.owner
    project.cue("linger")
    check = f"grep -qs '^State:.[^Z]' /proc/{incumbent}/status && echo alive; echo looked"
    project.apply(HASTY, **WEB, witness={"command": f"({check}) > seen", "restart": "never"})
    assert project.lines("seen", 1) == ["looked"]
    assert story(project)[1:] == [
        "ReplacementPrepared",
        "ReplacementCommitted",
        "IncumbentKilled",
        "OwnerStarted",
    ]


def test_an_incumbent_that_only_waits_for_anothers_lock_on_the_log_is_not_killed(running):
    owner, lock = running.owner, os.open(running.data, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        with pytest.raises(OwnerFailed, match="did not get to the log within 1 s"):
            running.apply(HASTY, **WEB)
    finally:
        os.close(lock)
    running.client.ask("restart", name="web")
    assert running.owner == owner


def test_a_lost_commit_reply_is_settled_from_the_log(project, unlucky):
    project.command = unlucky.command
    project.up(**WEB)
    before = project.row("web")
    project.cue("lose the reply")
    assert project.apply(**WEB)["web"] == before
    assert not (project.folder / "lose the reply").exists()
    assert story(project)[1:] == ["ReplacementPrepared", "ReplacementCommitted", "OwnerStarted"]
    assert project.client.status()["owner_transition"]["mode"] == "atomic"


def test_a_candidate_killed_after_the_commit_converges_even_with_every_cache_stale(
    project, unlucky, tmp_path
):
    before = project.apply('[control]\npath = "old.sock"', **WEB)["web"]
    caches = [project.data / it for it in ("run/epoch", "run/control-path", "log/watermark")]
    stale = {path: path.read_bytes() for path in caches}
    guardian = project.guardian
    freeze(guardian)  # Or it would put things right by itself.

    project.command = unlucky.command
    project.configure('[control]\npath = "new.sock"', **WEB)
    project.cue("die after replace.commit")
    assert "signal SIGKILL" in project.run("up", "-d", status=1).stderr
    until(lambda: project.owner is None)
    committed = logged(project)
    assert committed.heir
    for path, content in stale.items():
        path.write_bytes(content)
    shutil.rmtree(project.data / "snapshots", ignore_errors=True)
    os.kill(guardian, signal.SIGCONT)

    status = json.loads(project.run("up", "-d", "--json").stdout)
    assert status["processes"] == [before]
    assert logged(project).authority == committed.authority
    assert logged(project).epoch > committed.epoch
    assert advertised_socket(str(project.data)) == str(project.folder / "new.sock")
    assert story(project).count("ReplacementCommitted") == 1
    assert not (project.folder / "old.sock").exists()


def test_a_guardian_that_missed_the_commit_brings_back_the_committed_owner(project, unlucky):
    before = project.apply(**WEB)["web"]
    project.command = unlucky.command
    project.cue("die after replace.commit")
    project.run("up", "-d", status=1)
    committed = logged(project).authority
    until(lambda: story(project)[-2:] == ["OwnerLost", "OwnerStarted"], "the revival")
    assert project.adopted("web") == before
    with open(f"/proc/{project.owner}/cmdline") as cmdline:
        assert committed.runtime in cmdline.read()


def test_a_suspended_candidate_holds_up_neither_the_incumbent_nor_the_next_up(project, unlucky):
    project.apply(**WEB)
    project.command = unlucky.command
    project.configure(HASTY, **WEB)
    project.cue("stop after replace.prepare")
    stuck = project.begin("up", "-d")
    until(lambda: "ReplacementAborted" in story(project), "the timeout")
    before = project.client.ask("restart", name="web")
    assert project.apply()["web"]["pid"] == before["pid"]
    assert "signal SIGKILL" in stuck.communicate()[1]


def test_a_candidate_that_exits_before_it_is_ready_is_reported_with_pid_code_and_signal(
    running, unlucky, monkeypatch
):
    monkeypatch.setattr(running, "command", unlucky.command)
    running.configure('[control]\nreplace_timeout = "1h"', **WEB)
    owner = running.owner
    running.cue("crash")
    complaint = running.run("up", "-d", status=1).stderr
    assert "exited before it was ready (code 1, no signal)" in complaint
    assert "RuntimeError: a bug in the new version" in complaint

    running.cue("stop after replace.prepare")
    up = running.begin("up", "-d")
    pid = until(lambda: logged(running).prepared).pid
    kill(pid)
    assert f"pid {pid}, exited before it was ready (no code, signal SIGKILL)" in up.communicate()[1]
    assert up.returncode == 1
    running.client.ask("restart", name="web")
    assert running.owner == owner


def test_a_new_path_that_a_stranger_answers_is_refused_before_anything_is_prepared(running):
    owner, told = running.owner, story(running)
    stranger = sockets.Listener(str(running.folder / "theirs.sock"))
    with pytest.raises(OwnerFailed, match="another process is listening"):
        running.apply('[control]\npath = "theirs.sock"', **WEB)
    assert stranger.is_reachable() and (running.owner, story(running)) == (owner, told)
    stranger.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root give a file away")
def test_the_same_path_is_bound_again_with_the_configured_mode_owner_and_group(project):
    path = project.folder / "shared.sock"
    project.apply('[control]\npath = "shared.sock"', **WEB)
    project.apply('[control]\npath = "shared.sock"\nmode = "660"\nowner = 1\ngroup = "2"', **WEB)
    found = path.stat()
    assert (found.st_mode & 0o777, found.st_uid, found.st_gid) == (0o660, 1, 2)
    with sockets.connect(str(path)) as connection:
        assert sockets.peer(connection)[0] == project.owner
    assert [it.name for it in project.folder.glob("*.sock")] == ["shared.sock"]


def test_only_a_socket_that_is_ours_is_unlinked(tmp_path):
    path = tmp_path / "control.sock"
    ours = sockets.Listener(str(path))
    path.unlink()
    theirs = sockets.Listener(str(path))
    ours.close()
    assert theirs.is_reachable()
    theirs.socket.close()
    if os.geteuid() == 0:
        os.chown(path, 1, -1)
        with pytest.raises(OSError, match="another user's socket"):
            sockets.Listener(str(path))
    sockets.Listener(str(path), uid=path.stat().st_uid).close()
    assert not path.exists()


def test_several_ups_with_one_new_config_make_one_replacement(project):
    before = project.apply(**WEB)["web"]
    project.configure('[control]\npath = "new.sock"', **WEB)
    ups = [project.begin("up", "-d", "--json") for _ in range(2)]
    seen = [json.loads(up.communicate()[0]) for up in ups]
    assert [(it["owner"]["pid"], it["processes"]) for it in seen] == [(project.owner, [before])] * 2
    assert story(project).count("ReplacementCommitted") == 1
