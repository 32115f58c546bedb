"""Calls a machine's invariants."""

from collections.abc import Coroutine, Generator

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
        if isinstance(verdict, (Generator, Coroutine)):  # It would be true, whatever it gave.
            verdict.close()
            return f"{title(invariant)} (it gave a {type(verdict).__name__}: is all(...) missing?)"
        if verdict is not None and not verdict:
            return title(invariant)
    return None
