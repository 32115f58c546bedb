"""What a program learns from a log without an engine: stranded instances, and projections."""

import json
from types import SimpleNamespace

import pytest

from durafold import Machine, Send, UsageError
from durafold.blocking import open_engine
from durafold.log.projections import keepers
from durafold.log.reading import read_log
from durafold.projections import InFile, InSQLite, Projection, project
from tests.log.obstacles import locked
from tests.support.machines import Journal, Written, decide_journal, diary, journal, write


def evolve_but_not_poison(state, event: Written):
    if event.line == "poison":
        raise ValueError(event.line)
    return Journal((*state.lines, event.line))


def picky(machine):
    return Machine(machine.name, Journal, decide_journal, evolve_but_not_poison)


def test_a_reader_lists_the_instances_that_its_code_cannot_fold_by_machine_and_key(tmp_path):
    with open_engine(tmp_path, [journal, diary]) as engine:
        poisoned = [(journal, "z"), (journal, "a"), (diary, "d")]
        engine.send_all([Send(machine, key, write("poison")) for machine, key in poisoned])
        engine.send(journal, "sound", write("a"))
    fold = read_log(tmp_path, machines := [picky(journal), picky(diary)], strands=True)
    found = [(it.machine, it.key, it.reason) for it in fold.stranded()]
    assert found == [
        ("journal", "a", "failing"),
        ("journal", "z", "failing"),
        ("diary", "d", "failing"),
    ]
    assert [it.key for it in fold.stranded("diary")] == ["d"]
    assert fold.states(machines[0]) == {"sound": Journal(("a",))}


def test_a_projection_writes_its_file_only_once_another_run_has_let_go_of_it(tmp_path, monkeypatch):
    with open_engine(tmp_path / "data", [journal]) as engine:
        engine.send(journal, "k", write("a", "b"))
    counting = Projection("count", int, lambda count, record: count + 1, [journal])
    path, seen = tmp_path / "count.json", []
    (tmp_path / "count.json.lock").touch()
    with locked(tmp_path / "count.json.lock") as release:

        def pause(seconds):
            seen.append(path.exists())
            release()

        monkeypatch.setattr(keepers, "time", SimpleNamespace(sleep=pause))
        assert project(counting, tmp_path / "data", InFile(path)) == 2
    assert seen == [False] and json.loads(path.read_text())["result"] == 2


def test_a_path_in_place_of_a_connection_to_sqlite_is_refused_and_creates_no_file(tmp_path):
    with pytest.raises(UsageError, match=r"takes a sqlite3\.Connection"):
        InSQLite(str(tmp_path / "loans.db"), reset="")
    assert not list(tmp_path.iterdir())
