"""What an engine is opened with, for boxes."""

import functools
import time
from typing import Any

from durafold import Attempt, Handler, Machine, Retry
from durafold.cleanup import HANDLERS as CLEANUP_HANDLERS
from durafold.cleanup import releaser
from durafold.kits.box.boat.provider import Adapted, Provider
from durafold.kits.box.commits import KIND
from durafold.kits.box.handlers import RETRY, Deleter, Steps
from durafold.kits.box.model import box
from durafold.kits.box.registry import registry
from durafold.kits.cleanup.model import RETRY as DELETE_RETRY
from durafold.kits.cleanup.model import OutliveHolder, cleanup

MACHINES: tuple[Machine[Any, Any, Any], ...] = (box, registry, cleanup)

_CONCURRENCY = 64


def handlers(
    provider: Provider, *, retry: Retry = RETRY, delete_retry: Retry = DELETE_RETRY
) -> tuple[Handler, ...]:
    """They serve that provider's account and no other, and include those of `durafold.cleanup`.

    `retry` is for a step that gets no answer or a server's error; `delete_retry` is for deletion.
    """
    return (*_for_account(provider, retry, delete_retry), *CLEANUP_HANDLERS)


def only_for_boxes(provider: Provider) -> tuple[Handler, ...]:
    """For a visitor to the log, who may not see the directories and processes that it lists."""
    # A process needs a handler for each of a machine's effects, if only one that declines.
    declining = Handler(_never_run, trio=True, pool=lambda effect: None)
    return (*_for_account(provider, RETRY, DELETE_RETRY), declining)


async def _never_run(effect: OutliveHolder, attempt: Attempt) -> None:
    raise AssertionError("its pool declines every effect")


def _for_account(provider: Provider, retry: Retry, delete_retry: Retry) -> list[Handler]:
    adapted = Adapted(provider)
    account, steps = adapted.account, Steps(adapted, lambda: time.time())
    pool = f"{KIND}.{account}"
    step = functools.partial(
        Handler,
        independent=True,
        retry=retry,
        concurrency=_CONCURRENCY,
        trio=True,
        pool=lambda effect: pool if effect.account == account else None,
    )
    return [
        # An engine that closes waits for the id of a new box, and for nothing that only polls.
        step(steps.send_create),
        step(steps.take_repeatable, interruptible=True),
        releaser(
            KIND,
            Deleter(adapted, lambda: time.time()).release,
            retry=delete_retry,
            timeout=None,
            concurrency=_CONCURRENCY,
            trio=True,
            pool=lambda resource: pool if resource.identity in (account, "") else None,
            interruptible=True,
        ),
    ]
