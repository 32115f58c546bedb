"""The proxy's end of a connection to its own socket: JSON lines, which may bring descriptors."""

import socket
from collections.abc import Callable
from typing import Any

import msgspec

from durafold.supervisor.proxy.program import MOST_MESSAGE_BYTES
from durafold.supervisor.proxy.program.handover import MOST_AT_ONCE
from durafold.supervisor.proxy.program.loop import PIECE, Loop

_SEND_PATIENCE = 1.0


class Peer:
    def __init__(
        self,
        loop: Loop,
        connection: socket.socket,
        serve: Callable[["Peer", dict[str, Any]], None],
        adopt: Callable[[socket.socket], None],
    ) -> None:
        self.closed = False
        self._loop = loop
        self._socket = connection
        self._serve = serve
        self._adopt = adopt
        self._received = bytearray()
        connection.setblocking(False)
        loop.watch(connection.fileno(), self._on_ready)

    def send(self, message: dict[str, Any]) -> None:
        """Answers are asked for one at a time and nearly always fit the socket's buffer."""
        if self.closed:
            return
        try:
            self._socket.settimeout(_SEND_PATIENCE)
            self._socket.sendall(msgspec.json.encode(message) + b"\n")
            self._socket.setblocking(False)
        except OSError:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(self._socket.fileno())
            self._socket.close()

    def _on_ready(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, PIECE, MOST_AT_ONCE)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            self._adopt(socket.socket(fileno=descriptor))
        self._received += data
        if not data or len(self._received) > MOST_MESSAGE_BYTES:
            self.close()
        while not self.closed and (end := self._received.find(b"\n")) >= 0:
            line = self._received[:end]
            del self._received[: end + 1]
            try:
                request = msgspec.json.decode(line, type=dict[str, Any])
            except (ValueError, RecursionError):
                self.close()
            else:
                self._serve(self, request)
