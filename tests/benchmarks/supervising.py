"""The supervisor against supervisord, at rest, and at ten times the size."""

import os
import re
import shutil
import time
from pathlib import Path

from tests.benchmarks.growth import SAME
from tests.benchmarks.rows import Comparison, Row
from tests.benchmarks.supervisors import Durafold, Supervisord, running
from tests.end_to_end.project import SLEEP

TEN = {f"child{number}": SLEEP for number in range(10)}


def capture(fresh):
    lines, size = fresh(), 160_000_000
    lines.write_bytes((b"x" * 79 + b"\n") * (size // 80))
    talk = {"talker": ["sh", "-c", f"read _ <cue; cat {lines}; exec sleep 600"]}

    def rate(supervisor):
        os.mkfifo(cue := supervisor.folder / "cue")
        with running(supervisor):
            cue.write_text("\n")
            began = time.perf_counter()
            while supervisor.captured("talker") < size:
                assert time.perf_counter() - began < 60, "not all of the output was captured"
                time.sleep(0.004)
            took = time.perf_counter() - began
        shutil.rmtree(supervisor.folder)
        return size / 1e6 / took

    yield Comparison(
        "supervisord",
        lambda: rate(Supervisord(fresh(), talk)),
        [Row("capture 160 MB of lines", lambda: rate(Durafold(fresh(), talk)), 1)],
        "MB/s",
    )


def status(fresh):
    def milliseconds(supervisor):
        return min(supervisor.status() for _ in range(3)) * 1000

    with running(Durafold(fresh(), TEN)) as ours, running(Supervisord(fresh(), TEN)) as theirs:
        yield Comparison(
            "supervisorctl status",
            lambda: milliseconds(theirs),
            [Row("status, 10 children", lambda: milliseconds(ours), at_most=0.6)],
            "ms",
        )


def _resident(supervisor):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in supervisor.pids())
    return sum(int(re.search(r"VmRSS:\s+(\d+)", it)[1]) for it in statuses) / 1024


def memory(fresh):
    def mebibytes(supervisor):
        with running(supervisor):
            supervisor.status()
            time.sleep(1)
            return _resident(supervisor)

    yield Comparison(
        "supervisord",
        lambda: mebibytes(Supervisord(fresh(), TEN)),
        [Row("memory, 10 children", lambda: mebibytes(Durafold(fresh(), TEN)), at_most=1.8)],
        "MiB",
        most_rounds=3,
    )


def _cpu_seconds(supervisor):
    """By each process's CPU clock, which keeps the time of threads that have ended."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in supervisor.pids())


def _files(folder):
    return {it: (it.stat().st_mtime_ns, it.stat().st_size) for it in folder.rglob("*")}


def _idle_share(supervisor, seconds=5):
    files, before = _files(supervisor.folder), _cpu_seconds(supervisor)
    time.sleep(seconds)
    share = (_cpu_seconds(supervisor) - before) / seconds * 100
    assert _files(supervisor.folder) == files, "an idle supervisor wrote something"
    return share


def idle(fresh):
    many = {"child": {"command": SLEEP, "replicas": 500}}
    with running(Durafold(fresh(), TEN)) as small, running(Durafold(fresh(), many)) as large:
        time.sleep(5)
        yield Comparison(
            "one core",
            lambda: 100,
            [
                Row("idle, 10 children", lambda: _idle_share(small), at_most=0.01),
                Row("idle, 500 children", lambda: _idle_share(large), at_most=0.01),
            ],
            "%",
            most_rounds=3,
        )


def processes(fresh):
    def milliseconds_each(count):
        """To start them all, list them and stop them, in a supervisor that is up already."""
        child = {"child": {"command": SLEEP}}
        with running(Durafold(fresh(), child)) as supervisor:
            ask = supervisor.project.client.ask
            began = time.perf_counter()
            ask("scale", name="child", replicas=count + 1)
            while any(row["state"] != "running" for row in supervisor.project.rows().values()):
                time.sleep(0.05)
            ask("scale", name="child", replicas=1)
            return (time.perf_counter() - began) / count * 1000

    yield Comparison(
        "each of 50",
        lambda: milliseconds_each(50),
        [
            Row(
                "start and stop, each of 500 processes",
                lambda: milliseconds_each(500),
                at_most=SAME,
            )
        ],
        "ms",
        most_rounds=3,
    )
