"""The health of instances' replicas, for `status`, `doctor` and `metrics`."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from durafold.supervisor.config.plan import Plan
from durafold.supervisor.instance.replicas import version
from durafold.supervisor.instance.replicas.address import ReplicaError
from durafold.words.amounts import whole_span

_MOST_LISTED = 10

_Level = Literal["ok", "warning", "problem"]
_Values = list[tuple[dict[str, str], float]]


def in_words(row: dict[str, Any], with_reason: bool = True) -> str:
    said = f"replication {row['state']} for {whole_span(max(time.time() - row['since'], 0))}"
    return f"{said}: {row['error']}" if with_reason else said


def _troubles(status: dict[str, Any] | None) -> Iterator[tuple[_Level, str]]:
    rows = ((status or {}).get("replication") or {}).get("troubled", [])
    rows = sorted(rows, key=lambda it: it["state"] != "failing")
    for row in rows[:_MOST_LISTED]:
        level: _Level = "problem" if row["state"] == "failing" else "warning"
        yield level, f"{row['host']}: {in_words(row)}"
    if len(rows) > _MOST_LISTED:
        more = len(rows) - _MOST_LISTED
        yield "warning", f"and {more:,} more: see `durafold instance list`"


def warnings(status: dict[str, Any]) -> list[str]:
    """They quote Litestream, and are yet to be made safe for a terminal."""
    return [f"warning: {detail}" for _, detail in _troubles(status)]


def findings(plan: Plan | None, status: dict[str, Any] | None) -> Iterator[tuple[str, _Level, str]]:
    """The topic, level and detail of each."""
    if plan and plan.instances.tools and plan.instances.tools.argv:
        yield "litestream", *_of_program(plan.instances.tools.argv[0])
    if troubles := list(_troubles(status)):
        yield from (("replication", *it) for it in troubles)
    elif status and status.get("replication"):
        yield "replication", "ok", "no replica is failing or lagging"


def _of_program(program: str) -> tuple[_Level, str]:
    try:
        found = version.version_of(program)
    except ReplicaError as error:
        return "problem", str(error)
    oldest, newest = (".".join(map(str, it)) for it in (version.OLDEST, version.NEWEST_KNOWN))
    known = f"durafold is written for {oldest} to {newest}"
    if found is None:
        return "warning", f"{program} names no release, and {known}"
    said = f"{program} is version {'.'.join(map(str, found))}"
    if found[:2] > version.NEWEST_KNOWN[:2]:
        return "warning", f"{said}, and {known}"
    return "ok", said


def metrics(status: dict[str, Any]) -> Iterator[tuple[str, str, _Values]]:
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
