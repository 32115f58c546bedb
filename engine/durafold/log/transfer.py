"""A whole log as JSON lines, out of any source and into any store.

    {"durafold_export":2,"log":ID,"first_seq":N,"last_seq":M,"check":...}
    {"revisions":[...],"check":...}  not in format 1
    {"makers":{...},"check":...}     the base, if N is above 1: who made it,
    {"part":{...},"check":...}       each of its parts,
    {"part":null,"check":...}        and its end. Format 1 has one line, {"base":{...}}
    {"seq":N,...,"check":...}        each entry, as every store keeps it
    {"end":M,"check":...}

`check` is the CRC-32 of the file up to there, so the first line that was changed can be named.

An export fails, and says to try again, if the base is replaced while it reads that. One that began
before a scrub ended may have the erased data, which the first engine scrubs after an import.
"""

import re
import time
from collections.abc import Callable, Iterator
from typing import IO, Annotated, TypeVar
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from durafold.core import limits
from durafold.core.errors import HistoryCompacted, Refused, UnreadableEvent, UnsupportedFormat
from durafold.log.base import FirstBase, Maker, NewBase, Part, WholeBase, parse
from durafold.log.entry import Entry
from durafold.log.revisions import Revision
from durafold.log.store import Reader, Source

FORMAT = 2
_HEADER_BYTES = 4096
_ENTRY_BYTES = 4 * limits.COMMIT_BYTES
_BASE_BYTES = 1 << 30
_CHUNK_BYTES = 256 << 10
_PATIENCE_SECONDS = 10.0
_LAST_MICROSECOND = 253_402_300_799_999_999
"""Of the year 9999."""

_MARK = b',"check":"'
_CHECK_BYTES = len(_MARK) + 10
# JSON lets DEL and the C1 controls stand as they are, and a terminal obeys them.
_CONTROL = re.compile(rb"\x7f|\xc2[\x80-\x9f]")
_ESCAPE = re.compile(rb"\\\\|\\u00(7f|[89][0-9a-f])")

_encode = msgspec.json.Encoder().encode
_decode_entry = msgspec.json.Decoder(Entry).decode

T = TypeVar("T")
Report = Callable[[int, int], None]
"""Is told how many events are done, and of how many."""


class Header(Struct, frozen=True):
    durafold_export: int
    log: Annotated[str, Meta(pattern=r"^[0-9A-Za-z_-]{1,64}\Z")]
    first_seq: Annotated[int, Meta(ge=1, lt=1 << 62)]
    last_seq: Annotated[int, Meta(ge=0, lt=1 << 62)]

    @property
    def events(self) -> int:
        return self.last_seq - self.first_seq + 1


class _Version(Struct):
    durafold_export: int


class _RevisionsLine(Struct):
    revisions: list[Revision]


class _BaseLine(Struct):
    base: FirstBase


class _MakersLine(Struct):
    makers: dict[str, Maker]


class _PartLine(Struct):
    part: Part | None


class _End(Struct):
    end: int


class Export:
    """The log as it was when this was made. Writers may go on, and are never kept waiting."""

    def __init__(self, source: Source) -> None:
        while True:
            self._base = source.base()
            start = self._base.seq if self._base else 0
            try:
                self._reader = source.reader(start)
                break
            except HistoryCompacted:
                if source.first_seq() <= start + 1:
                    raise
        self.header = Header(FORMAT, source.identity(), start + 1, source.last_seq())
        self._revisions = list(source.read_revisions().revisions)  # Last, so that it lacks none.
        self._crc = 0

    def pieces(self, progress: Report) -> Iterator[bytes]:
        """Raises HistoryCompacted if a compaction overtakes it."""
        header = self.header
        yield self._line(header)
        yield self._line(_RevisionsLine(self._revisions))
        if self._base is not None:
            base = self._base.copy()
            yield self._line(_MakersLine(base.makers))
            yield from (self._line(_PartLine(part)) for part in base.parts)
            yield self._line(_PartLine(None))
        for entries in _entries(self._reader, header.first_seq - 1, header.last_seq):
            yield b"".join(map(self._line, entries))
            progress(entries[-1].seq - header.first_seq + 1, header.events)
        yield self._line(_End(header.last_seq))

    def _line(self, value: Struct) -> bytes:
        body = _encode(value)[:-1]
        if not body.isascii() or b"\x7f" in body:
            body = _CONTROL.sub(lambda found: b"\\u%04x" % found[0][-1], body)
        self._crc = crc32(body, self._crc)
        return b'%b,"check":"%08x"}\n' % (body, self._crc)


def _entries(reader: Reader, seq: int, last: int) -> Iterator[list[Entry]]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while seq < last:
        for entries in reader.chunks():
            del entries[last - seq :]
            yield entries
            if (seq := entries[-1].seq) == last:
                return
            deadline = time.monotonic() + _PATIENCE_SECONDS
        if time.monotonic() > deadline:
            raise Refused("log_busy", f"the log could not be read up to event {last}: try again")
        time.sleep(0.005)  # A writer is recovering the events that we have seen past the watermark.


