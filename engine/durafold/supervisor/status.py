"""What `status` shows: the log's word, checked against the kernel's."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec

from durafold import LogMissing, Machine, PendingEffect
from durafold.kits.cleanup.model import cleanup
from durafold.os import files
from durafold.os.processes import identity
from durafold.reading import read
from durafold.supervisor import layout, presence
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.status import describe_replication
from durafold.supervisor.one_off.leases import with_references
from durafold.supervisor.output import segments
from durafold.supervisor.output.model import output
from durafold.supervisor.owner.model import KEY, Owner, owner
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process import problems
from durafold.supervisor.process.model import classify, phase, process
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.process.vocabulary import Process, Stopping
from durafold.supervisor.proxy import status as proxy_status
from durafold.supervisor.proxy.model import proxy
from durafold.supervisor.release import status as release_status
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.release.vocabulary import Releases
from durafold.supervisor.schedule import status as schedule_status
from durafold.supervisor.schedule.model import schedule

_Machines = list[Machine[Any, Any, Any]]


def from_log(data_dir: str, url: str | None = None) -> Status:
    try:
        machines: _Machines = [owner, process, release, output, cleanup, proxy, instance]
        if has_alerts := os.path.exists(os.path.join(data_dir, layout.ALERTS)):
            from durafold.supervisor.alert import model as alerts
            from durafold.supervisor.alert import status as alert_status

            machines.append(alerts.alert)
        log = read(url or data_dir, [*machines, schedule])
    except LogMissing:
        return describe(data_dir, Owner(), {}, Releases(), [])
    supervisor, releases = log.state(owner, KEY), log.state(release, RELEASES)
    report = describe(data_dir, supervisor, log.states(process), releases, log.pending_effects())
    report = with_references(report, log.pending_effects(), partial(log.state, cleanup))
    schedule_status.add_to(report["processes"], log.states(schedule))
    if has_alerts:
        report["alerts"] = alert_status.describe(log.states(alerts.alert), log.pending_effects())
    replicas = describe_replication(log.states(instance))
    return {**report, "proxy": proxy_status.from_log(data_dir, log), "replication": replicas}


def from_database(url: str) -> Status:
    """No supervisor runs on a log in PostgreSQL, but one's log can be imported."""
    read(url, [])  # Or a mistyped schema would look like a supervisor that is down.
    # This folder stands in for the data folder: as in a copy of one, nothing is found running.
    return {**from_log(os.path.dirname(__file__), url), "runtime": None}


def describe(
    data_dir: str,
    supervisor: Owner,
    processes: Mapping[str, Process],
    releases: Releases,
    pending: Iterable[PendingEffect],
    probe_errors: Mapping[str, str | None] | None = None,
) -> Status:
    processes = release_status.with_upcoming(releases, processes)
    failing = {(e.machine, e.key): f"{e.effect} failed: {e.error}" for e in pending if e.failures}
    realm = identity.realm(data_dir) if processes else ""
    present_owner = _holder(data_dir, "owner")
    rows = []
    names = family.shown_names(processes)
    for key, row in zip(names, describe_processes(processes, names), strict=True):
        row["error"] = failing.get(("process", key), row["error"])
        if probe_errors and _is_probed(processes[key]):
            row["probe_error"] = probe_errors.get(key)
        row["output_error"] = failing.get(("output", key))
        if run := processes[key].run:
            row["output_dropped"] = segments.dropping(data_dir, run.generation.id)
        row["cleanup_error"] = failing.get(("cleanup", scope_of(key)))
        _check(row, processes[key], data_dir, realm, attended=present_owner is not None)
        rows.append(row)
    return {
        "supervisor": "stopping" if supervisor.phase == "dismissing" else supervisor.phase,
        "owner": present_owner,
        "guardian": _holder(data_dir, "guardian"),
        "error": next(
            (why for (machine, _), why in failing.items() if machine in ("owner", "release")), None
        ),
        **release_status.describe(releases, processes),
        **_describe_owner(data_dir, supervisor),
        "proxy": None,
        "replication": None,
        "alerts": [],
        "processes": release_status.in_deploy_order(releases, rows),
    }


