"""What each host holds in a log in PostgreSQL, where no other host may let go of it."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from durafold.core.errors import HistoryCompacted
from durafold.core.machine import AnyMachine
from durafold.kits.cleanup.model import Lease, Resource, cleanup
from durafold.kits.session.model import session
from durafold.log.store import Source
from durafold_projections.history.replay import History
from durafold_projections.history.stored import TRIES

if TYPE_CHECKING:
    from durafold.log.postgres.source import PostgresSource


class HeldSession(Struct, frozen=True):
    name: str
    holder: str
    run: str | None
    """None if the last run is another process's, and this one has only begun to open."""


class HeldLease(Struct, frozen=True):
    scope: str
    lease: str
    holder: str | None
    """The host's process that holds it. None if only some of its resources wait for the host."""
    on_host: tuple[Resource, ...]
    """What only that host can release."""
    others: tuple[Resource, ...]
    blocks_scope: bool


class Holdings(Struct):
    sessions: list[HeldSession] = []
    leases: list[HeldLease] = []


class SilentHost(Struct, frozen=True):
    host: str
    silent_seconds: float | None
    """None if the log has no record of it."""
    holdings: Holdings


def holdings(source: Source) -> dict[str, Holdings]:
    """By host. An instance that this durafold can't read is left out."""
    found = defaultdict[str, Holdings](Holdings)
    for name, state in _states(source, session).items():
        if state.holder is not None:
            run = state.run.id if state.run and state.run.holder == state.holder else None
            found[_host_of(state.holder)].sessions.append(HeldSession(name, state.holder, run))
    for scope, state in _states(source, cleanup).items():
        for lease in state.leases:
            for host in {_host_of(_holder_of(lease)), *(it.host for it in lease.resources)}:
                found[host].leases.append(_part_of(host, scope, lease))
    found.pop("", None)
    return dict(found)


def silent_hosts(source: "PostgresSource") -> list[SilentHost] | None:
    """Those that hold anything. None if there may be some, and the log can't tell."""
    from durafold.log.postgres.hosts import last_heard

    held = holdings(source)  # First, so that a host which comes meanwhile is not taken for silent.
    if (heard := last_heard(source)) is None:
        return None if held else []
    return [
        SilentHost(host, round(last.seconds_ago, 3) if last else None, held[host])
        for host in sorted(held)
        if (last := heard.get(host)) is None or not last.is_present
    ]


def _holder_of(lease: Lease) -> str:
    """Once the release has begun, nothing waits for the holder."""
    return "" if lease.releasing else lease.holder


def _host_of(holder: str) -> str:
    return "".join(holder.split("@")[3:4])


def _part_of(host: str, scope: str, lease: Lease) -> HeldLease:
    holder = _holder_of(lease)
    return HeldLease(
        scope,
        lease.name,
        holder if _host_of(holder) == host else None,
        tuple(it for it in lease.resources if it.host == host),
        tuple(it for it in lease.resources if it.host != host),
        lease.releasing and any(it.host == host for it in lease.leftovers),
    )


def _states(source: Source, machine: AnyMachine) -> Mapping[str, Any]:
    def read() -> Mapping[str, Any]:
        history = History(source, [], machine.name, strands=True)
        history.advance()
        table = history.fold.tables.get(machine.name)
        if table is None or table.machine is not machine:  # A user's may have the same name.
            return {}
        return {key: it.state for key, it in sorted(table.instances.items()) if it.fault is None}

    for _ in range(TRIES - 1):
        with contextlib.suppress(HistoryCompacted):
            return read()
    return read()
