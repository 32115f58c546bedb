"""Reads a log without an engine: no trio, no lock held for long, nothing changed on disk."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable

from durafold.core.errors import LockTimeout, UsageError
from durafold.core.machine import AnyMachine
from durafold.log.file.disk import Disk, opened
from durafold.log.file.folder import Folder
from durafold.log.file.ownership import require_own_log
from durafold.log.file.reader import FileSource
from durafold.log.fold import Fold
from durafold.log.location import Address, find
from durafold.log.location import Location as Location
from durafold.log.restore import restore
from durafold.log.store import Source, Store

_PATIENCE_SECONDS = 5


def locate(location: Location, disk: Disk | None = None) -> Folder:
    """For what works only on files."""
    place = find(location, disk)
    if isinstance(place, Address):
        raise UsageError(f"this needs a log in a folder, and {place} is a database")
    return place


def open_source(location: Location, confirming: bool = False) -> Source:
    """`confirming` is for a reader whose results are kept: it waits for a server's standbys."""
    place = find(location)
    if isinstance(place, Address):
        from durafold.log.postgres.source import PostgresSource

        remote = PostgresSource(place, confirming)
        with contextlib.ExitStack() as undo:
            undo.callback(remote.close)
            remote.identity()
            undo.pop_all()
        return remote
    source = FileSource(place)
    source.identity()
    _await_watermark(source)
    return source


def open_store(location: Location) -> Store:
    """For a writer that is no engine. It is not prepared yet."""
    return store_at(find(location), lambda: str(uuid.uuid4()))


def store_at(
    place: Folder | Address,
    new_id: Callable[[], str],
    segment_bytes: int | None = None,
    patience: float = _PATIENCE_SECONDS,
) -> Store:
    if isinstance(place, Address):
        from durafold.log.postgres.store import PostgresStore

        return PostgresStore(place, new_id, patience)
    from durafold.log.file.store import SEGMENT_BYTES, FileStore

    require_own_log(place)
    return FileStore(place, new_id, segment_bytes or SEGMENT_BYTES)


def _await_watermark(source: FileSource) -> None:
    """With no watermark and the lock taken, a reader would see an empty log. The writer that has
    the lock is about to publish one."""
    folder, deadline = source.folder, time.monotonic() + _PATIENCE_SECONDS
    while folder.watermark() is None:
        with opened(folder.disk, folder.root) as lock:
            if folder.disk.try_lock(lock, shared=True):
                return
            if time.monotonic() > deadline:
                holder = folder.disk.lock_holder(lock) or "another process"
                raise LockTimeout(f"{folder.root} has no watermark, and {holder} holds its lock")
        time.sleep(0.002)


def read_log(
    location: Location,
    machines: Iterable[AnyMachine],
    *,
    until: int | None = None,
    use_table: bool = True,
    every_effect: bool = False,
    strands: bool = False,
) -> Fold:
    """The states of `machines` after event `until`, or after the last durable one."""
    with contextlib.closing(open_source(location)) as source:
        return restore(
            source,
            list(machines),
            until=until,
            use_table=use_table,
            every_effect=every_effect,
            strands=strands,
        )[0]
