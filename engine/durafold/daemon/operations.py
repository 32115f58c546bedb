"""What a client may ask of the owner, as commands to the machines."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
import trio

from durafold import Engine, Refused, Send
from durafold.daemon import status
from durafold.daemon.config_values import nearest
from durafold.daemon.plan import Plan, Settings
from durafold.daemon.protocol import Status
from durafold.machines.owner import model as supervisor
from durafold.machines.owner.model import KEY, owner
from durafold.machines.process import vocabulary as v
from durafold.machines.process.model import process
from durafold.system import identity, output, specs

_UP_PATIENCE = 10.0

_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class _Request(msgspec.Struct, tag_field="command", forbid_unknown_fields=True):
    pass


class StatusRequest(_Request, tag="status"):
    pass


class PingRequest(_Request, tag="ping"):
    pass


class DownRequest(_Request, tag="down"):
    pass


class UpRequest(_Request, tag="up"):
    id: _Id
    plan: Plan


class _ProcessRequest(_Request):
    name: str
    id: _Id | None = None


class StartRequest(_ProcessRequest, tag="start"):
    pass


class StopRequest(_ProcessRequest, tag="stop"):
    pass


class RestartRequest(_ProcessRequest, tag="restart"):
    pass


Request = (
    PingRequest
    | StatusRequest
    | UpRequest
    | DownRequest
    | StartRequest
    | StopRequest
    | RestartRequest
)
COMMANDS = ("ping", "status", "up", "down", "start", "stop", "restart")

_KEEP_UP = Send(owner, KEY, supervisor.KeepUp())


class Operations:
    def __init__(
        self, engine: Engine, settings: Settings, retire: Callable[[Settings], Awaitable[None]]
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._retire = retire
        self._applied: str | None = None
        # `up` and `down` name every process, so one must not add any while the other lists them.
        self._listing = trio.Lock()

    async def perform(self, request: Request, cause: str) -> Status:
        match request:
            case PingRequest():
                return {}
            case UpRequest():
                await self._up(request, cause)
            case DownRequest():
                await self.shut_down(cause)
                await self._engine.wait(owner, KEY, lambda state: state.phase == "down")
                return {}
            case StartRequest() | RestartRequest():
                return await self._start(request, cause)
            case StopRequest():
                return await self._stop(request, cause)
        engine = self._engine
        return status.describe(
            ".", engine.state(owner, KEY), engine.states(process), engine.pending_effects()
        )

    async def _up(self, request: UpRequest, cause: str) -> None:
        if request.plan.settings != self._settings:
            await self._retire(request.plan.settings)
            raise Refused("retiring", "this owner makes way for one with the new settings")
        if request.id != self._applied:
            await self.apply(request, cause)
        with trio.move_on_after(_UP_PATIENCE):
            linked = await self._engine.wait(
                owner, KEY, lambda state: state.linked or state.phase != "up"
            )
            for name, state in self._engine.states(process).items():
                if state.spec is None:
                    await self._engine.wait(process, name, lambda state: state.run is None)
                else:
                    adopted = await self._engine.wait(process, name, _adopted(linked.epoch))
                    await self._engine.wait(process, name, _start_settled(adopted))

    async def apply(self, request: UpRequest, cause: str) -> None:
        """Makes the processes those of the plan, in one commit."""
        services, realm = request.plan.services, identity.realm()
        async with self._listing:
            digests = specs.store(service.spec for service in services.values())
            sends = [_KEEP_UP]
            for name in self._engine.states(process).keys() - services.keys():
                sends.append(Send(process, name, v.Stop("removed")))
            for (name, service), digest in zip(services.items(), digests, strict=True):
                sends.append(Send(process, name, v.Declare(digest, service.policy, realm)))
            await self._engine.send_all(sends, cause=cause)
            specs.keep_only(set(digests))
            self._applied = request.id

    async def shut_down(self, cause: str) -> None:
        async with self._listing:
            stops = [Send(process, name, v.Stop("down")) for name in self._engine.states(process)]
            await self._engine.send_all(
                [Send(owner, KEY, supervisor.ShutDown()), *stops], cause=cause
            )

    async def _start(self, request: StartRequest | RestartRequest, cause: str) -> Status:
        name = request.name
        command = v.Start() if isinstance(request, StartRequest) else v.Restart()
        asked = await self._send(request, command, cause)
        state = await self._engine.wait(process, name, _start_settled(asked))
        if state.spawn_error:
            detail = output.why_not_started(".", name, state.generation)
            raise Refused("start_failed", f"{name} did not start: {detail or state.spawn_error}")
        if state.wanted != "up":
            raise Refused("start_failed", f"{name} was told to stop while it was starting")
        return status.describe_process(name, state)

    async def _stop(self, request: StopRequest, cause: str) -> Status:
        asked = await self._send(request, v.Stop(), cause)
        state = await self._engine.wait(
            process,
            request.name,
            lambda state: state.run is None or state.generation > asked.generation,
        )
        return status.describe_process(request.name, state)

    async def _send(self, request: _ProcessRequest, command: Any, cause: str) -> v.Process:
        name = request.name
        if not (name.isascii() and 0 < len(name) <= 200 and self._is_declared(name)):
            known = [key for key in self._engine.states(process) if self._is_declared(key)]
            near = nearest(name[:200], known)
            advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
            raise Refused("unknown_process", f"there is no process named {name[:200]!r}. {advice}")
        command_id = request.id and f"{type(command).__name__}:{name}:{request.id}"
        guard = [] if isinstance(command, v.Stop) else [_KEEP_UP]
        if not guard and self._engine.state(owner, KEY).phase != "up":
            return self._engine.state(process, name)  # `down` is stopping it already.
        sends = [*guard, Send(process, name, command)]
        receipts = await self._engine.send_all(sends, command_id=command_id, cause=cause)
        state: v.Process = receipts[-1].state
        return state

    def _is_declared(self, name: str) -> bool:
        return name.isprintable() and self._engine.state(process, name).spec is not None


def _adopted(epoch: int) -> Callable[[v.Process], bool]:
    """Whether no run is left that only an earlier owner has seen."""

    def adopted(state: v.Process) -> bool:
        return state.run is None or state.run.watcher is None or state.run.watcher.epoch >= epoch

    return adopted


def _start_settled(asked: v.Process) -> Callable[[v.Process], bool]:
    """Whether the generation that was running or owed in that state has started, or never will."""
    generation = asked.generation + asked.start_owed

    def settled(state: v.Process) -> bool:
        if state.wanted != "up" or state.generation > generation:
            return True
        return state.generation == generation and (state.run is None or state.run.ready)

    return settled
