"""Goes through many of a cache's instances: the table has most, and memory has the newest."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from durafold.core.errors import Stranded
from durafold.core.messages import PendingEffect
from durafold.log.instances import Instance, Owed, describe
from durafold.log.table import rows, schema
from durafold.log.table.loading import Loaded, load
from durafold.log.table.rows import Trace

if TYPE_CHECKING:
    from durafold.log.table.cache import Cache

_OWING_BYTES = 2000
"""About what an instance with one effect weighs."""


def unsaved(cache: "Cache", machine: str, states: bool = True) -> Loaded:
    """Copies of what the table may lack. Of a key that is not here, it has the latest."""
    table = cache.tables[machine]
    copy = table.machine._copy if table.machine and states else None
    found: Loaded = {}
    with cache.lock:
        for (name, key), trace in cache.dirty.items():
            if name == machine:
                if (instance := table.instances.get(key)) is not None:
                    instance = instance.draft()
                    instance.state = copy(instance.state) if copy else None
                found[key] = Trace(trace.seq, trace.born, trace.at), instance
    return found


def every(cache: "Cache", machine: str) -> dict[str, Instance]:
    """In the order in which they came. Look at them under the cache's lock. They are kept in
    memory if they fit, so that the next call need not ask the table."""
    shelf, table = cache.shelves[machine], cache.tables[machine]
    with cache.lock:
        if shelf.is_whole:
            return dict(table.instances)
        stamp, found = shelf.stamp, unsaved(cache, machine)
    assert shelf.seat is not None
    fits = True
    # Erased keys too: their rows say where their events are, and may be newer than the fold.
    for page in cache.reading.pages(shelf.seat, shelf.saved):
        keys = [key for key in page[0] if key not in found]
        found |= (loaded := load(cache.source, cache.reading, shelf, keys, cache.strands, page))
        fits = fits and cache.weight <= cache.limit and cache.keep(shelf, loaded, stamp)
    with cache.lock:
        for (name, key), trace in (*cache.clean.items(), *cache.dirty.items()):
            if name == machine:
                found[key] = trace, table.instances.get(key)
        if fits and shelf.releases == stamp[1]:
            table.instances, shelf.is_whole = _in_order(found), True
            return dict(table.instances)
    return _in_order(found)


def flagged(cache: "Cache", machine: str, flags: int) -> dict[str, Instance]:
    """Copies, perhaps without their states, in the order in which they came."""
    shelf = cache.shelves[machine]
    with cache.lock:
        if shelf.is_whole:
            some = cache.tables[machine].instances.items()
            wanted = ((key, it) for key, it in some if it.owed or it.extra)
            return {key: it.draft() for key, it in wanted if rows.flags_of(it) & flags}
        newest = unsaved(cache, machine, states=False)
    assert shelf.seat is not None
    found: Loaded = {}
    for page in cache.reading.facts(shelf.seat, shelf.saved, flags):
        found |= {it.key: (it.trace, it.instance()) for it in page if it.key not in newest}
    found |= {key: it for key, it in newest.items() if rows.flags_of(it[1]) & flags}
    return _in_order(found)


def each_owed(cache: "Cache", machine: str) -> Iterator[Owed]:
    """In no order. The table is read a page at a time, as they are asked for."""
    shelf = cache.shelves[machine]
    with cache.lock:
        seat, saved = None if shelf.is_whole else shelf.seat, shelf.saved
        instances = cache.tables[machine].instances
        keys = {key for name, key in cache.dirty if name == machine} if seat else set(instances)
        owing = [instances[key].owed for key in keys if key in instances]
        newest = [it for owed in owing if owed for it in owed.values()]
    yield from newest
    for page in cache.reading.facts(seat, saved, schema.OWES) if seat else ():
        for row in page:
            yield from (row.owed or {}).values() if row.key not in keys else ()


def pending_effects(cache: "Cache", machine: str) -> list[PendingEffect]:
    """Once this has read as many rows as the machine has, it loads them all if they fit."""
    shelf = cache.shelves[machine]
    with cache.lock:
        if shelf.is_whole:
            return _described(machine, cache.tables[machine].instances)
    found = _described(machine, flagged(cache, machine, schema.OWES))
    if cache.is_live:  # Memory is not told of other engines' commits.
        return found
    before, shelf.listed = shelf.listed, shelf.listed + len(found)
    if before and shelf.listed.bit_length() > before.bit_length() and shelf.is_swept:
        assert shelf.seat is not None
        room = int(min(cache.limit - cache.weight, 1 << 40))
        count = min(shelf.listed, room // _OWING_BYTES)
        if count > 0 and cache.reading.has_at_most(shelf.seat, count, room // 16):
            every(cache, machine)
    return found


def _described(machine: str, instances: dict[str, Instance]) -> list[PendingEffect]:
    return [
        describe(machine, key, idempotency_key, owed)
        for key, it in instances.items()
        if it.owed
        for idempotency_key, owed in it.owed.items()
    ]


def stranded(cache: "Cache", machine: str) -> Iterator[Stranded]:
    shelf, table = cache.shelves[machine], cache.tables[machine]
    noted = flagged(cache, machine, schema.STRANDED)
    why: dict[str, Any] = {key: it.extra and it.extra.stranded for key, it in noted.items()}
    with cache.lock:
        here = {key: table.instances[key].fault for key in table.stranded}
        seat = None if shelf.is_whole else shelf.seat
        newest = unsaved(cache, machine, states=False) if seat else {}
    if seat is not None and seat.edition:
        for page in cache.reading.states(seat, shelf.saved, schema.UNREADABLE):
            why |= {it.key: it.fault for it in page if it.key not in newest}
    why |= {key: fault for key, fault in here.items() if fault}
    return (Stranded(machine, key, it.reason, it.problem) for key, it in sorted(why.items()))


def _in_order(found: Loaded) -> dict[str, Instance]:
    ordered = sorted(found.items(), key=lambda item: item[1][0].born)
    return {key: it for key, (_, it) in ordered if it is not None}
