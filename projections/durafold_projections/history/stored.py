"""The instances at the log's end, from the table and the events that it lacks, with no engine."""

import contextlib
import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from durafold.core.errors import HistoryCompacted, Refused, StorageError, Unreachable
from durafold.core.indexing import spell_text
from durafold.core.machine import AnyMachine
from durafold.log.file.ownership import require_own_log
from durafold.log.file.reader import FileSource
from durafold.log.instances import Instance
from durafold.log.store import Reader, Source
from durafold.log.table import listing, rows, schema
from durafold.log.table.cache import CACHE_BYTES, Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.opening import SHORT_LOG, begin, make_room, trusted_survey
from durafold.log.table.reading import Reading, Seat
from durafold.log.table.rows import Folded
from durafold.log.table.saving import verify
from durafold_projections.history.selecting import Report

T = TypeVar("T")

TRIES = 5
"""Of a reading that a compaction may overtake."""

UNSETTLED = schema.OWES | schema.STRANDED

Named = tuple[str, str, Instance]
"""With its machine and key."""


class Present:
    """Of `machines`, which are code or names, or of all. It records no revision.

    With `fills` it writes the table where that saves memory, as an engine would, if this user may.
    Otherwise it changes nothing, and memory holds each instance that the table lacks.
    """

    def __init__(
        self,
        source: Source,
        machines: Iterable[AnyMachine | str] | None = None,
        fills: bool = False,
    ) -> None:
        self._source, self._fills = source, fills and _is_own(source)
        self._machines = None if machines is None else list(machines)
        self._open: tuple[Cache, Reader] | None = None
        self._heaviest = math.inf

    def read(self, work: Callable[[Cache], T], progress: Report | None = None) -> T:
        """`work` may be repeated. A later call reads only the events that have come since."""
        for _ in range(TRIES - 1):
            try:
                return self._try(work, self._source, progress)
            except (HistoryCompacted, TableLost) as error:
                if isinstance(error, TableDamaged):
                    break
            except Unreachable:
                raise
            except StorageError:  # As for a role that may only read.
                break
        self._fills = False
        return self._try(work, _without_table(self._source), progress)

    def _try(self, work: Callable[[Cache], T], source: Source, progress: Report | None) -> T:
        opened, self._open = self._open, None  # A failure may leave it within a commit.
        cache, reader = opened or self._begin(source)
        start, last = cache.seq, source.last_seq() if progress else 0
        for entries in reader.chunks():
            cache.fetch_for(entries)
            with cache.lock:
                cache.apply(entries)
            if self._fills:
                make_room(cache, microseconds())
            if progress is not None:
                progress(min(cache.seq, last) - start, last - start)
        result = work(cache)
        if opened is None:
            self._heaviest = 2 * cache.weight + CACHE_BYTES
        if cache.weight < self._heaviest:  # Or else the table has most of that by now.
            self._open = cache, reader
        return result

    def _begin(self, source: Source) -> tuple[Cache, Reader]:
        given = self._machines or []
        coded = [it for it in given if not isinstance(it, str)]
        limit = CACHE_BYTES if self._fills else math.inf
        cache = Cache(source, coded, self._machines is None, limit=limit)
        for name in (it for it in given if isinstance(it, str)):
            cache.shelve(name, None, 0)
        if self._fills:
            return cache, begin(cache, source.reader, microseconds(), SHORT_LOG)
        trusted_survey(cache, source.reader)  # Since `begin` would delete a damaged table.
        return cache, begin(cache, source.reader, microseconds(), cast(int, math.inf))


def microseconds() -> int:
    return time.time_ns() // 1000


def _is_own(source: Source) -> bool:
    try:
        if isinstance(source, FileSource):
            require_own_log(source.folder)
    except Refused:
        return False
    return True


class _Overlay:
    def __init__(self, under: object, **changes: object) -> None:
        vars(self).update(changes, _under=under)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._under, name)


def _without_table(source: Source) -> Source:
    return cast(Source, _Overlay(source, database=_Overlay(source.database, exists=lambda: False)))


def instances(
    cache: Cache, machine: str, flags: int = 0, after: str = "", descending: bool = False
) -> Iterator[tuple[str, Instance]]:
    """Those with any of `flags`, or all, in the order of spelled keys, and perhaps without states.

    The table is read a page at a time.
    """
    shelf, unsaved = cache.shelves[machine], listing.unsaved(cache, machine, states=False)
    recent = [
        (key, it)
        for key, (_, it) in unsaved.items()
        if it and (not flags or rows.flags_of(it) & flags)
        if not after or (spell_text(key) < after if descending else spell_text(key) > after)
    ]
    pages = (
        cache.reading.facts(shelf.seat, shelf.saved, flags, after, descending) if shelf.seat else ()
    )
    saved = (
        (row.key, it)
        for page in pages
        for row in page
        if row.key not in unsaved and (it := row.instance())
    )
    return heapq.merge(
        sorted(recent, key=_spelled, reverse=descending), saved, key=_spelled, reverse=descending
    )


def _spelled(item: tuple[str, Instance]) -> str:
    return spell_text(item[0])


def flagged(cache: Cache, flags: int) -> Iterator[Named]:
    """Of all the cache's machines."""
    for name in sorted(cache.shelves):
        yield from ((name, key, it) for key, it in instances(cache, name, flags))


def machine_names(source: Source) -> set[str]:
    """Of all that have had events. It reads only those that the table has not seen."""
    names, after = set[str](), source.first_seq() - 1
    with contextlib.suppress(StorageError):
        survey = Reading(source.database).survey()
        end = max((it.upto for it in survey.machines.values()), default=-1)
        if survey.head is not None and end >= after:
            verify(source, survey.head, source.reader)
            names, after = set(survey.names), end
    try:
        for entries in source.reader(after).chunks():
            names.update(it.machine for it in entries)
    except HistoryCompacted:
        if source.first_seq() - 1 <= after:
            raise
        return machine_names(source)
    return names.union(base.machines if (base := source.base()) else ())


def saved_states(source: Source, machine: str) -> tuple[int, Iterator[Folded]] | None:
    """Those of the code that last saved any, with the `seq` up to which it has them all."""
    reading = Reading(source.database)
    with contextlib.suppress(TableLost):
        survey = reading.survey()
        if survey.head is None or (listed := survey.machines.get(machine)) is None:
            return None
        verify(source, survey.head, source.reader)
        if editions := [it for it in survey.editions if it.machine == listed.id and it.upto >= 0]:
            last = max(editions, key=lambda it: (it.upto, it.used))
            pages = reading.states(Seat(listed.id, last.id), 0)
            return last.upto, (row for page in pages for row in page)
    return None
