"""The files of a log, and the checks that they belong together. It changes nothing.

log/00000001.log   segments: a header frame, a frame per fsync, then a seal that names the next
log/watermark      how far the log is known to be durable; a lower bound
log/base           what compaction left in place of the first segments
log/revisions      the versions of each machine's code that have opened the log
log/torn-*         copies of the tails that recovery cleared
log/erasing        is there while an erasure is still to be scrubbed
log/upkeep         a file to flock, for compacting and scrubbing
table/             the table of instances, which can be rebuilt
locks/             files to flock; deleting them is harmless
"""

import functools
import os
import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec import Struct

from durafold.core.errors import CorruptLog, LogMissing, UnsupportedFormat
from durafold.log.file import frames
from durafold.log.file.disk import Disk, read_file
from durafold.log.revisions import Lineage, Revision

FORMAT = 2
"""A log of format 1 has no revisions. With its first, it goes on in a segment of this one."""
WATERMARK_BYTES = 192
"""Always this long, so that it is overwritten in place, within one sector, on a full disk too."""

_SEGMENT = re.compile(r"(\d{8,})\.log")
_HEAD_BYTES = 512

T = TypeVar("T")


class Header(Struct, frozen=True, omit_defaults=True):
    durafold: int
    """The format version."""
    log: str
    segment: int
    first: int
    """The `seq` of its first event."""
    salt: int
    scrubs: int = 0
    """How often it has been rewritten, which changes every offset and checksum in it."""

    def frame(self) -> bytes:
        return frames.encode(msgspec.json.encode(self))

    def start(self) -> "Place":
        return Place(self.segment, len(self.frame()))

    def seed(self) -> int:
        return frames.seed_after(self.frame())


class Seal(Struct, frozen=True):
    next: int
    """The salt of the next segment."""


class Place(Struct, frozen=True, order=True, gc=False):
    """A point between two frames."""

    segment: int
    offset: int


class Watermark(Struct, frozen=True):
    log: str
    segment: int
    offset: int
    pid: int


def watermark_frame(log: str, place: Place) -> bytes:
    return frames.finish(_watermark_template(log, place.segment, os.getpid()) % place.offset)


@functools.lru_cache(maxsize=64)
def _watermark_template(log: str, segment: int, pid: int) -> bytes:
    """The frame up to its last CRC, with room for the offset. One is written at every commit."""
    room = 10**19
    body = msgspec.json.encode(Watermark(log, segment, room, pid))
    frame = frames.encode(body[:-1].ljust(WATERMARK_BYTES - frames.OVERHEAD - 1) + b"}")
    head = frame[: -frames.LINK].replace(b"%", b"%%")
    return head.replace(b'"offset":%d' % room, b'"offset":%-20d')


class BaseHeader(Struct, frozen=True):
    log: str
    segment: int
    """The first one that is kept."""
    seq: int
    salt: int = 0
    manifest: int = 0
    """The offset of the list of its parts. 0 in format 1, which has none."""


class _Revisions(Struct):
    log: str
    revisions: list[Revision]


def revisions_frame(log: str, revisions: Iterable[Revision]) -> bytes:
    return frames.encode(msgspec.json.encode(_Revisions(log, list(revisions))))


class _Version(Struct):
    durafold: int


def _first_frame(data: bytes, shape: type[T]) -> T | None:
    line = data[: data.find(b"\n") + 1]
    try:
        return msgspec.json.decode(line, type=shape) if frames.sound_length(line) else None
    except (ValueError, RecursionError):
        return None


