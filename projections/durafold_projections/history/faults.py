"""Goes back to the event at which a replay failed."""

from typing import Any

from msgspec import Struct

from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.store import Source
from durafold_projections.history.replay import History, InvariantBroken, Step


class Scene(Struct, frozen=True):
    """An event, and its instance just before it."""

    entry: Entry
    machine: AnyMachine
    before: Any
    version: int
    step: Step | None = None
    """None if `evolve` gave no state."""


def scene_of(source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry) -> Scene:
    """The instance is replayed anew, since `evolve` may have changed a list before it raised."""
    history = _up_to(source, apps, machine, entry, entry.seq - 1)
    instance = history.instance(entry.machine, entry.key)
    before = history.fold.state(machine, entry.key)
    return Scene(entry, machine, before, instance.version if instance else 0)


def first_to_break(
    source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry
) -> tuple[Scene, InvariantBroken]:
    """Of the events that were committed with `entry`, the one after which it stayed broken."""
    history = _up_to(source, apps, machine, entry, (entry.commit or entry.seq) - 1)
    culprit, invariant = None, ""
    for step in history.steps(entry.seq):
        broken = broken_invariant(machine, step.after)
        if broken is None:
            culprit = None
        elif culprit is None:
            culprit, invariant = step, broken
    if culprit is None:  # The invariant is not a function of the state alone.
        raise InvariantBroken(entry.machine, entry.key, "an impure invariant", entry, entry.seq)
    entry = culprit.entry
    scene = Scene(entry, machine, culprit.before, culprit.version - 1, culprit)
    return scene, InvariantBroken(entry.machine, entry.key, invariant, entry, entry.seq)


def _up_to(
    source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry, seq: int
) -> History:
    history = History(source, list(dict.fromkeys([*apps, machine])), entry.machine, entry.key)
    history.advance(max(seq, history.first - 1))
    return history
