"""Several proxied processes, maintenance mode and the access log, under a real supervisor."""

import contextlib
import json
import socket
import threading

import pytest

from durafold.supervisor import status
from durafold.supervisor.proxy.program import PAGES
from tests.end_to_end import deploying
from tests.end_to_end.project import kill, program, until
from tests.supervisor.proxy.program.rig import Wire, request

pytestmark = pytest.mark.thorough

PAGE = "<h1>Bientôt</h1>\r\n"


def proxied(name, **keys):
    return {"policy": "proxied", "command": program("telling_web", name), **keys}


class Site(deploying.Site):
    def __init__(self, project, stack):
        super().__init__(project)
        self._stack = stack

    def apply(self, top="", **processes):
        self.project.apply(deploying.PROXY + top, **processes)
        self.port = self.status()["proxy"]["port"]

    def client(self):
        connection = socket.create_connection(("127.0.0.1", self.port))
        return self._stack.enter_context(contextlib.closing(Wire(connection)))

    def ask(self, path="/", host="a.test"):
        return self.client().send(request(host=host, path=path)).message()

    def code(self, *where):
        return int(self.ask(*where)[0].split()[1])


@pytest.fixture
def site(project):
    with contextlib.ExitStack() as stack:
        yield Site(project, stack)


def who(client):
    code, body = client.answer()
    assert code == 200, body
    return "{name} {release}".format(**json.loads(body))


def test_a_deploy_switches_all_proxied_processes_together_and_drains_each(site, project):
    def both(client):
        return [who(client.send(request("POST", body=b"1", path=it))) for it in ("/", "/api/x")]

    def load():
        client, seen = site.client(), []
        while not over.wait(0.01):
            seen += (it.split()[1] for it in both(client))
        return seen

    site.apply(web=proxied("web"), api=proxied("api", route="/api"))
    client, over = site.client(), threading.Event()
    assert both(client) == ["web initial", "api initial"]
    loading = site.meanwhile(load)
    try:
        assert "api" in str(site.refusal(site.deploy, "bad", "api.broken"))
        deploy = site.meanwhile(site.deploy, "v1", "api.slow")
        site.row("web:v1", ready=True)
        assert both(client) == ["web initial", "api initial"]
        held = [site.client().send(request(path=it)) for it in ("/held", "/api/held")]
        until(lambda: len(list(project.folder.glob("*.held"))) == 2)
        (site.folder("v1") / "api.slow").unlink()
        deploy.result()
        assert both(client) == ["web v1", "api v1"]
        assert site.states()["initial"] == "draining"
        project.cue("let-go")
        assert list(map(who, held)) == ["web initial", "api initial"]
        site.await_state("initial", "stopped")
        project.client.ask("restart", name="api")
        assert both(client) == ["web v1", "api v1"]
    finally:
        over.set()
    seen = loading.result()
    assert seen == sorted(seen) and {*seen} == {"initial", "v1"}  # None went back to the old one.

    # Routes belong to the release.
    project.configure(deploying.PROXY, web=proxied("web"), api=proxied("api", route="b.test"))
    site.deploy("v2")
    assert both(client) == ["web v2", "web v2"]
    assert who(client.send(request(host="B.test:80"))) == "api v2"
    site.rollback()
    assert both(client) == ["web v1", "api v1"]


def test_a_site_stays_in_maintenance_when_a_deploy_renames_or_drops_its_process(site, project):
    def codes():
        return [site.code(it) for it in ("/", "/api/x", "/shop", "/blog")]

    web, blog = proxied("web"), proxied("blog", route="/blog")
    site.apply(web=web, api=proxied("api", route=["/api", "/shop"]), blog=blog)
    project.client.ask("maintenance", on=True, names=["api"])
    project.configure(deploying.PROXY, web=web, api2=proxied("api2", route="/api"), blog=blog)
    site.deploy("v1")
    assert codes() == [200, 503, 503, 200]
    project.client.ask("maintenance", on=True, names=["web"])
    project.configure(deploying.PROXY, front=web, blog=blog)
    site.deploy("v2")
    assert codes() == [503, 503, 503, 200]
    project.client.ask("maintenance", on=False, names=["api", "web"])
    assert codes() == [200, 200, 200, 200]


def test_maintenance_answers_with_the_page_through_kills_and_upgrades_until_it_is_off(
    site, project
):
    (project.folder / "back.html").write_text(PAGE, "utf-16")
    top = 'maintenance_page = "back.html"\n{}\n[instance."own.test"]\ncommand = "exit 1"'
    processes = {"web": proxied("web", route="a.test"), "api": proxied("api", route="a.test/api")}
    site.apply(top.format(""), **processes)
    kept, held = site.client(), site.client().send(request(path="/held"))
    assert who(kept.send(request())) == "web initial"
    until((project.folder / "web.held").exists)

    said = project.run("maintenance", "on", "--retry-after", "5m").stdout
    assert said.startswith("maintenance: 503 for all requests")
    first, fields, body = kept.send(request()).message()
    assert (first, body.decode()) == ("HTTP/1.1 503 Service Unavailable", PAGE)
    wanted = {"retry-after": "300", "cache-control": "no-store"}
    assert (wanted | {"content-type": "text/html; charset=utf-8"}).items() <= fields.items()
    assert [site.ask("/", it)[2] for it in ("own.test", "unknown.test")] == [body, body]
    project.cue("let-go")
    assert who(held) == "web initial"
    shown = "route to api: a.test/api\nroute to web: a.test\nmaintenance: 503 for all requests"
    assert shown in project.run("status").stdout
    why = project.run("why", "proxy").stdout
    assert "in maintenance for all requests" in why and "maintenance was turned on" in why

    (project.folder / "back.html").write_text("An edit takes another `maintenance on`.")
    kill(project.owner, project.guardian, site.status()["proxy"]["pid"])
    assert status.from_log(str(project.data))["proxy"]["maintenance"][0]["retry_after"] == 300
    site.apply(top.format(""), **processes)
    assert site.ask()[2] == body
    site.apply(top.format("access_log = true"), **processes)  # A new owner and a new proxy.
    until(lambda: len(site.status()["proxy"]["generations"]) == 1)
    assert site.ask("/?token=secret")[2] == body
    assert project.refusal("maintenance", on=False, names=["api"]).code == "all_in_maintenance"

    assert project.run("maintenance", "off").stdout == "maintenance: off\n"
    assert [site.code(), site.code("/", "unknown.test")] == [200, 404]
    assert list((project.data / PAGES).iterdir()) == []

    refusal = project.refusal("maintenance", on=True, names=["apj"], page="x")
    assert "Did you mean 'api'" in str(refusal) and list((project.data / PAGES).iterdir()) == []
    project.client.ask("maintenance", on=True, names=["api", "Own.Test."])
    site.deploy("v1")
    assert [site.code(), site.code("/api")] == [200, 503]
    assert site.ask("/", "own.test")[2] == b"this site is down for maintenance\n"
    assert "instance@own.test" not in {path.name for path in (project.data / "output").iterdir()}
    left = project.client.ask("maintenance", on=False, names=["api"])["maintenance"]
    assert [it["name"] for it in left] == ["own.test"] and site.code("/api/last") == 200

    until(lambda: any(b"/api/last" in project.output(f"proxy@{n}") for n in (1, 2)))
    lines = project.run("logs", "proxy", "--raw").stdout.splitlines()
    assert '"GET / HTTP/1.1" 503' in lines[0] and '"GET /api/last HTTP/1.1" 200' in lines[-1]
