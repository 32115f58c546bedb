"""What the views say of stranded instances and of revisions, on both stores."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import Raw

from durafold.blocking import open_engine
from durafold.log.entry import Entry
from durafold.log.reading import open_source, open_store
from durafold.runtime.host import Host
from durafold_projections.history.stored import saved_states
from tests.cli.deploys import (
    app,
    corrected,
    forgetful,
    instances,
    keys_in_flight,
    place,
    plain,
    screened,
    strand,
    thanking,
    worker,
)
from tests.end_to_end.project import SLEEP, Project, kill_all_in
from tests.support import postgres
from tests.support.orders import Note, Place
from tests.support.programs import eventually
from tests.support.viewing import call, objects


def status(log):
    return objects(log, "status")[0]


@pytest.mark.parametrize("kept_in", ["events", "table", "base"])
def test_every_view_names_a_stranded_instance_without_its_code(log, kept_in, monkeypatch):
    if kept_in == "table":
        monkeypatch.setattr(Host, "save_every", 10)
    place(log, plain, "o17")
    strand(log, corrected)
    if kept_in == "base":
        call(log, "compact", *app("corrected"))
    else:  # On a server, each commit writes the table.
        has_table = kept_in == "table" or "://" in str(log)
        assert bool(saved_states(open_source(log), "order")) == has_table
    words = "order o17 is stranded for revision 2: older or newer code began Charge"
    said = call(log, "status").out
    assert words in said and said.startswith("a log without a supervisor, of order\n")
    assert words in call(log, "why", "o17").out and words in call(log, "doctor", status=1).out
    screen = call(log, "top", "--once").out
    assert "1 stranded" in screen and "stranded: older or newer code" in screen
    metrics = call(log, "metrics").out
    assert 'durafold_instances_stranded{machine="order"} 1' in metrics
    assert 'durafold_instance_stranded{machine="order",key="o17",reason="uncertain"} 1' in metrics
    [one] = status(log)["stranded"]
    assert (one["key"], one["reason"], one["in_doubt"]) == ("o17", "uncertain", True)
    assert (
        objects(log, "top")[0]["stranded"] == [one] == [objects(log, "why", "o17")[0]["stranded"]]
    )


@pytest.mark.thorough
def test_what_later_code_wrote_in_a_supervisors_log_is_named(tmp_path):
    project, words = Project(tmp_path), "process web is stranded"
    try:
        project.up(web={"command": SLEEP})
        assert status(project.data)["stranded"] == []
        project.run("down")
    finally:
        kill_all_in(tmp_path)
    with contextlib.closing(open_store(project.data)) as store:
        assert store.prepare() and store.try_lock()
        *_, entries = store.cursor(0).chunks()
        last = entries[-1]
        store.append([Entry(last.seq + 1, last.at, "process", "web", "Teleported", Raw(b"{}"))])
    assert words in call(project.data, "status").out
    assert words in call(project.data, "why", "web").out
    assert words in call(project.data, "doctor", status=1).out
    assert "web (unreadable)" in call(project.data, "verify", status=1).out


def test_many_stranded_instances_are_counted_and_json_has_them_all(tmp_path):
    place(tmp_path, plain, *(f"k{it}" for it in range(25)))
    strand(tmp_path, corrected, 25)
    assert "and 15 more stranded" in call(tmp_path, "status").out
    assert len(status(tmp_path)["stranded"]) == 25
    assert call(tmp_path, "metrics").out.count("\ndurafold_instance_stranded{") == 20
    assert "25 instances are in doubt, of which 20" in call(tmp_path, "settle", "order").out


def test_why_explains_what_the_app_cannot_read_or_match(log):
    place(log, plain, "a")
    assert "stranded for this code: pending fails" in call(log, "why", "a", *app("failing")).out
    assert "may be the same work" in call(log, "why", "a", *app("corrected")).out
    with open_engine(log, [plain]) as engine:
        engine.send(plain, "a", Note())
        engine.send(plain, "a", Note())
    said = call(log, "why", "a", *app("forgetful")).out
    assert "order a is stranded for this code: event 2 (Noted) can't be read" in said
    strand(log, forgetful)
    assert "stranded for revision 2" in call(log, "why", "a", *app("forgetful")).out
    with worker(log, plain):
        eventually(lambda: not status(log)["stranded"])
    said = call(log, "why", "a", "-n", 9).out
    assert "it was stranded for revision 2" in said and "it was freed" in said
    assert call(log, "diff", 3, 4, *app("plain")).out.count("stranded for revision 2") == 1
    assert "  freed" in call(log, "diff", 4, *app("plain")).out


def test_a_wait_for_the_first_new_worker_and_the_open_revisions_are_shown(log):
    with worker(log, plain), open_engine(log, [screened]) as web:
        web.send(screened, "a", Place())
        words = "has 1 effect waiting for revision 2, which has charge of it"
        both = "order has 2 revisions open: 1 (with handlers), 2 (no handlers)"
        for said in (call(log, "status").out, call(log, "doctor").out):
            assert f"order a {words}" in said and both in said
        assert f"It {words}" in call(log, "why", "a").out
        assert words not in call(log, "why", "a", "--at", 1).out
        assert 'durafold_instances_waiting{machine="order"} 1' in call(log, "metrics").out
        with worker(log, screened):
            assert status(log)["waiting"] == []
    assert status(log)["revisions"] == [] and "revisions open" not in call(log, "status").out


def test_an_effect_that_a_rollback_leaves_for_newer_code_is_shown(log):
    place(log, plain)
    place(log, thanking, "a")
    with worker(log, plain):
        eventually(lambda: instances(log)["a"].revision == 1)
        assert [it["reason"] for it in status(log)["waiting"]] == ["left", "perhaps_left"]
    assert "order a has 1 effect left for revision 2: the older" in call(log, "status").out
    assert "It has 1 effect left for revision 2" in call(log, "why", "a").out


def test_a_withdrawn_effect_is_told_from_a_finished_one(log):
    place(log, plain, "a")
    keys = keys_in_flight(log, "a")
    with worker(log, screened):
        eventually(lambda: instances(log)["a"].extra)
    assert "(revision 2 withdraws 1 effect)  -> Screen" in call(log, "tail").out
    last = objects(log, "tail")[-1]
    assert (last["withdrawn"], last["closed"], last["revision"]) == (keys, [], 2)
    for verb in ("replay", "replay --step", "diff 1"):
        said = call(log, *verb.split(), *app("screened")).out
        assert 'withdrawn: Charge total=100 memo="diner"' in said and "no longer" not in said
    said = call(log, "why", "a").out
    assert "revision 2 has charge of it; withdrawn: Charge; made pending: Screen" in said
    assert "with the key kept: Charge" in said


def test_the_verbs_that_only_read_do_without_trio(tmp_path):
    place(tmp_path, plain, "a")
    strand(tmp_path, corrected)
    verbs = [["status"], ["settle", "order"], ["why", "a"], ["metrics"], ["doctor"], ["top"]]
    program = f"""
