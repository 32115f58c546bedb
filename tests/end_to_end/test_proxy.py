import contextlib
import itertools
import os
import signal
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from durafold.os import sockets
from durafold.supervisor import status
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program import ROUTES_CACHE
from tests.end_to_end.installation import Installation
from tests.end_to_end.project import Project, alive, freeze, kill, kill_all_in, program, until
from tests.supervisor.proxy.program.rig import UPGRADE, Wire, request
from tests.support.programs import open_files

WEB = {"policy": "proxied", "command": program("echo")}


class Site:
    def __init__(self, project, stack):
        self.project = project
        self._stack = stack

    def configure(self, listen="127.0.0.1:0", more=""):
        self.project.configure(f'[proxy]\nlisten = "{listen}"\n{more}', web=WEB)

    def apply(self, *arguments, **options):
        self.configure(*arguments, **options)
        self.project.apply()
        self.port = self.proxy["port"]

    @property
    def proxy(self):
        return status.from_log(str(self.project.data))["proxy"]

    def client(self):
        connection = socket.create_connection(("127.0.0.1", self.port))
        return self._stack.enter_context(contextlib.closing(Wire(connection)))

    def websocket(self):
        client = self.client().send(request(fields=UPGRADE))
        assert " 101 " in client.head()[0]
        return client

    def socket_of(self, pid):
        """The inode of the listening socket, if that process has it."""
        rows = (it.split() for it in Path("/proc/net/tcp").read_text().splitlines())
        inodes = {it[9] for it in rows if it[1].endswith(f":{self.port:04X}") and it[3] == "0A"}
        held = open_files(pid)
        return next((it for it in inodes if f"socket:[{it}]" in held), None)

    def holders(self):
        """The pids of the three, once each has the listener."""

        def look():
            pids = {"owner": self.project.owner, "guardian": self.project.guardian}
            pids["proxy"] = self.proxy["pid"]
            return all(map(self.socket_of, pids.values())) and pids

        return until(look, "all three to hold the listener")

    @contextlib.contextmanager
    def load(self):
        """Clients that POST on one connection each, and never retry. Each POST must arrive once."""
        over, numbers, sent = threading.Event(), itertools.count(), []

        def post(client):
            while not over.wait(0.005):
                sent.append(body := b"%d" % next(numbers))
                assert client.send(request("POST", body=body)).answer() == (200, body)

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(post, self.client()) for _ in range(3)]
            try:
                yield
                so_far = len(sent)
                until(lambda: len(sent) > so_far + 10 or any(it.done() for it in clients))
            finally:
                over.set()
            for client in clients:
                client.result()
        assert sorted(self.project.numbers("posts")) == sorted(map(int, sent))


@pytest.fixture
def site(project):
    with contextlib.ExitStack() as stack:
        yield Site(project, stack)


@pytest.fixture(scope="module")
def _long_lived(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("proxied"))
    yield project
    kill_all_in(project.folder)


@pytest.fixture
def used(_long_lived):
    """A site whose supervisor other tests have used."""
    with contextlib.ExitStack() as stack:
        yield Site(_long_lived, stack)


def is_served(client):
    return client.send(request()).answer() == (200, b"")


def test_traffic_and_its_counts_never_depend_on_the_owner(site, project):
    site.configure()
    said = project.up().stdout
    site.port = project.client.status()["proxy"]["port"]
    assert f"proxy: http://127.0.0.1:{site.port}," in said
    client, tunnel = site.client(), site.websocket()
    assert is_served(client)
    assert "2 connections, 1 WebSocket" in project.run("status").stdout
    assert list(project.rows()) == ["web"]

    pids = site.holders()
    freeze(pids["owner"], pids["guardian"])
    assert is_served(client) and is_served(site.client())
    assert site.proxy["connections"] == 3
    assert site.proxy["groups"] == {"initial": {"requests": 0, "websockets": 1}}
    os.kill(pids["guardian"], signal.SIGCONT)
    kill(pids["owner"])
    assert site.holders()["proxy"] == pids["proxy"]
    assert is_served(client) and tunnel.send(b"on").read(2) == b"on"

    project.run("down")
    project.assert_nothing_runs()
    assert site.proxy is None and client.has_ended()


