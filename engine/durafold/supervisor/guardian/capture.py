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
from typing import ClassVar

from durafold.os import files, inotify
from durafold.supervisor.guardian import reserve
from durafold.supervisor.guardian.loop import Loop
from durafold.supervisor.guardian.writer import Writer
from durafold.supervisor.output import segments

_DEFAULT_PIPE_BYTES = 1 << 16
_BUSY_PIPE_BYTES = 1 << 20
_SPLICE_BYTES = 1 << 18
"""Larger ones take large folios, which a virtual machine often has to fault in: 4 times slower."""

_STRIDE = 4 << 20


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
        self._dropped = dropped = segments.DropNote(*os.path.split(fifo))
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


class Follower:
    """Copies the file to which an adopted process writes, as it grows."""

    # One for all, since a user may have only 128.
    _notifier: ClassVar[inotify.Inotify | None] = None
    _watching: ClassVar[dict["Follower", int]] = {}

    def __init__(self, loop: Loop, link: str, writer: Writer) -> None:
        self._loop, self._writer = loop, writer
        self._record = f"{link}.followed"
        self._file = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # Readable while there is more to copy, so that a long file holds up nothing else.
            self._behind = os.eventfd(1, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        except OSError:
            os.close(self._file)
            raise
        self._inode = os.fstat(self._file).st_ino
        inode, shift = files.read_json(self._record) or (None, 0)
        self._shift: int | None = shift if inode == self._inode else None
        """The offset in the stream of the file's first byte."""
        loop.watch(self._behind, self._on_behind)
        with contextlib.suppress(OSError):  # Then it is looked at with each `retry`.
            self._watch(link)

    def _watch(self, link: str) -> None:
        if Follower._notifier is None:
            Follower._notifier = inotify.Inotify()
            self._loop.watch(Follower._notifier.descriptor, Follower._on_change)
        Follower._watching[self] = Follower._notifier.add(link, inotify.MODIFY)

    @classmethod
    def _on_change(cls) -> None:
        fired = cls._notifier.fired() if cls._notifier else set()
        for follower, watch in cls._watching.items():
            if watch in fired:
                follower.retry()

    def retry(self) -> None:
        os.eventfd_write(self._behind, 1)

    def _on_behind(self) -> None:
        with contextlib.suppress(OSError):
            if self._left() and self._writer.append(self._copy, _STRIDE):
                return
        os.eventfd_read(self._behind)

    def _position(self) -> int:
        return 0 if self._shift is None else self._writer.end - self._shift

    def _left(self) -> int:
        size = os.fstat(self._file).st_size
        if self._shift is None or size < self._position():  # It is new, or has been truncated.
            files.write_json(self._record, (self._inode, self._writer.end))
            self._shift = self._writer.end
        return size - self._position()

    def _copy(self, file: int, size: int, most: int) -> int:
        return os.write(file, os.pread(self._file, most, self._position()))

    def drain(self) -> int:
        left = max(os.fstat(self._file).st_size - self._position(), 0)
        try:
            left = self._left()
            while left and (moved := self._writer.append(self._copy, min(left, _STRIDE))):
                left -= moved
        except OSError:
            return left
        return 0

    def close(self) -> None:
        watch, notifier = Follower._watching.pop(self, None), Follower._notifier
        if notifier and watch is not None and watch not in Follower._watching.values():
            notifier.remove(watch)
        if notifier and not Follower._watching:
            self._loop.forget(notifier.descriptor)
            notifier.close()
            Follower._notifier = None
        self._loop.forget(self._behind)
        os.close(self._behind)
        os.close(self._file)
