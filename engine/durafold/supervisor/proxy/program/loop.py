"""A readiness loop, and sockets on it that never block."""

import contextlib
import select
import socket
import struct
import time
import traceback
from collections.abc import Callable
from select import EPOLLIN, EPOLLOUT

PIECE = 1 << 16
"""The most that is read at once, and so about the most that one direction of a relay holds."""

CLIENTS_A_TURN = 64


class Loop:
    """Finishes work before it begins more: each turn takes backends first, then some clients.

    In one queue, an answer would wait behind every request. Thousands of busy clients would then
    need as many connections to the backend, and the listener would seldom get a turn.
    """

    def __init__(self) -> None:
        self.now = time.monotonic()
        self.epoll = select.epoll()
        self.clients = select.epoll()
        self.callbacks: dict[int, Callable[[int], None]] = {}
        self.epoll.register(self.clients, EPOLLIN)

    def watch(self, descriptor: int, callback: Callable[[], None], events: int = EPOLLIN) -> None:
        """The callback may find nothing to read: its number may just have been another's."""
        self.epoll.register(descriptor, events)
        self.callbacks[descriptor] = lambda events: callback()

    def forget(self, descriptor: int) -> None:
        """Before closing it: epoll would go on reporting a socket that another process shares."""
        if self.callbacks.pop(descriptor, None):
            self.epoll.unregister(descriptor)

    def turn(self, timeout: float) -> None:
        ready = self.epoll.poll(timeout)
        self.now = time.monotonic()
        callbacks = self.callbacks
        for descriptor, events in ready:
            if descriptor in callbacks:
                callbacks[descriptor](events)
        # No fewer than the others had, or backends that stream would starve the clients.
        for descriptor, events in self.clients.poll(0, max(CLIENTS_A_TURN, len(ready))):
            if descriptor in callbacks:
                callbacks[descriptor](events)


def ignore(*arguments: object) -> None:
    pass


class Stream:
    """A connection. Its callbacks are made by the loop alone, and never from within a method.

    `on_data` gets b"" once, at the end. Whoever sends is to pause its source while there is
    something `unsent`, until `on_drained`.
    """

    __slots__ = (
        *("_descriptor", "_epoll", "_events", "_loop", "broken", "ended", "on_data"),
        *("on_drained", "on_fault", "paused", "socket", "unsent", "wrote"),
    )

    def __init__(self, loop: Loop, connection: socket.socket, *, is_client: bool = False) -> None:
        self.socket = connection
        self.on_data: Callable[[bytes], None] = ignore
        self.on_drained: Callable[[], None] = ignore
        self.on_fault: Callable[[], None] = ignore
        """One of the other two has raised. That is a bug, and should cost only this connection."""
        self.unsent = b""
        self.paused = False
        self.ended = False
        """Nothing more will be read."""
        self.wrote = False
        """The kernel has taken a byte, so the peer may have it."""
        self.broken = False
        """It was reset, or refused. What is sent is dropped."""
        self._loop = loop
        self._epoll = loop.clients if is_client else loop.epoll
        self._descriptor = connection.fileno()
        self._events = 0
        self._update()

    def send(self, data: bytes) -> None:
        if self.unsent:
            self.unsent += data
            return
        try:
            sent = self.socket.send(data)
            self.wrote = True
        except BlockingIOError:
            sent = 0
        except OSError:
            self.broken = True
            return
        if sent < len(data):
            self.unsent = data[sent:]
            self._update()

    def send_later(self, data: bytes) -> None:
        """In the loop's next turn at the earliest, so that `on_drained` is sure to follow."""
        self.unsent += data
        self._update()

    def pause(self) -> None:
        self.paused = True
        self._update()

    def resume(self) -> None:
        self.paused = False
        self._update()

    def end(self) -> None:
        """Tells the peer that no more will come."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.ended, self.unsent = True, b""
        self._update()
        self.on_data = self.on_drained = self.on_fault = ignore
        self.socket.close()

    def reset(self) -> None:
        """Closes so that the peer can't take what it got for all there was."""
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def _update(self) -> None:
        events = (0 if self.paused or self.ended else EPOLLIN) | (EPOLLOUT if self.unsent else 0)
        if events == self._events:
            return
        if not events:  # A hang-up can't be masked, and would be reported without end.
            self._epoll.unregister(self._descriptor)
            del self._loop.callbacks[self._descriptor]
        elif self._events:
            self._epoll.modify(self._descriptor, events)
        else:
            self._epoll.register(self._descriptor, events)
            self._loop.callbacks[self._descriptor] = self._on_ready
        self._events = events

    def _on_ready(self, events: int) -> None:
        try:
            if self.unsent and events != EPOLLIN:
                self._flush()
            if events == EPOLLOUT or not self._events & EPOLLIN:
                return
            try:
                data = self.socket.recv(PIECE)
            except BlockingIOError:
                return
            except OSError:
                data, self.broken = b"", True
            if not data:
                self.ended = True
                self._update()
            self.on_data(data)
        except Exception:
            traceback.print_exc()
            self.on_fault()
            self.close()

    def _flush(self) -> None:
        data, self.unsent = self.unsent, b""
        self.send(data)
        if not self.unsent:
            self._update()
            self.on_drained()
