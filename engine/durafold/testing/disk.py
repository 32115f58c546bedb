"""One simulated process's system calls on a `Drive`, any of which can crash it or fail."""

import errno
import os
import random
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from durafold.log.file.disk import Disk
from durafold.log.table.database import Database
from durafold.testing.database import SimulatedDatabase
from durafold.testing.drive import Directory, Drive, File, everything, os_error

__all__ = ["Crash", "Drive", "SimulatedDisk"]


class Crash(BaseException):
    """The process is dead. No `except Exception` hides it, and no later call has any effect."""


class _Stat(NamedTuple):
    st_ino: int
    st_size: int
    st_mode: int


class SimulatedDisk(Disk):
    """`seed` decides how much of an interrupted write happens, and what a failed fsync keeps."""

    def __init__(self, drive: Drive, name: str = "a simulated process", seed: int = 0) -> None:
        self.drive = drive
        self.name = name
        self.calls = 0
        """How many calls there have been, less `close` and `unlock`, which can't fail."""
        self.short_writes = False
        self.before: Callable[[str, str], None] | None = None
        """Called with each call's name and path before it happens; may raise Crash or OSError."""
        self._random = random.Random(seed)
        self._boot = drive.boot
        self._killed = False
        self._faults: dict[int, int | None] = {}
        self._open: dict[int, tuple[File | Directory, str]] = {}
        self._descriptors = 2

    @property
    def dead(self) -> bool:
        return self._killed or self._boot != self.drive.boot

    def kill(self) -> None:
        """As SIGKILL does: its locks go, and its unsynced writes stay in the page cache."""
        for fd in list(self._open):
            self.close(fd)
        self._killed = True

    def crash_at(self, n: int) -> None:
        """Die in the n-th call from now, counting from 1."""
        self._faults[self.calls + n] = None

    def fail_at(self, n: int, code: int = errno.EIO) -> None:
        """Fail the n-th call from now with that errno."""
        self._faults[self.calls + n] = code

    def heal(self) -> None:
        """Forget the crashes and failures that have not happened yet."""
        self._faults.clear()

    def _call(self, name: str, path: str, partly: Callable[[], None] | None = None) -> None:
        if self.dead:
            raise Crash
        self.calls += 1
        try:
            if self.before is not None:
                self.before(name, path)
            if self.calls in self._faults:
                code = self._faults.pop(self.calls)
                raise Crash if code is None else os_error(code, path)
        except (Crash, OSError) as fault:
            if partly is not None and (name == "write" or isinstance(fault, OSError)):
                partly()
            if isinstance(fault, Crash):
                self.kill()
            raise

    def _path(self, fd: int) -> str:
        return self._open[fd][1] if fd in self._open else ""

    def _file(self, fd: int) -> File:
        if self.dead:
            raise Crash
        node, path = self._open[fd]
        if not isinstance(node, File):
            raise os_error(errno.EISDIR, path)
        return node

    def _folder(self, path: str) -> Directory:
        node = self.drive.find(path)
        if not isinstance(node, Directory):
            raise os_error(errno.ENOTDIR, path)
        return node

    def open(self, path: str, flags: int) -> int:
        self._call("open", path)
        if flags & os.O_CREAT:
            folder, name = self._folder(os.path.dirname(path)), os.path.basename(path)
            if name not in folder.entries:
                folder.change({name: File(self.drive.new_inode())})
        node = self._folder(path) if flags & os.O_DIRECTORY else self.drive.find(path)
        if isinstance(node, Directory) and flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR):
            raise os_error(errno.EISDIR, path)
        if isinstance(node, File) and flags & os.O_TRUNC:
            node.truncate(0)
        self._descriptors += 1
        self._open[self._descriptors] = node, path
        return self._descriptors

    def close(self, fd: int) -> None:
        self.unlock(fd)
        self._open.pop(fd, None)

    def read(self, fd: int, size: int, offset: int) -> bytes:
        self._call("read", self._path(fd))
        return bytes(self._file(fd).data[offset : offset + size])

    def write(self, fd: int, data: bytes | memoryview, offset: int) -> int:
        file, size = self._file(fd), len(data)
        if self.drive.capacity is not None:
            room = max(0, self.drive.capacity - self.drive.used())
            size = max(0, min(size, len(file.data) + room - offset))

        def partly() -> None:
            if some := self._random.randrange(size or 1):
                file.write(bytes(data[:some]), offset)

        self._call("write", self._path(fd), partly)
        if data and not size:
            raise os_error(errno.ENOSPC)
        if self.short_writes and size > 1 and self._random.random() < 0.5:
            size = self._random.randrange(1, size)
        file.write(bytes(data[:size]), offset)
        return size

    def truncate(self, fd: int, size: int) -> None:
        self._call("truncate", self._path(fd))
        self._file(fd).truncate(size)

    def begin_sync(self, fd: int, offset: int, size: int) -> None:
        """Nothing to do: whatever is unsynced may have reached the drive anyway."""

    def sync(self, fd: int) -> None:
        file = self._file(fd)
        self._call("sync", self._path(fd), lambda: file.flush(self._random.randrange))
        file.flush(everything)

    def flush(self, fd: int) -> None:
        """As `begin_sync`."""

    def database(self, folder: str) -> Database:
        return SimulatedDatabase(self, folder, self.drive.new_inode)

    def sync_folder(self, path: str) -> None:
        self._call("sync_folder", path)
        self._folder(path).flush(everything)

    def stat(self, file: str | int) -> _Stat:
        self._call("stat", file if isinstance(file, str) else self._path(file))
        node = self.drive.find(file) if isinstance(file, str) else self._open[file][0]
        if isinstance(node, File):
            return _Stat(node.inode, len(node.data), stat.S_IFREG | 0o600)
        return _Stat(node.inode, 0, stat.S_IFDIR | 0o700)

    def stamp(self, folder: str) -> object:
        self._call("stat", folder)
        node = self._folder(folder)
        return node.inode, node.changes

    def list(self, folder: str) -> list[str]:
        self._call("list", folder)
        return sorted(self._folder(folder).entries)

    def make_folder(self, path: str) -> None:
        self._call("make_folder", path)
        folder, name = self._folder(os.path.dirname(path)), os.path.basename(path)
        if name in folder.entries or not name:
            raise os_error(errno.EEXIST, path)
        folder.change({name: Directory(self.drive.new_inode())})

    def rename(self, source: str, target: str) -> None:
        self._call("rename", target)
        assert os.path.dirname(source) == os.path.dirname(target), "only within a folder"
        node = self.drive.find(source)
        names = {os.path.basename(source): None, os.path.basename(target): node}
        self._folder(os.path.dirname(source)).change(names)

    def remove(self, path: str) -> None:
        self._call("remove", path)
        self.drive.find(path)
        self._folder(os.path.dirname(path)).change({os.path.basename(path): None})

    def try_lock(self, fd: int, shared: bool = False) -> bool:
        self._call("try_lock", self._path(fd))
        locks, me = self._open[fd][0].locks, (id(self), fd)
        if any(who != me and not (shared and its) for who, (_, its) in locks.items()):
            return False
        locks[me] = self.name, shared
        return True

    def unlock(self, fd: int) -> None:
        if fd in self._open:
            self._open[fd][0].locks.pop((id(self), fd), None)

    def suspended_holders(self, paths: Iterable[str]) -> dict[str, str]:
        return {}

    def lock_holder(self, fd: int) -> str | None:
        return next((name for name, _ in self._open[fd][0].locks.values()), None)
