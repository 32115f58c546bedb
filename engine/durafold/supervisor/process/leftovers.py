"""Forgets the processes that no release's pruning sees to.

Those are the jobs that ended `keep_for` ago, the other removed processes that ended a week ago and
have no output, and any that a pruning has left. What makes them due is in several machines and on
disk, where no rule of one machine can see it.

Nothing is forgotten while it has a process, a cgroup or a line that a sink has yet to get. The
owner looks at its start and then about once an hour, and writes nothing if it finds none.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import NoReturn

import trio

from durafold import Engine, Error, Reader, Send
from durafold.kits.lifetimes import RETAIN
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.instance import wiring as instances
from durafold.supervisor.instance.model import instance
from durafold.supervisor.output.model import output
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process import forgetting
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import is_blank, is_removed, process
from durafold.supervisor.process.rules import family
from durafold.supervisor.release import model as releases
from durafold.supervisor.waiting import next_event

log = logging.getLogger("durafold")

_LONGEST_PAUSE = 3600.0
_SHORTEST_PAUSE = 1.0
_AT_ONCE = 100
"""Of the keys in one commit."""
_SHORTEST_KEEP = 1.0
"""Whoever waits for a process to end has to be able to see how it did."""
_CAUSE = "leftovers"


class Leftovers:
    def __init__(
        self, engine: Engine, keep_for: float | None, on_removal: Callable[[], None]
    ) -> None:
        self._engine = engine
        self._keep_for = math.inf if keep_for is None else max(keep_for, _SHORTEST_KEEP)
        self._on_removal = on_removal

    async def keep_forgetting(self) -> NoReturn:
        """Looks when something is due or has changed, and at most ten times in a `keep_for`."""
        engine = self._engine
        pause = max(min(self._keep_for / 10, _LONGEST_PAUSE), _SHORTEST_PAUSE)
        while True:
            await engine.wait(owners.owner, owners.KEY, _is_in_charge)
            seq, due_at = engine.seq, 0.0
            try:
                due_at = await self.forget()
            except Error as error:  # As on a full disk. All of it can be repeated.
                log.warning("what has ended is not forgotten yet: %s", error)
            earliest = trio.current_time() + pause
            # Unlike trio's clock, the wall clock goes on during a suspend, and may be set.
            left = min(due_at - time.time(), _LONGEST_PAUSE) if due_at < math.inf else math.inf
            with trio.move_on_after(max(left, 0)):
                await next_event(engine, seq, [process, releases.release, instance])
            await trio.sleep_until(earliest)

    async def forget(self) -> float:
        """Returns when to look next, if nothing changes. What was due may have had to be left."""
        engine, soonest = self._engine, math.inf
        keys = [key for key, state in engine.states(process).items() if state.run is None]
        for start in range(0, len(keys), _AT_ONCE):
            times = {key: self._due_at(engine, key) for key in keys[start : start + _AT_ONCE]}
            soonest, now = min(soonest, *times.values()), time.time()
            due = [key for key in times if times[key] <= now and forgetting.is_at_rest(engine, key)]
            if jobs := list(filter(family.is_job, due)):
                await self._remove(jobs, now)
            if sends := [send for key in due for send in forgetting.forget(engine, key)]:
                await engine.send_all([owners.KEEP_AUTHORITY, *sends], cause=_CAUSE)
            await trio.lowlevel.checkpoint()
        return soonest

    async def _remove(self, jobs: list[str], now: float) -> None:
        def remove(reader: Reader) -> list[Send]:
            at_rest = (key for key in jobs if forgetting.is_at_rest(reader, key))
            due = (key for key in at_rest if self._due_at(reader, key) <= now)
            return [owners.KEEP_AUTHORITY, *(Send(process, key, v.Stop("removed")) for key in due)]

        await self._engine.read_and_send(owners.owner, owners.KEY, remove, cause=_CAUSE)
        self._on_removal()
        for key in jobs:
            await trio.lowlevel.checkpoint()
            # Not in a thread: a job may start it again, and no spawn must come between these lines.
            if is_removed(self._engine.state(process, key)):
                try:
                    files.remove_tree(f"{layout.OUTPUT}/{key}")
                except OSError as error:
                    log.warning("the output of %s can't be deleted: %s", key, error)

    def _due_at(self, reader: Engine | Reader, key: str) -> float:
        """Infinite if time alone does not make it due."""
        state = reader.state(process, key)
        if is_blank(state):
            return math.inf
        if family.is_job(key):
            return 0.0 if is_removed(state) else _ended_at(reader, key) + self._keep_for
        if not is_removed(state):
            return math.inf
        if id := family.release_of(key):
            return math.inf if reader.state(releases.release, releases.KEY).get(id) else 0.0
        if _may_return(reader, key):
            return math.inf
        return _ended_at(reader, key) + RETAIN.total_seconds()


def _ended_at(reader: Engine | Reader, key: str) -> float:
    """A generation that never started has no exit, but it has had a log session."""
    exit = reader.state(process, key).last_exit
    return max(exit.at if exit else 0.0, reader.state(output, key).opened_at)


def _may_return(reader: Engine | Reader, key: str) -> bool:
    """Whether another machine removes and declares it by turns."""
    if instances.owns(key):
        hosted = reader.state(instance, key.partition("@")[2])
        return hosted.setup is not None or hosted.stint is not None
    return family.is_managed(key)  # The proxy's few keys are used again and again.


def _is_in_charge(state: owners.Owner) -> bool:
    return state.phase == "up" and not owners.is_fenced(state)
