"""Checks a user's provider, and fills in what it may leave out."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

from durafold import UsageError
from durafold.kits.box.boat.provider import (
    ID_RULE,
    ExecResult,
    Provider,
    ProviderError,
    Sighting,
    is_box_id,
)

FOREVER = 1e10
"""Seconds, for keys that never expire: the log has no infinity."""

_REQUIRED = ("body", "create", "look", "resume", "stop", "run", "delete")


class Adapted:
    """Has every member of `Provider`, and `extend`."""

    def __init__(self, provider: Provider) -> None:
        if missing := [it for it in _REQUIRED if not callable(getattr(provider, it, None))]:
            raise UsageError(
                f"expected a provider, such as Boat(api_key), but {type(provider).__name__} "
                f"has no method {', '.join(missing)}"
            )
        if isinstance(provider, type):
            raise UsageError(f"expected a provider, not the class {provider.__name__}: call it")
        account, seconds = (getattr(provider, it, None) for it in ("account", "key_seconds"))
        if not (isinstance(account, str) and re.fullmatch(r"[\w.-]{1,60}", account, re.ASCII)):
            raise UsageError(
                "a provider's account must be 1 to 60 letters, digits, '_', '.' or '-'"
            )
        if not (isinstance(seconds, (int, float)) and seconds >= 0):
            raise UsageError(
                "a provider's key_seconds must be 0 (it has no idempotency keys), more, "
                f"or math.inf, not {seconds!r}"
            )
        self._provider = provider
        self.account = account
        self.key_seconds = float(min(seconds, FOREVER))

    def body(self, ttl_seconds: int | None) -> str:
        return self._provider.body(ttl_seconds)

    async def create(self, key: str, body: str) -> str:
        if not is_box_id(box_id := await self._provider.create(key, body)):
            message = f"the provider's create returned {box_id!r:.60}, but {ID_RULE}"
            raise ProviderError("provider_unavailable", message)
        return box_id

    async def look(self, box_id: str) -> Sighting:
        return await self._provider.look(box_id)

    async def resume(self, box_id: str) -> None:
        await self._provider.resume(box_id)

    async def stop(self, box_id: str) -> None:
        await self._provider.stop(box_id)

    async def run(self, box_id: str, command: str, timeout: int) -> ExecResult:
        return await self._provider.run(box_id, command, timeout)

    async def delete(self, box_id: str) -> str | None:
        return await self._provider.delete(box_id)

    async def search(self, name_prefix: str) -> list[Sighting]:
        return await self._if_offered("search", name_prefix) or []

    async def rename(self, box_id: str, name: str) -> None:
        await self._if_offered("rename", box_id, name)

    async def extend(self, box_id: str) -> None:
        await self._if_offered("extend", box_id)

    async def desktop(self, box_id: str) -> str | None:
        return await self._if_offered("desktop", box_id) or None

    async def deleting(self, box_id: str, operation: str) -> str | None:
        return await self._if_offered("deleting", box_id, operation) or None

    async def _if_offered(self, name: str, *arguments: str) -> Any:
        method: Callable[..., Awaitable[Any]] | None = getattr(self._provider, name, None)
        with contextlib.suppress(NotImplementedError):
            return await method(*arguments) if method else None
        return None
