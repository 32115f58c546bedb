"""`python -m tests.benchmarks`: each row against its peer, interleaved, as medians and ratios."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import resource
import tempfile
from pathlib import Path

from tests.benchmarks import (
    accumulating,
    flowing,
    following,
    growth,
    library,
    proxying,
    released,
    scaling,
    supervising,
)
from tests.benchmarks.rows import line, measure

# Each takes a maker of new paths, and yields comparisons.
GROUPS = {
    group.__name__: group
    for group in (
        *(library.senders, library.replay, library.effects, library.postgres, library.reopen),
        *(proxying.proxy, supervising.capture, supervising.status, following.tail),
        *(supervising.memory, supervising.idle),
        *(growth.events, growth.instances, growth.timers, growth.pending, growth.fan_out),
        *(accumulating.accumulating, released.released, scaling.scaling),
        *(supervising.processes, proxying.connections, flowing.flows),
    )
}


def narrowed(comparison, texts):
    """To the rows that have one of these texts in their own name or their peer's."""
    rows = [
        row
        for row in comparison.rows
        if any(text in row.work or text in comparison.peer for text in texts)
    ]
    return dataclasses.replace(comparison, rows=rows)


def run(group, options):
    """Returns how many rows it has measured."""
    count = 0
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        numbers = itertools.count()
        with contextlib.closing(group(lambda: Path(scratch, str(next(numbers))))) as comparisons:
            for whole in comparisons:
                if not (comparison := narrowed(whole, options.row or [""])).rows:
                    continue
                for result in measure(comparison, options.rounds):
                    print(json.dumps(result) if options.json else line(result), flush=True)
                    count += 1
    return count


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(GROUPS)}; default: all")
    parser.add_argument(
        "--row", action="append", help="only rows with this text in their name or their peer's"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="print a JSON object a row")
    parser.add_argument("--folder", default="/var/tmp", help="on a real disk; default: /var/tmp")
    options = parser.parse_args()
    if unknown := set(options.only) - GROUPS.keys():
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if not sum(run(GROUPS[name], options) for name in options.only or GROUPS) and options.row:
        parser.error(f"no row has {' or '.join(map(repr, options.row))} in its name or its peer's")


main()
