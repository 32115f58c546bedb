"""What differs between two points of a history."""

from msgspec import Struct

from durafold.log.fold import Instance, Owed
from durafold_projections.views.changes import Change, changes
from durafold_projections.views.history import History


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


def differences(history: History, start: int, end: int) -> list[Difference]:
    """From event `start` to event `end`, which may be the earlier one. In one pass."""
    history.advance(min(start, end))
    early = {
        (name, key): Instance(table.machine._copy(it.state), it.version, dict(it.owed or {}))
        for name, table in history.fold.tables.items()
        if table.machine
        for key, it in table.instances.items()
    }
    history.advance(max(start, end))
    found = []
    for machine in sorted(history.machines, key=lambda machine: machine.name):
        for key, new in sorted(history.fold.tables[machine.name].instances.items()):
            old = early.get((machine.name, key)) or Instance(machine.state())
            if start > end:
                old, new = new, old
            was, now = old.owed or {}, new.owed or {}
            changed = [] if old.version == new.version else changes(old.state, new.state)
            if changed or was != now or bool(old.version) != bool(new.version):
                found.append(
                    Difference(
                        machine.name,
                        key,
                        (old.version, new.version),
                        changed,
                        {name: it for name, it in now.items() if name not in was},
                        {name: it for name, it in was.items() if name not in now},
                        {name: it for name, it in now.items() if was.get(name, it) != it},
                    )
                )
    return found
