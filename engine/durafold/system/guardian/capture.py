"""Moves one stream from its FIFO to its file, without a moment at which a kill loses bytes."""

import array
import contextlib
import errno
import fcntl
import os
import termios

from durafold.system import layout
from durafold.system.guardian.loop import Loop

_DEFAULT_PIPE_BYTES = 1 << 16
_BUSY_PIPE_BYTES = 1 << 20


class Capture:
    def __init__(self, loop: Loop, fifo: str, file: str) -> None:
        self._loop = loop
        self._file = file
        # Open for writing too, so that there is no end of file to wake the loop for ever.
        self._fifo = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
        self._enlarged = False
        self._stalled = False
        loop.watch(self._fifo, self._on_output)

    def _on_output(self) -> None:
        try:
            moved = self._move(_BUSY_PIPE_BYTES)
        except OSError:
            # The disk is full, say. The bytes stay in the pipe, and at worst the child waits.
            self._stalled = True
            self._loop.forget(self._fifo)
            return
        # Only pipes that need it grow: a user's pipes together have a quota.
        if moved >= _DEFAULT_PIPE_BYTES // 2 and not self._enlarged:
            self._enlarged = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fifo, fcntl.F_SETPIPE_SZ, _BUSY_PIPE_BYTES)

    def retry(self) -> None:
        if self._stalled:
            self._stalled = False
            self._loop.watch(self._fifo, self._on_output)

    def _move(self, most: int) -> int:
        # Opened for each move, so that the file may be deleted or emptied to free space.
        try:
            file = os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600)
        except FileNotFoundError:
            layout.make_folders(os.path.dirname(self._file))
            file = os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            end = os.lseek(file, 0, os.SEEK_END)
            return os.splice(self._fifo, file, most, offset_dst=end, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.write(file, os.read(self._fifo, most))  # This file system can't splice.
        finally:
            os.close(file)

    def drain(self) -> int:
        """Moves what is in the pipe now. Returns how many bytes the disk would not take."""
        count = array.array("i", [0])
        fcntl.ioctl(self._fifo, termios.FIONREAD, count)
        left = count[0]
        try:
            while left and (moved := self._move(left)):
                left -= moved
        except OSError:
            return left
        return 0

    def close(self) -> None:
        self._loop.forget(self._fifo)
        os.close(self._fifo)
