"""What is in maintenance, in words."""

import time
from typing import Any

from durafold.words.amounts import whole_span
from durafold_projections.terminal import plain


def lines(entries: list[dict[str, Any]]) -> list[str]:
    """A line for each group that was turned on together."""
    groups: dict[float, list[str]] = {}
    for it in entries:
        groups.setdefault(it["since"], []).append(it["name"] or "all requests")
    return [
        plain(f"maintenance: 503 for {', '.join(names)}, since {_age(since)} ago")
        for since, names in groups.items()
    ]


def _age(since: float) -> str:
    return whole_span(max(time.time() - since, 0))
