"""What the engines have stored beside the events, read without the code that stored it."""

import contextlib
from collections.abc import Iterable, Iterator

from durafold.core.errors import HistoryCompacted
from durafold.log.fold import Fold, Table
from durafold.log.store import Source
from durafold.log.table import schema
from durafold.log.table.database import TableLost
from durafold.log.table.opening import without_states
from durafold.log.table.reading import Reading, Seat
from durafold.log.table.rows import Folded
from durafold.log.table.saving import verify

TRIES = 5
"""Of a reading that a compaction may overtake."""


def saved_states(source: Source, machine: str) -> tuple[int, Iterator[Folded]] | None:
    """Those of the code that last saved any, with the `seq` up to which it has them all."""
    reading = Reading(source.database)
    with contextlib.suppress(TableLost):
        survey = reading.survey()
        if survey.head is None or (listing := survey.machines.get(machine)) is None:
            return None
        verify(source, survey.head, source.reader)
        if editions := [it for it in survey.editions if it.machine == listing.id and it.upto >= 0]:
            last = max(editions, key=lambda it: (it.upto, it.used))
            pages = reading.states(Seat(listing.id, last.id), 0)
            return last.upto, (row for page in pages for row in page)
    return None


def fold_without_states(source: Source, machines: Iterable[str], key: str | None = None) -> Fold:
    """The instances of `machines` that owe effects or are stranded, and those with that key."""
    names = sorted(machines)
    for _ in range(TRIES - 1):
        with contextlib.suppress(HistoryCompacted, TableLost):
            return _fold(source, names, key)
    return _fold(source, names, key)


def _fold(source: Source, names: list[str], key: str | None) -> Fold:
    fold = Fold([], lineage=source.read_revisions())
    if names:
        cache = without_states(source, names)
        fold.seq = cache.seq
        for name in names:
            table = fold.tables[name] = Table(None)
            for flagged in cache.flagged(name, schema.OWES | schema.STRANDED).items():
                table.put(*flagged)
            if key is not None and (instance := cache.get(name, key)) is not None:
                table.put(key, instance)
    return fold
