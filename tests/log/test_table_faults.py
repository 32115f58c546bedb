"""The table of instances in a folder, when SQLite refuses or its rows are wrong."""

import contextlib
import shutil
import sqlite3

import pytest

from durafold import DiskFull, Send, StorageError
from durafold.blocking import open_engine
from durafold.log.file import table
from durafold.log.file.disk import Disk
from durafold.log.reading import read_log
from durafold.log.table import rows
from durafold.log.table.database import TableDamaged, TableLost
from tests.log.obstacles import locked
from tests.log.test_table_files import Card, Fill, card
from tests.privacy.looking import save_table

COUNT = ("SELECT CAST(count(*) AS text) FROM table_names",)
CARDS = {"a": Card("Ann", "Oslo"), "b": Card("Bob", "Rome")}


def insert(name):
    return ("INSERT INTO table_names VALUES ($1)", name)


def database_in(root, disk=None):
    return contextlib.closing(table.FolderDatabase(disk or Disk(), f"{root}/table"))


@pytest.fixture
def database(tmp_path):
    with database_in(tmp_path) as it:
        it.prepare(0)
        it.write([insert("kept")])
        yield it


def edit(root, script):
    """Of the table, as with the `sqlite3` shell."""
    with contextlib.closing(sqlite3.connect(next(root.glob("table/*.sqlite")))) as connection:
        connection.create_function("miscounted", 1, miscounted)
        connection.executescript(script)


def miscounted(data):
    [row] = rows.unseal_facts(data.encode())
    row.version += 1
    return rows.seal(row)


def test_a_table_without_room_says_that_the_disk_is_full_and_keeps_its_rows(database):
    database.read(("PRAGMA max_page_count = 1",))
    with pytest.raises(DiskFull, match="the disk is full"):
        database.write([insert("small"), insert("x" * 100_000)])
    assert database.read(COUNT) == [b"1"]


def test_a_table_that_cannot_be_written_is_not_taken_for_damaged(database):
    database.read(("PRAGMA query_only = ON",))
    with pytest.raises(StorageError, match=r"can't use the table .* readonly") as caught:
        database.write([insert("refused")])
    assert not isinstance(caught.value, TableLost) and database.read(COUNT) == [b"1"]


def test_a_table_does_not_bring_back_a_data_folder_that_was_deleted(tmp_path):
    with database_in(tmp_path / "gone") as database, pytest.raises(TableLost, match="was deleted"):
        database.prepare(0)
    assert not (tmp_path / "gone").exists()


def test_no_table_is_made_beside_that_of_a_process_which_is_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "PATIENCE_SECONDS", -1)
    (tmp_path / "table").mkdir()
    (tmp_path / "table/draft").write_text("theirs")
    with (
        database_in(tmp_path) as database,
        locked(tmp_path / "table"),
        pytest.raises(StorageError, match="another process is making a table"),
    ):
        database.prepare(0)
    assert [it.read_text() for it in tmp_path.glob("table/*")] == ["theirs"]


def test_an_index_that_lacks_rows_is_found_but_in_a_large_table_only_on_request(
    tmp_path, monkeypatch
):
    with database_in(tmp_path) as database:
        database.prepare(0)
        database.write([("INSERT INTO table_spans VALUES (1, 'k', 0, '')",)])
    edit(
        tmp_path,
        "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = replace(sql, '> 0', '>= 0') "
        "WHERE name = 'table_by_stretch'",
    )
    with database_in(tmp_path) as database:
        with pytest.raises(TableDamaged, match="integrity check"):
            database.check(thoroughly=False)
        monkeypatch.setattr(table, "_SMALL_BYTES", 0)
        database.check(thoroughly=False)
        with pytest.raises(TableDamaged, match="integrity check"):
            database.check(thoroughly=True)


def test_a_wipe_does_not_vouch_for_a_table_that_took_the_place_of_the_wiped_one(tmp_path):
    def replace_it(folder):
        shutil.rmtree(folder)
        with database_in(tmp_path) as other:
            other.prepare(0)

    with database_in(tmp_path, disk := Disk()) as database:
        database.prepare(0)
        disk.sync_folder = replace_it
        with pytest.raises(TableLost, match="was replaced"):
            database.wipe()


@pytest.fixture
def cards(tmp_path):
    with open_engine(tmp_path, [card]) as engine:
        for key, it in CARDS.items():
            engine.send(card, key, Fill((it.name, it.town, "")), command_id="first")
    save_table(tmp_path, [card])
    return tmp_path


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE table_instances SET data = miscounted(data) WHERE key = 'a'",
        "UPDATE table_instances SET data = char(30) || data WHERE key = 'a'",
        "DELETE FROM table_instances WHERE key = 'a'",
    ],
    ids=["counts an event too many", "starts with a separator", "lost"],
)
def test_states_come_from_the_log_when_the_row_of_an_instance_is_wrong(cards, damage):
    edit(cards, damage)
    assert read_log(cards, [card]).states(card) == CARDS
    with open_engine(cards, [card]) as engine:
        assert engine.states(card) == CARDS
        assert engine.send(card, "a", Fill(("Ann", "Bern", ""))).version == 2


def test_a_search_gives_no_instance_that_only_a_wrong_index_has_in_that_place(cards):
    edit(
        cards,
        "UPDATE table_states SET f1 = (SELECT f1 FROM table_states WHERE key = 'b') "
        "WHERE key = 'a'",
    )
    with open_engine(cards, [card]) as engine:
        assert engine.find(card, where={"town": "Rome"}).states == {"b": CARDS["b"]}
        assert engine.find(card, where={"town": "Oslo"}).states == {"a": CARDS["a"]}


@pytest.mark.parametrize("change", ["name = name || '0'", "at = 'noon'"])
def test_a_command_is_not_run_twice_because_its_receipt_is_damaged(cards, change):
    edit(cards, f"UPDATE table_receipts SET {change} WHERE name <> ''")
    with open_engine(cards, [card]) as engine:
        assert engine.send(card, "a", Fill(("Ann", "Oslo", "")), command_id="first").duplicate


def test_an_instance_larger_than_the_cache_is_read_and_changed_among_small_ones(tmp_path):
    large = Card("Ann", "Oslo", "x" * 900_000)
    with open_engine(tmp_path, [card]) as engine:
        engine.send(card, "large", Fill((large.name, large.town, large.text)))
    save_table(tmp_path, [card])
    with open_engine(tmp_path, [card], cache_bytes=1 << 20) as engine:
        assert engine.state(card, "large") == large
        engine.send_all([Send(card, f"k{n}", Fill(("", "", "y" * 9000))) for n in range(300)])
        assert engine.find(card, where={"town": "Oslo"}).states == {"large": large}
        assert engine.send(card, "large", Fill(("Ann", "Bern", ""))).version == 2
