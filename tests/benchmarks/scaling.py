"""Many engines on one PostgreSQL server, each in a process, with fsync on."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import durafold.blocking
from durafold import Send
from tests.benchmarks import distance, released
from tests.benchmarks.ours import Begin, chain
from tests.benchmarks.released import present
from tests.benchmarks.rows import Comparison, Row
from tests.support.last_release import Release
from tests.support.postgres import Server, fresh_schema

_ROUND_TRIP, _SECONDS = 0.010, 3


@contextlib.contextmanager
def _ready(python, count, *call):
    argv, pipes = released.command(python, "engines", *call), subprocess.PIPE
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(argv, stdin=pipes, stdout=pipes, bufsize=0))
            for _ in range(count)
        ]
        try:
            assert all(it.stdout.readline() for it in processes)
            yield processes
        finally:
            for it in processes:
                it.stdin.close()
            for it in processes:
                it.stdout.read()


def _server_cpu(server):
    """Of the server's processes that are there now."""
    pid = (server.folder / "data/postmaster.pid").read_text().split()[0]
    seconds = 0.0
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            seconds += int(Path(f"/proc/{child}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def send(server, port, python, engines, keys="warm"):
    """Commands a second, and the milliseconds of CPU for each in the engines and the server."""
    url = server.url(port, schema=fresh_schema())
    with _ready(python, engines, "sender", url, _SECONDS, keys) as processes:
        before = _server_cpu(server)
        for it in processes:
            os.write(it.stdin.fileno(), b"\n")
        said = [[float(word) for word in it.stdout.readline().split()] for it in processes]
        cpu = _server_cpu(server) - before + sum(it[2] for it in said)
    return sum(count / took for count, took, _ in said), 1000 * cpu / sum(it[0] for it in said)


def work(server, workers):
    """Effects a second, while there are enough for all."""
    url, count = server.url(schema=fresh_schema()), 6 * workers
    with (
        durafold.blocking.open_engine(url, [chain]) as engine,
        _ready(present, workers, "worker", url, 1),
    ):
        began = time.perf_counter()
        engine.send_all([Send(chain, f"c{n}", Begin(1)) for n in range(count)])
        for n in range(count):
            engine.wait(chain, f"c{n}", lambda state: state.done, timeout=120)
        return count / (time.perf_counter() - began)


def scaling(fresh):
    release = Release(fresh())
    with Server() as server, distance.relay(server.port, _ROUND_TRIP) as far:
        assert server.sql("SHOW fsync") == server.sql("SHOW synchronous_commit") == [("on",)]

        def rate(*arguments):
            return lambda: send(server, far, *arguments)[0]

        def cpu(engines):
            return lambda: send(server, far, present, engines)[1]

        rows = [Row("8 engines, 10 ms away", rate(present, 8), 6)]
        yield Comparison("one engine", rate(present, 1), rows)
        rows = [Row("8 engines on one key, 10 ms away", rate(present, 8, "shared"))]
        yield Comparison("the last release", rate(release.python, 8, "shared"), rows)
        yield Comparison(
            "the last release",
            rate(release.python, 1),
            [
                Row(f"one sender, 10 ms away, {keys} keys", rate(present, 1, keys), 1.7)
                for keys in ("warm", "new")
            ],
        )
        rows = [Row("CPU for a command, 8 engines", cpu(8), at_most=1.3)]
        yield Comparison("one engine", cpu(1), rows, " ms")

        def place():
            return server.url(schema=fresh_schema())

        senders = ("trio_senders", 60_000, 256)
        yield released.against(release, "256 senders on PostgreSQL", place, *senders, at_least=0.8)
        rows = [Row("effects of 1 s, 32 workers", lambda: work(server, 32), 3)]
        yield Comparison("8 workers", lambda: work(server, 8), rows, most_rounds=3)
