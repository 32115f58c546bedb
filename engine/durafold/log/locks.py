"""The locks of a file log. All are flocks, which the kernel frees when their holder dies.

The lock that admits one writer is on the data folder itself, so there is no file whose deletion
could admit a second. The files in locks/ only order the waiters and share out effects.
"""

import errno
import os
import stat

from durafold.core.errors import LockUnusable, StorageError
from durafold.log.disk import make_folders, storage_error
from durafold.log.folder import Folder

_PATIENCE = 20
"""Tries after which a waiter stops respecting the turnstile, whose holder may be suspended."""


def _unusable(path: str, error: OSError) -> StorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return storage_error(error, f"create {path}")
    problem = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
    return LockUnusable(f"the lock {path} can't be used: {problem}. Nothing was appended")


def _try_file(folder: Folder, name: str) -> int | None:
    """A descriptor that holds the lock file `name`, or None if another has it."""
    disk, path = folder.disk, f"{folder.locks}/{name}"
    flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
    try:
        try:
            fd = disk.open(path, flags)
        except FileNotFoundError:
            disk.stat(folder.root)  # A data folder that is gone must not be made anew.
            make_folders(disk, folder.locks)
            fd = disk.open(path, flags)
        held = False
        try:
            if not stat.S_ISREG(disk.stat(fd).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            held = disk.try_lock(fd)
        finally:
            if not held:
                disk.close(fd)
    except OSError as error:
        raise _unusable(path, error) from error
    return fd if held else None


def _release(folder: Folder, fd: int) -> None:
    folder.disk.unlock(fd)  # Closing is not enough while a child is between fork and exec.
    folder.disk.close(fd)


class WriteLock:
    """A waiter holds the turnstile while it polls, which stops a busy writer from re-entering."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._turnstile: int | None = None
        self._tries = 0
        self.held = False
        try:
            self._fd = folder.disk.open(folder.root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise _unusable(folder.root, error) from error

    def acquire(self) -> bool:
        if self._turnstile is None:
            self._turnstile = _try_file(self._folder, "turnstile")
        self._tries += 1
        if (self._turnstile is not None or self._tries > _PATIENCE) and self.acquire_if_free():
            self._leave_line()
        return self.held

    def acquire_if_free(self) -> bool:
        try:
            self.held = self._folder.disk.try_lock(self._fd)
        except OSError as error:
            raise _unusable(self._folder.root, error) from error
        return self.held

    def release(self) -> None:
        self.held = False
        self._folder.disk.unlock(self._fd)
        self._leave_line()

    def _leave_line(self) -> None:
        self._tries = 0
        if self._turnstile is not None:
            fd, self._turnstile = self._turnstile, None
            _release(self._folder, fd)

    def holder(self) -> str:
        if (holder := self._folder.disk.lock_holder(self._fd)) is not None:
            return holder
        mark = self._folder.watermark()
        return f"another process (the last to write was {mark.pid})" if mark else "another process"

    def close(self) -> None:
        self.release()
        self._folder.disk.close(self._fd)


class FileClaim:
    def __init__(self, folder: Folder, name: str, fd: int) -> None:
        self._folder = folder
        self._path = f"{folder.locks}/{name}"
        self._fd = fd
        self._inode = folder.disk.stat(fd).st_ino

    @classmethod
    def take(cls, folder: Folder, name: str) -> "FileClaim | None":
        fd = _try_file(folder, name)
        return None if fd is None else cls(folder, name, fd)

    def valid(self) -> bool:
        """False once the file was deleted or replaced, for another process may hold the new one."""
        try:
            return self._folder.disk.stat(self._path).st_ino == self._inode
        except OSError:
            return False

    def release(self) -> None:
        _release(self._folder, self._fd)
