"""Nothing but the program itself, once it has loaded, passes for ready."""

import os
import socket
import sys
import threading
from pathlib import Path

import pytest

from tests.end_to_end.deploying import PROXY, Site
from tests.end_to_end.project import SLEEP, kill, program, until
from tests.support.ports import OWN_LOOPBACK, free_port

SECRET = "Bearer s3cret-canary"
PICKY = f"""
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.headers.get_all("Host"), self.headers["Authorization"]
        self.send_response(200 if given == (["shop.example"], {SECRET!r}) else 500)
        self.end_headers()
        open("asked", "a").write("\\n")
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
APP = """
import os
def app(environ, start_response):
    start_response("STATUS X", [])
    return [os.environ["DURAFOLD_RELEASE"].encode()]
"""


@pytest.mark.parametrize("host", ["127.0.0.1", ""])
def test_a_taken_port_fails_the_start_and_names_the_holder(shared, host):
    name, port = f"squatted{len(host)}", free_port()
    table = {"command": "touch ran; sleep 600", "port": port, "ready": {"tcp": True}}
    holder = f"pid {os.getpid()} ({Path('/proc/self/comm').read_text().strip()})"
    with socket.create_server((host, port)):
        shared.apply(**{name: {**table, "restart": "never"}})
        assert shared.row(name, state="failed")["error"] == f"port {port} is taken by {holder}"
        refusal = shared.refusal("start", name=name)
    assert refusal.code == "port_in_use" and holder in str(refusal)
    assert not (shared.folder / "ran").exists()


def test_a_process_starts_once_its_port_is_free_again(shared):
    backoff = {"delay": "20ms", "max_delay": "20ms"}
    with socket.create_server(("127.0.0.1", port := free_port())):
        shared.apply(later={"command": program("server", "x"), "port": port, "backoff": backoff})
        shared.row("later", error_code="port_in_use")
    shared.row("later", state="running", error=None)


def test_a_listener_on_another_address_does_not_keep_a_process_from_its_port(shared):
    with socket.create_server((OWN_LOOPBACK, port := free_port())):
        table = {"command": program("server", "x"), "port": port, "ready": {"http": "/"}}
        shared.apply(sharing=table)
        assert shared.row("sharing", state="running")["generation"] == 1


@pytest.mark.thorough
def test_an_owner_that_repeats_a_spawn_does_not_take_the_child_for_a_stranger(project):
    server = " ".join(program("server", "web"))
    project.apply(idle={"command": SLEEP})
    project.keeps_owner = True
    # The child kills the owner, which as a rule has yet to record the start.
    command = f"kill -KILL {project.owner}; exec {server}"
    project.apply(web={"command": command, "port": "auto", "ready": {"http": "/"}})
    assert project.row("web", state="running")["generation"] == 1


def test_probes_send_their_headers_and_the_log_holds_none(shared):
    probe = {"http": "/", "headers": {"host": "shop.example", "Authorization": SECRET}}
    live = {**probe, "interval": "20ms", "failures": 1, "timeout": "1m"}
    command = [sys.executable, "-ISc", PICKY]
    shared.apply(picky={"command": command, "port": "auto", "ready": probe, "live": live})
    shared.lines("asked", 4)
    assert shared.row("picky", state="running")["generation"] == 1
    files = [it for it in shared.data.rglob("*") if it.is_file() and it.parent.name != "specs"]
    assert [it for it in files if "runtimes" not in it.parts and b"s3cret" in it.read_bytes()] == []


@pytest.fixture
def gunicorn(project):
    """Deploys a release of that text."""
    pytest.importorskip("gunicorn")
    site = Site(project)
    command = [sys.executable, "-m", "gunicorn", "-b", "127.0.0.1:${PORT}", "wsgi:app"]
    web = {"policy": "proxied", "command": command, "env": {"HOME": str(project.folder)}}

    def deploy(name, text, **more):
        (site.folder(name) / "wsgi.py").write_text(text)
        project.configure(PROXY, web={**web, **more})
        return site.deploy(name)

    (project.folder / "wsgi.py").write_text(APP.replace("STATUS", "200"))
    project.apply(PROXY, web=web)
    assert site.get() == ("initial",)
    return site, deploy


@pytest.mark.thorough
def test_a_release_that_binds_its_port_and_then_fails_to_load_never_gets_a_request(gunicorn):
    site, deploy = gunicorn
    answers, over = [], threading.Event()

    def visit():
        while not over.wait(0.02):
            answers.append(site.get())

    visitor = site.meanwhile(visit)
    try:
        # It outlasts the second for which a process without a probe has to stay up.
        crashing = "import time; time.sleep(2); raise KeyError('NEW_SECRET')"
        assert "exit" in str(site.refusal(deploy, "crashing", crashing))
        # As when a framework imports its views at the first request.
        lazy = "def app(environ, start_response): import views"
        refusal = site.refusal(deploy, "lazy", lazy, ready={"timeout": "8s"})
        assert "HTTP 500" in str(refusal)
    finally:
        over.set()
    visitor.result()
    assert set(answers) == {("initial",)}


@pytest.mark.thorough
def test_a_release_without_a_front_page_goes_live_and_comes_back_with_a_broken_one(gunicorn):
    site, deploy = gunicorn
    deploy("api", APP.replace("STATUS", "404"))
    assert site.get() == 404
    (site.folder("api") / "wsgi.py").write_text(APP.replace("STATUS", "503") + "# Maintenance.")
    kill(site.row("web:api")["pid"])
    site.row("web:api", state="running", generation=2)
    until(lambda: site.get() == 503, "its own answer")
