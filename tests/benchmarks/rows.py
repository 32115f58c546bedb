"""Runs rows against their peer, interleaved, and gives medians and ratios."""

import gc
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from tests.support.programs import REPOSITORY


@dataclass(frozen=True)
class Row:
    work: str
    run: Callable[[], float]
    at_least: float | None = None
    at_most: float | None = None
    """The target, as a ratio to the peer."""


@dataclass(frozen=True)
class Comparison:
    peer: str
    run: Callable[[], float]
    rows: list[Row]
    unit: str = "/s"
    most_rounds: int | None = None
    """For runs that take many seconds, and so vary little."""


def within(limit, unit, rows, rounds=None):
    each = [Row(work, run, at_most=1) for work, run in rows.items()]
    return Comparison("the limit", lambda: limit, each, unit, rounds)


def apart(module, work, *arguments, status=0):
    """What that function of the module gives in a fresh process."""
    command = [sys.executable, "-m", module.__name__, work, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE)
    assert done.returncode == status
    return json.loads(done.stdout or "null")


def measure(comparison, rounds):
    runs = [comparison.run, *(row.run for row in comparison.rows)]
    samples = [[] for _ in runs]
    for _ in range(min(rounds, comparison.most_rounds or rounds)):
        for run, values in zip(runs, samples, strict=True):
            gc.collect()
            values.append(run())
    theirs, *medians = map(statistics.median, samples)
    for row, ours in zip(comparison.rows, medians, strict=True):
        ratio, met = ours / theirs, None
        if row.at_least is not None:
            met = ratio >= row.at_least
        elif row.at_most is not None:
            met = ratio <= row.at_most
        yield {
            "work": row.work,
            "median": ours,
            "unit": comparison.unit.strip(),
            "peer": comparison.peer,
            "peer_median": theirs,
            "ratio": ratio,
            "at_least": row.at_least,
            "at_most": row.at_most,
            "met": met,
        }


def line(result):
    def amount(number):
        digits = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
        return digits + ("" if result["unit"][0] in "/%" else " ") + result["unit"]

    verdict = ""
    if result["met"] is not None:
        target = f"at most {result['at_most']}x"
        if result["at_least"] is not None:
            target = f"at least {result['at_least']}x"
        verdict = f"{target}: {'met' if result['met'] else 'MISSED'}"
    return (
        f"{result['work']:<38}{amount(result['median']):>12}   {result['peer']:<22}"
        f"{amount(result['peer_median']):>11} {result['ratio']:>7.2f}x   {verdict}"
    )
