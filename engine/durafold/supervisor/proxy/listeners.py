"""The proxy's listening socket, of which guardian, owner and proxy each hold a descriptor.

An address is "HOST:PORT" or "unix:PATH", as in the config, and names the socket: that of port 0
stays "HOST:0". Guardian and proxies each have a `Keeper`, which answers one message a connection:

    {"keep": ADDRESS, "epoch": N}    with a descriptor; without one, it lets go of what it has
    {"lend": ADDRESS}                the answer comes with the descriptor, if the keeper has it

Only the standard library is used, for the guardian's sake.
"""

import contextlib
import errno
import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from durafold.os import sockets
from durafold.supervisor import layout

UNIX = "unix:"
GUARDIAN = "guardian"

_KEEPERS = f"{layout.RUN}/listeners"
_MOST_MESSAGE_BYTES = 1 << 15
_PATIENCE = 5.0
_DYING_HOLDER_PATIENCE = 0.5
BACKLOG = 65_535  # The kernel lowers it to net.core.somaxconn.


class Keeper:
    """Holds one listener, and passes it to whoever asks."""

    def __init__(
        self,
        watch: Callable[[int, Callable[[], None]], None],
        forget: Callable[[int], None],
        name: str = GUARDIAN,
    ) -> None:
        self.address: str | None = None
        self.listener: socket.socket | None = None
        self._watch = watch
        self._forget = forget
        self._epoch = 0
        self.door = sockets.Door(_path(name), watch, forget, self._on_peer)
        self.door.tend()

    def keep(self, address: str | None, listener: socket.socket | None) -> None:
        if self.listener:
            self.listener.close()
        self.address, self.listener = address, listener

    def close(self) -> None:
        self.keep(None, None)
        self.door.close()

    def _on_peer(self, peer: socket.socket) -> None:
        peer.setblocking(False)
        self._watch(peer.fileno(), lambda: self._serve(peer))

    def _serve(self, peer: socket.socket) -> None:
        """The peer hangs up first, so that one which stays learns of the keeper's death."""
        try:
            request, given = _receive(peer)
            lent = None
            if "lend" in request:
                lent = self.listener if request["lend"] == self.address else None
            elif request["epoch"] >= max(self._epoch, layout.read_epoch()):
                self._epoch = request["epoch"]
                self.keep(request["keep"], given)
            elif given:
                given.close()
            _send(peer, {}, lent)
        except BlockingIOError:
            pass
        except (OSError, KeyError, TypeError):
            self._forget(peer.fileno())
            peer.close()


def deposit(
    keeper: str, address: str | None, listener: socket.socket | None, epoch: int
) -> socket.socket:
    """Returns a connection that becomes readable when the keeper has gone."""
    with contextlib.ExitStack() as on_failure:
        peer = on_failure.enter_context(_dial(_path(keeper)))
        _send(peer, {"keep": address, "epoch": epoch}, listener)
        _receive(peer)
        on_failure.pop_all()
    return peer


def borrow(address: str, keeper: str | None = None) -> socket.socket | None:
    """From that keeper, or any. TimeoutError means that one which is stuck may have it."""
    stuck = None
    with contextlib.suppress(FileNotFoundError):
        present = sorted(it.removesuffix(".sock") for it in os.listdir(_KEEPERS))
        for name in [keeper] if keeper else present:
            try:
                with _dial(_path(name)) as peer:
                    _send(peer, {"lend": address}, None)
                    listener = _receive(peer)[1]
            except TimeoutError:
                stuck = name
            except OSError:
                pass
            else:
                if listener and is_listening(listener):
                    return listener
                if listener:
                    listener.close()
    if stuck:
        raise TimeoutError(errno.ETIMEDOUT, f"{stuck} may have the socket, and does not answer")
    return None


def bind(address: str, mode: int, previous_port: int | None) -> socket.socket:
    """Port 0 becomes `previous_port` again, unless another program has taken that."""
    if address.startswith(UNIX):
        return sockets.Listener(address.removeprefix(UNIX), mode).socket
    host, port = split(address)
    deadline = time.monotonic() + _DYING_HOLDER_PATIENCE
    while True:
        try:
            return _bind_tcp(host, port or previous_port or 0)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or (port and time.monotonic() > deadline):
                raise
        if time.monotonic() > deadline and not port:
            return _bind_tcp(host, 0)
        time.sleep(0.02)


def _bind_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as on_failure:
        listener = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        on_failure.enter_context(listener)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Accepted connections inherit these.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, port))
        listener.listen(BACKLOG)
        on_failure.pop_all()
    return listener


def tidy(address: str) -> None:
    """Removes the file of a Unix socket that nobody holds any more."""
    if address.startswith(UNIX):
        with contextlib.suppress(OSError):
            sockets.remove_if_dead(address.removeprefix(UNIX))


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def port_of(listener: socket.socket) -> int | None:
    return None if listener.family == socket.AF_UNIX else int(listener.getsockname()[1])


def is_listening(listener: socket.socket) -> bool:
    return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _path(keeper: str) -> str:
    return f"{_KEEPERS}/{keeper}.sock"


def _dial(path: str) -> socket.socket:
    peer = sockets.connect(path)
    peer.settimeout(_PATIENCE)
    return peer


def _send(peer: socket.socket, message: object, listener: socket.socket | None) -> None:
    socket.send_fds(peer, [json.dumps(message).encode()], [listener.fileno()] if listener else [])


def _receive(peer: socket.socket) -> tuple[Any, socket.socket | None]:
    data, descriptors, _, _ = socket.recv_fds(peer, _MOST_MESSAGE_BYTES, 1)
    listener = None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        listener = socket.socket(fileno=descriptor)
        listener.setblocking(False)  # Or a `dup` of it would make it block, for every holder.
    try:
        return json.loads(data), listener
    except ValueError:
        if listener:
            listener.close()
        raise ConnectionResetError(errno.ECONNRESET, "the peer has gone") from None
