"""Passes idle connections to the next generation, so that their clients notice nothing."""

import socket

from durafold.os import sockets
from durafold.supervisor.proxy.program import socket_path
from durafold.supervisor.proxy.program.site import Connection

MOST_AT_ONCE = 200
"""The kernel takes 253 descriptors a message."""


class Handover:
    """A connection that can't be passed on is served here as before, and offered again later."""

    def __init__(self, successor: str) -> None:
        self.successor = successor
        self._channel: socket.socket | None = None

    def offer(self, connections: list[Connection]) -> None:
        idle = [(it, found.fileno()) for it in connections if (found := it.between_requests())]
        for start in range(0, len(idle), MOST_AT_ONCE):
            batch = idle[start : start + MOST_AT_ONCE]
            try:
                self._channel = self._channel or sockets.connect(socket_path(self.successor))
                socket.send_fds(self._channel, [b'{"op":"adopt"}\n'], [it for _, it in batch])
            except BlockingIOError:
                return
            except OSError:
                self.close()
                return
            for connection, _ in batch:
                connection.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None
