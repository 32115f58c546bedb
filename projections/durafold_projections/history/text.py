"""Events, states, steps and results: as lines for people, and as JSON for programs."""

import datetime
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET

from durafold import PendingEffect, Receipt
from durafold.core.notices import PREFIX, InstanceStranded
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Owed
from durafold.words.amounts import counted
from durafold.words.base import tidied
from durafold.words.flows import PREFIX as FLOW
from durafold.words.flows import WHOLE, is_run, tidied_text
from durafold_projections.history.changes import Change, Paint, as_data, change_text
from durafold_projections.terminal import (
    local_time,
    padded,
    painter,
    plain,
    to_json,
    wants_colour,
    width,
)

if TYPE_CHECKING:
    from durafold.flows import FlowState
    from durafold_projections.history.replay import Step

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_WIDEST_COLUMN = 32
_TIMES = ("at", "retry_at", "deployed_at")
_LONG = {"error": 1, "data": 2}
"""These columns come last, in this order."""
_LATEST = 2**37
"""Seconds since the epoch. A timer may be set for later than a calendar can show."""


def event_json(entry: Entry, data: Any) -> str:
    return to_json(event_object(entry, data))


def event_object(entry: Entry, data: Any) -> dict[str, Any]:
    at = _EPOCH + datetime.timedelta(microseconds=entry.at)
    return {
        "seq": entry.seq,
        "at": at.isoformat(timespec="microseconds").replace("+00:00", "Z"),
        "machine": entry.machine,
        "key": entry.key,
        "type": entry.type,
        "data": data,
        "command": entry.command,
        "cause": entry.cause,
        "command_id": entry.command_id or None,
        "opened": [
            {"effect": it.effect, "data": it.data, "idempotency_key": it.id} for it in entry.opened
        ],
        "closed": entry.closed,
        "withdrawn": entry.upgrade.withdrawn if entry.upgrade else (),
        "revision": (entry.upgrade.revision or None) if entry.upgrade else None,
    }


def fields_text(data: Any) -> str:
    if not isinstance(data, dict):
        return to_json(data)
    return " ".join(f"{plain(name)}={to_json(value)}" for name, value in tidied(data).items())


def effect_text(effect: str, data: msgspec.Raw) -> str:
    fields = msgspec.json.decode(data)
    if _is_step(fields):
        return plain(f"#{fields['number']} {WHOLE.call(effect, fields['arguments'])}")
    return f"{plain(effect)} {fields_text(fields)}".rstrip()


def _is_step(fields: Any) -> bool:
    """Whether an effect has just the fields of a flow's step. Its text loses none of them."""
    if not (isinstance(fields, dict) and fields.keys() == {"number", "arguments"}):
        return False
    return type(fields["number"]) is int and type(fields["arguments"]) is str


def event_text(name: str, data: Any) -> str:
    """Its fields, or what they mean if it is a flow's."""
    said = WHOLE.event(name, data)
    return fields_text(data) if said is None else plain(said)


def owed_text(owed: Owed) -> str:
    text = f"{'parked' if owed.parked else 'pending'}: {effect_text(owed.effect, owed.data)}"
    if owed.failures:
        text += f"  (attempt {owed.failures} failed: {plain(owed.error)})"
    elif owed.parked:
        text += f"  ({plain(owed.error)})"
    return text


def closed_text(owed: Owed, paint: Paint) -> str:
    return paint(f"no longer pending: {effect_text(owed.effect, owed.data)}", "dim")


def withdrawn_text(owed: Owed) -> str:
    return f"withdrawn: {effect_text(owed.effect, owed.data)}"


def stranded_text(notice: InstanceStranded) -> str:
    return plain(f"stranded for revision {notice.revision}: {notice.problem}")


