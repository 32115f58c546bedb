"""Connections to the programs behind the proxy, kept for the next request."""

import errno
import os
import socket

from durafold.os import sockets
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program.loop import Loop, Stream, ignore

SHUNNED_FOR = 0.05
"""How long a backend that has refused a connection is passed over."""

_LOCALHOST = "localhost:"
_LOOPBACK = ("127.0.0.1:", "[::1]:")


class Backend:
    def __init__(self, loop: Loop, address: str) -> None:
        self.address = address
        self.shunned_until = 0.0
        self._loop = loop
        self._places = [address]
        """The first is dialled, until it refuses."""
        if address.startswith(_LOCALHOST):  # A server that binds that name may get either.
            self._places = [it + address.removeprefix(_LOCALHOST) for it in _LOOPBACK]
        self._idle: dict[Stream, float] = {}
        self._wanted = True

    def reuse(self, careful: bool) -> Stream | None:
        """The connection that was used last. It's worth being `careful` if there's no retry."""
        while self._idle:
            stream = self._idle.popitem()[0]
            if not careful or _is_quiet(stream.socket):
                stream.wrote = False
                return stream
            stream.close()
        return None

    def connect(self) -> Stream | None:
        """The connection may still be under way, and end before anything was written."""
        try:
            return Stream(self._loop, _dial(self._places[0]))
        except OSError:
            self.shun()
            return None

    def shun(self) -> None:
        if self.shunned_until <= self._loop.now:
            self._places.reverse()
        self.shunned_until = self._loop.now + SHUNNED_FOR

    def keep(self, stream: Stream) -> None:
        if not self._wanted:
            stream.close()
            return
        self._idle[stream] = self._loop.now
        stream.on_data = lambda data: self._drop(stream)
        stream.on_drained = stream.on_fault = ignore
        if stream.paused:
            stream.resume()

    def expire(self, before: float) -> None:
        """Closes what has been idle since `before`."""
        for stream in [it for it, since in self._idle.items() if since <= before]:
            self._drop(stream)

    def retire(self) -> None:
        self._wanted = False
        self.expire(float("inf"))

    def _drop(self, stream: Stream) -> None:
        del self._idle[stream]
        stream.close()


def _is_quiet(connection: socket.socket) -> bool:
    """Whether the peer has neither closed it nor sent what nobody asked for."""
    try:
        connection.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _dial(address: str) -> socket.socket:
    if address.startswith(listeners.UNIX):
        return sockets.connect(address.removeprefix(listeners.UNIX))
    host, port = listeners.split(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    code = connection.connect_ex((host, port))
    # If nothing listens on a port that the kernel also hands out, a socket may reach itself.
    if code in (0, errno.EINPROGRESS) and connection.getsockname()[:2] != (host, port):
        return connection
    connection.close()
    raise OSError(code, os.strerror(code))
