"""Events and states, as lines for people and as JSON for programs."""

import datetime
from collections.abc import Iterator
from typing import Any

import msgspec

from durafold.core.notices import PREFIX
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold_projections.render.text import local_time, paint, plain

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_WIDEST_COLUMN = 32


def to_json(value: Any) -> str:
    """One line, in which no character can drive a terminal."""
    text = msgspec.json.encode(value).decode()
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    units = character.encode("utf-16-be").hex()
    return "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))


def event_json(entry: Entry, data: Any) -> str:
    at = _EPOCH + datetime.timedelta(microseconds=entry.at)
    line = {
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
    }
    return to_json(line)


def _fields(data: Any) -> str:
    if not isinstance(data, dict):
        return to_json(data)
    return " ".join(f"{plain(name)}={to_json(value)}" for name, value in data.items())


class EventLines:
    """Columns widen as longer names appear, so that a stream stays aligned without a first pass."""

    def __init__(self, colour: bool) -> None:
        self._paint = paint if colour else lambda text, colour: text
        self._widths = [4, 0, 0]

    def measure(self, entries: list[Entry]) -> None:
        seq, name, kind = self._widths
        self._widths = [
            max(seq, len(str(entries[-1].seq))),
            min(max(name, *(len(e.machine) + 1 + len(e.key) for e in entries)), _WIDEST_COLUMN),
            min(max(kind, *(len(e.type) for e in entries)), _WIDEST_COLUMN),
        ]

    def line(self, entry: Entry, data: Any) -> str:
        seq, name, kind = self._widths
        parts = [
            self._paint(f"{entry.seq:>{seq}}  {local_time(entry.at / 1e6)}", "dim"),
            self._paint(plain(f"{entry.machine} {entry.key}").ljust(name), "cyan"),
            self._paint(
                plain(entry.type).ljust(kind),
                "yellow" if entry.type.startswith(PREFIX) else "green",
            ),
            _fields(data),
        ]
        if entry.opened:
            owed = ", ".join(plain(effect.effect) for effect in entry.opened)
            parts.append(self._paint(f"-> {owed}", "magenta"))
        return "  ".join(filter(None, parts)).rstrip()


def states_json(fold: Fold) -> str:
    machines = [table.machine for table in fold.tables.values() if table.machine]
    return to_json({it.name: states for it in machines if (states := fold.states(it))})


def state_lines(fold: Fold) -> Iterator[str]:
    for name, table in sorted(fold.tables.items()):
        for key, instance in sorted(table.instances.items()):
            if not instance.version:
                continue
            yield f"{name} {plain(key)}  (version {instance.version})"
            for field in instance.state.__struct_fields__:
                yield f"  {field} = {to_json(getattr(instance.state, field))}"
            for owed in (instance.owed or {}).values():
                line = f"  {'parked' if owed.parked else 'pending'}: {plain(owed.effect)}"
                line += f" {_fields(msgspec.json.decode(owed.data))}".rstrip()
                if owed.failures:
                    line += f"  (attempt {owed.failures} failed: {plain(owed.error)})"
                yield line
