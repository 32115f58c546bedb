"""The handlers: each asks the provider, and reports what it said."""

from collections.abc import Callable

from durafold import Attempt, AttemptFailed, Command, Engine, Retry, Send
from durafold.kits.box import commits
from durafold.kits.box import vocabulary as v
from durafold.kits.box.boat.adapting import Adapted
from durafold.kits.box.boat.provider import ProviderError
from durafold.kits.box.model import KEY_EXPIRED, box
from durafold.kits.box.watching import Watch

RETRY = Retry(attempts=6, delay=0.25, max_delay=4.0)
"""About 7 s of waiting in all."""


class Steps:
    def __init__(self, provider: Adapted, clock: Callable[[], float]) -> None:
        self._provider = provider
        self._clock = clock

    async def send_create(
        self, effect: v.SendCreate, attempt: Attempt, engine: Engine
    ) -> Command | list[Send]:
        return await self.take(effect, attempt, engine)

    async def take_repeatable(
        self, effect: v.Repeatable, attempt: Attempt, engine: Engine
    ) -> Command | list[Send]:
        return await self.take(effect, attempt, engine)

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
                return await self._create(create, attempt, engine)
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
                return await Watch(provider, box_id).inspect()
            case v.Resume(_, box_id):
                return await Watch(provider, box_id).resume()
            case v.SendStop(_, box_id):
                return await Watch(provider, box_id).stop()

    async def _create(
        self, create: v.Create, attempt: Attempt, engine: commits.States
    ) -> Command | list[Send]:
        """A key's age matters only once it may have been sent."""
        first = not (attempt.uncertain or engine.state(box, attempt.key).uncertain)
        # Only here is it known how late it is: the effect may have been pending for days.
        if not (first or create.replayable(self._clock())):
            return v.NoteSetback(KEY_EXPIRED, uncertain=True)
        try:
            box_id = await self._provider.create(create.key, create.body)
        except ProviderError as error:
            # The next attempt could not know that this one did nothing, and would need an operator.
            if first and error.verdict == "later" and not create.replayable(self._clock()):
                problem = v.Problem(error.code, error.message)
                return v.NoteSetback(problem, False, error.retry_after)
            raise
        return commits.created(engine, attempt.key, box_id)
