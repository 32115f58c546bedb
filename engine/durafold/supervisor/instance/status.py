"""What `instance list` shows. It does without trio, and needs no owner."""

from collections.abc import Iterable, Mapping

from durafold import LogMissing, PendingEffect
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.os.processes import identity
from durafold.reading import read
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance import replication
from durafold.supervisor.instance.model import instance, phase
from durafold.supervisor.instance.reactions import stuck
from durafold.supervisor.instance.state import APP_PREFIX, Failure, Instance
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
        it.key: Failure("retrying", it.error)
        for it in pending
        if it.machine == instance.name and it.failures and it.error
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
    stint, move, failure = state.stint, state.move, hold_up or state.failure
    return {
        "host": host,
        "state": phase(state),
        "step": stint.step if stint else move and move.step,
        "pid": pid,
        "replica": state.setup and state.setup.store,
        "txid": state.txid,
        "local_copy": state.local is not None,
        "target": move.target if move else state.moved_to,
        "error": failure and failure.message,
        "error_code": failure and failure.code,
        "replication": replication.of_instance(state),
    }
