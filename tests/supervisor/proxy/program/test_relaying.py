import hashlib
import random
import socket
import threading
from unittest.mock import ANY

import pytest

from tests.supervisor.proxy.program.rig import CHUNKED, OK, UPGRADE, Rig, request

IN_CHUNKS = b"Transfer-Encoding: chunked\r\n"
FAR_MORE_THAN_SOCKETS_HOLD = 128 << 20


def test_connections_are_kept_alive_on_both_sides(rig):
    client = rig.client().send(request(path="/0"))
    server = rig.app.accept()
    for number in range(3):
        assert server.serve()[0].split()[1] == f"/{number}"
        assert client.answer() == (200, b"ok")
        client.send(request("POST", body=b"data", path=f"/{number + 1}"))
    assert server.serve()[2] == b"data"
    assert not rig.app.has_caller()


def test_a_backend_that_closes_after_each_answer_does_not_close_the_client(rig):
    client = rig.client()
    for response in (
        b"HTTP/1.0 200 OK\r\n\r\nok",
        OK.replace(b"1.1", b"1.0"),
        b"HTTP/1.1 200\r\n\r\nok",
    ):
        client.send(request("POST", body=b""))
        server = rig.app.accept()
        server.serve(response)
        server.close()
        first, fields, body = client.message()
        assert (first[:12], body, "connection" in fields) == ("HTTP/1.1 200", b"ok", False)


def test_pipelined_requests_are_answered_in_order(rig):
    chunked = request("POST", IN_CHUNKS, path="/2") + b"1\r\nx\r\n0\r\n\r\n"
    sent = request("POST", body=b"abc", path="/1") + chunked + b"\r\n" + request(path="/3")
    client, server = rig.client().send(sent), rig.app.accept()
    assert [(it[0], it[2]) for it in (server.serve() for _ in range(3))] == [
        ("POST /1 HTTP/1.1", b"abc"),
        ("POST /2 HTTP/1.1", b"x"),
        ("GET /3 HTTP/1.1", b""),
    ]
    assert [client.answer() for _ in range(3)] == [(200, b"ok")] * 3


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n"),
        ("HEAD", CHUNKED),
        ("GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 7\r\n\r\n"),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n"),
    ],
)
def test_an_answer_that_can_have_no_body_ends_with_its_head(rig, method, head):
    client, server = rig.client().send(request(method) + request()), rig.app.accept()
    server.serve(head)
    server.serve()
    assert client.head()[1].get("content-length") == ("7" if b": 7" in head else None)
    assert client.answer() == (200, b"ok")


