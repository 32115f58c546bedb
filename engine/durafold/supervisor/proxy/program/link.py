"""The owner's connections to one generation of the proxy."""

import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
import trio

from durafold import AttemptFailed
from durafold.os import json_lines, sockets
from durafold.supervisor.proxy.program import socket_path
from durafold.supervisor.proxy.program.routes import Failure, Route

_POLL = 0.01
_LOST = (trio.BrokenResourceError, trio.ClosedResourceError, EOFError)


class ProxyLink:
    """Calls come after the routes that have changed, or all of them for a new process."""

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
