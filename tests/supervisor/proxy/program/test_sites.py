"""Routes by host and path, and the answers that take their place."""

from pathlib import Path

import pytest

from durafold.supervisor.proxy.program import PAGES
from durafold.supervisor.proxy.program.routes import DEFAULT, Answer, Route, of_release
from tests.supervisor.proxy.program.rig import request

ROUTES = ("/api", "/api/v2", "/caf%C3%A9", "a.test/", "a.test/shop", "b.test/only", "*.w.test/")


def lead(rig, release="v1", **processes):
    """Each process is given as its routes and its backends."""
    routes = {name: own[0] for name, own in processes.items()}
    backends = {name: tuple(it.address for it in own[1:]) for name, own in processes.items()}
    rig.proxy.set({DEFAULT: of_release(release, routes, backends)}, whole=False)


@pytest.mark.parametrize(
    ("host", "path", "route"),
    [
        ("x.test", "/api", "/api"),
        ("x.test", "/api/", "/api"),
        ("x.test", "/api?to=/api/v2", "/api"),
        ("x.test", "/api/v2/users", "/api/v2"),
        ("x.test", "/api/v20", "/api"),
        ("x.test", "/apiary", "other"),
        ("x.test", "/API", "other"),
        ("x.test", "/?/api", "other"),
        ("x.test", "/x/api", "other"),
        ("x.test", "/%61pi/v2", "/api/v2"),
        ("x.test", "//api//v2", "/api/v2"),
        ("x.test", "/x/../../api/./v2", "/api/v2"),
        ("x.test", "/api/%2e%2E/x", "other"),
        ("x.test", "/api%2Fv2", "other"),
        ("x.test", "/api/%zz%", "/api"),
        ("x.test", "/caf%c3%a9/1", "/caf%C3%A9"),
        ("x.test", "/café", "/caf%C3%A9"),
        ("a.test", "/api", "a.test/"),
        ("A.Test.:8080", "/shop/1", "a.test/shop"),
        ("x.test", "http://a.test/shop", "a.test/shop"),
        ("www.a.test", "/", "other"),
        ("b.test", "/only", "b.test/only"),
        ("b.test", "/api", "/api"),
        ("b.test", "/", "other"),
        ("ann.w.test", "/api", "*.w.test/"),
        ("w.test", "/", "other"),
        ("x.ann.w.test", "/", "other"),
        ("own.w.test", "/api", "instance"),
    ],
)
def test_the_closest_host_wins_and_then_the_longest_path_of_whole_segments(rig, host, path, route):
    parts = {it: Route(answer=Answer(200, it)) for it in ROUTES}
    instance = Route(answer=Answer(200, "instance"))
    rig.proxy.set(
        {DEFAULT: Route(answer=Answer(200, "other"), parts=parts), "own.w.test": instance}
    )
    answer = rig.client().send(request(host=host, path=path)).answer()
    assert answer == (200, f"{route}\n".encode())


def test_each_request_of_a_connection_is_routed_on_its_own_and_keeps_its_path(rig):
    lead(rig, web=((), rig.app), api=(["/api"], api := rig.backend()))
    client = rig.client().send(request(path="/api/./1?a") + request() + request(path="/api"))
    assert (server := api.accept()).serve()[0] == "GET /api/./1?a HTTP/1.1"
    assert rig.app.accept().serve()[0] == "GET / HTTP/1.1"
    assert server.serve()[0] == "GET /api HTTP/1.1"
    assert [client.answer() for _ in range(3)] == [(200, b"ok")] * 3


def test_a_request_that_no_route_takes_gets_404_before_its_body(rig):
    lead(rig, api=(["/api"], rig.app))
    expecting = b"Expect: 100-continue\r\nContent-Length: 5\r\n"
    assert rig.client().send(request("POST", expecting)).answer()[0] == 404


def test_a_route_without_a_backend_holds_only_its_own_requests_until_it_goes(rig):
    lead(rig, web=((), rig.app), api=(["/api"],))
    held = rig.client().send(request(path="/api"))
    rig.proxy.until(waiting=1)
    other = rig.client().send(request())
    (server := rig.app.accept()).serve()
    assert other.answer() == (200, b"ok")
    lead(rig, web=((), rig.app))
    assert server.serve()[0] == "GET /api HTTP/1.1"
    assert held.answer() == (200, b"ok")


def test_the_last_backend_of_a_route_waits_only_for_that_routes_bodies(rig):
    lead(rig, web=((), rig.app), api=(["/api"], api := rig.backend()))
    client = rig.client().send(request("POST", body=b"abcd", path="/api")[:-2])
    rig.proxy.until(requests=1)
    lead(rig, web=((),), api=(["/api"],))
    assert rig.proxy.ask("open", group="v1") == 0
    assert rig.proxy.ask("busy", backend=rig.app.address, last=True, routes=["/"]) == 0
    assert rig.proxy.ask("busy", backend=api.address, last=True, routes=["/api"]) == 1
    client.send(b"cd")
    assert api.accept().serve()[2] == b"abcd"


def test_a_page_is_sent_whole_and_the_message_stands_in_for_one_that_is_gone(rig):
    Path(PAGES).mkdir(exist_ok=True)
    Path(PAGES, "large.json").write_bytes(page := b"1" * (256 << 10))
    rig.proxy.route(answer=Answer(503, "closed", 90, "large.json"))
    _, fields, body = rig.client().send(request()).message()
    assert (fields["content-type"], body) == ("application/json; charset=utf-8", page)
    client = rig.client().send(request("HEAD"))
    assert client.head()[1]["content-length"] == str(len(page)) and client.has_ended()
    rig.proxy.route(answer=Answer(503, "closed", 90, "gone.html"))
    _, fields, body = rig.client().send(request()).message()
    assert (fields["retry-after"], body) == ("90", b"closed\n")
