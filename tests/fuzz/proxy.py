"""The proxy's own relay, in this process and between Unix sockets, with h11 as the witness."""

import contextlib
import io
import socket

import h11

from durafold.supervisor.proxy.program.client import Client
from durafold.supervisor.proxy.program.loop import Loop
from durafold.supervisor.proxy.program.routes import DEFAULT, Route, Settings
from durafold.supervisor.proxy.program.site import Site
from tests.fuzz.target import pieces, target, waiting

CHUNKED = b"Transfer-Encoding: chunked\r\n"
CHUNKS = b'3\r\nabc\r\n00A;x="y"\r\n\r\n0\r\n\r\nabc\r\n0\r\nSum: 1\r\n\r\n'
GET = b"GET /next?a HTTP/1.1\r\nHost: a\r\nAccept: b\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
WORDS = [
    *(b"\r", b"\n", b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b" ", b"\t", b"\0", b"\x0b", b"\xff"),
    *b': ; , " 0 1 - + f HEAD 1.0 100 204 304 close chunked content-length'.split(),
    *(b"Expect: 100-continue\r\n", b"Date: now\r\n", b"_", b"gzip"),
    *(CHUNKED, b"Content-Length: 3\r\n", b"Connection: ", b"Host: b\r\n", b"Upgrade: h2c\r\n"),
]
REWRITTEN = {b"host", b"connection", b"content-length", b"transfer-encoding"}
COLLECTING = Settings(max_collected_body=1 << 10, collect_memory=8)
"""So that small inputs reach the file, and the limit."""
STREAMING = Settings(collect_bodies=False)
_ASCII = bytes(range(128)) + b"~" * 128  # h11 takes no others in a target. Browsers send them.


class Relay:
    def __init__(self, stack):
        self.listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind("backend.sock")
        self.listener.listen()
        self.listener.setblocking(False)
        self.loop = Loop()
        stack.enter_context(self.loop.epoll)
        stack.enter_context(self.loop.clients)

    @contextlib.contextmanager
    def connected(self, settings=COLLECTING):
        site = Site(self.loop, settings)
        site.router.update({DEFAULT: Route(("unix:backend.sock",))}, whole=True)
        self.client, theirs = socket.socketpair()
        self.backends = []
        for end in (self.client, theirs):
            end.setblocking(False)
        connection = Client(site, theirs)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as complaints:
                yield
            assert not complaints.getvalue(), complaints.getvalue()
        finally:
            connection.close()
            site.router.update({}, whole=True)
            for end in (self.client, *self.backends):
                end.close()
        left = (site.budget.memory, site.budget.disk)
        assert left == (settings.collect_memory, settings.collect_disk), "a body was not let go"

    def send(self, end, data):
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            end.sendall(data)
        self.settle()

    def settle(self):
        while self.loop.epoll.poll(0):
            self.loop.turn(0)
        with contextlib.suppress(BlockingIOError):
            self.backends.append(self.listener.accept()[0])
            self.backends[-1].setblocking(False)


