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

from durafold.kits.cleanup.model import Scope
from durafold.supervisor.process.specs import Spec

KIND = "cgroup"
SCOPE_PREFIX = "slot/"

Reason = Literal[
    "no_delegation",
    "outside_subtree",
    "unsupported_kernel",
    "cannot_prepare",
    "group_populated",
    "cleanup_pending",
]


class Obstacle(NamedTuple):
    reason: Reason
    detail: str
    """Has no path in it, so that it may be stored, and shown to anybody."""


class Subtree(NamedTuple):
    path: str
    source: Literal["config", "systemd"]
    controllers: tuple[str, ...]
    full: bool = False
    """It may have no further group."""


class Needs(NamedTuple):
    """What a process asks of its group."""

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


def needs_of(spec: Spec, default_limits: dict[str, str]) -> Needs:
    return Needs(spec.strict, default_limits if spec.limits is None else spec.limits)


def judge(
    needs: Needs, scope: Scope, generation: str | None, subtree: Subtree | Obstacle, populated: bool
) -> Verdict:
    """`populated` is about the slot's path.

    The lease of `generation` is no obstacle: a query about a running process asks about the spawn
    that follows its end.
    """
    if why := why_blocked(scope):
        return Verdict("refused", Obstacle("cleanup_pending", why), "cleanup_pending")
    if any(lease.name != generation for lease in scope.leases) or (populated and not scope.leases):
        # Falling back would run a second copy beside whatever is in there.
        return Verdict("refused", _POPULATED, "strict_required" if needs.strict else "group_in_use")
    if isinstance(subtree, Obstacle):
        return without_group(needs, subtree)
    if subtree.full and not scope.leases:
        return without_group(needs, _FULL)
    return with_group(needs, unavailable(subtree, needs.limits))


def controller_of(file: str) -> str:
    return file.partition(".")[0]


def unavailable(subtree: Subtree, limits: dict[str, str]) -> dict[str, str]:
    lacking = (file for file in limits if controller_of(file) not in subtree.controllers)
    return dict.fromkeys(lacking, "the subtree lacks that controller")


def without_group(needs: Needs, obstacle: Obstacle) -> Verdict:
    if needs.strict:
        return Verdict("refused", obstacle, "strict_required")
    return Verdict("tracking", obstacle)


def with_group(needs: Needs, unset: dict[str, str]) -> Verdict:
    """`unset` has the limits that can't be set, and why."""
    if not unset:
        return Verdict("cgroup")
    detail = f"{', '.join(sorted(unset))} can't be set: {unset[min(unset)]}"
    obstacle = Obstacle("cannot_prepare", detail)
    return without_group(needs, obstacle) if needs.strict else Verdict("cgroup", obstacle)


def why_blocked(scope: Scope) -> str | None:
    for lease in scope.leases:
        if lease.releasing:
            failure = f" ({lease.error}): `durafold retry` tries again" if lease.error else ""
            return f"the cgroup of an earlier run is not closed yet{failure}"
    return None


def why_stuck(scope: Scope) -> str | None:
    """Only once a close has failed. A first attempt is part of an ordinary stop."""
    return why_blocked(scope) if any(lease.failures for lease in scope.leases) else None


def explain(verdict: Verdict) -> str:
    """A refusal, in words that are fit for the event log."""
    assert verdict.obstacle is not None
    prefix = "it requires strict containment, but " if verdict.code == "strict_required" else ""
    return f"{prefix}{verdict.obstacle.detail} [{verdict.code}]"
