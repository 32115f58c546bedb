"""An engine's fold, of which memory holds only the instances in use. The table has the rest.

One rule makes it right: an instance that is not in memory has had no event since its machine's
`saved`, and the table is at least that new. Another process may have written a row that is newer
than this fold; the entries that it already has are then passed over.

Instances are let go only in `trim`, so whoever keeps that from running can count on what was
fetched. The table is never asked under `lock`, except by a `get` that no `fetch` came before.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from durafold.core import notices
from durafold.core.errors import Stranded
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import State
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table
from durafold.log.instances import Instance, Owed
from durafold.log.receipts import Receipts, Remembered, digest
from durafold.log.spans import GAP
from durafold.log.store import Source
from durafold.log.table import rows, schema
from durafold.log.table.loading import Loaded, Shelf, load
from durafold.log.table.reading import PAGE, Reading
from durafold.log.table.rows import Trace

S = TypeVar("S", bound=State)

Name = tuple[str, str]

CACHE_BYTES = 32 << 20

_NEW = rows.weight_of(0, None)
_SPAN_BYTES = 80
_MOST_PASSED = 256
"""Instances in use that one `trim` looks past."""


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
        self.lock = lock or threading.RLock()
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
        """The `seq` at which the last saving began."""
        self.has_table = False
        self.sound = True
        """False while it changes, and for good if that was interrupted."""
        self.in_use: Callable[[Name], bool] = lambda name: False
        self.on_release: Callable[[Name], object] = lambda name: None
        self.saving = threading.RLock()
        self._asked: dict[Name, Remembered | None] = {}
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
            keys = list(every)
            for start in range(0, len(keys), PAGE):
                self._load(self.shelves[machine], keys[start : start + PAGE], math.inf)

    def _load(self, shelf: Shelf, keys: Collection[str], limit: float) -> Loaded:
        """They are kept if there is room within `limit`."""
        while True:
            saved = shelf.saved
            loaded = load(self.source, self.reading, shelf, keys, self.strands)
            with self.lock:
                if shelf.saved != saved:
                    continue  # One of them may have come and gone meanwhile.
                if self.weight > limit:
                    shelf.releases += 1
                    return loaded
                for key, (trace, instance) in loaded.items():
                    if not self.has(name := (shelf.name, key)):
                        if instance is not None:
                            self.tables[shelf.name].put(key, instance)
                        self.clean[name] = trace
                        self.weight += trace.weight
                return loaded

    def put(self, name: Name, trace: Trace, instance: Instance) -> None:
        """One from a base."""
        self.tables[name[0]].put(name[1], instance)
        self.dirty[name] = trace
        self.weight += trace.weight
        self.unsaved += trace.weight

    def trim(self) -> None:
        self._asked.clear()
        if self.weight <= self.limit or not self.clean:
            return
        with self.lock:
            passed = 0
            while self.weight > self.limit and passed < min(len(self.clean), _MOST_PASSED):
                if self.in_use(name := next(iter(self.clean))):
                    self.clean.move_to_end(name)
                    passed += 1
                    continue
                shelf = self.shelves[name[0]]
                shelf.is_whole, shelf.releases = False, shelf.releases + 1
                self.tables[name[0]].remove(name[1])
                self.weight -= self.clean.pop(name).weight
                self.on_release(name)

    # Following the log.

    def fetch_for(self, entries: list[Entry]) -> None:
        shelves, tables = self.shelves, self.tables
        if not all(it.is_whole for it in shelves.values()):
            wanted = (it for it in entries if it.machine in tables)
            self.fetch({(it.machine, it.key) for it in wanted if it.seq > tables[it.machine].seq})

    def apply(self, entries: list[Entry]) -> None:
        """Needs `lock`."""
        sound, self.sound = self.sound, False
        before = self._receipt_bytes()
        if news := self._follow(entries):
            super().apply(news)
        grown = self._receipt_bytes() - before
        self.weight, self.unsaved = self.weight + grown, self.unsaved + grown
        self._asked.clear()
        self.last, self.seq, self.sound = entries[-1], entries[-1].seq, sound

    def adopt(self, entries: list[Entry], after: dict[Name, Instance]) -> None:
        sound, self.sound = self.sound, False
        self._follow(entries)
        super().adopt(entries, after)
        self.sound = sound

    def _receipt_bytes(self) -> int:
        return sum(it.receipts.bytes for it in self.tables.values() if it.receipts)

    def _follow(self, entries: list[Entry]) -> list[Entry]:
        """Notes where each is. Returns those that their instances don't have yet."""
        news, dirty, grown = [], self.dirty, 0
        for entry in entries:
            seq, trace = entry.seq, dirty.get((entry.machine, entry.key))
            if trace is None and (trace := self._make_dirty(entry)) is None:
                continue
            is_notice = entry.type.startswith(notices.PREFIX)
            if is_notice and entry.type in notices.GONE:
                self.shelves[entry.machine].erased[entry.key] = seq
            if seq <= trace.seq:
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
                trace.born, trace.at = seq, entry.at
            elif not is_notice:
                trace.at = entry.at
            trace.seq = seq
            # Until it is saved and weighed, a state is taken to keep all that it is told.
            size = len(entry.data) + _NEW * len(entry.opened)
            trace.weight += size
            grown += size
            news.append(entry)
        self.weight += grown
        self.unsaved += grown
        return news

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

    # Command ids.

    def fetch_receipts(self, wanted: Iterable[tuple[str, str, str]]) -> None:
        """By machine, key and command id. They are at hand until the fold next changes."""
        missing: dict[str, list[tuple[str, str, int]]] = {}
        for machine, key, command_id in wanted:
            id, receipts = digest(key, command_id), self.tables[machine].receipts
            if (machine, id) not in self._asked and receipts is not None:
                with self.lock:
                    found = receipts.recent.get(id)
                    erased = self.shelves[machine].erased.get(key, 0)
                if found is None and self.shelves[machine].seat is not None:
                    missing.setdefault(machine, []).append((key, id, erased))
                else:
                    self._asked[machine, id] = _unless_erased(found, erased)
        for machine, some in missing.items():
            shelf = self.shelves[machine]
            assert shelf.seat is not None
            stored = self.reading.receipts(shelf.seat, shelf.saved, [it[:2] for it in some])
            for _, id, erased in some:
                self._asked[machine, id] = _unless_erased(stored.get(id), erased)

    def recall(self, machine: AnyMachine, key: str, command_id: str, now: int) -> Remembered | None:
        if (name := (machine.name, digest(key, command_id))) not in self._asked:
            self.fetch_receipts([(machine.name, key, command_id)])
        found = self._asked[name]
        if found is None or found.at >= now - machine._remembers:
            return found
        shelf, receipts = self.shelves[machine.name], self.tables[machine.name].receipts
        with self.lock:
            seat, saved = shelf.seat, shelf.saved
            recent = receipts.recent.values() if receipts else ()
            later = sum(it.commit > max(found.commit, saved if seat else 0) for it in recent)
        if seat is not None:
            later += self.reading.ids_between(seat, found.commit, saved, machine.command_window)
        return found if later < machine.command_window else None

    # Going through many instances.

    def unsaved_of(self, machine: str) -> dict[str, tuple[Trace, Instance | None]]:
        """Copies of what the table may lack. Of a key that is not here, it has the latest."""
        table = self.tables[machine]
        copy = table.machine._copy if table.machine else None
        found: dict[str, tuple[Trace, Instance | None]] = {}
        with self.lock:
            for (name, key), trace in self.dirty.items():
                if name == machine:
                    if (instance := table.instances.get(key)) is not None:
                        instance = instance.draft()
                        instance.state = copy(instance.state) if copy else None
                    found[key] = Trace(trace.seq, trace.born, trace.at), instance
        return found

    def every(self, machine: str) -> dict[str, Instance]:
        """In the order in which they came. Look at them under `lock`. They are kept in memory
        if they fit, so that the next call need not ask the table."""
        shelf, table = self.shelves[machine], self.tables[machine]
        with self.lock:
            if shelf.is_whole:
                return dict(table.instances)
            releases, found = shelf.releases, self.unsaved_of(machine)
        assert shelf.seat is not None
        for page in self.reading.facts(shelf.seat, shelf.saved):
            keys = [it.key for it in page if it.key not in found]
            found |= self._load(shelf, keys, self.limit)
        with self.lock:
            for (name, key), trace in (*self.clean.items(), *self.dirty.items()):
                if name == machine:
                    found[key] = trace, table.instances.get(key)
            every = {key: it for key, (_, it) in sorted(found.items(), key=_born) if it}
            if shelf.releases == releases:
                table.instances, shelf.is_whole = dict(every), True
            return every

    def flagged(self, machine: str, flags: int) -> dict[str, Instance]:
        """Copies, perhaps without their states, in the order in which they came."""
        shelf = self.shelves[machine]
        with self.lock:
            if shelf.is_whole:
                some = self.tables[machine].instances.items()
                wanted = ((key, it) for key, it in some if it.owed or it.extra)
                return {key: it.draft() for key, it in wanted if rows.flags_of(it) & flags}
            found = self.unsaved_of(machine)
        assert shelf.seat is not None
        for page in self.reading.facts(shelf.seat, shelf.saved, flags):
            found |= {it.key: (it.trace, it.instance()) for it in page if it.key not in found}
        ordered = sorted(found.items(), key=_born)
        return {key: it for key, (_, it) in ordered if it and rows.flags_of(it) & flags}

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        self.table(machine)
        with self.lock:
            if self.shelves[machine.name].is_whole:
                return super().states(machine)
        every = self.every(machine.name)
        with self.lock:
            readable = ((key, it) for key, it in every.items() if it.version and not it.fault)
            return {key: machine._copy(it.state) for key, it in readable}

    def owing(
        self, machine: str | None = None, halted: bool = False
    ) -> Iterator[tuple[str, str, dict[str, Owed]]]:
        flags = schema.FAILING | schema.PARKED if halted else schema.OWES
        for name in list(self.tables) if machine is None else [machine]:
            yield from ((name, key, it.owed or {}) for key, it in self.flagged(name, flags).items())

    def stranded(self, machine: str | None = None) -> Iterator[Stranded]:
        for name, shelf in [it for it in list(self.shelves.items()) if machine in (None, it[0])]:
            noted = self.flagged(name, schema.STRANDED)
            why: dict[str, Any] = {key: it.extra and it.extra.stranded for key, it in noted.items()}
            table = self.tables[name]
            with self.lock:
                here = {key: table.instances[key].fault for key in table.stranded}
                seat = None if shelf.is_whole else shelf.seat
                unsaved = self.unsaved_of(name) if seat else {}
            if seat is not None and seat.edition:
                for page in self.reading.states(seat, shelf.saved, schema.UNREADABLE):
                    why |= {it.key: it.fault for it in page if it.key not in unsaved}
            why |= {key: fault for key, fault in here.items() if fault}
            yield from (
                Stranded(name, key, it.reason, it.problem) for key, it in sorted(why.items())
            )


def _born(item: tuple[str, tuple[Trace, Instance | None]]) -> int:
    return item[1][0].born


def _unless_erased(found: Remembered | None, erased: int) -> Remembered | None:
    if found is None or found.commit > erased:
        return found
    return Remembered(found.key, found.id, found.commit, found.at, [])