def _describe_owner(data_dir: str, state: Owner) -> Status:
    runtime = transition = None
    if state.authority and (digest := state.authority.runtime):
        path = os.path.realpath(os.path.join(data_dir, copies.folder(digest)))
        version = files.read_json(f"{path}/{copies.VERSION}")
        runtime = {"digest": digest, "path": path, "version": version}
    if last := state.transition:
        transition = {"disruptive": last.mode != "atomic", "mode": last.mode, "reason": last.reason}
    return {"runtime": runtime, "owner_transition": transition, "begun_by": state.begun_by}


def _is_probed(state: Process) -> bool:
    run = state.run
    if run is None or run.child is None or run.over or run.stopping:
        return False
    return (state.policy.live if run.ready else state.policy.ready) is not None


def _holder(data_dir: str, role: presence.Role) -> Status | None:
    pid = presence.holder(data_dir, role)
    return None if pid is None else {"pid": pid}


def describe_processes(processes: Mapping[str, Process], keys: Iterable[str]) -> list[Status]:
    names = family.shown_names(processes)
    unmet = {
        family.split(key)[0]
        for key, state in processes.items()
        if state.spec and not family.is_met(state)
    }
    states = ((key, processes.get(key, Process())) for key in keys)  # One may have been erased.
    return [_describe_process(key, names.get(key, key), state, unmet) for key, state in states]


def _describe_process(key: str, name: str, state: Process, unmet: set[str]) -> Status:
    run, last, fault = state.run, state.last_exit, state.fault
    child = run.child if run and not run.over else None
    return {
        "name": family.plain(name),
        "key": key,
        "policy": release_status.policy_name(state.policy),
        "state": phase(state),
        "pid": child.pid if child else None,
        "generation": state.generation,
        "release": family.release_of(key),
        "exit_code": last.code if last and (run is None or run.over) else None,
        "started_at": run.started_at if run and child else None,
        "restart_at": state.restart_at,
        "last_exit": msgspec.to_builtins(last),
        "oom_kills": msgspec.to_builtins(problems.untold_kills(state)),
        "error": state.spawn_error,
        "probe_error": None,
        "output_error": None,
        "output_dropped": 0,
        "cleanup_error": None,
        "error_code": state.spawn_code if state.spawn_error else None,
        "port": run.port if run else None,
        "ready": family.is_met(state),
        "activation": activation.of(state),
        "task": state.policy.task,
        "left_out": state.left_out,
        "autostart": state.policy.autostart,
        "essential": state.policy.essential,
        "waiting_for": [
            family.plain(other)
            for other in state.policy.after
            if other in unmet and family.is_waiting(state)
        ],
        "unhealthy": fault and {"reason": fault.ailment, "detail": fault.detail},
        "stop_step": _stop_step(state, run.stopping) if run and run.stopping else None,
    }


def _stop_step(state: Process, stopping: Stopping) -> str:
    if stopping.behind_dependents:
        return "dependents" if state.policy.has_dependents else "requests"
    if stopping.hooks:
        return stopping.hooks[0].name
    return "kill" if stopping.signal == "SIGKILL" else "exit"


def _check(row: Status, state: Process, data_dir: str, realm: str, attended: bool) -> None:
    """A child that has died is not shown as running just because no owner has recorded it yet."""
    run = state.run
    if run is None or run.child is None or run.over:
        return
    child = identity.Identity(run.child.realm, run.child.pid, run.child.start_ticks)
    if identity.is_running(child, realm):
        return
    receipt = files.read_json(
        f"{data_dir}/{layout.child_folder(run.generation.id)}/{layout.EXITED}"
    )
    code, signal, at = ((receipt or {}).get(field) for field in ("code", "signal", "at"))
    kind = classify(run, code, signal, at)
    row.update(
        # With an owner at work, `exited` is kept for when the restart rule has had its say.
        state="stopping" if attended else "exited",
        pid=None,
        ready=False,
        started_at=None,
        exit_code=code,
        last_exit={"kind": kind, "code": code, "signal": signal, "at": at, "cause": None},
    )
