"""Appends to a file log: creation, recovery, group commit, and segment rolls.

A writer takes the lock, catches up, decides, writes one frame, fsyncs, publishes the watermark and
unlocks. Only then are senders answered. A segment ends in zeros while it is open, because an fsync
is quicker when the file does not grow. Its successor is created before it is sealed, so a seal
without a successor always means a lost file.

The watermark is a lower bound, and is fsynced on a clean close. A writer that finds a frame past it
writes that frame again and syncs it before deciding, since after a failed fsync the kernel holds
such pages as clean.
"""

import contextlib
import errno
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import msgspec

from durafold.core.errors import (
    CorruptLog,
    DiskFull,
    LogMissing,
    OutcomeUnknown,
    StorageError,
)
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.file import frames, rates
from durafold.log.file.attendance import Attending
from durafold.log.file.disk import install, make_folders, opened, storage_error, write_all
from durafold.log.file.folder import (
    FORMAT,
    Folder,
    Header,
    Place,
    Seal,
    revisions_frame,
    watermark_frame,
)
from durafold.log.file.locks import WriteLock, take_claim
from durafold.log.file.reader import FileReader, FileSource
from durafold.log.file.snapshots import end_snapshots
from durafold.log.file.tail import survey
from durafold.log.rates import Asking, Grant
from durafold.log.revisions import Presence, Revision
from durafold.log.store import Claim, Upkeep, older_engine

SEGMENT_BYTES = 4 << 20
"""Opening scans the last segment, so this bounds the time that takes."""

_PADDING_BYTES = 256 << 10
_PIECE_BYTES = 16 << 10
"""Linux caches a larger write as one unit, which every later fsync into it would walk."""
_NOT_OURS_TO_SYNC = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL)
"""What a folder on the way up answers when it is closed to us, or on a read-only mount."""
_encode = msgspec.json.Encoder().encode


class _Cursor(FileReader):
    """A reader that mends the tail, where a plain one only looks past it."""

    _checks_every_header = True

    def __init__(self, store: "FileStore", after: int) -> None:
        super().__init__(store.folder, after)
        self._store = store

    def chunks(self) -> Iterator[list[Entry]]:
        if self.caught_up and self._store._nothing_follows(self.header, self.place):
            return iter(())
        return super().chunks()

    def _settle(self) -> Place | None:
        lock = self._store._lock
        borrowed = not lock.held
        if borrowed and not lock.acquire_if_free():
            return None
        try:
            return self._store._recover(*self._known_durable())
        except OSError as error:
            failure = storage_error(error, f"recover the log in {self._folder.root}")
            if borrowed and isinstance(failure, DiskFull):
                return None  # Reading goes on, and the next append tries again.
            raise failure from error
        finally:
            if borrowed:
                lock.release()


