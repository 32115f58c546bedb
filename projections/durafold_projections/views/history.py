"""A replay of every kept event, with no help from snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass

from durafold.core.errors import HistoryCompacted, Refused, UnreadableEvent
from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.core.notices import PREFIX
from durafold.log.entry import Base, Entry
from durafold.log.fold import Fold, Table
from durafold.log.snapshots import decode_table
from durafold.log.store import Source
from durafold.machines.builtin import MACHINES


@dataclass
class History:
    fold: Fold
    first: int
    """The first event that compaction has kept."""
    unloaded: set[str]
    """The machines that are in the log, and whose code was not given."""

    @property
    def machines(self) -> list[AnyMachine]:
        return [table.machine for table in self.fold.tables.values() if table.machine]


def replay(
    source: Source, apps: list[AnyMachine], until: int | None = None, check: bool = False
) -> History:
    """With `apps` and the built-in machines. `check` refuses the first broken invariant."""
    base = source.base()
    history = History(Fold(apps), base.seq + 1 if base else 1, set())
    fold = history.fold
    if until is not None and until < history.first - 1:
        raise HistoryCompacted(history.first)
    if base is not None:
        _load_base(history, base, check)
    for entries in source.reader(fold.seq).chunks() if until != fold.seq else ():
        if until is not None:
            del entries[until - entries[0].seq + 1 :]
        for name in {entry.machine for entry in entries} - fold.tables.keys() - history.unloaded:
            _meet(history, next(entry for entry in entries if entry.machine == name))
        for decision in _decisions(entries) if check else [entries]:
            fold.apply(decision)
            if check:
                last = decision[-1]
                _check(fold, last.machine, last.key, f"after event {last.seq} ({last.type})")
        if fold.seq == until:
            break
    return history


def _built_in(name: str) -> AnyMachine | None:
    return next((machine for machine in MACHINES if machine.name == name), None)


def _meet(history: History, first: Entry) -> None:
    """A user's machine may have a built-in one's name; its first event tells them apart."""
    machine = _built_in(first.machine)
    if machine and (first.type in machine._codec.current or first.type.startswith(PREFIX)):
        history.fold.tables[machine.name] = Table(machine)
    else:
        history.unloaded.add(first.machine)


def _load_base(history: History, base: Base, check: bool) -> None:
    fold = history.fold
    fold.seq = base.seq
    for name, data in base.machines.items():
        given = name in fold.tables
        if (machine := fold.tables[name].machine if given else _built_in(name)) is None:
            history.unloaded.add(name)
            continue
        try:
            fold.tables[name] = decode_table(machine, data, base.seq)
        except UnreadableEvent:
            if given:
                raise
            history.unloaded.add(name)
            continue
        for key in fold.tables[name].instances if check else ():
            _check(fold, name, key, f"in the base snapshot at event {base.seq}")


def _decisions(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = 0
    for stop in range(1, len(entries) + 1):
        if stop == len(entries) or not entries[stop].continues(entries[stop - 1]):
            yield entries[start:stop]
            start = stop


def _check(fold: Fold, name: str, key: str, when: str) -> None:
    table = fold.tables.get(name)
    if table is not None and table.machine is not None:
        broken = broken_invariant(table.machine, table.instances[key].state)
        if broken is not None:
            raise Refused("invariant_broken", f"{name} {key!r} breaks {broken} {when}")
