"""Reads one stream of one generation, across its segments, while they are written and dropped."""

import bisect
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from durafold.os import files
from durafold.supervisor.output import segments
from durafold.supervisor.output.segments import STAMP

_STAMPS_AT_ONCE = 256


class Run(NamedTuple):
    """Bytes that follow each other in the stream."""

    start: int
    data: bytes
    before_hole: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class Captured:
    def __init__(self, folder: str, stream: str) -> None:
        self.folder = folder
        self.stream = stream

    def _path(self, start: int) -> str:
        return segments.path(self.folder, self.stream, start)

    def _starts(self, offset: int = 0) -> list[int]:
        """Of the segment that has `offset`, and of the later ones."""
        starts = segments.starts(self.folder, self.stream)
        return starts[max(bisect.bisect_right(starts, offset) - 1, 0) :]

    def spans(self) -> list[tuple[int, int]]:
        return [(start, start + files.size(self._path(start))) for start in self._starts()]

    def end(self) -> int:
        starts = self._starts()
        return starts[-1] + files.size(self._path(starts[-1])) if starts else 0

    def read(self, offset: int, most: int) -> Run:
        """From `offset`, or from the end of the hole that it is in."""
        # Listed first: a segment that has a successor has no more to come.
        starts, data = self._starts(offset), b""
        for start in starts:
            if start > offset + len(data):
                # A listing can miss a segment that is made while it runs.
                if offset + len(data) not in starts and files.size(self._path(offset + len(data))):
                    return Run(offset, data)
                if data:
                    return Run(offset, data, before_hole=True)
                offset = start
            with contextlib.suppress(FileNotFoundError), open(self._path(start), "rb", 0) as file:
                file.seek(offset + len(data) - start)
                data += file.read(most - len(data))
            if len(data) == most:
                break
        return Run(offset, data)

    def sync(self, offset: int) -> None:
        """Makes the bytes from `offset` on outlast a power cut."""
        for start in self._starts(offset):
            with contextlib.suppress(FileNotFoundError), open(self._path(start), "rb", 0) as file:
                os.fdatasync(file.fileno())

    def times(self, start: int, end: int) -> Iterator[tuple[int, float]]:
        """Cuts a range where its time changes: the end of each piece, and when it was captured."""
        position, at = start, 0.0
        for segment in self._starts(start):
            for offset, then in self._stamps(segment, start):
                if at and position < min(offset, end):
                    position = min(offset, end)
                    yield position, at
                if position == end:
                    return
                at = then
        if position < end:
            yield end, at

    def _stamps(self, segment: int, offset: int) -> Iterator[tuple[int, float]]:
        """From the one that covers `offset` on."""
        with contextlib.suppress(FileNotFoundError), _Stamps(self._path(segment)) as stamps:
            first = max(bisect.bisect_right(stamps, offset, key=lambda it: it[0]) - 1, 0)
            if not len(stamps):  # The disk was full, or the power cut.
                yield segment, os.stat(self._path(segment)).st_mtime
            yield from stamps.onwards(first)

    def offset_at(self, time: float) -> int | None:
        """Of the first byte captured at that time or later, if there is one."""
        for segment in self._starts():
            with contextlib.suppress(FileNotFoundError), _Stamps(self._path(segment)) as stamps:
                if (found := bisect.bisect_left(stamps, time, key=lambda it: it[1])) < len(stamps):
                    return stamps[found][0]
                if not len(stamps) and os.stat(self._path(segment)).st_mtime >= time:
                    return segment
        return None

    def back(self, end: int, lines: int, floor: int = 0) -> tuple[int, int]:
        """Where the last `lines` lines before `end` begin, and how many of them there are."""
        found, offset = 0, end
        for start, stop in reversed(self.spans()):
            start, stop = max(start, floor), min(stop, end)
            while stop > start:
                offset = max(start, stop - (1 << 16))
                run = self.read(offset, stop - offset)
                data = run.data if run.start == offset else b""
                position = len(data) - (stop == end)  # The last byte ends a line, whatever it is.
                if (count := data.count(b"\n", 0, position)) >= lines - found:
                    for _ in range(lines - found):
                        position = data.rfind(b"\n", 0, position)
                    return offset + position + 1, lines
                found, stop = found + count, offset
        return floor, found + (offset < end)


class _Stamps:
    """A segment's times, as a sequence that stays on disk."""

    def __init__(self, segment: str) -> None:
        self._file, self._count = -1, 0
        with contextlib.suppress(FileNotFoundError):
            self._file = os.open(segment + segments.TIMES, os.O_RDONLY)
            self._count = os.fstat(self._file).st_size // STAMP.size

    def __enter__(self) -> "_Stamps":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file >= 0:
            os.close(self._file)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[int, float]:
        return STAMP.unpack(self._read(index, 1))

    def onwards(self, first: int) -> Iterator[tuple[int, float]]:
        for index in range(first, self._count, _STAMPS_AT_ONCE):
            yield from STAMP.iter_unpack(
                self._read(index, min(_STAMPS_AT_ONCE, self._count - index))
            )

    def _read(self, index: int, count: int) -> bytes:
        size = count * STAMP.size
        return os.pread(self._file, size, index * STAMP.size).ljust(size, b"\0")
