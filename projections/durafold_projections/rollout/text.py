"""Stranded instances, waits for another revision, and effects in doubt, as text and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from durafold.core.notices import Described, EffectSettled
from durafold.words.amounts import counted
from durafold_projections.history.text import fields_text
from durafold_projections.rollout.doubts import Doubt, fields_of
from durafold_projections.rollout.report import Rollout
from durafold_projections.terminal import padded, plain, to_json, width

_MOST_LISTED = 10
_MOST_COLUMNS = 4
"""Of each side."""
_LONGEST_CELL = 60


def rollout_lines(rollout: Rollout) -> Iterator[str]:
    yield from map(plain, rollout.overlaps())
    kinds: dict[str, Sequence[object]] = {"stranded": rollout.stranded, "waiting": rollout.waiting}
    for what, some in kinds.items():
        yield from (plain(str(it)) for it in some[:_MOST_LISTED])
        if len(some) > _MOST_LISTED:
            yield f"and {len(some) - _MOST_LISTED:,} more {what}: --json lists them all"


def doubt_lines(doubt: Doubt) -> Iterator[str]:
    """A column for each effect. Their order says nothing about which is which."""
    yield plain(f"{doubt.machine} {doubt.key}")
    old, new = list(doubt.in_flight.items())[:_MOST_COLUMNS], doubt.wanted[:_MOST_COLUMNS]
    effects = [*(it for _, it in old), *new]
    fields = [fields_of(it) for it in effects]
    rows = {"effect": [plain(it.effect) for it in effects]} | {
        f".{plain(name)}": [to_json(it[name]) if name in it else "-" for it in fields]
        for name in dict.fromkeys(name for it in fields for name in it)
    }
    table = [
        ["", "", *["in flight"] * len(old), *[f"revision {doubt.revision} wants"] * len(new)],
        *(["*" * (len(set(row)) > 1), name, *map(_cut, row)] for name, row in rows.items()),
    ]
    if len(doubt.in_flight) > 1:  # For --effect.
        table.append(["", "key", *(plain(id) for id, _ in old), *[""] * len(new)])
    widths = [max(1, *map(width, column)) for column in zip(*table, strict=True)]
    for mark, *cells in table:
        yield f"{mark:1} {'  '.join(map(padded, cells, widths[1:]))}".rstrip()
    if more := len(doubt.in_flight) + len(doubt.wanted) - len(effects):
        yield f"  and {counted(more, 'more effect')}: --json has them all"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."


def doubt_object(doubt: Doubt) -> dict[str, Any]:
    return {
        "machine": doubt.machine,
        "key": doubt.key,
        "revision": doubt.revision,
        "in_flight": [_object(it) | {"idempotency_key": id} for id, it in doubt.in_flight.items()],
        "wanted": [_object(it) for it in doubt.wanted],
    }


def verdict_line(doubt: Doubt, verdict: EffectSettled) -> str:
    name = plain(f"{doubt.machine} {doubt.key}")
    old = _text(doubt.in_flight[verdict.idempotency_key])
    if verdict.same_as is None:
        return f"{name}: {old} is other work, and is withdrawn"
    return f"{name}: {_text(verdict.same_as)} gets the key of {old}"


def verdict_object(doubt: Doubt, verdict: EffectSettled) -> dict[str, Any]:
    return {
        "machine": doubt.machine,
        "key": doubt.key,
        **_object(doubt.in_flight[verdict.idempotency_key]),
        "idempotency_key": verdict.idempotency_key,
        "same_as": verdict.same_as and _object(verdict.same_as),
    }


def _object(effect: Described) -> dict[str, Any]:
    return {"effect": effect.effect, "data": fields_of(effect)}


def _text(effect: Described) -> str:
    return f"{plain(effect.effect)} {fields_text(fields_of(effect))[:500]}".rstrip()
