"""All generations of the proxy, as the owner reaches them."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
import trio

from durafold.os import files, pacing
from durafold.supervisor.proxy.program import ROUTES_CACHE
from durafold.supervisor.proxy.program.link import ProxyLink
from durafold.supervisor.proxy.program.routes import Failure, Route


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
