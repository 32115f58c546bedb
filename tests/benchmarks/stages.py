"""The profile of one sender in trio: `python -m tests.benchmarks.stages [FOLDER]`.

A profiler's hook on every call would cost more than most of them do, so only a few are timed.
"""

import collections
import itertools
import statistics
import sys
import tempfile
import time

import trio

from durafold import open_engine
from durafold.log.file.disk import Disk
from durafold.log.file.store import FileStore
from durafold.runtime.commit.batch import Batch
from durafold.runtime.front_ends.front import Front
from tests.benchmarks.ours import Add, counter

STAGES = {
    "check the arguments, and look at the queue": (Front, "_send_request"),
    "lock, and look for other writers": (FileStore, "try_lock"),
    "decide, encode, decode again and evolve": (Batch, "decide"),
    "check the folder, checksum and write": (FileStore, "append"),
    "wait for the disk": (Disk, "begin_sync"),
    "publish the watermark, count and apply": (FileStore, "_publish"),
    "unlock, and a turn of the scheduler": (FileStore, "unlock"),
}
"""Each lasts from that call until the next stage's."""


def _mark(marks, stage, owner, name):
    function = getattr(owner, name)

    def marked(*arguments):
        marks.append((stage, time.perf_counter()))
        return function(*arguments)

    setattr(owner, name, marked)


async def main(folder):
    marks, spans = [], collections.defaultdict(list)
    async with open_engine(folder, [counter]) as engine:
        for stage, (owner, name) in STAGES.items():
            _mark(marks, stage, owner, name)
        for _ in range(9000):
            await engine.send(counter, "c", Add(1))
    for (stage, began), (_, ended) in itertools.pairwise(marks):
        spans[stage].append(ended - began)
    for stage in STAGES:
        print(f"{stage:<46}{statistics.median(spans[stage]) * 1e6:>5.0f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or ["/var/tmp"])[0]) as temporary:
        trio.run(main, temporary)