import sys
from durafold_projections.cli.main import durafold
for verb in {verbs!r}:
    durafold.main([*verb, "--data-dir", sys.argv[1]], standalone_mode=False)
assert "trio" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)


def two_revisions(log):
    place(log, plain, "a")
    place(log, thanking, "b")


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("harm", ["damaged", "missing", "stale"])
def test_repair_puts_placeholders_in_the_place_of_lost_revisions(tmp_path, harm, compacted):
    path = Path(tmp_path, "log/revisions")
    place(tmp_path, plain)
    stale = path.read_bytes()
    two_revisions(tmp_path)
    if compacted:
        call(tmp_path, "compact", *app("thanking"))
    keys, harmed = keys_in_flight(tmp_path, "b"), stale if harm == "stale" else b"garbage\n"
    path.unlink() if harm == "missing" else path.write_bytes(harmed)
    assert objects(tmp_path, "verify", status=3)[0]["damage"]["file"] == str(path)
    assert "log/revisions" in call(tmp_path, "doctor", status=3).out
    [plan] = objects(tmp_path, "repair", "--dry-run")
    lost = [it["revision"] for it in plan["lost_revisions"]]
    assert lost == ([2] if harm == "stale" else [1, 2]) and plan["dropped_bytes"] == []
    call(tmp_path, "verify", status=3)
    said = call(tmp_path, "repair").out
    assert "kept every event, up to 2" in said and "first defaults are lost" in said
    if harm != "missing":
        assert (tmp_path / "before-repair-1/revisions").read_bytes() == harmed
    call(tmp_path, "verify")
    assert "not damaged" in call(tmp_path, "repair").out
    with worker(tmp_path, thanking, calls := {}):
        eventually(lambda: len(calls) == 4)
    assert {key for (order, _), key in calls.items() if order == "b"} == set(keys)


def test_repair_counts_only_the_revisions_that_the_kept_events_name(tmp_path):
    two_revisions(tmp_path)
    (tmp_path / "log/revisions").write_bytes(b"")
    segment = tmp_path / "log/00000001.log"
    segment.write_bytes(segment.read_bytes().replace(b'"key":"b"', b'"key":"c"'))
    [done] = objects(tmp_path, "repair")
    assert done["last_kept_seq"] == 1
    assert done["lost_revisions"] == [{"machine": "order", "revision": 1}]
    assert "ok: 1 event" in call(tmp_path, "verify").out


def test_revisions_that_a_database_has_lost_are_damage():
    server, schema = postgres.shared(), postgres.fresh_schema()
    two_revisions(url := server.url(schema=schema))
    server.sql(f"DELETE FROM {schema}.revisions")
    assert "events name revision 2 of order" in call(url, "verify", status=3).err
    assert "events name revision 2 of order" in call(url, "doctor", status=3).out
