"""The schedules' part of the status as text. An older owner's rows have no `schedule`."""

from typing import Any

from durafold.supervisor.schedule import wording
from durafold_projections.terminal import plain

_Row = dict[str, Any]


def state(row: _Row) -> str:
    """Between its runs, a task is shown by its schedule and not by how the last run ended."""
    own, shown = row.get("schedule"), str(row["state"])
    if own and shown in ("stopped", "exited", "failed"):
        return "scheduled" if own["state"] == "on" else "stopped"
    return shown


def notes(row: _Row) -> list[str]:
    if not (own := row.get("schedule")):
        return []
    said = [f"run {it['number']}" for it in own["running"] if it["process"] == row["key"]]
    if own["next_at"] is not None:
        said.append(f"next at {wording.moment(own['next_at'], own['zone'])}")
    elif own["state"] == "paused":
        said.append("its schedule is paused")
    if (last := own["last_run"]) and not (row["pid"] or row["error"]):
        said.append(f"run {last['number']} {plain(last['detail'])}")
    return said


def warnings(rows: list[_Row]) -> list[str]:
    tasks = {row["name"].partition("#")[0]: own for row in rows if (own := row.get("schedule"))}
    return [
        plain(f"note: for {name}, {wording.skipped(own['skipped'], own['zone'])}")
        for name, own in tasks.items()
        if own["skipped"]
    ]
