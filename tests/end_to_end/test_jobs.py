"""Jobs on a real supervisor. Most tests share one, and have a workspace each."""

import fcntl
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import jobs
from durafold.jobs import Exit, Job, Scope
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.testing import given
from tests.end_to_end.project import SLEEP, Project, alive, kill, kill_all_in, until
from tests.supervisor.job.site import checksum, refused
from tests.support.programs import contents

CONFIG = (
    'region = "north"\n[jobs]\nroot = "work"\nserver_roots = { games = "games", gone = "gone" }'
)
SERVE = 'echo $$ >> pids; echo "$1|$2|$GREETING|$PWD" > seen; exec sleep 600'


class Workspace:
    def __init__(self, project, name):
        self.project = project
        self.scope = Scope("s1", name)
        self.folder = project.folder / "work" / "s1" / name
        self.connection = jobs.connect(project.data)

    def run(self, capability, target="run.json", **options):
        return self.connection.run(Job("job-1", self.scope, capability, target, **options))

    def install(self, script, **action):
        self.run("files.write", "bin/app", content=f"#!/bin/sh\n{script}\n", executable=True)
        action = {"version": 1, "executable_key": "bin/app", **action}
        self.run("config.write", content=json.dumps(action))

    def status(self, state):
        return until(lambda: (it := self.run("process.status")).state == state and it, state)

    def pids(self, at_least=1):
        return self.project.numbers(self.folder / "pids", at_least)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    try:
        project = Project(folder / "project")
        (project.folder / "games").mkdir()
        project.up(CONFIG)
        yield project
    finally:
        kill_all_in(folder)


@pytest.fixture
def space(shared):
    return Workspace(shared, os.urandom(4).hex())


def test_the_supervisor_advertises_its_capabilities_and_server_roots(space):
    assert space.connection.capabilities() == {
        "capabilities": [
            *("process.start", "process.stop", "process.status"),
            *("config.write", "files.read", "files.write", "files.list"),
        ],
        "server_roots": ["games", "gone"],
    }
    job = {"id": "j", "scope": {"server_root": "games"}, "capability": "rm", "target": "f"}
    with refused("unsupported_capability"):
        space.project.client.ask("job", job=job)


def test_a_server_root_without_its_folder_is_unavailable_to_every_job(space):
    for capability in ("files.read", "process.start", "process.stop", "process.status"):
        with refused("scope_unavailable"):
            space.connection.run(Job("j", Scope(server_root="gone"), capability, "run.json"))


def test_a_write_in_flight_is_cancelled_over_the_socket_and_changes_nothing(space):
    space.run("files.write", "f", content="old")
    key = space.project.folder / "work" / ".durafold-key"
    with ThreadPoolExecutor(1) as pool, key.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # Every write takes this lock before it is accepted.
        write = pool.submit(space.run, "files.write", "f", content="new", command_id="c")
        until(lambda: space.connection.cancel("job-1"), "the write to be in flight")
        assert space.connection.cancel("another") == 0
    with refused("file_cancelled"):
        write.result()
    read = space.run("files.read", "f")
    assert (read.version, read.content, os.listdir(space.folder)) == (1, "old", ["f"])
    assert space.run("files.write", "f", content="new", command_id="c").version == 2


def test_a_process_starts_once_from_its_action_file_and_stops(space):
    space.install(SERVE, arguments=["a b", "${HOME}"], environment={"GREETING": "$HOME"})
    assert (space.run("process.status").state, space.run("process.stop").generation) == (
        "stopped",
        0,
    )
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(space.run, ["process.start"] * 3))
    assert {(it.state, it.generation, it.exit) for it in started} == {("running", 1, None)}
    seen = space.folder / "seen"
    assert until(lambda: seen.exists() and seen.read_text()) == (
        f"a b|${{HOME}}|$HOME|{space.folder}\n"
    )
    (space.folder / "run.json").unlink()
    assert space.run("process.start").generation == 1
    stopped = space.run("process.stop")
    assert (stopped.state, stopped.exit) == ("stopped", Exit("requested", None, "SIGTERM"))
    assert [alive(pid) for pid in space.pids()] == [False]


@pytest.mark.parametrize(
    ("ending", "exit"),
    [
        ("exit 0", Exit("clean", 0, None)),
        ("exit 7", Exit("error", 7, None)),
        ("kill -9 $$", Exit("signal", None, "SIGKILL")),
    ],
)
def test_a_process_that_ends_is_classified_and_not_restarted(space, ending, exit):
    space.install(f"echo $$ >> pids; {ending}")
    name = space.run("process.start").process
    assert space.status("exited").exit == exit
    assert space.project.state(name).restart_at is None
    assert space.run("process.start").generation == 2
    assert len(space.pids(2)) == 2


