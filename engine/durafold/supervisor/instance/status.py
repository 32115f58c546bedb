"""What `instance list` and `status` show. It does without trio, and needs no owner."""

from collections.abc import Iterable, Mapping

from durafold import LogMissing, PendingEffect
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.os.processes import identity
from durafold.reading import read
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.reactions import stuck
from durafold.supervisor.instance.state import APP_PREFIX, LAGGING, Failure, Instance, phase
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import Process


def from_log(data_dir: str) -> Status:
    try:
        log = read(data_dir, [instance, process, cleanup], strict=True)
    except LogMissing:
        return {"instances": []}
    states = log.states(instance), log.states(process), log.states(cleanup)
    return describe(data_dir, *states, log.pending_effects())


def describe(
    data_dir: str,
    instances: Mapping[str, Instance],
    processes: Mapping[str, Process],
    scopes: Mapping[str, Scope],
    pending: Iterable[PendingEffect],
) -> Status:
    failing = {
        effect.key: Failure("retrying", effect.error)
        for effect in pending
        if effect.machine == instance.name and effect.failures and effect.error
    }
    realm = identity.realm(data_dir)
    return {
        "instances": [
            _row(
                host,
                state,
                _pid(processes.get(APP_PREFIX + host), realm),
                stuck(host, scopes) or failing.get(host),
            )
            for host, state in sorted(instances.items())
            if state.setup or state.stint or state.move or state.expected
        ]
    }


def _pid(app: Process | None, realm: str) -> int | None:
    if app is None or app.run is None or (child := app.run.child) is None:
        return None
    running = identity.is_running(
        identity.Identity(child.realm, child.pid, child.start_ticks), realm
    )
    return child.pid if running else None


def _row(host: str, state: Instance, pid: int | None, hold_up: Failure | None) -> Status:
    cycle, move, failure = state.stint, state.move, hold_up or state.failure
    return {
        "host": host,
        "state": phase(state),
        "added": bool(state.setup and state.setup.added),
        "step": cycle.step if cycle else move and move.step,
        "pid": pid,
        "replica": state.setup and state.setup.store,
        "txid": state.txid,
        "local_copy": state.local is not None,
        "target": move.target if move else state.moved_to,
        "error": failure and failure.message,
        "error_code": failure and failure.code,
        "replication": _replication(state),
    }


def _replication(state: Instance) -> Status | None:
    """None without a replica."""
    setup = state.setup or (state.stint and state.stint.setup)
    if not (setup and setup.store):
        return None
    failure = state.trouble and state.trouble.failure
    return {
        "state": "ok" if not failure else "lagging" if failure.code == LAGGING else "failing",
        "since": state.trouble and state.trouble.since,
        "error": failure and failure.message,
        "error_code": failure and failure.code,
        "rebuilds": state.rebuilds,
    }


def describe_replication(instances: Mapping[str, Instance]) -> Status | None:
    """For `status`. There may be thousands, so only those in trouble are listed."""
    rows = [
        {"host": host, **row} for host, state in instances.items() if (row := _replication(state))
    ]
    if not rows:
        return None
    return {
        "replicas": len(rows),
        "rebuilds": sum(state.rebuilds for state in instances.values()),
        "troubled": sorted(
            (row for row in rows if row["state"] != "ok"), key=lambda row: row["host"]
        ),
    }
