"""An engine's fold, of which memory holds only the instances in use. The table has the rest.

One rule makes it right: an instance that is not in memory has had no event since its machine's
`saved`, and the table is at least that new. Another process may have written a row that is newer
than this fold; the entries that it already has are then passed over.

Instances are let go only in `trim`, so whoever keeps that from running can count on what was
fetched. The table is never asked under `lock`, except by a `get` that no `fetch` came before.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from durafold.core import notices
from durafold.core.errors import Stranded
from durafold.core.locks import new_rlock
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect
from durafold.core.values import State
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table
from durafold.log.instances import Instance, Owed
from durafold.log.receipts import Receipts, Remembered
from durafold.log.spans import GAP
from durafold.log.store import Source
from durafold.log.table import listing, rows, schema
from durafold.log.table.command_ids import CommandIds
from durafold.log.table.loading import Loaded, Shelf, load
from durafold.log.table.reading import PAGE, Reading
from durafold.log.table.rows import Trace

S = TypeVar("S", bound=State)

Name = tuple[str, str]

CACHE_BYTES = 32 << 20

_NEW = rows.weight_of(0, None)
_SPAN_BYTES = 80
_LARGE_BYTES = 1 << 20
_FEW_ENTRIES = 16
_MOST_PASSED = 256
"""Instances in use that one `trim` looks past."""
_MOST_RELEASED = 2000
"""By one `trim`, unless far too much is held. A saving frees tens of thousands at once."""


class Cache(Fold):
    def __init__(
        self,
        source: Source,
        machines: Iterable[AnyMachine],
        every_effect: bool = False,
        strands: bool = True,
        limit: float = CACHE_BYTES,
        lock: "threading.RLock | None" = None,
    ) -> None:
        super().__init__(machines, every_effect, source.lineage, strands)
        self.source, self.limit = source, limit
        self.lock = lock or new_rlock()
        self.reading = Reading(source.database)
        self.shelves: dict[str, Shelf] = {}
        self.names: set[str] = set()
        """Of every machine that has events."""
        self.dirty: dict[Name, Trace] = {}
        """The instances that the table may lack."""
        self.clean: OrderedDict[Name, Trace] = OrderedDict()
        """The others, longest unused first. A key that has no instance may be among them."""
        self.weight = self.unsaved = 0
        """Of all that is in memory, and of what can't be let go before it is saved."""
        self.patience = 2 * limit
        """With more than this unsaved, whoever reads on has to save first."""
        self.saved = 0
        """The `seq` at which the last saving began, less the instances since put from a base."""
        self.has_table = False
        self.is_live = False
        """Whether each commit writes the table, so that there is nothing to save."""
        self.sound = True
        """False while it changes, and for good if that was interrupted."""
        self.in_use: Callable[[Name], bool] = lambda name: False
        self.on_release: Callable[[Name], object] = lambda name: None
        self.saving = new_rlock()
        self.command_ids = CommandIds()
        self._largest: tuple[Name | None, int] = (None, 0)
        """One large instance has room beyond `limit`, or each command would save and load it."""
        for name, table in self.tables.items():
            self.shelve(name, table.machine, 0)

    def shelve(self, name: str, machine: AnyMachine | None, start: int) -> Shelf:
        """Begins to follow a machine, which has nothing up to `start` that is not put here."""
        table = self.tables.setdefault(name, Table(machine))
        table.receipts, table.seq = Receipts(), start
        shelf = self.shelves[name] = Shelf(name, machine, start, start)
        return shelf

    # What is in memory.

    def has(self, name: Name) -> bool:
        return self.shelves[name[0]].is_whole or name in self.dirty or name in self.clean

    @property
    def is_whole(self) -> bool:
        return all(it.is_whole for it in self.shelves.values())

    def trace(self, name: Name) -> Trace | None:
        return self.dirty.get(name) or self.clean.get(name)

    def get(self, machine: str, key: str) -> Instance | None:
        if (found := self.tables[machine].instances.get(key)) is not None:
            return found
        with self.lock:
            if not self.has((machine, key)):
                self.fetch([(machine, key)])
            return self.tables[machine].instances.get(key)

    def fetch(self, names: Iterable[Name]) -> None:
        missing: dict[str, dict[str, None]] = {}
        with self.lock:
            for name in names:
                if name in self.clean:
                    self.clean.move_to_end(name)
                elif name[0] in self.shelves and not self.has(name):
                    missing.setdefault(name[0], {})[name[1]] = None
        for machine, every in missing.items():
            keys, shelf = list(every), self.shelves[machine]
            for start in range(0, len(keys), PAGE):
                is_kept = False
                while not is_kept:
                    stamp, some = shelf.stamp, keys[start : start + PAGE]
                    loaded = load(self.source, self.reading, shelf, some, self.strands)
                    is_kept = self.keep(shelf, loaded, stamp)

    def keep(self, shelf: Shelf, loaded: Loaded, stamp: tuple[int, int]) -> bool:
        """False if, since the shelf had that `stamp`, one may have changed and been let go."""
        with self.lock:
            if shelf.saved != stamp[0] and shelf.releases != stamp[1]:
                return False
            table = self.tables[shelf.name]
            for key, (trace, instance) in loaded.items():
                if not self.has(name := (shelf.name, key)):
                    if instance is not None:
                        table.put(key, instance)
                    self.clean[name] = trace
                    self.weight += trace.weight
                    if trace.weight > _LARGE_BYTES:
                        self.note_weight(name, trace)
        return True

    def note_weight(self, name: Name, trace: Trace) -> None:
        if name == self._largest[0] or trace.weight > max(self._largest[1], _LARGE_BYTES):
            self._largest = name, trace.weight

    @property
    def pressure(self) -> float:
        """What is unsaved, as a part of `limit`."""
        name, weight = self._largest
        return (self.unsaved - (weight if name in self.dirty else 0)) / max(self.limit, 1)

    def put(self, name: Name, trace: Trace, instance: Instance) -> None:
        """One from a base. It brings the next saving nearer, as an event does."""
        self.saved -= 1
        self.tables[name[0]].put(name[1], instance)
        self.dirty[name] = trace
        self.weight += trace.weight
        self.unsaved += trace.weight

    def trim(self) -> None:
        if self.command_ids.found:
            self.command_ids.forget()
        if self.weight <= self.limit or not self.clean:
            return
        with self.lock:
            passed, before = 0, len(self.clean)
            while self.weight - self._largest[1] > self.limit:
                if passed >= min(len(self.clean), _MOST_PASSED):
                    return
                is_enough = before - len(self.clean) >= _MOST_RELEASED
                if is_enough and self.weight - self.unsaved <= 2 * self.limit:
                    return
                if self.in_use(name := next(iter(self.clean))):
                    self.clean.move_to_end(name)
                    passed += 1
                    continue
                shelf = self.shelves[name[0]]
                shelf.is_whole, shelf.releases = False, shelf.releases + 1
                self.tables[name[0]].remove(name[1])
                self.weight -= self.clean.pop(name).weight
                if name == self._largest[0]:
                    self._largest = None, 0
                self.on_release(name)

    # Following the log.

    def fetch_for(self, entries: list[Entry]) -> None:
        if not self.is_whole:
            tables = self.tables
            wanted = (it for it in entries if it.machine in tables)
            self.fetch({(it.machine, it.key) for it in wanted if it.seq > tables[it.machine].seq})

    def apply(self, entries: list[Entry]) -> None:
        """Needs `lock`."""
        sound, self.sound = self.sound, False
        if news := self._follow(entries):
            grown = 0
            for table in self.tables.values():
                grown -= table.receipts.bytes if table.receipts else 0
            super().apply(news)
            for table in self.tables.values():
                grown += table.receipts.bytes if table.receipts else 0
            self.weight, self.unsaved = self.weight + grown, self.unsaved + grown
        self.command_ids.forget()
        self.last, self.seq, self.sound = entries[-1], entries[-1].seq, sound

    def _follow(self, entries: list[Entry]) -> list[Entry]:
        """Notes where each is. Returns those that their instances don't have yet."""
        rest = entries if len(entries) < _FEW_ENTRIES else self._follow_the_busy(entries)
        passed: set[int] = set()
        dirty, grown = self.dirty, 0
        has_events: dict[int, bool] = {}  # By `born`, for the instances of these entries.
        for entry in rest:
            seq, trace = entry.seq, dirty.get((entry.machine, entry.key))
            if trace is None and (trace := self._make_dirty(entry)) is None:
                passed.add(seq)
                continue
            is_notice = entry.type.startswith(notices.PREFIX)
            if is_notice and entry.type in notices.GONE:
                self.shelves[entry.machine].erased[entry.key] = seq
            if seq <= trace.seq:
                passed.add(seq)
                continue
            if seq - trace.seq <= GAP and trace.spans:
                trace.spans[-1] = seq
            else:
                trace.spans += (seq, seq)
                trace.weight += _SPAN_BYTES
                grown += _SPAN_BYTES
            if is_notice and entry.type in notices.GONE:
                trace.born = trace.at = 0
            elif not trace.born:
                trace.born, trace.at, has_events[seq] = seq, entry.at, not is_notice
            elif not is_notice:
                trace.at, has_events[trace.born] = entry.at, True
            elif entry.command_id:  # A key that has only ids ends with the last of them.
                found = self.tables[entry.machine].instances.get(entry.key)
                if not has_events.get(trace.born, found is not None and found.version > 0):
                    trace.at = entry.at
            trace.seq, trace.lap = seq, entry.lap
            # Until it is saved and weighed, a state is taken to keep all that it is told.
            size = len(entry.data) + _NEW * len(entry.opened)
            trace.weight += size
            grown += size
        self.weight += grown
        self.unsaved += grown
        return [it for it in entries if it.seq not in passed] if passed else entries

    def _follow_the_busy(self, entries: list[Entry]) -> list[Entry]:
        """Plain events of one machine take a step for each instance that has just had others,
        which saves a third of a replay. Returns the entries of the other instances."""
        machine, start = entries[0].machine, entries[0].seq
        code = self.tables[machine].machine if machine in self.tables else None
        events = self.lineage.codecs[code].current if code else ()
        sizes = [
            len(it.data)
            for it in entries
            if it.type in events and it.machine == machine and not it.opened
        ]
        if len(sizes) < len(entries):
            return entries
        latest, others = {it.key: it for it in entries}, set()
        share, dirty, near = sum(sizes) // len(latest), self.dirty, start - GAP
        for key, entry in latest.items():
            trace = dirty.get((machine, key))
            if trace is not None and near <= trace.seq < start and trace.born and trace.spans:
                trace.seq = trace.spans[-1] = entry.seq
                trace.at, trace.lap = entry.at, entry.lap
                trace.weight += share
            else:
                others.add(key)
        grown = share * (len(latest) - len(others))
        self.weight, self.unsaved = self.weight + grown, self.unsaved + grown
        return [it for it in entries if it.key in others] if others else []

    def _make_dirty(self, entry: Entry) -> Trace | None:
        """None for an entry that is of no concern here."""
        name = (entry.machine, entry.key)
        if entry.machine not in self.shelves:
            self.names.add(entry.machine)
            if not self.every_effect:
                return None
            self.shelve(entry.machine, None, entry.seq - 1)
        if entry.seq <= self.tables[entry.machine].seq:
            return None
        if not self.has(name):
            self.fetch([name])
        if (trace := self.clean.pop(name, None)) is None:
            trace = Trace(weight=_NEW)
            self.weight += _NEW
        self.dirty[name] = trace
        self.unsaved += trace.weight
        return trace

    # What every fold answers.

    def recall(self, machine: AnyMachine, key: str, command_id: str, now: int) -> Remembered | None:
        return self.command_ids.recall(self, machine, key, command_id, now)

    def flagged(self, machine: str, flags: int) -> dict[str, Instance]:
        return listing.flagged(self, machine, flags)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        self.table(machine)
        with self.lock:
            if self.shelves[machine.name].is_whole:
                return super().states(machine)
        every = listing.every(self, machine.name)
        with self.lock:
            readable = ((key, it) for key, it in every.items() if it.version and not it.fault)
            return {key: machine._copy(it.state) for key, it in readable}

    def owing(
        self, machine: str | None = None, halted: bool = False
    ) -> Iterator[tuple[str, str, dict[str, Owed]]]:
        flags = schema.FAILING | schema.PARKED if halted else schema.OWES
        for name in list(self.tables) if machine is None else [machine]:
            yield from ((name, key, it.owed or {}) for key, it in self.flagged(name, flags).items())

    def pending_effects(self, machine: str | None = None) -> list[PendingEffect]:
        names = list(self.tables) if machine is None else [machine]
        return [it for name in names for it in listing.pending_effects(self, name)]

    def stranded(self, machine: str | None = None) -> Iterator[Stranded]:
        for name in [it for it in list(self.shelves) if machine in (None, it)]:
            yield from listing.stranded(self, name)
