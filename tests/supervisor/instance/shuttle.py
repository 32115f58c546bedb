"""Two supervisors move a live instance there and back under writes, with a kill at each step.

`python -m tests.supervisor.instance.shuttle` kills each kind of process at every step, between a
folder and S3. The test suite plays a few of these.
"""

import collections
import contextlib
import itertools
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

from durafold import Refused
from durafold.log.reading import open_source
from tests.end_to_end.project import PATIENCE, kill_all_in, running_in
from tests.supervisor.instance import seaweed
from tests.supervisor.instance.site import Site, contents, isolated
from tests.support.cgroups import scratch_group

AT_SOURCE = (
    *("MoveBegun", "MoveAccepted", "RequestsDrained", "AppStopped", "TransactionReplicated"),
    *("ComparisonBegun", "RemovalBegun", "CopyBegun", "CopyStaged"),
)
AT_TARGET = (
    *("ArrivalExpected", "InstanceArrived", "StagingFound", "PromotionBegun", "StagingPromoted"),
    *("StagingDropped", "DatabaseReady", "LaunchBegun"),
)
STEPS = AT_SOURCE + AT_TARGET


class Writer:
    """Writes numbers without a pause, and goes to the other supervisor when it is told 421."""

    def __init__(self, *hosts):
        self.acknowledged = []
        self.done = False
        self._hosts = collections.deque(hosts)

    def run(self):
        for number in itertools.takewhile(lambda _: not self.done, itertools.count()):
            with contextlib.suppress(OSError, HTTPException):
                status, _ = self._hosts[0].request("POST", body=str(number))
                if status == 200:
                    self.acknowledged.append(str(number))
                elif status == 421:
                    self._hosts.rotate()
            time.sleep(0.01)

    def await_more(self):
        enough, deadline = len(self.acknowledged) + 3, time.monotonic() + 2 * PATIENCE
        while len(self.acknowledged) < enough:
            assert time.monotonic() < deadline, [it.row() for it in self._hosts]
            time.sleep(0.01)


def victims(kind, host):
    if kind == "owner":
        return [host.site.owner]
    if kind == "guardian":
        return [host.site.guardian]
    return [it.pid for it in running_in(host.folder if kind == "app" else host.home)]


def kill_at(step, kind, watched, struck, armed):
    """Once `watched` has logged the step. Returns whether there was anything to kill."""
    reader = open_source(watched.site.data).reader(0)
    collections.deque(reader.chunks(), 0)
    armed.set()
    deadline = time.monotonic() + 3 * PATIENCE
    while not any(
        (it.type, it.key) == (step, watched.name) for chunk in reader.chunks() for it in chunk
    ):
        assert time.monotonic() < deadline, f"{step} never came: {watched.row()}"
        time.sleep(0.002)
    pids = [pid for host in struck for pid in victims(kind, host) if pid]
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pids)


def shuttle(here, there, kills):
    """A move for each (step, kind). Returns how many rows were acknowledged, and kills made."""
    writer, made = Writer(here, there), 0
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(writer.run)
        try:
            for step, kind in kills:
                writer.await_more()
                armed, watched = threading.Event(), here if step in AT_SOURCE else there
                struck = (here, there) if kind == "owners" else (watched,)
                killing = pool.submit(kill_at, step, kind.rstrip("s"), watched, struck, armed)
                armed.wait()
                move(here, there)
                made += killing.result()
                here, there = there, here
                assert not running_in(there.folder) and not there.database.exists()
            writer.await_more()
        finally:
            writer.done = True
        writing.result()
    here.ask("park")
    rows = here.get()
    assert len(rows) == len(set(rows)), "a write was doubled"
    assert set(writer.acknowledged) - set(rows) == set(), "acknowledged rows were lost"
    assert not any(contents(it.store, it.staging) for it in (here, there))
    return len(writer.acknowledged), made


def move(here, there):
    try:
        here.ask("move", to=str(there.site.data), id=os.urandom(16).hex())
    except Refused as refusal:  # An app that is killed as it starts fails that one wake.
        assert (refusal.code, here.row()["state"]) == ("not_ready", "moved"), refusal


def main():
    folder = Path(tempfile.mkdtemp(prefix="shuttle-"))
    (folder / "s3").mkdir()
    kills = [(step, "owner") for step in STEPS for _ in ("there", "back")]
    kills += [
        (step, kind) for kind in ("owners", "litestream", "guardian", "app") for step in STEPS
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolated())
        groups = [stack.enter_context(scratch_group()) for _ in range(2)]
        stack.callback(kill_all_in, folder)
        s3 = stack.enter_context(seaweed.serving(folder / "s3"))
        here = Site(folder / "east", groups[0]).add("notes.test")
        there = Site(folder / "west", groups[1]).add("notes.test", replica=s3.url())
        rows, made = shuttle(here, there, kills)
    print(f"{len(kills)} moves, {made} kills, {rows} acknowledged rows, none lost: see {folder}")


if __name__ == "__main__":
    main()
