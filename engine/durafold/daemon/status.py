"""What `status` shows: the log's word, checked against the kernel's."""

from collections.abc import Iterable, Mapping

from durafold import LogMissing, PendingEffect
from durafold.daemon.protocol import Status
from durafold.log.reading import read_log
from durafold.machines.owner.model import KEY, Owner, owner
from durafold.machines.process.model import classify, phase, process
from durafold.machines.process.vocabulary import Process
from durafold.system import identity, layout, presence


def from_log(data_dir: str) -> Status:
    try:
        fold = read_log(data_dir, [owner, process])
    except LogMissing:
        return describe(data_dir, Owner(), {}, [])
    return describe(data_dir, fold.state(owner, KEY), fold.states(process), fold.pending_effects())


def describe(
    data_dir: str,
    supervisor: Owner,
    processes: Mapping[str, Process],
    pending: Iterable[PendingEffect],
) -> Status:
    failing = {(e.machine, e.key): f"{e.effect} failed: {e.error}" for e in pending if e.failures}
    realm = identity.realm(data_dir) if processes else ""
    present_owner = _holder(data_dir, "owner")
    rows = []
    for name, state in sorted(processes.items()):
        if state.spec is not None or state.run is not None:
            row = describe_process(name, state)
            row["error"] = failing.get(("process", name), row["error"])
            _check(row, state, data_dir, realm, attended=present_owner is not None)
            rows.append(row)
    return {
        "supervisor": "stopping" if supervisor.phase == "dismissing" else supervisor.phase,
        "owner": present_owner,
        "guardian": _holder(data_dir, "guardian"),
        "error": next((why for (machine, _), why in failing.items() if machine == "owner"), None),
        "active_release": None,
        "processes": rows,
    }


def _holder(data_dir: str, role: presence.Role) -> Status | None:
    pid = presence.holder(data_dir, role)
    return None if pid is None else {"pid": pid}


def describe_process(name: str, state: Process) -> Status:
    run, last = state.run, state.last_exit
    child = run.child if run and not run.over else None
    return {
        "name": name,
        "state": phase(state),
        "pid": child.pid if child else None,
        "generation": state.generation,
        "release": None,
        "exit_code": last.code if last and (run is None or run.over) else None,
        "started_at": run.started_at if run and child else None,
        "restart_at": state.restart_at,
        "last_exit": last and _exit(last.kind, last.code, last.signal, last.at),
        "error": state.spawn_error,
    }


def _exit(kind: str, code: int | None, signal: str | None, at: float | None) -> Status:
    return {"kind": kind, "code": code, "signal": signal, "at": at}


def _check(row: Status, state: Process, data_dir: str, realm: str, attended: bool) -> None:
    """A child that has died is not shown as running just because no owner has recorded it yet."""
    run = state.run
    if run is None or run.child is None or run.over:
        return
    child = identity.Identity(run.child.realm, run.child.pid, run.child.start_ticks)
    if identity.is_running(child, realm):
        return
    receipt = layout.read_json(
        f"{data_dir}/{layout.child_folder(run.generation.id)}/{layout.EXITED}"
    )
    code, signal, at = ((receipt or {}).get(field) for field in ("code", "signal", "at"))
    row.update(
        # With an owner at work, `exited` is kept for when the restart rule has had its say.
        state="stopping" if attended else "exited",
        pid=None,
        started_at=None,
        exit_code=code,
        last_exit=_exit(classify(run, code, signal, at), code, signal, at),
    )
