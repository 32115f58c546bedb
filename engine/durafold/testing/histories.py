"""Plays one random history of the checker's rules. `check` and `simulate` both come here."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Commit, Model
from durafold.testing.rules import calm_weights, rules_for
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


@dataclass
class Histories:
    model: Model
    wishes: Wishes
    steps: int
    patience: int
    made_up: Sequence[Commit] = ()
    """Commands to send beside those that the explorer would."""
    made_up_share: float = 0.5
    played: Counter[str] = field(default_factory=Counter)
    script: list[Line] = field(default_factory=list)
    """Of the latest history."""

    def play(self, seed: int, calm: bool = False) -> None:
        """Raises a shortened `Counterexample`."""
        chance, rules = random.Random(seed), rules_for(self.model)
        # Each history favours some rules and lacks others, to reach corners that an even mix can't.
        mix = {
            name: rule.weight * (1 if name in _ESSENTIAL else chance.choice((0, 1, 1, 3)))
            for name, rule in rules.items()
        }
        script = self.script = [TIGHT] if chance.random() < _TIGHT_SHARE else []

        async def improvise(sim: Simulation) -> None:
            if calm and self.wishes.starts:  # Or half of the runs would be cancelled unstarted.
                script.append(("send", (chance.choice(self.wishes.starts), 0, 0)))
                await play(sim, self.wishes, script[-1])
            for _ in range(self.steps):
                weights = calm_weights(sim) if calm else mix
                names = [it for it, weight in weights.items() if weight and rules[it].possible(sim)]
                name = chance.choices(names, [weights[it] for it in names])[0]
                arguments: tuple[object, ...] = tuple(map(chance.randrange, rules[name].choices))
                if name == "send" and self.made_up and chance.random() < self.made_up_share:
                    arguments = (chance.choice(self.made_up), *arguments[1:])
                script.append((name, arguments))
                self.played[name] += 1
                await play(sim, self.wishes, script[-1])
            await settle(sim, self.patience)

        try:
            run_simulation(self.model, improvise, TIGHT in script)
        except Counterexample as found:
            shortest = shorten(self.model, self.wishes, script, self.patience, found)
            raise shortest from shortest.__cause__
