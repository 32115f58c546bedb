import contextlib
import shutil
import sqlite3
import threading

import pytest

from durafold import (
    DefinitionError,
    HistoryCompacted,
    LockTimeout,
    Refused,
    StorageError,
    UsageError,
)
from durafold.blocking import open_engine
from durafold.core.errors import Unreachable
from durafold.log.postgres.source import PostgresSource
from durafold.log.projections import projecting
from durafold.log.reading import open_source
from durafold.projections import InFile, InSQLite, Projection, ProjectionFailed, follow, project
from tests.projections.examples import RESET, collect, insert, lines, seeded, table
from tests.support import postgres
from tests.support.following import followed
from tests.support.machines import Want, Written, journal, task, write
from tests.support.postgres import relay  # noqa: F401
from tests.support.programs import contents, hear, program
from tests.support.viewing import anywhere, record  # noqa: F401


def append(location, *words, compact=False):
    with open_engine(location, [journal, task]) as engine:
        for word in words:
            engine.send(journal, "k", write(word))
        if compact:
            engine.compact()
    return location


@pytest.fixture
def data(tmp_path):
    return append(tmp_path / "data", "one", "two")


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "lines.db", timeout=0)) as connection:
        yield connection


def rows(db):
    return [line for (line,) in db.execute("SELECT line FROM lines")]


def spy(seen, **options):
    def fold(result, record):
        seen.append(record.seq)
        return collect(result, record)

    return Projection("lines", list[str], fold, [journal], **options)


def test_a_projection_folds_the_decoded_events_of_its_machines(anywhere):  # noqa: F811
    with open_engine(append(anywhere, "one", "two"), [journal, task]) as engine:
        engine.send(task, "t", Want())
    assert project(lines, anywhere) == ["one", "two"]
    assert [project(lines, anywhere, until=seq) for seq in (0, 1)] == [[], ["one"]]
    everything = Projection("all", list, lambda seen, it: [*seen, (it.type, it.event, it.data)])
    assert project(everything, anywhere)[-1] == ("Wanted", None, {"name": "it"})


def test_a_kept_projection_resumes_after_its_last_event(anywhere, tmp_path):  # noqa: F811
    seen, path = [], tmp_path / "new/lines.json"
    assert project(spy(seen), append(anywhere, "one", "two"), InFile(path)) == ["one", "two"]
    assert project(spy(seen), anywhere, InFile(path)) == ["one", "two"]
    assert project(spy(seen), append(anywhere, "three"), InFile(path)) == ["one", "two", "three"]
    assert seen == [1, 2, 3]


def test_projecting_changes_nothing_in_the_data_folder(data, tmp_path):
    before = contents(data)
    project(lines, data, InFile(tmp_path / "lines.json"))
    assert contents(data) == before


def test_another_version_rebuilds_the_result(data, tmp_path, db):
    project(lines, data, InFile(tmp_path / "kept"))
    total = Projection("lines", int, lambda total, record: total + 1, [journal], version=2)
    assert project(total, data, InFile(tmp_path / "kept")) == 2
    project(table, data, InSQLite(db, reset=RESET))
    db.execute("DELETE FROM lines WHERE seq = 1"), db.commit()
    assert rows(project(table, data, InSQLite(db, reset=RESET))) == ["two"]
    newer = Projection("table", sqlite3.Connection, insert, [journal], version=2)
    assert rows(project(newer, data, InSQLite(db, reset=RESET))) == ["one", "two"]


@pytest.mark.parametrize("since", [(), ("other",), ("other", "more")])
def test_a_restored_backup_rebuilds_the_result(data, tmp_path, since):
    shutil.copytree(data, backup := tmp_path / "backup")
    project(lines, append(data, "lost"), keeper := InFile(tmp_path / "kept"))
    assert project(lines, append(backup, *since), keeper) == ["one", "two", *since]


def test_another_log_rebuilds_the_result(data, tmp_path):
    project(lines, data, keeper := InFile(tmp_path / "kept"))
    assert project(lines, append(tmp_path / "other", "a", "b", "c"), keeper) == ["a", "b", "c"]


def test_compaction_up_to_the_position_does_not_disturb_it(data, tmp_path):
    project(lines, data, keeper := InFile(tmp_path / "kept"))
    append(append(data, compact=True), "three")
    assert project(lines, data, keeper) == ["one", "two", "three"]


def test_compaction_past_the_position_needs_a_seed_and_loses_nothing(data, db):
    project(table, data, InSQLite(db, reset=RESET))
    append(append(data, "three", compact=True), "four")
    with pytest.raises(HistoryCompacted, match=r"'table' needs events before 4.*give it seed="):
        project(table, data, InSQLite(db, reset=RESET))
    assert rows(db) == ["one", "two"] and not db.in_transaction
    assert project(seeded, data) == ["one", "two", "three", "four"]
    assert project(Projection("tasks", list, collect, [task]), data) == []
    with pytest.raises(HistoryCompacted):
        project(seeded, data, until=2)


