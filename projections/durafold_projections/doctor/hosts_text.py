"""Words for what a silent host holds, and for what `reclaim` has done about it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from durafold.kits.cleanup.model import Resource
from durafold.log.location import Address
from durafold.words.amounts import counted, whole_span
from durafold_projections.doctor.diagnosis import Finding
from durafold_projections.doctor.hosts import Holdings, SilentHost

_MOST_NAMED = 3

NO_RECORD = "this log's schema is of version 1, which does not record when a host is heard from"


def command(host: str, address: Address) -> str:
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
        "command": command(it.host, address),
    }


def findings(hosts: list[SilentHost] | None, address: Address, here: str) -> Iterator[Finding]:
    if hosts is None:
        yield Finding("hosts", "warning", f"{NO_RECORD}: open it with an engine, and look again")
    elif not hosts:
        yield Finding("hosts", "ok", "no silent host holds anything")
    for it in hosts or ():
        silence = "has not been heard from"
        if it.silent_seconds is not None:
            silence = f"has been silent for {whole_span(it.silent_seconds)}"
        advice = f"If it is gone for good, run `{command(it.host, address)}`"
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
