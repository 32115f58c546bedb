"""Real SIGKILLs in the middle of flows, judged by a ledger that is kept outside the log."""

import subprocess
import sys
from collections import defaultdict

import pytest

from durafold.reading import read
from tests.flows.killing import ITEMS, MACHINES, parcel, purchase, read_ledger, sales
from tests.support import postgres
from tests.support.programs import REPOSITORY

ENDINGS = {
    "placed": {"succeeded"},
    "sold_out": {"failed"},
    "unshippable": {"failed"},
    "cancelled_early": {"cancelled"},
    "abandoned": {"cancelled"},
    "cancelled_late": {"cancelled", "succeeded"},
}


@pytest.mark.parametrize(
    ("store", "kills"),
    [
        pytest.param("folder", 20, marks=pytest.mark.thorough),
        pytest.param("postgresql", 6, marks=pytest.mark.thorough),
        pytest.param("folder", 200, marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
        pytest.param("postgresql", 200, marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
)
def test_killed_flows_finish_or_are_undone_and_nothing_is_doubled(store, kills, tmp_path):
    location, ledger = str(tmp_path / "data"), tmp_path / "ledger"
    if store == "postgresql":
        location = postgres.shared().url(schema=postgres.fresh_schema(), lease=0.5)
    program = [sys.executable, "-m", "tests.flows.killing", location, ledger, str(kills)]
    done = subprocess.run(program, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]

    lines = read_ledger(ledger)
    calls = [it for it in lines if "step" in it]
    keys, lives = defaultdict(set), defaultdict(set)
    for it in calls:
        keys[it["order"], it["step"], it["detail"]].add(it["key"])
        lives[it["key"]].add(it["pid"])
    assert [call for call, its in keys.items() if len(its) != 1] == []
    assert len(lives) == len(keys), "two calls share a key"
    repeated = sum(len(its) > 1 for its in lives.values())
    assert repeated >= kills // 4

    log = read(location, MACHINES, strict=True)
    runs, children = log.states(purchase), log.states(parcel)
    assert set(runs) == {it["order"] for it in lines if it.get("sent") == "Start"}
    for order, state in runs.items():
        assert state.phase in ENDINGS[order.partition("-")[2]], (order, state)
        own = {call[1:]: key for call, [key] in keys.items() if call[0] == order}
        (check_placed if state.phase == "succeeded" else check_undone)(order, state, own)
    placed = [order for order, state in runs.items() if state.phase == "succeeded"]
    assert sorted(log.state(sales, "all").orders) == sorted(placed)
    assert all(state.done for state in children.values())
    assert len({key.partition("/")[0] for key in children}) == len(children)
    print(
        f"{kills} kills: {len(runs)} runs ({len(placed)} placed), {len(children)} children, "
        f"{len(keys)} steps, {repeated} of them run in more than one process"
    )


def check_placed(order, state, calls):
    """`calls` has each step's key, by name and detail, in the order of their first attempts."""
    label = state.result[-1]
    assert state.result == (calls["charge", ""], "ada", "bob", label)
    reserved = {("reserve", item) for item in ITEMS}
    first, *middle, packed, shipped = calls
    assert (first, packed, shipped) == (("charge", ""), ("pack", label), ("ship", "")), order
    assert set(middle) == reserved, order


def check_undone(order, state, calls):
    in_order = list(calls)
    assert in_order[-1] == ("undo charge", ""), order
    for at, (name, detail) in enumerate(in_order):
        assert name.startswith("undo") or (f"undo {name}", detail) in in_order[at:], (order, name)
    assert sum(name == "pack" for name, _ in calls) <= 1, order
    if state.phase == "failed":
        reason = "sold out" if order.endswith("sold_out") else "no such address"
        assert reason in state.failure.message
