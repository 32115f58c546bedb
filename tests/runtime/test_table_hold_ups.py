"""A folder's table that another process is suspended in, or deletes."""

import contextlib
import shutil
import signal
import sqlite3

import pytest

from durafold import StorageError
from durafold.blocking import open_engine
from durafold.log.file import waiting, wiping
from tests.runtime.tickets import Open, address, opened, openings, saved, ticket
from tests.support.programs import eventually, hear, program

HOLDING = """
    import pathlib, signal, sqlite3
    db = sqlite3.connect(next(pathlib.Path(sys.argv[1]).glob("table/*.sqlite")))
    db.execute(sys.argv[2])
    say(db.execute("SELECT count(*) FROM table_states").fetchall())
    time.sleep(600)
"""


def has(folder, text):
    """In the log. Closing a descriptor of the table's files would drop this process's locks."""
    return any(text.encode() in it.read_bytes() for it in folder.glob("log/*.log"))


@contextlib.contextmanager
def holding(folder, begin):
    with program(HOLDING, folder, begin) as other:
        assert hear(other)
        other.send_signal(signal.SIGSTOP)
        yield other


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE"], ids=["reader", "writer"])
def test_an_erasure_names_a_suspended_process_and_closing_does_not_wait(tmp_path, begin, caplog):
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send_all(openings(3))
        saved(engine)
    with holding(tmp_path, begin) as other:
        named = rf"process {other.pid} \(.*stopped\) holds the table"
        with (
            open_engine(tmp_path, [ticket]) as engine,
            pytest.raises(StorageError, match=f"'t2' is gone, .*{named}"),
        ):
            engine.erase(ticket, "t2")
        with open_engine(tmp_path, [ticket]) as engine:
            assert engine.states(ticket) == opened(2)
        assert f"left to the next engine: process {other.pid}" in caplog.text
    with open_engine(tmp_path, [ticket]):
        eventually(lambda: not (tmp_path / "log/erasing").exists())
    assert not has(tmp_path, address(2))


def test_a_search_goes_past_a_suspended_writer_and_warns_once(tmp_path, caplog):
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send(ticket, "t0", Open())
        saved(engine)
        engine.send_all(openings(300))
        with holding(tmp_path, "BEGIN IMMEDIATE") as other:
            for _ in range(2):
                assert engine.find(ticket, limit=500).states == opened(300)
    assert caplog.text.count(f"searches are slower, since process {other.pid} ") == 1


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("how", ["a missing file", "an error of SQLite's"])
def test_an_erasure_outlasts_the_deletion_of_the_table(tmp_path, monkeypatch, step, how):
    def delete_first(*arguments):
        calls.append(arguments)
        if len(calls) == step:
            shutil.rmtree(tmp_path / "table")
            if how != "a missing file":
                error = sqlite3.OperationalError("disk I/O error")
                error.sqlite_errorcode = sqlite3.SQLITE_IOERR
                raise error
        waiting.patiently(*arguments)

    calls = []
    monkeypatch.setattr(wiping, "patiently", delete_first)
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send_all(openings(3))
        assert engine.erase(ticket, "t2") and len(calls) > step
        assert engine.states(ticket) == opened(2) and not has(tmp_path, address(2))
