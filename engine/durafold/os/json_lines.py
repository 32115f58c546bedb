"""One JSON object a line: how durafold's processes talk over their sockets.

`LineReader` does no I/O of its own, and this module imports only the standard library. So it serves
the guardian's and the proxy's readiness loops, the owner under trio, and commands that block.
"""

import json
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from durafold.os import sockets

_RECEIVE_BYTES = 1 << 16


class LineTooLong(ValueError):
    pass


def encode(message: dict[str, Any]) -> bytes:
    # Not msgspec: a path need not be UTF-8, and only the standard library can escape that.
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    """None unless the line is one JSON object."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


class LineReader:
    """Is fed bytes in any pieces, and gives lines with their newline. `most_bytes` is without."""

    def __init__(self, most_bytes: int | None = None) -> None:
        self.unread = bytearray()
        self._most_bytes = most_bytes
        self._searched = 0
        """How much of `unread` is known to have no newline, so that no byte is searched twice."""

    def feed(self, data: bytes | bytearray) -> None:
        self.unread += data

    def next_line(self) -> bytes | None:
        """None until a whole line has come. Raises `LineTooLong` without waiting for its end."""
        end = self.unread.find(b"\n", self._searched)
        self._searched = len(self.unread) if end < 0 else end
        if self._most_bytes is not None and self._searched > self._most_bytes:
            raise LineTooLong(f"a line has more than {self._most_bytes:,} bytes")
        return None if end < 0 else self._take(end + 1)

    def read(self, connection: socket.socket, timeout: float | None) -> bytes:
        """Blocks for the next line. At the stream's end it is what is left, which may be nothing.

        `timeout` is for the whole line, however slowly that comes.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while (line := self.next_line()) is None:
            if deadline is not None and (timeout := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(timeout)
            if not (data := connection.recv(_RECEIVE_BYTES)):
                return self._take(len(self.unread))
            self.feed(data)
        return line

    async def receive(self, receive_some: Callable[[], Awaitable[bytes | bytearray]]) -> bytes:
        """Like `read`, for a task."""
        while (line := self.next_line()) is None:
            if not (data := await receive_some()):
                return self._take(len(self.unread))
            self.feed(data)
        return line

    def _take(self, count: int) -> bytes:
        taken, self._searched = bytes(self.unread[:count]), 0
        del self.unread[:count]
        return taken


def ask(path: str, request: dict[str, Any], timeout: float | None) -> dict[str, Any]:
    """One request to the socket at `path`. The reply is empty if it was cut short or malformed."""
    with sockets.connect(path) as connection:
        connection.settimeout(timeout)
        connection.sendall(encode(request))
        return decode(LineReader().read(connection, timeout)) or {}
