"""The table of instances on a simulated drive: real SQLite, whose whole file is one that the drive
keeps. A transaction replaces that file, so a crash leaves all of it or none, and a power cut may
undo the last ones. That is what SQLite promises with a WAL."""

import contextlib
import functools
import os
import sqlite3
import threading
from collections.abc import Callable, Sequence

from durafold.log.file.disk import Disk, opened, read_file, write_all
from durafold.log.file.table import SQLITE, define, run, translating
from durafold.log.table import schema
from durafold.log.table.database import Statement, TableDamaged, TableLost

NAME = "table.sqlite"
PAGE_BYTES = 1024


class _Mounted(threading.local):
    """All simulated processes take turns with one connection, for as long as the file is what it
    last made. Another file needs another: SQLite would go on with the statements that it has
    prepared for the old one's pages, and crash."""

    def __init__(self) -> None:
        self.connection = sqlite3.connect(":memory:")
        self.image = b""

    def release(self) -> None:
        self.image = b""
        self.connection.close()

    def mount(self, image: bytes) -> sqlite3.Connection:
        if image != self.image:
            self.release()
            self.connection = sqlite3.connect(":memory:", isolation_level=None)
            self.connection.text_factory = bytes
            self.connection.deserialize(image)
            self.connection.execute("PRAGMA secure_delete = ON")
            self.image = image
        return self.connection


_mounted = _Mounted()


@functools.cache
def _empty() -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        define(connection)
        return connection.serialize()


def look_into(image: bytes, statement: Statement) -> list[bytes]:
    """Reads a table's file that need not be on any drive."""
    with translating("a copy"):
        return run(_mounted.mount(image), statement)


class SimulatedDatabase:
    dialect = SQLITE

    def __init__(self, disk: Disk, folder: str, new_id: Callable[[], int]) -> None:
        self._disk, self._folder, self._path = disk, folder, f"{folder}/{NAME}"
        self._new_id = new_id

    def exists(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._disk.stat(self._path))
        return False

    def _connection(self) -> sqlite3.Connection:
        try:
            image = read_file(self._disk, self._path)
        except FileNotFoundError:
            raise TableLost("the table of instances was deleted") from None
        if not image:
            raise TableDamaged("it is empty")
        return _mounted.mount(image)

    def _store(self, image: bytes) -> None:
        disk, draft = self._disk, f"{self._path}.{self._new_id()}"
        try:
            with opened(disk, draft, os.O_WRONLY | os.O_CREAT) as fd:
                write_all(disk, fd, image, 0)
                disk.sync(fd)
            disk.rename(draft, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                disk.remove(draft)
            raise

    def prepare(self, fields: int) -> bool:
        with translating(self._folder):
            with contextlib.suppress(FileExistsError):
                self._disk.make_folder(self._folder)
            if NAME not in self._disk.list(self._folder):
                self._store(_empty())
        self.write([(sql,) for sql in schema.field_indexes(fields)])
        return True

    def read(self, statement: Statement) -> list[bytes]:
        with translating(self._folder):
            return run(self._connection(), statement)

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        row: list[bytes] = []
        if statements:
            with translating(self._folder):
                connection, _mounted.image = self._connection(), b""
                for statement in statements:
                    row = run(connection, statement)
                _mounted.image = connection.serialize()
                self._store(_mounted.image)
        return row

    def new_id(self) -> int:
        return 1 << 46 | self._new_id()

    def check(self, thoroughly: bool) -> None:
        if self.read(("PRAGMA integrity_check(1)",)) != [b"ok"]:
            raise TableDamaged("it fails SQLite's integrity check")

    def discard(self) -> None:
        with translating(self._folder), contextlib.suppress(FileNotFoundError):
            self._disk.remove(self._path)

    def wipe(self) -> None:
        self.write([("VACUUM",)])
        with translating(self._folder):
            for name in self._disk.list(self._folder):
                if name != NAME:
                    self._disk.remove(f"{self._folder}/{name}")
            self._disk.sync_folder(self._folder)
            self._disk.sync_folder(os.path.dirname(self._folder))

    def close(self) -> None:
        pass
