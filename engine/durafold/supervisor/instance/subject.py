"""The instance that a request is about."""

from collections.abc import Callable

import trio

from durafold import Engine, Refused, Send
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import status as instance_status
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.reactions import stuck as stuck_in
from durafold.supervisor.instance.state import APP_PREFIX, LITESTREAM_PREFIX, Instance
from durafold.supervisor.owner.model import KEY, KeepUp, owner
from durafold.supervisor.process.model import process
from durafold.supervisor.spelling import nearest


class Subject:
    def __init__(self, engine: Engine, host: str, cause: str) -> None:
        self.engine, self.host, self._cause = engine, host, cause
        known = engine.states(instance)
        if host not in known:
            hosts = [it for it, state in known.items() if state.setup]
            longer = (it for it in hosts if it.startswith(f"{host}."))
            near = next(longer, None) or nearest(host, hosts)
            advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
            raise Refused("unknown_instance", f"there is no instance {host!r}. {advice}")

    @property
    def state(self) -> Instance:
        return self.engine.state(instance, self.host)

    async def send(self, *commands: v.InstanceCommand, command_id: str | None = None) -> Instance:
        sends = [Send(owner, KEY, KeepUp()), *(Send(instance, self.host, it) for it in commands)]
        receipts = await self.engine.send_all(sends, command_id=command_id, cause=self._cause)
        state: Instance = receipts[-1].state
        return state

    async def until(self, done: Callable[[Instance], object]) -> Instance:
        """Refuses rather than wait for a cgroup that has failed to close, which may be for good."""
        engine, host = self.engine, self.host
        if done(state := self.state):
            return state
        reached = stuck = None

        async def give_up_at(key: str) -> None:
            nonlocal stuck
            name = scope_of(key)
            scope = await engine.wait(cleanup, name, lambda it: stuck_in(host, {name: it}))
            stuck = stuck_in(host, {name: scope})
            nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                for prefix in (APP_PREFIX, LITESTREAM_PREFIX):
                    nursery.start_soon(give_up_at, prefix + host)
                reached = await engine.wait(instance, host, done)
                nursery.cancel_scope.cancel()
        except ExceptionGroup as group:  # The engine has closed, which each of them was told.
            raise group.exceptions[0] from None
        if reached is not None:
            return reached
        assert stuck is not None
        raise Refused(stuck.code, stuck.message)

    def describe(self) -> Status:
        engine, host = self.engine, self.host
        pending = engine.pending_effects(instance, host)
        others = engine.states(process), engine.states(cleanup)
        found = instance_status.describe(".", {host: self.state}, *others, pending)
        row: Status = next(iter(found["instances"]), {"host": host, "state": "removed"})
        return row
