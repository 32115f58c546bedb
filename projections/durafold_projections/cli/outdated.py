"""Keeps a config from an owner that would ignore its newer keys. `up` replaces such an owner."""

from durafold import Refused
from durafold.supervisor.control.client import Client
from durafold.supervisor.control.protocol import Status


def current_status(client: Client, advice: str) -> Status:
    """It waits for a slow or absent owner: what is read from the log always looks current."""
    try:
        status: Status = client.ask("status")
    except Refused as refusal:
        if refusal.code != "not_up":
            raise
        return client.status()
    if "awaiting_first_release" not in status:
        why = "the supervisor runs an older durafold, which would ignore newer keys in the config"
        raise Refused("outdated_supervisor", f"{why}: {advice}")
    return status
