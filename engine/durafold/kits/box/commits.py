"""The commits that span an owner, the registry and a cleanup lease. Each is all or nothing."""

from typing import Any, Protocol, TypeVar

from durafold import Machine, Send, State
from durafold.kits.box import vocabulary as v
from durafold.kits.box.model import box
from durafold.kits.box.registry import NoteGone, Register, Unregister, registry
from durafold.kits.cleanup.model import Hold, Release, Resource, cleanup

KIND = "box"
LEASE = "deletion"

S = TypeVar("S", bound=State)


class States(Protocol):
    """An engine, a `Reader`, or a model checker's scene."""

    def state(self, machine: Machine[S, Any, Any], key: str) -> S: ...


def scope_of(owner: str) -> str:
    return f"box/{owner}"


def owner_of(states: States, box_id: str) -> str | None:
    owner = states.state(registry, box_id).owner
    return owner if owner and states.state(box, owner).box_id == box_id else None


def taking(states: States, owner: str, box_id: str, command: v.BoxCommand) -> list[Send]:
    """`command`, which gives the owner that box, and is refused if another owner has it."""
    previous = states.state(registry, box_id).owner
    ask = [Send(box, previous, v.RequireWithout(box_id))] if previous not in ("", owner) else []
    return [*ask, Send(registry, box_id, Register(owner, previous)), Send(box, owner, command)]


def created(states: States, owner: str, box_id: str) -> list[Send]:
    if owner_of(states, box_id) not in (None, owner):
        return [Send(box, owner, v.NoteCreated(box_id, taken=True))]
    return taking(states, owner, box_id, v.NoteCreated(box_id))


def deleting(states: States, owner: str, command: v.Delete | v.RollBack) -> list[Send]:
    """`command`, with the lease that carries it out."""
    sends, scope = [Send(box, owner, command)], scope_of(owner)
    resource = Resource(KIND, command.box_id, command.account)
    leftovers = states.state(cleanup, scope).leftovers
    if command.box_id and resource not in leftovers:
        sends += [_calling_off(owner)] if leftovers else []  # It is under another API key.
        sends += [Send(cleanup, scope, it) for it in (Hold(LEASE, (resource,)), Release(LEASE))]
    return sends


def deleted(states: States, box_id: str, account: str) -> list[Send]:
    owner = states.state(registry, box_id).owner
    retire = [Send(box, owner, v.NoteDeleted(box_id, account))] if owner else []
    held = states.state(box, owner) if owner else None
    # An owner that has it under another account does not believe this, and keeps it.
    if held and (held.box_id != box_id or held.account == account):
        retire += [
            Send(box, owner, v.RequireWithout(box_id)),
            Send(registry, box_id, Unregister(owner)),
        ]
    return [Send(registry, box_id, NoteGone(account)), *retire]


def abandoning(owner: str) -> list[Send]:
    return [Send(box, owner, v.Abandon()), _calling_off(owner)]


def forgetting(owner: str) -> list[Send]:
    return [Send(box, owner, v.Forget())]


def _calling_off(owner: str) -> Send:
    return Send(cleanup, scope_of(owner), Release(LEASE, keep=(KIND,)))
