"""Tells a cycle of sends and reactions from a long chain of them.

Whatever else commits, such as a caller, a timer or a handler, is the *origin* of all that follows
from it. Each entry of a send or a reaction has a `Lap`, which the table keeps with its instance,
so the count holds across processes and restarts:

    work that is               depth      rounds of an instance
    a chain of instances       grows      stay low
    a fan-out, or a hub        stays low  may grow
    fed from outside           starts over with each newer origin
    a cycle                    grows      grow

`retry` starts a parked cycle's count over.
"""

from collections.abc import Iterable

from durafold.core.machine import AnyMachine
from durafold.log.entry import Lap

_CHAIN_FACTOR = 100
"""A chain that meets no instance twice may be so many times `max_rounds` long."""


def cause_of(laps: Iterable[Lap]) -> Lap:
    """Of the instances that a commit rests on: the deepest of those with the newest origin."""
    return max(laps, key=lambda it: (it.origin, it.depth))


def next_lap(old: Lap, cause: Lap, is_own: bool, has_opened: bool) -> Lap:
    """Of an instance that the commit writes. Only a new effect can take a cycle further."""
    rounds = old.rounds if old.origin >= cause.origin else 0
    depth = cause.depth + (has_opened or not is_own)
    return Lap(max(old.origin, cause.origin), depth, rounds + has_opened)


def complaint(machine: AnyMachine, own: Lap, cause: Lap) -> str | None:
    """Why an instance's sends and reactions are to stop, if they are."""
    most = machine.max_rounds
    advice = f"If that is meant, raise max_rounds of {machine.name}"
    if own.origin >= cause.origin and min(own.rounds, cause.depth) > most:
        return (
            f"a cycle of sends or reactions has come back to this instance {most:,} times with no "
            f"command from outside. {advice}"
        )
    if cause.depth > most * _CHAIN_FACTOR:
        return (
            f"a chain of sends or reactions has gone on for {most * _CHAIN_FACTOR:,} steps with no "
            f"command from outside. {advice}"
        )
    return None
