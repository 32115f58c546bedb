"""Reads one stream of one generation, across its segments, while they are written and dropped."""

import bisect
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from durafold.os import files
from durafold.supervisor.output import segments
from durafold.supervisor.output.segments import STAMP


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
            for offset, then in self._stamps(segment, lambda offset, _: offset > start):
                if at and position < min(offset, end):
                    position = min(offset, end)
                    yield position, at
                if position == end:
                    return
                at = then
        if position < end:
            yield end, at

    def offset_at(self, time: float) -> int | None:
        """Of the first byte captured at that time or later, if there is one."""
        for segment in self._starts():
            for offset, at in self._stamps(segment, lambda _, at: at >= time):
                if at >= time:
                    return offset
        return None

    def _stamps(
        self, segment: int, is_late: Callable[[int, float], bool]
    ) -> Iterator[tuple[int, float]]:
        """A segment's offsets and times, from the last that is not late on. They stay on disk."""
        path = self._path(segment)
        with contextlib.suppress(FileNotFoundError):
            if not (count := files.size(path + segments.TIMES) // STAMP.size):
                yield segment, os.stat(path).st_mtime  # The disk was full, or the power cut.
                return
            with open(path + segments.TIMES, "rb") as file:

                def stamp(index: int) -> tuple[int, float]:
                    file.seek(index * STAMP.size)
                    return STAMP.unpack(file.read(STAMP.size).ljust(STAMP.size, b"\0"))

                late = bisect.bisect_left(range(count), True, key=lambda it: is_late(*stamp(it)))
                yield from map(stamp, range(max(late - 1, 0), count))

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