class FileStore(FileSource):
    lease: float | None = None

    def __init__(
        self, folder: Folder, new_id: Callable[[], str], segment_bytes: int = SEGMENT_BYTES
    ) -> None:
        super().__init__(folder)
        self._disk = disk = folder.disk
        self._new_id = new_id
        self._segment_bytes = segment_bytes
        self._cursor: _Cursor | None = None
        self._fd: int | None = None
        self._watermark: int | None = None
        self._stamp: object = None
        self._segment = self._inode = self._allocated = 0
        self._padding = min(_PADDING_BYTES, segment_bytes) // 16
        self._wrote = self._broken = False
        self._attending = Attending(folder)
        self._first: tuple[Header, list[int | None]] | None = None
        self._sized = (0, 0)
        """A segment, and the bytes in those before it."""
        try:
            make_folders(disk, folder.log)
            # Every open store shares this lock, and `repair` needs it alone.
            self._presence = disk.open(folder.log, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise storage_error(error, f"keep a log in {folder.root}") from error
        try:
            self._lock = WriteLock(folder)
        except BaseException:
            disk.close(self._presence)
            raise

    def prepare(self) -> bool:
        try:
            if not self._disk.try_lock(self._presence, shared=True):
                return False
            if self.folder.watermark() is None:
                if not self._lock.acquire():
                    return False
                try:
                    self._create()
                finally:
                    self._lock.release()
        except OSError as error:
            raise storage_error(error, f"create a log in {self.folder.root}") from error
        return True

    def _create(self) -> None:
        """Also finishes for a creator that died: until there is a watermark, any name on the way
        to the first segment may be unsynced."""
        created = None
        try:
            self.folder.chain()
        except LogMissing:
            created = Header(FORMAT, self._new_id(), 1, 1, self._new_salt())
            install(self._disk, self.folder.path(1), created.frame())
        else:
            self._disk.sync_folder(self.folder.log)
        path = self.folder.log
        while path != (path := os.path.dirname(path)):
            try:
                self._disk.sync_folder(path)
            except OSError as error:
                if error.errno not in _NOT_OURS_TO_SYNC:
                    raise
        if created is not None:
            self._publish(watermark_frame(created.log, created.start()))

    def load(
        self,
        identity: str,
        base: NewBase | None,
        chunks: Iterable[list[Entry]],
        revisions: Sequence[Revision] = (),
    ) -> None:
        from durafold.log.file import loading

        loading.load(
            self.folder, identity, revisions, base, chunks, self._new_id, self._segment_bytes
        )

    def _new_salt(self) -> int:
        return zlib.crc32(self._new_id().encode())

    def cursor(self, after: int) -> FileReader:
        self._cursor = _Cursor(self, after)
        return self._cursor

    def try_lock(self) -> bool:
        return self._lock.acquire()

    def unlock(self) -> None:
        self._lock.release()

    def holder(self) -> str:
        return self._lock.holder()

    def add_revisions(self, added: Sequence[Revision]) -> None:
        cursor, folder = self._ready(), self.folder
        try:
            if cursor.header.durafold < FORMAT:
                self._migrate(cursor)
            log = cursor.header.log
            revisions = (*folder.read_revisions(log).revisions, *added)
            install(self._disk, folder.revisions_path, revisions_frame(log, revisions))
        except OSError as error:
            raise storage_error(error, f"write {folder.revisions_path}") from error

    def attend(self, here: Collection[Presence], now: int) -> None:
        try:
            if not self._attending.has_begun:
                self._disk.sync_folder(self.folder.log)  # Whoever added the revision may have died.
            self._attending.note(here, now)
        except OSError as error:
            raise storage_error(error, f"write in {self.folder.locks}") from error

    def take_starts(self, asking: Asking, now: int) -> Grant | None:
        return rates.take_starts(self.folder, asking, now)

    def note_held_back(self, reasons: Mapping[tuple[str, str], str], now: int, span: int) -> None:
        rates.note_held_back(self.folder, reasons, now + span)

    def claim(self, machine: str, shard: int) -> Claim | None:
        return take_claim(self.folder, f"effects-{machine}-{shard}")

    def _open(self, segment: int) -> int:
        if self._fd is None or segment != self._segment:
            self._close_segment()
            self._fd = self._disk.open(self.folder.path(segment), os.O_RDWR)
            found = self._disk.stat(self._fd)
            self._segment, self._inode, self._allocated = segment, found.st_ino, found.st_size
        return self._fd

    def _close_segment(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            self._disk.close(fd)

    def _nothing_follows(self, header: Header, place: Place) -> bool:
        """The whole cost of catching up when nobody else has written."""
        try:
            if (fd := self._fd) is None or place.segment != self._segment:
                fd = self._open(place.segment)
                if self.folder.header(place.segment) != header:
                    raise FileNotFoundError  # It has been scrubbed.
            # Appending to a file that was deleted or replaced would lose acknowledged events. The
            # folder is asked first, since a stat of the file slows its next fsync by half.
            stamp = self._disk.stamp(self.folder.log)
            if stamp is None or stamp != self._stamp:
                self._close_watermark()
                if self._disk.stat(self.folder.path(place.segment)).st_ino != self._inode:
                    raise FileNotFoundError
                self._stamp = stamp
            return self._disk.read(fd, 2, place.offset - 1) in (b"\n", b"\n\0")
        except (OSError, CorruptLog):
            self._close_segment()  # The reader meets it again, and names it.
            return False

    def _recover(self, header: Header, known: Place) -> Place:
        """Under the lock: make the last sound frame durable, and clear a torn one."""
        disk, folder = self._disk, self.folder
        self._lock.confirm()
        tail = survey(folder, header, known.offset)
        if tail.last is not None:
            # After a failed fsync the kernel holds these pages as clean, so write them again.
            place, frame = tail.last
            fd = self._open(place.segment)
            write_all(disk, fd, frame, place.offset)
            try:
                self._sync(fd)
            except OutcomeUnknown:
                # It may have been acknowledged, so it stays: dirty, for a reader's fsync to store.
                with contextlib.suppress(OSError):
                    write_all(disk, fd, frame, place.offset)
                raise
        self._publish(watermark_frame(header.log, tail.end))
        if tail.torn:
            name = f"torn-{tail.end.segment:08}-{tail.end.offset}-{zlib.crc32(tail.torn):08x}"
            with contextlib.suppress(FileNotFoundError):  # A scrub deletes such copies.
                install(disk, os.path.join(folder.log, name), tail.torn)
            # No fsync of its own: until the next append's, all that can come back is a tear.
            self._take_back(self._open(tail.end.segment), tail.end.offset)
        return tail.end

    def append(self, entries: list[Entry]) -> None:
        cursor = self._ready()
        try:
            if cursor.place.offset >= self._segment_bytes and self._may_roll(cursor):
                self._roll(cursor)
            mark = self._write_frame(cursor, b"\n".join(map(_encode, entries)))
        except OSError as error:
            raise storage_error(error, f"append to the log in {self.folder.root}") from error
        cursor.seq = entries[-1].seq
        self._publish(mark)

    def _ready(self) -> _Cursor:
        if self._broken:
            raise StorageError(f"an fsync in {self.folder.root} has failed: open the log anew")
        self._lock.confirm()
        assert self._cursor is not None and self._cursor.caught_up
        return self._cursor

    def _write_frame(self, cursor: _Cursor, body: bytes, pad: bool = True) -> bytes:
        """Returns the watermark that vouches for it."""
        disk, segment, offset = self._disk, cursor.place.segment, cursor.place.offset
        if (fd := self._fd) is None or segment != self._segment:
            fd = self._open(segment)
        frame = frames.encode(body, offset, cursor.seed, cursor.header.salt)
        end = offset + len(frame)
        try:
            write_all(disk, fd, frame, offset)
        except OSError:
            with contextlib.suppress(OSError):  # If the part stays, it is cleared as a tear.
                self._take_back(fd, offset)
            raise
        if not pad:
            with contextlib.suppress(OSError):
                disk.truncate(fd, end)
        elif end > self._allocated:
            self._pad(fd, end)
        disk.begin_sync(fd, offset, len(frame))  # The next two lines run while the disk works.
        place, seed = Place(segment, end), frames.seed_after(frame)
        mark = watermark_frame(cursor.header.log, place)
        try:
            self._sync(fd)
        except OutcomeUnknown:
            # The page cache still shows the frame, and a reader must not take it for durable.
            with contextlib.suppress(OSError):
                self._take_back(fd, offset)
            raise
        self._wrote = True
        cursor.place, cursor.seed = place, seed
        return mark

    def _pad(self, fd: int, end: int) -> None:
        """An fsync is quicker when the file does not grow, so grow it ahead, with zeros."""
        size = max(0, min(self._padding, self._segment_bytes - end))
        self._padding = min(self._padding * 2, _PADDING_BYTES)
        self._allocated = end + size
        with contextlib.suppress(OSError):
            for start in range(0, size, _PIECE_BYTES):
                write_all(self._disk, fd, bytes(min(_PIECE_BYTES, size - start)), end + start)

    def _take_back(self, fd: int, offset: int) -> None:
        self._allocated = offset
        self._disk.truncate(fd, offset)

    def _sync(self, fd: int) -> None:
        try:
            self._disk.sync(fd)
        except OSError as error:
            self._broken = True
            raise OutcomeUnknown(
                f"fsync of {self.folder.path(self._segment)} failed: {error.strerror}. The last "
                "commit may or may not be in the log. Reopen it, and repeat that by its command_id"
            ) from error

    def _may_roll(self, cursor: _Cursor) -> bool:
        return cursor.seq >= cursor.header.first and not self._disk.is_short_of_room()

    def _roll(self, cursor: _Cursor, format: int = 0) -> None:
        """The next segment comes first, so a seal without one always means a lost file."""
        old = cursor.header
        number = old.segment + 1
        # A repeated roll keeps its salt: a power cut may bring back a seal whose fsync failed.
        repeated = number in self.folder.numbers()
        salt = self.folder.header(number).salt if repeated else self._new_salt()
        header = Header(format or old.durafold, old.log, number, cursor.seq + 1, salt)
        install(self._disk, self.folder.path(header.segment), header.frame())
        self._write_frame(cursor, _encode(Seal(header.salt)), pad=False)
        cursor.enter(header)
        self._publish(watermark_frame(header.log, cursor.place))

    def _publish(self, mark: bytes) -> None:
        try:
            if self._watermark is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
                self._watermark = self._disk.open(self.folder.watermark_path, flags)
            write_all(self._disk, self._watermark, mark, 0)
        except OSError:
            self._close_watermark()  # It is only a lower bound: everyone looks past it.

    def _close_watermark(self) -> None:
        if self._watermark is not None:
            fd, self._watermark = self._watermark, None
            self._disk.close(fd)

    def _sizes(self, last: int) -> list[tuple[Header, int]]:
        return [
            (header, self._disk.stat(self.folder.path(header.segment)).st_size)
            for header in self.folder.chain()
            if header.segment < last
        ]

    def outgrown(self, limit: int) -> bool:
        assert self._cursor is not None
        place = self._cursor.place
        if self._sized[0] != place.segment:
            with contextlib.suppress(OSError):
                self._sized = (place.segment, sum(size for _, size in self._sizes(place.segment)))
        # Another process may have let the open segment grow past our own size for one.
        return self._sized[1] + max(place.offset, self._segment_bytes) + self._segment_bytes > limit

    def follow_first_seq(self) -> int:
        """A compaction replaces the base, and then removes the first segment."""
        if self._first is None or self._first[1] != self._stamp_of_the_start(self._first[0]):
            header = self._first_header()
            stamp = self._stamp_of_the_start(header)
            if self._first_header() != header:
                return self.first_seq()
            self._first = header, stamp
        return self._first[0].first

    def _stamp_of_the_start(self, first: Header) -> list[int | None]:
        inodes: list[int | None] = []
        for path in (self.folder.base_path, self.folder.path(first.segment)):
            try:
                inodes.append(self._disk.stat(path).st_ino)
            except OSError:
                inodes.append(None)
        return inodes

    def compaction_point(self, keep_bytes: int) -> int:
        cursor = self._ready()
        try:
            if cursor.place.offset > keep_bytes and self._may_roll(cursor):
                self._roll(cursor)
            first, kept = cursor.header.first, cursor.place.offset
            for header, size in reversed(self._sizes(cursor.place.segment)):
                kept += size
                if kept > keep_bytes:
                    break
                first = header.first
        except OSError as error:
            raise storage_error(error, f"compact the log in {self.folder.root}") from error
        return first - 1

    def migrate(self) -> None:
        cursor = self._ready()
        if cursor.header.durafold == FORMAT:
            return
        try:
            try:
                is_alone = self._disk.try_lock(self._presence)
            finally:
                self._disk.try_lock(self._presence, shared=True)
            if not is_alone:
                raise older_engine()
            self._migrate(cursor)
        except OSError as error:
            raise storage_error(error, f"migrate the log in {self.folder.root}") from error

    def _migrate(self, cursor: _Cursor) -> None:
        with contextlib.suppress(OSError):  # An erasure makes sure of it.
            end_snapshots(self.folder)
        self._roll(cursor, FORMAT)

    def note_erasing(self, erasing: Erasing | None) -> None:
        self._ready()
        path = self.folder.erasing_path
        try:
            if erasing is not None:
                install(self._disk, path, frames.encode(_encode(erasing)))
            else:  # If it comes back, a scrub finds nothing to do.
                with contextlib.suppress(FileNotFoundError):
                    self._disk.remove(path)
        except OSError as error:
            raise storage_error(error, f"write {path}") from error

    def to_scrub(self) -> tuple[Erasing | None, int]:
        return self.erasing(), self._ready().seq

    def note_scrubbed(self, upto: int) -> None:
        if (left := self.erasing()) is not None:
            is_done = left.until <= upto or self._ready().seq == upto
            self.note_erasing(None if is_done else Erasing(upto, left.until, left.due))

    def seal(self, seq: int) -> None:
        cursor = self._ready()
        try:
            if self._disk.is_short_of_room():  # A scrub would take what room there is.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if seq >= cursor.header.first:
                self._roll(cursor)
        except OSError as error:
            raise storage_error(error, f"begin a segment in {self.folder.log}") from error
        self._publish(watermark_frame(cursor.header.log, cursor.place))

    def upkeep(self) -> Upkeep | None:
        from durafold.log.file.upkeep import take_upkeep

        def forget_sizes() -> None:
            self._sized = (0, 0)

        return take_upkeep(self.folder, self._new_salt, forget_sizes)

    def close(self) -> None:
        try:
            if self._wrote and not self._broken:
                with contextlib.suppress(OSError, StorageError):
                    self._close_cleanly()
        finally:
            self._close_segment()
            self._close_watermark()
            super().close()
            self._attending.close()
            self._lock.close()
            self._disk.close(self._presence)

    def _close_cleanly(self) -> None:
        """A durable watermark vouches for the last frame, which nothing else does."""
        disk, cursor = self._disk, self._cursor
        with opened(disk, self.folder.watermark_path, os.O_WRONLY) as fd:
            disk.sync(fd)
        disk.sync_folder(self.folder.log)
        if (
            cursor
            and self._lock.acquire_if_free()
            and self._nothing_follows(cursor.header, cursor.place)
        ):
            disk.truncate(self._open(cursor.place.segment), cursor.place.offset)
