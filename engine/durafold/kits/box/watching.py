"""Brings a box that exists to a state, and watches it get there. Each step looks before it acts,
since an earlier attempt may have done it."""

from collections.abc import Awaitable, Callable

from durafold import AttemptFailed
from durafold.kits.box.boat.adapting import Adapted
from durafold.kits.box.boat.provider import ProviderError, Sighting
from durafold.kits.box.polling import Polling
from durafold.kits.box.vocabulary import NoteSeen

SETTLE_SECONDS = 60.0
"""For how long one attempt watches a box that is starting or stopping."""

RACE_SECONDS = 2.0
"""After a refusal, how long a box gets to show that somebody else had set it in motion."""

Test = Callable[[Sighting], bool]


def _settled(seen: Sighting) -> bool:
    return seen.phase not in ("starting", "stopping")


def _needs_resume(seen: Sighting) -> bool:
    """A stop that keeps failing may never end by itself, and a resume calls it off."""
    return seen.phase == "stopped" or (seen.phase == "stopping" and seen.stop_failing)


def _runs(seen: Sighting) -> bool:
    return seen.phase == "ready"


def _expires(seen: Sighting) -> bool:
    return seen.phase == "ready" and seen.expiring


class Watch:
    def __init__(self, provider: Adapted, box_id: str) -> None:
        self._provider = provider
        self._box_id = box_id

    async def inspect(self) -> NoteSeen:
        return await self._for_use(await self._at_rest())

    async def resume(self) -> NoteSeen:
        if _needs_resume(seen := await self._at_rest()):
            await self._act(self._provider.resume, _needs_resume)
            seen = await self._until(lambda it: _settled(it) and it.phase != "stopped")
        if (note := await self._for_use(seen)).phase == "stopped":
            raise AttemptFailed(f"{self._box_id} stopped again as soon as it was resumed")
        return note

    async def stop(self) -> NoteSeen:
        if _runs(seen := await self._until(_settled)):
            if not seen.keeps_disk:
                raise ProviderError(
                    "stop_would_erase",
                    f"{self._box_id} has no snapshots, so a stop would erase its disk. It is left "
                    "running: use `durafold box delete` to be rid of it",
                    "refused",
                )
            await self._act(self._provider.stop, _runs)
            seen = await self._until(lambda it: _settled(it) and not _runs(it))
        return _note(seen)

    async def _for_use(self, seen: Sighting) -> NoteSeen:
        if _expires(seen):
            await self._act(self._provider.extend, _expires)
            if _expires(seen := await self._at_rest()):
                raise AttemptFailed(f"{self._box_id} is about to stop, and was given no more time")
        return NoteSeen("stopped", seen.detail) if _needs_resume(seen) else _note(seen)

    async def _act(self, act: Callable[[str], Awaitable[None]], needed: Test) -> None:
        """A refusal stands, with its reason, unless the act turns out not to be needed."""
        try:
            await act(self._box_id)
        except ProviderError as error:
            if error.code != "provider_refused" or error.retry_after:
                raise
            if needed(await self._watch(lambda it: not needed(it), RACE_SECONDS)):
                raise

    async def _at_rest(self) -> Sighting:
        return await self._until(lambda it: _settled(it) or _needs_resume(it))

    async def _until(self, done: Test) -> Sighting:
        if not done(seen := await self._watch(done, SETTLE_SECONDS)):
            detail = seen.detail and f": {seen.detail}"
            raise AttemptFailed(f"{self._box_id} is still {seen.phase}{detail}")
        return seen

    async def _watch(self, done: Test, seconds: float) -> Sighting:
        polling = Polling(seconds)
        while not done(seen := await self._provider.look(self._box_id)) and await polling.again():
            pass
        return seen


def _note(seen: Sighting) -> NoteSeen:
    assert seen.phase != "starting" and seen.phase != "stopping"
    return NoteSeen(seen.phase, seen.detail)
