"""Takes what was deleted out of a SQLite database's files.

`secure_delete` clears a row where it is deleted. But when SQLite rearranges a page, it leaves old
copies of rows in the room between the page's list of cells and the cells, and those outlive the
rows. VACUUM would drop them, and stop all writers while it copies the whole file. Nothing ever
reads that room, so here it is found by reading the file, and cleared in place.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from sqlite3 import Connection

from durafold.log.file.disk import Disk, opened, write_all
from durafold.log.file.waiting import ANY_USE, patiently
from durafold.log.pace import Pace

_PATIENCE_SECONDS = 60.0
_READ_BYTES = 1 << 20
_PAGES_AT_ONCE = 2000

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By a page's first byte, for those of a tree. Any other begins with a page's number, whose first
byte is below 2 while there are fewer than `_MOST_PAGES`."""
_MOST_PAGES = 1 << 25

Connect = Callable[[], AbstractContextManager[Connection]]
"""Gives a new connection, which has cached no page."""


def leftovers(data: bytes, page_bytes: int) -> Iterator[tuple[int, int]]:
    """The offset and the size of each page's free room that is not zeros."""
    zeros = memoryview(bytes(page_bytes))
    for page in range(0, len(data) - page_bytes + 1, page_bytes):
        if header := _HEADER_BYTES.get(data[page]):
            start = header + 2 * (data[page + 3] << 8 | data[page + 4])
            size = min((data[page + 5] << 8 | data[page + 6]) or 65536, page_bytes) - start
            if size > 0 and not data.startswith(zeros[:size], page + start):
                yield page + start, size


def wipe(disk: Disk, path: str, fd: int, connect: Connect) -> None:
    with connect() as connection:
        _empty_the_wal(connection, disk, path)
        _commit(connection)  # A wipe that died may have cleared pages that others have cached.
        ((page_bytes,),) = connection.execute("PRAGMA page_size").fetchall()
        if disk.stat(fd).st_size >= _MOST_PAGES * page_bytes // 2:
            connection.executescript("PRAGMA temp_store = FILE; VACUUM")
    # From here on no page can come by what was deleted, so those that have some are known.
    pages, pace = list[int](), Pace()
    size = disk.stat(fd).st_size
    for offset in range(0, size if size < _MOST_PAGES * page_bytes // 2 else 0, _READ_BYTES):
        found = leftovers(disk.read(fd, _READ_BYTES, offset), page_bytes)
        pages += (offset + at - at % page_bytes for at, _ in found)
        pace()
    for start in range(0, len(pages), _PAGES_AT_ONCE):
        with connect() as connection:
            _empty_the_wal(connection, disk, path)
            for page in pages[start : start + _PAGES_AT_ONCE]:
                for at, length in leftovers(disk.read(fd, page_bytes, page), page_bytes):
                    write_all(disk, fd, bytes(length), page + at)
            _commit(connection)
    with connect() as connection:
        _empty_the_wal(connection, disk, path)
        connection.execute("ROLLBACK")
        disk.sync(fd)
        with opened(disk, path + "-wal") as wal:
            disk.sync(wal)


def _commit(connection: Connection) -> None:
    """It makes every other connection forget the pages that it has cached."""
    connection.execute(f"PRAGMA user_version = {time.time_ns() % (1 << 31)}")
    connection.execute("COMMIT")


def _empty_the_wal(connection: Connection, disk: Disk, path: str) -> None:
    """Returns within a transaction that keeps it empty."""

    def attempt() -> bool:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        connection.execute("BEGIN IMMEDIATE")
        if disk.stat(path + "-wal").st_size:
            connection.execute("ROLLBACK")
        return connection.in_transaction

    patiently(connection, path, ANY_USE, attempt, _PATIENCE_SECONDS)
