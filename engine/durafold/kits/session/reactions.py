"""How a session gives each run a cleanup lease, tells it when the run has ended, and awaits it."""

from durafold import Command, Reaction, Reader, Refused, Send
from durafold.kits.cleanup.model import Guard, Hold, Release, Resource, cleanup, require_clear
from durafold.kits.session.model import (
    CLIENT,
    DOCUMENTS,
    AwaitRelease,
    HandOver,
    NoteHandedOver,
    NoteLeased,
    NoteNotReleased,
    NoteReleased,
    NoteStartFailed,
    TakeLease,
    scope_of,
    session,
)


def take_lease(effect: TakeLease, reader: Reader) -> Command | list[Send]:
    """A run fails to start while its scope has any other lease."""
    run, scope = effect.run, scope_of(reader.key)
    try:
        require_clear(reader.state(cleanup, scope), scope, vacant=True)
    except Refused as refusal:
        return NoteStartFailed(run, f"{refusal.code}: {refusal}")
    host = "".join(effect.holder.split("@")[3:4])
    client = Resource(CLIENT, run, effect.holder, host)
    return [
        Send(cleanup, scope, Hold(run, (client,), effect.holder)),
        # If the holder dies, all but the documents goes: the next caller may want to keep those.
        Send(cleanup, scope, Guard(run, (DOCUMENTS,))),
        Send(session, reader.key, NoteLeased(run)),
    ]


def hand_over(effect: HandOver, reader: Reader) -> list[Send]:
    return handing_over(reader.key, effect.run)


def handing_over(
    name: str, run: str, keep: tuple[str, ...] | None = None, *, offered: bool = False
) -> list[Send]:
    """`offered`: a caller is offered a retry if this fails, so the documents must wait for it."""
    return [
        Send(session, name, NoteHandedOver(run)),
        Send(cleanup, scope_of(name), Guard(run, (DOCUMENTS,) if offered else ())),
        Send(cleanup, scope_of(name), Release(run, keep)),
    ]


def await_release(effect: AwaitRelease, reader: Reader) -> Command | None:
    """An open does not outwait a failed step. What failed before it began, its caller retried."""
    if (lease := reader.state(cleanup, scope_of(reader.key)).lease(effect.run)) is None:
        return NoteReleased(effect.run)
    return NoteNotReleased(effect.run) if lease.failures or lease.waiting else None


REACTIONS = (Reaction(take_lease), Reaction(hand_over), Reaction(await_release))
