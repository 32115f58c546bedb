"""Holds a request's body until it is whole, so that a slow client does not tie up a backend.

A body's first bytes are kept in memory and the rest in a file without a name, which the kernel
removes however the proxy ends. Budgets count the bytes that have come, and not those that a head
announces, so promising a large body takes nothing from other clients.

The proxy answers `Expect: 100-continue` itself for a body that it collects. Since the backend is
chosen once the body is whole, an upload that spans a deploy or a restart goes to the new process
and holds up no drain. It keeps an instance awake, but wakes one only at its end. While the proxy is
being replaced, each generation has its own budgets.
"""

import os
import tempfile
from typing import IO

from durafold.os import files
from durafold.supervisor.proxy.program import FOLDER
from durafold.supervisor.proxy.program.loop import PIECE, Stream
from durafold.supervisor.proxy.program.routes import Settings

MOST_IN_MEMORY = 1 << 20
"""Of one body."""
_SPARED_DISK = 64 << 20
"""Left free for the event log, or a twentieth of the file system if that is less."""
_PIECES_A_TURN = 4


class OverBudget(Exception):
    """Other bodies have taken the room."""


class DiskFailed(Exception):
    """The file could not be made or written."""


class Budget:
    """The bytes that the bodies in one generation may still take."""

    def __init__(self, settings: Settings) -> None:
        self.memory = settings.collect_memory
        self.disk = settings.collect_disk


class Spool:
    def __init__(self, budget: Budget, length: int) -> None:
        """`length` is negative if it is not known."""
        self.size = 0
        self._budget = budget
        self._fits_memory = length <= MOST_IN_MEMORY
        self._start = bytearray()
        self._file: IO[bytes] | None = None
        self._in_file = 0
        self._last = b""
        self._sent = 0

    def add(self, piece: bytes) -> None:
        """If it raises, the spool is as it was."""
        budget, count = self._budget, len(piece)
        room = min(budget.memory, MOST_IN_MEMORY - self.size)
        if self._fits_memory and self._file is None and count <= room:
            self._start += piece
            budget.memory -= count
        elif count > budget.disk:
            raise OverBudget
        elif count:
            try:
                self._write(piece)
            except OSError as error:
                raise DiskFailed from error
            self._in_file += count
            budget.disk -= count
        self.size += count

    def add_last(self, piece: bytes) -> None:
        """One read's worth needs no room: any connection may hold that much."""
        self._last = piece
        self.size += len(piece)

    def _write(self, piece: bytes) -> None:
        if self._file is None:
            files.make_folders(FOLDER)
            self._file = tempfile.TemporaryFile(buffering=0, dir=FOLDER)  # noqa: SIM115
        disk = os.fstatvfs(self._file.fileno())
        spared = min(_SPARED_DISK, disk.f_blocks * disk.f_frsize // 20)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize - len(piece) < spared:
            raise DiskFailed
        if os.pwrite(self._file.fileno(), piece, self._in_file) < len(piece):
            raise DiskFailed

    def rewind(self) -> None:
        self._sent = 0

    def pour(self, sink: Stream) -> bool:
        """Whether the kernel has all of it. If not, `sink` is broken or will call `on_drained`."""
        pieces = 0
        while self._sent < self.size and not (sink.unsent or sink.broken):
            piece = self._read(self._sent)
            self._sent += len(piece)
            pieces += 1
            # A backend that reads as fast as this writes must not keep others from their turn.
            (sink.send if pieces <= _PIECES_A_TURN else sink.send_later)(piece)
        return not (sink.unsent or sink.broken)

    def _read(self, offset: int) -> bytes:
        if offset < len(self._start):
            return bytes(self._start[offset : offset + PIECE])
        offset -= len(self._start)
        if self._file is None or offset >= self._in_file:
            return self._last
        if piece := os.pread(self._file.fileno(), min(PIECE, self._in_file - offset), offset):
            return piece
        raise OSError("the file of a collected body has been cut short")

    def close(self) -> None:
        self._budget.memory += len(self._start)
        self._budget.disk += self._in_file
        if self._file:
            self._file.close()
