"""Temporal's development server as a peer for flows. `python -m` runs a worker and its callers."""

import asyncio
import contextlib
import json
import socket
import sqlite3
import subprocess
import sys
import time
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.support.ports import free_port
from tests.support.programs import eventually, started


@activity.defn
async def increment(number: int) -> int:
    return number + 1


@workflow.defn
class InARow:
    @workflow.run
    async def run(self, count: int) -> int:
        number, patience = 0, timedelta(minutes=5)
        for _ in range(count):
            number = await workflow.execute_activity(
                increment, number, start_to_close_timeout=patience
            )
        return number


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _server(file):
    """By default it keeps all in memory. Here each commit is fsynced, to one SQLite file."""
    port = free_port()
    argv = ["temporal", "server", "start-dev", "--headless", "--log-level", "never"]
    argv += ["--ip", "127.0.0.1", "--port", str(port), "--db-filename", file]
    argv += ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=full"]
    with started(["env", "TEMPORAL_VERSION_CHECK_DISABLED=1", *argv], stdout=subprocess.DEVNULL):
        eventually(lambda: _listens(port))
        yield f"127.0.0.1:{port}"
    with contextlib.closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)


async def _steps_a_second(address, flows, steps):
    client, runner = await Client.connect(address), UnsandboxedWorkflowRunner()

    async def call(key, steps):
        assert await client.execute_workflow(InARow.run, steps, id=key, task_queue="q") == steps

    served = {"workflows": [InARow], "activities": [increment]}
    async with Worker(client, task_queue="q", workflow_runner=runner, **served):
        await call("warming", 1)
        began = time.perf_counter()
        await asyncio.gather(*(call(f"k{it}", steps) for it in range(flows)))
        return flows * steps / (time.perf_counter() - began)


if __name__ == "__main__":
    file, flows, steps = json.loads(sys.argv[1])
    with _server(file) as address:
        print(asyncio.run(_steps_a_second(address, flows, steps)))
