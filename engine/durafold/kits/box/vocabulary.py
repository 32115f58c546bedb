"""The box machine's state, commands, events and effects. The rules are in model.py."""

from typing import Literal

from msgspec import Struct

from durafold import Command, Effect, Event, State

CLOCK_SLACK = 300.0
"""How far the clock may be set back before the age of a key counts as unknown."""

Goal = Literal["ready", "stopped"]


class Order(Struct, frozen=True, forbid_unknown_fields=True):
    """The box to create if the owner has none."""

    name: str
    body: str
    key_seconds: float


class Create(Struct, frozen=True, forbid_unknown_fields=True):
    """One key, with all that must stay the same for as long as it is sent."""

    key: str
    body: str
    account: str
    begun_at: float
    expires_at: float

    def replayable(self, now: float) -> bool:
        return self.begun_at - CLOCK_SLACK <= now < self.expires_at


class Problem(Struct, frozen=True, forbid_unknown_fields=True):
    code: str
    message: str


class BoxRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """What callers want of the box. Those who want the same under one account share a request."""

    goal: Goal
    account: str
    order: Order | None = None
    call: str = ""
    """The call that opened it, until another joins."""
    status: Literal["open", "paused", "met", "failed"] = "open"
    problem: Problem | None = None
    not_before: float | None = None
    """Until when the provider asked to be left alone."""
    pauses: int = 0
    supplied: bool = False
    """Whether a box was created or found for it since its last caller came."""
    resuming: bool = False

    @property
    def live(self) -> bool:
        return self.status in ("open", "paused")


class Box(State):
    phase: Literal["absent", "creating", "naming", "resolved", "deleting"] = "absent"
    box_id: str = ""
    name: str = ""
    account: str = ""
    """The only one whose "no such box" is believed."""
    create: Create | None = None
    uncertain: bool = False
    """Whether the create has outlived an effect, so that the next can't know that it was sent."""
    creator: str = ""
    """The call that created the box, for as long as no other call has come near it."""
    request: BoxRequest | None = None
    """The latest one."""


# What callers send.


class Ensure(Command):
    """Get the box ready. With no order, a box is only woken, never created."""

    call: str
    account: str
    order: Order | None


class Stop(Command):
    account: str


class HandOver(Command):
    """The box is about to be given to a caller, or used by one."""

    box_id: str


class GiveUp(Command):
    """A call that failed takes back its request, if that is its alone and owes no outcome."""

    call: str


class RollBack(Command):
    box_id: str
    account: str
    call: str


class Delete(Command):
    """`box_id` is the one that the caller saw, and is empty if it saw none."""

    box_id: str
    account: str


class Adopt(Command):
    box_id: str
    account: str


class Abandon(Command):
    """An operator gives up on an unresolved create or an unconfirmed deletion."""


class Forget(Command):
    pass


class RequireWithout(Command):
    """For `send_all`: refuses the commit if this owner has that box."""

    box_id: str


# What handlers and timers send.


class NoteSearched(Command):
    box_id: str
    """Of a box that has the order's name, exists, and is nobody's. Empty if none was listed."""


class NoteCreated(Command):
    box_id: str
    taken: bool = False
    """Whether another owner has adopted it meanwhile."""


class NoteRenamed(Command):
    pass


class NoteSeen(Command):
    phase: Literal["ready", "stopped", "failed", "gone"]
    detail: str = ""


class NoteSetback(Command):
    """The provider refused, or asked for time."""

    problem: Problem
    uncertain: bool
    """Whether this attempt, or an earlier one at the same effect, may have been carried out."""
    retry_after: float = 0.0
    instead: str | None = None


class NoteDeleted(Command):
    box_id: str
    account: str


class Proceed(Command):
    pass


class Replay(Command):
    """Send an uncertain create that was refused again, with no caller."""


class RequestOpened(Event):
    goal: Goal
    account: str
    call: str
    order: Order | None


class RequestJoined(Event):
    order: Order | None


class RequestPaused(Event):
    problem: Problem
    until: float


class PauseEnded(Event):
    pass


class RequestFailed(Event):
    problem: Problem
    not_before: float | None


class CreateBegun(Event):
    key: str
    body: str
    account: str
    name: str
    begun_at: float
    expires_at: float


class CreateDiscarded(Event):
    """It is certain that the key has made no box for this owner."""

    problem: Problem


class BoxRemembered(Event):
    box_id: str


class BoxResolved(Event):
    """The box has its stable name."""

    box_id: str


class BoxFound(Event):
    box_id: str
    account: str


class BoxAdopted(Event):
    box_id: str
    account: str
    superseded: str
    """The owner's earlier box, if any, which is left as it is."""


class AccountChanged(Event):
    """Another API key has been seen to reach the box."""

    account: str


class ResumeBegun(Event):
    box_id: str


class BoxReady(Event):
    box_id: str


class BoxStopped(Event):
    box_id: str


class BoxGiven(Event):
    """It can't be rolled back any more."""

    box_id: str


class BoxLost(Event):
    box_id: str
    detail: str


class DeletionBegun(Event):
    box_id: str
    account: str
    reason: Literal["asked", "rollback"]


class BoxDeleted(Event):
    box_id: str


class RecordDropped(Event):
    """Whatever exists at the provider is left as it is."""

    box_id: str
    reason: Literal["forgotten", "abandoned"]


# Each effect runs only in a process that has its account's key.


class Search(Effect):
    account: str
    name: str


class SendCreate(Effect):
    account: str
    create: Create


class AwaitRetry(Effect):
    """Stands for an uncertain create that was refused: it parks, until somebody retries it."""

    account: str
    reason: str


class Rename(Effect):
    account: str
    box_id: str
    name: str


class Inspect(Effect):
    """Watch the box until it is neither starting nor stopping."""

    account: str
    box_id: str


class Resume(Effect):
    account: str
    box_id: str


class SendStop(Effect):
    account: str
    box_id: str


CallerCommand = Ensure | Stop | HandOver | GiveUp | RollBack | Delete | Adopt | Abandon | Forget
Note = NoteSearched | NoteCreated | NoteRenamed | NoteSeen | NoteSetback
BoxCommand = CallerCommand | RequireWithout | Note | NoteDeleted | Proceed | Replay

RequestEvent = RequestOpened | RequestJoined | RequestPaused | PauseEnded | RequestFailed
BoxEvent = (
    RequestEvent
    | CreateBegun
    | CreateDiscarded
    | BoxRemembered
    | BoxResolved
    | BoxFound
    | BoxAdopted
    | AccountChanged
    | ResumeBegun
    | BoxReady
    | BoxStopped
    | BoxGiven
    | BoxLost
    | DeletionBegun
    | BoxDeleted
    | RecordDropped
)
Repeatable = Search | AwaitRetry | Rename | Inspect | Resume | SendStop
BoxEffect = SendCreate | Repeatable
