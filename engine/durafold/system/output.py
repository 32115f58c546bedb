"""Reads captured output. It needs no owner, and changes nothing."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from durafold.system import layout

_CHUNK_BYTES = 1 << 18
_MTIME_RESOLUTION = 2.0


class Chunk(NamedTuple):
    name: str
    generation: int
    stream: str
    data: bytes


def names(data_dir: str) -> list[str]:
    """The processes that have written anything."""
    return sorted(_listing(os.path.join(data_dir, layout.OUTPUT)))


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class Reader:
    """One process's output, generation by generation. Each `read` goes on from the last."""

    def __init__(self, data_dir: str, name: str, streams: Sequence[str] = layout.STREAMS) -> None:
        self._data_dir = data_dir
        self._name = name
        self._offsets = dict.fromkeys(streams, 0)
        self._generation = 0
        self._listed_at = 0.0

    def read(self) -> Iterator[Chunk]:
        # Listed first: once a later generation has output, the present one has no more to come.
        later = self._later_generations()
        yield from self._read_generation()
        for self._generation in later:
            self._offsets = dict.fromkeys(self._offsets, 0)
            yield from self._read_generation()

    def skip_to_end(self) -> None:
        self._generation = max(self._later_generations(), default=self._generation)
        self._offsets = {stream: self._size(stream) for stream in self._offsets}

    def _later_generations(self) -> list[int]:
        folder = os.path.join(self._data_dir, layout.OUTPUT, self._name)
        try:
            changed_at = os.stat(folder).st_mtime
        except FileNotFoundError:
            return []
        now = time.time()
        if changed_at + _MTIME_RESOLUTION < self._listed_at <= now:
            return []
        self._listed_at = now
        numbers = (int(entry) for entry in _listing(folder) if entry.isdecimal())
        return sorted(number for number in numbers if number > self._generation)

    def _path(self, stream: str) -> str:
        folder = layout.output_folder(self._name, self._generation)
        return os.path.join(self._data_dir, layout.output_file(folder, stream))

    def _size(self, stream: str) -> int:
        try:
            return os.stat(self._path(stream)).st_size
        except FileNotFoundError:
            return 0

    def _read_generation(self) -> Iterator[Chunk]:
        for stream, offset in self._offsets.items():
            end = self._size(stream)
            if end < offset:  # The file was emptied or deleted.
                offset = self._offsets[stream] = 0
            if end == offset:
                continue
            try:
                file = open(self._path(stream), "rb", buffering=0)  # noqa: SIM115
            except FileNotFoundError:
                continue
            with file:
                file.seek(offset)
                while data := file.read(min(_CHUNK_BYTES, end - self._offsets[stream])):
                    self._offsets[stream] += len(data)
                    yield Chunk(self._name, self._generation, stream, data)


def why_not_started(data_dir: str, name: str, generation: int) -> str:
    """A failed spawn's own account. Unlike the event, it names the command or the folder."""
    path = layout.output_file(layout.output_folder(name, generation), "stderr")
    try:
        with open(os.path.join(data_dir, path), "rb") as file:
            text = file.read(2000).decode(errors="replace").strip()
    except OSError:
        return ""
    return text.removeprefix("durafold: ") if text.startswith("durafold: ") else ""