def test_an_http_1_0_client_gets_no_chunks(rig):
    client = rig.client().send(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    server = rig.app.accept()
    server.serve()
    assert client.message()[1]["connection"] == "keep-alive"
    client.send(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    server.serve(CHUNKED + b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
    assert (client.head()[1], client.read()) == ({"date": ANY, "connection": "close"}, b"abc")


def test_a_client_that_has_closed_its_half_still_gets_its_answer(rig):
    client = rig.client().send(request())
    client.socket.shutdown(socket.SHUT_WR)
    server = rig.app.accept()
    rig.proxy.until(requests=1)
    server.serve()
    assert client.answer() == (200, b"ok")
    assert client.has_ended()


def test_events_reach_the_client_one_by_one(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    server.serve(CHUNKED)
    assert client.head()[0] == "HTTP/1.1 200 OK"
    for event in (b"data: 1\n\n", b"data: 2\n\n"):
        server.send(b"%x\r\n%b\r\n" % (len(event), event))
        assert client.chunk() == event
    server.send(b"0\r\nChecksum: 5\r\n\r\n")
    assert client.read(18) == b"0\r\nChecksum: 5\r\n\r\n"


def test_an_upload_and_its_answer_flow_at_the_same_time(streaming):
    client, server = streaming.client().send(request("POST", IN_CHUNKS)), streaming.app.accept()
    server.head()
    server.send(CHUNKED)
    client.head()
    for word in (b"a", b"b"):
        client.send(b"1\r\n%b\r\n" % word)
        server.send(b"1\r\n%b\r\n" % server.chunk().upper())
        assert client.chunk() == word.upper()


def test_a_client_that_expects_100_continue_hears_from_the_backend(streaming):
    client = streaming.client().send(
        request("PUT", b"Expect: 100-continue\r\nContent-Length: 2\r\n")
    )
    server = streaming.app.accept()
    assert server.head()[1]["expect"] == "100-continue"
    server.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert client.head()[0] == "HTTP/1.1 100 Continue"
    client.send(b"hi")
    assert server.read(2) == b"hi"
    server.send(OK)
    assert client.answer() == (200, b"ok")


def test_the_rest_of_an_upload_that_was_answered_early_is_never_taken_for_a_request(streaming):
    client = streaming.client().send(request("POST", b"Content-Length: 1000\r\n"))
    server = streaming.app.accept()
    server.head()
    server.send(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    assert client.head() == (
        "HTTP/1.1 413 Too Large",
        {"content-length": "0", "date": ANY, "connection": "close"},
    )
    client.send(request())
    assert client.has_ended() and server.has_ended()
    assert not streaming.app.has_caller()


def assert_slow_reader_holds_up_the_writer(writer, reader):
    """Writes until nothing more is taken. Then all of it, and more, must come through unchanged."""
    block, written, digest = random.Random(1).randbytes(1 << 20), 0, hashlib.sha256()
    writer.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while written < FAR_MORE_THAN_SOCKETS_HOLD:
            count = writer.socket.send(block)
            digest.update(block[:count])
            written += count
    writer.socket.settimeout(None)
    digest.update(block)
    rest = threading.Thread(target=writer.send, args=(block,))
    rest.start()
    assert hashlib.sha256(reader().read(written + len(block))).digest() == digest.digest()
    rest.join()


def test_a_backend_that_reads_slowly_holds_up_the_upload(rig):
    client = rig.client().send(request("POST", b"Content-Length: 10000000000\r\n"))
    server = rig.app.accept()
    server.head()
    assert_slow_reader_holds_up_the_writer(client, lambda: server)


def test_an_upload_that_waits_for_a_backend_is_not_kept_in_memory(rig):
    rig.proxy.route()
    client = rig.client().send(request("POST", b"Content-Length: 10000000000\r\n"))

    def server():
        rig.proxy.route(rig.app)
        (wire := rig.app.accept()).head()
        return wire

    assert_slow_reader_holds_up_the_writer(client, server)


def test_a_client_that_reads_slowly_holds_up_the_download(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    server.serve(b"HTTP/1.1 200 OK\r\nContent-Length: 10000000000\r\n\r\n")
    client.head()
    assert_slow_reader_holds_up_the_writer(server, lambda: client)


def test_a_websocket_has_backpressure_both_ways(rig):
    client, server = rig.websocket(rig.app)
    assert_slow_reader_holds_up_the_writer(server, lambda: client)
    assert_slow_reader_holds_up_the_writer(client, lambda: server)


def test_what_comes_with_a_websockets_handshake_is_passed_on(rig):
    client, server = rig.client().send(request(fields=UPGRADE) + b"early"), rig.app.accept()
    fields = server.serve(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE + b"\r\nfirst")[1]
    switch = {"connection": "Upgrade", "upgrade": "websocket"}
    assert switch.items() <= fields.items()
    assert (client.head()[1], client.read(5), server.read(5)) == (switch, b"first", b"early")
    server.send(b"bye").close()
    assert client.read() == b"bye"


def test_a_declined_websocket_leaves_an_ordinary_connection(rig):
    client, server = rig.client().send(request(fields=UPGRADE)), rig.app.accept()
    server.serve(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
    assert client.answer() == (403, b"")
    client.send(request())
    assert "x-forwarded-for" in server.serve()[1]


def test_no_other_protocol_is_switched_to(rig):
    client = rig.client().send(request(fields=b"Connection: Upgrade\r\nUpgrade: h2c\r\n"))
    assert "upgrade" not in rig.app.accept().serve(b"HTTP/1.1 101 Switching\r\n\r\n")[1]
    assert client.answer()[0] == 502


def test_a_client_that_leaves_a_stream_ends_it_for_the_backend(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    server.serve(CHUNKED)
    client.head()
    client.close()
    with pytest.raises(ConnectionError):
        while True:
            server.send(b"1\r\nx\r\n")


def test_an_answer_that_breaks_off_is_not_made_to_look_whole(rig):
    client, server = rig.client().send(request()), rig.app.accept()
    server.serve(CHUNKED + b"1\r\nx\r\n")
    server.close()
    client.head()
    assert client.read() == b"1\r\nx\r\n"
    assert not rig.app.has_caller()


@pytest.mark.parametrize(
    "response",
    [
        b"SSH-2.0-other\r\n",
        b"HTTP/1.1 200 OK\nContent-Length: 0\n\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n" + IN_CHUNKS + b"\r\n0\r\n\r\n",
        CHUNKED + b"zz\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * (256 << 10),
    ],
    ids=range(6),
)
def test_an_ambiguous_answer_is_refused(rig, response):
    client = rig.client().send(request())
    rig.app.accept().serve(response)
    assert client.answer()[0] == 502


def test_a_backend_that_says_too_much_is_not_used_again(rig):
    client = rig.client().send(request() + request())
    rig.app.accept().serve(OK + OK.replace(b"ok", b"no"))
    rig.app.accept().serve()
    assert [client.answer(), client.answer()] == [(200, b"ok")] * 2


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (request("POST", b"Content-Length: 3\r\n" + IN_CHUNKS) + b"0\r\n\r\n", 400),
        (request("POST", IN_CHUNKS) + b"1\nx\n0\n\n", 400),
        (request(host="a.test/b"), 400),
        (b"GET / HTTP/1.1\nHost: a\n\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (request(fields=b"X: " + b"x" * (32 << 10) + b"\r\n"), 431),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * (1 << 20), 431),
        (request(path="/" + "x" * (32 << 10)), 414),
    ],
    ids=range(8),
)
def test_a_refused_request_reaches_no_backend_and_ends_its_connection(rig, sent, status):
    client = rig.client().send(sent)
    assert client.answer()[0] == status
    assert client.has_ended()
    assert not rig.app.has_caller()


def test_chunks_that_turn_malformed_never_end_as_a_whole_request(streaming):
    client = streaming.client().send(request("POST", IN_CHUNKS) + b"1\r\nx\r\n")
    server = streaming.app.accept()
    server.head()
    assert server.chunk() == b"x"
    client.send(b"-1\r\n\r\n")
    assert client.answer()[0] == 400
    assert server.has_ended()


CLAIMS = (
    b"X-Forwarded-For: 203.0.113.7\r\nX-Forwarded-Proto: https\r\nX-Real-IP: 203.0.113.7\r\n"
    b"X_Forwarded_Host: other.test\r\n"
)


def test_the_backend_is_told_whom_a_request_is_from(rig):
    rig.client().send(
        request(fields=b"Connection: x-hop\r\nX-Hop: 1\r\nA: b\r\n", host="A.test:81")
    )
    assert rig.app.accept().serve()[1] == {
        "host": "A.test:81",
        "a": "b",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-proto": "http",
        "x-forwarded-host": "A.test:81",
    }


def test_a_trusted_proxy_in_front_is_believed(rig):
    rig.client().send(request(fields=CLAIMS))
    assert rig.app.accept().serve()[1] == {
        "host": "a.test",
        "x-forwarded-for": "203.0.113.7, 127.0.0.1",
        "x-forwarded-proto": "https",
        "x-forwarded-host": "a.test",
        "x-real-ip": "203.0.113.7",
    }


def test_what_other_clients_claim_is_dropped(own):
    own.start(trusted=("10.0.0.0/8",)).route(app := own.backend())
    own.client().send(request(fields=CLAIMS + b"Forwarded: for=203.0.113.7\r\n"))
    assert app.accept().serve()[1] == {
        "host": "a.test",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-proto": "http",
        "x-forwarded-host": "a.test",
    }


def test_both_sides_may_be_unix_sockets(own):
    rig = Rig(own.stack, "unix:front.sock")
    rig.start().route(app := rig.backend("back.sock"))
    client = rig.client().send(request(fields=CLAIMS))
    assert app.accept().serve()[1]["x-forwarded-for"] == "203.0.113.7"
    assert client.answer() == (200, b"ok")
