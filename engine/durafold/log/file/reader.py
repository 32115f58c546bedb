"""Reads the durable entries of a file log, in order, without keeping writers waiting."""

import contextlib
import os
import sys
from collections.abc import Generator, Iterator

import msgspec

from durafold.core.errors import CorruptLog, HistoryCompacted, UnreadableEvent
from durafold.log.entry import Base, Entry
from durafold.log.file import frames
from durafold.log.file.attendance import attendance
from durafold.log.file.disk import opened, read_file, storage_error
from durafold.log.file.folder import Folder, Header, Place
from durafold.log.file.tail import Tail, survey
from durafold.log.file.watching import watch
from durafold.log.revisions import Attendance, Lineage

_CHUNK_BYTES = 128 << 10
_decode_entries = msgspec.json.Decoder(Entry).decode_lines


def _last_seq(lines: bytes) -> int:
    last: Entry = _decode_entries(lines[lines.rfind(b"\n", 0, -1) + 1 :])[-1]
    return last.seq


class FileReader:
    """Holds no descriptor and no lock between chunks, so it needs no closing."""

    _gives_empty_lists = False

    def __init__(self, folder: Folder, after: int) -> None:
        self._folder = folder
        self._after = after
        self._surveyed = False
        self.caught_up = False
        try:
            chain = folder.chain()
        except OSError as error:
            raise storage_error(error, f"read the log in {folder.root}") from error
        if after + 1 < chain[0].first:
            raise HistoryCompacted(chain[0].first)
        # The last segment may be the unused one of an interrupted roll, whose `first` means
        # nothing. Short of the watermark, only the seal before it can tell.
        mark = folder.watermark()
        if mark is None:  # An import may have died before it synced the name of `log/`.
            with contextlib.suppress(OSError):
                folder.disk.sync_folder(folder.root)
        trusted = max(mark.segment if mark else 0, chain[-1].segment - 1, chain[0].segment)
        self.enter([h for h in chain if h.segment <= trusted and h.first <= after + 1][-1])

    def enter(self, header: Header) -> None:
        self.header = header
        self.place = header.start()
        self.seed = header.seed()
        self.seq = header.first - 1

    def chunks(self) -> Iterator[list[Entry]]:
        try:
            yield from self._read_on()
        except OSError as error:
            raise storage_error(error, f"read the log in {self._folder.root}") from error

    def _read_on(self) -> Iterator[list[Entry]]:
        try:
            self.caught_up = False
            yield from self._read_to(self._watermark())
            end = self.place if self._plainly_ends() else self._settle()
            if end is not None:
                yield from self._read_to(end)
                self.caught_up = self._surveyed = True
        except (CorruptLog, FileNotFoundError) as error:
            base = self._folder.base_header()
            if base is not None and base.segment > self.place.segment:
                yield from self._outrun(base.segment, base.seq)
            elif isinstance(error, FileNotFoundError):
                path = self._folder.path(self.place.segment)
                raise CorruptLog(path, 0, "this segment is missing") from None
            else:
                raise

    def _outrun(self, first_kept: int, base_seq: int) -> Iterator[list[Entry]]:
        """Compaction removed our segment. That only matters if it held events we still want."""
        if base_seq > max(self.seq, self._after):
            raise HistoryCompacted(base_seq + 1) from None
        header = self._folder.header(first_kept)
        self.enter(header)
        yield from self.chunks()

    def _watermark(self) -> Place:
        mark = self._folder.watermark()
        if mark is None:
            return self.place
        if mark.log != self.header.log:
            raise CorruptLog(self._folder.watermark_path, 0, "the log was replaced by another")
        return max(self.place, Place(mark.segment, mark.offset))

    def _plainly_ends(self) -> bool:
        """Whether nothing follows, which needs no lock to see."""
        if self._surveyed:
            # Only a power cut leaves bytes after a gap, and no reader outlives one.
            path = self._folder.path(self.place.segment)
            return read_file(self._folder.disk, path, self.place.offset - 1, 2) in (b"\n", b"\n\0")
        try:
            tail = survey(self._folder, self.header, self.place.offset)
        except CorruptLog:
            return False  # Perhaps only a writer at work.
        return tail.last is None and not tail.torn

    def _settle(self) -> Place | None:
        """Where the log ends, made durable up to there; None while a writer holds the lock."""
        folder, disk = self._folder, self._folder.disk
        with opened(disk, folder.root, os.O_RDONLY | os.O_DIRECTORY) as lock:
            if not disk.try_lock(lock, shared=True):
                return None
            try:
                header, start = self._known_durable()
                tail = survey(folder, header, start.offset)
                if tail.last is not None:
                    with opened(disk, folder.path(tail.last[0].segment)) as fd:
                        disk.sync(fd)
                return tail.end
            finally:
                disk.unlock(lock)

    def _known_durable(self) -> tuple[Header, Place]:
        place = self._watermark()
        same = place.segment == self.header.segment
        header = self.header if same else self._folder.header(place.segment)
        return header, place

    def _read_to(self, end: Place) -> Iterator[list[Entry]]:
        """Everything in front of `end` was durable once, so any fault there is corruption."""
        while self.place < end:
            offset = self.place.offset
            sound = self._next_frames(end)
            events, seal = frames.split_seal(sound)
            entries, seq = self._decode(events, offset) if events else ([], self.seq)
            if entries:  # Before the place moves on, since this can fail.
                self._folder.read_revisions(self.header.log)
            if seal is None:
                self.place = Place(self.place.segment, offset + len(sound))
                self.seq, self.seed = seq, frames.seed_after(sound)
            else:
                following = self._folder.successor(self.header, seal)
                if following.first != seq + 1:
                    path = self._folder.path(following.segment)
                    raise CorruptLog(path, 0, f"it starts at {following.first}, not {seq + 1}")
                self.enter(following)
            if entries or self._gives_empty_lists:
                yield entries

    def _next_frames(self, end: Place) -> bytes:
        segment, offset = self.place.segment, self.place.offset
        path = self._folder.path(segment)
        size = _CHUNK_BYTES
        while True:
            wanted = min(size, end.offset - offset) if segment == end.segment else size
            data = read_file(self._folder.disk, path, offset, wanted)
            if length := frames.sound_length(data, self.seed):
                return data[:length]
            if (whole := frames.has_frame_end(data)) or len(data) < size:
                cut = len(data) < wanted and not whole
                problem = "the file is cut short" if cut else "a frame fails its checksum"
                raise CorruptLog(path, offset, f"{problem} after event {self.seq}")
            size *= 4

    def _decode(self, lines: bytes, offset: int) -> tuple[list[Entry], int]:
        """The wanted entries, and the `seq` of the last line."""
        try:
            # Seeking: the last line tells whether the rest matter.
            if self.seq < self._after and (last := _last_seq(lines)) <= self._after:
                return [], last
            entries: list[Entry] = _decode_entries(lines)
        except (ValueError, RecursionError):
            raise self._unreadable(lines) from None
        if entries[0].seq != self.seq + 1 or entries[-1].seq != self.seq + len(entries):
            raise self._out_of_sequence(offset)
        if self.seq < self._after:
            del entries[: self._after - self.seq]
        return entries, entries[-1].seq

    def _out_of_sequence(self, offset: int) -> CorruptLog:
        path = self._folder.path(self.place.segment)
        return CorruptLog(path, offset, f"the events after {self.seq} are out of sequence")

    def _unreadable(self, lines: bytes) -> UnreadableEvent:
        seq = self.seq
        for seq, text in enumerate(lines.splitlines(), self.seq + 1):
            try:
                msgspec.json.decode(text, type=Entry)
            except (ValueError, RecursionError) as error:
                return UnreadableEvent(seq, "unknown type", f"its envelope is wrong: {error}")
        return UnreadableEvent(seq, "unknown type", "its envelope is wrong")


