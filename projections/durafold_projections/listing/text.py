"""A page of instances, as a table and as JSON."""

from collections.abc import Iterator
from typing import Any

from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance, describe
from durafold.words.amounts import counted
from durafold_projections.history.changes import as_data
from durafold_projections.history.events_text import to_json
from durafold_projections.history.stages import lenient_stage
from durafold_projections.listing.page import Listing
from durafold_projections.rollout.report import strand_of
from durafold_projections.text.terminal import padded, painter, plain, width

_WIDEST_COLUMN = 48
_LONGEST_CELL = 200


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
