"""What the engines last stored beside the events, read without the code that stored it."""

import contextlib
from collections.abc import Iterable

import msgspec

from durafold.core.errors import HistoryCompacted
from durafold.log.fold import Fold, Table
from durafold.log.snapshots import Snapshot, decode_table
from durafold.log.store import Source

TRIES = 5
"""Of a reading that a compaction may overtake."""


def snapshots_of(source: Source, machines: Iterable[str]) -> dict[str, Snapshot]:
    """Those that are of this log's kept history, whichever code made them."""
    found: dict[str, Snapshot] = {}
    anchors: dict[int, int | None] = {}
    for name in machines:
        try:
            it = msgspec.json.decode(source.load_snapshot(name) or b"", type=Snapshot)
        except (ValueError, RecursionError):
            continue
        if it.log == source.identity() and it.seq >= source.first_seq():
            if it.seq not in anchors:
                entries = next(source.reader(it.seq - 1).chunks(), None)
                anchors[it.seq] = entries[0].anchor() if entries else None
            if anchors[it.seq] == it.anchor:
                found[name] = it
    return found


def fold_without_states(source: Source, machines: Iterable[str]) -> Fold:
    """The effects and notices of `machines`. They are data, so any code's snapshot will do."""
    names = sorted(machines)
    for _ in range(TRIES - 1):
        with contextlib.suppress(HistoryCompacted):
            return _fold(source, names)
    return _fold(source, names)


def _fold(source: Source, names: list[str]) -> Fold:
    fold, snapshots = Fold([], lineage=source.read_revisions()), snapshots_of(source, names)
    base = source.base() if len(snapshots) < len(names) else None
    for name in names:
        if snapshot := snapshots.get(name):
            fold.tables[name] = decode_table(None, snapshot.table, snapshot.seq)
        elif base is not None and name in base.machines:
            fold.tables[name] = decode_table(None, base.machines[name], base.seq)
        else:
            fold.tables[name] = Table(None)
            fold.tables[name].seq = base.seq if base else 0
    if names:
        fold.seq = min(table.seq for table in fold.tables.values())
        for entries in source.reader(fold.seq).chunks():
            fold.apply(entries)
    return fold
