"""All generations of the proxy, as the owner reaches them."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

import msgspec
import trio

from durafold import AttemptFailed
from durafold.os import files, json_lines, pacing, sockets
from durafold.supervisor.proxy.program import ROUTES_CACHE, socket_path
from durafold.supervisor.proxy.program.routes import Failure, Route

_POLL = 0.01
_LOST = (trio.BrokenResourceError, trio.ClosedResourceError, EOFError)


class ProxyLink:
    """The owner's connections to one generation of the proxy.

    Calls come after the routes that have changed, or all of them for a new process.
    """

    def __init__(self, key: str, epoch: int, routes: Mapping[str, Route]) -> None:
        self._changed: set[str] = set()
        self._news = trio.Event()
        self._key = key
        self._epoch = epoch
        self._routes = routes
        self._stream: trio.SocketStream | None = None
        self._turn = trio.Lock()

    def note(self, changed: set[str]) -> None:
        self._changed |= changed
        self._news.set()

    async def keep_current(self) -> NoReturn:
        while True:
            self._news = trio.Event()
            await self.call(None)
            await self._news.wait()

    async def call(self, op: str | None, **arguments: Any) -> Any:
        """None if the generation is not running. With no `op`, only routes are sent."""
        async with self._turn:
            while True:
                stream, self._stream = self._stream, None
                fresh = stream is None
                if (stream := stream or await self._dial()) is None:
                    return None
                try:
                    if fresh:
                        await _ask(stream, "hello", epoch=self._epoch)
                    if fresh or self._changed:
                        names, self._changed = self._routes if fresh else self._changed, set()
                        routes = {name: self._routes.get(name) for name in names}
                        await _ask(stream, "routes", routes=routes, whole=fresh)
                    result = await _ask(stream, op, **arguments) if op else None
                    self._stream = stream
                    return result
                except _LOST:
                    await trio.sleep(_POLL)
                finally:
                    if self._stream is None:  # A call that was cancelled has left it in disorder.
                        stream.socket.close()

    async def wanted(self) -> dict[str, Failure | None] | None:
        """Waits for held requests that ask for a wake. None once the process is not there."""
        if (stream := await self._dial()) is None:
            return None
        with stream.socket, contextlib.suppress(*_LOST):
            await self.call("counts")  # So that a process that has just started has its routes.
            return msgspec.convert(await _ask(stream, "wanted"), dict[str, Failure | None])
        return None

    def close(self) -> None:
        if self._stream:
            self._stream.socket.close()
            self._stream = None

    async def _dial(self) -> trio.SocketStream | None:
        while True:
            try:
                raw = sockets.connect(socket_path(self._key))
            except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
                return None
            except BlockingIOError:
                await trio.sleep(_POLL)
            else:
                return trio.SocketStream(trio.socket.from_stdlib_socket(raw))


async def _ask(stream: trio.SocketStream, op: str, **arguments: Any) -> Any:
    await stream.send_all(msgspec.json.encode({"op": op, **arguments}) + b"\n")
    line = await json_lines.LineReader().receive(stream.receive_some)
    if not line.endswith(b"\n"):
        raise EOFError
    answer = msgspec.json.decode(line)
    if "error" in answer:
        raise AttemptFailed(f"the proxy refused {op!r}: {answer['error']}")
    return answer["result"]


def pauses(longest: float = 0.25) -> Iterator[float]:
    """The pace at which a proxy is asked again."""
    return pacing.pauses(0.005, longest, factor=1.5)


class Fleet:
    def __init__(self, epoch: int) -> None:
        self.routes: dict[str, Route] = {}
        self._epoch = epoch
        self._links: dict[str, ProxyLink] = {}
        self._cached = False

    def change(self, routes: Mapping[str, Route | None]) -> None:
        """The routes are cached at once, for a generation that can't be reached yet."""
        changed = {name for name, route in routes.items() if route != self.routes.get(name)}
        for name in changed:
            if route := routes[name]:
                self.routes[name] = route
            else:
                del self.routes[name]
        if changed or not self._cached:
            self._cache()
            for link in self._links.values():
                link.note(changed)

    def _cache(self) -> None:
        try:
            files.write_file(ROUTES_CACHE, msgspec.json.encode(self.routes))
            self._cached = True
        except OSError:  # A full disk should not stop a switch, nor leave routes that are wrong.
            self._cached = False
            with contextlib.suppress(OSError):
                os.unlink(ROUTES_CACHE)

    def link(self, key: str) -> ProxyLink:
        if key not in self._links:
            self._links[key] = ProxyLink(key, self._epoch, self.routes)
        return self._links[key]

    async def ask(self, keys: Collection[str], op: str | None, **arguments: Any) -> list[Any]:
        """The answers of those that are running. One that is stuck does not delay the others."""
        answers = []

        async def ask(key: str) -> None:
            if (answer := await self.link(key).call(op, **arguments)) is not None:
                answers.append(answer)

        try:
            async with trio.open_nursery() as nursery:
                for key in keys:
                    nursery.start_soon(ask, key)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return answers

    async def accepting(self, key: str) -> None:
        for pause in pauses(0.05):
            if (counts := await self.link(key).call("counts")) and counts["accepting"]:
                return
            await trio.sleep(pause)

    async def emptied(self, key: str, successor: str) -> None:
        """Has it pass its connections on, and returns when it has none."""
        empty = 0
        for pause in pauses(1.0):
            counts = await self.link(key).call("leave", successor=successor)
            # Twice, since a connection may have been on its way from a predecessor.
            busy = counts and (counts["connections"] or counts["predecessors"])
            if (empty := 0 if busy else empty + 1) == 2:
                self.link(key).close()
                return
            await trio.sleep(pause)

    async def wanted(self, key: str) -> dict[str, Failure | None]:
        """Waits until it holds requests that ask for a wake. Each new process gets its routes."""
        waits = pauses(0.1)
        while (names := await self.link(key).wanted()) is None:
            await trio.sleep(next(waits))
        return names
