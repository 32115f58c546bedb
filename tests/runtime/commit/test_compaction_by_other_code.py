"""A base holds its maker's states, and the other code must not go on from states of its own."""

import pytest

from durafold import Machine, replace
from durafold.blocking import open_engine
from durafold.runtime.commit.request import Request
from durafold.runtime.view import View
from tests.support import orders
from tests.support.orders import Note, Order
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.programs import eventually


def evolve(state, event: orders.Placed | orders.Finished | orders.Noted | orders.Cancelled):
    return replace(state, notes=state.notes + 10)


old = Machine("order", Order, orders.decide, orders.evolve)
new = Machine("order", Order, orders.decide, evolve)


@pytest.fixture(params=["folder", "postgresql"])
def location(request, tmp_path):
    return tmp_path if request.param == "folder" else request.getfixturevalue("postgres_url")


def test_old_code_that_stays_open_has_the_states_that_a_restart_would_give(location):
    with open_engine(location, [old], rollback_after=0) as engine:
        engine.send(old, "o", Note())
        with open_engine(location, [new]) as newer:
            newer.compact()
        eventually(lambda: engine.state(old, "o").notes == 10)
        assert engine.send(old, "o", Note()).state.notes == 11
    with open_engine(location, [old], rollback_after=0) as engine:
        assert engine.state(old, "o").notes == 11


def test_old_code_does_not_reload_after_a_compaction_of_its_own(tmp_path, monkeypatch):
    for machine in (old, new):
        with open_engine(tmp_path, [machine]):
            pass
    with open_engine(tmp_path, [old], rollback_after=0) as engine:
        reloads = []
        monkeypatch.setattr(View, "replace", lambda view, fold: reloads.append(fold))
        engine.send(old, "o", Note())
        engine.compact()
        looked_at = engine._ledger._first_seq_at
        eventually(lambda: engine._ledger._first_seq_at != looked_at)
        assert not reloads


def test_a_saved_state_from_before_a_rollback_does_not_outlive_old_codes_compaction(tmp_path):
    with open_engine(tmp_path, [old]) as engine:
        engine.send(old, "o", Note(), cause="." * 200)  # With the next, more than is kept.
        assert engine._call(Request(lambda batch: batch.store.compaction_point(0))) == 1
    with open_engine(tmp_path, [new]) as engine:
        engine.send(new, "o", Note())
        assert engine._in_trio(engine._runtime.upkeep.save)
    with open_engine(tmp_path, [old], rollback_after=0) as engine:
        assert engine.compact(keep_bytes=450) == 2
    with open_engine(tmp_path, [new]) as engine:
        acknowledged = engine.send(new, "o", Note()).state
        engine.compact()
    with open_engine(tmp_path, [new]) as engine:
        assert engine.state(new, "o") == acknowledged == Order(notes=21)
