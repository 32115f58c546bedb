"""Check any machine under every crash.

`given` tests one decision. A `Model` puts machines in a `World`; `explore` visits all its states
within bounds, and `check` and `simulate` run it on the real engine with a disk that fails. A flow
needs no world of its own, and `Services` is a ready-made one. `VirtualTime` runs the real
handlers on a clock that the test moves.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from durafold.testing.checker import Checked, check, simulate
    from durafold.testing.counterexample import Counterexample
    from durafold.testing.explorer import Exploration, explore
    from durafold.testing.ledger import Call, Ledger
    from durafold.testing.model import Model
    from durafold.testing.requests import ReadAndSend
    from durafold.testing.scenario import Scenario, given
    from durafold.testing.services import Idempotent, Service, Services
    from durafold.testing.transitions import Transition
    from durafold.testing.virtual_time import VirtualTime
    from durafold.testing.world import Outcome, Scene, World
else:
    # Loaded on first use, since they need trio and `durafold graph` does not.
    _HOMES = {
        "checker": ("Checked", "check", "simulate"),
        "counterexample": ("Counterexample",),
        "explorer": ("Exploration", "explore"),
        "ledger": ("Call", "Ledger"),
        "model": ("Model",),
        "requests": ("ReadAndSend",),
        "scenario": ("Scenario", "given"),
        "services": ("Idempotent", "Service", "Services"),
        "transitions": ("Transition",),
        "virtual_time": ("VirtualTime",),
        "world": ("Outcome", "Scene", "World"),
    }

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Call",
    "Checked",
    "Counterexample",
    "Exploration",
    "Idempotent",
    "Ledger",
    "Model",
    "Outcome",
    "ReadAndSend",
    "Scenario",
    "Scene",
    "Service",
    "Services",
    "Transition",
    "VirtualTime",
    "World",
    "check",
    "explore",
    "given",
    "simulate",
]
