"""The rules for a slot's cgroup. A slot is a process's key: its name, release and replica.

A group is the one resource of a `cleanup` lease, which is named after the generation and lies in
the slot's scope.

Invariants:

- A slot has at most one lease, and so at most one group.
- A group is in a lease before it is made, and identified there before anything runs in it. So a
  group that is not identified is never killed, and no other generation's group ever is.
- While a slot's group is being closed, nothing is spawned in that slot, with or without a group.
- `strict` runs in a group with all its limits, or not at all.
- `best-effort` without a subtree takes no lease.
- The query and the spawn come to their verdict by the same function, `judge`.
"""

from typing import Literal, NamedTuple

from durafold.kits.cleanup.model import Resource, Scope
from durafold.supervisor.containment import cgroups
from durafold.supervisor.containment.subtree import Obstacle, Subtree, controller_of
from durafold.supervisor.process.specs import Spec

KIND = "cgroup"
SCOPE_PREFIX = "slot/"


class Wish(NamedTuple):
    strict: bool
    limits: dict[str, str]
    """Control files, and what to write to them."""


class Verdict(NamedTuple):
    """What a spawn comes to."""

    outcome: Literal["cgroup", "tracking", "refused"]
    obstacle: Obstacle | None = None
    """What is, or would be, in the way of a strict spawn."""
    code: Literal["strict_required", "cleanup_pending", "group_in_use"] | None = None
    """Of the refusal."""


_POPULATED = Obstacle("group_populated", "its cgroup already has processes in it")
_FULL = Obstacle("cannot_prepare", "the subtree is at its cgroup.max.descendants or .depth")


def scope_of(slot: str) -> str:
    return SCOPE_PREFIX + canonical(slot)


def canonical(slot: str) -> str:
    """The first replica has the key `web` or `web#0`, depending on `replicas`. It is one slot."""
    return slot.removesuffix("#0")


def wish_of(spec: Spec, default_limits: dict[str, str]) -> Wish:
    return Wish(spec.strict, default_limits if spec.limits is None else spec.limits)


def judge(
    wish: Wish, scope: Scope, generation: str | None, subtree: Subtree | Obstacle, populated: bool
) -> Verdict:
    """`populated` is about the slot's path.

    The lease of `generation` is no obstacle: a query about a running process asks about the spawn
    that follows its end.
    """
    if why := why_blocked(scope):
        return Verdict("refused", Obstacle("cleanup_pending", why), "cleanup_pending")
    if any(lease.name != generation for lease in scope.leases) or (populated and not scope.leases):
        # Falling back would run a second copy beside whatever is in there.
        return Verdict("refused", _POPULATED, "strict_required" if wish.strict else "group_in_use")
    if isinstance(subtree, Obstacle):
        return without_group(wish, subtree)
    if subtree.full and not scope.leases:
        return without_group(wish, _FULL)
    return with_group(wish, unavailable(subtree, wish.limits))


def unavailable(subtree: Subtree, limits: dict[str, str]) -> dict[str, str]:
    lacking = (file for file in limits if controller_of(file) not in subtree.controllers)
    return dict.fromkeys(lacking, "the subtree lacks that controller")


def without_group(wish: Wish, obstacle: Obstacle) -> Verdict:
    if wish.strict:
        return Verdict("refused", obstacle, "strict_required")
    return Verdict("tracking", obstacle)


def with_group(wish: Wish, unset: dict[str, str]) -> Verdict:
    """`unset` has the limits that can't be set, and why."""
    if not unset:
        return Verdict("cgroup")
    detail = f"{', '.join(sorted(unset))} can't be set: {unset[min(unset)]}"
    obstacle = Obstacle("cannot_prepare", detail)
    return without_group(wish, obstacle) if wish.strict else Verdict("cgroup", obstacle)


def why_blocked(scope: Scope) -> str | None:
    for lease in scope.leases:
        if lease.releasing:
            failure = f" ({lease.error}): `durafold retry` tries again" if lease.error else ""
            return f"the cgroup of an earlier run is not closed yet{failure}"
    return None


def explain(verdict: Verdict) -> str:
    """A refusal, in words that are fit for the event log."""
    assert verdict.obstacle is not None
    prefix = "it requires strict containment, but " if verdict.code == "strict_required" else ""
    return f"{prefix}{verdict.obstacle.detail} [{verdict.code}]"


def resource_of(group: cgroups.Group, realm: str) -> Resource:
    return Resource(KIND, group.path, f"{group.inode}@{realm}")


def group_of(resource: Resource, realm: str) -> cgroups.Group | None:
    """None if it is unidentified, of an earlier boot, or of the original of this data folder."""
    inode, _, its_realm = resource.identity.partition("@")
    ours = resource.kind == KIND and its_realm == realm and inode.isdecimal()
    return cgroups.Group(resource.name, int(inode)) if ours else None


def leased_group(scope: Scope, generation: str | None, realm: str) -> cgroups.Group | None:
    lease = None if generation is None else scope.lease(generation)
    return group_of(lease.resources[0], realm) if lease else None
