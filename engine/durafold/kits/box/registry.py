"""The rules for what is known of a box by its id. An instance is a box.

Invariants:

- A box that any owner has is registered to that owner, so no two owners have one box. The converse
  does not hold: an entry only says whom to ask, and is left behind when an owner lets go.
- An entry changes hands, or loses its owner, only in a commit in which the last owner is seen to be
  without the box.
- An entry is erased only once a deletion was confirmed, and it has no owner.

That erasure comes 7 days after the deletion. The entry of a forgotten or lost box is kept.
"""

from durafold import Command, Context, Event, Machine, Refused, State, replace
from durafold.kits.lifetimes import RETAIN


class Entry(State):
    owner: str = ""
    operation: str = ""
    """The provider's id for the latest deletion."""
    gone_for: str = ""
    """The account under which a deletion was confirmed."""
    quiet: tuple[float, float] = (0.0, 0.0)
    """From when and until when the provider asked to hear nothing of its deletion."""


class Register(Command):
    owner: str
    previous: str
    """The owner that the rest of this commit has asked."""


class Unregister(Command):
    owner: str
    """The rest of this commit has asked it."""


class NoteOperation(Command):
    operation: str


class NoteRetryAfter(Command):
    seconds: float


class NoteGone(Command):
    account: str


class BoxRegistered(Event):
    owner: str


class BoxUnregistered(Event):
    pass


class DeletionAccepted(Event):
    operation: str


class DeletionPaused(Event):
    since: float
    until: float


class DeletionConfirmed(Event):
    account: str


EntryCommand = Register | Unregister | NoteOperation | NoteRetryAfter | NoteGone
EntryEvent = BoxRegistered | BoxUnregistered | DeletionAccepted | DeletionPaused | DeletionConfirmed


def decide(state: Entry, command: EntryCommand, ctx: Context) -> list[EntryEvent]:
    match command:
        case Register(owner, previous) if owner != state.owner:
            if previous != state.owner:
                raise Refused("box_taken", f"{ctx.key} has just become the box of {state.owner!r}")
            return [BoxRegistered(owner)]
        case Unregister(owner) if owner and owner == state.owner:
            return [BoxUnregistered()]
        case NoteOperation(operation) if operation != state.operation:
            return [DeletionAccepted(operation)]
        case NoteRetryAfter(seconds):
            return [DeletionPaused(ctx.now, ctx.now + seconds)]
        case NoteGone(account) if account != state.gone_for:
            return [DeletionConfirmed(account)]
    return []


def evolve(state: Entry, event: EntryEvent) -> Entry:
    match event:
        case BoxRegistered(owner):
            return replace(state, owner=owner)
        case BoxUnregistered():
            return replace(state, owner="")
        case DeletionAccepted(operation):
            return replace(state, operation=operation)
        case DeletionPaused(since, until):
            return replace(state, quiet=(since, until))
        case DeletionConfirmed(account):
            return replace(state, gone_for=account)


def is_gone(state: Entry) -> bool:
    return bool(state.gone_for) and not state.owner


registry = Machine("box-id", Entry, decide, evolve, final=is_gone, retain=RETAIN)
