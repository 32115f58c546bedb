"""Copies the file to which an adopted process writes, as it grows."""

import contextlib
import os
from typing import ClassVar

from durafold.os import files, inotify
from durafold.supervisor.guardian.loop import Loop
from durafold.supervisor.guardian.writer import Writer

_STRIDE = 4 << 20


class Follower:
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