def test_a_process_that_a_reboot_ended_is_not_restarted():
    history = [
        v.ProcessDeclared("spec", v.Policy(restart="never")),
        v.StartRequested("start"),
        v.SpawnBegun(1, "id", "spec"),
        v.ProcessStarted(1, 100, 1, 99, 0.0, 5, "an earlier boot"),
    ]
    rebooted = given(process, *history, key="job@a").when(v.NoteExited(1, other_realm=True))
    state = rebooted.when(v.NoteCleared(1)).state
    assert (state.run, state.generation, state.last_exit.kind) == (None, 1, "unknown")


def test_a_command_id_deduplicates_starts_and_stops_but_status_is_fresh(space):
    space.install(SERVE)
    assert space.run("process.start", command_id="c").duplicate is False
    assert space.run("process.status", command_id="c").state == "running"
    assert space.run("process.stop", command_id="c").state == "stopped"
    assert space.run("process.status", command_id="c").state == "stopped"
    again = space.run("process.start", command_id="c")
    assert (again.duplicate, again.state, again.generation) == (True, "stopped", 1)
    assert space.run("process.start").generation == 2
    again = space.run("process.stop", command_id="c")
    assert (again.duplicate, again.state) == (True, "running")
    space.run("config.write", "other.json", content=space.run("files.read").content)
    assert space.run("process.start", "other.json", command_id="c").duplicate is False
    space.run("process.stop", "other.json")
    assert space.run("process.status").state == "running"
    space.run("process.stop")


def test_an_edited_action_applies_at_the_next_start_and_its_old_secret_is_gone(space):
    for token in ("first-token", "second-token"):
        variables = {"TOKEN": token, "DURAFOLD_REGION": "forged"}
        space.install('echo "$TOKEN $DURAFOLD_REGION" > seen', environment=variables)
        space.run("process.start")
        space.status("exited")
        assert (space.folder / "seen").read_text() == f"{token} north\n"
    assert b"first-token" not in b"".join(contents(space.project.data / "specs").values())


def test_a_bad_action_file_is_refused_and_nothing_runs(space):
    space.install("touch ran")
    outside = space.project.folder / "outside"
    outside.write_text(f"#!/bin/sh\ntouch {space.folder}/ran\n")
    outside.chmod(0o755)
    (space.folder / "link").symlink_to(outside)
    sound = {"version": 1, "executable_key": "bin/app"}
    for action, code in (
        ("{", "bad_action"),
        ("[" * 60_000, "bad_action"),
        (json.dumps(sound) + " " * 70_000, "bad_action"),
        ({"executable_key": "bin/app"}, "bad_action"),
        (sound | {"version": 2}, "bad_action"),
        (sound | {"args": []}, "bad_action"),
        (sound | {"arguments": ["\0"]}, "bad_action"),
        (sound | {"environment": {"A=b": ""}}, "bad_action"),
        (sound | {"executable_key": "../../../outside"}, "path_refused"),
        (sound | {"executable_key": str(outside)}, "path_refused"),
        (sound | {"executable_key": "link"}, "path_refused"),
        (sound | {"executable_key": "bin"}, "not_a_file"),
        (sound | {"executable_key": "missing"}, "file_not_found"),
        (sound | {"executable_key": "run.json"}, "start_failed"),
    ):
        text = action if isinstance(action, str) else json.dumps(action)
        (space.folder / "run.json").write_text(text)
        with refused(code) as caught:
            space.run("process.start")
        assert str(space.project.folder) not in str(caught.value)
    assert space.run("process.status").state == "failed"
    assert not (space.folder / "ran").exists()
    for capability in ("process.start", "process.stop", "process.status"):
        with refused("file_not_found"):
            space.run(capability, "mistyped.json")


@pytest.mark.parametrize("swapped", ["bin/app", "bin", "."])
def test_a_symlink_put_there_after_the_check_is_not_followed_to_the_executable(space, swapped):
    before = space.project.rows().keys()
    space.install(SERVE)
    space.run("process.start")
    space.pids()
    [name] = space.project.rows().keys() - before
    place = space.folder / swapped
    elsewhere = place.rename(space.project.folder / space.folder.name)
    place.symlink_to(elsewhere)
    assert "symlink" in space.project.run("restart", name, status=1).stderr
    assert len(space.pids()) == 1


