"""Decides, for each machine, whether a fold goes on from the table or starts over from the base.

the table has                                     the fold
------------------------------------------------  ---------------------------------------------
nothing of a machine that has no events           begins where the table ends
nothing, or less than the base                    starts from the base, and fills the table
all, with this code's states                      goes on from it
all, but other code's states, in a short log      starts from the base
all, but other code's states, in a long log       goes on from it. A state is folded anew when
                                                  it is needed, and a sweep does the rest
"""

import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable

from durafold.core.errors import HistoryCompacted, StorageError, Unreachable
from durafold.core.machine import AnyMachine
from durafold.log.base import Base
from durafold.log.compacting import epoch
from durafold.log.fold import Fold
from durafold.log.revisions import Lineage
from durafold.log.store import Reader, Source
from durafold.log.stored_states import decode_instance
from durafold.log.table import listing, rows
from durafold.log.table.cache import CACHE_BYTES, Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.loading import Shelf
from durafold.log.table.reading import Seat, Survey
from durafold.log.table.rows import Trace
from durafold.log.table.saving import Unverified, save, verify

log = logging.getLogger("durafold")

_FEW_INSTANCES = 1000
"""So few are loaded at once, and a read of them then never waits for the table."""
_NEAR_EVENTS = 2000
"""An edition that is only so far behind is brought up by reading those events again."""
SHORT_LOG = 100_000

_NOTHING = Survey(None, [], {}, [])


def edition_of(machine: AnyMachine, base: Base | None, lineage: Lineage) -> str:
    text = f"{machine._edition} {lineage.codecs[machine].edition} {epoch(base, machine, lineage)}"
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def trusted_survey(cache: Cache, open_reader: Callable[[int], Reader]) -> Survey:
    survey = cache.reading.survey()
    if survey.head is not None:
        verify(cache.source, survey.head, open_reader)
    return survey


def begin(
    cache: Cache, open_reader: Callable[[int], Reader], now: int, short_log: int = SHORT_LOG
) -> Reader:
    """Readies a new cache, and gives the reader of all that it still has to be told."""
    source = cache.source
    base, _ = source.base(), source.read_revisions()
    try:
        survey = trusted_survey(cache, open_reader)
    except TableDamaged as error:
        log.warning("%s", error)
        source.database.discard()
        survey = _NOTHING
    except (Unreachable, Unverified):
        raise
    except StorageError as error:
        log.warning("the log is replayed, since its table can't be used: %s", error)
        survey = _NOTHING
    fresh = _plan(cache, survey, base, short_log if cache.strands else math.inf)
    if base is not None and fresh:
        _load_base(cache, base, fresh, now)
    for shelf in cache.shelves.values():
        if (
            shelf.seat is not None
            and not shelf.is_whole
            and shelf.is_swept
            and _is_small(cache, shelf)
        ):
            listing.every(cache, shelf.name)
    return open_reader(cache.seq)


