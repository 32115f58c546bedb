"""Carries out the requests that name a process: start, stop, restart, signal, scale and adopt."""

from collections.abc import Callable, Iterable, Mapping

import trio

from durafold import Engine, Refused, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor import status
from durafold.supervisor.config.plan import MOST_PROCESSES
from durafold.supervisor.config.values import Mistake, stop_signal
from durafold.supervisor.containment.model import scope_of, why_blocked
from durafold.supervisor.control import requests as r
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.plan import canonical
from durafold.supervisor.output.wiring import Outputs
from durafold.supervisor.owner import up_down
from durafold.supervisor.owner.model import KEEP_AUTHORITY, KEEP_UP, KEY, owner
from durafold.supervisor.process import declaring, foreign, roster, settling
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.release.operations import Deployer

Request = (r.StartRequest | r.StopRequest | r.RestartRequest) | (
    r.SignalRequest | r.ScaleRequest | r.AdoptRequest
)


class ProcessOperations:
    def __init__(
        self, engine: Engine, listing: trio.Lock, releases: Deployer, outputs: Outputs
    ) -> None:
        """`listing` is held while specs are stored and processes are declared."""
        self._engine = engine
        self._listing = listing
        self._releases = releases
        self._outputs = outputs

    async def perform(self, request: Request, cause: str) -> Status:
        if not isinstance(request, r.AdoptRequest):
            await self._releases.reach(request)
        match request:
            case r.StartRequest() | r.RestartRequest():
                return await self._start(request, cause)
            case r.StopRequest():
                return await self._stop(request, cause)
            case r.SignalRequest():
                return await self._signal(request, cause)
            case r.ScaleRequest():
                return await self._scale(request, cause)
            case r.AdoptRequest():
                return await self._adopt(request, cause)

    @property
    def _states(self) -> Mapping[str, v.Process]:
        return self._engine.states(process)

    def _resolve(self, name: str) -> list[str]:
        try:
            return roster.resolve(self._states, name, self._releases.state.active)
        except Refused:
            host = canonical(name.rpartition("@")[2])
            if (found := self._engine.states(instance).get(host)) and found.setup:
                advice = f"use `durafold instance park {host}` or `durafold instance wake {host}`"
                raise Refused("unknown_process", f"{host} is an instance: {advice}") from None
            raise

    async def _start(self, request: r.StartRequest | r.RestartRequest, cause: str) -> Status:
        keys = self._resolve(request.name)
        self.require_closed(keys)
        if isinstance(request, r.RestartRequest):
            self._require_env_files(keys)
        command = v.Start() if isinstance(request, r.StartRequest) else v.Restart()
        asked = await self._send(request, keys, command, cause)
        refusals = []

        async def settle(key: str) -> None:
            try:
                await settling.ready(self._engine, key, asked[key])
            except Refused as refusal:
                refusals.append(refusal)

        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(settle, key)
        if refusals:
            raise refusals[0]
        return self._describe(request.name, keys)

    def _require_env_files(self, keys: list[str]) -> None:
        """Refuses to stop a running process that could not be started again."""
        states = self._states
        running = {states[key].spec: key for key in keys if states[key].run}
        for digest, key in running.items():
            if why := declaring.env_file_problem(digest):
                raise Refused("start_failed", f"{key} is left running, since {why}")

    async def _stop(self, request: r.StopRequest, cause: str) -> Status:
        keys = self._resolve(request.name)
        if self._engine.state(owner, KEY).phase == "up":
            asked = await self._send(request, keys, v.Stop(), cause)
        else:  # `down` is stopping them already.
            asked = {key: self._engine.state(process, key) for key in keys}
        for key, before in asked.items():
            await self._until(key, before, lambda run: False)
        self.require_closed(keys)
        return self._describe(request.name, keys)

    async def _signal(self, request: r.SignalRequest, cause: str) -> Status:
        try:
            command = v.Signal(stop_signal(request.signal))
        except Mistake as mistake:
            raise Refused("bad_request", f"signal: {mistake}") from None
        states = self._states
        keys = self._resolve(request.name)
        alive = [key for key in keys if (run := states[key].run) and run.child and not run.over]
        for key, asked in (await self._send(request, alive or keys, command, cause)).items():
            await self._until(key, asked, lambda run: not run.signals)
        return self._describe(request.name, keys)

    def require_closed(self, keys: Iterable[str]) -> None:
        """Refuses if a cgroup has failed to close: something of that process may be alive."""
        for key in keys:
            scope = self._engine.state(cleanup, scope_of(key))
            if any(lease.failures for lease in scope.leases) and (why := why_blocked(scope)):
                raise Refused("cleanup_pending", f"{key}: {why}")

    async def _until(self, key: str, asked: v.Process, done: Callable[[v.Run], object]) -> None:
        """Waits until the run of `asked` has ended, or is `done`."""
        await self._engine.wait(
            process, key, lambda it: not it.run or it.generation > asked.generation or done(it.run)
        )

    async def _scale(self, request: r.ScaleRequest, cause: str) -> Status:
        async with self._listing:
            name, sends = self._releases.scale(request.name, request.replicas)
            others = family.replicas(self._states)
            total = request.replicas + sum(len(keys) for it, keys in others.items() if it != name)
            if total > MOST_PROCESSES:
                raise Refused("too_many_processes", f"at most {MOST_PROCESSES:,} may run in all")
            up_down.require_descriptors(total)
            receipts = await self._engine.send_all([KEEP_UP, *sends], cause=cause)
        for send, receipt in zip(sends, receipts[1:], strict=True):
            if isinstance(send.command, v.Stop):
                await self._until(send.key, receipt.state, lambda run: False)
        keys = family.replicas(self._states).get(name, [])
        with trio.move_on_after(settling.PATIENCE):
            await settling.executed(self._engine, keys, 0)
        return {"name": request.name, "processes": status.describe_processes(self._states, keys)}

    async def _adopt(self, request: r.AdoptRequest, cause: str) -> Status:
        name, number = family.split(request.name)
        if name not in request.plan.services:
            raise Refused("unknown_process", f"the config has no process named {name[:200]!r}")
        if request.plan.services[name].policy.role != "service":
            raise Refused("bad_request", f"{name} is no service, so it can't be adopted")
        realm, given = identity.realm(), request.process.child
        child = identity.Identity(realm, given.pid, given.start_ticks)
        async with self._listing:
            states = self._states
            declare = declaring.store({name: request.plan.services[name]})[name]
            key = scaling.key_of(states, name, number, declare.policy)
            if not identity.is_running(child, realm):
                raise Refused("no_such_process", f"pid {child.pid} has ended")
            foreign.require_unsupervised(
                child,
                (
                    (other, identity.Identity(it.realm, it.pid, it.start_ticks))
                    for other, state in states.items()
                    if state.run and other != key and (it := state.run.known_child)
                ),
            )
            policy = scaling.policy_of(declare.policy, number)
            foreigner = replace(request.process, child=v.Child(*child))
            sends = [Send(process, key, v.Adopt(declare.spec, policy, foreigner))]
            if all(state.wanted == "down" for state in states.values()):
                sends += self._outputs.configure(request.plan.output, self._engine)
            receipts = await self._engine.send_all([KEEP_UP, *sends], cause=cause)
        await self._until(key, receipts[1].state, lambda run: run.child)
        return status.describe_processes(self._states, [key])[0]

    async def _send(
        self, request: r.ProcessRequest, keys: list[str], command: v.Wish, cause: str
    ) -> dict[str, v.Process]:
        command_id = request.id and f"{type(command).__name__}:{request.name}:{request.id}"
        guard = [KEEP_UP] if isinstance(command, (v.Start, v.Restart)) else [KEEP_AUTHORITY]
        sends = [*guard, *(Send(process, key, command) for key in keys)]
        receipts = await self._engine.send_all(sends, command_id=command_id, cause=cause)
        return {key: it.state for key, it in zip(keys, receipts[len(guard) :], strict=True)}

    def _describe(self, name: str, keys: list[str]) -> Status:
        rows = status.describe_processes(self._states, keys)
        return (
            rows[0] if rows[0]["name"] == family.plain(name) else {"name": name, "processes": rows}
        )
