"""Changes of fields and of pending effects, as lines and as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import UNSET

from durafold.log.entry import Entry
from durafold.log.instances import Owed
from durafold_projections.history.changes import Change
from durafold_projections.history.comparing import Difference
from durafold_projections.history.events_text import (
    EventLines,
    effect_text,
    event_object,
    fields_text,
    owed_text,
    stranded_text,
    to_json,
    withdrawn_text,
)
from durafold_projections.history.replay import Step
from durafold_projections.text.terminal import painter, plain

Paint = Callable[[str, str], str]

_NO_PAINT = painter(False)


def change_text(change: Change, paint: Paint = _NO_PAINT) -> str:
    field = plain(change.field) or "result"
    if change.before is UNSET:
        return paint(f"+ {field} = {to_json(change.after)}", "green")
    if change.after is UNSET:
        return paint(f"- {field} = {to_json(change.before)}", "red")
    before, after = paint(to_json(change.before), "red"), paint(to_json(change.after), "green")
    return f"{field}: {before} -> {after}"


def step_lines(step: Step, lines: EventLines) -> Iterator[str]:
    yield lines.line(step.entry, step.data, effects=False)
    paint, indent = lines.paint, lines.indent
    for change in step.changes:
        yield indent + change_text(change, paint)
    withdrawn = step.entry.upgrade.withdrawn if step.entry.upgrade else ()
    for id, owed in step.closed.items():
        text = paint(withdrawn_text(owed), "dim") if id in withdrawn else _closed_text(owed, paint)
        yield indent + text
    for it in step.entry.opened:
        yield indent + paint(f"pending: {effect_text(it.effect, it.data)}", "magenta")


def step_object(step: Step) -> dict[str, Any]:
    """`changes` and `version` are null for a machine whose code was not given."""
    known = step.machine is not None
    return event_object(step.entry, step.data) | {
        "version": step.version if known else None,
        "changes": step.changes if known else None,
    }


def traced_line(entry: Entry, changes: list[Change], lines: EventLines) -> str:
    texts = [_row_text(it, lines.paint) or change_text(it, lines.paint) for it in changes]
    return f"{lines.head(entry)}  {'; '.join(texts)}"


def _row_text(change: Change, paint: Paint) -> str | None:
    """Of a row that came or went, less the fields that are empty or only repeat its name."""
    added = change.before is UNSET
    row = change.after if added else change.before if change.after is UNSET else None
    if not isinstance(row, dict):
        return None
    fields = {name: it for name, it in row.items() if it not in (None, "", change.field)}
    text = f"{'+' if added else '-'} {plain(change.field)} {fields_text(fields)}"
    return paint(text.rstrip(), "green" if added else "red")


def difference_lines(difference: Difference, paint: Paint) -> Iterator[str]:
    old, new = difference.versions
    name = paint(plain(f"{difference.machine} {difference.key}"), "cyan")
    said = f"version {old} -> {new}"
    if difference.erased:
        said = f"erased, and used again: {said}" if old or new else "erased"
    yield f"{name}  {paint(f'({said})', 'dim')}"
    for change in difference.changes:
        yield "  " + change_text(change, paint)
    for owed in difference.closed.values():
        yield "  " + _closed_text(owed, paint)
    for owed in difference.withdrawn.values():
        yield "  " + paint(withdrawn_text(owed), "dim")
    for owed in difference.retried.values():
        yield "  " + paint(f"still {owed_text(owed)}", "yellow")
    for owed in difference.opened.values():
        yield "  " + paint(owed_text(owed), "magenta")
    was, now = difference.stranded
    if was != now:
        yield "  " + (paint(stranded_text(now), "red") if now else paint("freed", "green"))


def difference_object(difference: Difference) -> dict[str, Any]:
    def effects(owed: dict[str, Owed]) -> list[dict[str, Any]]:
        fields = ("effect", "data", "failures", "error", "parked")
        return [
            {name: getattr(it, name) for name in fields} | {"idempotency_key": key}
            for key, it in owed.items()
        ]

    return {
        "machine": difference.machine,
        "key": difference.key,
        "versions": difference.versions,
        "erased": difference.erased,
        "changes": difference.changes,
        "opened": effects(difference.opened),
        "closed": effects(difference.closed),
        "retried": effects(difference.retried),
        "withdrawn": effects(difference.withdrawn),
        "stranded": [it and it.reason for it in difference.stranded],
    }


def _closed_text(owed: Owed, paint: Paint) -> str:
    return paint(f"no longer pending: {effect_text(owed.effect, owed.data)}", "dim")
