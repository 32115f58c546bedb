import contextlib
import fcntl
import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import time

import pytest
import trio

from durafold import open_engine
from durafold.os import files
from durafold.os.processes import identity
from durafold.supervisor import layout
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.config import loading
from durafold.supervisor.owner.model import KEY, Claim, NoteGuardian, owner
from durafold.supervisor.process import specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from tests.end_to_end.project import (
    SLEEP,
    Project,
    alive,
    counter,
    exit_on_cue,
    freeze,
    kill,
    running_in,
    until,
)

VICTIMS = pytest.mark.parametrize("victims", ["owner", "guardian", "owner guardian"])


def kill_and_recover(project, victims):
    kill(*(getattr(project, role) for role in victims.split()))
    if victims == "owner guardian":
        project.up()


@VICTIMS
def test_children_outlive_any_part_of_the_supervisor(project, victims):
    project.up(web=counter("web"), paused={"command": SLEEP})
    project.client.ask("stop", name="paused")
    before = project.row("web")
    project.numbers("web.starts", 1)
    kill_and_recover(project, victims)
    assert project.adopted("web") == before
    assert project.row("paused")["state"] == "stopped"

    project.run("down")
    project.assert_nothing_runs()
    assert project.numbers("web.starts") == [before["pid"]]
    project.assert_counted_without_loss("web")
    story = [event["type"] for event in project.events()]
    assert story.count("ProcessSeenAgain") == 1
    assert story.count("OwnerLost") == ("owner" in victims)
    assert story.count("GuardianLost") == ("guardian" in victims)


