"""What durafold itself does with a SQLite file, while no app has it open. It blocks."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from durafold.supervisor.instance.replicas.address import ReplicaError

if TYPE_CHECKING:
    import sqlite3

_MARK_ROW = 0x64757261
"""In Litestream's table, which has only row 1 otherwise, so that the schema gains nothing."""
_CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def _opened(path: str) -> Iterator["sqlite3.Connection"]:
    import sqlite3

    if not os.path.isfile(path):
        raise ReplicaError("database_damaged", "there is no database file")
    uri = f"{Path(path).as_uri()}?mode=rw"  # An empty database must never appear in its place.
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            yield connection
    except sqlite3.OperationalError as error:  # Such as a lock, or a full disk.
        raise ReplicaError("storage_error", f"the database can't be used: {error}") from None
    except sqlite3.Error as error:
        raise _damaged(str(error)) from None


def _damaged(verdict: str) -> ReplicaError:
    why = " ".join(verdict.split())[:200]
    return ReplicaError("database_damaged", f"the database fails its integrity check: {why}")


def check_integrity(path: str, cancelled: Callable[[], bool]) -> None:
    import sqlite3

    with _opened(path) as connection:
        connection.set_progress_handler(cancelled, 100_000)
        # The fuller checks need each collation, function and module that the app adds.
        for check in ("integrity_check(1)", "quick_check(1)"):
            try:
                (verdict,) = connection.execute(f"PRAGMA {check}").fetchone()
            except sqlite3.OperationalError as error:
                if str(error).startswith(("no such ", "unknown function")):
                    continue
                raise
            if verdict != "ok":
                raise _damaged(verdict)
            return


def settle(path: str) -> None:
    """Moves the WAL into the file, which is then the whole database."""
    with _opened(path) as connection:
        _, frames, _ = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    # The last connection to close does that, and deletes the WAL. Without a WAL, `frames` is -1.
    if frames >= 0 and os.path.exists(f"{path}-wal"):
        raise in_use(path)


def in_use(path: str) -> ReplicaError:
    return ReplicaError(
        "database_in_use", f"another program has {path} open, and may still write to it"
    )


def digest(path: str) -> str:
    """Of its pages. The file must be settled, or freshly restored."""
    with open(path, "rb") as file:
        header, left = file.read(100), os.fstat(file.fileno()).st_size
        # A file may be longer than its database. The count is valid if these two counters agree.
        if header[24:28] == header[92:96] and (pages := int.from_bytes(header[28:32])):
            page_size = int.from_bytes(header[16:18])
            left = pages * (1 << 16 if page_size == 1 else page_size)
        file.seek(0)
        found = hashlib.sha256()
        while chunk := file.read(min(left, _CHUNK_BYTES)):
            found.update(chunk)
            left -= len(chunk)
    return found.hexdigest()


def read_mark(path: str) -> str | None:
    with _opened(path) as connection:
        if not connection.execute("PRAGMA table_info(_litestream_seq)").fetchall():
            return None
        query = "SELECT printf('%015x', seq) FROM _litestream_seq WHERE id = ?"
        row = connection.execute(query, [_MARK_ROW]).fetchone()
    return row[0] if row else None


def new_mark(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:15]


def write_mark(path: str, mark: str) -> None:
    if read_mark(path) == mark:
        return
    with _opened(path) as connection, connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS _litestream_seq (id INTEGER PRIMARY KEY, seq INTEGER)"
        )
        connection.execute("REPLACE INTO _litestream_seq VALUES (?, ?)", [_MARK_ROW, int(mark, 16)])
