"""Fills an empty file log with a whole history, or leaves it empty.

The history is written as a log of its own in `log.loading/`, and one rename makes that `log/`.
The next load clears away what a killed one has left.
"""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Sequence

from durafold.core.errors import LogMissing, Refused
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing, has_erasure
from durafold.log.file.base import write_base
from durafold.log.file.disk import opened, storage_error, write_all
from durafold.log.file.folder import FORMAT, BaseHeader, Folder, Header, revisions_frame
from durafold.log.file.reader import FileSource
from durafold.log.file.store import FileStore
from durafold.log.revisions import Revision

_OUR_FILE = re.compile(
    r"(\d{8,}\.log|watermark|base|revisions|erasing|upkeep|torn-[0-9a-f-]+)(\.tmp)?"
)
_LOCK_TRIES, _LOCK_PAUSE = 500, 0.01


class _Draft(Folder):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder.disk, folder.root)
        self.log += ".loading"
        self.watermark_path = os.path.join(self.log, "watermark")
        self.base_path = os.path.join(self.log, "base")


def load(
    folder: Folder,
    identity: str,
    revisions: Sequence[Revision],
    base: NewBase | None,
    chunks: Iterable[list[Entry]],
    new_id: Callable[[], str],
    segment_bytes: int,
) -> None:
    disk, draft = folder.disk, _Draft(folder)
    try:
        with opened(disk, folder.log) as presence:
            alone = disk.try_lock(presence)
            _require_empty(folder)
            if not alone:  # An engine would go on under the identity that it knows.
                raise _in_use(folder)
            try:
                with contextlib.closing(FileStore(draft, new_id, segment_bytes)) as store:
                    _clear(draft)
                    _begin(draft, identity, revisions, base, zlib.crc32(new_id().encode()))
                    _fill(store, base.seq if base else 0, chunks)
                _replace(folder, draft)
            except BaseException:
                with contextlib.suppress(OSError):
                    _clear(draft)
                    disk.remove(draft.log)
                raise
    except OSError as error:
        raise storage_error(error, f"load a log into {folder.root}") from error


def _require_empty(folder: Folder) -> None:
    with contextlib.suppress(LogMissing):
        if last := FileSource(folder).last_seq():
            raise Refused(
                "log_not_empty",
                f"the log in {folder.root} has events, up to {last:,}: give an empty one",
            )
    for name in folder.disk.list(folder.log):
        if not _OUR_FILE.fullmatch(name):
            raise Refused(
                "log_not_empty", f"{folder.log} has {name!r} in it: give a folder without a log/"
            )


def _in_use(folder: Folder) -> Refused:
    return Refused(
        "log_in_use", f"another process has the log in {folder.root} open: stop it first"
    )


def _begin(
    draft: Folder, identity: str, revisions: Sequence[Revision], base: NewBase | None, salt: int
) -> None:
    header = Header(FORMAT, identity, 1, base.seq + 1 if base else 1, salt)
    files = {draft.path(1): header.frame()}
    if revisions:
        files[draft.revisions_path] = revisions_frame(identity, revisions)
    if base is not None:
        write_base(draft, draft.base_path, BaseHeader(identity, 1, base.seq, salt), base)
    for path, data in files.items():  # The store syncs their names when it is prepared.
        with opened(draft.disk, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write_all(draft.disk, fd, data, 0)
            draft.disk.sync(fd)


def _fill(store: FileStore, after: int, chunks: Iterable[list[Entry]]) -> None:
    for _ in range(_LOCK_TRIES):  # Only a reader can be in the way, and not for long.
        if store.prepare() and store.try_lock():
            break
        time.sleep(_LOCK_PAUSE)
    else:
        raise _in_use(store.folder)
    for _ in store.cursor(after).chunks():
        pass
    erases = False
    for entries in chunks:
        store.append(entries)
        erases = erases or has_erasure(entries)
    if erases:  # The export may have been made before its scrub.
        store.note_erasing(Erasing())


def _replace(folder: Folder, draft: Folder) -> None:
    """A folder can only be renamed over an empty one. No log at all is as empty as the old one.

    The watermark is put aside until the rename is durable. If we die before that, its absence
    tells whoever opens the log next to sync the folders first.
    """
    disk = folder.disk
    if vouched := draft.watermark() is not None:
        disk.rename(draft.watermark_path, draft.watermark_path + ".tmp")
    with opened(disk, draft.log) as presence:
        disk.try_lock(presence)  # No engine is to write here before the rename is durable.
        _clear(folder)
        disk.rename(draft.log, folder.log)
        disk.sync_folder(folder.root)
        if vouched:
            disk.rename(folder.watermark_path + ".tmp", folder.watermark_path)
            disk.sync_folder(folder.log)


def _clear(folder: Folder) -> None:
    disk = folder.disk
    with contextlib.suppress(FileNotFoundError):  # First, or it would vouch for a missing segment.
        disk.remove(folder.watermark_path)
        disk.sync_folder(folder.log)
    for name in filter(_OUR_FILE.fullmatch, disk.list(folder.log)):
        disk.remove(os.path.join(folder.log, name))
