"""The schedules' part of `status`."""

from collections.abc import Mapping

import msgspec

from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.rules import family
from durafold.supervisor.schedule.model import Schedule


def add_to(rows: list[Status], schedules: Mapping[str, Schedule]) -> list[Status]:
    """Gives each process's row its `schedule`, or None."""
    for row in rows:
        state = schedules.get(family.split(row["name"])[0])
        row["schedule"] = describe(state) if state and row["task"] else None
    return rows


def describe(state: Schedule) -> Status | None:
    if state.timing is None:
        return None
    return {
        **msgspec.to_builtins(state.timing),
        "state": state.phase,
        "next_at": state.timetable.due,
        "running": msgspec.to_builtins(list(state.running)),
        "last_run": msgspec.to_builtins(state.last),
        "skipped": msgspec.to_builtins(state.skipped),
    }
