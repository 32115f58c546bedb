"""Builds a base from the one before it and the events since, one instance at a time.

A base outlives its events, so no cache has a say in it.
"""

import heapq
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
from msgspec import Raw

from durafold.core import notices
from durafold.core.errors import Refused
from durafold.core.forms import Inexact
from durafold.core.machine import AnyMachine
from durafold.log.base import Base, Maker, NewBase, Part, StoredInstance, into_parts
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.log.pace import Pace
from durafold.log.receipts import Receipts, Remembered
from durafold.log.revisions import Lineage
from durafold.log.sorting import Sorter
from durafold.log.store import Source
from durafold.log.stored_states import (
    Recipe,
    StoredRecipe,
    decode_instance,
    is_recipe,
    recipe_of,
    without_fault,
)

log = logging.getLogger("durafold")

_AT_ONCE = 1000
"""Of one instance's entries."""

_Item = tuple[str, Remembered | StoredInstance]


def epoch(base: Base | None, machine: AnyMachine, lineage: Lineage) -> int:
    """Tells apart the states that the same code makes of one log. A base holds its maker's
    states, so each that other code makes begins a new epoch."""
    if base is None or (maker := base.maker(machine.name)) is None:
        return 0
    is_own = maker.reducer == machine._fingerprint or maker.revision == lineage.number_of(machine)
    return maker.since if is_own else maker.seq


@contextmanager
def next_base(source: Source, machines: list[AnyMachine], seq: int, now: int) -> Iterator[NewBase]:
    """Every erasure up to `seq` must have been scrubbed. `now` is in microseconds."""
    old, lineage, pace = source.base(), source.read_revisions(), Pace()
    builders = {it.name: _Builder(source, old, it, seq, now) for it in machines}
    reached = old.seq if old else 0
    with closing(Sorter(source.scratch)) as sorter:
        # On a server, another process has compacted if this one was silent for a lease.
        for entries in source.reader(reached).chunks() if reached < seq else ():
            del entries[seq - entries[0].seq + 1 :]
            if missing := {entry.machine for entry in entries} - builders.keys():
                raise Refused(
                    "machine_not_loaded",
                    f"compacting would lose the state of {', '.join(sorted(missing))}: "
                    "load every machine that has events in this log",
                )
            for entry in entries:
                if entry.command_id:
                    builders[entry.machine].note_id(entry)
            sorter.add(entries)
            pace()
            if (reached := entries[-1].seq) == seq:
                break
        if reached != seq:
            raise Refused("log_busy", f"the log could not be read up to event {seq}: try again")
        makers = old.copy().makers if old else {}
        for it in machines:
            since = epoch(old, it, lineage)
            makers[it.name] = Maker(lineage.number_of(it) or 0, it._fingerprint, since, seq)

        def parts() -> Iterator[Part]:
            left = set(old.machines if old else ())
            for name, entries in itertools.groupby(sorter, lambda it: it.machine):
                left.discard(name)
                yield from builders[name].parts(entries)
            for name in sorted(left):
                assert old is not None
                yield from builders[name].parts(()) if name in builders else old.parts(name)

        yield NewBase(seq, makers, parts())


