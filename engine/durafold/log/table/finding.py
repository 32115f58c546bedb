"""Searches of a cache: the table answers for what it has, and memory for what it may lack."""

import contextlib
from collections.abc import Iterator
from typing import Any

from durafold.core.codec import Undecodable
from durafold.core.indexing import spell_text
from durafold.core.machine import AnyMachine
from durafold.core.queries import Page, Place, Query
from durafold.log.receipts import NULL
from durafold.log.table import listing, rows, schema
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableDamaged
from durafold.log.table.loading import load
from durafold.log.table.reading import PAGE, Due

FIRST_DUE: Due = (-1, "")


def find(cache: Cache, machine: AnyMachine, query: Query) -> Page[Any]:
    """The machine must have been swept."""
    shelf = cache.shelves[machine.name]
    with cache.lock:
        seat, saved, unsaved = shelf.seat, shelf.saved, listing.unsaved(cache, machine.name)
    found: list[tuple[Place, str, Any]] = []
    count = 0
    for key, (_, instance) in unsaved.items():
        if (fields := rows.fields_of(machine, instance)) is not None and query.matches(fields):
            assert instance is not None
            count += 1
            if query.is_ahead(place := query.place(spell_text(key), fields)):
                found.append((place, key, instance.state))
    if seat is not None and seat.edition:
        stored, more = cache.reading.find(seat, saved, query, unsaved)
        count += more
        for row in stored:
            if row.fields is None or not query.matches(row.fields):
                raise TableDamaged("an index does not agree with its rows")
            found.append((query.place(spell_text(row.key), row.fields), row.key, row))
    found.sort(key=lambda it: it[0], reverse=query.descending)
    page = found[: query.limit]
    states = {}
    for _, key, state in page:
        if isinstance(state, rows.Folded):
            state = _state_of(cache, machine, state)
        if state is not None:
            states[key] = state
    cursor = query.cursor(page[-1][0]) if page and len(found) > len(page) else None
    return Page(states, cursor, count if query.counts else None)


def _state_of(cache: Cache, machine: AnyMachine, row: rows.Folded) -> Any:
    if row.state != NULL:
        with contextlib.suppress(Undecodable):
            return cache.lineage.codecs[machine].decode_state(row.v, row.state)
    shelf = cache.shelves[machine.name]
    _, found = load(cache.source, cache.reading, shelf, [row.key], cache.strands)[row.key]
    return found.state if found and not found.fault else None


def due(
    cache: Cache, machine: str, effect: str, shard: int, start: Due, limit: int
) -> tuple[list[str], Due | None]:
    """The keys whose effects of one class come next in one shard, and where the rest begin."""
    shelf = cache.shelves[machine]
    with cache.lock:
        seat, saved, unsaved = shelf.seat, shelf.saved, listing.unsaved(cache, machine, False)
    found = []
    for key, (_, it) in unsaved.items():
        at = rows.first_due(it.owed.values()).get(effect) if it and it.owed else None
        if at is not None and rows.shard_number(key) == shard and (at, spell_text(key)) >= start:
            found.append((at, key))
    if seat is not None:
        found += cache.reading.due(seat, saved, effect, shard, start, limit + 1)
    ordered = sorted({((at, spell_text(key)), key) for at, key in found})
    return [key for _, key in ordered[:limit]], ordered[limit][0] if len(ordered) > limit else None


def to_review(cache: Cache, machine: str) -> Iterator[list[str]]:
    """The keys of the saved instances about which this code may have something to tell the log."""
    shelf = cache.shelves[machine]
    if shelf.seat is not None and shelf.seat.edition:
        for page in cache.reading.states(shelf.seat, shelf.saved, schema.UNSURE):
            yield [it.key for it in page]


def ended(cache: Cache, machine: AnyMachine, until: int) -> Iterator[list[str]]:
    """The keys of those that may have ended by that time. They are to be looked at again."""
    shelf, unsaved = cache.shelves[machine.name], listing.unsaved(cache, machine.name)
    keys = [key for key, it in unsaved.items() if rows.had_ended(machine, *it, until)]
    yield from (keys[start : start + PAGE] for start in range(0, len(keys), PAGE))
    start = FIRST_DUE
    while shelf.seat is not None and shelf.seat.edition:
        if page := cache.reading.ended(shelf.seat, shelf.saved, start, until):
            yield [it.key for _, it in page]
        if len(page) < PAGE:
            return
        at, key = max((at, spell_text(it.key)) for at, it in page)
        start = at, key + "\1"
