"""Which instances of the built-in machines may be erased by hand.

Their states are the only record of processes, boxes and files that outlive an engine, also while
they owe no effect. To erase such a record would leak what it names.
"""

from collections.abc import Callable
from typing import Any

from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance

_SUPERVISED = "it is the supervisor's, which itself erases finished jobs and pruned releases"

_IN_USE: dict[str, tuple[Callable[[Any], object], str]] = {
    "box": (lambda it: it.phase != "absent" or it.create, "its box would be leaked: delete that"),
    "box-id": (lambda it: it.owner and not it.gone_for, "its box may still exist: delete that"),
    "cleanup": (lambda it: it.leases, "what it holds would be leaked: release that"),
    "session": (lambda it: it.holder is not None, "it is open: close it"),
    "workspace": (lambda it: it.draft, "it is being written"),
}


def why_kept(machine: AnyMachine, instance: Instance) -> str | None:
    """None if it may go."""
    if instance.fault is not None:
        return "this durafold can't read it, so it may be in use"
    is_in_use, why = _IN_USE.get(machine.name, (None, _SUPERVISED))
    if is_in_use is None or is_in_use(instance.state):
        return why
    return "its effects have yet to end" if instance.owed else None
