"""The session's handlers. They need a client or a caller, so they run only in the holder."""

from typing import Any

from durafold import Attempt, Command, Engine, Handler, Send, blocking, replace
from durafold.cleanup import HANDLERS as CLEANUP_HANDLERS
from durafold.cleanup import CleanupIncomplete, finish, releaser, remove_directory
from durafold.kits.cleanup.model import Resource, cleanup
from durafold.kits.session.clients import TIMEOUT, Client, calls, clients
from durafold.kits.session.model import (
    CLIENT,
    DOCUMENTS,
    AwaitRelease,
    Cancel,
    NoteNotReleased,
    NoteReleased,
    NoteStarted,
    NoteStartFailed,
    StartClient,
    scope_of,
    session,
)
from durafold.kits.session.provider import Run
from durafold.kits.session.reactions import REACTIONS, handing_over
from durafold.os.processes import holders
from durafold.toolkit import describe_failure


def start_client(effect: StartClient, attempt: Attempt, engine: blocking.Engine) -> list[Send]:
    call = calls.get(effect.opening)

    def unwanted() -> bool:
        if call is None or call.left or attempt.cancelled:
            return True
        return call.token.cancelled and not effect.reopening

    report: Command = NoteStartFailed(effect.run, "it was called off")
    if call is not None and not unwanted():
        provider = call.previous.provider if effect.reopening and call.previous else call.provider
        run = Run(engine, attempt.key, effect.run, effect.target)
        client = call.tried.setdefault(effect.reopening, Client(provider, run))
        client.start(unwanted)
        report = NoteStarted(effect.run)
        if client.start_error is not None:
            report = NoteStartFailed(effect.run, describe_failure(client.start_error))
    return _with_cancellation(attempt.key, effect.opening, report)


async def await_release(effect: AwaitRelease, attempt: Attempt, engine: Engine) -> list[Send]:
    """No reaction: it retries the release, and obeys its caller's timeout and cancel token."""
    scope, call = scope_of(attempt.key), calls.get(effect.opening)
    report: Command = NoteReleased(effect.run)
    lease = engine.state(cleanup, scope).lease(effect.run)
    if lease and lease.guarded and call:  # An open takes the place of the retry that was offered.
        receipts = await engine.send_all(handing_over(attempt.key, effect.run, offered=True))
        lease = receipts[-1].state.lease(effect.run)
    if lease is not None:
        # A release that this very open began is judged by its first attempt, even a past one.
        before = lease if effect.retry else replace(lease, failures=0, error="")
        try:
            await finish(engine, scope, leases=[before], timeout=call.timeout if call else TIMEOUT)
        except CleanupIncomplete as error:
            report = NoteNotReleased(effect.run)
            if call is not None:
                call.cleanup_reason = error.reason
    return _with_cancellation(attempt.key, effect.opening, report)


def _with_cancellation(name: str, opening: str, report: Command) -> list[Send]:
    """The machine hears of a cancellation before it hears what happened in spite of it."""
    call = calls.get(opening)
    cancelled = call is None or call.token.cancelled
    commands: list[Any] = [Cancel(opening), report] if cancelled else [report]
    return [Send(session, name, it) for it in commands]


def close_client(resource: Resource, attempt: Attempt, engine: blocking.Engine) -> None:
    """With its holder a client is gone, and what it had outside is in the later steps."""
    if resource.identity == holders.this_process() and (client := clients.get(resource.name)):
        lease = engine.state(cleanup, attempt.key).lease(resource.name)
        client.close(engine, retain_documents=lease is not None and DOCUMENTS in lease.keep)
        clients.pop(resource.name, None)


def _in_the_holder(effect: StartClient | AwaitRelease) -> str | None:
    return Handler.ALONE if effect.holder == holders.this_process() else None


def _in_the_holder_while_it_lives(resource: Resource) -> str | None:
    if resource.identity == holders.this_process():
        return Handler.ALONE
    return None if holders.is_alive(resource.identity) else CLIENT


def _fail_start(effect: StartClient, error: str) -> NoteStartFailed:
    return NoteStartFailed(effect.run, error)


HANDLERS = (
    *CLEANUP_HANDLERS,
    releaser(CLIENT, close_client, concurrency=None, pool=_in_the_holder_while_it_lives),
    releaser(DOCUMENTS, remove_directory),
    *REACTIONS,
    Handler(
        start_client,
        concurrency=None,
        pool=_in_the_holder,
        on_failure=_fail_start,
        interruptible=True,
        independent=True,
    ),
    Handler(
        await_release,
        trio=True,
        concurrency=None,
        pool=_in_the_holder,
        interruptible=True,
        independent=True,
    ),
)