class EventLines:
    """Columns widen as longer names appear, so that a stream stays aligned without a first pass."""

    def __init__(self, colour: bool, last_seq: int = 0) -> None:
        self.paint = painter(colour)
        self._widths = [max(4, len(str(last_seq))), 0, 0]

    @property
    def indent(self) -> str:
        """Puts a line under an event's time."""
        return " " * (self._widths[0] + 2)

    def measure(self, entries: list[Entry]) -> None:
        if not entries:
            return
        seq, name, kind = self._widths
        names = {(entry.machine, entry.key) for entry in entries}
        kinds = {entry.type for entry in entries}
        self._widths = [
            max(seq, len(str(entries[-1].seq))),
            min(max(name, *(width(plain(" ".join(it))) for it in names)), _WIDEST_COLUMN),
            min(max(kind, *(width(plain(it)) for it in kinds)), _WIDEST_COLUMN),
        ]

    def _time(self, entry: Entry) -> str:
        return local_time(entry.at / 1e6)

    def joined(self, entry: Entry, parts: list[tuple[str, str | None]]) -> str:
        """The head, and then each text in its colour."""
        texts = (self.paint(text, colour) if colour else text for text, colour in parts)
        return "  ".join([self.head(entry), *texts]).rstrip()

    def _lead(self, entry: Entry) -> str:
        seq, name, _ = self._widths
        when = self.paint(f"{entry.seq:>{seq}}  {self._time(entry)}", "dim")
        return f"{when}  {self.paint(padded(plain(f'{entry.machine} {entry.key}'), name), 'cyan')}"

    def head(self, entry: Entry) -> str:
        """The aligned columns: sequence number, time, instance and type."""
        colour = "yellow" if entry.type.startswith(PREFIX) else "green"
        kind = self.paint(padded(plain(entry.type), self._widths[2]), colour)
        return f"{self._lead(entry)}  {kind}"

    def line(self, entry: Entry, data: Any, effects: bool = True) -> str:
        parts: list[tuple[str, str | None]] = [(event_text(entry.type, data), None)]
        if (upgrade := entry.upgrade) is not None and upgrade.revision:
            gone = f" withdraws {counted(len(upgrade.withdrawn), 'effect')}"
            did = gone if upgrade.withdrawn else " has charge"
            parts.append((f"(revision {upgrade.revision}{did})", "yellow"))
        if effects and entry.opened and not entry.type.startswith(FLOW):
            owed = ", ".join(plain(effect.effect) for effect in entry.opened)
            parts.append((f"-> {owed}", "magenta"))
        return self.joined(entry, [part for part in parts if part[0]])


def states_json(fold: Fold) -> str:
    machines = [table.machine for table in fold.tables.values() if table.machine]
    return to_json(
        {
            it.name: {key: as_data(state) for key, state in states.items()}
            for it in machines
            if (states := fold.states(it))
        }
    )


def _run_lines(state: "FlowState[Any]") -> Iterator[str]:
    """Less what is empty, and what only serves to replay it."""
    yield f"phase = {to_json(state.phase)}"
    if state.stage:
        yield f"stage = {to_json(state.stage)}"
    if state.arguments:
        yield f"arguments = {tidied_text(state.arguments)}"
    if state.output:
        yield f"result = {tidied_text(state.output)}"
    for name in ("failure", "cancel_requested", "parent"):
        if value := getattr(state, name):
            yield f"{name} = {to_json(value)}"
    yield from (WHOLE.placed(msgspec.to_builtins(it)) for it in state.waits)
    yield from (f"unread: {WHOLE.message(msgspec.to_builtins(it))}" for it in state.inbox)


def field_lines(state: Any) -> Iterator[str]:
    if is_run(state):
        return (f"  {plain(line)}" for line in _run_lines(state))
    data = as_data(state)
    if isinstance(data, dict) and not state.__struct_config__.omit_defaults:
        fields = data
    else:
        fields = {name: as_data(getattr(state, name)) for name in state.__struct_fields__}
    return (f"  {plain(name)} = {to_json(value)}" for name, value in fields.items())


def state_lines(fold: Fold, colour: bool = False) -> Iterator[str]:
    paint = painter(colour)
    for name, table in sorted(fold.tables.items()):
        for key, instance in sorted(table.instances.items()) if table.machine else ():
            if not instance.version:
                continue
            version = paint(f"(version {instance.version})", "dim")
            yield f"{paint(plain(f'{name} {key}'), 'cyan')}  {version}"
            yield from field_lines(instance.state)
            for owed in (instance.owed or {}).values():
                if owed.failures or owed.parked or not is_run(instance.state):
                    yield "  " + paint(owed_text(owed), "yellow" if owed.failures else "magenta")
            if (extra := instance.extra) is not None:
                yield from (
                    "  " + paint(withdrawn_text(it), "dim") for it in extra.withdrawn.values()
                )
                if extra.stranded is not None:
                    yield "  " + paint(stranded_text(extra.stranded), "red")