def test_a_live_projection_gives_each_new_result_until_it_is_stopped(anywhere):  # noqa: F811
    stop = threading.Event()
    with open_engine(append(anywhere, "one"), [journal, task]) as engine:
        results = follow(seeded, anywhere, stop=stop)
        assert next(results) == ["one"]
        engine.send(task, "t", Want())
        engine.send(journal, "k", write("two", "three"))
        assert next(results) == ["one", "two", "three"]
        engine.send(journal, "k", write("four"))
        engine.compact()
        assert next(results) == ["one", "two", "three", "four"]
        threading.Timer(0, stop.set).start()
        assert list(results) == []


def test_two_runs_on_one_table_take_turns_and_an_older_version_gives_way(data, db):
    first, second = (follow(table, data, InSQLite(db, reset=RESET)) for _ in range(2))
    with contextlib.closing(first), contextlib.closing(second):
        next(first), next(second)
        for word, runs in [("three", (first, second)), ("four", (second, first))]:
            append(data, word)
            assert [rows(next(run))[-1] for run in runs] == [word, word]
        assert rows(db) == ["one", "two", "three", "four"]
        newer = Projection("table", sqlite3.Connection, insert, [journal], version=2)
        project(newer, append(data, "five"), InSQLite(db, reset=RESET))
        with pytest.raises(Refused, match="another run has rebuilt projection 'table'"):
            next(first)
    assert rows(db) == ["one", "two", "three", "four", "five"]


