"""The owner machine's handlers."""

from typing import Protocol

from durafold import Attempt, Engine, Handler, Retry
from durafold.machines.owner import model
from durafold.machines.process.model import process

_RETRY = Retry(max_delay=2.0)


class World(Protocol):
    """All that the handlers can do. `durafold.system.link.GuardianLink` is the real one."""

    async def establish(self) -> int: ...
    async def wait_lost(self) -> None: ...
    async def dismiss(self) -> None: ...


def handlers(world: World) -> list[Handler]:
    async def link(effect: model.LinkGuardian, attempt: Attempt) -> model.NoteGuardian:
        return model.NoteGuardian(effect.epoch, await world.establish())

    async def watch(effect: model.WatchGuardian, attempt: Attempt) -> model.NoteGuardianLost:
        await world.wait_lost()
        return model.NoteGuardianLost(effect.epoch)

    async def await_processes(
        effect: model.AwaitProcesses, attempt: Attempt, engine: Engine
    ) -> model.NoteProcessesStopped:
        for name in engine.states(process):
            await engine.wait(process, name, lambda state: state.run is None)
        return model.NoteProcessesStopped(effect.epoch)

    async def dismiss(
        effect: model.DismissGuardian, attempt: Attempt
    ) -> model.NoteGuardianDismissed:
        await world.dismiss()
        return model.NoteGuardianDismissed(effect.epoch)

    return [Handler(function, retry=_RETRY) for function in (link, watch, await_processes, dismiss)]
