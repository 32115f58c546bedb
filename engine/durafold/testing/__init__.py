"""Check any machine under every crash.

`given` tests one decision. A `Model` puts machines in a `World`; `explore` visits all its states
within bounds, and `check` and `simulate` run it on the real engine with a disk that fails.
"""

from durafold.testing.checker import Checked, check, simulate
from durafold.testing.counterexample import Counterexample
from durafold.testing.decisions import Transition
from durafold.testing.explorer import Exploration, explore
from durafold.testing.model import Model
from durafold.testing.scenario import Scenario, given
from durafold.testing.world import Outcome, Scene, World

__all__ = [
    "Checked",
    "Counterexample",
    "Exploration",
    "Model",
    "Outcome",
    "Scenario",
    "Scene",
    "Transition",
    "World",
    "check",
    "explore",
    "given",
    "simulate",
]
