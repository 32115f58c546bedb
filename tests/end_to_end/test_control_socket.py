import json
import socket
import stat

import pytest

from durafold.os import sockets
from durafold.supervisor.control import protocol
from durafold.supervisor.control.client import Client
from tests.end_to_end.project import SLEEP, Project, kill, kill_all_in


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("control"))
    try:
        project.up(web={"command": SLEEP})
        yield project
    finally:
        kill_all_in(project.folder)


def converse(path, *lines):
    with sockets.connect(str(path)) as connection, connection.makefile("rb") as replies:
        connection.settimeout(30)
        connection.sendall(b"".join(lines))
        return [json.loads(replies.readline()) for _ in lines]


def test_the_socket_is_private_and_answers_requests_in_order(running):
    path = running.data / "control.sock"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    restart = protocol.encode(command="restart", name="web", id="once")
    before, first, repeat = converse(path, protocol.encode(command="status"), restart, restart)
    assert (before["v"], before["ok"]) == (1, True)
    assert first["result"]["generation"] == before["result"]["processes"][0]["generation"] + 1
    assert repeat == first


def test_a_bad_request_gets_an_error_and_the_connection_goes_on(running):
    cases = {
        b"\xff not json": "bad_request",
        b"[1]": "bad_request",
        b"[" * 50_000: "bad_request",
        b'{"command": "status"}': "unsupported_version",
        b'{"v": 2, "command": "status"}': "unsupported_version",
        b'{"v": 1}': "bad_request",
        b'{"v": 1, "command": "dance"}': "unknown_command",
        b'{"v": 1, "command": "stop"}': "bad_request",
        b'{"v": 1, "command": "stop", "name": 1}': "bad_request",
        b'{"v": 1, "command": "down", "name": "web"}': "bad_request",
        b'{"v": 1, "command": "stop", "name": ""}': "unknown_process",
        b'{"v": 1, "command": "stop", "name": "\\ud800\\u0000"}': "unknown_process",
    }
    lines = [line + b"\n" for line in cases]
    *replies, last = converse(
        running.data / "control.sock", *lines, protocol.encode(command="ping")
    )
    assert [reply["error"]["code"] for reply in replies] == list(cases.values())
    assert last == {"v": 1, "ok": True, "result": {}}


def test_a_request_past_the_size_limit_is_refused_and_one_at_it_is_not(running):
    path, ping = running.data / "control.sock", protocol.encode(command="ping").rstrip()
    assert converse(path, ping.ljust(protocol.MOST_REQUEST_BYTES) + b"\n")[0]["ok"]
    [reply] = converse(path, ping.ljust(protocol.MOST_REQUEST_BYTES + 1))
    assert reply["error"]["code"] == "request_too_large"


def test_a_silent_client_holds_up_no_other_and_a_typo_gets_a_suggestion(running):
    with sockets.connect(str(running.data / "control.sock")) as silent:
        silent.sendall(b'{"v": 1, "comm')
        assert "Did you mean 'web'?" in running.run("stop", "wbe", status=1).stderr


def test_a_client_needs_only_the_socket(running, tmp_path):
    outsider = Client(str(tmp_path), outside_socket=str(running.data / "control.sock"))
    assert outsider.status()["owner"] == {"pid": running.owner}
    assert outsider.ask("start", name="web")["state"] == "running"


def test_changed_settings_bring_a_new_owner_and_keep_the_children(project):
    project.up(web={"command": SLEEP})
    before, first = project.row("web"), project.owner
    project.up('[control]\npath = "sockets/new.sock"\nmode = "660"', web={"command": SLEEP})
    path = project.folder / "sockets/new.sock"
    assert project.owner != first and project.row("web") == before
    assert stat.S_IMODE(path.stat().st_mode) == 0o660
    assert not (project.data / "control.sock").exists()

    kill(project.owner)
    project.adopted("web")
    assert converse(path, protocol.encode(command="ping"))[0]["ok"]
    assert project.story("supervisor").count("ReplacementCommitted") == 1
    project.run("down", "--data-dir", project.data)
    assert not path.exists()


def test_a_control_path_that_is_somebody_elses_is_left_alone(project, monkeypatch):
    (project.folder / "notes").write_text("mine")
    project.configure('[control]\npath = "notes"', web={"command": SLEEP})
    assert "not a socket" in project.run("up", "-d", status=1).stderr
    assert (project.folder / "notes").read_text() == "mine"
    project.assert_nothing_runs()

    project.up(web={"command": SLEEP})
    incumbent = project.owner
    with monkeypatch.context() as patch, socket.socket(socket.AF_UNIX) as other:
        patch.chdir(project.folder)
        other.bind("other.sock")
        other.listen()
        project.configure('[control]\npath = "other.sock"', web={"command": SLEEP})
        assert "another process is listening" in project.run("up", "-d", status=1).stderr
    assert project.owner == incumbent
