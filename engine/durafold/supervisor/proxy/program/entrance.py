"""How connections come into a generation, and how they leave it for the next."""

import contextlib
import errno
import resource
import socket
from collections.abc import Callable

from durafold.os import sockets
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program import socket_path
from durafold.supervisor.proxy.program.site import Connection, Site

_MOST_ACCEPTS_A_TURN = 64
_SPARE_DESCRIPTORS = 64

MOST_AT_ONCE = 200
"""The kernel takes 253 descriptors a message."""

Serve = Callable[[Site, socket.socket], Connection]


class Entrance(listeners.Keeper):
    """Accepts once it has both the listener and routes, and until it is told to leave."""

    def __init__(self, key: str, address: str, site: Site, serve: Serve) -> None:
        super().__init__(site.loop.watch, site.loop.forget, key)
        self.routed = False
        self.leaving = False
        self._own_address = address
        self._site = site
        self._serve_client = serve
        self._handover: Handover | None = None
        self._watched: int | None = None
        # A connection needs a second descriptor for its backend, and a third for its body.
        each = 3 if site.settings.collect_bodies else 2
        room = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS) // each
        self._most = min(site.settings.max_connections, room)

    def keep(self, address: str | None, listener: socket.socket | None) -> None:
        if listener and (address != self._own_address or self.leaving):
            listener.close()
            return
        self._rest()
        super().keep(address, listener)
        self.resume()

    def borrow(self) -> None:
        """Only from the guardian: two generations that asked each other would both wait."""
        with contextlib.suppress(OSError):
            if listener := listeners.borrow(self._own_address, listeners.GUARDIAN):
                self.keep(self._own_address, listener)

    def note_routes(self) -> None:
        self.routed = True
        self.resume()

    def is_open(self) -> bool:
        return self.routed and self.listener is not None

    def resume(self) -> None:
        if self._watched is None and self.routed and self.listener and self._has_room():
            self._watched = self.listener.fileno()
            self._site.loop.watch(self._watched, self._take)

    def admit(self, connection: socket.socket) -> None:
        try:
            connection.setblocking(False)
            self._serve_client(self._site, connection)
        except OSError:  # It has been reset already.
            connection.close()

    def leave(self, successor: str | None) -> None:
        """With no successor, connections are closed as they fall idle."""
        if self.is_open():
            self._take()  # If the address has changed, nobody else will.
        self.leaving = True
        self.keep(None, None)
        if self._handover and self._handover.successor != successor:
            self._handover.close()
            self._handover = None
        connections = list(self._site.connections)
        if successor is None:
            self._site.on_idle = lambda connection: connection.close()
            for connection in connections:
                if connection.activity() in ("idle", "websockets"):
                    connection.close()
        else:
            handover = self._handover = self._handover or Handover(successor)
            self._site.on_idle = lambda connection: handover.offer([connection])
            handover.offer(connections)

    def _has_room(self) -> bool:
        return len(self._site.connections) < self._most

    def _rest(self) -> None:
        """New connections wait in the kernel's queue."""
        if self._watched is not None:
            self._site.loop.forget(self._watched)
            self._watched = None

    def _take(self) -> None:
        for _ in range(_MOST_ACCEPTS_A_TURN):
            if self.listener is None or not self._has_room():
                self._rest()
                return
            try:
                self.admit(self.listener.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                if error.errno == errno.EINVAL:  # It was shut down, to free its port.
                    self.keep(None, None)
                self._rest()
                return


class Handover:
    """Passes idle connections to the next generation, so that their clients notice nothing.

    One that can't be passed on is served here as before, and offered again later.
    """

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
