"""Moves one stream from its FIFO to its files, without a moment at which a kill loses bytes.

What the disk refuses is dropped and counted, so that the child never waits for space.
"""

import array
import contextlib
import errno
import fcntl
import os
import stat
import termios

from durafold.supervisor.guardian import reserve
from durafold.supervisor.guardian.follower import Follower
from durafold.supervisor.guardian.loop import Loop
from durafold.supervisor.guardian.writer import Writer
from durafold.supervisor.output import drops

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
        self._dropped = dropped = drops.Note(*os.path.split(fifo))
        if dropped.size and writer.end != dropped.start:  # The last guardian died as it resumed.
            dropped.set(writer.end, max(writer.end, dropped.end))
        loop.watch(self.fifo, self._on_output)

    def _on_output(self) -> None:
        moved = self._move(_SPLICE_BYTES)
        # Only pipes that need it grow: a user's pipes together have a quota.
        if moved >= _DEFAULT_PIPE_BYTES // 2 and not self._enlarged:
            self._enlarged = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.fifo, fcntl.F_SETPIPE_SZ, _BUSY_PIPE_BYTES)

    def _move(self, most: int) -> int:
        """Takes bytes out of the pipe, one way or the other. Returns how many."""
        self.retry()
        if not self._dropped.size and not reserve.is_spent():
            with contextlib.suppress(OSError):
                return self._writer.append(self._splice, most)
        if not (count := min(self._waiting(), most)):
            return 0
        # Noted first, so that no kill leaves a loss untold.
        self._dropped.set(self._writer.end, self._writer.end + self._dropped.size + count)
        with contextlib.suppress(BlockingIOError):  # The child can read its own pipe.
            os.read(self.fifo, count)
        return count

    def retry(self) -> None:
        size = self._dropped.size
        if size and not reserve.is_spent() and self._writer.resume_after(size):
            self._dropped.set(0, 0)

    def _splice(self, file: int, size: int, most: int) -> int:
        try:
            return os.splice(self.fifo, file, most, offset_dst=size, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return os.write(file, os.read(self.fifo, most))  # This file system can't splice.

    def _waiting(self) -> int:
        count = array.array("i", [0])
        fcntl.ioctl(self.fifo, termios.FIONREAD, count)
        return count[0]

    def drain(self) -> int:
        left = self._waiting()
        while left and (moved := self._move(left)):
            left -= moved
        self.retry()
        return self._dropped.size

    def close(self) -> None:
        self._loop.forget(self.fifo)
        os.close(self.fifo)
