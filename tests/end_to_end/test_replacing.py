"""Owner replacement, and what can befall it."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from durafold import Machine, Refused, UnreadableEvent
from durafold.os import sockets
from durafold.os.processes import identity
from durafold.supervisor.config import loading
from durafold.supervisor.control import protocol
from durafold.supervisor.control.client import NoAnswer, advertised_socket
from durafold.supervisor.owner import launching, succession, up_down
from durafold.supervisor.owner import model as supervisor
from durafold.supervisor.owner.up_down import OwnerFailed
from tests.end_to_end.installation import Installation
from tests.end_to_end.project import (
    PATIENCE,
    SLEEP,
    Project,
    alive,
    freeze,
    kill,
    kill_all_in,
    until,
)
from tests.end_to_end.test_hosting import UNSHARE

WEB = {"web": {"command": SLEEP}}
BRISK = '[control]\nreplace_timeout = "3s"'
ATOMIC = ["ReplacementPrepared", "ReplacementCommitted", "OwnerStarted"]
SIZES = itertools.count(300)
HASTY = '[control]\nreplace_timeout = "1s"'

# Each mishap happens once, to whichever owner finds the file of that name in the project.
MISHAPS = """
import signal

from durafold.supervisor.owner.incumbent import Incumbent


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


def _fdatasync(descriptor, fdatasync=os.fdatasync):
    if _cued("stop in a commit"):
        os.kill(os.getpid(), signal.SIGSTOP)
    fdatasync(descriptor)


Incumbent.ask, replacing.perform, os.fdatasync = _ask, _perform, _fdatasync
if _cued("crash"):
    raise RuntimeError("a bug in the new version")
