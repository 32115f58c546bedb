"""Carries out `up`, `down` and `status`, and passes other requests to their subject's folder."""

from functools import partial

import msgspec
import trio

from durafold import Engine, Reader, Refused, Send
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor import status
from durafold.supervisor.containment import groups as containment
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import requests
from durafold.supervisor.instance import wiring as instances
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.roster import Roster
from durafold.supervisor.instance.status import describe_replication
from durafold.supervisor.job import operations as jobs
from durafold.supervisor.one_off import requests as one_off_requests
from durafold.supervisor.one_off.leases import with_references
from durafold.supervisor.output.wiring import reroute
from durafold.supervisor.owner import housekeeping
from durafold.supervisor.owner.model import KEEP_UP, KEY, ShutDown, owner
from durafold.supervisor.owner.wiring import Wiring
from durafold.supervisor.process import operations as processes
from durafold.supervisor.process import roster, specs
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy import operations as proxy
from durafold.supervisor.proxy.requests import MaintenanceRequest
from durafold.supervisor.release import operations as releases
from durafold.supervisor.release.deployer import Deployer
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.release.requests import DeployRequest, RollbackRequest
from durafold.supervisor.schedule import status as schedule_status
from durafold.supervisor.schedule.model import schedule


class Operations:
    def __init__(self, engine: Engine, wiring: Wiring) -> None:
        self._engine = engine
        self._wiring = wiring
        self._applied: str | None = None
        self._drop_specs = partial(housekeeping.drop_unused_specs, engine)
        self._releases = Deployer(engine)
        self._jobs = jobs.JobRunner(engine, wiring.settings.jobs, self._drop_specs)
        self._instances = Roster(
            engine, wiring.traffic, wiring.settings.containment, self._drop_specs
        )

    async def perform(self, request: r.Request, cause: str) -> Status:
        try:
            return await self._perform(request, cause)
        except Refused:
            if isinstance(request, (r.UpRequest, r.AdoptRequest, DeployRequest)):
                self._drop_specs()  # It may have stored some that the log never got to name.
            raise

    async def _perform(self, request: r.Request, cause: str) -> Status:
        engine, settings = self._engine, self._wiring.settings.containment
        if isinstance(request, requests.Request):
            return await self._instances.perform(request, cause)
        if isinstance(request, processes.Request):
            return await processes.perform(engine, self._wiring.outputs, request, cause)
        if isinstance(request, one_off_requests.Request):
            from durafold.supervisor.one_off import operations as one_offs  # Few owners need it.

            return await one_offs.perform(engine, self._wiring.launcher, request, cause)
        match request:
            case r.PingRequest():
                return {}
            case r.StatusRequest():
                return await self._status()
            case r.UpRequest():
                await self._up(request, cause)
                return await self._status() | releases.unapplied(engine, request.plan)
            case r.DownRequest():
                await self._down(request, cause)
                return {}
            case DeployRequest() | RollbackRequest():
                return await self._releases.perform(request, cause)
            case MaintenanceRequest():
                from durafold.supervisor.proxy import maintenance

                return await maintenance.perform(engine, self._wiring.traffic, request, cause)
            case r.AlertTestRequest(name):
                if (alerts := self._wiring.alerts) is None:
                    raise Refused("unknown_alert", "the running config has no [alert.NAME]")
                return await alerts.try_out(name)
            case r.MeterRequest():
                return msgspec.structs.asdict(engine.commit_stats())
            case r.PreflightRequest():
                return containment.preflight(engine, settings, request.name)
            case _:
                return await self._jobs.perform(request, cause)

    async def _status(self) -> Status:
        engine = self._engine
        present, pending = engine.state(owner, KEY), engine.pending_effects()
        states, deployed = engine.states(process), engine.state(release, RELEASES)
        report = status.describe(".", present, states, deployed, pending, self._wiring.probe_errors)
        report = with_references(report, pending, partial(engine.state, cleanup))
        schedule_status.add_to(report["processes"], engine.states(schedule))
        report["replication"] = describe_replication(engine.states(instance))
        if self._wiring.alerts:
            report["alerts"] = self._wiring.alerts.describe(engine)
        report["instances_stranded"] = len(engine.stranded())
        return {**report, "proxy": await proxy.describe(engine)}

    async def _up(self, request: r.UpRequest, cause: str) -> None:
        engine = self._engine
        if request.id != self._applied:
            await self.apply(request, cause)
        with trio.move_on_after(processes.PATIENCE):
            linked = await engine.wait(
                owner, KEY, lambda state: state.linked or state.phase != "up"
            )
            await releases.settled(engine)
            await processes.executed(engine, releases.keys_of_up(engine), linked.epoch)
        await proxy.settle(engine, self._wiring.traffic)
        self._drop_specs()

    async def apply(self, request: r.UpRequest, cause: str) -> None:
        """Makes the processes those of the plan, in one commit."""
        engine, plan, alerts = self._engine, request.plan, self._wiring.alerts
        with specs.until_committed():
            declare = releases.prepare_up(engine, plan, request.only, request.for_deploy)
            route = self._wiring.outputs.store(plan.output)
            declare_instances = self._instances.prepare_up(plan.instances)
            new_proxy = proxy.configure(engine, plan.proxy) if plan.proxy.listen else None
            if alerts:
                alerts.store(plan.alerts)

            def up(reader: Reader) -> list[Send]:
                return [
                    KEEP_UP,
                    *declare(reader),
                    *reroute(reader, route),
                    *declare_instances(reader),
                    *(new_proxy or proxy.close(reader)),
                    *(alerts.declare(reader) if alerts else ()),
                ]

            await engine.read_and_send(owner, KEY, up, cause=cause)
        self._applied = request.id
        if alerts:
            await alerts.applied(engine, cause)

    async def _down(self, request: r.DownRequest, cause: str) -> None:
        engine = self._engine
        await self.shut_down(request, cause)
        await engine.wait(owner, KEY, lambda state: state.phase == "down")
        await containment.finish(engine)
        self._instances.finish()
        self._drop_specs()
        processes.require_closed(engine, engine.states(process))
        instances.require_replicated(engine)

    async def shut_down(self, request: r.DownRequest, cause: str) -> None:
        await self._engine.read_and_send(owner, KEY, partial(stop_all, request.keep), cause=cause)


def stop_all(keep: bool, reader: Reader) -> list[Send]:
    """The commit that begins `down`. It misses no process, and `KEEP_UP` admits no later one."""
    states = {
        key: state for key, state in reader.states(process).items() if not instances.owns(key)
    }
    return [
        Send(owner, KEY, ShutDown()),
        *roster.shut_down(states, keep),
        *instances.suspend(reader),
        releases.HALT,
        *proxy.close(reader),
    ]
