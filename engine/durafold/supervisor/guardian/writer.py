"""Appends to one stream's segments. The files are the only record of how far it has come."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import ClassVar

from durafold.os import files
from durafold.supervisor.guardian import reserve
from durafold.supervisor.guardian.retention import BLOCK, retention_of
from durafold.supervisor.output import segments

_SAME_MOMENT = 0.005

Move = Callable[[int, int, int], int]
"""Given a file that is open at its end, its size and the most bytes to add: how many it added."""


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
        self.end = self._start + segments.size(self._path())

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
