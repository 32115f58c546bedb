"""The machine that a verb is told by its name."""

from collections.abc import Collection

from durafold import Refused
from durafold.core.machine import AnyMachine
from durafold.log.store import Source
from durafold.supervisor.spelling import nearest
from durafold_projections.history.replay import History, built_in
from durafold_projections.history.stored import Present, instances

_MOST_NAMED = 20


def built_in_of(source: Source, name: str) -> AnyMachine | None:
    """None for a user's machine, even one that has a built-in one's name.

    It goes by one instance. With none, the name decides.
    """
    if (machine := built_in(name)) is None:
        return None
    first = Present(source, [name]).read(lambda cache: next(instances(cache, name), None))
    if first is None:
        return machine
    history = History(source, [], name, first[0], strands=True)
    next((it for it in history.steps() if not it.is_gone), None)
    return None if name in history.unloaded else machine


def unknown_machine(name: str, known: Collection[str]) -> Refused:
    if near := nearest(name, known):
        advice = f"Did you mean {near!r}?"
    else:
        advice = f"It has: {', '.join(sorted(known)[:_MOST_NAMED]) or 'none'}"
    return Refused("unknown_machine", f"this log has no machine named {name[:200]!r}. {advice}")
