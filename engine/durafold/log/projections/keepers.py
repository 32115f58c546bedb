"""The places where a projection's result is kept, together with how far it has come."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from durafold.core.errors import LockTimeout, StorageError, UsageError
from durafold.log.file.disk import Disk, install, make_folders, opened, read_file, storage_error
from durafold.log.projections.projection import Projection

T = TypeVar("T")

POSITIONS = "durafold_positions"
"""The table in which a database keeps how far each of its projections has come."""

_LOCK_PAUSE = 0.005


class TurnMissed(LockTimeout):
    """Another run keeps a server's lock. A follower goes on waiting, to take over from it."""


class Keeper(Protocol[T]):
    """A transaction is `begin`, then `load` or `reset`, then `commit` or `rollback`."""

    def begin(self, projection: Projection[T]) -> str | None:
        """The position that was last committed, if any."""

    def load(self, projection: Projection[T]) -> T:
        """The result that belongs to that position."""

    def reset(self, projection: Projection[T]) -> T:
        """An initial result, which replaces the old one only at `commit`."""

    def commit(self, projection: Projection[T], position: str, result: T) -> None:
        """Keep both or neither."""

    def rollback(self) -> None:
        """Forget what was done since `begin`. It is also called if `begin` or `commit` raises."""


class InMemory(Generic[T]):
    """Keeps nothing beyond one run."""

    def __init__(self) -> None:
        self._position: str | None = None
        self._result: Any = None

    def begin(self, projection: Projection[T]) -> str | None:
        return self._position

    def load(self, projection: Projection[T]) -> T:
        result: T = self._result
        return result

    def reset(self, projection: Projection[T]) -> T:
        return projection._initial()

    def commit(self, projection: Projection[T], position: str, result: T) -> None:
        self._position, self._result = position, result

    def rollback(self) -> None:
        """A run that folded anything and rolls back is over, so there is nothing to undo."""


class _File(Struct):
    projection: str
    position: str
    result: Raw


class InFile(Generic[T]):
    """Keeps a result as JSON in one file, which each commit replaces."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._disk = Disk()
        self._kept: _File | None = None

    def begin(self, projection: Projection[T]) -> str | None:
        try:
            data = read_file(self._disk, self._path)
            self._kept = msgspec.json.decode(data, type=_File) if data else None
        except FileNotFoundError:
            self._kept = None
        except OSError as error:
            raise storage_error(error, f"read {self._path}") from error
        except msgspec.DecodeError:
            raise UsageError(
                f"{self._path} does not hold a projection: remove it, or choose another file"
            ) from None
        if self._kept and self._kept.projection != projection.name:
            raise UsageError(
                f"{self._path} holds projection {self._kept.projection!r}: "
                f"give {projection.name!r} a file of its own"
            )
        return self._kept.position if self._kept else None

    def load(self, projection: Projection[T]) -> T:
        assert self._kept is not None
        try:
            return projection._decode(bytes(self._kept.result))
        except msgspec.DecodeError as error:
            raise UsageError(
                f"the result in {self._path} does not fit projection {projection.name!r} "
                f"({error}): raise its version to rebuild it"
            ) from None

    def reset(self, projection: Projection[T]) -> T:
        return projection._initial()

    def commit(self, projection: Projection[T], position: str, result: T) -> None:
        kept = _File(projection.name, position, Raw(projection._encode(result)))
        disk = self._disk
        try:
            make_folders(disk, os.path.dirname(self._path))
            # Two runs would write one draft. Whichever is last, its result fits its position.
            with opened(disk, self._path + ".lock", os.O_RDWR | os.O_CREAT) as lock:
                while not disk.try_lock(lock):
                    time.sleep(_LOCK_PAUSE)
                install(disk, self._path, msgspec.json.encode(kept) + b"\n")
        except OSError as error:
            raise storage_error(error, f"write {self._path}") from error

    def rollback(self) -> None:
        self._kept = None


class InSQLite:
    """Keeps a result in tables of `db`. The result that `fold` is given is `db` itself.

    `reset` is the SQL that drops those tables, if they exist, and creates them empty.
    """

    def __init__(self, db: sqlite3.Connection, *, reset: str) -> None:
        if not isinstance(db, sqlite3.Connection) or not isinstance(reset, str):
            raise UsageError("InSQLite takes a sqlite3.Connection, and the SQL that resets it")
        self._db, self._reset = db, reset
        self._begun = self._escaped = False

    def begin(self, projection: Projection[sqlite3.Connection]) -> str | None:
        with self._translating(f"begin a transaction for {projection.name!r}"):
            if self._db.in_transaction:
                raise UsageError(
                    "the SQLite connection is in a transaction: commit it before the projection "
                    "goes on, and don't open it with autocommit=False"
                )
            self._begun, self._escaped = True, False
            cursor = self._db.cursor()
            cursor.row_factory = None
            cursor.execute("BEGIN IMMEDIATE")
            cursor.execute(
                f"CREATE TABLE IF NOT EXISTS {POSITIONS} (projection TEXT PRIMARY KEY, position)"
            )
            query = f"SELECT position FROM {POSITIONS} WHERE projection = ?"
            found = cursor.execute(query, [projection.name]).fetchall()
            self._db.set_authorizer(self._keep_within_transaction)
        return found[0][0] if found else None

    def load(self, projection: Projection[sqlite3.Connection]) -> sqlite3.Connection:
        return self._db

    def reset(self, projection: Projection[sqlite3.Connection]) -> sqlite3.Connection:
        with self._translating(f"reset the tables of {projection.name!r}"):
            for statement in _statements(self._reset):  # `executescript` would commit first.
                self._db.execute(statement)
        return self._db

    def commit(
        self, projection: Projection[sqlite3.Connection], position: str, result: sqlite3.Connection
    ) -> None:
        with self._translating(f"commit {projection.name!r}"):
            self._db.set_authorizer(None)
            if not self._db.in_transaction:
                raise sqlite3.OperationalError("a statement of fold's rolled the transaction back")
            self._db.execute(
                f"INSERT OR REPLACE INTO {POSITIONS} VALUES (?, ?)", [projection.name, position]
            )
            self._db.execute("COMMIT")
        self._begun = False

    def rollback(self) -> None:
        if not self._begun:
            return
        self._begun = False
        with contextlib.suppress(sqlite3.Error):  # What went wrong first is the news.
            self._db.set_authorizer(None)
            self._db.execute("ROLLBACK")
        if self._escaped:
            raise UsageError(
                "a projection must leave SQLite's transaction to its keeper: take commit(), "
                "executescript(), `with db:`, BEGIN and COMMIT out of fold and reset"
            )

    def _keep_within_transaction(self, action: int, *details: str | None) -> int:
        """A commit of `fold`'s own would keep rows without their position."""
        if action != sqlite3.SQLITE_TRANSACTION:
            return sqlite3.SQLITE_OK
        self._escaped = True
        return sqlite3.SQLITE_DENY

    @contextlib.contextmanager
    def _translating(self, doing: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            raise (LockTimeout if busy else StorageError)(
                f"SQLite can't {doing}: {error}"
            ) from error


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    if statement:
        yield statement
