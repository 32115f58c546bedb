"""The figures of docs/inspecting.md: `python -m tests.projections.measure [EVENTS] [LOCATION]`."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from durafold.blocking import open_engine
from tests.support.machines import Armed, journal, write
from tests.support.programs import DURAFOLD, ENVIRONMENT, hear, started
from tests.support.viewing import APP, record

INSTANCES = 1000
COMMITS = 200
VIEWS = [
    "tail -n 10",
    "tail --machine alarm --key 7",
    "replay --step --machine alarm --key 7",
    "replay",
    "replay --check",
    "replay --at now",
    "diff 1",
    "tail --projection timers",
    "tail",
    "replay --step",
]


def cost(location, view):
    """Seconds on the clock and of CPU, and the peak of resident MiB, or ours if that is higher."""
    argv = [*DURAFOLD, *view.split(), *APP, "--data-dir", location]
    began = time.monotonic()
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=ENVIRONMENT) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def delays(location):
    """Milliseconds from the return of `send` to the line's arrival through a pipe."""
    argv = [*DURAFOLD, "tail", "-f", "--machine", "journal", "--data-dir", location]
    with open_engine(location, [journal]) as engine, started(argv) as tail:
        engine.send(journal, "k", write("are you there"))
        hear(tail)
        for _ in range(COMMITS):
            time.sleep(random.uniform(0.005, 0.02))
            engine.send(journal, "k", write("now"))
            committed = time.monotonic()
            hear(tail)
            yield (time.monotonic() - committed) * 1000


def main(count, location):
    record(location, ((0, "alarm", str(n % INSTANCES), Armed(float(n))) for n in range(count)))
    for view in VIEWS:
        print("{:40}{:7.2f} s{:7.2f} s of CPU{:5.0f} MiB".format(view, *cost(location, view)))
    cuts = statistics.quantiles(delays(location), n=100)
    print(f"commit to line: median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, (sys.argv[2:] or [folder])[0])
