"""Rebuilds a whole fold in memory: from the table where that will do, or else from the base."""

from collections.abc import Iterable

from durafold.core.errors import HistoryCompacted
from durafold.core.machine import AnyMachine
from durafold.log.base import Base, BaseReplaced
from durafold.log.fold import Fold
from durafold.log.revisions import Lineage
from durafold.log.store import Reader, Source
from durafold.log.stored_states import decode_table


def from_base(
    base: Base | None,
    machines: Iterable[AnyMachine],
    every_effect: bool = False,
    lineage: Lineage | None = None,
    strands: bool = False,
) -> Fold:
    fold = Fold(machines, every_effect, lineage, strands)
    if base is not None:
        fold.seq = base.seq
        for name in sorted(base.machines):
            if name in fold.tables or every_effect:
                machine = fold.tables[name].machine if name in fold.tables else None
                parts = base.tables(name)
                fold.tables[name] = decode_table(machine, parts, base.seq, lineage, strands)
    return fold


def restore(
    source: Source,
    machines: list[AnyMachine],
    *,
    until: int | None = None,
    use_table: bool = True,
    every_effect: bool = False,
    strands: bool = False,
) -> tuple[Fold, Reader]:
    """The fold at `until` or at the end, and the reader that got there. It changes nothing."""
    if use_table and source.database.exists():
        from durafold.log.table.opening import read_whole

        if found := read_whole(source, machines, until, every_effect, strands):
            return found
    while True:
        base, lineage = source.base(), source.read_revisions()
        start = base.seq if base else 0
        if until is not None and until < start:
            raise HistoryCompacted(start + 1)
        try:
            fold = from_base(base, machines, every_effect, lineage, strands)
            return fold, _replay(fold, source.reader(start), until)
        except HistoryCompacted as error:
            if not isinstance(error, BaseReplaced) and source.first_seq() <= start + 1:
                raise


def _replay(fold: Fold, reader: Reader, until: int | None) -> Reader:
    for entries in reader.chunks() if until is None or until > fold.seq else ():
        if until is not None:
            del entries[until - entries[0].seq + 1 :]
        fold.apply(entries)
        if fold.seq == until:
            break
    return reader
