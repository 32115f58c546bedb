"""Whether the instances' writes are reaching their replicas, as the log has it."""

from collections.abc import Mapping

from durafold.supervisor.control.protocol import Status
from durafold.supervisor.instance.state import LAGGING, Instance


def of_instance(state: Instance) -> Status | None:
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


def describe(instances: Mapping[str, Instance]) -> Status | None:
    """For `status`. There may be thousands, so only those in trouble are listed."""
    rows = [{"host": host, **row} for host, it in instances.items() if (row := of_instance(it))]
    if not rows:
        return None
    return {
        "replicas": len(rows),
        "rebuilds": sum(it.rebuilds for it in instances.values()),
        "troubled": sorted((it for it in rows if it["state"] != "ok"), key=lambda it: it["host"]),
    }
