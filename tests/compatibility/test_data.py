"""What a release stored opens, whole, in every later one. No recording is ever made again."""

import contextlib
import json
import re
import sqlite3

import msgspec
import pytest

from durafold import replace
from durafold.blocking import open_engine
from durafold.log.reading import open_source, read_log
from durafold.log.restore import from_base
from durafold.projections import InFile, InSQLite, project
from durafold.runtime.commit import matching
from durafold.supervisor.output.model import Output
from durafold.supervisor.process import specs
from tests.compatibility import kettle, tours
from tests.compatibility.recordings import (
    BY_NAME,
    MACHINES,
    contents,
    copy_of,
    events_in,
    expected_of,
    recordings,
    steps_in,
)
from tests.compatibility.surface import STORED
from tests.end_to_end.project import kill_all_in
from tests.support.invoking import invoke


def each(kind):
    found = recordings(kind)
    return pytest.mark.parametrize("recording", found, ids=lambda it: f"{it.parent.name}-{it.name}")


def upcast(machine, version, state):
    """A recorded state, also with the defaults of any fields that were added since."""
    return BY_NAME[machine]._codec.decode_state(version, msgspec.json.encode(state))


def as_recorded(state):
    """Without `opened_at`, which no recording has, and which recorded events now fill."""
    return replace(state, opened_at=0.0) if isinstance(state, Output) else state


def as_of_today(expected):
    return {
        (name, key): (it["version"], upcast(name, table["state_version"], it["state"]))
        for name, table in expected["machines"].items()
        for key, it in table["instances"].items()
    }


def assert_whole(data, recording, **options):
    fold, expected = read_log(data, MACHINES, **options), expected_of(recording)
    found = {
        (machine.name, key): (fold.table(machine).instances[key].version, as_recorded(state))
        for machine in MACHINES
        for key, state in fold.states(machine).items()
    }
    assert found == as_of_today(expected)
    pending = contents(fold)["pending"]
    assert len(pending) == len(expected["pending"]) > 0
    for now, then in zip(pending, expected["pending"], strict=True):
        assert now.items() >= then.items()
    assert fold.seq == expected["last_seq"]


def test_every_released_event_type_is_in_some_recorded_folder():
    released = set(re.findall(r"(?m)^(\S+) event (\S+) v\d+$", "\n".join(STORED.read())))
    assert len(released) > 100
    missing = released.difference(*(events_in(it / "data") for it in recordings()))
    assert not missing, "record one more: python -m tests.compatibility.recorder NAME"


@each("*")
@pytest.mark.parametrize("use_table", [True, False], ids=["table", "events"])
def test_a_recorded_folder_opens_to_the_recorded_states(tmp_path, recording, use_table):
    data = copy_of(recording, tmp_path) / "data"
    assert list(data.glob("snapshots/*")) and open_source(data).base()
    assert_whole(data, recording, use_table=use_table)


@each("every-event")
def test_each_type_of_event_leads_to_the_recorded_state(tmp_path, recording):
    """A log may end at any event, and later ones hide what many of them did."""
    data = copy_of(recording, tmp_path) / "data"
    found = {entry.seq: (entry, after) for entry, _, after in steps_in(data)}
    recorded = list(map(json.loads, (recording / "steps.jsonl").read_text().splitlines()))
    for step in recorded:
        entry, state = found[step["seq"]]
        then = upcast(entry.machine, step["state_version"], step["state"])
        assert as_recorded(state) == then, entry
        if entry.type == "LogSessionOpened":
            assert state.opened_at == then.sessions[-1].started_at > 0
    assert len(recorded) >= len(events_in(data))


@each("*")
def test_a_recorded_export_and_a_new_one_import_to_the_recorded_states(tmp_path, recording):
    copy = copy_of(recording, tmp_path)
    invoke("export", tmp_path / "new.jsonl", "--data-dir", copy / "data")
    for export in (copy / "export.jsonl", tmp_path / "new.jsonl"):
        invoke("import", export, "--data-dir", tmp_path / export.stem)
        assert_whole(tmp_path / export.stem, recording)


