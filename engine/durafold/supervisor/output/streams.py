"""Reads captured output. It needs no owner, and changes nothing."""

import contextlib
import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from durafold.os import inotify
from durafold.supervisor import layout
from durafold.supervisor.output import segments
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.lines import LONGEST_LINE
from durafold.supervisor.output.segments import Place

_CHUNK_BYTES = 1 << 16
_UNTIMED_CHUNK_BYTES = 1 << 20
_MTIME_RESOLUTION = 2.0


class Source(NamedTuple):
    name: str
    generation: int
    stream: str


class Chunk(NamedTuple):
    """Bytes that were captured at one time."""

    source: Source
    at: float
    offset: int
    data: bytes
    last: bool
    """Nothing has followed them so far."""


class Gap(NamedTuple):
    source: Source
    at: float
    """Of the bytes that follow."""
    offset: int
    size: int | None
    """None for the rest of this generation and all of the earlier ones."""
    unattended: bool = False
    """Instead, the generation ended with nobody there, which may have cost its last bytes."""


def names(data_dir: str) -> list[str]:
    """The processes that have written anything."""
    return sorted(segments.listing(os.path.join(data_dir, layout.OUTPUT)))


def merged(sources: Iterable[Iterable[Chunk | Gap]]) -> Iterator[Chunk | Gap]:
    """By time, with each source in its own order whatever the clock did."""
    return heapq.merge(*sources, key=attrgetter("at"))


class Reader:
    """One process's output, generation by generation. Each `read` goes on from the last."""

    def __init__(
        self, data_dir: str, name: str, streams: Sequence[str] = layout.STREAMS, timed: bool = True
    ) -> None:
        self._folder = os.path.join(data_dir, layout.OUTPUT, name)
        self._name = name
        self._timed = timed
        self._places = dict.fromkeys(streams, Place(0, 0))
        self._generations: list[int] = []
        self._listed_at = 0.0
        self._warned_until = 0.0
        self._was_deleted = False

    def read(self) -> Iterator[Chunk | Gap]:
        # Listed first: once a later generation has output, the present one has no more to come.
        for generation in self._unread_generations():
            yield from merged(self._read(generation, stream) for stream in self._places)
            yield from self._warn_if_unattended(generation)

    def _warn_if_unattended(self, generation: int) -> Iterator[Gap]:
        try:
            at = os.stat(f"{self._folder}/{generation}/{segments.UNATTENDED}").st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return
        if at > self._warned_until:
            self._warned_until = at
            stream, place = next(iter(self._places.items()))
            yield Gap(Source(self._name, generation, stream), at, place.offset, None, True)

    def keep_last(self, lines: int) -> None:
        """Skips all but that many lines of each stream."""
        if not lines:
            self._warned_until = time.time()
        for stream in self._places:
            place, wanted = Place(0, 0), lines
            for generation in reversed(self._unread_generations()):
                captured = self._captured(generation, stream)
                end = captured.end()
                offset, found = captured.back(end, wanted) if wanted else (end, 0)
                if (wanted := wanted - found) == 0:
                    place = Place(generation, offset)
                    break
            self._places[stream] = max(self._places[stream], place)

    def keep_since(self, moment: float) -> None:
        """Skips the lines that were complete before then."""
        self._warned_until = max(self._warned_until, moment)
        for stream in self._places:
            place = Place(0, 0)
            for generation in self._unread_generations():
                captured = self._captured(generation, stream)
                end = captured.end()
                if (offset := captured.offset_at(moment)) is not None:
                    floor = min(captured.read(max(offset - LONGEST_LINE, 0), 1).start, offset)
                    place = Place(generation, captured.back(offset + 1, 1, floor)[0])
                    break
                place = Place(generation, end)
            self._places[stream] = max(self._places[stream], place)

    def folders(self) -> Iterator[str]:
        """Where its next output will appear."""
        yield self._folder
        yield from (f"{self._folder}/{it}" for it in self._unread_generations()[-1:])

    def _captured(self, generation: int, stream: str) -> Captured:
        return Captured(f"{self._folder}/{generation}", stream)

    def _unread_generations(self) -> list[int]:
        try:
            changed_at = os.stat(self._folder).st_mtime
        except (FileNotFoundError, NotADirectoryError):
            self._was_deleted = True
            return []
        if self._was_deleted:
            self._start_over()
        now = time.time()
        if not changed_at + _MTIME_RESOLUTION < self._listed_at <= now:
            self._generations, self._listed_at = segments.generations(self._folder), now
        first = min(self._places.values()).generation
        self._generations = [number for number in self._generations if number >= first]
        return self._generations

    def _start_over(self) -> None:
        """A name that was forgotten counts from 1 again. A live process's offsets just go on."""
        for generation in segments.generations(self._folder)[:1]:
            folder = f"{self._folder}/{generation}"
            if starts := [at for it in layout.STREAMS for at in segments.starts(folder, it)]:
                self._was_deleted = False
                for stream, place in self._places.items():
                    own = segments.starts(folder, stream)
                    begins_anew = own[0] == 0 if own else not any(starts)
                    if generation < place.generation or begins_anew:
                        self._places[stream] = Place(0, 0)

    def _read(self, generation: int, stream: str) -> Iterator[Chunk | Gap]:
        place = self._places[stream]
        if generation < place.generation:
            return
        source, captured = (
            Source(self._name, generation, stream),
            self._captured(generation, stream),
        )
        if generation > place.generation:
            horizon = segments.horizon(self._folder).get(stream, place)
            if place < horizon and horizon.generation < generation:
                yield Gap(source._replace(generation=horizon.generation), 0.0, 0, None)
            place = self._places[stream] = Place(generation, 0)
        offset, end, at = place.offset, captured.end(), 0.0
        while offset < end:
            run = captured.read(offset, _CHUNK_BYTES if self._timed else _UNTIMED_CHUNK_BYTES)
            if run.end == offset:  # It has just been deleted.
                return
            self._places[stream] = Place(generation, run.end)
            pieces = [(run.end, at)]
            if self._timed and run.data:
                pieces = list(captured.times(run.start, run.end))
            if run.start > offset:
                yield Gap(source, pieces[0][1], offset, run.start - offset)
            offset = run.start
            for stop, at in pieces if run.data else ():
                data = run.data[offset - run.start : stop - run.start]
                yield Chunk(source, at, offset, data, stop == run.end and stop >= end)
                offset = stop


