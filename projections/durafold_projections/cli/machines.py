"""The machine that a verb is told by its name."""

from collections.abc import Collection

from durafold import Refused
from durafold.supervisor.spelling import nearest

_MOST_NAMED = 20


def unknown_machine(name: str, known: Collection[str]) -> Refused:
    if near := nearest(name, known):
        advice = f"Did you mean {near!r}?"
    else:
        advice = f"It has: {', '.join(sorted(known)[:_MOST_NAMED]) or 'none'}"
    return Refused("unknown_machine", f"this log has no machine named {name[:200]!r}. {advice}")
