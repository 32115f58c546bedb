"""durafold for asyncio programs: `async with durafold.aio.open_engine(...) as engine`."""

from durafold.runtime.front_ends.aio import Engine, open_engine
from durafold.runtime.front_ends.declared_aio import DeclaredEngine, declare_engine

__all__ = ["DeclaredEngine", "Engine", "declare_engine", "open_engine"]
