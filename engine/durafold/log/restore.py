"""Rebuilds a fold from the base, the snapshots that still fit, and the entries after them."""

from collections.abc import Callable, Iterable

from durafold.core.errors import HistoryCompacted, MachineFault, Refused, UnreadableEvent
from durafold.core.machine import AnyMachine
from durafold.log.entry import Base
from durafold.log.fold import Fold
from durafold.log.recipes import Gatherer
from durafold.log.revisions import Lineage
from durafold.log.snapshots import Snapshot, decode_table, encode_table, has_recipes, load_snapshot
from durafold.log.store import Reader, Source


class _Outdated(Exception):
    """A snapshot is not of this history."""


def from_base(
    base: Base | None,
    machines: Iterable[AnyMachine],
    every_effect: bool = False,
    skip: Iterable[str] = (),
    lineage: Lineage | None = None,
    strands: bool = False,
) -> Fold:
    fold = Fold(machines, every_effect, lineage, strands)
    if base is not None:
        fold.seq = base.seq
        for name in sorted(base.machines.keys() - skip):
            if name in fold.tables or every_effect:
                machine = fold.tables[name].machine if name in fold.tables else None
                fold.tables[name] = decode_table(
                    machine, base.machines[name], base.seq, None, lineage, strands
                )
    return fold


def restore(
    source: Source,
    machines: list[AnyMachine],
    *,
    until: int | None = None,
    use_snapshots: bool = True,
    every_effect: bool = False,
    strands: bool = False,
    open_reader: Callable[[int], Reader] | None = None,
) -> tuple[Fold, Reader]:
    """The fold at `until` or at the end, and the reader that got there."""
    while True:
        base, lineage = source.base(), source.read_revisions()
        start = base.seq if base else 0
        if until is not None and until < start:
            raise HistoryCompacted(start + 1)
        snapshots: dict[str, Snapshot] = {}
        for machine in machines if use_snapshots else ():
            found = load_snapshot(source, machine)
            if found and start < found.seq and (until is None or found.seq <= until):
                snapshots[machine.name] = found
        fold = from_base(base, machines, every_effect, snapshots, lineage, strands)
        try:
            return fold, _replay(fold, snapshots, open_reader or source.reader, until)
        except HistoryCompacted:
            if source.first_seq() <= start + 1:
                raise
        except (_Outdated, UnreadableEvent, MachineFault):
            if not snapshots:
                raise
            use_snapshots = False


def _replay(
    fold: Fold,
    snapshots: dict[str, Snapshot],
    open_reader: Callable[[int], Reader],
    until: int | None,
) -> Reader:
    for name, snapshot in snapshots.items():
        machine, seq = fold.tables[name].machine, snapshot.seq
        table = decode_table(machine, snapshot.table, seq, None, fold.lineage, fold.strands)
        if any(table.instances[it].fault for it in table.stranded) and not has_recipes(
            snapshot.table
        ):
            raise _Outdated  # This code wrote each state in it.
        fold.tables[name] = table
    unchecked = sorted({(snapshot.seq, snapshot.anchor) for snapshot in snapshots.values()})
    if snapshots and len(snapshots) == len(fold.tables) and not fold.every_effect:
        fold.seq = unchecked[0][0] - 1
    reader = open_reader(fold.seq)
    for entries in reader.chunks() if until is None or until > fold.seq else ():
        first = entries[0].seq
        if until is not None:
            del entries[until - first + 1 :]
        while unchecked and unchecked[0][0] <= entries[-1].seq:
            seq, anchor = unchecked.pop(0)
            if entries[seq - first].anchor() != anchor:
                raise _Outdated
        fold.apply(entries)
        if fold.seq == until:
            break
    if unchecked:
        raise _Outdated
    return reader


def build_base(source: Source, machines: list[AnyMachine], seq: int) -> Base:
    """The base at `seq`, from the events themselves: it outlives them, so no cache has a say."""
    while True:
        old = source.base()
        start = old.seq if old else 0
        if old is not None and start >= seq:
            return old
        try:
            return _base_after(old, source, machines, seq)
        except HistoryCompacted:  # Another compaction has overtaken this one.
            if source.first_seq() <= start + 1:
                raise


def _base_after(old: Base | None, source: Source, machines: list[AnyMachine], seq: int) -> Base:
    fold = from_base(old, machines, lineage=source.read_revisions(), strands=True)
    for entries in source.reader(fold.seq).chunks() if seq else ():
        del entries[seq - entries[0].seq + 1 :]
        if missing := {entry.machine for entry in entries} - fold.tables.keys():
            raise Refused(
                "machine_not_loaded",
                f"compacting would lose the state of {', '.join(sorted(missing))}: "
                "load every machine that has events in this log",
            )
        fold.apply(entries)
        if fold.seq == seq:
            break
    if fold.seq != seq:
        raise Refused("log_busy", f"the log could not be read up to event {seq}: try again")
    tables = {
        name: encode_table(table, Gatherer(source, name, seq, old), fold.lineage)
        for name, table in fold.tables.items()
        if table.instances
    }
    return Base(seq, {**(old.machines if old else {}), **tables})