"""


def changed(control=""):
    """Settings that no owner has had yet."""
    return f'history_limit = "{next(SIZES)}MiB"\n{control}'


@pytest.fixture(scope="module")
def _unlucky(tmp_path_factory):
    venv = Installation(tmp_path_factory.mktemp("venv")).edit(
        MISHAPS, "supervisor/owner/serving.py"
    )
    project = Project(tmp_path_factory.mktemp("replacing"))
    project.command = venv.command
    try:
        yield venv, project
    finally:
        kill_all_in(project.folder)


@pytest.fixture
def running(_unlucky, monkeypatch):
    """One supervisor lives through all these tests."""
    venv, project = _unlucky
    venv.use(monkeypatch)
    if not project.config.exists():
        project.apply(**WEB)
    project.web = project.adopted("web")
    project.past = len(project.history("supervisor", machine="owner"))
    return project


def story(project):
    """Since the test began."""
    entries = project.history("supervisor", machine="owner")[project.past :]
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


def test_a_replacement_is_prepared_then_committed_with_a_rising_epoch_and_keeps_children(running):
    first, guardian, old = running.owner, running.guardian, logged(running)
    running.configure(changed(), **WEB)
    status = json.loads(running.run("up", "-d", "--json").stdout)

    assert status["owner_transition"] == {
        "disruptive": False,
        "mode": "atomic",
        "reason": "the config changed",
    }
    assert status["owner"]["pid"] == running.owner != first and not alive(first)
    assert (running.row("web"), running.guardian) == (running.web, guardian)
    assert story(running) == ATOMIC
    new = logged(running)
    assert (new.epoch, new.authority.runtime) == (old.epoch + 1, old.authority.runtime)
    assert new.authority.config != old.authority.config


def test_any_change_of_meaning_replaces_the_owner_and_a_change_of_layout_does_not(running):
    running.apply(**WEB, extra={"command": SLEEP, "env": {"A": "1", "B": "2"}})
    running.past = len(running.history("supervisor", machine="owner"))
    epoch = logged(running).epoch
    running.apply("# A comment.", extra={"env": {"B": "2", "A": "1"}, "command": SLEEP}, **WEB)
    assert story(running) == []

    rows = running.apply(**WEB, extra={"command": SLEEP, "env": {"A": "1", "B": "3"}})
    assert (story(running), logged(running).epoch) == (ATOMIC, epoch + 1)
    assert rows["web"] == running.web
    running.apply(**WEB)
    until(lambda: len(list(running.data.glob("runtimes/*/owner-*"))) == 1, "old records to go")


def test_the_configs_digest_cannot_be_used_to_test_guesses_at_a_secret(project, tmp_path):
    project.configure(web={"command": SLEEP, "env": {"PASSWORD": "hunter2"}})
    plan = loading.load(str(project.config)).plan
    here, again, there = (up_down._with_digest(plan, str(tmp_path / it)) for it in "aab")
    assert here == again != there


def test_a_prepare_against_another_authority_or_epoch_is_refused(running, candidate):
    assert candidate.prepare(expected={"config": "a", "runtime": "b"}) == "authority_changed"
    assert candidate.prepare(epoch=logged(running).epoch + 1) == "authority_changed"
    assert say(running, "replace.commit", id="never prepared") == "not_prepared"
    assert logged(running).prepared is None


def test_while_one_is_prepared_mutations_are_fenced_and_status_answers(running, candidate):
    before = running.client.status()["processes"]
    assert candidate.prepare() == candidate.prepare() == {"epoch": logged(running).epoch}
    for command in ("start", "stop", "restart"):
        assert say(running, command, name="web") == "fenced"
    assert say(running, "scale", name="web", replicas=2) == "fenced"
    assert say(running, "signal", name="web", signal="KILL") == "fenced"
    assert say(running, "down") == say(running, "rollback", id="r") == "fenced"
    assert candidate.prepare(id="a rival") == "fenced"
    assert say(running, "status")["processes"] == before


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


def test_a_stopped_incumbent_that_holds_the_logs_lock_is_killed_at_the_deadline(running):
    incumbent, old_path = running.owner, advertised_socket(str(running.data))
    running.cue("stop in a commit")
    with sockets.connect(old_path) as connection:
        connection.sendall(protocol.encode(command="signal", name="web", signal="CONT"))
        until(lambda: not (running.folder / "stop in a commit").exists())
    lock = os.open(running.data, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(lock)

    assert running.apply(changed(f'{HASTY}\npath = "moved.sock"'), **WEB)["web"] == running.web
    assert not alive(incumbent) and not os.path.exists(old_path)
    transition = running.client.status()["owner_transition"]
    assert (transition["disruptive"], transition["mode"]) == (True, "deadline")
    assert story(running) == [*ATOMIC[:2], "IncumbentKilled", "OwnerStarted"]


def test_up_does_not_read_the_log_at_each_look_at_a_silent_owner(running, monkeypatch):
    running.apply(changed(), **WEB)
    reads, read = [], launching.logged
    monkeypatch.setattr(launching, "logged", lambda it: reads.append(it) or read(it))
    monkeypatch.setattr(up_down, "_MOMENT", 0.01)
    monkeypatch.setattr(up_down, "PATIENCE", 0.5)
    freeze(silent := running.owner)
    try:
        with pytest.raises(NoAnswer, match="did not answer"):
            running.apply()
    finally:
        os.kill(silent, signal.SIGCONT)
    assert len(reads) in (1, 2)


def test_the_candidate_acts_only_once_an_incumbent_that_committed_has_died(running):
    running.cue("linger")
    check = f"grep -qs '^State:.[^Z]' /proc/{running.owner}/status && echo alive; echo looked"
    witness = {"command": f"({check}) > seen", "restart": "never"}
    running.apply(changed(BRISK), **WEB, witness=witness)
    assert running.lines("seen", 1) == ["looked"]
    assert story(running) == [*ATOMIC[:2], "IncumbentKilled", "OwnerStarted"]


def test_an_incumbent_that_only_waits_for_anothers_lock_on_the_log_is_not_killed(running):
    owner, lock = running.owner, os.open(running.data, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        assert "did not get to the log within 3 s" in running.fail_to_replace(BRISK, **WEB)
    finally:
        os.close(lock)
    until(lambda: story(running) == ["ReplacementPrepared", "ReplacementAborted"])
    assert running.owner == owner


def test_a_lost_commit_reply_is_settled_from_the_log(running):
    running.cue("lose the reply")
    assert running.apply(changed(), **WEB)["web"] == running.web
    assert not (running.folder / "lose the reply").exists()
    assert story(running) == ATOMIC
    assert running.client.status()["owner_transition"]["mode"] == "atomic"


def test_a_candidate_killed_after_the_commit_converges_even_with_every_cache_stale(running):
    caches = [*running.data.glob("run/*"), running.data / "log/watermark"]
    stale = {path: path.read_bytes() for path in caches if path.is_file()}
    guardian, old_path = running.guardian, advertised_socket(str(running.data))
    freeze(guardian)  # Or it would put things right by itself.
    running.cue("die after replace.commit")
    with pytest.raises(OwnerFailed, match="signal SIGKILL"):
        running.apply(changed('[control]\npath = "new.sock"'), **WEB)
    until(lambda: running.owner is None)
    committed = logged(running)
    assert committed.heir

    (running.data / "run/control-path").unlink(missing_ok=True)
    for path, content in stale.items():
        path.write_bytes(content)
    shutil.rmtree(running.data / "table", ignore_errors=True)
    os.kill(guardian, signal.SIGCONT)
    assert running.apply()["web"] == running.web
    assert logged(running).authority == committed.authority
    assert story(running) == [*ATOMIC[:2], "OwnerLost", "OwnerStarted"]
    assert advertised_socket(str(running.data)) == str(running.folder / "new.sock")
    assert not os.path.exists(old_path)


def test_a_guardian_that_missed_the_commit_brings_back_the_committed_owner(running):
    running.cue("die after replace.commit")
    with pytest.raises(OwnerFailed, match="signal SIGKILL"):
        running.apply(changed('[control]\npath = "newer.sock"'), **WEB)
    committed = logged(running).authority
    running.client.ask("ping")
    until(lambda: advertised_socket(str(running.data)).endswith("newer.sock"), "the revival")
    assert running.adopted("web") == running.web and logged(running).authority == committed


def test_a_suspended_candidate_holds_up_neither_the_incumbent_nor_the_next_up(running):
    running.configure(changed(BRISK), **WEB)
    running.cue("stop after replace.prepare")
    with ThreadPoolExecutor() as threads:
        stuck = threads.submit(running.apply)
        until(lambda: not (running.folder / "stop after replace.prepare").exists())
        restarted = running.client.ask("restart", name="web")
        assert story(running) == ["ReplacementPrepared", "ReplacementAborted"]
        assert running.apply()["web"]["pid"] == restarted["pid"]
        assert "signal SIGKILL" in str(stuck.exception())


def test_a_candidate_that_exits_before_it_is_ready_is_reported_with_pid_code_and_signal(running):
    owner = running.owner
    running.cue("crash")
    with pytest.raises(OwnerFailed, match=r"\(code 1, no signal\): RuntimeError: a bug in the new"):
        running.apply('[control]\nreplace_timeout = "1h"', **WEB)

    running.cue("stop after replace.prepare")
    up = running.begin("up", "-d")
    until(lambda: not (running.folder / "stop after replace.prepare").exists())
    kill(pid := logged(running).prepared.pid)
    assert f"pid {pid}, exited before it was ready (no code, signal SIGKILL)" in up.communicate()[1]
    assert up.returncode == 1
    running.client.ask("restart", name="web")
    assert running.owner == owner


def test_code_that_cannot_read_the_log_is_refused_before_anything_is_prepared(running, monkeypatch):
    older = Machine("process", supervisor.Owner, supervisor.decide, supervisor.evolve)
    monkeypatch.setattr(succession.machines, "needed", lambda settings: [older])
    with pytest.raises(UnreadableEvent):
        running.fail_to_replace(changed(), **WEB)
    assert story(running) == []


def test_a_new_path_that_a_stranger_answers_is_refused_before_anything_is_prepared(running):
    owner, stranger = running.owner, sockets.Listener(str(running.folder / "theirs.sock"))
    why = running.fail_to_replace('[control]\npath = "theirs.sock"', **WEB)
    assert "another process is listening" in why
    assert stranger.is_reachable() and (running.owner, story(running)) == (owner, [])
    stranger.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root give a file away")
def test_the_same_path_is_bound_again_with_the_configured_mode_owner_and_group(running):
    path = advertised_socket(str(running.data))
    running.apply(f'[control]\npath = "{path}"\nmode = "660"\nowner = 1\ngroup = "2"', **WEB)
    found = os.stat(path)
    assert (found.st_mode & 0o777, found.st_uid, found.st_gid) == (0o660, 1, 2)
    with sockets.connect(path) as connection:
        assert sockets.peer(connection)[0] == running.owner
    assert story(running) == ATOMIC and not list(running.folder.rglob(".*.sock"))


def test_a_control_owner_that_may_not_be_set_is_refused_before_anything_is_prepared(
    running, monkeypatch
):
    def chown(*arguments, **options):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    if os.geteuid() == 0:
        monkeypatch.setattr(os, "chown", chown)
    owner, path = running.owner, advertised_socket(str(running.data))
    for wanted in (path, "given.sock"):
        why = running.fail_to_replace(f'[control]\npath = "{wanted}"\nowner = 0', **WEB)
        assert "Only root may set a [control] owner" in why
    assert (running.owner, story(running)) == (owner, [])
    assert [str(it) for it in running.folder.rglob("*.sock") if "guardian" not in it.name] == [path]


def test_an_up_by_another_user_is_refused(running, monkeypatch):
    owner, uid = running.owner, os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    with pytest.raises(Refused, match=f"runs as uid {uid}"):
        running.apply(changed(), **WEB)
    assert (running.owner, story(running)) == (owner, [])


def test_an_up_in_another_pid_namespace_is_refused_and_kills_nothing(running, monkeypatch):
    if not shutil.which("unshare") or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("the kernel gives this user no pid namespace")
    owner = running.owner
    monkeypatch.setattr(
        running, "command", [*UNSHARE, "sh", "-c", '"$@"; exit', "-", *running.command]
    )
    running.configure(changed(), **WEB)
    assert "in another pid namespace" in running.run("up", "-d", status=1).stderr
    assert (running.owner, running.row("web"), story(running)) == (owner, running.web, [])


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


def test_several_ups_with_one_new_config_make_one_replacement(running):
    running.configure(changed('[control]\npath = "last.sock"'), **WEB)
    with ThreadPoolExecutor() as threads:
        ups = [threads.submit(running.apply) for _ in range(2)]
    assert [up.result()["web"] for up in ups] == [running.web] * 2
    assert story(running) == ATOMIC


def test_an_up_that_a_later_one_overtook_does_not_replace_the_owner_again(running):
    running.configure(changed(), **WEB)
    running.cue("stop after replace.prepare")
    first = running.begin("up", "-d", "--json")
    candidate = until(lambda: logged(running).prepared).pid
    until(lambda: ") T " in Path(f"/proc/{candidate}/stat").read_text(), "the candidate to stop")
    freeze(first.pid)
    os.kill(candidate, signal.SIGCONT)
    until(lambda: story(running) == ATOMIC)
    running.apply(changed(), **WEB)

    os.kill(first.pid, signal.SIGCONT)
    assert json.loads(first.communicate(timeout=PATIENCE)[0])["owner"]["pid"] == running.owner
    assert story(running) == ATOMIC * 2
