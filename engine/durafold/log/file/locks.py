"""The locks of a file log. All are flocks, which the kernel frees when their holder dies.

The lock that admits one writer is on the data folder itself, so there is no file whose deletion
could admit a second. The files in locks/ only order the waiters and share out effects. A claim's
note is the first line of its file.
"""

import contextlib
import errno
import os
import re
import stat

from durafold.core.errors import LockUnusable, StorageError
from durafold.log.file.disk import storage_error, write_all
from durafold.log.file.folder import Folder
from durafold.log.store import Claim

_PATIENCE = 20
"""Tries after which a waiter stops respecting the turnstile, whose holder may be suspended."""

_UNDISTURBED, _STRIDE = 64, 8
"""A writer that has met no other for that many turns uses the turnstile once in that many."""


def _unusable(path: str, error: OSError) -> StorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return storage_error(error, f"create {path}")
    problem = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
    return LockUnusable(f"the lock {path} can't be used: {problem}. Nothing was appended")


def _open_or_create(folder: Folder, path: str, access: int) -> int:
    flags = access | os.O_CREAT | os.O_NOFOLLOW
    for _ in range(_PATIENCE):  # Whatever deleted the folder may do so again in between.
        with contextlib.suppress(FileNotFoundError):
            return folder.disk.open(path, flags)
        with contextlib.suppress(FileExistsError):
            folder.disk.make_folder(folder.locks)
    return folder.disk.open(path, flags)


class _LockFile:
    _access = os.O_RDONLY

    def __init__(self, folder: Folder, name: str) -> None:
        self._disk = disk = folder.disk
        self._path = path = f"{folder.locks}/{name}"
        with contextlib.ExitStack() as undo:
            try:
                self._fd = _open_or_create(folder, path, self._access)
                undo.callback(disk.close, self._fd)
                found = disk.stat(self._fd)
                if not stat.S_ISREG(found.st_mode):
                    raise OSError(errno.EINVAL, "it is not a regular file")
            except OSError as error:
                raise _unusable(path, error) from error
            undo.pop_all()
        self._inode = found.st_ino

    def try_lock(self) -> bool:
        try:
            return self._disk.try_lock(self._fd)
        except OSError as error:
            raise _unusable(self._path, error) from error

    def unlock(self) -> None:
        self._disk.unlock(self._fd)

    def valid(self) -> bool:
        """False once the file was deleted or replaced, for another process may hold the new one."""
        try:
            return self._disk.stat(self._path).st_ino == self._inode
        except OSError:
            return False

    def release(self) -> None:
        self.unlock()  # Closing is not enough while a child is between fork and exec.
        self._disk.close(self._fd)


class _ClaimFile(_LockFile):
    _access = os.O_RDWR

    def note(self) -> bytes:
        try:
            data = self._disk.read(self._fd, 1, 0)
            while data and b"\n" not in data:
                if not (more := self._disk.read(self._fd, 4096 + len(data), len(data))):
                    break
                data += more
        except OSError:
            return b""
        return data.partition(b"\n")[0]

    def leave(self, note: bytes, wait: bool) -> None:
        with contextlib.suppress(OSError):
            write_all(self._disk, self._fd, note + b"\n", 0)


def suspended_holders(folder: Folder) -> dict[tuple[str, int] | None, str]:
    """By machine or pool and shard. Under None, the one that has the log's lock."""
    paths: dict[str, tuple[str, int] | None] = {folder.root: None}
    for name in folder.disk.list(folder.locks):
        if found := re.fullmatch(r"effects-(.+)-([0-9]+)", name):
            paths[f"{folder.locks}/{name}"] = found[1], int(found[2])
    return {paths[path]: holder for path, holder in folder.disk.suspended_holders(paths).items()}


def take_claim(folder: Folder, name: str) -> Claim | None:
    file, held = _ClaimFile(folder, name), False
    try:
        held = file.try_lock()
    finally:
        if not held:
            file.release()
    return file if held else None


class WriteLock:
    """A waiter holds the turnstile while it polls, which stops a busy writer from re-entering."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._turnstile: _LockFile | None = None
        self._tries = self._alone = 0
        self._first_in_line = self.held = False
        self._fd, self._inode = self._open()

    def _open(self) -> tuple[int, int]:
        disk, root = self._folder.disk, self._folder.root
        try:
            with contextlib.ExitStack() as undo:
                fd = disk.open(root, os.O_RDONLY | os.O_DIRECTORY)
                undo.callback(disk.close, fd)
                inode = disk.stat(fd).st_ino
                undo.pop_all()
        except OSError as error:
            raise _unusable(root, error) from error
        return fd, inode

    def confirm(self) -> None:
        """Just before a write. If the log's files were moved into a new folder of the same name,
        others lock that one, and so must we from now on."""
        disk, root = self._folder.disk, self._folder.root
        try:
            if self.held and disk.stat(root).st_ino == self._inode:
                return
        except OSError as error:
            raise _unusable(root, error) from error
        stale = self._fd
        self._fd, self._inode = self._open()
        self.held = False
        disk.close(stale)
        raise LockUnusable(
            f"the folder {root} was replaced while it was in use. Nothing was appended: try again"
        )

    def acquire(self) -> bool:
        self._alone += 1
        if self._alone > _UNDISTURBED and self._alone % _STRIDE and self.acquire_if_free():
            return True
        if self._turnstile is None or not self._turnstile.valid():
            self._close_turnstile()
            self._turnstile = _LockFile(self._folder, "turnstile")
        self._first_in_line = self._turnstile.try_lock()
        self._tries += 1
        if (self._first_in_line or self._tries > _PATIENCE) and self.acquire_if_free():
            self._leave_line()
        else:
            self._alone = 0
        return self.held

    def acquire_if_free(self) -> bool:
        try:
            self.held = self._folder.disk.try_lock(self._fd)
        except OSError as error:
            self._leave_line()  # Or every other writer waits out its patience, at every commit.
            raise _unusable(self._folder.root, error) from error
        return self.held

    def release(self) -> None:
        self.held = False
        self._folder.disk.unlock(self._fd)
        if self._tries or self._first_in_line:
            self._leave_line()

    def _leave_line(self) -> None:
        self._tries = 0
        if self._first_in_line and self._turnstile is not None:
            self._first_in_line = False
            self._turnstile.unlock()

    def _close_turnstile(self) -> None:
        if self._turnstile is not None:
            turnstile, self._turnstile = self._turnstile, None
            turnstile.release()

    def holder(self) -> str:
        if (holder := self._folder.disk.lock_holder(self._fd)) is not None:
            return holder
        mark = self._folder.watermark()
        return f"another process (the last to write was {mark.pid})" if mark else "another process"

    def close(self) -> None:
        self.release()
        self._close_turnstile()
        self._folder.disk.close(self._fd)
