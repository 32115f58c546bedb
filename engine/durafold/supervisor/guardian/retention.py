"""Keeps one process's output within its limit by dropping the oldest, with or without an owner."""

import contextlib
import functools
import heapq
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.output import segments

BLOCK = 4096
"""Charged for each file and folder, so that a crash loop's tiny generations count too."""

_SEGMENTS = 16
_UNLIMITED_SEGMENT_BYTES = 1 << 30


class _Segment(NamedTuple):
    changed_at: float
    stream: str
    start: int
    size: int


class Retention:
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
        sizes = (segments.size(f"{folder}/{name}") for name in segments.listing(folder))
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
                freed += segment.size + segments.size(file + segments.TIMES) + BLOCK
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
