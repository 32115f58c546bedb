"""A readiness loop, and JSON lines over it."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from typing import Any

from durafold.os import json_lines
from durafold.supervisor.guardian import MOST_MESSAGE_BYTES


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()

    def watch(self, descriptor: int, callback: Callable[[], None], writing: bool = False) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        known = descriptor in self._selector.get_map()
        (self._selector.modify if known else self._selector.register)(descriptor, events, callback)

    def forget(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def turn(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            # An earlier callback may have closed the descriptor, and even reused its number.
            if self._selector.get_map().get(key.fd) is key:
                key.data()


class Peer:
    """A connection from an owner. One that does not read never holds the guardian up."""

    def __init__(
        self, loop: Loop, connection: socket.socket, serve: Callable[["Peer", Any], None]
    ) -> None:
        self.epoch: int | None = None
        self.closed = False
        self._loop = loop
        self._socket = connection
        self._serve = serve
        self._reader = json_lines.LineReader(MOST_MESSAGE_BYTES)
        self._unsent = bytearray()
        connection.setblocking(False)
        loop.watch(connection.fileno(), self._on_ready)

    def send(self, message: dict[str, Any]) -> None:
        if not self.closed:
            self._unsent += json_lines.encode(message)
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._close()
            return
        self._loop.watch(self._socket.fileno(), self._on_ready, writing=bool(self._unsent))

    def _on_ready(self) -> None:
        if self._unsent:
            self._flush()
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close()
        self._reader.feed(data)
        while not self.closed and (request := self._next_request()) is not None:
            self._serve(self, request)

    def _next_request(self) -> dict[str, Any] | None:
        """None if there is none yet. A line that is no request closes the connection."""
        with contextlib.suppress(json_lines.LineTooLong):
            if (line := self._reader.next_line()) is None:
                return None
            if (request := json_lines.decode(line)) is not None:
                return request
        self._close()
        return None

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(self._socket.fileno())
            self._socket.close()
