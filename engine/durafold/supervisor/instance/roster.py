"""Which instances an owner has: those of the config, and those that are added at run time."""

from collections.abc import Callable

import trio

from durafold import Engine, Reader, Refused, Send, replace
from durafold.supervisor.containment.config import Containment
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import operations, shared, wiring
from durafold.supervisor.instance import requests as r
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.operations import HostedInstance
from durafold.supervisor.instance.plan import MOST_INSTANCES, InstancesPlan, canonical
from durafold.supervisor.instance.replicas import address
from durafold.supervisor.instance.replicas.local import Home
from durafold.supervisor.instance.state import Instance, Setup
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import specs
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.proxy import status as proxy_status
from durafold.supervisor.proxy.traffic import Traffic
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release


class Roster:
    def __init__(
        self, engine: Engine, traffic: Traffic, settings: Containment, sweep: Callable[[], None]
    ) -> None:
        """`sweep` removes the specs that are not in use."""
        self._engine, self._traffic, self._settings, self._sweep = engine, traffic, settings, sweep
        self._adding = trio.Lock()
        self._at_most = MOST_INSTANCES
        """There are no more instances than this. They are counted only when it is the limit."""

    def prepare_up(self, plan: InstancesPlan) -> Callable[[Reader], list[Send]]:
        """Within `specs.until_committed`. The result makes the instances those of the config."""
        again = self._store_again(plan) if shared.is_marked(".") else {}
        setups = wiring.store(plan)
        shared.keep(plan)

        def declare(reader: Reader) -> list[Send]:
            self._at_most = MOST_INSTANCES
            sends = wiring.declare(reader, plan, setups)
            for host, state in reader.states(instance).items():
                if state.setup and state.setup.added and host not in setups:
                    new = again.get(host, state.setup)  # A request may have changed it since.
                    is_same = new.added == state.setup.added
                    sends.append(Send(instance, host, v.Declare(new if is_same else state.setup)))
            return sends

        return declare

    def _store_again(self, plan: InstancesPlan) -> dict[str, Setup]:
        """The setups of those that were added, under this config."""
        from durafold.supervisor.instance import added  # It imports the config's readers.

        before = added.setups_of(self._engine.states(instance))
        plans = added.plans(plan, before, ".")
        # With a broken env file it could not start again, so it stays as it is.
        sound = {host: it for host, it in plans.items() if not it.spec.has_broken_env_file}
        tools = plan.tools or shared.find_tools()
        return {
            host: replace(setup, added=before[host].added, tools=_tools(setup, before[host], tools))
            for host, setup in wiring.store(InstancesPlan(sound, tools)).items()
        }

    def finish(self) -> None:
        """The supervisor is down."""
        shared.drop()

    async def perform(self, request: r.Request, cause: str) -> Status:
        if isinstance(request, r.AddRequest):
            return await self._add(request, cause)
        if isinstance(request, r.RemoveRequest):
            return await self._remove(request, cause)
        return await operations.perform(self._engine, self._settings, request, cause)

    async def _add(self, request: r.AddRequest, cause: str) -> Status:
        from durafold.supervisor.config.obstacles import obstacles
        from durafold.supervisor.instance import added

        engine, host, table = self._engine, canonical(request.host), added.as_spec(request.settings)
        if (last := shared.load()).shared is None:
            raise Refused("not_up", "no config is in force: run `durafold up`, and add it again")
        config = added.check(last.shared, {request.host: request.settings}, "all")
        plan = replace(config.plan.instances, tools=last.tools or config.plan.instances.tools)
        async with self._adding:
            before = engine.state(instance, host).setup
            live = proxy_status.routes(engine.state(release, RELEASES)).values()
            if before is None and any(it.partition("/")[0] == host for own in live for it in own):
                raise added.routed(host)
            if before is None and not self._take_room():
                raise Refused("too_many_instances", added.TOO_MANY)
            shared.mark()
            try:
                with specs.until_committed():
                    setup = replace(wiring.store(plan)[host], added=specs.store([table])[0])
                    if before and before.added == setup.added:  # A repeat moves no data.
                        setup = replace(setup, store=before.store, tools=before.tools)
                    sends = [KEEP_UP, Send(instance, host, v.Add(setup, request.replace))]
                    command_id = request.id and f"add:{request.id}"
                    receipts = await engine.send_all(sends, command_id=command_id, cause=cause)
            except Refused:
                self._sweep()
                raise
        if receipts[-1].duplicate:
            self._sweep()
        await self._traffic.in_force(host)
        warnings = [it for it in config.warnings if _still_holds(it, plan.tools)]
        warnings += obstacles(config.plan)
        return HostedInstance(engine, host, cause).describe() | {"warnings": warnings}

    def _take_room(self) -> bool:
        if self._at_most >= MOST_INSTANCES:
            self._at_most = sum(bool(it.setup) for it in self._engine.states(instance).values())
        self._at_most += 1
        return self._at_most <= MOST_INSTANCES

    async def _remove(self, request: r.RemoveRequest, cause: str) -> Status:
        hosted = HostedInstance(self._engine, canonical(request.host), cause)
        host, command_id = hosted.host, request.id and f"remove:{request.id}"
        await hosted.send(v.BeginRemoval(request.force), command_id=command_id)
        asked = hosted.state

        def has_failed(now: Instance) -> bool:
            """With no cycle, the last one has failed and the next is some time off."""
            return now.stint is None or now.failed_at != asked.failed_at

        state = await hosted.until(
            lambda now: has_failed(now) if now.removing else now.setup or not now.stint
        )
        if state.removing:  # The cycle that has failed may yet leave nothing to replicate.
            state = await hosted.until(lambda now: _is_over(now, state))
        await self._traffic.in_force(host)
        if state.removing:
            why = state.failure.message if state.failure else "the supervisor is going down"
            raise Refused(
                "not_replicated",
                f"{host} is stopped and has no route, but stays until its replica has its last "
                f"writes. durafold keeps trying, and --force keeps only the local copy: {why}",
            )
        if state.setup:
            raise Refused("removal_cancelled", f"{host} has been added again")
        home = Home(host)
        local = home.database if home.has_database() else None
        return {"host": host, "state": "removed", "txid": state.txid, "database": local}


def _is_over(now: Instance, then: Instance) -> bool:
    """Whether the cycle that it `then` had has ended, and with it its processes."""
    return not (now.stint and then.stint and now.stint.id == then.stint.id)


def _tools(new: Setup, old: Setup, found: Spec) -> str | None:
    """An `up` in a shell without Litestream or the keys takes neither away."""
    lacks_keys = (new.store or "").startswith(address.SCHEME) and not found.env
    return old.tools if lacks_keys or not found.argv else new.tools


def _still_holds(warning: str, tools: Spec | None) -> bool:
    """The reader looks for Litestream and the keys in this process, and `up` may have had them."""
    if warning == address.NO_LITESTREAM:
        return not (tools and tools.argv)
    return warning != address.NO_KEYS or not (tools and tools.env)
