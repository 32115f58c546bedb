"""Reads the durable entries of a file log, in order, without keeping writers waiting."""

import contextlib
import os
import re
import sys
from collections.abc import Generator, Iterator
from functools import cached_property

import msgspec

from durafold.core.errors import CorruptLog, HistoryCompacted, StorageError, UnreadableEvent
from durafold.log.base import Base
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.file import frames
from durafold.log.file.attendance import attendance
from durafold.log.file.base import read_base
from durafold.log.file.disk import Disk, opened, read_file, storage_error
from durafold.log.file.folder import BaseHeader, Folder, Header, Place
from durafold.log.file.tail import Tail, survey
from durafold.log.file.watching import watch
from durafold.log.revisions import Attendance, Lineage
from durafold.log.spans import GAP, Spans, pairs
from durafold.log.store import Selection
from durafold.log.table.database import Database

_CHUNK_BYTES = 128 << 10
_PROBE_BYTES = 4096
_LINE = re.compile(rb'\n\{"seq":(\d+),')
_decode_entries = msgspec.json.Decoder(Entry).decode_lines


def _last_seq(lines: bytes) -> int:
    last: Entry = _decode_entries(lines[lines.rfind(b"\n", 0, -1) + 1 :])[-1]
    return last.seq


class FileReader:
    """Holds no descriptor and no lock between chunks, so it needs no closing."""

    _gives_empty_lists = False
    _checks_every_header = False
    header: Header
    place: Place
    seed: int
    seq: int

    def __init__(self, folder: Folder, after: int) -> None:
        self._folder = folder
        self._after = after
        self._surveyed = False
        self.caught_up = False
        try:
            found = folder.segment_with(after + 1)
            if found is None or self._checks_every_header:
                self._enter_by_the_chain()
            else:
                self.enter(found[0])
            if found is not None and found[0] == self.header and after - self.seq > GAP:
                with contextlib.suppress(FileNotFoundError):  # Reading names it.
                    self._seek(found[1])
        except OSError as error:
            raise storage_error(error, f"read the log in {folder.root}") from error

    def _enter_by_the_chain(self) -> None:
        folder, after, chain = self._folder, self._after, self._folder.chain()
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

    def _seek(self, durable: Place) -> None:
        """To a frame shortly before the first wanted event. Nothing that is read here is trusted:
        that frame is checked like any other."""
        disk, segment = self._folder.disk, self.place.segment
        with opened(disk, self._folder.path(segment)) as fd:
            low = self.place.offset
            high = durable.offset if durable.segment == segment else disk.stat(fd).st_size
            while high - low > _PROBE_BYTES:
                line = _LINE.search(disk.read(fd, _PROBE_BYTES, middle := (low + high) // 2))
                if line and int(line[1]) <= self._after and middle + line.start() < high - 1:
                    low = middle + line.start() + 1
                else:
                    high = middle
            for size in (_PROBE_BYTES, _CHUNK_BYTES, 16 * _CHUNK_BYTES):
                if frame := frames.find_frame(disk.read(fd, size, low), self.header.salt):
                    break
            if frame is None or not self.place.offset < frame[0] <= low:
                return
            data = disk.read(fd, 64, frame[0] - frames.LINK)
        link, line = data[: frames.LINK], _LINE.match(data, frames.LINK - 1)
        is_linked = frames.is_link(link) and frames.seed_after(link) == frame[1]
        if is_linked and line and int(line[1]) <= self._after:
            self.place, self.seed, self.seq = Place(segment, frame[0]), frame[1], int(line[1]) - 1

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
        end = self.place
        try:
            self.caught_up = False
            yield from self._read_to(end := self._watermark())
            settled = self.place if self._plainly_ends() else self._settle()
            if settled is not None:
                yield from self._read_to(end := settled)
                self.caught_up = self._surveyed = True
        except (CorruptLog, FileNotFoundError) as error:
            base = self._folder.base_header()
            if base is not None and base.segment > self.place.segment:
                yield from self._outrun(base.segment, base.seq)
            elif isinstance(error, FileNotFoundError):
                path = self._folder.path(self.place.segment)
                raise CorruptLog(path, 0, "this segment is missing") from None
            elif (header := self._folder.header(self.place.segment)).scrubs > self.header.scrubs:
                self._after = max(self._after, self.seq)
                self.enter(header)
                yield from self.chunks()
            elif header.scrubs and end.segment == header.segment < self._watermark().segment:
                yield from self.chunks()  # It was scrubbed before we got there, so `end` is void.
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
            end = read_file(self._folder.disk, path, self.place.offset - 1, 2)
            if end == b"\n" and self._folder.header(self.place.segment) != self.header:
                raise CorruptLog(path, 0, "it was replaced")  # By a scrub, or it is an error.
            return end in (b"\n", b"\n\0")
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

    Every byte is still checksummed: damage to a key would otherwise hide an event in silence.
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
        self.scratch: str | None = folder.root if type(folder.disk) is Disk else None
        self._identity = ""
        self._base: tuple[BaseHeader, Base] | None = None

    @cached_property
    def database(self) -> Database:
        return self.folder.disk.database(self.folder.table)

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
            header = self.folder.base_header()
        except OSError as error:
            raise storage_error(error, f"read {self.folder.base_path}") from error
        if header is None:
            return None
        if (known := self._base) is None or known[0] != header:
            known = self._base = header, read_base(self.folder, header)
        return known[1]

    def erasing(self) -> Erasing | None:
        path = self.folder.erasing_path
        try:
            data = read_file(self.folder.disk, path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise storage_error(error, f"read {path}") from error
        with contextlib.suppress(ValueError, RecursionError):
            if frames.sound_length(data) == len(data):
                return msgspec.json.decode(data, type=Erasing)
        return Erasing()  # To scrub all again does no harm.

    def reader(self, after: int) -> FileReader:
        return FileReader(self.folder, after)

    def select(self, after: int, machine: str | None, key: str | None) -> Selection:
        if machine is not None and key is not None and self.database.exists():
            from durafold.log.table.history import Located, locate

            if after + 1 < (first := self.first_seq()):
                raise HistoryCompacted(first)
            if (found := locate(self, machine, key, after)) is not None and found[1] >= first:
                rest = FileSelection(self.folder, found[1], machine, key)
                return Located(self.events(machine, key, found[0]), after, found[1], rest)
        return FileSelection(self.folder, after, machine, key)

    def events(self, machine: str, key: str, spans: Spans) -> Iterator[list[Entry]]:
        for first, last in pairs(spans):
            selection = FileSelection(self.folder, first - 1, machine, key)
            for entries in selection.chunks():
                if some := [it for it in entries if it.seq <= last]:
                    yield some
                if selection.seq >= last:
                    break
            else:
                raise StorageError(f"the log could not be read up to event {last}: try again")

    def changes(self) -> Generator[object, None, None]:
        return watch(self.folder.log)

    def close(self) -> None:
        self.database.close()

    def _first_header(self) -> Header:
        """The others are checked by every reader, and a long log has hundreds."""
        try:
            return self.folder.chain(only_first=True)[0]
        except OSError as error:
            raise storage_error(error, f"read the log in {self.folder.root}") from error
