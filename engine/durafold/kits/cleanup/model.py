"""The rules for leases. An instance is a scope: any name for a place that leftovers would spoil.

Invariants:

- A lease lists a resource from before it is acquired until its release is confirmed, or until
  somebody says in so many words that it is to be kept, or is gone with its host.
- A lease releases one resource at a time, in order. A failure changes neither the step nor its
  effect, so every retry, by whomever, is the engine's retry of that one effect.
- Once a release has begun, it can't be called off, and the lease takes nothing more.
- While a release is unfinished, its scope takes no new lease and no new resource.
- A lease that has a holder is released once that process is gone, as its own host sees it.
- A guarded kind is released only if somebody has asked since the last setback: a failed step, a
  wait that ran out, or the holder's death. Until then they can still choose to keep it.
- Only a scope without a lease is erased, and that is a scope as if never used.
"""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from durafold import (
    Command,
    Context,
    Effect,
    Event,
    Machine,
    Refused,
    Retry,
    State,
    UsageError,
    replace,
)
from durafold.kits.lifetimes import RETAIN

MOST_RESOURCES = 256
"""Of one lease."""

RETRY = Retry(attempts=8, delay=0.5, max_delay=30.0)
"""Of a step, unless its releaser has another schedule. About a minute in all."""

DIRECTORY = "directory"
PROCESS_TREE = "process_tree"

KIND = re.compile(r"[A-Za-z0-9_.-]{1,64}")
KIND_RULE = "use 1 to 64 letters, digits, '_', '.' or '-'"

_HOLDER = re.compile(rf"([0-9]+@[0-9]+@[^@]+(@{KIND.pattern})?)?")


class Resource(Struct, frozen=True, forbid_unknown_fields=True):
    """Something to let go of. All its fields are stored in the log, so none may be a secret."""

    kind: str
    """Chooses the releaser."""
    name: str
    identity: str = ""
    """Tells it from a successor of the same name. Often known only once it is acquired."""
    host: str = ""
    """Where alone it can be released, from `this_host()`. Empty if anywhere will do."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def check_resources(resources: Sequence[object]) -> None:
    for resource in resources:
        if not isinstance(resource, Resource):
            raise UsageError(f"expected a Resource(kind, name), not {type(resource).__name__}")
        if not all(isinstance(getattr(resource, it), str) for it in resource.__struct_fields__):
            raise UsageError("a Resource's kind, name, identity and host must each be a str")
        if resource.kind in (DIRECTORY, PROCESS_TREE) and not resource.identity:
            raise UsageError(
                f"{resource} could not be told from a successor: use make_directory or spawn, or "
                "directory(path) or process_tree(pid) for one that exists"
            )


class Lease(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    resources: tuple[Resource, ...]
    """Those not yet released, in the order of their release."""
    holder: str = ""
    """The process whose death releases it, if any."""
    releasing: bool = False
    keep: tuple[str, ...] = ()
    """The kinds that the release passes over."""
    failures: int = 0
    error: str = ""
    """Why the present step last failed."""
    guarded: tuple[str, ...] = ()
    """The kinds that, after a setback, wait for another `Release`."""
    deferred: bool = False
    """Whether there has been such a setback since the last `Release`."""

    @property
    def leftovers(self) -> tuple[Resource, ...]:
        return tuple(it for it in self.resources if it.kind not in self.keep)

    @property
    def waiting(self) -> bool:
        """Whether the release has come to a guarded kind, and goes on only when it is asked to."""
        return self.deferred and self.leftovers[0].kind in self.guarded


class Scope(State):
    leases: tuple[Lease, ...] = ()

    def lease(self, name: str) -> Lease | None:
        return next((lease for lease in self.leases if lease.name == name), None)

    @property
    def leftovers(self) -> tuple[Resource, ...]:
        """What unfinished releases still owe. The scope is blocked for as long as there is any."""
        return tuple(it for lease in self.leases if lease.releasing for it in lease.leftovers)


class Hold(Command):
    """Record resources that are about to be acquired, in a new lease or in one that is held.

    They are released in the order given, after the first `position` of those already there.
    """

    lease: str
    resources: tuple[Resource, ...]
    holder: str = ""
    position: int = 0


class Identify(Command):
    """Fill in the identity of a held resource, now that it is acquired."""

    lease: str
    resource: Resource


class Withdraw(Command):
    """Take a resource out of a held lease, since it is certain that it was never acquired."""

    lease: str
    resource: Resource


class Release(Command):
    """`keep` replaces the kinds to pass over; None leaves an earlier choice as it is."""

    lease: str
    keep: tuple[str, ...] | None = None


class Guard(Command):
    """After a setback, these kinds are to wait for another `Release`. It replaces earlier kinds."""

    lease: str
    kinds: tuple[str, ...]


class Disown(Command):
    """End a held lease and release nothing: its resources are somebody else's now."""

    lease: str


