"""Waits for SQLite's locks on the table, but not for a process that is suspended with one."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from durafold.core.errors import StorageError
from durafold.log.file.disk import suspended_on

if TYPE_CHECKING:
    from sqlite3 import Connection

PATIENCE_SECONDS = 10.0
BUSY = 5
WRITING, ANY_USE = range(120, 121), range(120, 128)
"""The bytes of the `-shm` file that SQLite locks for that."""
_LOOK_MILLISECONDS = 100


class HeldUp(StorageError):
    """Another process keeps a lock on the table."""


def patiently(
    connection: "Connection",
    path: str,
    places: range,
    attempt: Callable[[], bool],
    seconds: float = PATIENCE_SECONDS,
) -> None:
    """Until `attempt` gives True. A holder that is seen suspended twice ends the wait."""
    import sqlite3

    deadline, suspect = time.monotonic() + seconds, None
    connection.execute(f"PRAGMA busy_timeout = {_LOOK_MILLISECONDS}")
    try:
        while True:
            try:
                if attempt():
                    return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != BUSY:
                    raise
            if (holder := suspended_on(path + "-shm", places)) and holder == suspect:
                raise HeldUp(f"{holder} holds the table of instances: resume it or end it")
            if time.monotonic() > deadline:
                raise HeldUp(f"another process has held {path} for {seconds:g} s: try again")
            suspect = holder
            time.sleep(0.002)
    finally:
        connection.execute(f"PRAGMA busy_timeout = {round(PATIENCE_SECONDS * 1000)}")
