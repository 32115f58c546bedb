"""A history as a list of rules and their arguments, which can be played again, and shortened."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Model
from durafold.testing.rules import rules_for
from durafold.testing.settling import settle
from durafold.testing.simulation import Simulation, run_simulation
from durafold.testing.wishes import Wishes

Line = tuple[str, tuple[Any, ...]]
"""The first argument of a send is its commit, or the number of one that is on offer."""

TIGHT: Line = ("little_memory", ())
"""No rule: a script that begins with it is played by engines that have little memory."""

_MOST_SHRINKING_RUNS = 500
_MOST_SAMPLES = 8


async def play(sim: Simulation, wishes: Wishes, line: Line) -> None:
    name, arguments = line
    if name == "send" and isinstance(arguments[0], int):
        if not (offers := wishes.at(sim.scene())):
            return
        arguments = (offers[arguments[0] % len(offers)], *arguments[1:])
    rules_for(sim.model)[name].play(sim, *arguments)
    await sim.rest()


async def perform(wishes: Wishes, script: list[Line], patience: int, sim: Simulation) -> None:
    for line in script:
        if line != TIGHT and rules_for(sim.model)[line[0]].possible(sim):
            await play(sim, wishes, line)
    await settle(sim, patience)


def failure_of(
    model: Model, wishes: Wishes, script: list[Line], patience: int
) -> Counterexample | None:
    try:
        run_simulation(model, partial(perform, wishes, script, patience), TIGHT in script)
    except Counterexample as found:
        return found
    return None


def shorten(
    model: Model, wishes: Wishes, script: list[Line], patience: int, found: Counterexample
) -> Counterexample:
    """Takes one line after another out of `script`, for as long as something still goes wrong."""
    runs = 0

    def still_fails(simpler: list[Line]) -> bool:
        nonlocal found, runs
        if (runs := runs + 1) > _MOST_SHRINKING_RUNS:
            return False
        if (again := failure_of(model, wishes, simpler, patience)) is not None:
            script[:], found = simpler, again
        return again is not None

    before = None
    while script != before:
        before = list(script)
        for place in reversed(range(len(script))):
            still_fails(script[:place] + script[place + 1 :])
        for place, line in enumerate(script):
            for plainer in _plainer(line):
                if still_fails([*script[:place], plainer, *script[place + 1 :]]):
                    break
    return found


def _plainer(line: Line) -> Iterator[Line]:
    """One death for many. For a send with made-up fields, the explorer's first samples."""
    name, arguments = line
    if name == "crash_loop":
        yield "kill_engine", (0,)
    if name == "send" and not isinstance(arguments[0], int):
        yield from ((name, (number, *arguments[1:])) for number in range(_MOST_SAMPLES))
