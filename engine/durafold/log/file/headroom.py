"""Disk space that is allocated to a folder's log ahead of its commits."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable

_FALLOC_FL_KEEP_SIZE = 1
_LEAST_ROOM = 256 << 10


class Headroom:
    """Lets commits succeed on a disk that other programs have filled. Give it to `open_engine`.

    The space lies past the end of the log's last file, so the log stays in that file while the
    disk is full. A subclass may have its own `has_room` and `is_disk_full`.

    Override those where free blocks don't tell, as under a quota. By default the disk counts as
    full with under 256 KiB free, and no erasure is scrubbed then. Without Linux's `fallocate`,
    nothing is allocated.
    """

    def __init__(self, size: int = 0) -> None:
        self.size = size
        """In bytes. It is allocated as the engine opens, and for each new file of the log."""
        self._last_file: Callable[[], str] | None = None
        self._can_allocate = sys.platform == "linux"

    def allocate(self, size: int | None = None) -> None:
        """Renews the space once commits have used a quarter of it, if the disk has room."""
        size = self.size if size is None else size
        if not (size and self._can_allocate and self._last_file):
            return
        with contextlib.suppress(OSError, ValueError):
            file = os.open(self._last_file(), os.O_WRONLY)
            try:
                found = os.fstat(file)
                lacking = found.st_size + size - found.st_blocks * 512
                if lacking > size // 4 and self.has_room(lacking):
                    self._can_allocate = _fallocate(file, found.st_size, size) != errno.EOPNOTSUPP
            finally:
                os.close(file)

    def has_room(self, size: int) -> bool:
        """Whether the log's disk can take that many bytes more."""
        with contextlib.suppress(OSError, ValueError):
            if self._last_file and (disk := os.statvfs(self._last_file())).f_blocks:
                return disk.f_bavail * disk.f_frsize >= size
        return True

    def is_disk_full(self) -> bool:
        return not self.has_room(_LEAST_ROOM)


def _fallocate(file: int, offset: int, size: int) -> int:
    """The error's number, or 0. The file's size and content stay as they are."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    function = getattr(libc, "fallocate64", None) or libc.fallocate  # musl has only the second.
    failed = function(file, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))
    return ctypes.get_errno() if failed else 0
