"""Appends to one stream's segments, and drops the oldest to stay within the limit.

The files are the only record of how far it has come.
"""

import contextlib
import functools
import heapq
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.guardian import reserve
from durafold.supervisor.output import segments

_SAME_MOMENT = 0.005

Move = Callable[[int, int, int], int]
"""Given a file that is open at its end, its size and the most bytes to add: how many it added."""

BLOCK = 4096
"""Charged for each file and folder, so that a crash loop's tiny generations count too."""

_SEGMENTS = 16
_UNLIMITED_SEGMENT_BYTES = 1 << 30


class Writer:
    _stamped_last: ClassVar[tuple[str, float]] = ("", 0.0)

    def __init__(self, folder: str, stream: str, mark: str) -> None:
        """`mark` is a file elsewhere, which keeps offsets rising even if `folder` is deleted."""
        self._folder, self._stream, self._mark = folder, stream, mark
        process_folder, self._generation = os.path.split(folder)
        self._retention = retention_of(process_folder)
        starts = segments.starts(folder, stream)
        marked, ceiling = files.read_json(mark) or (0, 0)
        self._start = starts[-1] if starts and starts[-1] >= marked else ceiling
        self._ceiling = ceiling if self._start == marked else 0
        self._stamp_bytes = 0
        self.end = self._start + files.size(self._path())

    def _path(self) -> str:
        return segments.path(self._folder, self._stream, self._start)

    def append(self, move: Move, most: int) -> int:
        segment = self._retention.make_room(self._generation)
        # Opened for each move, so that the file may be deleted or emptied to free space.
        file = self._reopen(segment)
        if file is None:
            file = self._roll(segment)
        try:
            self._stamp()
            size = self.end - self._start
            moved = move(file, size, min(most, segment - size, self._ceiling - self.end))
        finally:
            os.close(file)
        self.end += moved
        self._retention.charge(moved)
        return moved

    def _reopen(self, segment: int) -> int | None:
        size = self.end - self._start
        if self.end >= self._ceiling or size + self._stamp_bytes >= segment:
            return None
        try:
            file = os.open(self._path(), os.O_WRONLY)
        except FileNotFoundError:
            return None
        if os.lseek(file, 0, os.SEEK_END) != size:
            os.close(file)
            return None
        return file

    def _roll(self, segment: int) -> int:
        files.make_folders(self._folder)
        path = segments.path(self._folder, self._stream, self.end)
        file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._start, self._ceiling, self._stamp_bytes = self.end, self.end + segment, 0
        self._retention.charge(4 * BLOCK)  # The segment, its times, its folder and the spool.
        with contextlib.suppress(OSError):
            files.write_json(self._mark, (self._start, self._ceiling))
        return file

    def _stamp(self) -> None:
        """Before the bytes, so that none is without a time. They are kept even if this fails."""
        path, now = self._path() + segments.TIMES, time.time()
        last_path, last_at = Writer._stamped_last
        if path == last_path and 0 <= now - last_at < _SAME_MOMENT:
            return
        with contextlib.suppress(OSError):
            file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                size = os.lseek(file, 0, os.SEEK_END)
                size -= size % segments.STAMP.size
                self._stamp_bytes = size + os.pwrite(file, segments.STAMP.pack(self.end, now), size)
            finally:
                os.close(file)
            self._retention.charge(segments.STAMP.size)
            Writer._stamped_last = path, now

    def resume_after(self, dropped: int) -> bool:
        """Leaves a hole for that many bytes, unless the disk is still full."""
        start = self.end
        try:
            files.make_folders(self._folder)
            # Room for more than the next few bytes, or a disk at its brim would be cut into shreds.
            if not reserve.has_room(self._folder):
                return False
            self.end += dropped
            following = segments.path(self._folder, self._stream, self.end)
            files.write_json(following + segments.DROPPED, start)
            os.close(self._roll(self._retention.make_room(self._generation)))
        except OSError:
            self.end = start
            return False
        return True

    def give_up(self, lost: int) -> None:
        """Ends the stream with a hole. An empty file often fits where the bytes did not."""
        self.end += lost
        with contextlib.suppress(OSError):
            os.close(self._roll(0))


