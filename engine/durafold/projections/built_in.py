"""The built-in projections. They show what the log knows, and ask the world nothing."""

from typing import Any, Literal

from msgspec import Struct

from durafold import PendingEffect, Timer
from durafold.kits.box.commits import scope_of
from durafold.kits.box.model import box
from durafold.kits.box.view import BoxRecord, records
from durafold.kits.cleanup.model import cleanup
from durafold.log.fold import Fold
from durafold.log.instances import Instance, describe
from durafold.log.projections.rows import RowProjection
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Phase, phase
from durafold.supervisor.release.model import release
from durafold.supervisor.release.status import state_of, summary


class ProcessRow(Struct, frozen=True):
    state: Phase
    pid: int | None
    generation: int
    release: str | None
    port: int | None
    exit: int | str | None
    """How the last generation ended: its status, a signal's name, or `unknown`."""


class ReleaseRow(Struct, frozen=True):
    state: str
    path: str
    revision: str | None
    deployed_at: float
    error: str | None


class OwnerRow(Struct, frozen=True):
    state: Literal["down", "up", "stopping"]
    epoch: int
    pid: int | None
    guardian: int | None


class CleanupRow(Struct, frozen=True):
    scope: str
    lease: str
    state: Literal["held", "releasing"]
    resources: tuple[str, ...]
    """Those that are still to be released, in order."""
    failures: int
    error: str


class TimerRow(Struct, frozen=True):
    machine: str
    key: str
    at: float
    command: str


def _instance(fold: Fold, machine: str, key: str) -> Instance | None:
    table = fold.tables.get(machine)
    return table.instances.get(key) if table else None


def _state(fold: Fold, machine: str, key: str) -> Any:
    instance = _instance(fold, machine, key)
    return instance.state if instance and instance.version else None


def _owed(fold: Fold, machine: str, key: str) -> list[PendingEffect]:
    instance = _instance(fold, machine, key)
    owed = (instance.owed if instance else None) or {}
    return [describe(machine, key, name, it) for name, it in owed.items()]


def _processes(fold: Fold, machine: str, key: str) -> dict[str, ProcessRow]:
    state = _state(fold, machine, key)
    if state is None or (state.spec is None and state.run is None):
        return {}
    run, last = state.run, state.last_exit
    pid = run.child.pid if run and run.child and not run.over else None
    ended = last and (last.code if last.code is not None else last.signal or "unknown")
    port = run.port if run else None
    return {
        key: ProcessRow(phase(state), pid, state.generation, family.release_of(key), port, ended)
    }


def _boxes(fold: Fold, machine: str, key: str) -> dict[str, BoxRecord]:
    name = key if machine == box.name else key.removeprefix(scope_of(""))
    if (state := _state(fold, box.name, name)) is None:
        return {}
    owed = _owed(fold, box.name, name) + _owed(fold, cleanup.name, scope_of(name))
    return {it.owner: it for it in records({name: state}, owed)}


def _releases(fold: Fold, machine: str, key: str) -> dict[str, ReleaseRow]:
    state = _state(fold, machine, key)
    return {
        it.id: ReleaseRow(
            state_of(it), it.path, it.revision, it.deployed_at, it.failure and summary(it.failure)
        )
        for it in (state.releases if state else ())
    }


def _owners(fold: Fold, machine: str, key: str) -> dict[str, OwnerRow]:
    if (state := _state(fold, machine, key)) is None:
        return {}
    stage: Any = "stopping" if state.phase == "dismissing" else state.phase
    return {key: OwnerRow(stage, state.epoch, state.pid, state.guardian)}


def _cleanups(fold: Fold, machine: str, key: str) -> dict[str, CleanupRow]:
    state = _state(fold, machine, key)
    return {
        # Either may hold any character, so the name is made unambiguous.
        f"{key} {it.name.replace('%', '%25').replace(' ', '%20')}": CleanupRow(
            key,
            it.name,
            "releasing" if it.releasing else "held",
            tuple(map(str, it.leftovers)),
            it.failures,
            it.error,
        )
        for it in (state.leases if state else ())
    }


def _effects(fold: Fold, machine: str, key: str) -> dict[str, PendingEffect]:
    owed = _owed(fold, machine, key)
    return {it.idempotency_key: it for it in owed if it.effect != Timer.__stored_name__}


def _timers(fold: Fold, machine: str, key: str) -> dict[str, TimerRow]:
    return {
        it.idempotency_key: TimerRow(machine, key, it.data["at"], it.data["command"])
        for it in _owed(fold, machine, key)
        if it.effect == Timer.__stored_name__
    }


processes = RowProjection("processes", [process], _processes)
boxes = RowProjection("boxes", [box, cleanup], _boxes)
releases = RowProjection("releases", [release], _releases)
owners = RowProjection("owners", [owner], _owners)
cleanups = RowProjection("cleanups", [cleanup], _cleanups)
effects = RowProjection("effects", [], _effects)
timers = RowProjection("timers", [], _timers)

_ALL: list[RowProjection[Any]] = [processes, boxes, releases, owners, cleanups, effects, timers]
BUILT_IN = {it.name: it for it in _ALL}
