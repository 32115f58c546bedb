"""`python -m tests.benchmarks`: each row against its peer, interleaved, as medians and ratios."""

import argparse
import gc
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from tests.benchmarks import ours, peers


def groups(fresh):
    """Each gives a peer's name and run, and the rows against it: a name, a run and a target."""

    def senders():
        return (
            "eventsourcing",
            lambda: peers.eventsourcing_sender(fresh(), 2000),
            [
                ("one sender, trio", lambda: ours.trio_senders(fresh(), 4000), 2),
                ("one sender, asyncio", lambda: ours.asyncio_senders(fresh(), 4000), 2),
                ("one sender, blocking", lambda: ours.blocking_sender(fresh(), 4000), 2),
                ("write + fdatasync alone", lambda: peers.raw_fdatasync(fresh(), 4000), None),
                ("256 senders, trio", lambda: ours.trio_senders(fresh(), 40_000, 256), 15),
                ("256 senders, asyncio", lambda: ours.asyncio_senders(fresh(), 40_000, 256), 15),
            ],
        )

    def replay():
        mine, theirs, count = fresh(), fresh(), 30_000
        ours.fill_one_by_one(mine, count)
        identity = peers.eventsourcing_fill(theirs, count)
        return (
            "eventsourcing",
            lambda: peers.eventsourcing_replay(theirs, count, identity),
            [("full replay", lambda: ours.replay(mine, count), 20)],
        )

    def effects():
        return (
            "DBOS",
            lambda: peers.dbos_steps(fresh(), 300),
            [("effects in a row", lambda: ours.effects(fresh(), 2000), 5)],
        )

    def reopen():
        folder, count = fresh(), 1_000_000
        ours.fill_widely(folder, count, instances=10_000)
        return (
            "own full replay",
            lambda: ours.reopen(folder, count, snapshots=False),
            [("reopen 1,000,000 events", lambda: ours.reopen(folder, count), 20)],
        )

    return {group.__name__: group for group in (senders, replay, effects, reopen)}


def measure(group, rounds):
    peer, peer_run, rows = group()
    runs = [peer_run, *(run for _, run, _ in rows)]
    samples = [[] for _ in runs]
    for _ in range(rounds):
        for run, rates in zip(runs, samples, strict=True):
            gc.collect()
            rates.append(run())
    theirs, *medians = map(statistics.median, samples)
    for (name, _, target), rate in zip(rows, medians, strict=True):
        yield {
            "work": name,
            "per_second": round(rate),
            "peer": peer,
            "peer_per_second": round(theirs),
            "ratio": round(rate / theirs, 2),
            "target": target,
        }


def line(row):
    verdict = ""
    if row["target"]:
        verdict = f"target {row['target']}x: {'met' if row['ratio'] >= row['target'] else 'MISSED'}"
    return (
        f"{row['work']:<26}{row['per_second']:>12,}/s   {row['peer']:<16}"
        f"{row['peer_per_second']:>9,}/s {row['ratio']:>7.1f}x   {verdict}"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(groups(None))}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print a JSON object a row")
    parser.add_argument("--folder", default="/var/tmp", help="on a real disk; default: /var/tmp")
    options = parser.parse_args()
    if unknown := set(options.only) - groups(None).keys():
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        numbers = itertools.count()
        for name, group in groups(lambda: Path(scratch, str(next(numbers)))).items():
            for row in measure(group, options.rounds) if name in (options.only or [name]) else ():
                print(json.dumps(row) if options.json else line(row), flush=True)


main()
