"""Puts any number of entries in the order of their instances, in bounded memory."""

import contextlib
import heapq
import operator
import os
import tempfile
from collections.abc import Iterator
from typing import IO

import msgspec

from durafold.log.entry import Entry
from durafold.log.file.disk import storage_error

_RUN_BYTES = 4 << 20
_BLOCK_BYTES = 8 << 10
_ENTRY_BYTES = 200
_SORTING = "sort the events in a temporary file"

_name = operator.attrgetter("machine", "key")
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Entry]).decode


def _size(entry: Entry) -> int:
    size = _ENTRY_BYTES + len(entry.key) + len(entry.data) + len(entry.cause)
    for effect in entry.opened:
        size += _ENTRY_BYTES + len(effect.data)
    return size


class Sorter:
    """What does not fit in memory goes in sorted runs to a file without a name, in `folder`."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._entries: list[Entry] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None
        self._runs: list[list[int]] = []
        """Of each, where its blocks begin, and where the last one ends."""

    def add(self, entries: list[Entry]) -> None:
        self._entries += entries
        self._bytes += sum(map(_size, entries))
        if self._bytes >= _RUN_BYTES:
            try:
                self._spill()
            except OSError as error:
                raise storage_error(error, _SORTING) from error

    def _spill(self) -> None:
        file = self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        entries, offsets = sorted(self._entries, key=_name), [file.tell()]
        step = max(1, len(entries) * _BLOCK_BYTES // self._bytes)
        for start in range(0, len(entries), step):
            offsets.append(offsets[-1] + file.write(_encode(entries[start : start + step])))
        file.flush()
        self._runs.append(offsets)
        self._entries, self._bytes = [], 0

    def _read(self, offsets: list[int]) -> Iterator[Entry]:
        assert self._file is not None
        for n in range(1, len(offsets)):
            size = offsets[n] - offsets[n - 1]
            try:
                block = os.pread(self._file.fileno(), size, offsets[n - 1])
            except OSError as error:
                raise storage_error(error, _SORTING) from error
            yield from _decode(block)

    def __iter__(self) -> Iterator[Entry]:
        """An instance's entries stay in the order in which they were added."""
        last = sorted(self._entries, key=_name)
        return iter(heapq.merge(*map(self._read, self._runs), last, key=_name))

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # It tries again to write what did not fit.
                self._file.close()