class WriteOff(Command):
    """These count as gone, wherever they are in the lease, since their host has vanished."""

    lease: str
    resources: tuple[Resource, ...]


class RequireClear(Command):
    """For `send_all`: refuses the commit while cleanup is pending; if `vacant`, also while held."""

    vacant: bool = False


class NoteReleased(Command):
    lease: str
    resource: Resource


class NoteFailure(Command):
    lease: str
    resource: Resource
    error: str


class NoteWaitEnded(Command):
    """A caller is about to be told that the release is incomplete."""

    lease: str


class NoteHolderGone(Command):
    lease: str
    holder: str


class LeaseTaken(Event):
    lease: str
    resources: tuple[Resource, ...]
    holder: str


class LeaseExtended(Event):
    lease: str
    resources: tuple[Resource, ...]
    position: int


class ResourceIdentified(Event):
    lease: str
    resource: Resource


class ResourceWithdrawn(Event):
    lease: str
    resource: Resource


class ReleaseBegun(Event):
    lease: str
    reason: Literal["asked", "holder_gone"]


class KeepChosen(Event):
    lease: str
    kinds: tuple[str, ...]


class KindsGuarded(Event):
    lease: str
    kinds: tuple[str, ...]


class ReleaseDeferred(Event):
    lease: str


class ReleaseConfirmed(Event):
    lease: str


class ResourceReleased(Event):
    lease: str
    resource: Resource


class ResourceWrittenOff(Event):
    lease: str
    resource: Resource


class CleanupFailed(Event):
    lease: str
    error: str
    leftovers: tuple[Resource, ...]
    """The first is the one that failed."""


class LeaseEnded(Event):
    lease: str
    kept: tuple[Resource, ...]


class ReleaseResource(Effect):
    lease: str
    resource: Resource


class OutliveHolder(Effect):
    """Runs only once the holder is gone."""

    lease: str
    holder: str


CleanupCommand = (
    Hold
    | Identify
    | Withdraw
    | Release
    | Guard
    | Disown
    | WriteOff
    | RequireClear
    | NoteReleased
    | NoteFailure
    | NoteWaitEnded
    | NoteHolderGone
)
CleanupEvent = (
    LeaseTaken
    | LeaseExtended
    | ResourceIdentified
    | ResourceWithdrawn
    | ReleaseBegun
    | KeepChosen
    | KindsGuarded
    | ReleaseDeferred
    | ReleaseConfirmed
    | ResourceReleased
    | ResourceWrittenOff
    | CleanupFailed
    | LeaseEnded
)