class FileSelection(FileReader):
    """Decodes only the lines in which the machine and the key are spelled out.

    Every byte is still checksummed: damage to a key would otherwise hide an event in silence. An
    index would spare that pass, but readers may not write one, and writers would pay for it.
    """

    _gives_empty_lists = True

    def __init__(self, folder: Folder, after: int, machine: str | None, key: str | None) -> None:
        super().__init__(folder, after)
        self._machine, self._key = machine, key
        named = {"machine": machine, "key": key}
        wanted = {name: value for name, value in named.items() if value is not None}
        self._spelling = msgspec.json.encode(wanted)[1:-1]

    def _decode(self, lines: bytes, offset: int) -> tuple[list[Entry], int]:
        if not self._spelling:
            return super()._decode(lines, offset)
        found, end = [], 0
        try:
            last = _last_seq(lines)
            while last > self._after and (at := lines.find(self._spelling, end)) >= 0:
                end = lines.index(b"\n", at) + 1
                found.append(lines[lines.rfind(b"\n", 0, at) + 1 : end])
            entries: list[Entry] = _decode_entries(b"".join(found)) if found else []
        except (ValueError, RecursionError):
            raise self._unreadable(lines) from None
        if last <= self.seq or (entries and entries[0].seq <= self.seq):
            raise self._out_of_sequence(offset)
        return [  # An event's own fields can hold the same spelling.
            entry
            for entry in entries
            if entry.seq > self._after
            and self._machine in (None, entry.machine)
            and self._key in (None, entry.key)
        ], last


class FileSource:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.lineage = folder.lineage
        self._identity = ""

    def read_revisions(self) -> Lineage:
        try:
            return self.folder.read_revisions(self.identity())
        except OSError as error:
            raise storage_error(error, f"read {self.folder.revisions_path}") from error

    def attendance(self, now: int) -> Attendance:
        try:
            return attendance(self.folder, now)
        except OSError as error:
            raise storage_error(error, f"read {self.folder.locks}") from error

    def identity(self) -> str:
        if not self._identity:
            self._identity = self._first_header().log
        return self._identity

    def first_seq(self) -> int:
        return self._first_header().first

    def last_seq(self) -> int:
        reader = self.reader(sys.maxsize)
        for _ in reader.chunks():
            pass
        return reader.seq

    def tail(self) -> Tail:
        """What lies past the watermark. Only under a lock does it hold still."""
        header, place = self.reader(self.first_seq() - 1)._known_durable()
        return survey(self.folder, header, place.offset)

    def base(self) -> Base | None:
        try:
            return self.folder.base()
        except OSError as error:
            raise storage_error(error, f"read {self.folder.base_path}") from error

    def reader(self, after: int) -> FileReader:
        return FileReader(self.folder, after)

    def select(self, after: int, machine: str | None, key: str | None) -> FileSelection:
        return FileSelection(self.folder, after, machine, key)

    def changes(self) -> Generator[object, None, None]:
        return watch(self.folder.log)

    def close(self) -> None:
        """Nothing is held between calls."""

    def load_snapshot(self, machine: str) -> bytes | None:
        try:
            data = read_file(self.folder.disk, self._snapshot_path(machine))
        except OSError:
            return None
        return data if frames.sound_length(data) == len(data) else None

    def _snapshot_path(self, machine: str) -> str:
        return os.path.join(self.folder.snapshots, f"{machine}.snapshot")

    def _first_header(self) -> Header:
        """The others are checked by every reader, and a long log has hundreds."""
        try:
            return self.folder.chain(only_first=True)[0]
        except OSError as error:
            raise storage_error(error, f"read the log in {self.folder.root}") from error