@pytest.mark.parametrize("victims", ["owner", "owner guardian"])
def test_a_kill_between_the_spawn_and_its_event_doubles_nothing(project, victims):
    project.up(web=counter("web"))
    project.numbers("web.starts", 1)
    project.client.ask("stop", name="web")

    # The spawn waits for a frozen guardian, and then its event waits for the log's lock.
    freeze(project.guardian)
    start = project.begin("start", "web")
    project.row("web", state="starting")
    lock = os.open(project.data, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.kill(project.guardian, signal.SIGCONT)
    _, pid = project.numbers("web.starts", 2)
    assert project.state("web").run.child is None
    kill(*(getattr(project, role) for role in victims.split()))
    os.close(lock)

    if "guardian" in victims:
        project.up()
    row = project.adopted("web")
    assert (row["pid"], row["generation"]) == (pid, 2)
    start.communicate()
    project.run("down")
    assert len(project.numbers("web.starts")) == 2
    project.assert_counted_without_loss("web")


def test_a_guardian_killed_before_it_spawned_leaves_one_child(project):
    project.up(web=counter("web"))
    project.numbers("web.starts", 1)
    project.client.ask("stop", name="web")
    freeze(project.guardian)
    start = project.begin("start", "web", "--json")
    project.row("web", state="starting")
    kill(project.guardian)
    row = json.loads(start.communicate()[0])
    assert (row["generation"], project.numbers("web.starts", 2)[1:]) == (2, [row["pid"]])


def test_an_exit_while_the_owner_is_dead_is_recorded_with_its_real_status(project):
    project.up(job={"command": exit_on_cue(7), "restart": "never"})
    pid = project.row("job")["pid"]
    freeze(project.owner)
    project.cue()
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    kill(project.owner, project.guardian)
    row = project.row("job")
    assert (row["state"], row["pid"], row["exit_code"]) == ("exited", None, 7)

    project.run("down")  # Its exit came before this stop, so it was not requested.
    [exited] = (e["data"] for e in project.events("job") if e["type"] == "ProcessExited")
    assert (exited["kind"], exited["code"]) == ("error", 7)
    assert project.output("job") == b"last words\n"


def test_the_last_words_of_a_child_that_exits_without_a_guardian_are_kept(project):
    project.up(job={"command": exit_on_cue(7), "restart": "never"})
    pid = project.row("job")["pid"]
    freeze(project.owner)
    kill(project.guardian)
    project.cue()
    until(lambda: not alive(pid))
    os.kill(project.owner, signal.SIGCONT)
    until(lambda: project.state("job").run is None)
    last = project.state("job").last_exit
    assert (last.kind, last.code) in [("error", 7), ("unknown", None)]
    assert project.output("job") == b"last words\n"


def test_a_restart_is_carried_out_once_although_the_owner_dies_over_it(project):
    command = "trap '' TERM; echo $$ >> starts; exec sleep 600"
    project.up(web={"command": command, "stop": {"timeout": "1h"}})
    [first] = project.numbers("starts", 1)
    restart = project.begin("restart", "web", "--json")
    project.row("web", state="stopping")
    freeze(restart.pid)
    kill(project.owner, first)
    project.row("web", state="running", generation=2)
    os.kill(restart.pid, signal.SIGCONT)
    assert json.loads(restart.communicate()[0])["generation"] == 2
    assert project.state("web").generation == 2


@VICTIMS
def test_down_finishes_whatever_is_killed_during_it(project, victims):
    command = "trap '' TERM; echo $$ > ready; " + exit_on_cue(0)
    project.up(slow={"command": command, "stop": {"timeout": "1h"}})
    project.numbers("ready", 1)
    down = project.begin("down")
    project.row("slow", state="stopping")
    kill(*(getattr(project, role) for role in victims.split()))
    project.cue()
    out, notes = down.communicate()
    assert out == "durafold is down\n"
    # It tells of a stop that takes some seconds, as one with two deaths in it may.
    assert [it for it in notes.splitlines() if " is not gone yet: waiting for " not in it] == []
    assert (project.owner, project.guardian) == (None, None)
    until(lambda: not running_in(project.folder), "the candidates that came too late to go")
    assert project.client.status()["supervisor"] == "down"
    assert project.state("slow").generation == 1


def test_down_needs_neither_owner_nor_guardian_nor_config(project):
    project.up(web=counter("web"), crashed={"command": SLEEP})
    project.numbers("web.starts", 1)
    kill(project.owner, project.guardian, project.row("crashed")["pid"])
    project.config.unlink()
    status = json.loads(project.run("status", "--json").stdout)
    assert (status["owner"], status["guardian"]) == (None, None)
    assert [row["state"] for row in status["processes"]] == ["exited", "running"]
    assert "durafold up" in project.run("stop", "web", status=1).stderr

    project.run("down")
    project.assert_nothing_runs()
    project.assert_counted_without_loss("web")
    assert project.state("crashed").generation == 1


def test_while_the_log_cannot_grow_commands_fail_and_what_happened_is_recorded_later(project):
    project.up(web={"command": SLEEP}, job={"command": exit_on_cue(7), "restart": "never"})
    before, job = project.row("web"), project.row("job")
    limits = resource.prlimit(project.owner, resource.RLIMIT_FSIZE)
    resource.prlimit(project.owner, resource.RLIMIT_FSIZE, (1, limits[1]))
    project.cue()
    until(lambda: not alive(job["pid"]))
    assert "Nothing was done" in project.run("restart", "web", status=1).stderr
    assert "can't append to the log" in project.run("signal", "web", "CONT", status=1).stderr
    resource.prlimit(project.owner, resource.RLIMIT_FSIZE, limits)
    assert until(lambda: project.state("job").last_exit).code == 7
    assert project.row("web") == before


def test_several_ups_at_once_give_one_owner(project):
    project.configure(web=counter("web"))
    ups = [project.begin("up", "-d", "--json") for _ in range(3)]
    seen = [json.loads(up.communicate()[0]) for up in ups]
    assert {status["owner"]["pid"] for status in seen} == {project.owner}
    assert len(project.numbers("web.starts", 1)) == 1
    assert len(running_in(project.folder)) == 3
    assert project.story(KEY) == ["OwnerStarted", "GuardianStarted"]


def record_child(project, child, monkeypatch):
    """Writes the log of a supervisor that died while `child` was its process `web`."""
    project.data.mkdir(exist_ok=True)
    service = loading.load(str(project.config)).plan.services["web"]
    with monkeypatch.context() as patch:
        patch.chdir(project.data)
        [digest] = specs.store([service.spec])

    async def write():
        async with open_engine(project.data, MACHINES) as engine:
            await engine.send(owner, KEY, Claim(child.pid, child.realm, revived=False))
            await engine.send(owner, KEY, NoteGuardian(1, child.pid))
            await engine.send(process, "web", v.Declare(digest, service.policy, child.realm))
            await engine.send(process, "web", v.NoteStarted(1, child, 0.0, v.Watcher(1, child.pid)))

    trio.run(write)


@pytest.fixture
def stranger(project):
    with subprocess.Popen(SLEEP, start_new_session=True) as sleeper:
        yield identity.read_stat(sleeper.pid)
        survived = sleeper.poll() is None
        sleeper.kill()
    assert survived


def test_a_recorded_pid_that_a_stranger_now_has_is_neither_adopted_nor_signalled(
    project, stranger, monkeypatch
):
    project.configure(web={"command": SLEEP, "backoff": {"delay": "1ms"}})
    project.data.mkdir()
    realm = identity.realm(str(project.data))
    record_child(project, v.Child(realm, stranger.pid, stranger.start_ticks - 1), monkeypatch)
    assert project.row("web")["pid"] is None
    project.up()
    row = project.row("web", state="running", generation=2)
    assert row["pid"] != stranger.pid and row["last_exit"]["kind"] == "unknown"
    project.run("down")


def test_after_a_reboot_up_needs_no_manual_step(project, stranger, monkeypatch):
    project.configure(web={"command": SLEEP, "restart": "never"})
    (project.data / "run").mkdir(parents=True)
    realm = "an-earlier-boot/" + identity.realm(str(project.data)).partition("/")[2]
    record_child(project, v.Child(realm, stranger.pid, stranger.start_ticks), monkeypatch)
    with monkeypatch.context() as patch:
        patch.chdir(project.data)
        # As the machine shut down, the guardian saw the child end well. It is wanted all the same.
        folder = layout.child_folder(project.state("web").run.generation.id)
        files.write_json(f"{folder}/{layout.EXITED}", {"code": 0, "signal": None, "at": 1.0})
        for path in ("control.sock", "run/guardian.sock"):
            with socket.socket(socket.AF_UNIX) as dead:
                dead.bind(path)
    project.up()
    assert project.row("web", state="running", generation=2)["pid"] != stranger.pid
    project.run("down")


def test_a_copy_of_a_running_project_leaves_the_original_alone(project, tmp_path):
    project.up(web={"command": SLEEP})
    original = project.row("web")
    subprocess.run(["cp", "-a", project.folder, tmp_path / "copy"], check=True)
    copy = Project(tmp_path / "copy")
    assert copy.owner is None and copy.row("web")["pid"] is None
    copy.up()
    assert copy.row("web", state="running")["pid"] != original["pid"]
    copy.run("down")
    assert project.row("web") == original


def test_deleted_sockets_locks_and_receipts_give_no_second_owner_or_child(project):
    project.up(web=counter("web"))
    before = project.owner, project.guardian, project.row("web")
    project.numbers("web.starts", 1)
    (project.data / "control.sock").unlink()
    for folder in ("run", "locks"):
        shutil.rmtree(project.data / folder, ignore_errors=True)
    for receipt in project.data.glob("children/*/*.json"):
        receipt.unlink()
    project.up()
    assert (project.owner, project.guardian, project.row("web")) == before
    kill_and_recover(project, "owner")
    assert project.adopted("web") == before[2]
    kill_and_recover(project, "owner guardian")
    assert project.adopted("web") == before[2]
    project.run("down")
    project.assert_nothing_runs()
    project.assert_counted_without_loss("web")


def test_deleting_the_data_folder_stops_what_nobody_could_stop_any_more(project):
    project.up(web={"command": SLEEP})
    freeze(project.owner, project.guardian)
    supervisors = project.owner, project.guardian
    shutil.rmtree(project.data)
    for pid in supervisors:
        os.kill(pid, signal.SIGCONT)
    until(lambda: not running_in(project.folder), "everything to end")
    assert not project.data.exists()


def test_a_project_that_is_moved_stays_under_control(project, tmp_path):
    project.up(web=counter("web"))
    before, first_owner = project.row("web"), project.owner
    project.numbers("web.starts", 1)
    moved = Project(project.folder.rename(tmp_path / "moved"))
    until(lambda: moved.owner not in (None, first_owner))
    assert moved.adopted("web") == before
    moved.run("down")
    moved.assert_nothing_runs()
    moved.assert_counted_without_loss("web")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.thorough
def test_random_kills_amid_restarts_lose_and_double_nothing(project, seed):
    chance = random.Random(seed)
    # flock fails if two generations ever overlap.
    churn = "exec 9> lock; flock -n 9 || echo $$ >> overlaps; echo $$ >> churn.starts; sleep 0.03"
    project.up(
        steady=counter("steady"),
        churn={"command": churn, "backoff": {"max_delay": "1ms", "delay": "1ms"}},
    )
    [steady] = project.numbers("steady.starts", 1)
    for _ in range(int(os.environ.get("DURAFOLD_TEST_KILLS", 10))):
        time.sleep(chance.uniform(0, 0.4))  # Not a wait: it picks the instant of the kill.
        for role in chance.choice([["owner"], ["guardian"], ["owner", "guardian"]]):
            if pid := getattr(project, role):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                until(lambda pid=pid: not alive(pid))
        if not project.owner and not project.guardian:
            project.up()
    project.up()
    assert project.adopted("steady")["pid"] == steady
    project.client.ask("stop", name="steady")
    project.run("down")
    until(lambda: not running_in(project.folder), "the candidates that came too late to go")

    assert project.numbers("steady.starts") == [steady]
    project.assert_counted_without_loss("steady")
    assert project.numbers("overlaps") == []
    recorded = [e["data"] for e in project.events("churn") if e["type"] == "ProcessStarted"]
    assert len({event["generation"] for event in recorded}) == len(recorded)
    ran, pids = project.numbers("churn.starts"), [event["pid"] for event in recorded]
    assert ran in (pids, pids[:-1])  # `down` may catch the last before its first line.
