"""What each host holds in a log in PostgreSQL, where no other host may let go of it, and how
`doctor` and `reclaim` say so.

A host is silent once none of its engines has been heard from for the `lease` of the log's URL. The
log remembers that time for 90 days. The command that `doctor` prints has the URL without its
password and options.
"""

import contextlib
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from durafold.core.errors import HistoryCompacted
from durafold.core.machine import AnyMachine
from durafold.kits.cleanup.model import Lease, Resource, cleanup
from durafold.kits.session.model import session
from durafold.log.location import Address
from durafold.log.store import Source
from durafold.words.amounts import counted, whole_span
from durafold_projections.doctor.diagnosis import Finding
from durafold_projections.history.replay import History
from durafold_projections.history.stored import TRIES

if TYPE_CHECKING:
    from durafold.log.postgres.source import PostgresSource

_MOST_NAMED = 3

NO_RECORD = "this log's schema is of version 1, which does not record when a host is heard from"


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


def reclaim_command(host: str, address: Address) -> str:
    """The URL is without its password."""
    place = ["--data-dir", repr(address)]
    words = [*place, "--", host] if host.startswith("-") else [host, *place]
    return shlex.join(["durafold", "reclaim", *words])


def host_object(it: SilentHost, address: Address) -> dict[str, Any]:
    return {
        "host": it.host,
        "silent_seconds": it.silent_seconds,
        "sessions": it.holdings.sessions,
        "leases": it.holdings.leases,
        "command": reclaim_command(it.host, address),
    }


def host_findings(hosts: list[SilentHost] | None, address: Address, here: str) -> Iterator[Finding]:
    if hosts is None:
        yield Finding("hosts", "warning", f"{NO_RECORD}: open it with an engine, and look again")
    elif not hosts:
        yield Finding("hosts", "ok", "no silent host holds anything")
    for it in hosts or ():
        silence = "has not been heard from"
        if it.silent_seconds is not None:
            silence = f"has been silent for {whole_span(it.silent_seconds)}"
        advice = f"If it is gone for good, run `{reclaim_command(it.host, address)}`"
        if it.host == here:
            advice = "It is this host: open the log here with the handlers"
        detail = f"{it.host} {silence}, and holds {_summary(it.holdings)}. {advice}"
        yield Finding("hosts", "warning", detail)


def _summary(held: Holdings) -> str:
    parts = [_named("session", (it.name for it in held.sessions))] if held.sessions else []
    if held.leases:
        kinds = Counter(
            resource.kind
            for it in held.leases
            for resource in (*it.on_host, *(it.others if it.holder else ()))
        )
        listed = ", ".join(f"{kind}: {count:,}" for kind, count in sorted(kinds.items()))
        scopes = _named("scope", (it.scope for it in held.leases))
        parts.append(f"{counted(len(held.leases), 'lease')} ({listed}) in {scopes}")
    blocked = [it.scope for it in held.leases if it.blocks_scope]
    return " and ".join(parts) + (f". That blocks {_named('scope', blocked)}" if blocked else "")


def _named(noun: str, names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_NAMED:,} more" if len(unique) > _MOST_NAMED else ""
    return f"{noun}{'s' * (len(unique) > 1)} {', '.join(map(repr, unique[:_MOST_NAMED]))}{more}"


def lease_line(
    scope: str, lease: str, written_off: Iterable[Resource], left: Iterable[Resource], state: str
) -> str:
    gone, rest = (", ".join(map(str, it)) for it in (written_off, left))
    outcome = {
        "ended": "it has ended",
        "releasing": f"an engine with the handlers is to release {rest}",
        "held": f"it still holds {rest}",
    }[state]
    return f"lease {lease} of {scope}: {f'wrote off {gone}; ' if gone else ''}{outcome}"
