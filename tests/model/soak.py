"""Plays many simulated histories: `python -m tests.model.soak`. Exits 1 on a counterexample."""

import argparse
import functools
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from durafold.supervisor.process.vocabulary import Policy
from durafold.testing import Counterexample, simulate
from tests.model import engine_workload, table_workload, upgrade_workload
from tests.supervisor.process import world

SEEDS_PER_TASK = 250

MODELS = {
    "workload": engine_workload.everything,
    "jobs": engine_workload.jobs,
    "lamps": engine_workload.lamps,
    "tickets": table_workload.tickets,
    "tickets, redeployed": table_workload.redeployed,
    "supervisor": lambda: world.supervisor(Policy()),
}
UPGRADES = {it: functools.partial(upgrade_workload.model, it) for it in upgrade_workload.EDITS}


@functools.cache
def model_named(name):
    return (MODELS | UPGRADES)[name]()


def play(seeds):
    """A seed always goes to the same model, so that it alone names a history."""
    steps, failures = Counter(), []
    for seed in seeds:
        turn, place = divmod(seed, len(MODELS) + 1)
        name = [*MODELS, list(UPGRADES)[turn % len(UPGRADES)]][place]
        try:
            steps.update(simulate(model_named(name), seed=seed, histories=1).steps)
        except Counterexample as found:
            failures.append(f"seed {seed} ({name}): {found}")
        except Exception:
            failures.append(f"seed {seed} ({name}): {traceback.format_exc()}")
    return len(seeds), steps, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model.soak", description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.histories < 1 or options.jobs < 1 or options.seed < 0:
        parser.error("--histories and --jobs must be 1 or more, and --seed 0 or more")
    seeds = range(options.seed, options.seed + options.histories)
    tasks = [seeds[n : n + SEEDS_PER_TASK] for n in range(0, len(seeds), SEEDS_PER_TASK)]
    began, done, failed, steps = time.monotonic(), 0, 0, Counter()
    with ProcessPoolExecutor(options.jobs) as pool:
        for count, its_steps, failures in pool.map(play, tasks):
            done, failed, steps = done + count, failed + len(failures), steps + its_steps
            for failure in failures:
                print(failure, end="\n\n", flush=True)
            progress = f"{done:,} of {len(seeds):,} histories, {failed} failed"
            print(f"{progress}, {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    print(f"{done:,} histories, {steps.total():,} steps, {failed} counterexamples")
    for rule, count in steps.most_common():
        print(f"{count:>10,}  {rule}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