class _Builder:
    """Of one machine's parts."""

    def __init__(
        self, source: Source, old: Base | None, machine: AnyMachine, seq: int, now: int
    ) -> None:
        self._source, self._old, self._machine = source, old, machine
        self._after, self._seq, self._now = old.seq if old else 0, seq, now
        self._v = machine.state.__stored_version__
        self._fold = Fold([machine], lineage=source.lineage, strands=True)
        self._table = self._fold.table(machine)
        self._receipts = self._table.receipts = Receipts()
        self._window = deque[int](maxlen=machine.command_window)
        """The commits of the last command ids."""
        self._problems: tuple[int, str, str] | None = None
        """How many states can't be stored, with the first one's key and problem."""
        self._pace = Pace()

    def note_id(self, entry: Entry) -> None:
        commit = entry.commit or entry.seq
        if not self._window or self._window[-1] != commit:
            self._window.append(commit)

    def parts(self, entries: Iterable[Entry]) -> Iterator[Part]:
        machine = self._machine
        yield from into_parts(machine.name, self._v, self._unexpired(self._items(entries)))
        if self._problems is not None:
            count, key, problem = self._problems
            log.warning(
                "the state of %s %r%s can't be stored, so its events are kept in its place: %s",
                *(machine.name, key, f" and of {count - 1} more" if count > 1 else "", problem),
            )

    def _unexpired(self, items: Iterable[_Item]) -> Iterator[_Item]:
        machine, window = self._machine, list(self._window)
        if self._old is not None and (room := machine.command_window - len(window)):
            earlier = (
                it.commit for part in self._old.tables(machine.name) for it in part.remembered
            )
            window += heapq.nlargest(room, earlier)
        first, oldest = min(window, default=0), self._now - machine._remembers
        for key, item in items:
            item.at = item.at or self._now
            if isinstance(item, StoredInstance) or item.commit >= first or item.at >= oldest:
                yield key, item

    def _earlier(self) -> Iterator[tuple[str, Any]]:
        for part in self._old.tables(self._machine.name) if self._old else ():
            items: list[tuple[str, Any]] = [(it.key, it) for it in part.remembered]
            items += [(key, (part.v, it)) for key, it in part.instances.items()]
            yield from sorted(items, key=_key)

    def _items(self, entries: Iterable[Entry]) -> Iterator[_Item]:
        merged = heapq.merge(self._earlier(), ((it.key, it) for it in entries), key=_key)
        for key, group in itertools.groupby(merged, _key):
            self._pace()
            items = (item for _, item in group)
            while isinstance(first := next(items, None), Remembered):
                yield key, first
            if isinstance(first, Entry):
                yield from self._fold_one(key, 0, None, itertools.chain([first], items))
            elif first is not None:
                yield from self._fold_one(key, first[0], first[1], items)

    def _fold_one(
        self, key: str, v: int, start: StoredInstance | None, entries: Iterator[Entry]
    ) -> Iterator[_Item]:
        some = list(itertools.islice(entries, _AT_ONCE))
        if start is not None and not some and v == self._v and not is_recipe(start.state):
            yield key, start
            return
        table, receipts, lineage = self._table, self._receipts, self._source.lineage
        born, at = (start.born, start.at) if start else (0, 0)
        if start is not None:
            found = decode_instance(self._machine, key, start, v, self._after, lineage, True)
            table.instances[key] = found
        has_events = bool(start and start.version)
        every = some if len(some) < _AT_ONCE else None
        while some:
            for entry in some:
                if entry.type in notices.GONE:
                    born, start, has_events = 0, None, False
                    continue
                is_event = not entry.type.startswith(notices.PREFIX)
                if not born or is_event or (entry.command_id and not has_events):
                    born, at, has_events = born or entry.seq, entry.at, has_events or is_event
            self._fold.apply(some)
            some = list(itertools.islice(entries, _AT_ONCE))
            # The last command may go on in the next entries.
            while len(receipts.unwritten) > bool(some):
                done = receipts.unwritten.pop(0)
                if receipts.recent.get(done.id) is done:
                    yield key, receipts.recent.pop(done.id)
            self._pace()
        table.stranded.clear()
        if (it := table.instances.pop(key, None)) is not None:
            state = self._state(key, it, v, start, born, every)
            extra = without_fault(it.extra)
            yield key, StoredInstance(state, it.version, it.owed, it.revision, extra, born, at)

    def _state(
        self,
        key: str,
        instance: Instance,
        v: int,
        start: StoredInstance | None,
        born: int,
        entries: Iterable[Entry] | None,
    ) -> Raw:
        """`evolve` may build anything, and a log may already hold the events that lead there.
        Keeping those gives the exact state back, and lets compaction go on for all the others."""
        try:
            if instance.fault is None:
                return Raw(self._source.lineage.codecs[self._machine].encode_state(instance.state))
            problem = instance.fault.problem
        except Inexact as error:
            problem = str(error)
        count, *first = self._problems or (0, key, problem)
        self._problems = (count + 1, str(first[0]), str(first[1]))
        if entries is None:
            chunks = self._source.events(self._machine.name, key, [self._after + 1, self._seq])
            entries = itertools.chain.from_iterable(chunks)
        recipe = recipe_of(start.state, v, self._after) if start else Recipe()
        recipe.events += [
            (it.seq, it.type, it.v, it.data.copy())
            for it in entries
            if it.seq >= born and not it.type.startswith(notices.PREFIX)
        ]
        return Raw(msgspec.json.encode(StoredRecipe(recipe)))


def _key(item: tuple[str, Any]) -> str:
    return item[0]
