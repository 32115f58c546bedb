"""A page of one machine's instances for `list`, as a table and as JSON."""

import contextlib
import heapq
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from durafold.core.errors import HistoryCompacted
from durafold.core.indexing import NOTHING, spell_text
from durafold.core.machine import AnyMachine
from durafold.core.queries import Place, Query
from durafold.log.instances import Instance, describe
from durafold.log.store import Source
from durafold.log.table import finding, rows, schema
from durafold.log.table.cache import Cache
from durafold.log.table.reading import PAGE
from durafold.log.table.sweep import Sweep
from durafold.words.amounts import counted
from durafold.words.flows import BRIEF, is_run
from durafold_projections.history.changes import as_data
from durafold_projections.history.replay import History
from durafold_projections.history.stages import lenient_stage
from durafold_projections.history.stored import TRIES, instances, microseconds
from durafold_projections.rollout.report import strand_of
from durafold_projections.terminal import padded, painter, plain, to_json, width

_TURN_SECONDS = 0.05
_WIDEST_COLUMN = 48
_LONGEST_CELL = 200
_EVENTS_A_KEY = 5000
"""To find one key's events may cost as much as to pass over so many."""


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


def with_runs(source: Source, name: str, found: Listing) -> tuple[AnyMachine | None, Listing]:
    """A flow's states can be folded without its code. Gives what stands in for that, if it is one.

    Only the page is folded, and nothing is saved, since the table is for states of real code.
    """
    for _ in range(TRIES if found.instances else 0):
        with contextlib.suppress(HistoryCompacted):
            return _with_runs(source, name, found)
    return None, found


def _with_runs(source: Source, name: str, found: Listing) -> tuple[AnyMachine | None, Listing]:
    first = History(source, [], name, next(iter(found.instances)), strands=True, flows=True)
    next((it for it in first.steps() if not it.is_gone), None)
    if (machine := next((it for it in first.machines if is_run(it.state())), None)) is None:
        return None, found
    is_long = source.last_seq() - source.first_seq() > _EVENTS_A_KEY * len(found.instances)
    folded: dict[str, Instance] = {}
    for key in found.instances if is_long and source.database.exists() else [None]:
        history = History(source, [machine], name, key, strands=True, among=found.instances.keys())
        history.advance()
        folded |= history.fold.tables[name].instances
    instances = {key: folded[key] for key in found.instances if key in folded}
    return machine, replace(found, instances=instances)


def listing_json(name: str, machine: AnyMachine | None, found: Listing) -> str:
    listed = [
        {
            "key": key,
            "version": it.version,
            "state": as_data(it.state) if machine and not it.fault else None,
            "pending": [describe(name, key, *item) for item in (it.owed or {}).items()],
            "stranded": strand_of(name, key, it),
        }
        for key, it in found.instances.items()
    ]
    return to_json({"machine": name, "instances": listed, "next": found.next, "count": found.count})


def listing_lines(
    name: str, machine: AnyMachine | None, found: Listing, colour: bool
) -> Iterator[str]:
    fields = [] if machine is None else machine.index or ["stage"]
    if machine is not None and is_run(machine.state()):
        fields = [*fields, "detail"]
    table = [["KEY", "VERSION", *(it.upper() for it in fields), ""]]
    for key, it in found.instances.items():
        cells = ["?"] * len(fields) if machine is None or it.fault else _cells(machine, it.state)
        rest = (_cut(cell) for cell in (*cells, _trouble(name, key, it)))
        table.append([plain(key), str(it.version), *map(plain, rest)])
    widths = [min(max(map(width, column)), _WIDEST_COLUMN) for column in zip(*table, strict=True)]
    paint = painter(colour)
    for n, (*cells, trouble) in enumerate(table if found.instances else ()):
        line = "  ".join(map(padded, cells, widths))
        if trouble:
            yield f"{line}  {paint(trouble, 'red')}"
        else:
            yield line.rstrip() if n else paint(line.rstrip(), "dim")
    if found.count is not None:
        yield counted(found.count, "instance matches", "instances match")


def _cells(machine: AnyMachine, state: Any) -> list[str]:
    if is_run(state):
        detail = f"waits {BRIEF.waiting(state)}" if state.waits else "-"
        if state.done:
            detail = BRIEF.ending(state.phase, state.output, to_builtins(state.failure))
        return [state.phase, state.stage or "-", detail]
    return [_field(state, it) for it in machine.index] or [lenient_stage(machine)(state)]


def _field(value: Any, path: str) -> str:
    try:
        for step in path.split("."):
            value = None if value is None else getattr(value, step)
    except Exception:  # It may be a property.
        return "?"
    data = as_data(value)
    return data if isinstance(data, str) and data else to_json(data)


def _trouble(name: str, key: str, instance: Instance) -> str:
    if (strand := strand_of(name, key, instance)) is not None:
        return f"stranded: {strand.problem}"
    halted = [it for it in (instance.owed or {}).values() if it.parked or it.retry_at is not None]
    if not halted:
        return ""
    worst = max(halted, key=lambda it: it.parked)
    others = f" (and {len(halted) - 1:,} more)" if len(halted) > 1 else ""
    return f"{'parked' if worst.parked else 'failing'}: {worst.effect}{others}: {worst.error}"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."
