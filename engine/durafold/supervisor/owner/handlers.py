"""The owner machine's handlers."""

import os

import trio

from durafold import Attempt, Handler, Retry
from durafold.os.processes import identity
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.owner import model

_RETRY = Retry(max_delay=2.0)


def handlers(guardian: GuardianLink) -> list[Handler]:
    async def link(effect: model.LinkGuardian, attempt: Attempt) -> model.NoteGuardian:
        return model.NoteGuardian(effect.epoch, await guardian.establish())

    async def watch(effect: model.WatchGuardian, attempt: Attempt) -> model.NoteGuardianLost:
        await guardian.wait_lost()
        return model.NoteGuardianLost(effect.epoch)

    async def dismiss(
        effect: model.DismissGuardian, attempt: Attempt
    ) -> model.NoteGuardianDismissed:
        await guardian.dismiss()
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
