"""A session's failures. What they say of cleanup is read from the lease each time it is asked."""

from collections.abc import Callable
from typing import Any

import msgspec

from durafold import Engine, Error
from durafold.cleanup import CleanupIncomplete
from durafold.kits.cleanup.model import Resource, cleanup
from durafold.kits.session.clients import Saved
from durafold.toolkit import last_state


class SessionError(Error):
    """A call of a session failed, and may have left cleanup pending.

    Its class, `code` and `primary` are the primary cause's, and never change.
    """

    code = "session_error"

    def __init__(self, primary: str) -> None:
        super().__init__(primary)
        self.primary = primary
        self._look: Callable[[], CleanupIncomplete | None] | None = None

    def _follow(self, engine: Engine, scope: str, name: str, reason: str) -> None:
        """`reason` is for when the lease has no error to tell."""

        def look() -> CleanupIncomplete | None:
            if (lease := last_state(engine, cleanup, scope).lease(name)) is None:
                return None
            why = lease.error or reason or "a step had failed"
            return CleanupIncomplete(scope, why, lease.leftovers)

        self._look = look

    @property
    def cleanup_error(self) -> CleanupIncomplete | None:
        """Why the cleanup that followed is incomplete. None once it is complete."""
        return self._look() if self._look else None

    @property
    def leftovers(self) -> tuple[Resource, ...]:
        return error.leftovers if (error := self.cleanup_error) else ()

    @property
    def recovery(self) -> dict[str, str] | None:
        """The offer to retry, which only a failed close makes."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, without the keys that have nothing to say."""
        error = self.cleanup_error
        fields = {
            "code": self.code,
            "message": self.primary,
            "cleanup_error": error and error.reason,
            "leftovers": error and msgspec.json.decode(msgspec.json.encode(error.leftovers)),
            "recovery": error and self.recovery,
            **self._details(),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _details(self) -> dict[str, Any]:
        return {}

    def __str__(self) -> str:
        error = self.cleanup_error
        return self.primary if error is None else f"{self.primary}; {error}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process can't look at this one's engine."""
        return type(self), self.args, {**vars(self), "_look": None}


class OpenFailed(SessionError):
    """A target was not opened, and the one before it may be open again."""

    reopened: str | None = None
    """The new run id of the target that was open before, if it is open again."""
    reopen_error: Exception | None = None
    """What the provider raised, if that target would not start again."""

    def _details(self) -> dict[str, Any]:
        return {"reopened": self.reopened}


class StartFailed(OpenFailed):
    """The provider could not start a client. `__cause__` is what it raised."""

    code = "start_failed"

    @classmethod
    def _of(cls, target: str, cause: Exception | None) -> "StartFailed":
        why = "its start was cut short" if cause is None else str(cause) or type(cause).__name__
        error = cls(f"{target!r} could not be opened: {why}")
        error.__cause__ = cause
        return error


class OpenCancelled(OpenFailed):
    """An open was cancelled through its token."""

    code = "open_cancelled"
    reason: object = None
    """The token's."""

    @classmethod
    def _of(cls, target: str, reason: object) -> "OpenCancelled":
        error = cls(f"the opening of {target!r} was cancelled: {reason}")
        error.reason = reason
        return error


class SaveFailed(SessionError):
    """The results could not be saved, so nothing was closed."""

    code = "save_failed"

    @classmethod
    def _of(cls, path: str, why: str) -> "SaveFailed":
        return cls(f"the results can't be saved to {path}, so nothing was closed: {why}")


class CloseFailed(SessionError):
    """A run would not close, for a `close` or before an `open`."""

    code = CleanupIncomplete.code
    saved: Saved | None = None
    _operation: str | None = None

    @property
    def recovery(self) -> dict[str, str] | None:
        if self._operation is None or self.cleanup_error is None:
            return None
        return {"kind": "retry_cleanup", "operation": self._operation}

    def _details(self) -> dict[str, Any]:
        return {"saved": msgspec.to_builtins(self.saved)}
