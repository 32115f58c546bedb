"""The SQLite database in which a folder keeps its table of instances.

`table/` has one database, whose name holds its inode. A copy of a folder that was in use may have
caught the file and its WAL at different moments, which SQLite can't tell: so a copy is not used.
A new table gets a new name, so that it never shares the WAL of one that a process still has open.

SQLite makes files beside a database even to read it. So a table is used only by its owner, unless
that is root, and only where it can be written. Other readers replay the log.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from durafold.core.errors import DiskFull, StorageError
from durafold.core.locks import new_lock
from durafold.log.file.disk import Disk, opened, storage_error
from durafold.log.file.waiting import BUSY, PATIENCE_SECONDS, WRITING, patiently
from durafold.log.table import schema
from durafold.log.table.database import Columns, Dialect, Statement, TableDamaged, TableLost

if TYPE_CHECKING:
    from sqlite3 import Connection

_SUFFIX = ".sqlite"
_SMALL_BYTES = 16 << 20
_MOST_IDLE = 2
_READ_ONLY, _IO, _FULL, _CANT_OPEN, _MEMORY = 8, 10, 13, 14, 7


def _rows(parameter: str, columns: Columns) -> str:
    return _picking(parameter, *columns)


@functools.cache
def _picking(parameter: str, *columns: str) -> str:
    picked = (f"json_extract(value, '$[{n}]') AS {name}" for n, name in enumerate(columns))
    return f"(SELECT {', '.join(picked)} FROM json_each({parameter}))"


SQLITE = Dialect(
    _rows,
    lines="group_concat({}, char(10))",
    among="IN ({})",
    for_each="{each} CROSS JOIN {table} r ON {where}",
    text="text",
    by_index=" INDEXED BY table_by_{}",
    by_key=" INDEXED BY sqlite_autoindex_table_states_1",
)


def define(connection: "Connection") -> None:
    """The tables have rowids: new rows then share pages, and the trees of keys are small.

    SQLite rewrites an index entry, and so a page, for each column that is set, changed or not.
    The trigger leaves the indexes alone for a state that keeps its place in all of them.
    """
    connection.executescript(";".join(["BEGIN", *schema.tables(SQLITE), "COMMIT"]))
    placing = ["edition", "key", "review", "ended", *schema.FIELDS]
    names = [it[0] for it in connection.execute("SELECT * FROM table_states").description]
    changes = (f"{it} = new.{it}" for it in names if it not in placing)
    connection.execute(
        "CREATE TRIGGER table_in_place BEFORE UPDATE OF review ON table_states "
        f"WHEN {' AND '.join(f'new.{it} IS old.{it}' for it in placing)} BEGIN "
        f"UPDATE table_states SET {', '.join(changes)} WHERE rowid = old.rowid; "
        "SELECT RAISE(IGNORE); END"
    )


def run(connection: "Connection", statement: Statement) -> list[bytes]:
    """It gives up the interpreter twice, however many rows the statement works on."""
    values = {str(n): it for n, it in enumerate(statement[1:], 1)}
    row = next(iter(connection.execute(statement[0], values).fetchall()), ())
    return [b"" if it is None else it for it in row]


@contextlib.contextmanager
def translating(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _translate(error, where)
        raise


def _translate(error: Exception, where: str) -> None:
    import sqlite3

    if isinstance(error, FileNotFoundError):
        raise TableLost(f"the table of instances in {where} was deleted") from None
    if isinstance(error, OSError):
        raise storage_error(error, f"use the table of instances in {where}") from error
    if isinstance(error, (sqlite3.Error, UnicodeDecodeError, MemoryError)):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == _FULL:
            raise DiskFull(f"can't write {where}: the disk is full") from None
        if code in (BUSY, _READ_ONLY, _IO, _CANT_OPEN, _MEMORY):
            raise StorageError(f"can't use the table of instances in {where}: {error}") from None
        raise TableDamaged(f"SQLite says {ascii(str(error))[:200]}") from None


class _Pools:
    """All of this process's connections. They must be closed for a fork, since a child would take
    its parent's locks for its own, and before another descriptor of the file is closed, since that
    drops the process's locks on it."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.guard = threading.Condition(self.lock)
        self.busy = self.waiting = 0
        self.every: weakref.WeakSet[FolderDatabase] = weakref.WeakSet()

    def quieten(self) -> None:
        self.guard.acquire()
        self.waiting += 1
        self.guard.wait_for(lambda: not self.busy)
        self.waiting -= 1
        for database in list(self.every):
            database._close_idle()

    def resume(self) -> None:
        self.guard.release()


_pools = _Pools()
os.register_at_fork(
    before=_pools.quieten, after_in_parent=_pools.resume, after_in_child=_pools.resume
)


