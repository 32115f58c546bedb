"""What the box machine asks of a sandbox service."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol, TypeGuard, runtime_checkable

import msgspec

from durafold import Error, UsageError

ID_CHARACTERS = 1000
ID_RULE = f"a box id is text of 1 to {ID_CHARACTERS:,} printable characters"

Phase = Literal["starting", "ready", "stopping", "stopped", "failed", "gone"]
Verdict = Literal["refused", "later", "unknown"]

FOREVER = 1e10
"""Seconds, for keys that never expire: the log has no infinity."""

_REQUIRED = ("body", "create", "look", "resume", "stop", "run", "delete")


class Sighting(msgspec.Struct, frozen=True):
    """A box as the provider reports it."""

    box_id: str
    phase: Phase
    name: str = ""
    detail: str = ""
    """What the provider says is wrong with it. It may be stored, so it holds no secret."""
    expiring: bool = False
    """It is ready, but will soon stop by itself. The provider's `extend(box_id)` puts that off."""
    stop_failing: bool = False
    """It is stopping, but that has failed and is being retried. `resume` calls the stop off."""
    keeps_disk: bool = True
    """False if a stop would erase its disk."""


class ExecResult(msgspec.Struct, frozen=True):
    """`unknown` means that the command may have run, or may be running. It was not sent again."""

    outcome: Literal["finished", "timed_out", "unknown"]
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    """Whether the provider cut the output short."""
    detail: str = ""
    """Why the outcome is unknown."""
    signal: str | None = None
    """The one that killed the command, such as SIGKILL."""
    oom_killed: bool = False
    """Whether the box's memory limit killed the command, or one of its processes."""


class ProviderError(Error):
    """A request to the provider failed. The message may be stored, so it holds no secret.

    `verdict` is about this one request. `refused`: it did nothing, and would be refused again.
    `later`: it did nothing, and may work soon. `unknown`: it may have been carried out.
    `retry_after` is how many seconds the provider asked to be left alone. `instead` is a create
    body that the provider would take in place of the one that it refused.
    """

    def __init__(
        self,
        code: str,
        message: str,
        verdict: Verdict = "unknown",
        *,
        retry_after: float = 0.0,
        instead: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.verdict = verdict
        self.retry_after = retry_after
        self.instead = instead

    def __str__(self) -> str:
        return self.message


@runtime_checkable
class Provider(Protocol):
    """The async methods run under trio. Each ends in bounded time, and raises `ProviderError`.

    `search`, `rename`, `desktop` and `deleting` may be left out. One that reports boxes as
    `expiring` also needs `async extend(box_id)`.

    They may also raise `NotImplementedError`. Without `search` and `rename`, only the log knows
    whose a box is, and `resolve` lists no candidates. Without `desktop`, `desktop_url` is None.
    Without `deleting`, `look` alone confirms a deletion. Without `extend`, `ensure` fails on an
    expiring box.

    `account` has 1 to 60 letters, digits, `_`, `.` or `-`, and a box's id has 1 to 1,000 printable
    characters. With `key_seconds` of 0 a create is sent once, and a lost reply needs `resolve`. The
    phase of a `Sighting` is `starting`, `ready`, `stopping`, `stopped`, `failed` or `gone`.
    """

    @property
    def account(self) -> str:
        """A fingerprint, safe to store, that differs wherever idempotency keys are not shared."""

    @property
    def key_seconds(self) -> float:
        """For how long after a key was made it is safe to send it again: 0 to `math.inf`."""

    def body(self, ttl_seconds: int | None) -> str:
        """The text of a create request. It is stored, so it holds no secret."""

    async def create(self, key: str, body: str) -> str:
        """The id of the one box that this key and body stand for."""

    async def look(self, box_id: str) -> Sighting:
        """Ask by id. `gone` means that this account has no such box."""

    async def search(self, name_prefix: str) -> list[Sighting]:
        """The boxes whose names start so. Some may be missing, and some may be gone."""

    async def rename(self, box_id: str, name: str) -> None: ...

    async def resume(self, box_id: str) -> None:
        """Begin to wake a stopped box, unless that is under way."""

    async def stop(self, box_id: str) -> None:
        """Begin to stop a box, keeping its disk."""

    async def desktop(self, box_id: str) -> str | None:
        """A secret link to the box's desktop, or None if it has none. While the link is being
        prepared, the error's code is `desktop_pending`."""

    async def run(self, box_id: str, command: str, timeout: int) -> ExecResult:
        """Send a shell command once. The error's code is `box_not_ready` if it did not run because
        the box is starting, stopped or not found."""

    async def delete(self, box_id: str) -> str | None:
        """Begin to delete a box. Returns the id of an operation to poll, if there is one."""

    async def deleting(self, box_id: str, operation: str) -> str | None:
        """What the operation is waiting for, or None once it is over."""


def is_box_id(box_id: object) -> TypeGuard[str]:
    return isinstance(box_id, str) and 0 < len(box_id) <= ID_CHARACTERS and box_id.isprintable()


def check_box_id(box_id: object) -> str:
    if not is_box_id(box_id):
        raise UsageError(f"{ID_RULE}, such as bx_23456789")
    return box_id


class Adapted:
    """A user's provider, checked and completed: it has all of `Provider`, and `extend`."""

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