def test_killing_the_proxy_loses_only_its_open_connections_whoever_dies_with_it(used):
    site, project = used, used.project
    site.apply()
    web = project.row("web", state="running")["pid"]
    inode = site.socket_of(site.holders()["proxy"])
    for victims in (["proxy"], ["proxy", "owner"], ["proxy", "guardian"]):
        assert is_served(before := site.client())
        pids = site.holders()
        (project.data / ROUTES_CACHE).unlink(missing_ok=True)
        kill(*(pids[it] for it in victims))
        meanwhile = site.client()
        assert before.has_ended() and is_served(meanwhile)
        assert site.socket_of(site.holders()["owner"]) == inode
        assert site.proxy["connections"] == 1
    kill(*site.holders().values())
    assert (site.proxy["pid"], site.proxy["connections"]) == (None, 0)
    project.apply()
    assert is_served(site.client())
    assert (site.proxy["port"], project.row("web")["pid"]) == (site.port, web)


def test_new_settings_bring_a_new_generation_and_no_client_notices(used):
    site, project = used, used.project
    site.apply()
    until(lambda: len(site.proxy["generations"]) == 1)
    first, port, tunnel = site.proxy["pid"], site.port, site.websocket()
    project.apply()
    assert [it["pid"] for it in site.proxy["generations"]] == [first]
    with site.load():
        for seconds in (71, 72):
            site.apply(more=f"idle_timeout = {seconds}")
        kill(project.owner)
        site.apply(f"127.0.0.1:{port}")
        until(lambda: len(site.proxy["generations"]) == 2)
        until(lambda: [it["connections"] for it in site.proxy["generations"]] == [1, 3])
    assert [it["state"] for it in site.proxy["generations"]] == ["draining", "serving"]
    assert site.port == port and tunnel.send(b"on").read(2) == b"on"
    tunnel.close()
    until(lambda: not alive(first) and len(site.proxy["generations"]) == 1)


def test_the_proxy_is_upgraded_with_the_code(site, project, tmp_path):
    installation = Installation(tmp_path / "venv")
    project.command = installation.command
    site.configure()
    project.up()
    before = site.proxy
    site.port = before["port"]
    with site.load():
        installation.edit()
        project.up()
        until(lambda: not alive(before["pid"]))
    runtime = project.client.status()["runtime"]["digest"]
    assert runtime in Path(f"/proc/{site.proxy['pid']}/cmdline").read_text()
    assert site.proxy["port"] == before["port"]


def test_an_address_that_is_taken_is_reported_and_the_old_one_serves_until_it_is_free(used):
    site, project = used, used.project
    site.apply()
    assert is_served(client := site.client())
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        site.configure(f"127.0.0.1:{port}")
        said = project.run("up", "-d", status=1).stderr
        assert f"can't listen on 127.0.0.1:{port}: Address already in use" in said
        assert until(lambda: site.proxy["error"]) in said
        assert is_served(client) and is_served(site.client())
    until(lambda: site.proxy["port"] == port and len(site.proxy["generations"]) == 1)
    site.port = port
    assert is_served(client) and is_served(site.client())


def test_a_proxy_that_cannot_start_fails_up_and_holds_up_no_deploy(site, project):
    (obstacle := project.data / "run/proxy").parent.mkdir(parents=True, mode=0o700)
    obstacle.touch()
    site.configure()
    said = "the proxy exited with code 1: see `durafold logs proxy@1`"
    assert said in project.run("up", "-d", status=1).stderr
    assert site.proxy["error"] == said and said in project.run("status").stdout
    assert "the proxy can't start" in project.run("logs", "proxy@1").stdout
    project.run("deploy", ".", "--id", "v1")
    obstacle.unlink()
    site.apply()
    assert is_served(site.client()) and site.proxy["error"] is None


def test_the_same_port_may_move_to_an_address_that_overlaps_the_old(used):
    site = used
    try:
        listeners.bind("[::ffff:127.0.0.1]:0", 0, None).close()
    except OSError:
        pytest.skip("this kernel has no IPv6")
    site.apply()
    assert is_served(client := site.client())
    site.apply(f"[::ffff:127.0.0.1]:{site.port}")
    assert is_served(client) and is_served(site.client())


def test_the_proxy_may_listen_on_a_unix_socket_and_be_taken_away(used):
    site, project = used, used.project
    site.apply("unix:web.sock", 'mode = "666"')
    path = project.folder / "web.sock"
    assert (site.port, stat.S_IMODE(path.stat().st_mode)) == (None, 0o666)
    pid = site.proxy["pid"]
    with contextlib.closing(Wire(sockets.connect(str(path)))) as client:
        assert is_served(client)
    project.apply("# Nothing.")
    until(lambda: not path.exists() and not alive(pid))
    assert site.proxy is None
