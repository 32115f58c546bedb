"""The process machine's handlers. They report what the world did, and decide nothing."""

from typing import Protocol

from durafold import Attempt, Handler, Retry
from durafold.machines.process import vocabulary as v
from durafold.system.children import Exited, NotStarted, Seen, Slot, Started
from durafold.system.identity import Identity

_RETRY = Retry(max_delay=2.0)


class World(Protocol):
    """All that the handlers can do. `durafold.system.children.Children` is the real one."""

    async def spawn(self, slot: Slot, digest: str) -> Started | NotStarted: ...
    async def find(self, slot: Slot) -> Started | NotStarted: ...
    async def watch(self, slot: Slot, child: Identity, last: Seen) -> Seen | Exited: ...
    async def signal(self, slot: Slot, child: Identity, name: str) -> int: ...
    async def clear(self, slot: Slot, child: Identity | None, kill: bool) -> int: ...


def handlers(world: World) -> list[Handler]:
    async def spawn(effect: v.Spawn, attempt: Attempt) -> v.NoteStarted | v.NoteNotStarted:
        slot = _slot(effect.generation, attempt)
        return _report_spawn(slot, await world.spawn(slot, effect.spec))

    async def find(effect: v.FindChild, attempt: Attempt) -> v.NoteStarted | v.NoteNotStarted:
        slot = _slot(effect.generation, attempt)
        return _report_spawn(slot, await world.find(slot))

    async def watch(effect: v.Watch, attempt: Attempt) -> v.NoteSeen | v.NoteExited:
        slot = _slot(effect.generation, attempt)
        last = Seen(effect.watcher.epoch, effect.watcher.guardian)
        news = await world.watch(slot, _identity(effect.child), last)
        if isinstance(news, Seen):
            return v.NoteSeen(slot.generation, v.Watcher(*news))
        return v.NoteExited(slot.generation, *news)

    async def send_signal(effect: v.SendSignal, attempt: Attempt) -> v.NoteSignalled:
        slot = _slot(effect.generation, attempt)
        count = await world.signal(slot, _identity(effect.child), effect.signal)
        return v.NoteSignalled(slot.generation, effect.signal, count)

    async def clear(effect: v.Clear, attempt: Attempt) -> v.NoteCleared:
        slot = _slot(effect.generation, attempt)
        child = _identity(effect.child) if effect.child else None
        return v.NoteCleared(slot.generation, await world.clear(slot, child, effect.kill))

    # No limit on concurrency: a process that hangs must not hold up another.
    return [
        Handler(function, retry=_RETRY, concurrency=None)
        for function in (spawn, find, watch, send_signal, clear)
    ]


def _slot(generation: v.Generation, attempt: Attempt) -> Slot:
    return Slot(attempt.key, generation.number, generation.id)


def _identity(child: v.Child) -> Identity:
    return Identity(child.realm, child.pid, child.start_ticks)


def _report_spawn(slot: Slot, outcome: Started | NotStarted) -> v.NoteStarted | v.NoteNotStarted:
    if isinstance(outcome, NotStarted):
        return v.NoteNotStarted(slot.generation, outcome.error)
    child, watcher = v.Child(*outcome.child), v.Watcher(*outcome.by)
    return v.NoteStarted(slot.generation, child, outcome.at, watcher)
