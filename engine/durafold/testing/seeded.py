"""Plays the checker's rules by a seed, without Hypothesis: for long runs."""

import random
from collections import Counter
from functools import partial
from typing import Any

from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Model
from durafold.testing.rules import RULES, SEND
from durafold.testing.settling import settle
from durafold.testing.simulation import Simulation, run_simulation
from durafold.testing.wishes import Wishes

_EVERY_RULE = {"send": SEND, **RULES}
_ESSENTIAL = ("send", "run_effect", "advance_time", "restart")
_MOST_SHRINKING_RUNS = 500

_Script = list[tuple[str, tuple[Any, ...]]]


def play_seed(
    model: Model, wishes: Wishes, seed: int, steps: int, patience: int, played: Counter[str]
) -> None:
    chance, script = random.Random(seed), _Script()
    # Each history favours some rules and lacks others, to reach corners that an even mix can't.
    weights = {
        name: rule.weight * (1 if name in _ESSENTIAL else chance.choice((0, 1, 1, 3)))
        for name, rule in _EVERY_RULE.items()
    }

    async def improvise(sim: Simulation) -> None:
        for _ in range(steps):
            names = [it for it, rule in _EVERY_RULE.items() if weights[it] and rule.possible(sim)]
            name = chance.choices(names, [weights[it] for it in names])[0]
            arguments: tuple[Any, ...] = tuple(map(chance.randrange, _EVERY_RULE[name].choices))
            if name == "send":
                arguments = (chance.randrange(1 << 30), *arguments)
            script.append((name, arguments))
            played[name] += 1
            await _step(sim, wishes, name, arguments)
        await settle(sim, patience)

    try:
        run_simulation(model, improvise)
    except Counterexample as found:
        shortest = _shrink(model, wishes, script, patience, found)
        raise shortest from shortest.__cause__


async def _step(sim: Simulation, wishes: Wishes, name: str, arguments: tuple[Any, ...]) -> None:
    if name == "send":
        if not (offers := wishes.at(sim.scene())):
            return
        arguments = (offers[arguments[0] % len(offers)], *arguments[1:])
    _EVERY_RULE[name].play(sim, *arguments)
    await sim.rest()


async def _perform(wishes: Wishes, script: _Script, patience: int, sim: Simulation) -> None:
    for name, arguments in script:
        if _EVERY_RULE[name].possible(sim):
            await _step(sim, wishes, name, arguments)
    await settle(sim, patience)


def _shrink(
    model: Model, wishes: Wishes, script: _Script, patience: int, found: Counterexample
) -> Counterexample:
    """Leaves out one step after another, for as long as something still goes wrong."""
    place, shrunk = len(script), False
    for _ in range(_MOST_SHRINKING_RUNS):
        if place == 0:
            if not (shrunk and script):
                break
            place, shrunk = len(script), False
        place -= 1
        shorter = script[:place] + script[place + 1 :]
        try:
            run_simulation(model, partial(_perform, wishes, shorter, patience))
        except Counterexample as again:
            script, found, shrunk = shorter, again, True
    return found