def message(parser):
    """The next head and body; the body is None if it does not end. Raises if h11 refuses it."""
    head, body = None, b""
    while (event := parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
        match event:
            case h11.Request() | h11.Response():
                head = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                return head, body
            case h11.ConnectionClosed():
                break
    return head, None


def first_request(data):
    """With the bytes that follow it."""
    parser = h11.Connection(h11.SERVER)
    if data := data.lstrip(b"\r\n"):
        parser.receive_data(data.translate(_ASCII))
    return *message(parser), parser.trailing_data[0]


def passed_on(head):
    ours = (b"x-forwarded-", b"x-real-ip", b"forwarded")
    return [it for it in head.headers if it[0] not in REWRITTEN and not it[0].startswith(ours)]


def _relay_requests(relay, parts, settings):
    """The whole requests that the backend gets, and what the client is answered."""
    got, unread, answers = [], {}, b""
    with relay.connected(settings):
        for part in parts:
            relay.send(relay.client, part)
            while news := [(it, more) for it in relay.backends if (more := waiting(it))]:
                for backend, more in news:
                    unread[backend] = unread.get(backend, b"") + more
                    head, body, rest = first_request(unread[backend])
                    if body is not None:
                        assert not rest, "a second request came before the first was answered"
                        got.append((head, body))
                        unread[backend] = b""
                        relay.send(backend, OK)
                answers += waiting(relay.client)
        return got, answers + waiting(relay.client)


@target(
    [
        b"POST / HTTP/1.1\r\nHost: a\r\n" + CHUNKED + b"\r\n" + CHUNKS + GET,
        b"PUT /a HTTP/1.1\r\nHost: a:1\r\nContent-Length: 5\r\nA: b\r\n\r\nhello" + GET,
        b"PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nA_b: c\r\n"
        + CHUNKED
        + b"\r\n"
        + CHUNKS,
        b"GET http://b/c HTTP/1.0\r\nConnection: keep-alive, a\r\nA: 1\r\n\r\n\r\n" + GET,
        b"OPTIONS * HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: c\r\nTE: trailers\r\n\r\n" + GET,
        GET + b"POST / HTTP/1.1\r\nHost: a\r\nA: b\n" + CHUNKED + b"\r\n" + CHUNKS,
    ],
    WORDS,
)
def proxy_requests():
    """The backend gets the requests that h11 finds, up to a refusal, however the bytes are cut."""

    def check(data):
        for settings in (COLLECTING, STREAMING):
            check_with(settings, data)

    def check_with(settings, data):
        got, answers = _relay_requests(relay, [data], settings)
        assert _relay_requests(relay, pieces(data), settings)[0] == got
        assert answers.count(b"HTTP/1.1 200 OK\r\n") == len(got)
        for head, body in got:
            sent, meant, data = first_request(data)
            assert (head.method, body) == (sent.method, meant)
            if settings.collect_bodies:
                assert b"transfer-encoding" not in dict(head.headers)
            assert head.target == sent.target or sent.target.lower().startswith(b"http")
            assert all(it in sent.headers for it in passed_on(head))
        with contextlib.suppress(h11.RemoteProtocolError):
            if first_request(data)[1] is not None:
                assert b"Connection: close" in answers, "a whole request was left waiting"

    with contextlib.ExitStack() as stack:
        relay = Relay(stack)
        yield check


def _response(method, data):
    """Its head, its body and the rest, read by a client that then sees the connection close."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
    parser.receive_data(data)
    parser.receive_data(b"")
    return *message(parser), parser.trailing_data[0]


def _relay_response(relay, method, parts):
    with relay.connected():
        relay.send(relay.client, method + b" / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        (backend,) = relay.backends
        waiting(backend)
        for part in parts:
            relay.send(backend, part)
        backend.close()
        relay.settle()
        answer = waiting(relay.client)
    try:
        head, body, rest = _response(method, answer)
    except h11.RemoteProtocolError as error:
        assert "peer closed connection" in str(error), "the client was sent what h11 refuses"
        return None
    assert not rest, "the client was sent more than one response"
    ours = head.status_code == 502 and (b"x-content-type-options", b"nosniff") in head.headers
    return None if ours else (head, body)


def _undated(response):
    """The clock may tick between two relays."""
    if response is None:
        return None
    head, body = response
    return head.status_code, head.reason, [it for it in head.headers if it[0] != b"date"], body


@target(
    [
        b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"A: b\r\n\r\n" + CHUNKS + b"more",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 404 No\r\nContent-Length: 3\r\n\r\nabcd",
        b"HTTP/1.0 200\r\nConnection: a\r\nA: b\r\n\r\nuntil it closes",
        b"HTTP/1.1 304 Same\r\nContent-Length: 3\r\n\r\n",
    ],
    WORDS,
)
def proxy_responses():
    """A response that reaches the client as whole is the one that h11 finds."""

    def check(data):
        for method in (b"POST", b"HEAD") if data else ():
            got = _relay_response(relay, method, [data])
            assert _undated(_relay_response(relay, method, pieces(data))) == _undated(got)
            if got:
                assert b"date" in dict(got[0].headers)
                sent, meant, _ = _response(method, data)
                assert (got[0].status_code, got[1]) == (sent.status_code, meant)
                assert all(it in sent.headers for it in passed_on(got[0]) if it[0] != b"date")

    with contextlib.ExitStack() as stack:
        relay = Relay(stack)
        yield check
