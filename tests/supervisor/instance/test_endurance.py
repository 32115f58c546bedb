"""An instance under steady writes parks and wakes many times. `pytest -s` prints the figures."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.project import program, until


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "parks",
    [pytest.param(10, marks=pytest.mark.thorough), pytest.param(100, marks=pytest.mark.soak)],
)
def test_an_instance_under_steady_writes_parks_and_wakes_and_loses_no_row(site, parks):
    host = site.add(command=program("ledger"), env={"TICKS": "ticks"})
    posted, done, parking = [], threading.Event(), threading.Lock()
    chance, began = random.Random(0), time.monotonic()

    def post():
        for number in itertools.takewhile(lambda _: not done.wait(0.02), itertools.count()):
            # A request during a park would keep the local copy. The app's own writes go on.
            with parking:
                host.write(str(number))
                posted.append(str(number))

    def acknowledged():
        return {*posted, *site.lines(f"{host.name}/ticks")}

    def require_all(wanted):
        rows = host.get()
        assert wanted - set(rows) == set(), "acknowledged rows were lost"
        assert len(rows) == len(set(rows)), "a write was doubled"

    with ThreadPoolExecutor() as pool:
        posting = pool.submit(post)
        try:
            for _ in range(parks):
                # Litestream works once a second, and parks are to fall anywhere in that.
                enough = len(posted) + chance.randint(1, 35)
                until(lambda n=enough: len(posted) >= n or posting.done(), "more writes")
                with parking:
                    assert not host.ask("park")["local_copy"] and not host.database.exists()
                    wanted = acknowledged()
                require_all(wanted)
        finally:
            done.set()
        posting.result()
    story = host.story()
    assert story.count("ReplicaMatched") == story.count("RestoreBegun") == parks
    print(
        f"{parks} parks in {time.monotonic() - began:.0f} s, {len(wanted)} acknowledged rows, "
        f"{story.count('RebuildBegun')} mismatches, {story.count('ReplicaSwitched')} repaired"
    )
