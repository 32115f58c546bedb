"""The handlers: each asks the provider, and reports what it said."""

from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import trio

from durafold import Attempt, AttemptFailed, Command, Engine, Retry, Send, UsageError
from durafold.kits.box import commits
from durafold.kits.box import vocabulary as v
from durafold.kits.box.boat.provider import Adapted, ProviderError, Sighting, is_box_id
from durafold.kits.box.model import KEY_EXPIRED, box, with_wait
from durafold.kits.box.registry import NoteOperation, NoteRetryAfter, registry
from durafold.kits.box.vocabulary import CLOCK_SLACK, NoteSeen
from durafold.kits.cleanup.model import Resource
from durafold.os.pacing import pauses

RETRY = Retry(attempts=6, delay=0.25, max_delay=4.0)
"""About 7 s of waiting in all."""

SETTLE_SECONDS = 60.0
"""For how long one attempt watches a box that is starting or stopping."""

RACE_SECONDS = 2.0
"""After a refusal, how long a box gets to show that somebody else had set it in motion."""

CONFIRM_SECONDS = 15.0
"""For how long one attempt waits for the provider to finish."""

_NEEDS_AN_OPERATOR = ("unauthorized", "payment_required", "forbidden")

T = TypeVar("T")
Test = Callable[[Sighting], bool]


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
    """Brings a box that exists to a state, and watches it get there.

    Each step looks before it acts, since an earlier attempt may have done it.
    """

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
        return await _poll(lambda: self._provider.look(self._box_id), done, seconds)


def _note(seen: Sighting) -> NoteSeen:
    assert seen.phase != "starting" and seen.phase != "stopping"
    return NoteSeen(seen.phase, seen.detail)


class Deleter:
    """Releases the `box` kind of cleanup resource."""

    def __init__(self, provider: Adapted, clock: Callable[[], float]) -> None:
        self._provider = provider
        self._clock = clock

    async def release(self, resource: Resource, attempt: Attempt, engine: Engine) -> list[Send]:
        if not (resource.identity and is_box_id(resource.name)):
            raise AttemptFailed(
                f"{resource} needs a box id and an account: see Boxes.resource", park=True
            )
        # A caller's retry cuts the engine's backoff short, and must not do so to the provider's.
        (since, until), now = engine.state(registry, resource.name).quiet, self._clock()
        if since - CLOCK_SLACK <= now < until:
            message = with_wait(f"the deletion of {resource.name} is put off", until - now)
            raise AttemptFailed(message, retry_after=until - now)
        try:
            await self._confirm(resource.name, await self._begin(resource.name, engine))
        except UsageError as error:  # It is no id of this provider's.
            raise AttemptFailed(f"{resource} can't be deleted: {error}", park=True) from None
        except ProviderError as error:
            if not (wait := error.retry_after):
                raise AttemptFailed(error.message, park=error.code in _NEEDS_AN_OPERATOR) from None
            await engine.send(registry, resource.name, NoteRetryAfter(wait))
            raise AttemptFailed(with_wait(error.message, wait), retry_after=wait) from None
        return commits.deleted(engine, resource.name, resource.identity)

    async def _begin(self, box_id: str, engine: Engine) -> str:
        """The operation to poll, if any. What a second DELETE does is not published, so this looks
        before it sends one."""
        operation = engine.state(registry, box_id).operation
        if operation and await self._provider.deleting(box_id, operation):
            return operation
        if await self._gone(box_id):
            return ""
        try:
            operation = await self._provider.delete(box_id) or ""
        except ProviderError as error:
            if error.verdict == "unknown" and not error.retry_after and await self._gone(box_id):
                return ""
            raise
        await engine.send(registry, box_id, NoteOperation(operation))
        return operation

    async def _confirm(self, box_id: str, operation: str) -> None:
        async def obstacle() -> str:
            if waiting := operation and await self._provider.deleting(box_id, operation):
                return f"it is {waiting}"
            return "" if await self._gone(box_id) else "the box is still there"

        if how := await _poll(obstacle, lambda it: not it, CONFIRM_SECONDS):
            raise AttemptFailed(f"the deletion of {box_id} is not confirmed: {how}")

    async def _gone(self, box_id: str) -> bool:
        return (await self._provider.look(box_id)).phase == "gone"


def pace() -> Iterator[float]:
    return pauses(0.02, 2.0)


async def _poll(look: Callable[[], Awaitable[T]], done: Callable[[T], bool], seconds: float) -> T:
    """The last look at something slow, within `seconds` from the first that was in vain."""
    if not done(seen := await look()):
        deadline, waits = trio.current_time() + seconds, pace()
        while not done(seen) and trio.current_time() < deadline:
            await trio.sleep(next(waits))
            seen = await look()
    return seen
