"""Replacing an incumbent that has no replacement protocol."""

import json
import socket
import sys

import msgspec
import pytest

from durafold.os import sockets
from durafold.supervisor.config import loading
from durafold.supervisor.control import protocol
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner import launching
from tests.end_to_end.installation import Installation
from tests.end_to_end.project import PROGRAMS, SLEEP, Project, alive, kill_all_in, until

pytestmark = pytest.mark.thorough

TOP = """
[proxy]
listen = "127.0.0.1:0"
[instance."notes.test"]
command = "true"
[control]
replace_timeout = "3s"
"""
PROCESSES = {
    "cache": {"command": SLEEP, "ready": {"command": "true"}},
    "web": {"policy": "proxied", "command": "exec python3 -m http.server -b 127.0.0.1 $PORT"},
}


def failure(code, message):
    return protocol.encode(ok=False, error={"code": code, "message": message})


EXACT = failure("unknown_command", "unknown command: replace.prepare")


def start_old_owner(project):
    project.configure(TOP, **PROCESSES)
    project.data.mkdir()
    plan = loading.load(str(project.config)).plan
    orders = json.dumps(msgspec.to_builtins(launching.Orders(plan.settings, 1024)))
    request = {"command": "up", "id": "old", "plan": msgspec.to_builtins(plan)}
    argv = [sys.executable, str(PROGRAMS / "old_owner.py"), orders]
    process = daemons.launch(argv, str(project.data), {"request": request, "cause": "up"})
    until(lambda: project.owner, "the old owner")
    for name in PROCESSES:
        project.row(name, state="running")
    until(lambda: project.client.status()["proxy"]["port"], "the proxy")
    return process


class Watched:
    """An old owner, with a connection through its proxy."""

    def __init__(self, project):
        self.project = project
        self.process = start_old_owner(project)
        self.children = self._children()
        port = project.client.status()["proxy"]["port"]
        self.connection = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.replies = self.connection.makefile("rb")

    def _children(self):
        return {name: row["pid"] for name, row in self.project.rows().items()}

    def assert_children_kept(self):
        assert self._children() == self.children

    def assert_untouched(self):
        assert self.project.owner == self.process.pid
        self.assert_children_kept()
        self.assert_connection_kept()

    def assert_connection_kept(self):
        self.connection.sendall(b"HEAD / HTTP/1.1\r\nHost: test\r\n\r\n")
        assert b" 200 " in self.replies.readline()
        while self.replies.readline().strip():
            pass

    def close(self):
        self.replies.close()
        self.connection.close()
        kill_all_in(self.project.folder)
        self.process.wait()


@pytest.fixture(scope="module")
def _latest():
    """Tests share an old owner until one of them replaces it."""
    started = []
    yield started
    for it in started:
        it.close()


@pytest.fixture
def old(_latest, tmp_path):
    if not _latest or _latest[-1].process.poll() is not None:
        project = Project(tmp_path / "project")
        try:
            _latest.append(Watched(project))
        except BaseException:
            kill_all_in(tmp_path)
            raise
    (_latest[-1].project.folder / "answer").unlink(missing_ok=True)
    return _latest[-1]


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (failure("unauthorized", "authentication failed"), "it answered unauthorized"),
        (b"", "it closed the connection"),
        (b"unknown command: replace.prepare\n", "malformed"),
        (failure("unknown_command", "unknown command: deploy"), "unknown command: deploy"),
        (failure("unknown_command", "unknown command: replace.prepare "), "it answered"),
        (EXACT.replace(b"\n", b" \n"), "it answered"),
    ],
    ids=["authentication", "closed", "malformed", "another command", "space", "space after it"],
)
def test_only_the_exact_unknown_command_answer_counts(old, answer, why):
    (old.project.folder / "answer").write_bytes(answer)
    assert why in old.project.fail_to_replace(TOP, **PROCESSES)
    old.assert_untouched()


def test_the_manual_gives_the_exact_answer():
    assert EXACT in (PROGRAMS.parents[1] / "docs/upgrading.md").read_bytes()


def test_a_refused_connection_does_not_count_and_the_log_is_not_read_at_each_try(old, monkeypatch):
    reads, logged = [], launching.logged
    monkeypatch.setattr(launching, "logged", lambda it: reads.append(it) or logged(it))
    # The owner would mend a missing socket, but it leaves a file that is not one alone.
    path, stand_in = old.project.data / "control.sock", old.project.data / "stand-in"
    stand_in.touch()
    stand_in.rename(path)
    assert "Connection refused" in old.project.fail_to_replace(TOP, **PROCESSES)
    assert len(reads) <= 3
    path.unlink()
    old.project.client.ask("ping")
    old.assert_untouched()


@pytest.mark.parametrize(
    ("top", "processes", "why"),
    [
        (f'{TOP}\nmode = "660"', PROCESSES, "settings"),
        (TOP, {**PROCESSES, "cache": {"command": SLEEP}}, "the process cache"),
        (TOP, {**PROCESSES, "worker": {"policy": "companion", "command": SLEEP}}, "worker"),
        (TOP.replace(".1:0", ".2:0"), PROCESSES, "proxy"),
        (TOP.replace("true", "false"), PROCESSES, "the instance notes.test"),
        (TOP.replace("[proxy]", '[proxy]\ndrain_timeout = "5m"'), PROCESSES, "drained"),
        (f'{TOP}[output]\nlimit = "9MiB"', PROCESSES, "output"),
    ],
    ids=["settings", "service", "companion", "proxy", "instance", "releases", "output"],
)
def test_a_changed_config_is_refused_with_pids_and_connections_untouched(old, top, processes, why):
    assert why in old.project.fail_to_replace(top, **processes).partition("protocol, and")[2]
    old.assert_untouched()


def test_up_with_a_changed_config_exits_1(old):
    old.project.configure(TOP, cache=PROCESSES["cache"])
    assert "no replacement protocol" in old.project.run("up", "-d", status=1).stderr
    old.assert_untouched()


def test_a_failed_preparation_exits_1_with_pids_and_connections_untouched(
    old, tmp_path, monkeypatch
):
    broken = Installation(tmp_path / "venv").edit(
        "import missing_dependency", "supervisor/owner/wiring.py"
    )
    monkeypatch.setattr(old.project, "command", broken.command)
    old.project.configure(TOP, **PROCESSES)
    assert "missing_dependency" in old.project.run("up", "-d", status=1).stderr
    old.assert_untouched()


def test_it_is_replaced_by_force_and_said_to_be_disruptive_and_the_next_time_is_atomic(old):
    project = old.project
    project.configure(TOP, **PROCESSES)
    guardian = project.guardian
    with sockets.connect(str(project.data / "control.sock")) as connection:
        connection.settimeout(30)
        connection.sendall(protocol.encode(command="replace.prepare"))
        assert connection.recv(1000) == EXACT

    assert "disruptive: the incumbent has no replacement protocol" in project.up().stdout
    assert not alive(old.process.pid) and project.guardian == guardian
    old.assert_children_kept()
    transition = project.client.status()["owner_transition"]
    assert (transition["disruptive"], transition["mode"]) == (True, "legacy")

    project.apply(f'{TOP}\nmode = "660"', **PROCESSES)
    transition = project.client.status()["owner_transition"]
    assert (transition["disruptive"], transition["mode"]) == (False, "atomic")
    old.assert_children_kept()
    old.assert_connection_kept()
