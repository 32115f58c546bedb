"""Forgets the processes that no release's pruning sees to.

Those are the jobs that ended `keep_for` ago, the other removed processes that ended a week ago and
have no output, and any that a pruning has left. What makes them due is in several machines and on
disk, where no rule of one machine can see it.
"""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

import trio

from durafold import Engine, Error, Send
from durafold.kits.lifetimes import RETAIN
from durafold.supervisor.instance import wiring as instances
from durafold.supervisor.instance.model import instance
from durafold.supervisor.output.model import output
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process import forgetting
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import is_blank, is_removed, process
from durafold.supervisor.process.rules import family
from durafold.supervisor.release import model as releases

log = logging.getLogger("durafold")

_LONGEST_PAUSE = 3600.0
_SHORTEST_PAUSE = 1.0
_AT_ONCE = 100
"""Of the keys in one commit, during which no job can start."""
_SHORTEST_KEEP = 1.0
"""Whoever waits for a process to end has to be able to see how it did."""
_CAUSE = "leftovers"


class Leftovers:
    def __init__(
        self,
        engine: Engine,
        keep_for: float | None,
        listing: trio.Lock,
        on_removal: Callable[[], None],
    ) -> None:
        """`listing` is held by whoever declares a job's process."""
        self._engine = engine
        self._keep_for = None if keep_for is None else max(keep_for, _SHORTEST_KEEP)
        self._listing = listing
        self._on_removal = on_removal

    async def keep_forgetting(self) -> NoReturn:
        tenth = _LONGEST_PAUSE if self._keep_for is None else self._keep_for / 10
        while True:
            await self._engine.wait(owners.owner, owners.KEY, _is_in_charge)
            try:
                await self.forget()
            except Error as error:  # As on a full disk. All of it can be repeated.
                log.warning("what has ended is not forgotten yet: %s", error)
            await trio.sleep(max(min(tenth, _LONGEST_PAUSE), _SHORTEST_PAUSE))

    async def forget(self) -> None:
        keys = [key for key, it in self._engine.states(process).items() if it.run is None]
        for start in range(0, len(keys), _AT_ONCE):
            async with self._listing:
                await self._forget(
                    [it for it in keys[start : start + _AT_ONCE] if self._is_due(it)]
                )

    async def _forget(self, keys: list[str]) -> None:
        engine, jobs = self._engine, list(filter(family.is_job, keys))
        if jobs:
            # First, so that `durafold start` can't begin a run whose output would be deleted.
            await self._commit(
                [Send(process, it, v.Stop("removed"), engine.version(process, it)) for it in jobs]
            )
            self._on_removal()
        for key in jobs:
            try:
                await forgetting.delete_output(key)
            except OSError as error:
                log.warning("the output of %s can't be deleted: %s", key, error)
        if sends := [send for key in keys for send in forgetting.forget(engine, key)]:
            await self._commit(sends)

    async def _commit(self, sends: list[Send]) -> None:
        await self._engine.send_all([owners.KEEP_AUTHORITY, *sends], cause=_CAUSE)

    def _is_due(self, key: str) -> bool:
        engine = self._engine
        state = engine.state(process, key)
        if is_blank(state):
            return False
        if family.is_job(key):
            has_expired = is_removed(state) or self._has_ended(key, self._keep_for)
            return has_expired and forgetting.is_at_rest(engine, key)
        if not is_removed(state):
            return False
        if id := family.release_of(key):
            return engine.state(releases.release, releases.KEY).get(id) is None
        return not self._may_return(key) and self._has_ended(key, RETAIN.total_seconds())

    def _has_ended(self, key: str, seconds_ago: float | None) -> bool:
        """A generation that never started has no exit, but it has had a log session."""
        exit = self._engine.state(process, key).last_exit
        ended_at = max(exit.at if exit else 0.0, self._engine.state(output, key).opened_at)
        return seconds_ago is not None and ended_at + seconds_ago <= time.time()

    def _may_return(self, key: str) -> bool:
        """Whether another machine removes and declares it by turns."""
        if instances.owns(key):
            hosted = self._engine.state(instance, key.partition("@")[2])
            return hosted.setup is not None or hosted.stint is not None
        return family.is_managed(key)  # The proxy's few keys are used again and again.


def _is_in_charge(state: owners.Owner) -> bool:
    return state.phase == "up" and not owners.is_fenced(state)
