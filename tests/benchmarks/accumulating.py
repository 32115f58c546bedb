"""Instances that pile up: the cost of each use at 200,000 of them and at 2,000,000."""

import shutil
import signal
import subprocess
import sys
import time

from tests.benchmarks import peers, tickets
from tests.benchmarks.growth import SAME
from tests.benchmarks.rows import Comparison, Row, apart, within
from tests.support.programs import REPOSITORY

FEW, MANY = 200_000, 2_000_000


def _verb(folder, *words):
    command = [sys.executable, "-c", "from durafold_projections.cli.main import main; main()"]
    command += [*words, "--data-dir", folder, "--app", f"{tickets.__name__}:ticket"]
    began = time.perf_counter()
    assert subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout
    return (time.perf_counter() - began) * 1000


def accumulating(fresh):
    folders, theirs = {FEW: fresh(), MANY: fresh()}, fresh()
    for count, folder in folders.items():
        apart(tickets, "fill", folder, 0, count)

    def at_both(work, cost):
        return {f"{work}, {count:,}": lambda it=it: cost(it) for count, it in folders.items()}

    def tenfold(work, cost, rounds=None):
        row = Row(f"{work}, {MANY:,}", lambda: cost(folders[MANY]), at_most=SAME)
        return Comparison(f"at {FEW:,}", lambda: cost(folders[FEW]), [row], "ms", rounds)

    def opened(folder):
        return apart(tickets, "open_and_send", folder)

    def after_a_kill(folder):
        apart(tickets, "die_with_a_tail", folder, FEW, status=-signal.SIGKILL)
        return opened(folder)["seconds"] * 1000

    yield within(500, "ms", at_both("open and send", lambda it: opened(it)["seconds"] * 1000))
    yield within(100, "MiB", at_both("open and send", lambda it: opened(it)["mebibytes"]))
    yield tenfold("open and send after a kill", after_a_kill, 3)
    yield tenfold("a page of find", lambda it: apart(tickets, "page", it))
    key = tickets.key_of(123_456)
    yield tenfold("one history", lambda it: _verb(it, "tail", "--machine", "ticket", "--key", key))
    yield tenfold("why", lambda it: _verb(it, "why", key))

    identities = peers.eventsourcing_many(theirs, MANY // 2)
    yield Comparison(
        "eventsourcing",
        lambda: peers.eventsourcing_cold(theirs, identities),
        [
            Row(
                "a send to a cold instance",
                lambda: apart(tickets, "cold_sends", folders[MANY], MANY),
                1,
            )
        ],
        most_rounds=3,
    )
    runs = []

    def create():
        runs.append(apart(tickets, "create", folders[MANY], 60_000))
        return runs[-1]["rate"]

    yield Comparison(
        "eventsourcing",
        lambda: peers.eventsourcing_creating(theirs),
        [Row("creating, 256 senders", create, 2)],
        most_rounds=3,
    )
    pauses = {
        f"longest pause of {who}, creating": lambda it=it: max(run[it] for run in runs) * 1000
        for it, who in [("sender", "a sender"), ("loop", "the loop")]
    }
    for work in ("save", "erase", "compact"):
        pauses |= at_both(
            f"longest pause, {work}",
            lambda it, work=work: apart(tickets, "pause_during", it, work)["pause"] * 1000,
        )
    yield within(50, "ms", pauses, 1)

    def rebuilt():
        shutil.rmtree(folders[FEW] / "table")
        return opened(folders[FEW])["seconds"] * 1000

    row = Row(f"open and send with no table, {FEW:,}", rebuilt)
    yield Comparison("with it", lambda: opened(folders[FEW])["seconds"] * 1000, [row], "ms", 1)