def decode_frame(path: str, frame: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(frame, type=shape)
    except (ValueError, RecursionError) as error:
        raise CorruptLog(
            path, 0, f"its {shape.__name__.lower().strip('_')} is malformed: {error}"
        ) from None


class Folder:
    def __init__(self, disk: Disk, root: str) -> None:
        self.disk = disk
        self.root = root
        self.log = os.path.join(root, "log")
        self.locks = os.path.join(root, "locks")
        self.table = os.path.join(root, "table")
        self.watermark_path = os.path.join(self.log, "watermark")
        self.base_path = os.path.join(self.log, "base")
        self.lineage = Lineage()
        self._revisions_size = 0

    @property
    def revisions_path(self) -> str:
        return f"{self.log}/revisions"

    def read_revisions(self, log: str) -> Lineage:
        """The file only grows, so its size tells whether there is news."""
        path = self.revisions_path
        try:
            if self.disk.stat(path).st_size == self._revisions_size > 0:
                return self.lineage
            data = read_file(self.disk, path)
        except FileNotFoundError:
            return self.lineage
        if not data or frames.sound_length(data) != len(data):
            raise CorruptLog(path, 0, "the list of revisions fails its checksum")
        found = decode_frame(path, data, _Revisions)
        if found.log != log:
            raise CorruptLog(path, 0, "it belongs to another log")
        self.lineage.learn(found.revisions)
        self._revisions_size = len(data)
        return self.lineage

    def path(self, segment: int) -> str:
        return f"{self.log}/{segment:08}.log"

    def numbers(self) -> list[int]:
        """Of all the segment files, wanted or not."""
        try:
            names = self.disk.list(self.log)
        except FileNotFoundError:
            return []
        return sorted(int(match[1]) for match in map(_SEGMENT.fullmatch, names) if match)

    def header(self, segment: int) -> Header:
        path = self.path(segment)
        try:
            data = read_file(self.disk, path, 0, _HEAD_BYTES)
        except FileNotFoundError:
            raise CorruptLog(path, 0, "this segment is missing") from None
        version = _first_frame(data, _Version)
        if version is not None and not 1 <= version.durafold <= FORMAT:
            raise UnsupportedFormat(
                f"{path} has log format {version.durafold}, and this durafold reads up to "
                f"format {FORMAT}: upgrade durafold"
            )
        header = _first_frame(data, Header)
        if header is None:
            raise CorruptLog(path, 0, "its header fails its checksum")
        if header.segment != segment:
            raise CorruptLog(path, 0, f"it is a copy of segment {header.segment}")
        return header

    def watermark(self) -> Watermark | None:
        for _ in range(3):  # A read can overlap the writer's overwrite.
            try:
                data = read_file(self.disk, self.watermark_path, 0, WATERMARK_BYTES)
            except OSError:
                return None
            if (mark := _first_frame(data, Watermark)) is not None:
                return mark
        return None

    def base_header(self) -> BaseHeader | None:
        try:
            data = read_file(self.disk, self.base_path, 0, _HEAD_BYTES)
        except FileNotFoundError:
            return None
        header = _first_frame(data, BaseHeader)
        if header is None:
            raise CorruptLog(self.base_path, 0, "its header fails its checksum")
        return header

    @property
    def erasing_path(self) -> str:
        return f"{self.log}/erasing"

    def segment_with(self, seq: int) -> tuple[Header, Place] | None:
        """By bisection, with the watermark. None where only the whole chain can tell."""
        try:
            base, mark = self.base_header(), self.watermark()
            low, found = base.segment if base else 1, None
            if mark is None or seq <= (base.seq if base else 0) + 1:
                return None
            high = mark.segment
            while low <= high:
                # Most readers want the newest.
                header = self.header(high if high == mark.segment else (low + high) // 2)
                if header.first <= seq:
                    low, found = header.segment + 1, header
                else:
                    high = header.segment - 1
        except CorruptLog:
            return None
        return (
            (found, Place(mark.segment, mark.offset)) if found and found.log == mark.log else None
        )

    def chain(self, only_first: bool = False) -> list[Header]:
        """The headers of the kept segments, oldest first."""
        while True:
            base = self.base_header()
            try:
                return self._chain(base, only_first)
            except CorruptLog:
                if self.base_header() == base:  # Otherwise a compaction moved things as we looked.
                    raise

    def _chain(self, base: BaseHeader | None, only_first: bool) -> list[Header]:
        mark = self.watermark()
        numbers = self.numbers()
        if not (numbers or mark or base):
            raise LogMissing(f"there is no durafold log in {self.root}")
        first = base.segment if base else 1
        last = first if only_first else max(first, mark.segment if mark else 0, *numbers[-1:])
        headers = [self.header(number) for number in range(first, last + 1)]
        identity = base.log if base else mark.log if mark else headers[0].log
        if mark and mark.log != identity:
            raise CorruptLog(self.watermark_path, 0, "it belongs to another log than the base")
        for header in headers:
            if header.log != identity:
                raise CorruptLog(self.path(header.segment), 0, "it belongs to another log")
        wanted = base.seq + 1 if base else 1
        if headers[0].first != wanted:
            raise CorruptLog(
                self.path(first), 0, f"it starts at event {headers[0].first}, not {wanted}"
            )
        return headers

    def successor(self, header: Header, seal: bytes) -> Header:
        """The segment that the seal of `header`'s segment names."""
        following = self.header(header.segment + 1)
        named = decode_frame(self.path(header.segment), seal, Seal).next
        if (following.log, following.salt) != (header.log, named):
            raise CorruptLog(
                self.path(following.segment), 0, "it belongs to another log, or a copy of this one"
            )
        return following
