"""A TCP relay on loopback, which can drop or stall the connections that go through it."""

import contextlib
import socket
import threading


class Relay:
    """`strike(marker, how)` arms it for the next request that holds those bytes:

    drop_request    the connection ends, and the server never gets the request
    drop_reply      the server answers, and the connection ends in place of that
    stall_reply     the server answers, and that connection is silent from then on
    hold_request    the client's end closes; the server's stays, and gets the request at `heal`
    half_request    the server gets half of the request, and that connection is silent from then on
    no_commit       the same, but the server gets all that comes before the COMMIT
    no_sync         the same, but only the message that ends the request is missing

    `then` is called as it strikes, before the client can notice.
    """

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.requests = []
        self.late_answers = b""
        """To the requests that were held."""
        self.struck = threading.Event()
        self._sockets, self._held = [], []
        self._armed = None
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cut()
        self._flowing.set()
        _end(self._listener)

    def strike(self, marker, how, then=lambda: None):
        self.struck.clear()
        self._armed = (marker, how, then)

    def stall(self):
        """Nothing passes, and nothing is closed: neither side learns of it."""
        self._flowing.clear()

    def refuse(self):
        self._refusing = True

    def cut(self):
        self.refuse()
        while self._sockets:
            _end(self._sockets.pop())

    def heal(self):
        self._refusing = False
        self._flowing.set()
        while self._held:
            link, request = self._held.pop()
            link.deliver_late(request)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self._refusing:
                    client.close()
                    continue
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link = _Link(self, client, server)
                for pump in (link.requests, link.replies):
                    threading.Thread(target=pump, daemon=True).start()


class _Link:
    def __init__(self, relay, client, server):
        self._relay, self._client, self._server = relay, client, server
        self._how = self._then = None
        self._answered = threading.Event()

    def deliver_late(self, request):
        with contextlib.suppress(OSError):
            self._server.sendall(request)
            self._answered.wait()
        self._close()

    def _read(self, end):
        try:
            data = end.recv(1 << 20)
        except OSError:
            data = b""
        self._relay._flowing.wait()
        return data

    def _strike(self):
        self._then()
        self._relay.struck.set()

    def requests(self):
        relay = self._relay
        with contextlib.suppress(OSError):
            while data := self._read(self._client):
                relay.requests.append(data)
                if relay._armed and relay._armed[0] in data:
                    (_, self._how, self._then), relay._armed = relay._armed, None
                if self._how in _SILENCING:
                    self._server.sendall(data[: _SILENCING[self._how](data)])
                    self._strike()
                    return
                if self._how == "hold_request":
                    relay._held.append((self, data))
                    self._strike()
                    _end(self._client)
                    return
                if self._how == "drop_request":
                    self._strike()
                    break
                self._server.sendall(data)
        if self._how != "stall_reply":
            self._close()

    def replies(self):
        with contextlib.suppress(OSError):
            while data := self._read(self._server):
                if self._how in ("drop_reply", "stall_reply") and data.endswith(_IDLE):
                    self._strike()
                    if self._how == "stall_reply":
                        return
                    break
                if self._how == "hold_request":
                    self._relay.late_answers += data
                    if data.endswith(_IDLE):
                        break
                if self._how is None:
                    self._client.sendall(data)
        self._answered.set()
        if self._how not in _SILENCING:
            self._close()

    def _close(self):
        _end(self._client)
        _end(self._server)


_SILENCING = {
    "half_request": lambda data: len(data) // 2,
    "no_commit": lambda data: data.rindex(b"COMMIT\0"),
    "no_sync": lambda data: -5,
}
"""Where each cuts the request off."""
_IDLE = b"Z\0\0\0\5I"
"""How PostgreSQL ends the answer to a transaction."""


def _end(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