class FolderDatabase:
    dialect = SQLITE

    def __init__(self, disk: Disk, folder: str) -> None:
        self._disk, self._folder = disk, folder
        self._idle: list[tuple[Connection, str, int]] = []
        """Each with its file, and the inode of that file's WAL."""
        self._last = ""
        self._closed = False

    def _current(self) -> str | None:
        try:
            names = [it for it in self._disk.list(self._folder) if it.endswith(_SUFFIX)]
            path = f"{self._folder}/{names[0]}" if len(names) == 1 else None
            found = os.stat(path) if path else None
        except OSError:
            return None
        if found is None or not names[0].startswith(f"{found.st_ino}-"):
            return None
        # Even to read, SQLite makes files here, which could lock out any owner but root.
        is_ours = found.st_uid in (os.geteuid(), 0) and os.access(self._folder, os.W_OK)
        return path if is_ours else None

    def exists(self) -> bool:
        return self._current() is not None

    def _connect(self, path: str) -> "Connection":
        import sqlite3
        from urllib.parse import quote

        address = f"file:{quote(os.fsencode(path))}?mode=rw"
        connection = sqlite3.connect(
            address,
            timeout=PATIENCE_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            connection.text_factory = bytes
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA cache_size = -4000;"
                "PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 24000000;"
                "PRAGMA wal_autocheckpoint = 4000;"  # Each checkpoint costs two fsyncs.
                "PRAGMA cell_size_check = ON; SELECT 1 FROM sqlite_master LIMIT 1"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _wal(self, path: str) -> int:
        try:
            return self._disk.stat(path + "-wal").st_ino
        except OSError:
            return 0

    def _was_deleted(self, path: str | None, wal: int) -> bool:
        return path is not None and (self._current() != path or wal not in (0, self._wal(path)))

    @contextlib.contextmanager
    def _connection(self, fresh: bool = False) -> Iterator["Connection"]:
        with _pools.lock:
            _pools.busy += 1
            if (held := self._idle.pop() if self._idle and not fresh else None) is None:
                _pools.every.add(self)
        keep, path = False, held[1] if held else None
        try:
            if held is not None and self._wal(held[1]) != held[2]:
                stale, held = held[0], None
                stale.close()
            if held is None:
                if (path := self._current()) is None:
                    raise TableLost("the table of instances was deleted")
                self._last = path
                held = self._connect(path), path, self._wal(path)
            yield held[0]
            keep = not fresh
        except Exception as error:
            # SQLite has many ways to say that its files went from under it.
            if self._was_deleted(path, held[2] if held else 0):
                raise TableLost("the table of instances was deleted") from error
            _translate(error, self._folder)
            raise
        finally:
            self._give_back(held, keep)

    def _give_back(self, held: tuple["Connection", str, int] | None, keep: bool) -> None:
        if held is not None and not (keep and len(self._idle) < _MOST_IDLE and not self._closed):
            held[0].close()
            held = None
        with _pools.lock:
            if held is not None and self._closed:
                held[0].close()
            elif held is not None:
                self._idle.append(held)
            _pools.busy -= 1
            if _pools.waiting:
                _pools.guard.notify_all()

    def prepare(self, fields: int) -> bool:
        if not self.exists():
            with translating(self._folder):
                self._create()
        self.write([(sql,) for sql in schema.field_indexes(fields)])
        return True

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        with opened(self._disk, self._folder, os.O_RDONLY | os.O_DIRECTORY) as lock:
            while not self._disk.try_lock(lock):
                if time.monotonic() > deadline:
                    raise StorageError(f"another process is making a table in {self._folder}")
                time.sleep(0.005)
            yield

    def _create(self) -> None:
        disk, draft = self._disk, f"{self._folder}/draft"
        with contextlib.suppress(FileExistsError):
            disk.make_folder(self._folder)
        with self._alone():
            if self.exists():
                return
            self._remove(lambda name: True)
            try:
                with opened(disk, draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                    name = f"{disk.stat(fd).st_ino}-{os.urandom(4).hex()}{_SUFFIX}"
                with contextlib.closing(self._connect(draft)) as connection:
                    define(connection)
                    connection.execute("PRAGMA journal_mode = WAL").fetchall()
                disk.rename(draft, f"{self._folder}/{name}")
            except BaseException:
                with contextlib.suppress(OSError):  # On a full disk, the log needs its room.
                    self._remove(lambda path: path.startswith(draft))
                raise

    def _remove(self, unwanted: Callable[[str], bool]) -> None:
        for name in self._disk.list(self._folder):
            if unwanted(f"{self._folder}/{name}"):
                with contextlib.suppress(FileNotFoundError):
                    self._disk.remove(f"{self._folder}/{name}")

    def read(self, statement: Statement) -> list[bytes]:
        with self._connection() as connection:
            return run(connection, statement)

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        row: list[bytes] = []
        with self._connection() as connection:
            begin = functools.partial(connection.execute, "BEGIN IMMEDIATE")
            patiently(connection, self._last, WRITING, lambda: bool(begin()))
            for statement in statements:
                row = run(connection, statement)
            connection.execute("COMMIT")
        return row

    def new_id(self) -> int:
        return 1 << 46 | int.from_bytes(os.urandom(5))

    def check(self, thoroughly: bool) -> None:
        with self._connection() as connection:
            if thoroughly or self._disk.stat(self._last).st_size <= _SMALL_BYTES:
                (verdict,) = run(connection, ("PRAGMA integrity_check(1)",))
                if verdict != b"ok":
                    raise TableDamaged("it fails SQLite's integrity check")

    def discard(self) -> None:
        """Only the one that was last used: another process may have made a sound one since."""
        with _pools.guard:
            self._close_idle()
        with translating(self._folder), contextlib.suppress(FileNotFoundError):
            self._remove(lambda path: bool(self._last) and path.startswith(self._last))

    def wipe(self) -> None:
        from durafold.log.file import wiping

        with translating(self._folder):
            if (path := self._current()) is None:
                raise TableLost("the table of instances was deleted")
            with self._alone():
                self._remove(lambda other: not other.startswith(self._current() or path))
            fd = self._disk.open(path, os.O_RDWR)
            try:
                wiping.wipe(self._disk, path, fd, lambda: self._connection(fresh=True))
            finally:
                _pools.quieten()
                try:
                    self._disk.close(fd)
                finally:
                    _pools.resume()
            self._disk.sync_folder(self._folder)  # SQLite deletes a WAL, and does not sync that.
            if self._current() != path:
                raise TableLost("the table of instances was replaced")

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def close(self) -> None:
        with _pools.guard:
            self._closed = True
            self._close_idle()
