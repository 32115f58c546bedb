"""Waits that concern more than one instance, for requests and the owner's own tasks."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

import trio

from durafold import Engine, HistoryCompacted, Machine, Record


async def next_event(
    engine: Engine,
    after: int,
    machines: Iterable[Machine[Any, Any, Any]],
    matters: Callable[[Record], object] = lambda record: True,
) -> None:
    """Until such an event has come since `after`: the `engine.seq` before the states were read."""

    async def follow(machine: Machine[Any, Any, Any]) -> None:
        with contextlib.suppress(HistoryCompacted):  # Any of the dropped events may have mattered.
            async for record in engine.subscribe(after, machine=machine):
                if matters(record):
                    return

    await first_of(*(partial(follow, machine) for machine in machines))


async def first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    async def run(wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for wait in waits:
                nursery.start_soon(run, wait)
    except ExceptionGroup as group:  # The engine has ended, which each of them was told.
        raise group.exceptions[0] from None
