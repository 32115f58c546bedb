"""`verify --app` as a dry run of a deploy, on both stores."""

import contextlib

from durafold import Machine
from durafold.blocking import open_engine
from durafold.log.reading import open_source, open_store
from durafold.runtime.host import Host
from tests.cli import deploys
from tests.cli.deploys import app, instances, keys_in_flight, place, plain, thanking, worker
from tests.support import orders
from tests.support.machines import journal, write
from tests.support.orders import Finish, Note, Order
from tests.support.programs import eventually
from tests.support.viewing import call, objects


def outlook(log, *arguments, status=0):
    [report] = objects(log, "verify", *arguments, status=status)
    assert report["ok"] == (status == 0) == ("error" not in report)
    [found] = report["machines"]
    return found


def fates(found):
    listed = {
        fate: [it["effect"] for it in some["first"]] for fate, some in found["effects"].items()
    }
    return {fate: names for fate, names in listed.items() if names}


def test_it_tells_the_fate_of_each_effect_beside_a_live_engine_and_changes_nothing(log):
    place(log, plain, "a")
    with worker(log, plain):
        before = objects(log, "tail")
        assert fates(outlook(log, *app("plain"))) == {"kept": ["Charge"]}
        assert fates(outlook(log, *app("thanking"))) == {"kept": ["Charge"], "opened": ["Thank"]}
        found = outlook(log, *app("screened"))
        assert fates(found) == {"withdrawn": ["Charge"], "opened": ["Screen"]}
        assert (found["revision"], found["known"]) == (2, False)
        [withdrawn] = found["effects"]["withdrawn"]["first"]
        assert [withdrawn["idempotency_key"]] == keys_in_flight(log, "a")
        assert fates(outlook(log, *app("corrected"), status=1)) == {"stranded": ["Charge"]}
        said = call(log, "verify", *app("screened")).out
        assert '1 effect would be withdrawn:\n    a: Charge total=100 memo="diner"' in said
        assert "does the work of a withdrawn one, that work may be done twice" in said
        assert "done twice" not in call(log, "verify", *app("thanking")).out
        assert objects(log, "tail") == before
        assert len(open_source(log).read_revisions().revisions) == 1


def test_it_names_an_instance_whose_pending_raises(log):
    place(log, plain, "a")
    said = call(log, "verify", *app("failing"), status=1)
    assert "a (failing): pending fails on its state, with KeyError: 100" in said.out
    assert "1 instance of order would be stranded" in said.err and "ok" not in said.out


def test_it_counts_all_that_cannot_be_read_and_lists_a_bounded_part(log):
    keys = [f"k{it}" for it in range(15)]
    place(log, plain, *keys, "sound")
    with open_engine(log, [plain]) as engine:
        for key in keys:
            engine.send(plain, key, Note())
        engine.send(plain, "k3", Finish("Charge"))  # Behind an event that can't be read.
    found = outlook(log, *app("forgetful"), status=1)
    kinds = {it["type"]: it["events"] for it in found["unreadable"]["first"]}
    assert kinds == {"Noted": 15, "Finished": 1}
    assert (found["stranded"]["count"], len(found["stranded"]["first"])) == (15, 10)
    assert found["effects"]["kept"]["count"] == 1
    assert "    and 13 more" in call(log, "verify", *app("forgetful"), "-n", 2, status=1).out


def test_a_rollback_that_would_leave_an_effect_waiting_fails(log):
    place(log, plain, "old")
    place(log, thanking, "new")
    found = outlook(log, *app("plain"), status=1)
    assert fates(found) == {"kept": ["Charge", "Charge"], "left": ["Thank"]} and found["known"]


def test_a_withdrawn_effect_would_come_back_with_its_key(log):
    place(log, plain, "a")
    [key] = keys_in_flight(log, "a")
    with worker(log, deploys.screened) as engine:
        eventually(lambda: instances(log)["a"].extra)
        engine.send(deploys.screened, "a", Note())
    [back] = outlook(log, *app("plain"), status=1)["effects"]["back"]["first"]
    assert back["idempotency_key"] == key


def test_states_are_compared_with_the_old_code_or_said_to_be_unknown(log):
    place(log, plain, "noted", "quiet")
    with open_engine(log, [plain]) as engine:
        engine.send(plain, "noted", Note())
    with contextlib.closing(open_store(log)) as store:
        store.database.discard()  # On a server, each commit writes it.
    assert "whether states would change can't be told" in call(log, "verify", *app("doubling")).out
    assert outlook(log, *app("doubling"))["states"]["unknown"] == 2
    states = outlook(log, *app("doubling"), *app("plain", "--against"))["states"]
    change = {"key": "noted", "changes": [{"field": "notes", "before": 1, "after": 2}]}
    assert (states["changed"]["first"], states["same"], states["unknown"]) == ([change], 1, 0)
    assert "nothing to compare" in call(log, "verify", *app("plain", "--against"), status=2).err


def test_states_are_compared_with_the_table(log, monkeypatch):
    place(log, plain, "noted", "quiet", "later")
    with monkeypatch.context() as patch:
        patch.setattr(Host, "save_every", 10)
        with open_engine(log, [plain]) as engine:
            engine.send(plain, "noted", Note())
    with open_engine(log, [plain]) as engine:
        engine.send(plain, "later", Note())
    said = call(log, "verify", *app("doubling")).out
    assert "1 state would stay the same" in said
    if "://" in log:  # On a server, the table is never behind.
        assert "2 states would change, going by the table at event 5:\n    noted: notes: 1" in said
        assert "can't be told" not in said
    else:
        assert "1 state would change, going by the table at event 4:\n" in said
        assert "\n    noted: notes: 1 -> 2" in said
        assert "whether 1 state would change can't be told" in said


def test_states_in_a_base_stay_as_they_are(log):
    place(log, plain, "a")
    with open_engine(log, [plain]) as engine:
        engine.send(plain, "a", Note())
        engine.compact()
    states = outlook(log, *app("doubling"))["states"]
    assert (states["against"], states["same"], states["changed"]["count"]) == ("base", 1, 0)


def test_a_machine_that_the_app_lacks_fails_unless_it_is_excused(log):
    with open_engine(log, [plain, journal]) as engine:
        engine.send(journal, "k", write("one"))
    said = call(log, "verify", *app("plain"), status=1)
    assert "--app lacks journal, which has 1 instance and 0 effects in flight" in said.out
    assert "give --without MACHINE" in said.err
    assert "ok: 1 event" in call(log, "verify", *app("plain"), "--without", "journal").out
    assert "for want of --app: journal" in call(log, "verify").out


def _is_free(state):
    return not state.total


strict = Machine("order", Order, orders.decide, orders.evolve, plain.pending, invariants=[_is_free])


def test_every_instance_that_breaks_an_invariant_is_named(log):
    place(log, plain, "a", "b")
    found = outlook(log, "--app", f"{__name__}:strict", status=1)
    assert [it["key"] for it in found["broken"]["first"]] == ["a", "b"]