@each("*")
def test_after_any_recorded_command_each_effect_in_flight_keeps_its_key(tmp_path, recording):
    """Or an upgrade at that moment would strand it."""
    source, kept = open_source(copy_of(recording, tmp_path) / "data"), set()
    fold = from_base(source.base(), MACHINES)
    entries = [entry for chunk in source.reader(fold.seq).chunks() for entry in chunk]
    for entry, following in zip(entries, [*entries[1:], None], strict=True):
        fold.apply([entry])
        if not (following and following.continues(entry)):
            code = matching.Code(BY_NAME[entry.machine], fold.lineage, 2)
            instance = fold.tables[entry.machine].instances[entry.key]
            keys = set(matching.assess(code, entry.key, instance, {}).keys.values())
            assert keys == set(instance.owed or ()), entry
            kept |= keys
    assert len(kept) > 20


@each("every-event")
def test_an_engine_remembers_recorded_command_ids_and_appends(tmp_path, recording):
    with open_engine(copy_of(recording, tmp_path) / "data", MACHINES) as engine:
        first = engine.send(kettle.kettle, "tea", kettle.Want(1), command_id="first")
        idle = engine.send(kettle.kettle, "tea", kettle.Want(1), command_id="idle")
        assert (first.duplicate, first.events) == (True, (kettle.Wanted(80),))
        assert (idle.duplicate, idle.events) == (True, ())
        assert engine.send(kettle.kettle, "tea", kettle.Want(1)).state == kettle.Kettle(1)
        assert engine.seq == expected_of(recording)["last_seq"] + 1


@each("every-event")
def test_recorded_projections_resume_without_folding_again(tmp_path, recording):
    copy, seen = copy_of(recording, tmp_path), []
    counts = project(kettle.counting(seen), copy / "data", InFile(copy / "counts.json"))
    with contextlib.closing(sqlite3.connect(copy / "seqs.sqlite")) as db:
        project(kettle.listing(seen), copy / "data", InSQLite(db, reset=kettle.RESET))
        assert db.execute("SELECT count(*) FROM seqs").fetchone() == (counts["tea"],)
    assert (counts, seen) == (expected_of(recording)["counts"], [])


@each("supervisor")
def test_recorded_output_reads_with_its_times(tmp_path, recording):
    data = copy_of(recording, tmp_path) / "data"
    for name, lines in expected_of(recording)["output"].items():
        found = invoke("logs", name, "--json", "--data-dir", data).out.splitlines()
        assert len(found) == len(lines) > 2
        for now, then in zip(found, lines, strict=True):
            assert json.loads(now).items() >= then.items()


@each("supervisor")
def test_recorded_launch_specs_load_and_keep_their_digests(tmp_path, monkeypatch, recording):
    """A new digest would restart every process at the first `up` after an upgrade."""
    monkeypatch.chdir(copy_of(recording, tmp_path) / "data")
    digests, key = expected_of(recording)["specs"], specs.read_key(".")
    assert [specs.digest_of(specs.load(it), key) for it in digests] == digests != []


@each("supervisor")
def test_a_supervisor_starts_on_a_recorded_folder_and_carries_on(tmp_path, monkeypatch, recording):
    """The pids in the log belong to another boot or another folder, so none is touched."""
    monkeypatch.chdir(copy_of(recording, tmp_path))
    before = as_of_today(expected_of(recording))
    try:
        invoke("up", "-d")
        invoke("wait", "greeter", "worker")
        status = invoke("status", "--json").json
        written = invoke("job", "files.read", "run.json", *tours.SCOPE, "--json").json
        invoke("down")
    finally:
        kill_all_in(tmp_path)
    rows = {it["name"]: it for it in status["processes"]}
    assert rows["greeter"]["generation"] > before["process", "greeter"][1].generation
    assert {it["id"] for it in status["releases"]} >= {"v1", "v2"}
    assert (written["version"], json.loads(written["content"])["version"]) == (1, 1)
    exits = invoke("tail", "--json", "--key", "cued", "--type", "ProcessExited").out.splitlines()
    assert json.loads(exits[0])["data"]["code"] == 7, "only the guardian's receipt knew that"
    assert invoke("logs", "cued", "--raw").out == "last words\n"
    invoke("verify")
