"""Questions to the provider that are no effects: they change nothing, and no answer is stored."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from durafold.kits.box.boat.provider import ProviderError
from durafold.kits.box.calls import BoxError, passed_on
from durafold.kits.box.handlers import RETRY
from durafold.kits.box.polling import Polling

T = TypeVar("T")


async def ask(what: str, question: Callable[[], Awaitable[T]], timeout: float) -> T:
    """Ask, on the handlers' default schedule, until there is an answer."""
    polling, failures, why = Polling(), 0, ""
    with trio.move_on_after(timeout) as scope:
        while True:
            try:
                return await question()
            except ProviderError as error:
                why = f": {error.message}"
                if error.code == "desktop_pending" and not error.retry_after:
                    await polling.again()
                    continue
                failures += 1
                backoff = RETRY.backoff(failures)
                if backoff is None or (error.verdict == "refused" and not error.retry_after):
                    raise passed_on(error) from None
                if trio.current_time() + error.retry_after > scope.deadline:
                    raise passed_on(error) from None
                await trio.sleep(max(backoff, error.retry_after))
    raise BoxError("box_timeout", f"ran out of time waiting for {what}{why}")