KILLED = """
import signal, sqlite3
from durafold.log.projections import projecting
from durafold.projections import *
from tests.projections.examples import *
data, path, kind = sys.argv[1:]
projecting._TRANSACTION_SECONDS = projecting._WORK_PER_COMMIT = 0
fold = {"sqlite": insert, "file": collect}[kind]
def mortal(result, record):
    result = fold(result, record)
    if record.seq == last:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
for last in (1, 700, 701, 1999, 2000):
    if not (child := os.fork()):
        keeper = InSQLite(sqlite3.connect(path), reset=RESET) if kind == "sqlite" else InFile(path)
        project(Projection("lines", list[str], mortal, [journal]), data, keeper)
    say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("kind", ["sqlite", "file"])
def test_after_sigkill_it_resumes_without_skipping_or_repeating(tmp_path, db, kind):
    words = [str(number) for number in range(2000)]
    data = record(tmp_path / "data", [(0, "journal", "k", Written(word)) for word in words])
    with program(KILLED, data, tmp_path / "lines.db", kind) as killed:
        assert [hear(killed) for _ in range(5)] == ["-9"] * 5
    seen = []

    def fold(result, record):
        seen.append(record.seq)
        return (insert if kind == "sqlite" else collect)(result, record)

    keeper = InSQLite(db, reset=RESET) if kind == "sqlite" else InFile(tmp_path / "lines.db")
    result = project(Projection("lines", list[str], fold, [journal]), data, keeper)
    assert (rows(db) if kind == "sqlite" else result) == words
    assert 701 < seen[0] <= 2000, "it is resumed, and not rebuilt"


def test_a_slow_fold_commits_often_and_never_within_a_commit_of_the_log(tmp_path, monkeypatch):
    class Noting(InFile):
        def commit(self, projection, position, result):
            kept.append(len(result))
            super().commit(projection, position, result)

    kept, words = [], [str(number) for number in range(100)]
    for name in ("_TRANSACTION_SECONDS", "_PORTION_SECONDS", "_WORK_PER_COMMIT"):
        monkeypatch.setattr(projecting, name, 0)
    with open_engine(tmp_path / "data", [journal]) as engine:
        for start in range(0, 100, 10):
            engine.send(journal, "k", write(*words[start : start + 10]))
    assert project(lines, tmp_path / "data", Noting(tmp_path / "kept")) == words
    assert kept == [20, 40, 60, 80, 100]


def test_a_fold_that_raises_names_the_event_and_keeps_nothing_of_its_transaction(data, db):
    def fold(db, record):
        insert(db, record)
        return {"three": db}[record.event.line]

    project(table, data, InSQLite(db, reset=RESET))
    failing = Projection("table", sqlite3.Connection, fold, [journal])
    with pytest.raises(ProjectionFailed, match=r"event 4 \(Written\): KeyError: 'four'"):
        project(failing, append(data, "three", "four"), InSQLite(db, reset=RESET))
    assert rows(db) == ["one", "two"]
    assert rows(project(table, data, InSQLite(db, reset=RESET))) == ["one", "two", "three", "four"]


@pytest.mark.parametrize("escape", [lambda db: db.commit(), lambda db: db.executescript("")])
def test_a_fold_cannot_commit_rows_without_their_position(data, db, escape):
    def fold(db, record):
        escape(insert(db, record))
        return db

    project(table, data, InSQLite(db, reset=RESET), until=1)
    with pytest.raises(UsageError, match="leave SQLite's transaction to its keeper"):
        project(
            Projection("table", sqlite3.Connection, fold, [journal]),
            data,
            InSQLite(db, reset=RESET),
        )
    assert rows(db) == ["one"]


def test_sqlite_s_troubles_are_named(data, db, tmp_path):
    with pytest.raises(StorageError, match=r"reset the tables of 'table'.*syntax error"):
        project(table, data, InSQLite(db, reset="CREATE TABEL lines"))
    with contextlib.closing(sqlite3.connect(tmp_path / "lines.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(LockTimeout, match="database is locked"):
            project(table, data, InSQLite(db, reset=RESET))
        with pytest.raises(UsageError, match="is in a transaction"):
            project(table, data, InSQLite(other, reset=RESET))
        assert other.in_transaction


def test_a_file_that_is_not_this_projection_s_is_left_alone(data, tmp_path):
    (path := tmp_path / "notes").write_text("my notes")
    with pytest.raises(UsageError, match="does not hold a projection"):
        project(lines, data, InFile(path))
    assert path.read_text() == "my notes"
    project(lines, data, keeper := InFile(tmp_path / "kept"))
    with pytest.raises(UsageError, match="holds projection 'lines'"):
        project(Projection("other", list[str], collect, [journal]), data, keeper)
    with pytest.raises(UsageError, match="raise its version"):
        project(Projection("lines", list[int], collect, [journal]), data, keeper)
    with pytest.raises(Refused, match="kept at event 2, which is past 1"):
        project(lines, data, keeper, until=1)


def test_a_result_that_would_come_back_changed_is_not_kept(data, tmp_path):
    events = Projection("events", list, lambda result, record: [record.event], [journal])
    with pytest.raises(ProjectionFailed, match=r"list\[0\] holds a Written, which would not come"):
        project(events, data, InFile(tmp_path / "kept"))
    assert not (tmp_path / "kept").exists()


async def later(result, record): ...


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("", list, collect), {}, "can't name a projection"),
        (("x", [], collect), {}, "must be a type"),
        (("x", list, lambda record: record), {}, r"function of \(result, record\)"),
        (("x", list, later), {}, "plain function"),
        (("x", list, collect, journal), {}, "takes a list"),
        (("x", list, collect, ["journal"]), {}, "is not a durafold.Machine"),
        (("x", list, collect), {"version": 0}, "1 or more"),
        (("x", list, collect), {"seed": collect}, r"\(result, key, state\)"),
    ],
)
def test_a_bad_definition_is_refused_at_once(arguments, options, words):
    with pytest.raises(DefinitionError, match=words):
        Projection(*arguments, **options)


def test_a_wrong_call_says_what_to_do(data):
    for error, words, arguments, options in [
        (UsageError, "use InFile", (lines, data, "kept.json"), {}),
        (UsageError, "is not a durafold.projections.Projection", (journal, data), {}),
        (UsageError, "run it with the keeper", (table, data), {}),
        (UsageError, "sequence number", (lines, data), {"until": -1}),
        (Refused, "the log ends at 2", (lines, data), {"until": 3}),
        (ProjectionFailed, "returned None", (Projection("x", list, list.append), data), {}),
    ]:
        with pytest.raises(error, match=words):
            project(*arguments, **options)


def test_a_seed_that_raises_names_the_instance(data):
    broken = Projection("x", list, collect, [journal], seed=lambda result, key, state: 1 / 0)
    with pytest.raises(ProjectionFailed, match="the state of journal 'k': ZeroDivisionError"):
        project(broken, append(data, compact=True))


def test_a_file_that_cannot_be_used_is_named(data, tmp_path):
    (tmp_path / "kept.lock").mkdir()
    for path, words in [(tmp_path, "can't read"), (tmp_path / "kept", "can't write")]:
        with pytest.raises(StorageError, match=f"{words} {path}"):
            project(lines, data, InFile(path))


def test_no_position_is_kept_for_rows_that_a_conflict_rolled_back(data, db):
    def fold(db, record):
        with contextlib.suppress(sqlite3.IntegrityError):
            db.execute("INSERT OR ROLLBACK INTO once VALUES (1)")
        return db

    db.execute("CREATE TABLE once (it UNIQUE)")
    with pytest.raises(StorageError, match="rolled the transaction back"):
        project(Projection("once", sqlite3.Connection, fold), data, InSQLite(db, reset=""))
    assert db.execute("SELECT * FROM once").fetchall() == []


def test_followers_wait_for_a_server_that_is_away(relay, monkeypatch):  # noqa: F811
    schema = postgres.fresh_schema()
    direct, relayed = (postgres.shared().url(it, schema=schema) for it in (None, relay.port))
    results = follow(lines, relayed)
    append(direct, "one")
    chunks = followed(source := open_source(relayed))
    assert (next(results), len(next(chunks))) == (["one"], 1)
    ask = PostgresSource._aside

    def heal_once_it_has_noticed(self, work):
        try:
            return ask(self, work)
        except Unreachable:
            noticed.add(self)
            relay.heal()
            raise

    noticed = set()
    monkeypatch.setattr(PostgresSource, "_aside", heal_once_it_has_noticed)
    append(direct, "two")
    with contextlib.closing(source), contextlib.closing(results), contextlib.closing(chunks):
        relay.cut()
        assert next(results) == ["one", "two"]
        relay.cut()
        assert [entry.seq for entry in next(chunks)] == [2]
    assert len(noticed) == 2
