"""A line on standard output for each request: the combined format, the host and the seconds.

Only a proxy with an access log imports this. It then has `LoggedClient` in place of `Client`.

A WebSocket is logged at its handshake, with 101. The size counts the framing of chunks. The number
of lines that were dropped is printed on standard error.
"""

import os
import re
import socket
import time
from collections.abc import Iterator
from functools import lru_cache
from select import EPOLLOUT, PIPE_BUF

from durafold.supervisor.proxy.program import heads
from durafold.supervisor.proxy.program.client import Client
from durafold.supervisor.proxy.program.loop import Stream
from durafold.supervisor.proxy.program.site import Site

MOST_BUFFERED = 4 << 20
LONGEST_FIELD = 2048
CLIENT_LEFT = 499
"""nginx's status for a request whose connection ended before an answer had begun."""

_STDOUT, _STDERR = 1, 2
_BATCH = 128
"""Requests that are put into lines together, which is far cheaper than one at a time."""
_LINE = b'%b - - [%b] "%b" %d %d %b %.3f\n'
_UNSAFE = re.compile(rb"[^ !#-\[\]-~]")
_ESCAPES = [f"\\x{it:02X}" if _UNSAFE.match(bytes([it])) else chr(it) for it in range(256)]
_NAMED = re.compile(rb"\r\n(?i:(referer)|user-agent):[ \t]*+([^\r]*+)")
_SECRETS = re.compile(rb"[?#].*|(?<=//)[^/?#]*@")
"""Of a URL: all from its query on, and a user and a password."""


class AccessLog:
    """It never waits for the reader of the output. Lines beyond its buffer are dropped."""

    def __init__(self, site: Site) -> None:
        self.ended: list[tuple[heads.Origin, heads.Request | None, int, int, float, float]] = []
        """Each with its status, its size, and the loop's times of its start and its end."""
        self._loop = site.loop
        self._with_queries = site.settings.access_log == "with-queries"
        self._buffer = bytearray()
        self._is_blocked = False
        self._dropped = 0
        os.set_blocking(_STDOUT, False)

    def admit(self, site: Site, connection: socket.socket) -> Client:
        return LoggedClient(site, connection, self)

    def flush(self) -> None:
        if len(self._buffer) < MOST_BUFFERED:
            self._buffer += b"".join(self._lines())
        else:
            self._dropped += len(self.ended)
        self.ended.clear()
        if not self._is_blocked:
            self._write()

    def _lines(self) -> Iterator[bytes]:
        offset = time.time() - time.monotonic()
        tails: dict[tuple[bytes, bytes], bytes] = {}
        for origin, request, status, size, began, now in self.ended:
            if request:
                line = request.line if self._with_queries else request.line.partition(b"?")[0]
                line = _escaped(line) + (b" HTTP/1.1" if request.modern else b" HTTP/1.0")
                if (tail := tails.get(key := (request.fields, request.host))) is None:
                    tail = tails[key] = self._quoted_fields(request)
            else:  # What could not be read may be anything, such as the rest of a body.
                line, tail = b"-", b'"-" "-" "-"'
            address = origin.client(request.forwarded if request else ()).encode() or b"-"
            yield _LINE % (address, _time(int(now + offset)), line, status, size, tail, now - began)

    def _quoted_fields(self, request: heads.Request) -> bytes:
        referer = agent = b""
        for is_referer, value in _NAMED.findall(request.fields):
            if is_referer:
                referer = value if self._with_queries else _SECRETS.sub(b"", value)
            else:
                agent = value
        host = request.host.rpartition(b"@")[2]  # A URL as the target may bring a password.
        return b" ".join(b'"%b"' % _escaped(it or b"-") for it in (referer, agent, host))

    def _write(self) -> None:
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
            self._loop.watch(_STDOUT, self._write, EPOLLOUT)
            self._is_blocked = True
        except OSError:
            self._dropped += buffer.count(b"\n")
            buffer.clear()


class LoggedClient(Client):
    def __init__(self, site: Site, connection: socket.socket, log: AccessLog) -> None:
        self._log = log
        self._began = site.loop.now
        self._status, self._size = CLIENT_LEFT, 0
        super().__init__(site, connection)

    def _begin(self, data: bytes) -> None:
        if not self._unread:
            self._began = self._loop.now
        self._status, self._size = CLIENT_LEFT, 0
        Client._begin(self, data)

    def _open_response(
        self, request: heads.Request, upstream: Stream, data: bytes
    ) -> tuple[bytes, bytes | None]:
        piece, rest = Client._open_response(self, request, upstream, data)
        if piece:
            self._status, self._size = int(piece[9:12]), len(piece) - piece.find(heads.END) - 4
            if rest is None:
                upstream.on_data = self._on_body
        return piece, rest

    def _on_body(self, data: bytes) -> None:
        self._size += len(data)
        self._on_response(data)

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
            self._note(self._status, self._size)
        Client.close(self)

    def _note(self, status: int, size: int) -> None:
        ended = self._log.ended
        ended.append((self._origin, self._request, status, size, self._began, self._loop.now))
        if len(ended) >= _BATCH:
            self._log.flush()


def _escaped(text: bytes) -> bytes:
    """As nginx does: a quote, a backslash and all that is not printable ASCII become \\xHH."""
    text = text[:LONGEST_FIELD]
    return text.decode("latin-1").translate(_ESCAPES).encode() if _UNSAFE.search(text) else text


@lru_cache(maxsize=1)
def _time(second: int) -> bytes:
    return time.strftime("%d/%b/%Y:%H:%M:%S %z", time.localtime(second)).encode()
