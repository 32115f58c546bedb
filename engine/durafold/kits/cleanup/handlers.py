"""Turns a function that releases one kind of resource into a handler, and has the built-in two."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

from durafold import Attempt, AttemptFailed, DefinitionError, Handler, Retry, Send, UsageError
from durafold.kits.cleanup.model import (
    DIRECTORY,
    KIND,
    KIND_RULE,
    PROCESS_TREE,
    RETRY,
    NoteFailure,
    NoteHolderGone,
    NoteReleased,
    OutliveHolder,
    ReleaseResource,
    Resource,
    cleanup,
)
from durafold.os import directories
from durafold.os.processes import holders, leased
from durafold.toolkit import check_function


def releaser(
    kind: str,
    function: Callable[..., Any],
    *,
    retry: Retry = RETRY,
    timeout: float | None = 60.0,
    concurrency: int | None = 64,
    trio: bool = False,
    pool: Callable[[Resource], str | None] | None = None,
    interruptible: bool = False,
) -> Handler:
    """The handler for one kind of resource. The options are those of `Handler`.

    `function` takes `(resource, attempt)` or `(resource, attempt, engine)`. It returns once the
    resource is known to be gone, also if it never existed, and raises otherwise. It may return a
    list of `Send`, which is committed along with the release.

    `function` may be plain or async. The text of an `AttemptFailed` is stored; of any other
    exception, only the type and the place. `retry` must be bounded, and `pool` is a function of the
    resource. A process leaves alone the kinds that it has no releaser for, and a slow kind delays
    no other. Of two releasers for one kind, the first in the list is used.
    """
    if not (isinstance(kind, str) and KIND.fullmatch(kind)):
        raise DefinitionError(f"{kind!r} can't name a kind: {KIND_RULE}")
    role = f"the releaser of {kind!r}"
    if isinstance(retry, Retry) and retry.attempts is None:
        raise DefinitionError(f"{role} needs a bounded schedule: give its Retry `attempts`")
    count = check_function(role, function, "resource, attempt", "resource, attempt, engine")

    def release(effect: ReleaseResource, attempt: Attempt, engine: Any) -> list[Send]:
        return _confirm(effect, attempt, function(*(effect.resource, attempt, engine)[:count]))

    async def release_async(effect: ReleaseResource, attempt: Attempt, engine: Any) -> list[Send]:
        result = await function(*(effect.resource, attempt, engine)[:count])
        return _confirm(effect, attempt, result)

    def pool_of(effect: ReleaseResource) -> str | None:
        if effect.resource.kind != kind:
            return None
        return _on(effect.resource.host, kind if pool is None else pool(effect.resource))

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    named = getattr(function, "func", function)  # A partial has no name of its own.
    release.__name__ = release_async.__name__ = getattr(named, "__name__", type(named).__name__)
    return Handler(
        release_async if is_async else release,
        retry=retry,
        timeout=timeout,
        concurrency=concurrency,
        trio=trio,
        on_failure=_note_failure,
        pool=pool_of,
        independent=True,
        interruptible=interruptible,
    )


def _on(host: str, pool: str | None) -> str | None:
    return f"{pool}@{host}" if host and pool not in (None, Handler.ALONE) else pool


def _confirm(effect: ReleaseResource, attempt: Attempt, also: Iterable[Send] | None) -> list[Send]:
    # False, or a coroutine that nobody awaited, must not pass for a release.
    if not isinstance(also, (list, tuple, type(None))):
        raise AttemptFailed(f"the releaser returned a {type(also).__name__}, not None or a list")
    return [Send(cleanup, attempt.key, NoteReleased(effect.lease, effect.resource)), *(also or ())]


def _note_failure(effect: ReleaseResource, error: str) -> NoteFailure:
    return NoteFailure(effect.lease, effect.resource, error)


def remove_directory(resource: Resource, attempt: Attempt) -> None:
    """Releases a directory. Give it to `releaser` for a `kind` of `make_directory`."""
    if not isinstance(resource, Resource):
        raise UsageError("remove_directory is for `releaser`: to remove one, release its lease")
    if not os.path.isabs(resource.name):
        raise AttemptFailed(f"{resource} is not an absolute path, so it can't be found", park=True)
    try:
        directories.remove(resource.name, resource.identity, lambda: attempt.cancelled)
    except OSError as error:
        raise AttemptFailed(f"{resource} can't be removed: {error.strerror}") from error


def end_process_tree(resource: Resource, attempt: Attempt) -> None:
    if not resource.identity:
        raise AttemptFailed(
            f"{resource} is a bare pid, which is never signalled: use cleanup.process_tree(pid)",
            park=True,
        )
    try:
        leased.end_tree(resource.identity, lambda: attempt.cancelled)
    except OSError as error:
        raise AttemptFailed(f"{resource} can't be ended: {error.strerror}") from error


async def outlive_holder(effect: OutliveHolder, attempt: Attempt) -> NoteHolderGone:
    return NoteHolderGone(effect.lease, effect.holder)


def _once_the_holder_is_gone(effect: OutliveHolder) -> str | None:
    holder = effect.holder
    return None if holders.is_alive(holder) else _on(holders.host_of(holder), "holder.gone")


HANDLERS = (
    releaser(DIRECTORY, remove_directory),
    releaser(PROCESS_TREE, end_process_tree),
    Handler(outlive_holder, trio=True, pool=_once_the_holder_is_gone, independent=True),
)
