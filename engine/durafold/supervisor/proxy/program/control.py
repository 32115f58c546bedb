"""The proxy's own socket, and the operations that the package's docstring lists."""

import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from durafold.os import sockets
from durafold.os.json_lines import LineReader
from durafold.supervisor import layout
from durafold.supervisor.proxy.program import MOST_MESSAGE_BYTES, socket_path
from durafold.supervisor.proxy.program.entrance import MOST_AT_ONCE, Entrance
from durafold.supervisor.proxy.program.loop import PIECE, Loop
from durafold.supervisor.proxy.program.routes import DEFAULT, EVERYTHING, Route
from durafold.supervisor.proxy.program.site import Site

_SEND_PATIENCE = 1.0


class Peer:
    """The proxy's end of a connection to its own socket: JSON lines, and maybe descriptors."""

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


class _Refusal(Exception):
    pass


class Control:
    def __init__(self, key: str, site: Site, entrance: Entrance) -> None:
        self._site = site
        self._entrance = entrance
        self._epoch = 0
        self._owner: Peer | None = None
        self._waker: Peer | None = None
        self._predecessors: set[Peer] = set()
        self.door = sockets.Door(socket_path(key), site.loop.watch, site.loop.forget, self._on_peer)
        self.door.open()

    def announce(self) -> None:
        """Tells the owner, if it is listening, which routes have requests waiting for a wake."""
        wanted = self._site.router.wanted
        if self._waker and not self._waker.closed:
            # With the failure that it knows of, so that news which crossed a newer one is ignored.
            names = {it.name: it.route.failure for it in wanted}
            self._waker.send({"result": names})
            self._waker = None
            wanted.clear()

    def _on_peer(self, connection: socket.socket) -> None:
        Peer(self._site.loop, connection, self._serve, self._entrance.admit)

    def _serve(self, peer: Peer, request: dict[str, Any]) -> None:
        try:
            if request["op"] == "wanted":
                self._waker = peer
            elif request["op"] == "adopt":
                self._predecessors = {it for it in self._predecessors if not it.closed} | {peer}
            else:
                peer.send({"result": self._answer(peer, request)})
        except _Refusal as refusal:
            peer.send({"error": str(refusal)})
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            peer.send({"error": f"the request is malformed: {error!r}"})

    def _answer(self, peer: Peer, request: dict[str, Any]) -> Any:
        site = self._site
        match request["op"]:
            case "hello":
                self._hello(peer, request["epoch"])
            case "counts":
                return self._counts()
            case "open":
                return sum(it.holds_up(request["group"]) for it in list(site.connections))
            case "busy":
                routes = request.get("routes", [EVERYTHING]) if request.get("last") else []
                last_of = {DEFAULT if it == EVERYTHING else it for it in routes}
                return sum(it.awaits(request["backend"], last_of) for it in list(site.connections))
            case "idle":
                lane = site.router.lanes.get(request["name"])
                if lane is None:
                    return None
                busy = any(it.lane is lane for it in site.connections)
                return 0.0 if busy else site.loop.now - lane.used_at
            case "routes" | "cut" | "leave" if peer is not self._owner:
                raise _Refusal(f"only the owner of epoch {self._epoch} is obeyed")
            case "routes":
                routes = msgspec.convert(request["routes"], dict[str, Route | None])
                site.router.update(routes, request["whole"])
                self._entrance.note_routes()
            case "cut":
                for connection in [it for it in site.connections if it.group == request["group"]]:
                    connection.cut()
            case "leave":
                self._entrance.leave(request["successor"])
                return self._counts()
            case op:
                raise _Refusal(f"there is no operation {op!r}")
        return None

    def _hello(self, peer: Peer, epoch: int) -> None:
        newest = max(self._epoch, layout.read_epoch())
        if epoch < newest:
            raise _Refusal(f"epoch {epoch} was succeeded by epoch {newest}")
        if self._owner and self._owner is not peer:
            self._owner.close()  # What it has yet to deliver is older than what will come now.
        self._epoch, self._owner = epoch, peer

    def _counts(self) -> dict[str, Any]:
        total: Counter[str] = Counter()
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for connection in self._site.connections:
            activity = connection.activity()
            total[activity] += 1
            if connection.group is not None:
                groups[connection.group][activity] += 1
        return {
            "accepting": self._entrance.is_open(),
            "predecessors": sum(not it.closed for it in self._predecessors),
            "connections": len(self._site.connections),
            **{it: total[it] for it in ("requests", "websockets", "waiting")},
            "groups": {
                name: {it: found[it] for it in ("requests", "websockets")}
                for name, found in groups.items()
            },
        }
