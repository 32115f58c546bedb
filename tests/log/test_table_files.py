"""The SQLite files in `table/`, on a real disk: what stays in them, and whose they are."""

import contextlib
import os
import pwd
import random
import re
import sqlite3
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from durafold import Command, Event, Machine, Send, State, StorageError
from durafold.blocking import open_engine
from durafold.log.file import wiping
from durafold.log.file.disk import Disk
from durafold.log.file.table import FolderDatabase
from durafold.log.reading import open_source, read_log
from durafold.log.table.database import TableDamaged, TableLost
from tests.privacy.looking import save_table
from tests.privacy.modes import open_to_others
from tests.support.machines import journal, write
from tests.support.programs import contents, hear, program, tell

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root chown")
NOBODY = pwd.getpwnam("nobody").pw_uid


class Card(State):
    name: str = ""
    town: str = ""
    text: str = ""


class Fill(Command):
    card: tuple[str, str, str]


class Filled(Event):
    card: tuple[str, str, str]


def decide(state, command: Fill, ctx):
    return [Filled(command.card)]


def evolve(state, event: Filled):
    return Card(*event.card)


card = Machine("card", Card, decide, evolve, index=("name", "town"))


def marks_in(folder):
    """By another process, since closing a descriptor of a file drops this one's locks on it."""
    code = r"""
        import pathlib, re
        files = b"\n".join(it.read_bytes() for it in pathlib.Path(sys.argv[1]).iterdir())
        say(*{int(it) for it in re.findall(rb"<(\d+)>", files)})
    """
    with program(code, folder) as process:
        return set(map(int, hear(process).split()))


NEIGHBOUR = """
    import select
    from tests.log.test_table_files import *
    chance = random.Random(0)
    with open_engine(sys.argv[1], [card], cache_bytes=1 << 20) as engine:
        say("open")
        while not select.select([sys.stdin], [], [], 0.005)[0]:
            key = f"n{chance.randrange(500)}"
            engine.send(card, key, Fill((key * 9, key, "x" * chance.randrange(9000))))
            engine.find(card, where={"town": key})
    say("closed")
"""


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("WIPING_SEEDS", 1))))
def test_after_an_erasure_no_byte_of_the_table_has_an_erased_value(tmp_path, seed):

    chance, living, erased = random.Random(seed), list(range(600)), set()

    def fill(number):
        mark, sizes = f"<{number}>", (20, 20, chance.choice([10, 60, 60, 1200]))
        fields = (f"{chance.random():.4f}" + mark * chance.randint(1, it) for it in sizes)
        return Send(card, f"k{number}", Fill(tuple(fields)))

    with (
        open_engine(tmp_path, [card], cache_bytes=1 << 20) as engine,
        program(NEIGHBOUR, tmp_path) as neighbour,
    ):
        assert hear(neighbour) == "open"
        for _ in range(2):
            for _ in range(4):
                engine.send_all([fill(it) for it in chance.sample(living, 300)])
                engine.find(card, limit=1)  # It saves the table.
            chance.shuffle(living)
            numbers, living = living[:40], living[40:]
            with ThreadPoolExecutor(len(numbers)) as pool:  # They share their scrubs.
                list(pool.map(lambda it: engine.erase(card, f"k{it}"), numbers))
            erased.update(numbers)
            found = marks_in(tmp_path / "table")
            assert len(found) > 400 and not found & erased
        tell(neighbour)
        assert hear(neighbour) == "closed"
        states = engine.states(card)
    assert not marks_in(tmp_path / "table") & erased
    with contextlib.closing(open_source(tmp_path)) as source:
        source.database.check(thoroughly=True)
    assert read_log(tmp_path, [card], use_table=False).states(card) == states


class Remembering(Disk):
    """Knows what a power cut would leave if SQLite synced nothing."""

    def __init__(self, folder, left_out=None):
        self.folder, self.left_out, self.sites = folder, left_out, set()
        self.synced = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.names = set(self.synced)

    def _counts(self):
        frame = sys._getframe(2)
        self.sites.add(site := (frame.f_code.co_filename, frame.f_lineno))
        return site != self.left_out

    def open(self, path, flags):
        self.last_opened = getattr(self, "last_opened", {}) | {
            (fd := super().open(path, flags)): path
        }
        return fd

    def sync(self, fd):
        if self._counts():
            name = os.path.basename(self.last_opened[fd])
            self.synced[name] = os.pread(fd, 1 << 24, 0)

    def sync_folder(self, path):
        if self._counts():
            self.names = set(os.listdir(path))

    def has(self, text):
        return any(text in self.synced.get(name, b"") for name in self.names)


def wiped(folder, left_out=None):
    """The secret is in the database, in its WAL, and in a table that was replaced."""
    with contextlib.closing(FolderDatabase(Disk(), str(folder))) as database:
        database.prepare(0)
        database.write([("INSERT INTO table_names VALUES ('SECRET')",)])
    with contextlib.closing(FolderDatabase(Disk(), str(folder))) as database:
        database.write([("INSERT INTO table_names VALUES ('SECRET too')",)])
        (folder / "1-old.sqlite-wal").write_text("SECRET")
        disk = database._disk = Remembering(folder, left_out)
        database.write([("DELETE FROM table_names",)])
        with contextlib.closing(sqlite3.connect(next(folder.glob("*.sqlite")))) as other:
            other.execute("SELECT * FROM table_names").fetchall()  # It keeps the WAL in being.
            database.wipe()
    return disk


