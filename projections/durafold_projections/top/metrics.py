"""Vitals as metrics: in Prometheus's text format, or as JSON."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, islice
from typing import Any, Literal, get_args

from msgspec import Struct

from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Phase
from durafold_projections.status.instances import replication_metrics
from durafold_projections.terminal import plain
from durafold_projections.top.vitals import Kind, ProcessVitals, Vitals

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PROXY = {
    "connections": "Open connections of clients.",
    "requests": "Requests in flight.",
    "websockets": "Open WebSockets.",
    "waiting": "Requests that wait for a ready backend.",
}

_MOST_NAMED = 20
"""Of one machine's stranded instances, since each name is a series of its own."""

_Labels = dict[str, str]
_Kind = Literal["counter", "gauge", "histogram"]


class Sample(Struct, frozen=True):
    name: str
    labels: _Labels
    value: float


class Metric(Struct, frozen=True):
    name: str
    type: _Kind
    help: str
    samples: list[Sample]


def collect(vitals: Vitals, meter: dict[str, Any] | None) -> list[Metric]:
    metrics = [*_of_log(vitals), *_of_rollout(vitals), *(_of_meter(meter) if meter else ())]
    if vitals.status is not None:
        for role in ("owner", "guardian"):
            metrics.append(
                _one(f"{role}_up", f"Whether the {role} runs.", vitals.status[role] is not None)
            )
        if proxy := vitals.status["proxy"]:
            metrics += (_one(f"proxy_{name}", said, proxy[name]) for name, said in _PROXY.items())
        metrics += (_many(*it) for it in replication_metrics(vitals.status))
        metrics += _of_processes([it for it in vitals.processes if not family.is_job(it.name)])
    return [metric for metric in metrics if metric.samples]


def _many(name: str, meaning: str, values: Iterable[tuple[_Labels, float | None]]) -> Metric:
    name = f"durafold_{name}"
    samples = [Sample(name, labels, value + 0) for labels, value in values if value is not None]
    return Metric(name, "counter" if name.endswith("_total") else "gauge", meaning, samples)


def _one(name: str, meaning: str, value: float) -> Metric:
    return _many(name, meaning, [({}, value)])


def _of_log(vitals: Vitals) -> Iterator[Metric]:
    counts = vitals.counts()

    def effects(name: str, meaning: str, kind: Kind) -> Metric:
        return _many(name, meaning, (({"machine": it}, counts[it, kind]) for it in vitals.machines))

    last, cleanups = vitals.last_seq, vitals.cleanups
    yield _one("events_total", "Events that the log has ever had.", last)
    yield _one("events_kept", "Events that compaction has kept.", last - vitals.first_seq + 1)
    yield effects("effects_pending", "Pending effects.", "effect")
    yield effects(
        "effects_failing", "Effects that have failed, and will be tried again.", "failing"
    )
    yield effects("effects_parked", "Effects that wait for a retry.", "parked")
    yield effects("timers_pending", "Timers yet to fire.", "timer")
    yield _one("cleanups_pending", "Cleanups that have begun and not finished.", len(cleanups))
    failing = sum(it.failures > 0 for it in cleanups)
    yield _one("cleanups_failing", "Pending cleanups whose present step has failed.", failing)


def _of_rollout(vitals: Vitals) -> Iterator[Metric]:
    def instances(name: str, meaning: str, names: set[tuple[str, str]]) -> Metric:
        found = Counter(machine for machine, _ in names)
        return _many(name, meaning, (({"machine": it}, found[it]) for it in vitals.machines))

    stranded, waiting = vitals.rollout.stranded, vitals.rollout.waiting
    yield instances(
        "instances_stranded",
        "Instances that the leading code can't serve.",
        {(it.machine, it.key) for it in stranded},
    )
    yield _many(
        "instance_stranded",
        f"1 for each of a machine's first {_MOST_NAMED} stranded instances.",
        (
            ({"machine": machine, "key": it.key, "reason": it.reason}, 1)
            for machine, some in groupby(stranded, lambda it: it.machine)
            for it in islice(some, _MOST_NAMED)
        ),
    )
    yield instances(
        "instances_waiting",
        "Instances whose effects wait for another revision.",
        {(it.machine, it.key) for it in waiting if it.reason != "perhaps_left"},
    )


def _of_meter(meter: dict[str, Any]) -> Iterator[Metric]:
    yield _one("commits_total", "Commits by the present owner.", meter["commits"])
    name, counts = "durafold_fsync_seconds", list(accumulate(meter["buckets"]))
    samples = [
        Sample(f"{name}_bucket", {"le": str(bound)}, count)
        for bound, count in zip([*meter["bounds"], "+Inf"], counts, strict=True)
    ]
    samples += [
        Sample(f"{name}_sum", {}, meter["seconds"]),
        Sample(f"{name}_count", {}, counts[-1]),
    ]
    yield Metric(name, "histogram", "The present owner's writes, each with its fsync.", samples)


def _of_processes(processes: list[ProcessVitals]) -> Iterator[Metric]:
    labelled = [
        ({"process": it.name, **({"release": it.release} if it.release else {})}, it)
        for it in processes
    ]

    def each(name: str, meaning: str, field: str) -> Metric:
        values = ((labels, getattr(it, field)) for labels, it in labelled)
        return _many(f"process_{name}", meaning, values)

    yield each("restarts_total", "Starts after the first, asked for or not.", "restarts")
    yield each("ready", "Whether it is ready.", "ready")
    yield each("memory_bytes", "Resident memory, with its descendants'.", "memory")
    yield each("start_time_seconds", "When the running generation started.", "started_at")
    yield _many(
        "process_state",
        "1 for the state that it is in.",
        (
            ({**labels, "state": state}, it.state == state)
            for labels, it in labelled
            for state in get_args(Phase)
        ),
    )


def exposition(metrics: list[Metric]) -> str:
    lines = []
    for metric in metrics:
        lines += [f"# HELP {metric.name} {metric.help}", f"# TYPE {metric.name} {metric.type}"]
        for sample in metric.samples:
            labels = ",".join(f'{name}="{_escaped(text)}"' for name, text in sample.labels.items())
            lines.append(f"{sample.name}{labels and f'{{{labels}}}'} {sample.value!r}")
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return plain(text).replace("\\", "\\\\").replace('"', '\\"')
