"""durafold for programs without an event loop: `with durafold.blocking.open_engine(...)`."""

from durafold.runtime.front_ends.background import open_blocking as open_engine
from durafold.runtime.front_ends.blocking import Engine
from durafold.runtime.front_ends.declared_blocking import DeclaredEngine, declare_engine

__all__ = ["DeclaredEngine", "Engine", "declare_engine", "open_engine"]
