"""The session's handlers. They need a client or a caller, so they run only in the holder."""

from durafold import Attempt, Handler, Send, blocking
from durafold.cleanup import HANDLERS as CLEANUP_HANDLERS
from durafold.cleanup import releaser, remove_directory
from durafold.kits.cleanup.model import Resource, cleanup
from durafold.kits.session.clients import Client, calls, clients
from durafold.kits.session.model import (
    CLIENT,
    DOCUMENTS,
    Cancel,
    NoteStarted,
    NoteStartFailed,
    SessionCommand,
    StartClient,
    session,
)
from durafold.kits.session.provider import Run
from durafold.kits.session.reactions import REACTIONS
from durafold.os.processes import holders
from durafold.toolkit import describe_failure


def start_client(effect: StartClient, attempt: Attempt, engine: blocking.Engine) -> list[Send]:
    call = calls.get(effect.opening)

    def unwanted() -> bool:
        if call is None or call.left or attempt.cancelled:
            return True
        # The old target is reopened after a start that was cancelled, not in place of a start.
        return call.token.cancelled and not (effect.reopening and False in call.tried)

    report: SessionCommand = NoteStartFailed(effect.run, "it was called off")
    if call is not None and not unwanted():
        provider = call.previous.provider if effect.reopening and call.previous else call.provider
        run = Run(engine, attempt.key, effect.run, effect.target)
        client = call.tried.setdefault(effect.reopening, Client(provider, run))
        client.start(unwanted)
        report = NoteStarted(effect.run)
        if client.start_error is not None:
            report = NoteStartFailed(effect.run, describe_failure(client.start_error))
    # The machine hears of a cancellation before it hears what happened in spite of it.
    sends = [Send(session, attempt.key, report)]
    if call is None or call.left or call.token.cancelled:
        sends.insert(0, Send(session, attempt.key, Cancel(effect.opening)))
    return sends


def close_client(resource: Resource, attempt: Attempt, engine: blocking.Engine) -> None:
    """With its holder a client is gone, and what it had outside is in the later steps."""
    if resource.identity == holders.this_process() and (client := clients.get(resource.name)):
        lease = engine.state(cleanup, attempt.key).lease(resource.name)
        client.close(engine, retain_documents=lease is not None and DOCUMENTS in lease.keep)
        clients.pop(resource.name, None)


def _in_the_holder(effect: StartClient) -> str | None:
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
)
