"""How long after a commit `tail -f` prints it, against the wake-up of the watcher that it uses."""

import contextlib
import statistics
import subprocess
import sys
import time

import durafold.blocking
from tests.benchmarks.ours import Add, counter
from tests.benchmarks.rows import Comparison, Row
from tests.benchmarks.supervisors import program

_WATCHER = """
import sys, watchfiles
for _ in watchfiles.watch(sys.argv[1], watch_filter=None, step=1, debounce=5):
    print(flush=True)
"""


@contextlib.contextmanager
def _lines_of(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            time.sleep(2)  # Neither says when it has begun to watch.
            yield process.stdout
        finally:
            process.kill()


def _milliseconds(act, lines):
    delays = []
    for number in range(40):
        time.sleep(0.02 + number / 7919)  # Never in step with a poll.
        began = time.perf_counter()
        act()
        assert lines.readline()
        delays.append(time.perf_counter() - began)
    return statistics.median(delays) * 1000


def tail(fresh):
    log, watched = fresh(), fresh()
    watched.mkdir()
    with (
        (watched / "file").open("wb", buffering=0) as file,
        durafold.blocking.open_engine(log, [counter]) as engine,
        _lines_of([sys.executable, "-c", _WATCHER, watched]) as wakes,
        _lines_of([program("durafold"), "tail", "-f", "--data-dir", log]) as lines,
    ):

        def commit():
            engine.send(counter, "c", Add(1))

        yield Comparison(
            "watchfiles alone",
            lambda: _milliseconds(lambda: file.write(b"x"), wakes),
            [Row("send to a line of tail -f", lambda: _milliseconds(commit, lines), at_most=5)],
            "ms",
        )
