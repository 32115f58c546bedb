"""Instances, and the health of their replicas: for `instance`, `status`, `doctor` and `metrics`."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from durafold.words.amounts import whole_span
from durafold_projections.terminal import painter, plain, wants_colour

_COLOURS = {"awake": "green", "asleep": "dim", "moved": "dim"}
_MOST_LISTED = 10

_Level = Literal["ok", "warning", "problem"]
_Values = list[tuple[dict[str, str], float]]


def _trouble(replication: dict[str, Any] | None, said: str | None) -> str | None:
    if replication is None or replication["state"] == "ok":
        return None
    return _replication_text(replication, with_reason=replication["error"] != said)


def instance_line(row: dict[str, Any], width: int = 0) -> str:
    state, get = row["state"], row.get
    details: list[Any] = [
        get("step") != "serving" and (get("step") or "").replace("_", " "),
        get("target") and f"to {row['target']}",
        get("pid") and f"pid {row['pid']}",
        get("txid") and f"transaction {row['txid']}",
        state == "asleep" and get("local_copy") and get("replica") and "local copy kept",
        get("database") and f"its database stays at {row['database']}",
        get("error"),
        _trouble(get("replication"), get("error")),
    ]
    word = painter(wants_colour())(f"{state:<8}", _COLOURS.get(state, "yellow"))
    return (
        f"{plain(row['host']):<{width}}  {word}  {plain(', '.join(filter(None, details)))}".rstrip()
    )


def _replication_text(row: dict[str, Any], with_reason: bool = True) -> str:
    said = f"replication {row['state']} for {whole_span(max(time.time() - row['since'], 0))}"
    return f"{said}: {row['error']}" if with_reason else said


def replication_troubles(status: dict[str, Any] | None) -> Iterator[tuple[_Level, str]]:
    rows = ((status or {}).get("replication") or {}).get("troubled", [])
    rows = sorted(rows, key=lambda it: it["state"] != "failing")
    for row in rows[:_MOST_LISTED]:
        level: _Level = "problem" if row["state"] == "failing" else "warning"
        yield level, f"{row['host']}: {_replication_text(row)}"
    if len(rows) > _MOST_LISTED:
        more = len(rows) - _MOST_LISTED
        yield "warning", f"and {more:,} more: see `durafold instance list`"


def replication_warnings(status: dict[str, Any]) -> list[str]:
    """They quote Litestream, and are yet to be made safe for a terminal."""
    return [f"warning: {detail}" for _, detail in replication_troubles(status)]


def replication_metrics(status: dict[str, Any]) -> Iterator[tuple[str, str, _Values]]:
    """The name, meaning and labelled values of each."""
    if not (summary := status.get("replication")):
        return
    rows, now = summary["troubled"], time.time()
    counts = Counter(it["state"] for it in rows)
    counts["ok"] = summary["replicas"] - len(rows)
    yield (
        "instance_replicas",
        "Instances with a replica, by the state of their replication.",
        [({"state": it}, counts[it]) for it in ("ok", "lagging", "failing")],
    )
    yield (
        "instance_replication_lag_seconds",
        "How long its replication has been lagging or failing.",
        [({"host": it["host"]}, round(max(now - it["since"], 0), 3)) for it in rows],
    )
    yield (
        "instance_replica_rebuilds_total",
        "Replicas that differed from the local copy, and were made anew.",
        [({}, summary["rebuilds"])],
    )
