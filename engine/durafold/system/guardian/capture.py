"""Moves one stream from its FIFO to its files, without a moment at which a kill loses bytes."""

import array
import contextlib
import errno
import fcntl
import os
import stat
import termios

from durafold.system.guardian.follower import Follower
from durafold.system.guardian.loop import Loop
from durafold.system.guardian.writer import Writer

_DEFAULT_PIPE_BYTES = 1 << 16
_BUSY_PIPE_BYTES = 1 << 20
_SPLICE_BYTES = 1 << 18
"""Larger ones take large folios, which a virtual machine often has to fault in: 4 times slower."""


class Capture:
    def __init__(self, loop: Loop, source: str, file: str) -> None:
        """`source` is a FIFO, or a link to an adopted process's file; `file` the first segment."""
        folder, name = os.path.split(file)
        mode = os.stat(source).st_mode
        self._writer = Writer(folder, name.partition(".")[0], f"{source}.mark")
        self._lost = 0
        self._source: _Pipe | Follower | None = None
        if stat.S_ISFIFO(mode):
            self._source = _Pipe(loop, source, self._writer)
        elif stat.S_ISREG(mode) and not _is_stdout_again(source):
            self._source = Follower(loop, source, self._writer)

    @property
    def pipe(self) -> int | None:
        return self._source.fifo if isinstance(self._source, _Pipe) else None

    def retry(self) -> None:
        """Called every second or so, to go on after a full disk."""
        if self._source:
            self._source.retry()

    def drain(self) -> int:
        """Moves what has been written by now. Returns how many bytes the disk would not take."""
        self._lost = self._source.drain() if self._source else 0
        return self._lost

    def close(self) -> None:
        if self._lost:
            self._writer.give_up(self._lost)
        if self._source:
            self._source.close()


def _is_stdout_again(source: str) -> bool:
    """As after `2>&1`."""
    stdout = os.path.join(os.path.dirname(source), "stdout")
    return source != stdout and os.path.exists(stdout) and os.path.samefile(source, stdout)


class _Pipe:
    def __init__(self, loop: Loop, fifo: str, writer: Writer) -> None:
        self._loop = loop
        self._writer = writer
        # Open for writing too, so that there is no end of file to wake the loop for ever.
        self.fifo = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
        self._enlarged = False
        self._stalled = False
        loop.watch(self.fifo, self._on_output)

    def _on_output(self) -> None:
        try:
            moved = self._writer.append(self._splice, _SPLICE_BYTES)
        except OSError:
            # The disk is full, say. The bytes stay in the pipe, and at worst the child waits.
            self._stalled = True
            self._loop.forget(self.fifo)
            return
        # Only pipes that need it grow: a user's pipes together have a quota.
        if moved >= _DEFAULT_PIPE_BYTES // 2 and not self._enlarged:
            self._enlarged = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.fifo, fcntl.F_SETPIPE_SZ, _BUSY_PIPE_BYTES)

    def retry(self) -> None:
        if self._stalled:
            self._stalled = False
            self._loop.watch(self.fifo, self._on_output)

    def _splice(self, file: int, size: int, most: int) -> int:
        try:
            return os.splice(self.fifo, file, most, offset_dst=size, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.write(file, os.read(self.fifo, most))  # This file system can't splice.

    def drain(self) -> int:
        count = array.array("i", [0])
        fcntl.ioctl(self.fifo, termios.FIONREAD, count)
        left = count[0]
        try:
            while left and (moved := self._writer.append(self._splice, left)):
                left -= moved
        except OSError:
            return left
        return 0

    def close(self) -> None:
        self._loop.forget(self.fifo)
        os.close(self.fifo)
