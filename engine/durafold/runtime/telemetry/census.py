"""Counts a log's pending effects and its instances, at a bounded cost. Any thread may ask.

A collection that does not get through a machine's effects reports the last complete pass, so the
figures are missing until the first pass ends. An age counts from the commit that made the effect
pending, or from a timer's time. A reaction that waits is `due`.
"""

import itertools
import threading
from collections.abc import Iterator

from durafold.core.errors import Unreachable
from durafold.core.machine import AnyMachine
from durafold.core.values import Timer
from durafold.log.instances import Owed
from durafold.log.table import listing, rows
from durafold.log.table.cache import Cache
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.reads import Reads
from durafold.runtime.telemetry.choices import counts_of

PENDING, OLDEST = "durafold.effects.pending", "durafold.effects.oldest_age"
INSTANCES = "durafold.instances"

MOST_EFFECTS = 20_000
"""That one collection reads of a machine. The next goes on from there."""
FEW_INSTANCES = 100_000
_REST_MICROSECONDS = 100
"""For each instance that was counted, if they are not few: some hundred times what that took."""

_STATUSES = ("scheduled", "due", "retrying", "parked")

Point = tuple[float, dict[str, str]]


class Census:
    def __init__(self, ledger: Ledger, reads: Reads) -> None:
        self._ledger, self._reads = ledger, reads
        self._lock = threading.Lock()
        self._log = ""
        self._passes: dict[str, _Pass] = {}
        self._finished: dict[str, _Pass] = {}
        self._unread: set[str] = set()
        """PENDING and OLDEST are asked for one after the other, and share the work."""
        self._counts: dict[str, tuple[range, list[Point]]] = {}
        """By machine, with the time during which they are not made again."""

    def read(self, metric: str) -> list[Point]:
        ledger = self._ledger
        ledger.check_open()  # First, since a forked child may have inherited a held lock.
        if ledger.outage is not None:
            raise Unreachable(str(ledger.outage))
        with self._lock:
            self._log = self._log or ledger.store.identity()
            ledger.refresh()
            if metric == INSTANCES:
                found = {it.name: self._count(it) for it in ledger.machines}
            else:
                if metric not in self._unread:
                    self._reads.call(self._go_on)
                    self._unread = {PENDING, OLDEST}
                self._unread.remove(metric)
                found = {name: it.points(metric) for name, it in self._finished.items()}
        return [
            (value, {"durafold.log": self._log, "durafold.machine": name, **labels})
            for name, points in found.items()
            for value, labels in points
        ]

    def _go_on(self, cache: Cache) -> None:
        now = self._ledger.host.microseconds()
        for machine in self._ledger.machines:
            its = self._passes.pop(machine.name, None) or _Pass(cache, machine)
            has_ended = its.go_on(now)
            (self._finished if has_ended else self._passes)[machine.name] = its

    def _count(self, machine: AnyMachine) -> list[Point]:
        if not self._ledger.view.fold.shelves[machine.name].is_swept:
            return []  # A search would wait for all states to be folded anew.
        now = self._ledger.host.microseconds()
        resting, points = self._counts.get(machine.name, (range(0), []))
        if now not in resting:
            points = [
                (
                    self._reads.find(machine, query).count or 0,
                    {"durafold.field": field, "durafold.value": value},
                )
                for field, value, query in counts_of(machine)
            ]
            total = int(sum(count for count, _ in points))
            rest = total * _REST_MICROSECONDS if total > FEW_INSTANCES else 0
            self._counts[machine.name] = range(now, now + rest), points
        return points


class _Pass:
    """Goes once through a machine's pending effects."""

    def __init__(self, cache: Cache, machine: AnyMachine) -> None:
        self._effects: Iterator[Owed] = listing.each_owed(cache, machine.name)
        # With zeros, so that a series falls to 0 and does not just end.
        self._counts = {(it.__stored_name__, s): 0 for it in machine.effects for s in _STATUSES}
        self._ages = dict.fromkeys(self._counts, 0)

    def go_on(self, now: int) -> bool:
        """True if it has come to the end."""
        count = 0
        for owed in itertools.islice(self._effects, MOST_EFFECTS):
            count += 1
            is_timer = owed.effect == Timer.__stored_name__
            due = rows.due_at(Owed(owed.effect, owed.data, since=owed.since))
            age = now - max(due, int(owed.since * 1e6))
            if owed.parked or owed.retry_at is not None:
                status = "parked" if owed.parked else "retrying"
            else:
                status = "scheduled" if is_timer and age < 0 else "due"
            kind = owed.effect, status
            self._counts[kind] = self._counts.get(kind, 0) + 1
            self._ages[kind] = max(self._ages.get(kind, 0), age)
        return count < MOST_EFFECTS

    def points(self, metric: str) -> list[Point]:
        return [
            (
                count if metric == PENDING else self._ages[effect, status] / 1e6,
                {"durafold.effect": effect, "durafold.status": status},
            )
            for (effect, status), count in self._counts.items()
            if status != "scheduled" or (metric == PENDING and effect == Timer.__stored_name__)
        ]