class _Segment(NamedTuple):
    changed_at: float
    stream: str
    start: int
    size: int


class Retention:
    """Keeps one process's output within its limit, with or without an owner."""

    def __init__(self, process_folder: str) -> None:
        self._folder = process_folder
        output, key = os.path.split(process_folder)
        self._governed = os.path.basename(output) == layout.OUTPUT
        self._settings = os.path.join(os.path.dirname(output), segments.SETTINGS)
        self._name = segments.configured_name(key)
        self._used: int | None = None
        """Never less than the truth, so the folder is measured only when the limit seems near."""

    def _limit(self) -> int | None:
        if not self._governed:
            return None
        try:
            stat = os.stat(self._settings)
            plan = _read_plan(self._settings, stat.st_ino, stat.st_mtime_ns)
            limit: int | None = plan["processes"].get(self._name, plan["usual"])["limit"]
        except (OSError, KeyError, TypeError):
            return segments.DEFAULT_LIMIT
        return limit

    def charge(self, size: int) -> None:
        if self._used is not None:
            self._used += size

    def make_room(self, generation: str) -> int:
        """Returns the size of a segment, for which there now is room."""
        if (limit := self._limit()) is None:
            return _UNLIMITED_SEGMENT_BYTES
        segment = limit // _SEGMENTS
        spare = segment + 8 * BLOCK
        if self._used is None or self._used + spare > limit:
            self._used = sum(map(self._weigh, segments.generations(self._folder)))
            if self._used + spare > limit:
                self._used -= self._drop(self._used + spare + segment - limit, generation, segment)
        return segment

    def _weigh(self, generation: int) -> int:
        folder = f"{self._folder}/{generation}"
        sizes = (files.size(f"{folder}/{name}") for name in segments.listing(folder))
        return BLOCK + sum(BLOCK + size for size in sizes)

    def _drop(self, excess: int, live: str, segment_bytes: int) -> int:
        horizon, freed = segments.horizon(self._folder), 0
        doomed: list[str] = []
        emptied: list[str] = []
        for generation in segments.generations(self._folder):
            folder, is_live = f"{self._folder}/{generation}", str(generation) == live
            spared = segment_bytes if is_live else -1
            streams = (_segments(folder, stream, spared) for stream in layout.STREAMS)
            before = freed
            for segment in heapq.merge(*streams):
                if freed >= excess:
                    break
                file = segments.path(folder, segment.stream, segment.start)
                # In this order, a kill between them leaves no orphan.
                doomed += file + segments.TIMES, file + segments.DROPPED, file
                freed += segment.size + files.size(file + segments.TIMES) + BLOCK
                horizon[segment.stream] = segments.Place(generation, segment.start + segment.size)
            else:
                if not is_live:
                    emptied.append(folder)
                    freed = before + self._weigh(generation)
            if freed >= excess:
                break
        # First, so that no kill leaves a hole unexplained. A full disk must be relieved anyway.
        with contextlib.suppress(OSError):
            files.write_json(f"{self._folder}/{segments.HORIZON}", horizon)
        for file in doomed:
            with contextlib.suppress(OSError):
                os.unlink(file)
        for folder in emptied:
            with contextlib.suppress(OSError):
                for name in os.listdir(folder):
                    os.unlink(f"{folder}/{name}")
                os.rmdir(folder)
        return freed


def _segments(folder: str, stream: str, spared: int) -> Iterator[_Segment]:
    """Oldest first. The last is left out unless it is above `spared`, as after a lowered limit."""
    starts = segments.starts(folder, stream)
    for start in starts:
        with contextlib.suppress(FileNotFoundError):
            stat = os.stat(segments.path(folder, stream, start))
            if start != starts[-1] or stat.st_size > spared:
                yield _Segment(stat.st_mtime, stream, start, stat.st_size)


@functools.lru_cache(maxsize=1)
def _read_plan(path: str, *version: int) -> Any:
    return files.read_json(path)["plan"]


@functools.lru_cache(maxsize=4096)
def retention_of(process_folder: str) -> Retention:
    """One for both streams and all generations, which share the limit."""
    return Retention(process_folder)
