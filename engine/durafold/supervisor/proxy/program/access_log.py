"""A line on standard output for each request: the combined format, the host and the seconds.

Only a proxy with an access log imports this. It then has `LoggedClient` in place of `Client`.
"""

import os
import re
import socket
import time
from functools import lru_cache
from select import EPOLLOUT, PIPE_BUF

from durafold.supervisor.proxy.program import heads
from durafold.supervisor.proxy.program.client import Client
from durafold.supervisor.proxy.program.loop import Loop, Stream
from durafold.supervisor.proxy.program.site import Site

MOST_BUFFERED = 4 << 20
LONGEST_FIELD = 2048
CLIENT_LEFT = 499
"""nginx's status for a request whose connection ended before an answer had begun."""

_STDOUT, _STDERR = 1, 2
_BATCH = 32 << 10
_LINE = b'%b - - [%b] "%b" %d %d %b %.3f\n'
_UNSAFE = re.compile(rb"[^ !#-\[\]-~]")
_ESCAPES = [f"\\x{it:02X}" if _UNSAFE.match(bytes([it])) else chr(it) for it in range(256)]
_NAMED = re.compile(rb"\r\n(?i:(referer)|user-agent):[ \t]*+([^\r]*+)")
_SECRETS = re.compile(rb"[?#].*|(?<=//)[^/?#]*@")
"""Of a URL: all from its query on, and a user and a password."""


class AccessLog:
    """It never waits for the reader of the output. Lines beyond its buffer are dropped."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._buffer = bytearray()
        self._is_blocked = False
        self._dropped = 0
        os.set_blocking(_STDOUT, False)

    def admit(self, site: Site, connection: socket.socket) -> Client:
        return LoggedClient(site, connection, self)

    def add(self, line: bytes) -> None:
        if len(self._buffer) >= MOST_BUFFERED:
            self._dropped += 1
            return
        self._buffer += line
        if len(self._buffer) >= _BATCH and not self._is_blocked:
            self.flush()

    def flush(self) -> None:
        """A write of up to `PIPE_BUF` is atomic, so a kill cuts no line that is shorter."""
        buffer = self._buffer
        if self._is_blocked:
            self._loop.forget(_STDOUT)
            self._is_blocked = False
        try:
            while buffer:
                end = buffer.rfind(b"\n", 0, PIPE_BUF) + 1 or buffer.find(b"\n") + 1
                del buffer[: os.write(_STDOUT, buffer[:end])]
            if self._dropped:
                os.write(_STDERR, b"durafold: the access log dropped %d lines\n" % self._dropped)
                self._dropped = 0
        except BlockingIOError:
            self._loop.watch(_STDOUT, self.flush, EPOLLOUT)
            self._is_blocked = True
        except OSError:
            self._dropped += buffer.count(b"\n")
            buffer.clear()


class LoggedClient(Client):
    def __init__(self, site: Site, connection: socket.socket, log: AccessLog) -> None:
        self._log = log
        self._with_queries = site.settings.access_log == "with-queries"
        self._began = site.loop.now
        self._status = self._size = 0
        # What depends on the fields alone, which seldom change on a connection.
        self._known: object = None
        self._address = self._tail = b""
        super().__init__(site, connection)

    def _begin(self, data: bytes) -> None:
        if not self._unread:
            self._began = self._loop.now
        self._status = self._size = 0
        Client._begin(self, data)

    def _on_response(self, data: bytes) -> None:
        if self._download:
            self._size += len(data)
        Client._on_response(self, data)

    def _open_response(
        self, request: heads.Request, upstream: Stream, data: bytes
    ) -> tuple[bytes, bytes | None]:
        piece, rest = Client._open_response(self, request, upstream, data)
        if piece:
            self._status, self._size = int(piece[9:12]), len(piece) - piece.find(heads.END) - 4
        return piece, rest

    def _finish(self, upstream: Stream) -> None:
        self._note(self._status, self._size)
        Client._finish(self, upstream)

    def _switch(self, request: heads.Request, upstream: Stream, answer: bytes) -> None:
        if request.websocket:
            self._note(101, 0)
        Client._switch(self, request, upstream, answer)

    def _send_own(self, head: bytes, body: bytes) -> None:
        self._note(int(head[9:12]), len(body))
        Client._send_own(self, head, body)

    def close(self) -> None:
        if self._request and self in self._site.connections:
            self._note(self._status or CLIENT_LEFT, self._size)
        Client.close(self)

    def _note(self, status: int, size: int) -> None:
        if request := self._request:
            known = (request.fields, request.host, request.forwarded)
            if known != self._known:
                self._known = known
                self._address = self._origin.client(request.forwarded).encode() or b"-"
                self._tail = self._quoted_fields(request)
            line = request.line if self._with_queries else request.line.partition(b"?")[0]
            line = _escaped(line) + (b" HTTP/1.1" if request.modern else b" HTTP/1.0")
            address, tail = self._address, self._tail
        else:  # What could not be read may be anything, such as the rest of a body.
            address, line, tail = self._origin.client(()).encode() or b"-", b"-", b'"-" "-" "-"'
        taken = self._loop.now - self._began
        self._log.add(_LINE % (address, _time(int(time.time())), line, status, size, tail, taken))

    def _quoted_fields(self, request: heads.Request) -> bytes:
        referer = agent = b""
        for is_referer, value in _NAMED.findall(request.fields):
            if is_referer:
                referer = value if self._with_queries else _SECRETS.sub(b"", value)
            else:
                agent = value
        host = request.host.rpartition(b"@")[2]  # A URL as the target may bring a password.
        return b" ".join(b'"%b"' % _escaped(it or b"-") for it in (referer, agent, host))


def _escaped(text: bytes) -> bytes:
    """As nginx does: a quote, a backslash and all that is not printable ASCII become \\xHH."""
    text = text[:LONGEST_FIELD]
    return text.decode("latin-1").translate(_ESCAPES).encode() if _UNSAFE.search(text) else text


@lru_cache(maxsize=1)
def _time(second: int) -> bytes:
    return time.strftime("%d/%b/%Y:%H:%M:%S %z", time.localtime(second)).encode()
