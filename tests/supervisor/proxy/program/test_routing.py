import contextlib
import signal
import socket

import pytest

from durafold.supervisor.proxy.program.loop import CLIENTS_A_TURN, Loop, Stream
from durafold.supervisor.proxy.program.routes import DEFAULT, Answer, Failure, Route
from tests.end_to_end.project import freeze, until
from tests.supervisor.proxy.program.rig import CHUNKED, OK, Backend, request


def test_a_switch_takes_the_next_request_and_leaves_the_one_in_flight(rig):
    client, old = rig.client().send(request()), rig.app.accept()
    rig.proxy.route(new := rig.backend(), group="v2")
    assert rig.proxy.ask("counts")["groups"] == {"v1": {"requests": 1, "websockets": 0}}
    old.serve()
    assert client.answer() == (200, b"ok")
    assert rig.proxy.ask("open", group="v1") == 0
    assert old.has_ended()
    client.send(request())
    new.accept().serve()
    assert client.answer() == (200, b"ok")


def test_replicas_take_turns(rig):
    rig.proxy.route(rig.app, other := rig.backend())
    for _ in range(4):
        rig.client().send(request())
    for backend in (rig.app, other) * 2:
        assert backend.accept().head()[0] == "GET / HTTP/1.1"


def test_a_websocket_stays_on_its_release_until_that_is_cut(rig):
    client, server = rig.websocket(rig.app)
    waiting, _ = rig.client().send(request()), rig.app.accept()
    rig.proxy.route(new := rig.backend(), group="v2")
    later, its_server = rig.websocket(new)
    client.send(b"still")
    assert server.read(5) == b"still"
    assert rig.proxy.ask("open", group="v1") == 2
    rig.proxy.ask("cut", group="v1")
    assert client.has_ended() and server.has_ended()
    assert waiting.answer()[0] == 503
    later.send(b"on")
    assert its_server.read(2) == b"on"
    assert rig.proxy.ask("counts")["groups"] == {"v2": {"requests": 0, "websockets": 1}}


def test_a_request_waits_until_a_backend_is_ready(rig):
    rig.proxy.route()
    client = rig.client().send(request("POST", body=b"once"))
    rig.proxy.until(waiting=1)
    assert rig.proxy.ask("open", group="v1") == 0
    rig.proxy.route(rig.app)
    assert rig.app.accept().serve()[2] == b"once"
    assert client.answer() == (200, b"ok")


@pytest.mark.parametrize("refusing", [0, 1])
def test_the_wait_for_a_backend_is_bounded(rig, refusing):
    rig.proxy.route(*[Backend(rig.stack)] * refusing, patience=0.1)
    assert rig.client().send(request()).answer() == (
        503,
        b"the application was not ready in time\n",
    )


def test_a_post_that_was_refused_a_connection_is_sent_when_the_backend_listens(rig):
    rig.proxy.route(late := Backend(rig.stack))
    client = rig.client().send(request("POST", body=b"once"))
    rig.proxy.until(waiting=1)
    assert late.listen().accept().serve()[2] == b"once"
    assert client.answer() == (200, b"ok")


def test_a_replica_that_refuses_is_passed_over(rig):
    rig.proxy.route(Backend(rig.stack), rig.app, Backend(rig.stack))
    client = rig.client().send(request("POST", body=b"") * 4)
    server = rig.app.accept()
    for _ in range(4):
        server.serve()
        assert client.answer() == (200, b"ok")


