"""The system calls of the file log: the seam at which a simulated disk replaces the real one."""

import contextlib
import errno
import fcntl
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from durafold.core.errors import DiskFull, StorageError
from durafold.log.file.headroom import Headroom
from durafold.log.table.database import Database


class Stat(Protocol):
    @property
    def st_ino(self) -> int: ...
    @property
    def st_size(self) -> int: ...
    @property
    def st_mode(self) -> int: ...


_PAGE_BYTES = 4096

# A forked child shares its parent's flocks for as long as it keeps their descriptors.
_descriptors: set[int] = set()


def _close_in_child() -> None:
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


class Disk:
    headroom: Headroom | None = None

    def is_short_of_room(self) -> bool:
        """While it is, the log goes on in its last segment: sealing that would give up the
        headroom."""
        return self.headroom is not None and self.headroom.is_disk_full()

    def open(self, path: str, flags: int) -> int:
        # O_NONBLOCK, or a FIFO in place of one of our files would make this wait forever.
        fd = os.open(path, flags | os.O_NONBLOCK, 0o600)
        _descriptors.add(fd)
        return fd

    def close(self, fd: int) -> None:
        if fd in _descriptors:
            _descriptors.remove(fd)
            os.close(fd)

    # Every commit makes five of these calls, so they do without a Python frame.
    if TYPE_CHECKING:

        def read(self, fd: int, size: int, offset: int) -> bytes: ...
        def write(self, fd: int, data: bytes | memoryview, offset: int) -> int:
            """May write less than all."""

        def stat(self, file: str | int) -> Stat: ...
    else:
        read, write, stat = os.pread, os.pwrite, os.stat

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)
        if self.headroom is not None:  # Truncating gives it up.
            self.headroom.allocate()

    def begin_sync(self, fd: int, offset: int, size: int) -> None:
        """A hint that sets the disk going. It promises nothing: `sync` does, and reports errors."""
        # With this advice Linux starts to write the range. It evicts only whole pages within it.
        if sys.platform == "linux" and size < _PAGE_BYTES:
            try:  # noqa: SIM105  It runs at every commit.
                os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
            except OSError:
                pass

    def sync(self, fd: int) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        else:
            os.fdatasync(fd)

    def flush(self, fd: int) -> None:
        """Writes out a long file as it grows. Nothing relies on it."""
        os.fsync(fd)

    def database(self, folder: str) -> Database:
        """SQLite makes its own system calls, so a simulated disk replaces it as a whole."""
        from durafold.log.file.table import FolderDatabase

        return FolderDatabase(self, folder)

    def sync_folder(self, path: str) -> None:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def stamp(self, folder: str) -> object:
        """A value that changes when the folder's names do; None while it is too new to rely on."""
        found = os.stat(folder)
        changed = found.st_ctime_ns
        tick = 20_000_000 if changed % 1_000_000_000 else 2_000_000_000
        return (found.st_ino, changed) if time.time_ns() - changed > tick else None

    def list(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def make_folder(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def remove(self, path: str) -> None:
        """A file, or an empty folder."""
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.rmdir(path)
        else:
            os.unlink(path)

    def try_lock(self, fd: int, shared: bool = False) -> bool:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self, fd: int) -> None:
        if fd in _descriptors:
            fcntl.flock(fd, fcntl.LOCK_UN)

    def lock_holder(self, fd: int) -> str | None:
        """The process that has an flock on this file, where the kernel tells."""
        pid = _holder(_flocks(), os.fstat(fd))
        return None if pid is None else _describe_process(pid)[0]

    def suspended_holders(self, paths: Iterable[str]) -> dict[str, str]:
        """By path, the process that has an flock on it, if that is stopped or frozen."""
        flocks, found = _flocks(), {}
        for path in paths:
            with contextlib.suppress(OSError):
                if (pid := _holder(flocks, os.stat(path))) is not None:
                    description, suspended = _describe_process(pid)
                    if suspended:
                        found[path] = description
        return found


def suspended_on(path: str, places: range) -> str | None:
    """A process that has a POSIX lock on one of those bytes of a file, and is stopped or frozen."""
    with contextlib.suppress(OSError, ValueError):
        inode = f":{os.stat(path).st_ino}"
        for row in _flocks("POSIX"):
            if row[5].endswith(inode) and int(row[6]) < places.stop and int(row[7]) >= places.start:
                description, suspended = _describe_process(int(row[4]))
                if suspended:
                    return description
    return None


def _flocks(kind: str = "FLOCK") -> list[list[str]]:
    with contextlib.suppress(OSError), open("/proc/locks") as table:
        return [row for row in map(str.split, table) if row[1] == kind]
    return []


def _holder(flocks: list[list[str]], file: os.stat_result) -> int | None:
    device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:"
    held = [row for row in flocks if row[5].endswith(f":{file.st_ino}")]
    # Stacked file systems report another device there than in stat.
    return int(max(held, key=lambda row: row[5].startswith(device))[4]) if held else None


def _describe_process(pid: int) -> tuple[str, bool]:
    """With whether it is suspended. Names the program but not its arguments: they may be secret."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(") ")
    except OSError:
        return f"process {pid}", False
    state = ", stopped" if rest[:1] in ("T", "t") else ", frozen" if _is_frozen(pid) else ""
    return f"process {pid} ({name}{state})", bool(state)


def _is_frozen(pid: int) -> bool:
    """By its cgroup's freezer, as after `docker pause`. Its own state does not show that."""
    signs = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup", errors="replace") as groups:
        for _, controllers, group in (line.rstrip("\n").split(":", 2) for line in groups):
            if not controllers:
                signs += [(f"{at}{group}/cgroup.events", "frozen 1") for at in ("", "/unified")]
            elif controllers == "freezer":
                signs.append((f"/freezer{group}/freezer.state", "FROZEN"))
    for path, sign in signs:
        with contextlib.suppress(OSError), open(f"/sys/fs/cgroup{path}") as file:
            if sign in file.read():
                return True
    return False


@contextlib.contextmanager
def opened(disk: Disk, path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = disk.open(path, flags)
    try:
        yield fd
    finally:
        disk.close(fd)


def read_file(disk: Disk, path: str, offset: int = 0, size: int | None = None) -> bytes:
    """`size` bytes from `offset`, or fewer only where the file ends."""
    fd = disk.open(path, os.O_RDONLY)
    try:
        if size is None:
            size = max(0, disk.stat(fd).st_size - offset)
        data = disk.read(fd, size, offset)
        while len(data) < size and (more := disk.read(fd, size - len(data), offset + len(data))):
            data += more
        return data
    finally:
        disk.close(fd)


def write_all(disk: Disk, fd: int, data: bytes, offset: int) -> None:
    done = disk.write(fd, data, offset)
    while done < len(data):
        done += disk.write(fd, memoryview(data)[done:], offset + done)


def install(disk: Disk, path: str, data: bytes) -> None:
    """Put a whole file at `path`, durably. A crash leaves either it or what was there before."""
    draft = path + ".tmp"
    try:
        with opened(disk, draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            write_all(disk, fd, data, 0)
            disk.sync(fd)
        disk.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            disk.remove(draft)
        raise
    disk.sync_folder(os.path.dirname(path))


def make_folders(disk: Disk, path: str) -> None:
    try:
        disk.make_folder(path)
    except FileExistsError:
        pass
    except FileNotFoundError:
        make_folders(disk, os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            disk.make_folder(path)


def remove_folder(disk: Disk, path: str) -> None:
    """With its files, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        for name in disk.list(path):
            with contextlib.suppress(FileNotFoundError):
                disk.remove(f"{path}/{name}")
        disk.remove(path)


def storage_error(error: OSError, doing: str) -> StorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"can't {doing}: the disk is full. Free some space and try again")
    where = f" ({error.filename})" if error.filename and error.filename not in doing else ""
    return StorageError(f"can't {doing}: {error.strerror or error}{where}")
