"""One cloud sandbox for each owner, however often the program is killed.

Open an engine with `MACHINES` and `handlers(provider)`, and use it through `Boxes`.
"""

from durafold.kits.box.boat.client import Boat
from durafold.kits.box.boat.provider import ExecResult, Provider, ProviderError, Sighting
from durafold.kits.box.boat.service import Call, Sandbox
from durafold.kits.box.boat.simulator import Simulator
from durafold.kits.box.boxes import Boxes, ReadyBox
from durafold.kits.box.calls import BoxError
from durafold.kits.box.view import BoxRecord
from durafold.kits.box.wiring import MACHINES, handlers

__all__ = [
    "MACHINES",
    "Boat",
    "BoxError",
    "BoxRecord",
    "Boxes",
    "Call",
    "ExecResult",
    "Provider",
    "ProviderError",
    "ReadyBox",
    "Sandbox",
    "Sighting",
    "Simulator",
    "handlers",
]
