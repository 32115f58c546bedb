"""The owner machine's handlers."""

import os
from typing import Protocol

import trio

from durafold import Attempt, Handler, Retry
from durafold.os.processes import identity
from durafold.supervisor.owner import model

_RETRY = Retry(max_delay=2.0)


class World(Protocol):
    """The way to the guardian. `durafold.supervisor.guardian.link.GuardianLink` is the real one."""

    async def establish(self) -> int: ...
    async def wait_lost(self) -> None: ...
    async def dismiss(self) -> None: ...


def handlers(world: World) -> list[Handler]:
    async def link(effect: model.LinkGuardian, attempt: Attempt) -> model.NoteGuardian:
        return model.NoteGuardian(effect.epoch, await world.establish())

    async def watch(effect: model.WatchGuardian, attempt: Attempt) -> model.NoteGuardianLost:
        await world.wait_lost()
        return model.NoteGuardianLost(effect.epoch)

    async def dismiss(
        effect: model.DismissGuardian, attempt: Attempt
    ) -> model.NoteGuardianDismissed:
        await world.dismiss()
        return model.NoteGuardianDismissed(effect.epoch)

    functions = link, watch, dismiss, _watch_candidate
    return [Handler(function, retry=_RETRY) for function in functions]


async def _watch_candidate(effect: model.WatchCandidate, attempt: Attempt) -> model.Abort:
    if (pidfd := identity.open_pidfd(effect.pid, effect.start_ticks)) is not None:
        try:
            await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)
    return model.Abort(effect.id, "the candidate died")
