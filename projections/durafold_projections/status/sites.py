"""The proxy's routes, and what is in maintenance, in words."""

import time
from typing import Any

from durafold.words.amounts import whole_span
from durafold_projections.terminal import plain

_MOST_NAMED = 4


def lines(proxy: dict[str, Any]) -> list[str]:
    """An older owner reports neither. One process that takes all requests needs no line."""
    routes = proxy.get("routes", {})
    shown = routes if any(own != ["/"] for own in routes.values()) else {}
    said = [plain(f"route to {name}: {_some(own)}") for name, own in shown.items()]
    return [*said, *maintenance_lines(proxy.get("maintenance", []))]


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def maintenance_lines(entries: list[dict[str, Any]]) -> list[str]:
    """A line for each group that was turned on together."""
    groups: dict[float, list[str]] = {}
    for it in entries:
        groups.setdefault(it["since"], []).append(it["name"] or "all requests")
    return [
        plain(f"maintenance: 503 for {_some(names)}, turned on {_age(since)} ago")
        for since, names in groups.items()
    ]


def _age(since: float) -> str:
    return whole_span(max(time.time() - since, 0))