def test_a_post_is_not_sent_on_a_connection_that_the_backend_has_closed(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    server.serve()
    client.answer()
    freeze(rig.proxy.process.pid)  # It learns of the request first.
    try:
        client.send(request("POST", body=b"once"))
        server.close()
    finally:
        rig.proxy.process.send_signal(signal.SIGCONT)
    assert rig.app.accept().serve()[2] == b"once"
    assert client.answer() == (200, b"ok")


@pytest.mark.parametrize("method", ["POST", "PATCH", "LOCK"])
def test_a_request_that_may_have_been_acted_on_is_not_repeated(rig, method):
    client, server = rig.client().send(request(method, body=b"once")), rig.app.accept()
    server.message()
    server.close()
    assert client.answer()[0] == 502
    assert not rig.app.has_caller()


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
def test_an_idempotent_request_is_repeated_with_its_body(rig, method):
    client, server = rig.client().send(request(method, body=b"same")), rig.app.accept()
    first = server.message()
    server.close()
    assert rig.app.accept().serve() == first
    assert client.answer() == (200, b"ok")


@pytest.mark.parametrize(("body", "said", "tries"), [(0, b"", 3), (1 << 20, b"", 1), (0, b"HT", 1)])
def test_repeats_are_few_and_only_of_small_requests_with_no_answer(streaming, body, said, tries):
    client = streaming.client().send(request("PUT", b"Content-Length: %d\r\n" % body))
    for _ in range(tries):
        (server := streaming.app.accept()).head()
        for _ in range(body >> 14):
            client.send(bytes(1 << 14))
            server.read(1 << 14)
        server.send(said).close()
    assert client.answer()[0] == 502
    assert not streaming.app.has_caller()


def test_hosts_have_routes_of_their_own(rig):
    notes = rig.backend()
    sleeping = {f"h{number}.test": Route(wake=True) for number in range(1000)}
    rig.proxy.set({**sleeping, "notes.test": Route((notes.address,))}, whole=False)
    client = rig.client().send(request(host="Notes.Test.:8080") + request(host="other.test"))
    client.send(request(host="other.test", path="http://notes.test?q"))
    (server := notes.accept()).serve()
    rig.app.accept().serve()
    first, fields, _ = server.serve()
    assert (first, fields["host"]) == ("GET /?q HTTP/1.1", "notes.test")
    rig.proxy.set({DEFAULT: None}, whole=False)
    assert rig.client().send(request(host="other.test")).answer()[0] == 404


def test_requests_for_a_sleeping_host_ask_each_new_owner_for_a_wake(rig):
    rig.proxy.set({"a.test": Route(wake=True), "b.test": Route(wake=True)})
    clients = [rig.client().send(request()) for _ in range(2)]
    for _ in range(2):
        with contextlib.closing(rig.proxy.dial()) as owner:
            until(lambda: rig.proxy.ask("wanted", by=owner) == {"a.test": None})
    rig.proxy.until(waiting=2)
    rig.proxy.set({"a.test": Route((rig.app.address,))})
    for server in [rig.app.accept() for _ in clients]:
        server.serve()
    assert [it.answer() for it in clients] == [(200, b"ok")] * 2


def test_a_failed_wake_answers_the_held_requests_and_no_later_ones(rig):
    rig.proxy.set({"a.test": Route(wake=True)})
    client = rig.client().send(request())
    rig.proxy.until(waiting=1)
    failed = {"a.test": Route(wake=True, failure=Failure(1, "<b>\r\nX: y"))}
    rig.proxy.set(failed)
    _, fields, body = client.message()
    assert (fields["content-type"], body) == ("text/plain; charset=utf-8", b"<b>\r\nX: y\n")
    client = rig.client().send(request())
    rig.proxy.until(waiting=1)
    rig.proxy.set({"a.test": Route((Backend(rig.stack).address,))})
    rig.proxy.set(failed)
    assert rig.proxy.ask("counts")["waiting"] == 1
    rig.proxy.set({"a.test": Route(answer=Answer(421, "moved"))})
    assert client.answer() == rig.client().send(request()).answer() == (421, b"moved\n")


def test_a_route_is_idle_from_the_end_of_its_last_request(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    assert rig.proxy.ask("idle", name=DEFAULT) == 0
    server.serve()
    client.answer()
    until(lambda: rig.proxy.ask("idle", name=DEFAULT) > 0.05)
    rig.proxy.route(new := rig.backend())
    rig.websocket(new)
    assert rig.proxy.ask("idle", name=DEFAULT) == 0


def test_every_wait_has_a_limit_but_that_of_a_websocket(own):
    limits = ("header_timeout", "idle_timeout", "stall_timeout", "backend_idle_timeout")
    (proxy := own.start(**dict.fromkeys(limits, 1.5))).route(app := own.backend())
    tunnel, far_end = own.websocket(app)
    unanswered, _ = own.client().send(request()), app.accept()
    unfinished = own.client().send(request("POST", b"Content-Length: 9\r\n"))
    streamed, _ = (
        own.client().send(request("POST", b"Content-Length: 9999999999\r\n")),
        app.accept(),
    )
    stalled = own.client().send(request())
    app.accept().serve(CHUNKED)
    idle = own.client().send(request())
    (pooled := app.accept()).serve(OK)
    slow = own.client().send(b"GET / HT")
    assert [it.answer()[0] for it in (unanswered, unfinished, slow, idle)] == [504, 408, 408, 200]
    assert streamed.answer()[0] == 408
    stalled.head()
    assert all(it.has_ended() for it in (stalled, idle, pooled))
    tunnel.send(b"on")
    assert far_end.read(2) == b"on"
    assert proxy.ask("counts")["websockets"] == 1


def test_connections_over_the_limit_wait_and_are_not_refused(own):
    (proxy := own.start(max_connections=2)).route(app := own.backend())
    first, _, third = own.client(), own.client(), own.client().send(request())
    proxy.until(connections=2)
    assert not app.has_caller()
    first.socket.shutdown(socket.SHUT_WR)
    app.accept().serve()
    assert third.answer() == (200, b"ok")


def test_a_backend_is_busy_with_its_requests_but_not_with_its_websockets(rig):
    rig.websocket(rig.app)
    client = rig.client().send(request())
    server = rig.app.accept()
    server.serve(OK[:-1])
    rig.proxy.route(other := rig.backend())
    assert [rig.proxy.ask("busy", backend=it.address) for it in (rig.app, other)] == [1, 0]
    server.send(OK[-1:])
    assert client.answer() == (200, b"ok")
    assert rig.proxy.ask("busy", backend=rig.app.address) == 0


def test_answers_are_taken_before_the_requests_of_a_crowd_so_it_needs_few_connections(own):
    loop, order = Loop(), []

    def ready(kind):
        ours, theirs = map(own.stack.enter_context, socket.socketpair())
        stream = Stream(loop, ours, is_client=kind == "client")
        stream.on_data = lambda data: order.append(kind)
        theirs.send(b"x")

    for kind in ["client"] * 2 * CLIENTS_A_TURN + ["backend"]:
        ready(kind)
    loop.turn(0)
    assert order == ["backend"] + ["client"] * CLIENTS_A_TURN
    loop.turn(0)
    assert order.count("client") == 2 * CLIENTS_A_TURN
