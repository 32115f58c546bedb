"""The handlers: each asks the provider, and reports what it said."""

from collections.abc import Awaitable, Callable

from durafold import Attempt, AttemptFailed, Command, Engine, Retry, Send
from durafold.machines.box import commits
from durafold.machines.box import vocabulary as v
from durafold.machines.box.model import KEY_EXPIRED
from durafold.machines.box.polling import Polling
from durafold.system.boat.provider import Phase, Provider, ProviderError

RETRY = Retry(attempts=6, delay=0.25, max_delay=4.0)
"""About 7 s of waiting in all."""

SETTLE_SECONDS = 60.0
"""For how long one attempt watches a box that is starting or stopping."""


class Steps:
    def __init__(self, provider: Provider, clock: Callable[[], float]) -> None:
        self._provider = provider
        self._clock = clock

    async def take(
        self, effect: v.BoxEffect, attempt: Attempt, engine: Engine
    ) -> Command | list[Send]:
        try:
            return await self._take(effect, attempt, engine)
        except ProviderError as error:
            if error.verdict != "refused" and not error.retry_after:
                raise AttemptFailed(error.message) from None
            uncertain = attempt.uncertain or error.verdict != "refused"
            problem = v.Problem(error.code, error.message)
            return v.NoteSetback(problem, uncertain, error.retry_after, error.instead)

    async def _take(
        self, effect: v.BoxEffect, attempt: Attempt, engine: commits.States
    ) -> Command | list[Send]:
        provider, owner = self._provider, attempt.key
        match effect:
            case v.Search(_, name):
                for listed in await provider.search(name):
                    box_id = listed.box_id
                    free = listed.name == name and commits.owner_of(engine, box_id) is None
                    if free and (await provider.look(box_id)).phase != "gone":
                        return commits.taking(engine, owner, box_id, v.NoteSearched(box_id))
                return v.NoteSearched("")
            case v.SendCreate(_, create):
                # Only here is it known how late it is: the effect may have been pending for days.
                if not create.replayable(self._clock()):
                    return v.NoteSetback(KEY_EXPIRED, uncertain=True)
                return commits.created(
                    engine, owner, await provider.create(create.key, create.body)
                )
            case v.AwaitRetry(_, reason):
                if not attempt.uncertain:  # Any later run is a retry, or follows a restart.
                    raise AttemptFailed(reason, park=True)
                return v.Replay()
            case v.Rename(_, box_id, name):
                try:
                    await provider.rename(box_id, name)
                except ProviderError as error:
                    if error.verdict != "refused" or error.retry_after:
                        raise
                    if (seen := await provider.look(box_id)).phase != "gone":
                        raise
                    return v.NoteSeen("gone", seen.detail)
                return v.NoteRenamed()
            case v.Inspect(_, box_id):
                return await self._watch(box_id)
            case v.Resume(_, box_id):
                return await self._change(box_id, "stopped", provider.resume)
            case v.SendStop(_, box_id):
                return await self._change(box_id, "ready", provider.stop)

    async def _change(
        self, box_id: str, before: Phase, act: Callable[[str], Awaitable[None]]
    ) -> v.NoteSeen:
        """Looks first, since an earlier attempt may have done it."""
        if (seen := await self._watch(box_id)).phase != before:
            return seen
        await act(box_id)
        return await self._watch(box_id, through=before)

    async def _watch(self, box_id: str, through: Phase | None = None) -> v.NoteSeen:
        polling = Polling(SETTLE_SECONDS)
        while True:
            seen = await self._provider.look(box_id)
            if seen.phase != "starting" and seen.phase != "stopping" and seen.phase != through:
                return v.NoteSeen(seen.phase, seen.detail)
            if not await polling.again():
                detail = seen.detail and f": {seen.detail}"
                raise AttemptFailed(f"{box_id} is still {seen.phase}{detail}")
