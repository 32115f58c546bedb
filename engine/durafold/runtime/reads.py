"""Reads that may need the table. They block, and any thread may make them."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from durafold.core.errors import StorageError, Unreachable
from durafold.core.locks import new_lock
from durafold.core.machine import AnyMachine
from durafold.core.queries import Page, Query
from durafold.log.file.waiting import HeldUp
from durafold.log.table import finding
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableLost
from durafold.log.table.saving import save
from durafold.log.table.sweep import Sweep
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.offloading import in_a_thread

T = TypeVar("T")
log = logging.getLogger("durafold")

_FEW_UNSAVED = 200
"""A search goes through those that the table lacks one by one, so with more it saves first."""
_TRIES = 5
_TURN_SECONDS = 0.05


async def off_the_loop(threads: bool, work: Callable[[], T], abandon: bool = False) -> T:
    if not threads:
        return work()
    return await in_a_thread(work, abandon)


@contextlib.contextmanager
def _unless_unwritable() -> Iterator[None]:
    """For writing that only makes a read quicker, which has to work on a full disk too."""
    try:
        yield
    except (TableLost, Unreachable):
        raise
    except StorageError:
        pass


class Reads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._sweeping = new_lock()
        self._sweeps: tuple[Cache | None, dict[str, Sweep]] = (None, {})
        self._held_up = ""
        self.on_swept: Callable[[], None] = lambda: None

    def call(self, work: Callable[[Cache], T]) -> T:
        """If the table turns out to be lost or damaged, it is rebuilt and `work` is repeated."""
        ledger = self._ledger
        for _ in range(_TRIES - 1):
            cache = ledger.view.fold
            try:
                return work(cache)
            except TableLost as error:
                ledger.start_over(cache, error)
        return work(ledger.view.fold)

    async def aside(self, work: Callable[[Cache], T]) -> T:
        return await off_the_loop(self._ledger.host.threads, lambda: self.call(work))

    def save_much(self, cache: Cache) -> None:
        if len(cache.dirty) > _FEW_UNSAVED:
            with _unless_unwritable():
                try:
                    save(cache, self._ledger.host.microseconds())
                except HeldUp as error:
                    if self._held_up != (problem := str(error)):
                        self._held_up = problem
                        log.warning("searches are slower, since %s", problem)
                    raise

    def sweep_on(self, cache: Cache, machine: str) -> bool:
        """One step, if any is left. False if another process is at it."""
        with self._sweeping:
            if (shelf := cache.shelves[machine]).is_swept:
                return True
            if self._sweeps[0] is not cache:
                self._sweeps = cache, {}
            if (sweep := self._sweeps[1].get(machine)) is None:
                sweep = self._sweeps[1][machine] = Sweep(cache, shelf)
            has_gone_on = sweep.step(self._ledger.host.microseconds())
            if shelf.is_swept:
                self.on_swept()
            return has_gone_on

    def swept(self, cache: Cache, machine: str) -> Cache:
        """Waits until every state of that machine has been folded by this code."""
        while not cache.shelves[machine].is_swept:
            self._ledger.check_open()
            if not self.sweep_on(cache, machine):
                self._ledger.host.sleep(_TURN_SECONDS)
        return cache

    def find(self, machine: AnyMachine, query: Query) -> Page[Any]:
        def read(cache: Cache) -> Page[Any]:
            self.save_much(self.swept(cache, machine.name))
            return finding.find(cache, machine, query)

        return self.call(read)

    def states(self, machine: AnyMachine) -> dict[str, Any]:
        def read(cache: Cache) -> dict[str, Any]:
            with _unless_unwritable():
                self.swept(cache, machine.name)
            return cache.states(machine)

        return self.call(read)

    def fetch(self, machine: str, key: str) -> None:
        """For a wait, which has a server's news brought to it, also after an outage."""
        if not (self._ledger.remote and self._ledger.view.fold.has((machine, key))):
            with contextlib.suppress(Unreachable):
                self.call(lambda cache: cache.fetch([(machine, key)]))
