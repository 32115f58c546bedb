"""Rewrites the past of a file log, for a compaction or an erasure.

Every file is replaced whole, by a rename. A segment is scrubbed only once it is sealed and a
durable watermark has passed it, so no writer and no recovery depends on an offset within it.

An erasure makes `log/erasing` durable, and then the `Erased` event. It seals the instance's
segments, replaces them newest first, and replaces the base if the instance is in it. It deletes
torn copies and drafts, wipes the table's free room, and last deletes `log/erasing`. Every step can
be repeated. Frames are merged up to 128 KiB, so a later repair there cuts back to the start of such
a frame.
"""

import bisect
import contextlib
import os
import re
from collections.abc import Callable, Iterator

import msgspec

from durafold.core.errors import StorageError
from durafold.log.base import NewBase
from durafold.log.erasure import Targets, scrubbed
from durafold.log.file import frames
from durafold.log.file.base import write_base
from durafold.log.file.disk import install, opened, remove_folder, storage_error
from durafold.log.file.folder import FORMAT, BaseHeader, Folder, Header, Seal
from durafold.log.file.reader import FileReader
from durafold.log.file.snapshots import end_snapshots
from durafold.log.pace import Pace
from durafold.log.spans import clip, pairs

_DRAFT = re.compile(r"(\d{8,})\.log\.tmp")
_encode = msgspec.json.Encoder().encode


class FileUpkeep:
    def __init__(
        self, folder: Folder, lock: int, new_salt: Callable[[], int], on_change: Callable[[], None]
    ) -> None:
        self._folder, self._disk, self._lock = folder, folder.disk, lock
        self._new_salt, self._on_change = new_salt, on_change
        self._draft = folder.base_path + ".tmp"
        self._has_draft = False

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise storage_error(error, f"{what} the log in {self._folder.root}") from error
        finally:
            self._on_change()

    def draft(self, base: NewBase) -> None:
        with self._doing("rewrite the base of"):
            kept = next(it for it in self._folder.chain() if it.first == base.seq + 1)
            header = BaseHeader(kept.log, kept.segment, base.seq, self._new_salt())
            self._has_draft = True
            write_base(self._folder, self._draft, header, base)

    def install(self) -> None:
        with self._doing("replace the base of"):
            self._disk.rename(self._draft, self._folder.base_path)
            self._has_draft = False
            self._disk.sync_folder(self._folder.log)

    def sweep(self) -> None:
        folder = self._folder
        with self._doing("compact"):
            base = folder.base_header()
            if old := [it for it in folder.numbers() if base and it < base.segment]:
                self._disk.sync_folder(folder.log)  # Whoever installed the base may have died.
            for number in old:
                self._disk.remove(folder.path(number))

    def scrub(self, targets: Targets) -> None:
        folder = self._folder
        with self._doing("scrub"):
            chain, mark = folder.chain(), folder.watermark()
            firsts, wanted = [it.first for it in chain], set[int]()
            for target in targets.values():
                for first, last in pairs(clip(target.spans, firsts[0] - 1, target.seq - 1)):
                    start, end = (bisect.bisect_right(firsts, it) for it in (first, last))
                    wanted.update(range(start - 1, end))
            if not wanted:
                return
            if mark is None or mark.segment <= chain[max(wanted)].segment:
                raise StorageError(f"can't scrub the log: {folder.watermark_path} can't be written")
            with opened(self._disk, folder.watermark_path) as fd:
                self._disk.sync(fd)
            # With the watermark's name, and any rename of a scrub that died.
            self._disk.sync_folder(folder.log)
            for n in sorted(wanted, reverse=True):
                if firsts[n] < firsts[n + 1]:  # A migration can seal one that has no events.
                    self._rewrite(chain[n], chain[n + 1], targets)

    def _rewrite(self, old: Header, following: Header, targets: Targets) -> None:
        header = msgspec.structs.replace(old, scrubs=old.scrubs + 1)
        pieces, is_changed, pace = [header.frame()], False, Pace()
        offset = len(pieces[0])

        def add(body: bytes) -> None:
            nonlocal offset
            pieces.append(frames.encode(body, offset, frames.seed_after(pieces[-1]), header.salt))
            offset += len(pieces[-1])

        for entries in FileReader(self._folder, old.first - 1).chunks():
            left = [scrubbed(it, targets) for it in entries]
            is_changed = is_changed or any(a is not b for a, b in zip(left, entries, strict=True))
            add(b"\n".join(map(_encode, left)))
            pace()
            if entries[-1].seq + 1 >= following.first:
                break
        if entries[-1].seq + 1 != following.first:
            raise StorageError(f"{self._folder.path(old.segment)} could not be read to its end")
        add(_encode(Seal(following.salt)))
        if is_changed:
            install(self._disk, self._folder.path(old.segment), b"".join(pieces))

    def drop_copies(self) -> None:
        """Torn tails, drafts that crashes have left, and the snapshots of format 1."""
        folder, disk = self._folder, self._disk
        with self._doing("scrub"):
            # A writer may be beginning the last segment, or the next.
            last = max(folder.numbers(), default=0)
            for name in disk.list(folder.log):
                is_draft = (found := _DRAFT.fullmatch(name)) and int(found[1]) < last
                if is_draft or name == "base.tmp" or name.startswith("torn-"):
                    with contextlib.suppress(FileNotFoundError):
                        disk.remove(f"{folder.log}/{name}")
            disk.sync_folder(folder.log)
            names = disk.list(folder.root)
            if "snapshots" in names and folder.chain()[-1].durafold == FORMAT:
                end_snapshots(folder)
            if "log.loading" in names:
                remove_folder(disk, f"{folder.log}.loading")
            disk.sync_folder(folder.root)

    def close(self) -> None:
        try:
            if self._has_draft:
                with contextlib.suppress(OSError):
                    self._disk.remove(self._draft)
        finally:
            self._disk.unlock(self._lock)
            self._disk.close(self._lock)


def take_upkeep(
    folder: Folder, new_salt: Callable[[], int], on_change: Callable[[], None]
) -> FileUpkeep | None:
    """Its lock is not in locks/, which may be deleted."""
    disk, path = folder.disk, f"{folder.log}/upkeep"
    try:
        with contextlib.ExitStack() as undo:
            fd = disk.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
            undo.callback(disk.close, fd)
            if not disk.try_lock(fd):
                return None
            undo.pop_all()
    except OSError as error:
        raise storage_error(error, f"lock {path}") from error
    return FileUpkeep(folder, fd, new_salt, on_change)