def _is_small(cache: Cache, shelf: Shelf) -> bool:
    assert shelf.seat is not None
    room = int(min(cache.limit, 1 << 40)) // 16
    return cache.reading.has_at_most(shelf.seat, min(_FEW_INSTANCES, room // 100), room)


def _plan(
    cache: Cache, survey: Survey, base: Base | None, short_log: float, saves: bool = True
) -> list[Shelf]:
    """Returns the machines that start from the base."""
    origin, fresh = base.seq if base else 0, []
    end = max((it.upto for it in survey.machines.values()), default=-1)
    cache.names = set(survey.names if end >= origin else base.machines if base else ())
    machines = {name: table.machine for name, table in cache.tables.items()}
    for name in sorted(cache.names - machines.keys()) if cache.every_effect else ():
        machines[name] = None
    for name, machine in machines.items():
        listing = survey.machines.get(name)
        if end >= origin and name not in cache.names:
            shelf = cache.shelve(name, machine, end)
        else:
            fresh.append(shelf := cache.shelve(name, machine, origin))
        if machine is not None and (saves or listing is not None):
            shelf.digest = edition_of(machine, base, cache.lineage)
        if listing is None or listing.upto < origin:
            continue
        edition, start = survey.edition(listing.id, shelf.digest), listing.upto
        shelf.seat, shelf.revision = (
            Seat(listing.id, edition.id if edition else 0),
            listing.revision,
        )
        cache.has_table = True
        reached = start if machine is None else edition.upto if edition else -1
        is_near = reached >= max(origin, start - _NEAR_EVENTS)
        if (
            not is_near
            and start - origin <= short_log
            and (short_log == math.inf or _is_small(cache, shelf))
        ):
            continue
        fresh.pop()
        start = min(start, reached) if is_near else start
        shelf.start = shelf.saved = shelf.covers = cache.tables[name].seq = start
        shelf.is_whole, shelf.is_swept = False, is_near
    cache.seq = cache.saved = min(
        (it.start for it in cache.shelves.values()), default=max(end, origin)
    )
    return fresh


def _load_base(cache: Cache, base: Base, shelves: list[Shelf], now: int) -> None:
    lineage, strands = cache.lineage, cache.strands
    for shelf in shelves:
        receipts = cache.tables[shelf.name].receipts
        assert receipts is not None
        for part in base.tables(shelf.name):
            with cache.lock:
                before = receipts.bytes
                for remembered in part.remembered:
                    remembered.at = remembered.at or now
                    receipts.keep(remembered)
                cache.weight += receipts.bytes - before
                cache.unsaved += receipts.bytes - before
                for key, it in part.instances.items():
                    found = decode_instance(
                        shelf.machine, key, it, part.v, base.seq, lineage, strands
                    )
                    weight = rows.weight_of(len(it.state), found)
                    trace = Trace(base.seq, it.born, it.at or now, [], 0, weight)
                    cache.put((shelf.name, key), trace, found)
            make_room(cache, now, -1)
        table = cache.tables[shelf.name]
        traces = {key: cache.trace((shelf.name, key)) or Trace() for key in table.instances}
        table.instances = dict(sorted(table.instances.items(), key=lambda it: traces[it[0]].born))
    if not all(it.is_whole for it in shelves):
        save(cache, now)


def make_room(cache: Cache, now: int, upto: int | None = None) -> None:
    """For one who reads much of the log at once. Where the table can't be written, memory grows."""
    if cache.unsaved > cache.patience:
        if not cache.has_table and cache.unsaved > CACHE_BYTES:
            log.warning("the table of instances is being built from the log, and commands wait")
        try:
            has_saved = save(cache, now, upto)
        except (TableLost, Unreachable):
            raise
        except StorageError as error:
            log.warning("instances stay in memory, since the table can't be written: %s", error)
            has_saved = False
        cache.patience = 2 * cache.limit if has_saved else 2 * cache.unsaved
    cache.trim()


def read_on(cache: Cache, reader: Reader, now: int | None) -> None:
    """To the log's end. With no `now` the table is not written."""
    for entries in reader.chunks():
        cache.fetch_for(entries)
        with cache.lock:
            cache.apply(entries)
        if now is not None:
            make_room(cache, now)


def without_states(source: Source, machines: Iterable[str] | None, now: int | None = None) -> Cache:
    """At the log's end: the effects and notices of these machines, or of all. They are data, so
    no code is needed. The table is written only if `now` is given."""
    cache = Cache(source, [], machines is None, limit=math.inf if now is None else CACHE_BYTES)
    for name in machines or ():
        cache.shelve(name, None, 0)
    if now is not None:
        read_on(cache, begin(cache, source.reader, now), now)
        return cache
    base, _ = source.base(), source.read_revisions()
    survey = _NOTHING
    with contextlib.suppress(StorageError):
        survey = trusted_survey(cache, source.reader)
    if (fresh := _plan(cache, survey, base, 0)) and base is not None:
        _load_base(cache, base, fresh, time.time_ns() // 1000)
    read_on(cache, source.reader(cache.seq), None)
    return cache


def read_whole(
    source: Source, machines: list[AnyMachine], until: int | None, every_effect: bool, strands: bool
) -> tuple[Fold, Reader] | None:
    """None unless the table has this code's states for all machines, no newer than `until`."""
    with contextlib.suppress(StorageError, HistoryCompacted):  # A replay says what is wrong.
        return _read_whole(source, machines, until, every_effect, strands)
    return None


def _read_whole(
    source: Source, machines: list[AnyMachine], until: int | None, every_effect: bool, strands: bool
) -> tuple[Fold, Reader] | None:
    cache = Cache(source, machines, every_effect, strands, math.inf)
    base, _ = source.base(), source.read_revisions()
    if _plan(cache, trusted_survey(cache, source.reader), base, 0, saves=False):
        return None
    if not all(it.is_swept for it in cache.shelves.values()):
        return None
    for name in cache.shelves:
        listing.every(cache, name)
    newest = max((it.seq for it in cache.clean.values()), default=0)
    if until is not None and until < max(newest, *(it.start for it in cache.shelves.values()), 0):
        return None
    reader = source.reader(cache.seq)
    for entries in reader.chunks() if until is None or until > cache.seq else ():
        if until is not None:
            del entries[until - entries[0].seq + 1 :]
        cache.apply(entries)
        if cache.seq == until:
            break
    if cache.seq < newest:
        return None
    fold = Fold(machines, every_effect, source.lineage, strands)
    fold.tables, fold.seq, fold.last = cache.tables, cache.seq, cache.last
    for table in fold.tables.values():
        table.receipts = None
    return fold, reader
