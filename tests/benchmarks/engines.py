"""What each process of the benchmarks in `scaling` does. It says when it is ready, and is told when
to begin and when to close."""

import itertools
import os
import sys
import time

import durafold.blocking
from durafold import Handler
from tests.benchmarks.ours import Add, Finish, Step, chain, counter


def _say_and_wait(*words):
    print(*words, flush=True)
    sys.stdin.readline()


def sender(url, seconds, keys):
    """`keys` is "warm" for one of its own, "new" for a new one each time, or "shared"."""
    numbers = itertools.count() if keys == "new" else itertools.repeat(0)
    prefix = "all" if keys == "shared" else os.getpid()
    with durafold.blocking.open_engine(url, [counter]) as engine:
        for _ in range(10):
            engine.send(counter, f"{prefix}-{next(numbers)}", Add(1))
        _say_and_wait()
        began, cpu, count = time.perf_counter(), time.process_time(), 0
        while (took := time.perf_counter() - began) < seconds:
            engine.send(counter, f"{prefix}-{next(numbers)}", Add(1))
            count += 1
        _say_and_wait(count, took, time.process_time() - cpu)


def worker(url, seconds):
    def step(effect: Step, attempt):
        time.sleep(seconds)
        return Finish(effect.step)

    with durafold.blocking.open_engine(url, [chain], handlers=[Handler(step, concurrency=1)]):
        _say_and_wait()
