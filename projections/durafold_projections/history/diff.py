"""What differs between two points of a history, and how `diff` prints it."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from durafold.core.notices import ERASED, PLACEHOLDER, InstanceStranded
from durafold.log.entry import Entry
from durafold.log.instances import Instance, Owed, Unsettled
from durafold_projections.history.changes import Change, Paint, change_text, state_changes
from durafold_projections.history.replay import History
from durafold_projections.history.text import closed_text, owed_text, stranded_text, withdrawn_text
from durafold_projections.terminal import plain


class Difference(Struct, frozen=True):
    """Of one instance. Effects are by idempotency key."""

    machine: str
    key: str
    versions: tuple[int, int]
    changes: list[Change]
    opened: dict[str, Owed]
    closed: dict[str, Owed]
    retried: dict[str, Owed]
    """Pending at both points, with other failures at the second."""
    withdrawn: dict[str, Owed]
    """Pending at the first, and set aside by a change of code at the second."""
    stranded: tuple[InstanceStranded | None, InstanceStranded | None]
    erased: bool = False
    """Between the points. The rest is then of a later instance with that key, if there is one."""


def differences(history: History, start: int, end: int) -> list[Difference]:
    """From event `start` to event `end`, which may be the earlier one. In one pass."""
    history.advance(min(start, end))
    early = {
        (name, key): replace(it.draft(), state=table.machine._copy(it.state))
        for name, table in history.fold.tables.items()
        if table.machine
        for key, it in table.instances.items()
    }
    erased: set[tuple[str, str]] = set()

    def note(entries: list[Entry]) -> None:
        for it in entries:
            if it.type == ERASED or (it.type == PLACEHOLDER and (it.machine, it.key) in early):
                erased.add((it.machine, it.key))

    history.on_entries = note
    history.advance(max(start, end))
    found = [
        Difference(*name, (0, 0), [], {}, {}, {}, {}, (None, None), True)
        for name in erased
        if history.instance(*name) is None
    ]
    for machine in history.machines:
        for key, new in history.fold.tables[machine.name].instances.items():
            is_erased = (machine.name, key) in erased
            old = (None if is_erased else early.get((machine.name, key))) or Instance(
                machine.state()
            )
            if start > end:
                old, new = new, old
            was, now = _attempts(old), _attempts(new)
            before, after = old.extra or Unsettled(), new.extra or Unsettled()
            gone = {name: it for name, it in was.items() if name not in now}
            stranded = (before.stranded, after.stranded)
            changed = [] if old.version == new.version else state_changes(old.state, new.state)
            is_new = bool(old.version) != bool(new.version)
            if changed or is_erased or was != now or is_new or before.stranded != after.stranded:
                found.append(
                    Difference(
                        machine.name,
                        key,
                        (old.version, new.version),
                        changed,
                        {name: it for name, it in now.items() if name not in was},
                        {name: it for name, it in gone.items() if name not in after.withdrawn},
                        {name: it for name, it in now.items() if was.get(name, it) != it},
                        {name: it for name, it in gone.items() if name in after.withdrawn},
                        stranded,
                        is_erased,
                    )
                )
    return sorted(found, key=lambda it: (it.machine, it.key))


def _attempts(instance: Instance) -> dict[str, Owed]:
    """Its effects, less what only serves to match them with other code's."""
    return {
        name: replace(it, ended=False, same_as=(), distinct=False, unlike=())
        for name, it in (instance.owed or {}).items()
    }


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
        yield "  " + closed_text(owed, paint)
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
