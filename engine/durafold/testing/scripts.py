"""A history as a list of rules and their arguments, which can be played again, and shortened."""

from functools import partial
from typing import Any

from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Model
from durafold.testing.rules import RULES
from durafold.testing.settling import settle
from durafold.testing.simulation import Simulation, run_simulation
from durafold.testing.wishes import Wishes

Line = tuple[str, tuple[Any, ...]]
"""The first argument of a send is its commit, or the number of one that is on offer."""

_MOST_SHRINKING_RUNS = 500


async def play(sim: Simulation, wishes: Wishes, line: Line) -> None:
    name, arguments = line
    if name == "send" and isinstance(arguments[0], int):
        if not (offers := wishes.at(sim.scene())):
            return
        arguments = (offers[arguments[0] % len(offers)], *arguments[1:])
    RULES[name].play(sim, *arguments)
    await sim.rest()


async def perform(wishes: Wishes, script: list[Line], patience: int, sim: Simulation) -> None:
    for line in script:
        if RULES[line[0]].possible(sim):
            await play(sim, wishes, line)
    await settle(sim, patience)


def shorten(
    model: Model, wishes: Wishes, script: list[Line], patience: int, found: Counterexample
) -> Counterexample:
    """Leaves out one line after another, for as long as something still goes wrong."""
    place, shortened = len(script), False
    for _ in range(_MOST_SHRINKING_RUNS):
        if place == 0:
            if not (shortened and script):
                break
            place, shortened = len(script), False
        place -= 1
        shorter = script[:place] + script[place + 1 :]
        try:
            run_simulation(model, partial(perform, wishes, shorter, patience))
        except Counterexample as again:
            script, found, shortened = shorter, again, True
    return found