def step_lines(step: "Step", lines: EventLines) -> Iterator[str]:
    yield lines.line(step.entry, step.data, effects=False)
    paint, indent = lines.paint, lines.indent
    if is_run(step.after) and step.entry.type.startswith(FLOW) and not step.entry.upgrade:
        # The event's own line tells the rest.
        some = (it for it in step.changes if it.field in ("phase", "stage"))
        yield from (indent + change_text(it, paint) for it in some)
        return
    for change in step.changes:
        yield indent + change_text(change, paint)
    withdrawn = step.entry.upgrade.withdrawn if step.entry.upgrade else ()
    for id, owed in step.closed.items():
        text = paint(withdrawn_text(owed), "dim") if id in withdrawn else closed_text(owed, paint)
        yield indent + text
    for it in step.entry.opened:
        yield indent + paint(f"pending: {effect_text(it.effect, it.data)}", "magenta")


def step_object(step: "Step") -> dict[str, Any]:
    """`changes` and `version` are null for a machine whose code was not given."""
    known = step.machine is not None
    return event_object(step.entry, step.data) | {
        "version": step.version if known else None,
        "changes": step.changes if known else None,
    }


def traced_line(entry: Entry, changes: list[Change], lines: EventLines) -> str:
    texts = [_row_text(it, lines.paint) or change_text(it, lines.paint) for it in changes]
    return lines.joined(entry, [("; ".join(texts), None)])


def _row_text(change: Change, paint: Paint) -> str | None:
    """Of a row that came or went, less the fields that are empty or only repeat its name."""
    added = change.before is UNSET
    row = change.after if added else change.before if change.after is UNSET else None
    if not isinstance(row, dict):
        return None
    fields = {name: it for name, it in row.items() if it not in (None, "", change.field)}
    text = f"{'+' if added else '-'} {plain(change.field)} {fields_text(fields)}"
    return paint(text.rstrip(), "green" if added else "red")


def receipt_json(receipt: Receipt[Any], pending: list[PendingEffect]) -> str:
    return to_json(
        {
            "events": [{"type": it.__stored_name__, "data": it} for it in receipt.events],
            "state": as_data(receipt.state),
            "version": receipt.version,
            "duplicate": receipt.duplicate,
            "pending": pending,
        }
    )


def receipt_lines(
    machine: str, key: str, receipt: Receipt[Any], pending: list[PendingEffect]
) -> Iterator[str]:
    paint = painter(wants_colour())
    if receipt.duplicate:
        yield "this id was sent before, and nothing was appended; its result was:"
    for event in receipt.events:
        name, data = event.__stored_name__, as_data(event)
        yield f"{paint(name, 'green')} {event_text(name, data)}".rstrip()
    if not receipt.events:
        yield "no event: the command changed nothing"
    yield f"{paint(plain(f'{machine} {key}'), 'cyan')}  (version {receipt.version})"
    if is_run(receipt.state):
        yield from field_lines(receipt.state)
        pending = [it for it in pending if it.parked]
    else:
        for field in receipt.state.__struct_fields__:
            yield f"  {field} = {to_json(as_data(getattr(receipt.state, field)))}"
    for it in pending:
        word = "parked" if it.parked else "pending"
        yield f"  {word}: {plain(it.effect)} {assignments(it.data)}".rstrip()


def assignments(value: object) -> str:
    """The fields of an event or an effect, as `name=value`."""
    return fields_text(as_data(value))


def result_lines(data: Any, colour: bool, built_in: bool) -> Iterator[str]:
    if not isinstance(data, dict) or not data:
        empty = data == {} or data == []
        text = "(empty)" if empty else json.dumps(data, indent=2, ensure_ascii=False)
        yield from map(plain, text.split("\n"))
        return
    rows = {name: row if isinstance(row, dict) else {"value": row} for name, row in data.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if built_in:  # A column that only repeats the names is left out.
        columns = [it for it in columns if any(row[it] != name for name, row in rows.items())]
        columns.sort(key=lambda column: _LONG.get(column, 0))
    table = [["NAME", *(plain(column).upper() for column in columns)]] + [
        [plain(name), *(_cell(row.get(it), built_in and it in _TIMES) for it in columns)]
        for name, row in rows.items()
    ]
    widths = [max(map(width, cells)) for cells in zip(*table, strict=True)]
    for number, cells in enumerate(table):
        line = "  ".join(map(padded, cells, widths)).rstrip()
        yield line if number else painter(colour)(line, "dim")


def _cell(value: Any, is_time: bool) -> str:
    if value is None or value == "":
        return "-"
    if is_time and 0 <= value < _LATEST:
        return local_time(value)
    return plain(value) if isinstance(value, str) else to_json(value)
