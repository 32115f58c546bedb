"""Plays the checker's rules by a seed, without Hypothesis: for long runs."""

import random
from collections import Counter

from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Model
from durafold.testing.rules import rules_for
from durafold.testing.scripts import TIGHT, Line, play, shorten
from durafold.testing.settling import settle
from durafold.testing.simulation import Simulation, run_simulation
from durafold.testing.wishes import Wishes

_ESSENTIAL = (
    "send",
    "run_effect",
    "advance_time",
    "restart",
    "release_lock",
    "free_disk",
    "start_new",
)
_TIGHT_SHARE = 0.25


def play_seed(
    model: Model, wishes: Wishes, seed: int, steps: int, patience: int, played: Counter[str]
) -> None:
    chance, script = random.Random(seed), list[Line]()
    rules = rules_for(model)
    # Each history favours some rules and lacks others, to reach corners that an even mix can't.
    weights = {
        name: rule.weight * (1 if name in _ESSENTIAL else chance.choice((0, 1, 1, 3)))
        for name, rule in rules.items()
    }

    if chance.random() < _TIGHT_SHARE:
        script.append(TIGHT)

    async def improvise(sim: Simulation) -> None:
        for _ in range(steps):
            names = [name for name, rule in rules.items() if weights[name] and rule.possible(sim)]
            name = chance.choices(names, [weights[it] for it in names])[0]
            script.append((name, tuple(map(chance.randrange, rules[name].choices))))
            played[name] += 1
            await play(sim, wishes, script[-1])
        await settle(sim, patience)

    try:
        run_simulation(model, improvise, TIGHT in script)
    except Counterexample as found:
        shortest = shorten(model, wishes, script, patience, found)
        raise shortest from shortest.__cause__
