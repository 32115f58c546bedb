"""Reads a log without an engine: no trio, no lock held for long, nothing changed on disk."""

import os
import time
from collections.abc import Iterable

from durafold.core.errors import LockTimeout, UsageError
from durafold.core.machine import AnyMachine
from durafold.log.disk import Disk, opened
from durafold.log.fold import Fold
from durafold.log.folder import Folder
from durafold.log.reader import FileSource
from durafold.log.restore import restore

Location = str | os.PathLike[str]

_PATIENCE_SECONDS = 5


def locate(location: Location, disk: Disk | None = None) -> Folder:
    path = os.fspath(location) if isinstance(location, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise UsageError(f"a log's location must be the path of a folder, not {location!r}")
    if "://" in path:  # The rest of a URL may hold a password.
        raise UsageError(f"there is no store for {path.partition('://')[0]}:// URLs: give a folder")
    return Folder(disk or Disk(), os.path.abspath(path))


def open_source(location: Location) -> FileSource:
    source = FileSource(locate(location))
    source.identity()
    _await_watermark(source)
    return source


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
    use_snapshots: bool = True,
    every_effect: bool = False,
) -> Fold:
    """The states of `machines` after event `until`, or after the last durable one."""
    return restore(
        open_source(location),
        list(machines),
        until=until,
        use_snapshots=use_snapshots,
        every_effect=every_effect,
    )[0]
