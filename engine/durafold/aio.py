"""durafold for asyncio programs: `async with durafold.aio.open_engine(...) as engine`."""

from durafold.runtime.front_ends.aio import Engine, open_engine

__all__ = ["Engine", "open_engine"]
