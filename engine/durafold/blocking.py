"""durafold for programs without an event loop: `with durafold.blocking.open_engine(...)`."""

from durafold.runtime.front_ends.background import open_blocking as open_engine
from durafold.runtime.front_ends.blocking import Engine

__all__ = ["Engine", "open_engine"]
