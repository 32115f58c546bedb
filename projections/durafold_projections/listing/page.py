"""A page of one machine's instances, for `list`."""

import heapq
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from durafold.core.indexing import NOTHING, spell_text
from durafold.core.queries import Place, Query
from durafold.log.instances import Instance
from durafold.log.table import finding, rows, schema
from durafold.log.table.cache import Cache
from durafold.log.table.reading import PAGE
from durafold.log.table.sweep import Sweep
from durafold_projections.history.stored import instances, microseconds

_TURN_SECONDS = 0.05


class Listing(Struct, frozen=True):
    instances: dict[str, Instance]
    """Their states are None without the machine's code."""
    next: str | None
    count: int | None


def listing(cache: Cache, name: str, query: Query, troubles: int) -> Listing:
    """`troubles` are flags of the table. If any are given, an instance must have one of them."""
    machine = cache.shelves[name].machine
    by_fields = bool(query.conditions) or query.order is not None
    if machine is not None and (by_fields or troubles & schema.STRANDED):
        _sweep(cache, name)
    if machine is not None and by_fields and not troubles:
        page = finding.find(cache, machine, query)
        return Listing(dict(_loaded(cache, name, page.states)), page.next, page.count)
    is_in_order = not (by_fields or query.counts)
    after = query.after[1] if query.after and is_in_order else ""
    keys = _keys(cache, name, troubles, after, query.descending)
    places = (
        _matching(cache, name, query, keys)
        if by_fields
        else ((query.place(spell_text(key), ()), key) for key in keys)
    )
    count = 0

    def ahead() -> Iterator[tuple[Place, str]]:
        nonlocal count
        for place, key in places:
            count += 1
            if query.is_ahead(place):
                yield place, key

    first = heapq.nlargest if query.descending else heapq.nsmallest
    most = query.limit + 1
    found = first(most, itertools.islice(ahead(), most if is_in_order else None))
    shown = found[: query.limit]
    return Listing(
        dict(_loaded(cache, name, (key for _, key in shown))),
        query.cursor(shown[-1][0]) if shown and len(found) > len(shown) else None,
        count if query.counts else None,
    )


def _sweep(cache: Cache, name: str) -> None:
    """Until this code has folded every state, or has seen another process do it."""
    if not (shelf := cache.shelves[name]).is_swept:
        sweep = Sweep(cache, shelf)
        while not shelf.is_swept:
            if not sweep.step(microseconds()):
                time.sleep(_TURN_SECONDS)


def _keys(cache: Cache, name: str, troubles: int, after: str, descending: bool) -> Iterator[str]:
    """In order, and perhaps from before `after`. A key without events is no instance."""
    found = instances(cache, name, troubles, after, descending)
    keys: Iterator[str] = (key for key, it in found if troubles or it.version)
    if troubles & schema.STRANDED and cache.shelves[name].machine is not None:
        faulty = sorted((it.key for it in cache.stranded(name)), key=spell_text, reverse=descending)
        keys = heapq.merge(keys, faulty, key=spell_text, reverse=descending)
    return (key for key, _ in itertools.groupby(keys))


def _matching(
    cache: Cache, name: str, query: Query, keys: Iterable[str]
) -> Iterator[tuple[Place, str]]:
    """One that this code can't read has no fields: it meets no condition, and sorts as None."""
    machine: Any = cache.shelves[name].machine
    for key, instance in _loaded(cache, name, keys):
        fields = rows.fields_of(machine, instance)
        if not query.conditions or (fields is not None and query.matches(fields)):
            yield query.place(spell_text(key), fields or [NOTHING] * len(machine.index)), key


def _loaded(cache: Cache, name: str, keys: Iterable[str]) -> Iterator[tuple[str, Instance]]:
    rest = iter(keys)
    while some := list(itertools.islice(rest, PAGE)):
        cache.fetch((name, key) for key in some)
        yield from ((key, it) for key in some if (it := cache.get(name, key)))
        cache.trim()
