"""Flows against bare effects and DBOS, and what an outage costs."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import trio

from tests.benchmarks import ours, peers, runs
from tests.benchmarks.growth import tenfold
from tests.benchmarks.rows import Comparison, Row, apart, within
from tests.support.postgres import Server, fresh_schema
from tests.support.programs import REPOSITORY


def _in_a_row(fresh):
    def rate(count):
        return trio.run(runs.steps_in_a_row, fresh(), count)

    rows = [Row("1,000 steps in a row", lambda: rate(1000), 0.7)]
    yield Comparison("bare effects", lambda: ours.effects(fresh(), 1000), rows)
    yield tenfold("each step in a row of", 1000, lambda count: 1e6 / rate(count))


def _at_once(fresh, count=1000):
    def against(peer, theirs, location, target):
        def row(kind, threaded):
            work = f"{count:,} flows at once, {kind} steps"
            return Row(work, lambda: trio.run(runs.at_once, location(), count, threaded), target)

        return Comparison(peer, theirs, [row("async", False), row("plain", True)], most_rounds=1)

    yield against("DBOS on SQLite", lambda: peers.dbos_at_once(fresh(), count, 4), fresh, 10)
    with Server() as server:
        assert server.sql("SHOW fsync") == server.sql("SHOW synchronous_commit") == [("on",)]
        yield against(
            "DBOS on PostgreSQL",
            lambda: peers.dbos_at_once(server, count, 4),
            lambda: server.url(schema=fresh_schema()),
            5,
        )


def _against_temporal(fresh, count=1000):
    def theirs(flows, steps):
        """Steps a second."""
        given = json.dumps([str(fresh()), flows, steps])
        command = [sys.executable, "-m", "tests.benchmarks.temporal", given]
        return float(subprocess.check_output(command, cwd=REPOSITORY))

    row = Row("100 steps in a row", lambda: trio.run(runs.steps_in_a_row, fresh(), 100))
    yield Comparison("Temporal", lambda: theirs(1, 100), [row], most_rounds=3)
    row = Row(f"{count:,} flows at once", lambda: trio.run(runs.at_once, fresh(), count, False))
    yield Comparison("Temporal", lambda: theirs(count, 3) / 3, [row], most_rounds=1)


def _fan_out(fresh):
    def cost(count):
        return trio.run(runs.fan_out, fresh(), count)

    yield tenfold("each branch in a fan-out of", 1000, cost, rounds=1)


def _sleeping(fresh, count=100_000):
    """A process takes what it does with no instances, and the cache's default 32 MiB."""

    def peak(work, count):
        return apart(runs, work, fresh(), count)

    rows = [
        Row(f"{count:,} sleeping flows", lambda: peak("sleeping", count), at_most=1),
        Row(f"floor: {count:,} bare timers", lambda: peak("timers", count)),
    ]
    yield Comparison("one, and the cache", lambda: peak("sleeping", 1) + 32, rows, "MiB", 1)


def _lines(fresh):
    def count(name):
        program = Path(__file__).with_name("ten_steps") / name
        done = subprocess.run([sys.executable, program, fresh()], capture_output=True, check=True)
        assert done.stdout == b"3475\n"
        return sum(1 for line in program.read_text().splitlines() if line)

    row = Row("ten steps and a fan-out of 50", lambda: count("with_durafold.py"), at_most=1)
    yield Comparison("DBOS", lambda: count("with_dbos.py"), [row], "lines", 1)


def _outage(fresh, count=50_000, seconds=20):
    measured = functools.cache(lambda: apart(runs, "outage", fresh(), count, seconds))
    for work, figure, limit, unit in [
        (f"outage of {count:,}: CPU a minute", "cpu", 3, "s"),
        ("  log a minute", "bytes", 50_000, "bytes"),
        ("  logging a minute", "lines", 12, "lines"),
        ("  until 1,000 have resumed", "thousandth", 5, "s"),
        ("  until all have", "last", 60, "s"),
    ]:
        yield within(limit, unit, {work: lambda figure=figure: measured()[figure]}, 1)


def flows(fresh):
    for part in (_in_a_row, _at_once, _against_temporal, _fan_out, _sleeping, _lines, _outage):
        yield from part(fresh)
