"""The proxy's end of a connection to its own socket: JSON lines, which may bring descriptors."""

import socket
from collections.abc import Callable
from typing import Any

import msgspec

from durafold.os.json_lines import LineReader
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
        self._reader = LineReader(MOST_MESSAGE_BYTES)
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
        if not data:
            self.close()
        self._reader.feed(data)
        while not self.closed:
            try:
                if (line := self._reader.next_line()) is None:
                    return
                request = msgspec.json.decode(line, type=dict[str, Any])
            except (ValueError, RecursionError):  # The line is too long, or is no request.
                self.close()
            else:
                self._serve(self, request)
