"""Events and states, as lines for people and as JSON for programs."""

import datetime
from collections.abc import Iterator
from typing import Any

import msgspec

from durafold.core.notices import PREFIX, InstanceStranded
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Owed
from durafold.words.amounts import counted
from durafold_projections.history.changes import as_data
from durafold_projections.text.terminal import local_time, padded, painter, plain, width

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
    return " ".join(f"{plain(name)}={to_json(value)}" for name, value in data.items())


def effect_text(effect: str, data: msgspec.Raw) -> str:
    return f"{plain(effect)} {fields_text(msgspec.json.decode(data))}".rstrip()


def owed_text(owed: Owed) -> str:
    text = f"{'parked' if owed.parked else 'pending'}: {effect_text(owed.effect, owed.data)}"
    if owed.failures:
        text += f"  (attempt {owed.failures} failed: {plain(owed.error)})"
    elif owed.parked:
        text += f"  ({plain(owed.error)})"
    return text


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

    def head(self, entry: Entry) -> str:
        """The aligned columns: sequence number, time, instance and type."""
        seq, name, kind = self._widths
        parts = [
            self.paint(f"{entry.seq:>{seq}}  {local_time(entry.at / 1e6)}", "dim"),
            self.paint(padded(plain(f"{entry.machine} {entry.key}"), name), "cyan"),
            self.paint(
                padded(plain(entry.type), kind),
                "yellow" if entry.type.startswith(PREFIX) else "green",
            ),
        ]
        return "  ".join(parts)

    def line(self, entry: Entry, data: Any, effects: bool = True) -> str:
        parts = [self.head(entry), fields_text(data)]
        if (upgrade := entry.upgrade) is not None and upgrade.revision:
            gone = f" withdraws {counted(len(upgrade.withdrawn), 'effect')}"
            did = gone if upgrade.withdrawn else " has charge"
            parts.append(self.paint(f"(revision {upgrade.revision}{did})", "yellow"))
        if effects and entry.opened:
            owed = ", ".join(plain(effect.effect) for effect in entry.opened)
            parts.append(self.paint(f"-> {owed}", "magenta"))
        return "  ".join(filter(None, parts)).rstrip()


def states_json(fold: Fold) -> str:
    machines = [table.machine for table in fold.tables.values() if table.machine]
    return to_json(
        {
            it.name: {key: as_data(state) for key, state in states.items()}
            for it in machines
            if (states := fold.states(it))
        }
    )


def field_lines(state: Any) -> Iterator[str]:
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
                yield "  " + paint(owed_text(owed), "yellow" if owed.failures else "magenta")
            if (extra := instance.extra) is not None:
                yield from (
                    "  " + paint(withdrawn_text(it), "dim") for it in extra.withdrawn.values()
                )
                if extra.stranded is not None:
                    yield "  " + paint(stranded_text(extra.stranded), "red")