def test_a_wipe_is_durable_and_needs_each_of_its_fsyncs(tmp_path):
    disk = wiped(tmp_path / "table")
    assert not disk.has(b"SECRET")
    source = "".join(
        Path(wiping.__file__).with_name(it).read_text() for it in ("table.py", "wiping.py")
    )
    assert len(disk.sites) == len(re.findall(r"disk\.sync|install\(", source))
    for number, site in enumerate(disk.sites):
        assert wiped(tmp_path / str(number), site).has(b"SECRET"), site


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(FolderDatabase(Disk(), str(tmp_path / "table"))) as it:
        it.prepare(0)
        yield it


def churn(database, chance):
    """Returns the numbers whose rows are left."""
    rows = {}
    for _ in range(6):
        some = {
            it: f"{chance.random()}" + f"<{it}>" * chance.randint(1, 40)
            for it in chance.sample(range(2000), 600)
        }
        database.write(
            [("DELETE FROM table_names WHERE name = $1", rows[it]) for it in some if it in rows]
            + [("INSERT INTO table_names VALUES ($1)", it) for it in some.values()]
        )
        rows |= some
    database.write(
        [("DELETE FROM table_names WHERE name = $1", rows.pop(it)) for it in list(rows) if it % 2]
    )
    return set(rows)


@pytest.mark.parametrize("way", ["cleared in place", "vacuumed, as a huge one is"])
def test_a_wipe_takes_the_copies_of_rows_that_sqlite_leaves(tmp_path, database, monkeypatch, way):
    kept = churn(database, random.Random(0))
    database.read(("PRAGMA wal_checkpoint(TRUNCATE)",))
    assert marks_in(tmp_path / "table") > kept, "`secure_delete` is enough: wiping.py can go"
    if way != "cleared in place":
        monkeypatch.setattr(wiping, "_MOST_PAGES", 4)
    database.wipe()
    assert marks_in(tmp_path / "table") == kept
    database.check(thoroughly=True)
    assert database.read(("SELECT count(*) FROM table_names",)) == [len(kept)]


def test_a_table_that_is_deleted_copied_or_garbled_is_not_used(tmp_path, database):
    (path,) = tmp_path.glob("table/*.sqlite")
    database.close()
    (copy := tmp_path / "copy").write_bytes(path.read_bytes())
    path.write_bytes(b"x" * 5000)
    with pytest.raises(TableDamaged):
        database.check(thoroughly=False)
    copy.rename(path)
    assert not database.exists()
    for use in (database.wipe, lambda: database.read(("SELECT 1",))):
        with pytest.raises(TableLost):
            use()
    database.prepare(0)
    assert database.exists() and not path.exists()
    database.discard()
    assert not list(tmp_path.glob("table/*"))


def fill(data):
    with open_engine(data, [journal]) as engine:
        engine.send(journal, "k", write("kept"))
    save_table(data, [journal])
    assert list(data.glob("table/*.sqlite"))


def test_the_files_of_the_table_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        fill(data := tmp_path / "data")
        with open_engine(data, [journal]) as engine:
            engine.send(journal, "gone", write("a"))
            engine.erase(journal, "gone")
            engine.find(journal)
            assert len(list(data.glob("table/*"))) == 3 and open_to_others(data) == {}
    finally:
        os.umask(before)


@pytest.fixture
def nobodys():
    with tempfile.TemporaryDirectory() as folder:
        fill(data := Path(folder, "data"))
        for path in (data.parent, data, *data.rglob("*")):
            os.chown(path, NOBODY, -1)
        yield data


def as_user(uid, code, data):
    """It runs once as root, since that user may not be able to read what it imports."""
    script = f"""
        import contextlib, pathlib, tempfile
        from durafold.log.reading import open_source, read_log
        from durafold.log.table.opening import without_states
        from tests.log.test_table_files import fill
        def run(data):
            with contextlib.closing(open_source(data)) as source:
                assert without_states(source, None).seq == 1
                assert sum(map(len, source.select(0, "journal", "k").chunks())) == 1
                lines = read_log(data, [journal]).state(journal, "k").lines
                found = *lines, source.database.exists()
            {code}
            return found
        with tempfile.TemporaryDirectory() as folder:
            fill(first := pathlib.Path(folder))
            run(first)
        os.setuid({uid})
        say(*run(sys.argv[1]))
    """
    with program(script, data) as process:
        return hear(process)


@needs_root
def test_root_reads_another_users_log_without_the_table_which_its_owner_goes_on_with(nobodys):
    before = contents(nobodys)
    assert as_user(0, "", nobodys) == "kept False" and contents(nobodys) == before
    writing = """with open_engine(data, [journal]) as engine: assert engine.erase(journal, "k")"""
    assert as_user(NOBODY, writing, nobodys) == "kept True"


@needs_root
@pytest.mark.parametrize(("uid", "modes"), [(NOBODY, (0o500, 0o400)), (1234, (0o777, 0o666))])
def test_a_folder_that_is_read_only_or_anothers_is_read_without_its_table(nobodys, uid, modes):
    for path in (nobodys.parent, nobodys, *nobodys.rglob("*")):
        path.chmod(modes[path.is_file()])
    before = contents(nobodys)
    assert as_user(uid, "", nobodys) == "kept False"
    assert contents(nobodys) == before


def test_a_wipe_that_a_reader_holds_up_says_so_and_can_be_repeated(tmp_path, database, monkeypatch):
    database.close()
    database.write([("INSERT INTO table_names VALUES ('<1>')",)])
    with contextlib.closing(sqlite3.connect(next(tmp_path.glob("table/*.sqlite")))) as reader:
        reader.executescript("BEGIN; SELECT * FROM table_names")
        database.write([("DELETE FROM table_names",)])
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="process has held"):
            patch.setattr(wiping, "_PATIENCE_SECONDS", 0.05)
            database.wipe()
    database.wipe()
    assert marks_in(tmp_path / "table") == set()
