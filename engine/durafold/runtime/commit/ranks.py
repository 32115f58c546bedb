"""Where this engine's code stands among the revisions of its machines.

Revisions rank by their first appearance, for good: "A runs, B opens, A opens" is both a restart in
the middle of a rollout and a rollback, and only time tells which. The highest revision that has had
an open engine within `rollback_after` seconds leads.
"""

import contextlib
import math
from collections.abc import Callable, Collection

from durafold.core.errors import CorruptLog, StorageError
from durafold.core.machine import AnyMachine
from durafold.log.revisions import FIRST, Presence
from durafold.log.store import Store
from durafold.runtime.host import Host

UNKNOWN = 0
"""The rank of code that the log has no revision for."""

_RARELY, _OFTEN, _AT_MOST = 60.0, 3.0, 0.1
"""Seconds between two signs of life."""


class Ranking:
    """What a commit needs to know. As it stands, it is of code that has no rival."""

    def __init__(self, numbers: dict[str, int], guest: bool = False) -> None:
        self.numbers = numbers
        self.guest = guest
        self.behind: set[str] = set()
        """The machines that a higher revision led at the last `look`."""

    def look(self) -> None:
        pass


class Ranks(Ranking):
    """Changed only under the ledger's mutex. A guest, which is the command line, records no
    revision and is never counted as present."""

    def __init__(
        self,
        store: Store,
        machines: list[AnyMachine],
        served: Collection[str],
        host: Host,
        rollback_after: float,
        guest: bool,
    ) -> None:
        super().__init__({it.name: UNKNOWN for it in machines}, guest)
        self.settled = False
        """Whether the log knows of this engine, as it must before the engine commits."""
        self.replaced: set[str] = set()
        """The machines whose handlers an open engine of a higher revision had then."""
        self._store, self._machines, self._served, self._host = store, machines, served, host
        self.rollback_after = rollback_after
        self._noted_at = 0
        self._every = math.inf

    def look_up(self) -> None:
        """Without the lock, which code that the log knows does not need."""
        lineage = self._store.read_revisions()
        for it in self._machines:
            self.numbers[it.name] = lineage.number_of(it) or UNKNOWN
        if self.guest or not self._machines:
            self.settled = True
            self.try_to_look()
        elif all(map(lineage.has, self._machines)):
            self._attend()

    def record(self, highest: Callable[[str], int]) -> None:
        """In a folder: under the lock, with the log read. `highest` gives the highest revision
        that has had charge of any of a machine's instances."""
        self.look_up()
        if self.settled:
            return
        lineage, now = self._store.lineage, self._host.microseconds()
        new = [lineage.next(it, now) for it in self._machines if not lineage.has(it)]
        for it in new:
            if not self.numbers[it.machine] and (seen := highest(it.machine)) >= max(it.number, 2):
                problem = f"events name revision {seen} of {it.machine}, which it lacks"
                raise CorruptLog("its list of revisions", 0, problem)
        self._store.add_revisions(new)
        self.look_up()

    def _attend(self) -> None:
        here = [Presence(name, it, name in self._served) for name, it in self.numbers.items()]
        outranks = any(it.revision > FIRST for it in here)
        self._noted_at = self._host.microseconds()
        if (lease := self._store.lease) is not None:
            self._every = lease / 3
        elif outranks and self.rollback_after:
            self._every = max(min(_OFTEN, self.rollback_after / 10), _AT_MOST)
        else:
            self._every = _RARELY
        try:
            self._store.attend(here, self._noted_at)
        except StorageError:
            if outranks and not self.settled:  # Lower code would take its work for abandoned.
                raise
        self.settled = True

    @property
    def is_due(self) -> bool:
        return abs(self._host.microseconds() - self._noted_at) >= self._every * 1e6

    def keep_attending(self) -> None:
        if self.is_due:
            self._attend()

    def leave(self) -> None:
        if self.settled and self._noted_at and self._store.lease is None:
            self._attend()

    def look(self) -> None:
        """Find out anew who leads. A guest's unknown code yields only to engines that are open."""
        behind, replaced = set(), set()
        for it, away in self._store.attendance(self._host.microseconds()).items():
            if it.revision > (own := self.numbers.get(it.machine, it.revision)):
                if not away or (own != UNKNOWN and away < self.rollback_after):
                    behind.add(it.machine)
                if not away and it.handlers:
                    replaced.add(it.machine)
        self.behind, self.replaced = behind, replaced

    def try_to_look(self) -> None:
        with contextlib.suppress(StorageError):
            self.look()
