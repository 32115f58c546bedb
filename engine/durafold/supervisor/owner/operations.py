"""Carries out `up`, `down` and `status`, and passes other requests to their subject's folder."""

from collections.abc import Mapping
from typing import NoReturn

import msgspec
import trio

from durafold import Engine, Send
from durafold.supervisor import status
from durafold.supervisor.containment import wiring as containment
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import operations as instance_operations
from durafold.supervisor.instance import replication, requests
from durafold.supervisor.instance import wiring as instances
from durafold.supervisor.instance.model import instance
from durafold.supervisor.job import operations as jobs
from durafold.supervisor.owner.model import KEEP_UP, KEY, ShutDown, owner
from durafold.supervisor.owner.wiring import Wiring
from durafold.supervisor.process import operations as processes
from durafold.supervisor.process import roster, settling, specs
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.leftovers import Leftovers
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy import wiring as proxy
from durafold.supervisor.release.operations import Deployer
from durafold.supervisor.release.requests import DeployRequest, RollbackRequest

_SWEEP_PAUSE = 1.0
"""A sweep looks at every process and instance, so a busy second shares one."""


class Operations:
    def __init__(self, engine: Engine, wiring: Wiring) -> None:
        self._engine = engine
        self._settings = wiring.settings
        self._outputs = wiring.outputs
        self._traffic = wiring.traffic
        self._instances = wiring.instances
        self._probe_errors = wiring.probe_errors
        self._applied: str | None = None
        # `up` and `down` name every process, so one must not add any while the other lists them.
        self._listing = trio.Lock()
        self._sweep_due = trio.Event()
        wiring.instances.specs.on_drop = lambda: self._sweep_due.set()
        self._releases = Deployer(engine, self._listing)
        self._processes = processes.ProcessOperations(
            engine, self._listing, self._releases, wiring.outputs
        )
        self._jobs = jobs.JobRunner(engine, wiring.settings.jobs, self._listing, self._drop_specs)
        self.leftovers = Leftovers(
            engine, wiring.settings.jobs.keep_for, self._listing, self._drop_specs
        )

    async def perform(self, request: r.Request, cause: str) -> Status:
        engine, settings = self._engine, self._settings.containment
        if isinstance(request, requests.Request):
            return await instance_operations.perform(engine, settings, request, cause)
        if isinstance(request, processes.Request):
            return await self._processes.perform(request, cause)
        match request:
            case r.PingRequest():
                return {}
            case r.StatusRequest():
                return await self._status()
            case r.UpRequest():
                await self._up(request, cause)
                awaiting = self._releases.awaiting_deploy(request.plan)
                return await self._status() | {"awaiting_deploy": awaiting}
            case r.DownRequest():
                await self._down(request, cause)
                return {}
            case DeployRequest() | RollbackRequest():
                return await self._releases.perform(request, cause)
            case r.MeterRequest():
                return msgspec.structs.asdict(engine.commit_stats())
            case r.PreflightRequest():
                return containment.preflight(engine, settings, request.name)
            case _:
                return await self._jobs.perform(request, cause)

    async def _status(self) -> Status:
        engine = self._engine
        present, pending = engine.state(owner, KEY), engine.pending_effects()
        releases, errors = self._releases.state, self._probe_errors
        report = status.describe(".", present, self._states, pending, errors, releases)
        report["replication"] = replication.describe(engine.states(instance))
        report["instances_stranded"] = len(engine.stranded())
        return {**report, "proxy": await proxy.describe(engine)}

    @property
    def _states(self) -> Mapping[str, v.Process]:
        return self._engine.states(process)

    async def _up(self, request: r.UpRequest, cause: str) -> None:
        if request.id != self._applied:
            await self.apply(request, cause)
        with trio.move_on_after(settling.PATIENCE):
            linked = await self._engine.wait(
                owner, KEY, lambda state: state.linked or state.phase != "up"
            )
            await self._releases.settled()
            keys = self._releases.keys_of_up()
            await settling.executed(self._engine, keys, linked.epoch)
        await proxy.settle(self._engine, self._traffic)
        await self._sweep()

    async def apply(self, request: r.UpRequest, cause: str) -> None:
        """Makes the processes those of the plan, in one commit."""
        async with self._listing:
            sends = self._releases.apply(request.plan)
            sends += self._outputs.configure(request.plan.output, self._engine)
            sends += instances.declare(self._engine, request.plan.instances)
            sends += proxy.configure(self._engine, request.plan.proxy)
            await self._engine.send_all([KEEP_UP, *sends], cause=cause)
            self._applied = request.id
            self._sweep_due.set()

    async def sweep_specs(self) -> NoReturn:
        """A spec that has left the config is needed until its run has ended, and no longer."""
        while True:
            self._sweep_due = trio.Event()
            await self._sweep()
            outdated = any(it.run and it.run.spec != it.spec for it in self._states.values())
            if not (outdated or instances.are_changing(self._engine)):
                await self._releases.until_pruned_or(self._sweep_due)
            await trio.sleep(_SWEEP_PAUSE)

    async def _sweep(self) -> None:
        async with self._listing:
            self._drop_specs()

    def _drop_specs(self) -> None:
        used = roster.digests_in_use(self._states) | self._releases.digests()
        specs.keep_only(used | self._instances.digests_in_use(self._engine))

    async def _down(self, request: r.DownRequest, cause: str) -> None:
        await self.shut_down(request, cause)
        await self._engine.wait(owner, KEY, lambda state: state.phase == "down")
        await containment.finish(self._engine)
        await self._sweep()
        self._processes.require_closed(self._states)
        instances.require_replicated(self._engine)

    async def shut_down(self, request: r.DownRequest, cause: str) -> None:
        async with self._listing:
            states = {key: it for key, it in self._states.items() if not instances.owns(key)}
            stops = roster.shut_down(states, request.keep)
            stops += instances.suspend(self._engine)
            stops += self._releases.halt()
            stops += proxy.close(self._engine)
            await self._engine.send_all([Send(owner, KEY, ShutDown()), *stops], cause=cause)
