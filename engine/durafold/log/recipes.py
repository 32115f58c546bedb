"""Gathers the events of instances whose states can't be stored, to be kept in their place.

`evolve` may build anything, and a log may already hold the events that lead there. Keeping those
events gives the exact state back, and lets snapshots and compaction go on for all the others.
"""

import logging

from msgspec import Raw

from durafold.core import notices
from durafold.core.errors import Refused
from durafold.core.machine import AnyMachine
from durafold.log.entry import Base
from durafold.log.snapshots import Recipe, load_snapshot, recipes_in
from durafold.log.store import Source

log = logging.getLogger("durafold")


class Gatherer:
    """For one machine's table at `seq`.

    A new base goes on from `base`, the one before it. A new snapshot of the machine `snapshot_of`
    goes on from the last one if it can, so that the log is not read from its start each time.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        seq: int,
        base: Base | None = None,
        snapshot_of: AnyMachine | None = None,
    ) -> None:
        self._source, self._name, self._seq = source, name, seq
        self._base, self._snapshot_of = base, snapshot_of
        self.events = 0
        """How many the recipes hold."""

    def __call__(self, problems: dict[str, str]) -> dict[str, Recipe]:
        start, table = self._start()
        recipes = recipes_in(table, start, problems)
        reached = start
        for entries in self._source.reader(start).chunks() if start < self._seq else ():
            del entries[self._seq - entries[0].seq + 1 :]
            for it in entries:
                wanted = it.machine == self._name and it.key in recipes
                if wanted and not it.type.startswith(notices.PREFIX):
                    recipes[it.key].events.append((it.seq, it.type, it.v, it.data.copy()))
            if (reached := entries[-1].seq) == self._seq:
                break
        if reached != self._seq:
            raise Refused("log_busy", f"the log could not be read up to event {self._seq}")
        self.events = sum(len(recipe.events) for recipe in recipes.values())
        key, problem = next(iter(problems.items()))
        others = f" and of {len(problems) - 1} more" if len(problems) > 1 else ""
        log.warning(
            "the state of %s %r%s can't be stored, so its events are kept in its place: %s",
            *(self._name, key, others, problem),
        )
        return recipes

    def _start(self) -> tuple[int, Raw | None]:
        base = self._source.base() if self._snapshot_of else self._base
        start = base.seq if base else 0
        found = self._snapshot_of and load_snapshot(self._source, self._snapshot_of)
        if found and start < found.seq <= self._seq:
            entries = next(self._source.reader(found.seq - 1).chunks(), None)
            if entries and entries[0].anchor() == found.anchor:
                return found.seq, found.table
        return start, base.machines.get(self._name) if base else None
