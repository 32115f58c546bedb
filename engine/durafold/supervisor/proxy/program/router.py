"""The routes in force, their backends, and the requests that wait for one."""

import errno
import os
import socket
from collections.abc import Mapping
from typing import Protocol

from durafold.os import sockets
from durafold.supervisor.proxy import listeners
from durafold.supervisor.proxy.program.loop import Loop, Stream, ignore
from durafold.supervisor.proxy.program.paths import Paths
from durafold.supervisor.proxy.program.routes import DEFAULT, Failure, Route, is_shared

SHUNNED_FOR = 0.05
"""How long a backend that has refused a connection is passed over."""

_LOCALHOST = "localhost:"
_LOOPBACK = ("127.0.0.1:", "[::1]:")


class Backend:
    """The connections to one program behind the proxy, kept for the next request."""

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


class Held(Protocol):
    def dispatch(self) -> None: ...
    def refuse(self, status: int, message: str) -> None: ...


class Lane:
    """A route, and what is live about it."""

    __slots__ = ("backends", "failure", "held", "name", "route", "turn", "used_at")

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.route = Route()
        self.backends: list[Backend] = []
        self.turn = 0
        self.failure: Failure | None = None
        self.held: dict[Held, None] = {}
        """In the order of their coming."""
        self.used_at = now

    def choose(self, now: float) -> Backend | None:
        backends = self.backends
        if len(backends) == 1:
            return backends[0] if backends[0].shunned_until <= now else None
        for _ in backends:
            self.turn = turn = (self.turn + 1) % len(backends)
            if backends[turn].shunned_until <= now:
                return backends[turn]
        return None


class Router:
    def __init__(self, loop: Loop) -> None:
        self.lanes = {DEFAULT: Lane(DEFAULT, loop.now)}
        """Until routes come, requests are held: a predecessor may be passing connections on."""
        self.paths: Paths[Lane] | None = None
        """The parts of the default route, if it has any."""
        self.wanted: set[Lane] = set()
        """Those whose held requests the owner has yet to be told of."""
        self._loop = loop
        self._holding: set[Lane] = set()
        self._served: set[Lane] = set()

    def find(self, host: str, line: bytes) -> Lane | None:
        lanes, paths = self.lanes, self.paths
        return lanes.get(host) or (paths and paths.find(host, line)) or lanes.get(DEFAULT)

    def update(self, routes: Mapping[str, Route | None], whole: bool) -> None:
        if whole:
            routes = {**dict.fromkeys(self.lanes), **routes}
        parts = default.parts if (default := routes.get(DEFAULT)) else {}
        if DEFAULT in routes:
            routes = {**dict.fromkeys(filter(is_shared, self.lanes)), **routes, **parts}
        for name, route in routes.items():
            lane = self.lanes[name] = self.lanes.get(name) or Lane(name, self._loop.now)
            if route is None:
                del self.lanes[name]
            if route != lane.route:
                self._change(lane, route or Route())
        if DEFAULT in routes:
            self.paths = Paths({name: self.lanes[name] for name in parts}) if parts else None
        for lane in list(self._holding):
            if lane.name in routes or is_shared(lane.name):  # A host may have got its own route.
                self._release(lane)

    def _change(self, lane: Lane, route: Route) -> None:
        before, lane.route = lane.route, route
        if (route.backends, route.group) != (before.backends, before.group):
            known = {it.address: it for it in lane.backends}
            lane.backends = [
                known.pop(it) if it in known else Backend(self._loop, it) for it in route.backends
            ]
            for backend in known.values():
                backend.retire()
            lane.used_at = self._loop.now
            (self._served.add if lane.backends else self._served.discard)(lane)
        if route.failure and route.failure != lane.failure:
            lane.failure = route.failure
            for request in [] if lane.backends else list(lane.held):
                request.refuse(503, route.failure.message)

    def hold(self, lane: Lane, request: Held) -> None:
        if lane.route.wake and not lane.held:
            self.wanted.add(lane)
        lane.held[request] = None
        self._holding.add(lane)

    def retry(self) -> bool:
        """Gives held requests another go at backends that refused. Returns whether any are left."""
        if not self._holding:
            return False
        for lane in list(self._holding):
            if any(it.shunned_until <= self._loop.now for it in lane.backends):
                self._release(lane)
        self._holding = {lane for lane in self._holding if lane.held}
        return any(lane.backends for lane in self._holding)

    def remind(self) -> None:
        self.wanted |= {lane for lane in self._holding if lane.route.wake and lane.held}

    def expire(self, before: float) -> None:
        for lane in self._served:
            for backend in lane.backends:
                backend.expire(before)

    def _release(self, lane: Lane) -> None:
        held, lane.held = lane.held, {}
        for request in held:
            request.dispatch()
