"""What a failed attempt means for its effect. The engine and the explorer both go by this."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from durafold.core.errors import AttemptFailed
from durafold.core.handlers import Handler, Retry
from durafold.core.identity import copy_of
from durafold.core.messages import Send
from durafold.core.values import Command, Effect
from durafold.log.instances import Owed

_DEFAULT_RETRY, _PARK = Retry(), Retry(attempts=1)
_LONGEST_RETRY_AFTER = 30 * 86400.0


class Hook(NamedTuple):
    """One of a handler's functions that gives a command for a failure."""

    name: str
    function: Callable[..., Command]
    arguments: tuple[Any, ...]


class Failure(NamedTuple):
    text: str
    retry: Retry
    retry_after: float
    is_last: bool
    uncertain: bool
    """Whether this attempt or an earlier one may have reached the world."""

    def hooks(self, handler: Handler | None, effect: Effect) -> Iterator[Hook]:
        if handler is not None and handler.on_failure is not None:
            yield Hook("on_failure", handler.on_failure, (copy_of(effect), self.text))
        if handler is not None and handler.on_give_up is not None and self.is_last:
            yield Hook(
                "on_give_up", handler.on_give_up, (copy_of(effect), self.text, self.uncertain)
            )


def failure_of(
    error: Exception, text: str, handler: Handler | None, owed: Owed, untouched: bool
) -> Failure:
    """`untouched` is whether it is known that no earlier attempt has reached the world."""
    retry, retry_after, uncertain = handler.retry if handler else _DEFAULT_RETRY, 0.0, True
    if isinstance(error, AttemptFailed):
        retry = _PARK if error.park else retry
        uncertain = not untouched or error.uncertain is not False
        if isinstance(error.retry_after, (int, float)) and error.retry_after > 0:
            retry_after = min(error.retry_after, _LONGEST_RETRY_AFTER)
    is_last = retry.backoff(owed.failures + 1 - owed.forgiven) is None
    return Failure(text, retry, retry_after, is_last, uncertain)


def reports(sends: dict[str, Sequence[Send]]) -> list[tuple[Sequence[Send], Sequence[Send]]]:
    """From the hooks' commands, what to try committing with the failure, before it goes alone.

    If the machine refuses one hook's command, the other's is still sent.
    """
    each, last = sends.get("on_failure", ()), sends.get("on_give_up", ())
    if each and last:
        return [(each, last), ((), last), (each, ())]
    return [(each, last)] if each or last else []