def test_a_binary_runs_under_its_own_path_and_a_script_can_find_its_own(space):
    space.install('readlink -f "$0" > own; cp /bin/sleep bin/nap')
    space.run("process.start")
    space.status("exited")
    assert (space.folder / "own").read_text() == f"{space.folder}/bin/app\n"
    before = space.project.rows().keys()
    action = {"version": 1, "executable_key": "bin/nap", "arguments": ["600"]}
    space.run("config.write", "nap.json", content=json.dumps(action))
    space.run("process.start", "nap.json")
    [name] = space.project.rows().keys() - before
    pid = space.project.row(name, state="running")["pid"]
    assert os.readlink(f"/proc/{pid}/exe") == f"{space.folder}/bin/nap"
    until(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])


def test_no_pid_host_path_or_secret_is_in_a_result_and_no_secret_in_the_log(space):
    space.install(SERVE, arguments=["argument-canary"], environment={"TOKEN": "token-canary"})
    results = [space.run("process.start"), space.run("process.status")]
    [pid] = space.pids()
    results += [space.run("process.stop"), space.run("files.list", ".", recursive=True)]
    results.append(space.run("files.write", "f", content="content-canary"))
    shown = repr(results)
    assert "canary" not in shown and str(space.project.folder) not in shown
    assert not any(f"{before}{pid}," in shown for before in "= ")
    assert b"canary" not in b"".join(contents(space.project.data / "log").values())


def test_the_largest_file_passes_through_the_socket_whatever_its_bytes(space):
    for option, whole in (("content", "\1" * (1 << 20)), ("data", b"\xff" * (1 << 20))):
        space.run("files.write", "f", **{option: whole})
        assert getattr(space.run("files.read", "f"), option) == whole
    with refused("file_cancelled"):
        space.run("files.write", "f", content="x", timeout=0)
    assert space.connection.cancel("job-1") == 0
    direct = jobs.connect(socket=space.project.data / "control.sock")
    assert direct.run(Job("j", space.scope, "files.read", "f")).version == 2


def test_a_name_that_is_not_utf_8_does_not_break_a_listing(space):
    space.run("files.write", "empty", data=b"")
    (space.folder / os.fsdecode(b"\xff")).touch()
    assert [it.name for it in space.run("files.list", ".").entries] == ["empty", "\udcff"]
    assert space.run("files.list", ".", after="\udcff").entries == ()
    assert space.run("files.read", "empty").content == ""


def test_the_command_writes_reads_and_reports_a_refusal(shared):
    def job(*arguments, **options):
        return shared.run("job", *arguments, "--server-root", "games", **options)

    (shared.folder / "source").write_bytes(b"\xff\x1b[2J")
    with (shared.folder / "source").open() as source:
        written = job("files.write", "a/f", stdin=source).stdout
    assert written == f"a/f: version 1, 5 bytes, {checksum(bytes.fromhex('ff1b5b324a'))}\n"
    assert job("files.read", "a/f", text=False).stdout == b"\xff\x1b[2J"
    stale = job("config.write", "a/f", "--content=x", "--expected-version=0", "--json", status=1)
    assert json.loads(stale.stdout)["error"]["code"] == "file_version_conflict"
    listing = {"id": "j", "scope": {"server_root": "games"}, "capability": "files.list"}
    command = shared.begin("job", "run", stdin=subprocess.PIPE)
    assert command.communicate(json.dumps({**listing, "target": "a"})) == ("file       a/f\n", "")


def test_a_process_outlasts_a_crash_and_up_but_not_down(project):
    project.up(CONFIG)
    space = Workspace(project, "w1")
    space.install(SERVE)
    name = space.run("process.start").process
    [pid] = space.pids()
    with ThreadPoolExecutor(1) as pool:
        writes = [pool.submit(space.run, "files.write", "f", content=str(n)) for n in range(30)]
        writes[3].result()
        kill(project.owner)
    assert [it.result().version for it in writes] == list(range(1, 31))
    until(lambda: not list(space.folder.glob(".durafold-*")), "the draft to go")

    project.up(CONFIG + '\ncapabilities = ["process.status"]', web={"command": SLEEP})
    assert (space.status("running").generation, project.row(name)["pid"]) == (1, pid)
    assert (project.data / "specs" / f"{project.state(name).spec}.json").exists()
    with refused("unsupported_capability"):
        space.run("process.stop")
    project.client.ask("down")
    assert not alive(pid)
    project.up()
    assert (space.run("process.status").state, space.pids()) == ("stopped", [pid])


def test_starting_a_job_leaves_the_launch_specs_of_sleeping_instances(project):
    project.up('jobs.root = "work"\n[instance."a.test"]\ncommand = "true"')
    before = set(os.listdir(project.data / "specs"))
    space = Workspace(project, "w")
    space.install("exit 0")
    space.run("process.start")
    assert before < set(os.listdir(project.data / "specs"))
