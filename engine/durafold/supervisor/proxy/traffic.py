"""Routes as a projection of the log, and what other machines' handlers may wait for."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

import trio

from durafold import Engine, Refused, replace
from durafold.supervisor.proxy.model import ALL, KEY, Maintenance, proxy
from durafold.supervisor.proxy.program.fleet import Fleet, pauses
from durafold.supervisor.proxy.program.holding import Holding
from durafold.supervisor.proxy.program.routes import DEFAULT, EVERYTHING, Answer, Failure, Route


class Source(NamedTuple):
    """How some routes follow from the states of some machines."""

    names: Callable[[Engine], Iterable[str]]
    route: Callable[[Engine, str], Route | None]
    touches: Callable[[str, str], str | None]
    """From the machine and the key of an event, the name of the route that it may have changed."""
    wake: Callable[[Engine, str], Awaitable[None]] | None = None
    """Called again and again for as long as a request is held for a route that has `wake`."""


class Traffic:
    def __init__(self, epoch: Callable[[], Awaitable[int]]) -> None:
        """`epoch` returns once this owner has taken charge."""
        self._epoch = epoch
        self._sources: list[Source] = []
        self._engine: Engine | None = None
        self._begun = trio.Event()
        self._fleet: Fleet | None = None
        self._holding: Holding | None = None

    def add(self, source: Source) -> None:
        self._sources.append(source)

    def begin(self, engine: Engine) -> None:
        self._engine = engine
        self._begun.set()

    # For other machines. Without a proxy there is nothing to wait for.

    async def in_force(self, name: str) -> None:
        """Until every generation, present or future, obeys what the log says now of the route."""
        await self._ask([name], None)

    async def all_in_force(self) -> None:
        await self._begun.wait()
        await self._ask(self._all_routes(), None)

    async def drained(self, group: str) -> None:
        for pause in pauses():
            if not any(await self._ask(self._feeding(group), "open", group=group)):
                return
            await trio.sleep(pause)

    async def cut(self, group: str) -> None:
        await self._ask(self._feeding(group), "cut", group=group)

    async def idle(self, name: str, seconds: float) -> None:
        """Until the route has had no request or WebSocket for that long, and no sooner."""
        left = seconds
        while left > 0:
            await trio.sleep(max(left, 0.01))
            left = seconds - min(await self._ask([name], "idle", name=name), default=seconds)

    # For the proxy machine.

    async def fleet(self) -> Fleet:
        if self._fleet is None:
            epoch = await self._epoch()
            await self._begun.wait()
            if self._fleet is None:
                fleet = Fleet(epoch)
                fleet.change(self._all_routes())
                self._fleet = fleet
        return self._fleet

    async def holding(self) -> Holding:
        if self._holding is None:
            epoch = await self._epoch()
            self._holding = self._holding or Holding(epoch)
        return self._holding

    async def follow(self, engine: Engine) -> None:
        """Keeps the routes in line with the log."""
        fleet, touched = await self.fleet(), set[str]()
        newest = engine.seq
        fleet.change({**dict.fromkeys(fleet.routes), **self._all_routes()})
        async for record in engine.subscribe(newest):
            if record.machine == proxy.name:  # Maintenance may have begun or ended.
                touched |= {DEFAULT, *fleet.routes}
            for source in self._sources:
                if name := source.touches(record.machine, record.key):
                    touched.add(name)
            if record.seq >= newest:  # A commit that changes a thousand routes is one change.
                newest = engine.seq
                fleet.change({name: self._look_up(name)[1] for name in touched})
                touched.clear()

    async def wake(self, engine: Engine, wanted: Mapping[str, Failure | None]) -> None:
        async def wake(name: str) -> None:
            source, route = self._look_up(name)
            # After a newer failure, the requests that asked are about to be answered.
            if source and source.wake and route and route.wake and route.failure == wanted[name]:
                with contextlib.suppress(Refused):
                    await source.wake(engine, name)

        async with trio.open_nursery() as nursery:
            for name in wanted:
                nursery.start_soon(wake, name)

    async def _ask(self, names: Iterable[str], op: str | None, **arguments: Any) -> list[Any]:
        """Asks every generation, after telling it what the log says of these routes."""
        await self._begun.wait()
        assert self._engine
        if not self._engine.state(proxy, KEY).keys:
            return []
        fleet = await self.fleet()
        fleet.change({name: self._look_up(name)[1] for name in names})
        return await fleet.ask(self._engine.state(proxy, KEY).keys, op, **arguments)

    def _feeding(self, group: str) -> list[str]:
        routes = self._fleet.routes if self._fleet else {}
        return [name for name, route in routes.items() if route.group == group]

    def _look_up(self, name: str) -> tuple[Source | None, Route | None]:
        assert self._engine
        closed = self._engine.state(proxy, KEY).maintenance
        for source in self._sources:
            if route := source.route(self._engine, name):
                return source, _with_maintenance(route, name, closed) if closed else route
        is_answered = name == DEFAULT and ALL in closed  # Even before the first release.
        return None, _with_maintenance(Route(), name, closed) if is_answered else None

    def _all_routes(self) -> dict[str, Route | None]:
        engine = self._engine
        assert engine
        return {name: self._look_up(name)[1] for it in self._sources for name in it.names(engine)}


def _with_maintenance(route: Route, name: str, closed: Mapping[str, Maintenance]) -> Route:
    """It keeps its backends, for the requests that are in flight."""
    parts, orphans = route.parts, {}
    if name == DEFAULT:  # A deploy that renames or drops a process must not open its site.
        present = {it.process for it in (route, *parts.values())}
        orphans = {key: it for who, it in closed.items() if who not in present for key in it.routes}
        parts = dict.fromkeys(orphans.keys() - {EVERYTHING}, Route(group=route.group)) | parts

    def close(route: Route, name: str, key: str) -> Route:
        if not (found := closed.get(route.process or name) or orphans.get(key) or closed.get(ALL)):
            return route
        answer = Answer(503, "this site is down for maintenance", found.retry_after, found.page)
        return replace(route, answer=answer)

    parts = {key: close(it, key, key) for key, it in parts.items()}
    return replace(close(route, name, EVERYTHING), parts=parts)
