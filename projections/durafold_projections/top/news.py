"""A supervisor's troubles and its latest doings, in words."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from durafold.core.notices import NOTICES
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.words import words_for
from durafold.words.amounts import counted
from durafold.words.base import Named
from durafold_projections.status import sites
from durafold_projections.status import text as status
from durafold_projections.status.instances import replication_warnings
from durafold_projections.status.releases import crash_loop, label
from durafold_projections.top.vitals import Vitals, urgency

_MOST_EVENTS = 8
_FRESH_SECONDS = 60
"""For so long after a restart, the failure before it is still trouble."""
_BOOKKEEPERS = ("output", "session", "cleanup", "workspace")
_SMALL_STEPS = (
    *("ProcessDeclared", "SpawnBegun", "PortAssigned", "ProcessReady", "ProcessSeenAgain"),
    *("StartRequested", "StopBegun", "DependentsStopped", "SignalSent", "DescendantsSignalled"),
    *("GenerationEnded", "RestartScheduled", "RestartDeferred", "ProcessForgotten"),
    *("GuardianSeenAgain", "RulesChanged", "ReleaseStaffed", "SingletonsVacated"),
    *("ReleaseQuieted", "ReleaseDrained", "ReleaseDismissed", "ReleaseServicesDismissed"),
    *("CrashesCounted", "MessageComposed", "RunRequested", "RunBegun", "RunEnded"),
)
_WORDS = {machine.name: words_for(machine) for machine in MACHINES}


class Trouble(NamedTuple):
    who: str
    text: str
    is_grave: bool = False
    """It will not pass by itself."""


def troubles(vitals: Vitals) -> list[Trouble]:
    """The grave ones first."""
    said = vitals.status or {}
    found = [it for row in said.get("processes", ()) for it in _of_process(row)]
    for it in sorted(vitals.pending, key=urgency):
        if it.parked or it.failures:
            how = "is parked" if it.parked else f"has failed {counted(it.failures, 'time')}"
            text = f"{it.effect} {how}: {it.error}"
            found.append(Trouble(_title(it.machine, it.key), text, it.parked))
    for release in said.get("releases", [])[-2:]:
        error = release["error"] if release is said["releases"][-1] else None
        if what := f"has failed: {error}" if error else crash_loop(release):
            found.append(Trouble(f"release {release['id']}", what))
    paused = sites.maintenance_lines((said.get("proxy") or {}).get("maintenance", []))
    found += (Trouble("proxy", it) for it in paused)
    warnings = replication_warnings(said)
    found += (Trouble("replication", it.removeprefix("warning: ")) for it in warnings)
    return sorted(found, key=lambda it: not it.is_grave)


def _of_process(row: dict[str, Any]) -> Iterator[Trouble]:
    state, last = row["state"], row["last_exit"]
    ended_badly = last and (last["kind"] in ("error", "signal") or last.get("cause"))
    is_fresh = time.time() - (row["started_at"] or 0) < _FRESH_SECONDS
    if state == "failed" or (state == "exited" and ended_badly):
        yield Trouble(label(row), f"has failed: {status.note(row)}", is_grave=True)
    elif state == "scheduled" and ended_badly:
        yield Trouble(label(row), f"its last run failed: {status.note(row)}")
    elif state == "backoff":
        yield Trouble(label(row), f"is to restart: {status.note(row)}")
    elif state != "stopped" and (
        row["unhealthy"]
        or (row["probe_error"] and (row["ready"] or not is_fresh))
        or (ended_badly and is_fresh)
    ):
        yield Trouble(label(row), status.note(row))
    if dropped := row.get("output_dropped"):
        yield Trouble(label(row), f"{dropped:,} bytes of output were dropped: is the disk full?")


def lately(vitals: Vitals) -> list[tuple[float, str, str]]:
    """When, who and what. `tail` has every event."""
    telling = [
        it
        for it in vitals.recent
        if it.type in NOTICES or not (it.machine in _BOOKKEEPERS or it.type in _SMALL_STEPS)
    ]
    found = []
    for it in telling:
        words = _WORDS.get(it.machine) or words_for(None)
        if text := words.event(Named(it.type, bytes(it.data))):
            found.append((it.at / 1e6, _title(it.machine, it.key), text))
    return found[-_MOST_EVENTS:]


def _title(machine: str, key: str) -> str:
    if machine == "process":
        return key
    return machine if machine in ("owner", "release", "proxy") else f"{machine} {key}"