class Lookout:
    """Tells a follower when reading again is worth while, so that an idle one costs nothing."""

    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._notifier: inotify.Inotify | None = None
        self._watches: set[int] = set()
        self._complete = False

    def watch(self, readers: Callable[[], Iterable[Reader]]) -> None:
        """Call it before reading. A folder is watched before it is listed, so none is missed."""
        before, self._watches, self._complete = self._watches, set(), False
        with contextlib.suppress(OSError):  # The user's quota of watches is used up.
            self._notifier = notifier = self._notifier or inotify.Inotify()
            self._watches.add(notifier.add(self._data_dir, inotify.CREATE))
            self._add(notifier, os.path.join(self._data_dir, layout.OUTPUT))
            for reader in readers():
                for folder in reader.folders():
                    self._add(notifier, folder)
            for watch in before - self._watches:
                notifier.remove(watch)
            self._complete = True

    def _add(self, notifier: inotify.Inotify, folder: str) -> None:
        news = inotify.CREATE | inotify.CLOSE_WRITE | inotify.DELETE_SELF
        with contextlib.suppress(FileNotFoundError):
            self._watches.add(notifier.add(folder, news))

    def may_have_news(self) -> bool:
        """Since the last call."""
        return self._notifier is None or bool(self._notifier.fired()) or not self._complete


def why_not_started(data_dir: str, name: str, generation: int) -> str:
    """A failed spawn's own account. Unlike the event, it names the command or the folder."""
    path = layout.output_file(layout.output_folder(name, generation), "stderr")
    try:
        with open(os.path.join(data_dir, path), "rb") as file:
            text = file.read(2000).decode(errors="replace").strip()
    except OSError:
        return ""
    return text.removeprefix("durafold: ") if text.startswith("durafold: ") else ""