def decide(state: Scope, command: CleanupCommand, ctx: Context) -> list[CleanupEvent]:
    if isinstance(command, RequireClear):
        require_clear(state, ctx.key, command.vacant)
        return []
    name, lease = command.lease, state.lease(command.lease)
    if isinstance(command, Hold):
        require_clear(state, ctx.key)
        return _hold(lease, command)
    if lease is None:
        if isinstance(command, Identify):
            raise Refused("not_held", f"{ctx.key!r} has no lease {name!r}")
        return []
    match command:
        case Identify() | Disown() if lease.releasing:
            raise Refused("cleanup_pending", f"lease {name!r} of {ctx.key!r} is being released")
        case Identify(_, resource) if resource not in lease.resources:
            if replace(resource, identity="") not in lease.resources:
                raise Refused("not_held", f"lease {name!r} is not waiting to identify {resource}")
            return [ResourceIdentified(name, resource)]
        case Withdraw(_, resource) if resource in lease.resources and not lease.releasing:
            last = lease.resources == (resource,)
            return [ResourceWithdrawn(name, resource), *([LeaseEnded(name, ())] if last else [])]
        case Disown():
            return [LeaseEnded(name, lease.resources)]
        case WriteOff(_, resources):
            return _write_off(lease, set(resources))
        case Release(_, keep):
            return _release(lease, "asked", lease.keep if keep is None else keep)
        case Guard(_, kinds) if kinds != lease.guarded:
            return [KindsGuarded(name, kinds)]
        case NoteWaitEnded() if lease.releasing and lease.guarded and not lease.deferred:
            return [ReleaseDeferred(name)]
        case NoteHolderGone(_, holder) if holder == lease.holder:
            return _release(lease, "holder_gone", lease.keep)
        case NoteReleased(_, resource) if resource == _step(lease):
            if len(lease.leftovers) > 1:
                return [ResourceReleased(name, resource)]
            kept = tuple(it for it in lease.resources if it != resource)
            return [ResourceReleased(name, resource), LeaseEnded(name, kept)]
        case NoteFailure(_, resource, error) if resource == _step(lease):
            return [CleanupFailed(name, error or "no reason was given", lease.leftovers)]
    return []


def require_clear(state: Scope, scope: str, vacant: bool = False) -> None:
    if state.leftovers:
        raise Refused(
            "cleanup_pending",
            f"{scope!r} has yet to release {', '.join(map(str, state.leftovers))}: "
            "wait for that, or run `durafold retry` if it has failed",
        )
    if vacant and state.leases:
        raise Refused("scope_in_use", f"{scope!r} is in use by lease {state.leases[0].name!r}")


def _hold(lease: Lease | None, command: Hold) -> list[CleanupEvent]:
    name, held = command.lease, lease.resources if lease else ()
    if not (name and command.resources and all(it.name for it in command.resources)):
        raise Refused("bad_lease", "a lease needs a name, and resources that each have one")
    if not _HOLDER.fullmatch(command.holder):
        raise Refused("bad_lease", "a holder must be empty, or come from this_process()")
    if command.position < 0:
        raise Refused("bad_lease", f"a position must be 0 or more, not {command.position}")
    if lease is not None and lease.holder != command.holder:
        raise Refused("lease_conflict", f"lease {name!r} has another holder: use another name")
    known, new = {(it.kind, it.name): it for it in held}, []
    for resource in command.resources:
        if not KIND.fullmatch(resource.kind):
            raise Refused("bad_lease", f"{resource.kind!r} can't name a kind: {KIND_RULE}")
        if resource.host and not KIND.fullmatch(resource.host):
            raise Refused("bad_lease", "a resource's host must be empty, or come from this_host()")
        if (same := known.get((resource.kind, resource.name))) is None:
            known[resource.kind, resource.name] = resource
            new.append(resource)
        elif resource.identity not in ("", same.identity) or resource.host != same.host:
            raise Refused("lease_conflict", f"lease {name!r} already holds another {resource}")
    if len(known) > MOST_RESOURCES:
        raise Refused("bad_lease", f"a lease holds at most {MOST_RESOURCES} resources: split it")
    if lease is None:
        return [LeaseTaken(name, tuple(new), command.holder)]
    return [LeaseExtended(name, tuple(new), command.position)] if new else []


def _release(
    lease: Lease, reason: Literal["asked", "holder_gone"], keep: tuple[str, ...]
) -> list[CleanupEvent]:
    events: list[CleanupEvent] = [] if lease.releasing else [ReleaseBegun(lease.name, reason)]
    if lease.deferred and reason == "asked":
        events.append(ReleaseConfirmed(lease.name))
    if set(keep) != set(lease.keep):
        events.append(KeepChosen(lease.name, keep))
    if all(it.kind in keep for it in lease.resources):
        events.append(LeaseEnded(lease.name, lease.resources))
    return events


