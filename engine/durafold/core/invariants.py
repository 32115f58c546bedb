"""Calls a machine's invariants."""

from durafold.core.annotations import title
from durafold.core.machine import AnyMachine
from durafold.core.values import State


def broken_invariant(machine: AnyMachine, state: State) -> str | None:
    """The name of the first invariant that returns False or raises, with what it raised."""
    for invariant in machine.invariants:
        try:
            verdict = invariant(machine._copy(state))
        except Exception as error:
            return f"{title(invariant)} ({str(error) or type(error).__name__})"
        if verdict is not None and not verdict:
            return title(invariant)
    return None