class Import:
    """Reads an export. `header`, `revisions`, `base` and `chunks` are what `Store.load` takes.
    The base's parts can only be read before the first chunk."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._number = self._crc = 0
        self.header = self._read_header()
        self.revisions = self._read_revisions() if self.header.durafold_export > 1 else []
        self.base = self._read_base() if self.header.first_seq > 1 else None

    def chunks(self, progress: Report) -> Iterator[list[Entry]]:
        """Only when this ends without an error is the file known to be whole."""
        header, size, commit = self.header, 0, 0
        chunk: list[Entry] = []
        for _ in self.base.parts if self.base else ():  # Those that the caller has not read.
            pass
        for seq in range(header.first_seq, header.last_seq + 1):
            line = self._checked(self._next(_ENTRY_BYTES))
            entry = self._entry(line, seq, commit)
            commit = entry.commit or seq
            if size >= _CHUNK_BYTES and not entry.commit:
                yield chunk
                progress(seq - header.first_seq, header.events)
                chunk, size = [], 0
            chunk.append(entry)
            size += len(line)
        self._read_end()
        if chunk:
            yield chunk

    def _read_header(self) -> Header:
        line = self._file.readline(_HEADER_BYTES).removeprefix(b"\xef\xbb\xbf")
        self._number = 1
        if not line.startswith(b'{"durafold_export":'):
            raise Refused("bad_export", f"{self._name} {_what_else(line)}. Nothing was imported")
        body = self._checked(line)
        if not 1 <= (version := self._decode(body, _Version).durafold_export) <= FORMAT:
            raise UnsupportedFormat(
                f"{self._name} has export format {version}, and this durafold reads up to "
                f"format {FORMAT}: upgrade durafold"
            )
        header = self._decode(body, Header)
        if header.events < 0:
            raise self._wrong("has a last_seq that lies before its first_seq")
        return header

    def _read_revisions(self) -> list[Revision]:
        return self._decode(self._checked(self._next(_ENTRY_BYTES)), _RevisionsLine).revisions

    def _read_base(self) -> NewBase:
        seq, line = self.header.first_seq - 1, self._checked(self._next(_BASE_BYTES))
        if self.header.durafold_export > 1:
            return NewBase(seq, self._decode(line, _MakersLine).makers, self._read_parts(seq))
        base = self._decode(line, _BaseLine).base
        if base.seq != seq:
            raise self._wrong(f"has a base at event {base.seq}, not {seq}")
        try:
            return WholeBase(seq, lambda: base.machines).copy()
        except UnreadableEvent as error:
            raise self._wrong(f"has a malformed base: {error.problem}") from None

    def _read_parts(self, seq: int) -> Iterator[Part]:
        lasts: dict[str, str] = {}
        while part := self._decode(self._checked(self._next(_BASE_BYTES)), _PartLine).part:
            try:
                keys = list(parse(part.table, seq).instances)
            except UnreadableEvent as error:
                raise self._wrong(f"has a malformed base: {error.problem}") from None
            order = [lasts.get(part.machine, ""), *keys, part.last]
            if order != sorted(order) or order[0] in keys:
                raise self._wrong("has a part of the base that is out of order")
            lasts[part.machine] = part.last
            yield part

    def _entry(self, line: bytes, seq: int, commit: int) -> Entry:
        try:
            entry: Entry = _decode_entry(line)
        except (ValueError, RecursionError) as error:
            raise self._wrong(f"is not an event: {error}") from None
        if entry.seq != seq:
            raise self._wrong(f"has event {entry.seq}, where {seq} belongs")
        if entry.commit not in (0, commit):
            raise self._wrong(f"continues commit {entry.commit}, which is not the one before it")
        if not 0 <= entry.at <= _LAST_MICROSECOND or memoryview(entry.data)[0] != ord("{"):
            raise self._wrong("is not an event: its time or its data is impossible")
        return entry

    def _read_end(self) -> None:
        end = self._decode(self._checked(self._next(_ENTRY_BYTES)), _End).end
        if end != self.header.last_seq:
            raise self._wrong(f"ends the log at event {end}, not {self.header.last_seq}")
        if self._file.read(_HEADER_BYTES).strip() or self._file.read(1):
            raise self._wrong("ends the export, but more follows")

    def _next(self, limit: int) -> bytes:
        line = self._file.readline(limit + 1)
        if not line:
            raise self._cut_short("after")
        self._number += 1
        if len(line) > limit:
            raise self._wrong(f"has more than {limit:,} bytes")
        return line

    def _checked(self, line: bytes) -> bytes:
        """The line as it was encoded. Its ending may have been converted on the way."""
        text = line.rstrip(b"\r\n")
        body, self._crc = text[:-_CHECK_BYTES], crc32(text[:-_CHECK_BYTES], self._crc)
        if text[-_CHECK_BYTES:] != b'%b%08x"}' % (_MARK, self._crc):
            if not line.endswith(b"\n"):
                raise self._cut_short("in")
            raise self._wrong("fails its checksum: it was edited, or a line was added or removed")
        if b"\\u00" in body:
            body = _ESCAPE.sub(lambda it: chr(int(it[1], 16)).encode() if it[1] else it[0], body)
        if not body.isascii():
            try:
                body.decode()  # The decoder does not look into an event's data.
            except UnicodeDecodeError:
                raise self._wrong("is not UTF-8") from None
        return body + b"}"

    def _decode(self, line: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(line, type=shape)
        except (ValueError, RecursionError) as error:
            raise self._wrong(f"is malformed: {error}") from None

    def _wrong(self, problem: str) -> Refused:
        return Refused(
            "bad_export", f"line {self._number:,} of {self._name} {problem}. Nothing was imported"
        )

    def _cut_short(self, where: str) -> Refused:
        return Refused(
            "bad_export",
            f"{self._name} is cut short {where} line {self._number:,}: the export or a copy of it "
            "did not finish. Nothing was imported",
        )


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty"
    if b'{"durafold_export":'.startswith(start):
        return "is cut short in line 1"
    if start.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        return "is compressed: unpack it into a pipe, as in `zcat FILE | durafold import -`"
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "was converted to UTF-16: use the file as `durafold export` wrote it"
    return "does not begin as `durafold export` begins a file: it is something else, or was edited"
