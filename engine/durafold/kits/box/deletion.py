"""Releases the `box` kind of cleanup resource."""

from collections.abc import Callable

from durafold import Attempt, AttemptFailed, Engine, Send, UsageError
from durafold.kits.box import commits
from durafold.kits.box.boat.adapting import Adapted
from durafold.kits.box.boat.provider import ProviderError, is_box_id
from durafold.kits.box.model import with_wait
from durafold.kits.box.polling import Polling
from durafold.kits.box.registry import NoteOperation, NoteRetryAfter, registry
from durafold.kits.box.vocabulary import CLOCK_SLACK
from durafold.kits.cleanup.model import Resource

CONFIRM_SECONDS = 15.0
"""For how long one attempt waits for the provider to finish."""

_NEEDS_AN_OPERATOR = ("unauthorized", "payment_required", "forbidden")


class Deleter:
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
        polling = Polling(CONFIRM_SECONDS)
        while True:
            waiting = operation and await self._provider.deleting(box_id, operation)
            if not waiting and await self._gone(box_id):
                return
            if not await polling.again():
                how = f"it is {waiting}" if waiting else "the box is still there"
                raise AttemptFailed(f"the deletion of {box_id} is not confirmed: {how}")

    async def _gone(self, box_id: str) -> bool:
        return (await self._provider.look(box_id)).phase == "gone"