def _write_off(lease: Lease, gone: set[Resource]) -> list[CleanupEvent]:
    events: list[CleanupEvent] = [
        ResourceWrittenOff(lease.name, it) for it in lease.resources if it in gone
    ]
    if gone.issuperset(lease.leftovers):
        kept = tuple(it for it in lease.resources if it not in gone)
        events.append(LeaseEnded(lease.name, kept))
    return events


def _step(lease: Lease) -> Resource | None:
    return lease.leftovers[0] if lease.releasing and not lease.waiting else None


def evolve(state: Scope, event: CleanupEvent) -> Scope:
    if isinstance(event, LeaseTaken):
        return Scope((*state.leases, Lease(event.lease, event.resources, event.holder)))
    leases = (_evolve_lease(it, event) if it.name == event.lease else it for it in state.leases)
    return Scope(tuple(lease for lease in leases if lease is not None))


def _evolve_lease(lease: Lease, event: CleanupEvent) -> Lease | None:
    held = lease.resources
    match event:
        case LeaseExtended(_, resources, position):
            return replace(lease, resources=held[:position] + resources + held[position:])
        case ResourceIdentified(_, resource):
            vague = replace(resource, identity="")
            return replace(lease, resources=tuple(resource if it == vague else it for it in held))
        case ReleaseBegun(_, reason):
            unasked = reason == "holder_gone"
            return replace(lease, releasing=True, deferred=unasked and bool(lease.guarded))
        case KindsGuarded(_, kinds):
            return replace(lease, guarded=kinds, deferred=lease.deferred and bool(kinds))
        case ReleaseDeferred() | ReleaseConfirmed():
            return replace(lease, deferred=isinstance(event, ReleaseDeferred))
        case KeepChosen(_, kinds):
            return _changed(lease, replace(lease, keep=kinds))
        case ResourceWrittenOff(_, resource):
            rest = tuple(it for it in held if it != resource)
            return _changed(lease, replace(lease, resources=rest))
        case ResourceReleased(_, resource) | ResourceWithdrawn(_, resource):
            return replace(lease, resources=tuple(it for it in held if it != resource), error="")
        case CleanupFailed(_, error):
            failed = replace(lease, failures=lease.failures + 1, error=error)
            return replace(failed, deferred=bool(lease.guarded))
    return None


def _changed(before: Lease, after: Lease) -> Lease:
    """An error stays for as long as its step does."""
    return after if after.leftovers[:1] == before.leftovers[:1] else replace(after, error="")


def pending(state: Scope) -> list[ReleaseResource | OutliveHolder]:
    effects: list[ReleaseResource | OutliveHolder] = []
    for lease in state.leases:
        if (resource := _step(lease)) is not None:
            effects.append(ReleaseResource(lease.name, resource))
        elif lease.holder and not lease.releasing:
            effects.append(OutliveHolder(lease.name, lease.holder))
    return effects


def is_vacant(state: Scope) -> bool:
    return not state.leases


def every_lease_has_something_to_release(state: Scope) -> bool:
    return all(lease.leftovers for lease in state.leases)


def nothing_is_listed_twice(state: Scope) -> bool:
    listed = [(lease.name, it.kind, it.name) for lease in state.leases for it in lease.resources]
    names = [lease.name for lease in state.leases]
    return len(set(listed)) == len(listed) and len(set(names)) == len(names)


def only_a_release_fails_or_keeps(state: Scope) -> bool:
    return all(
        lease.releasing or not (lease.failures or lease.keep or lease.deferred)
        for lease in state.leases
    )


cleanup = Machine(
    "cleanup",
    Scope,
    decide,
    evolve,
    pending,
    invariants=[
        every_lease_has_something_to_release,
        nothing_is_listed_twice,
        only_a_release_fails_or_keeps,
    ],
    final=is_vacant,
    retain=RETAIN,
)
