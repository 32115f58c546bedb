"""Files below a root, reached one directory descriptor at a time.

The root is the operator's and is trusted. Below it no symlink is ever followed, whatever is swapped
when, since each name is opened once, with O_NOFOLLOW, from the descriptor of its folder. Paths here
are relative to the root and have no `..`.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from durafold.os import files

RESERVED = ".durafold-"
"""Names that start so are durafold's own: jobs can't name them, and listings leave them out."""

_KEY_BYTES = 32
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_NOT_A_FILE = errno.ENXIO
_MEANINGS = {
    errno.ENOENT: ("file_not_found", "there is no such file or folder"),
    errno.ELOOP: ("path_refused", "the path has a symlink in it, and jobs follow none"),
    errno.ENOTDIR: ("not_a_directory", "the path has a file where a folder is needed"),
    errno.EISDIR: ("not_a_file", "it is a folder, not a file"),
    _NOT_A_FILE: ("not_a_file", "it is not a regular file"),
    errno.EACCES: ("permission_denied", "the file system does not permit it"),
    errno.EPERM: ("permission_denied", "the file system does not permit it"),
    errno.ENOSPC: ("disk_full", "the disk is full"),
    errno.EDQUOT: ("disk_full", "the disk quota is used up"),
    errno.ESTALE: ("file_version_conflict", "the file changed while it was being replaced"),
}


class Content(NamedTuple):
    data: bytes
    stamp: str
    """Changes whenever the file does."""


def meaning(error: OSError) -> tuple[str, str]:
    """A code and a reason, which names no path."""
    number = error.errno or errno.EIO
    return _MEANINGS.get(number, ("file_error", os.strerror(number)))


def enter(parent: int, name: str) -> int:
    try:
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
    except NotADirectoryError:  # Which is also what a symlink gives.
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise OSError(errno.ELOOP, name) from None
        raise


@contextlib.contextmanager
def folder(root: str, path: str, *, create: bool = False) -> Iterator[int]:
    current = os.open(root, _FOLDER)
    try:
        for name in filter(None, path.split("/")):
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=current)
            current, above = enter(current, name), current
            os.close(above)
        yield current
    finally:
        os.close(current)


def _regular(found: os.stat_result) -> os.stat_result:
    if stat.S_ISREG(found.st_mode):
        return found
    kinds = {stat.S_IFLNK: errno.ELOOP, stat.S_IFDIR: errno.EISDIR}
    raise OSError(kinds.get(stat.S_IFMT(found.st_mode), _NOT_A_FILE), "not a regular file")


def look(root: str, path: str) -> os.stat_result | None:
    """The regular file at `path`, or None if nothing is there."""
    above, name = os.path.split(path)
    with contextlib.suppress(FileNotFoundError), folder(root, above) as parent:
        return _regular(os.lstat(name, dir_fd=parent))
    return None


def pin(root: str, path: str) -> int:
    """A descriptor that stands for the regular file now at `path`, and can be executed."""
    above, name = os.path.split(path)
    with folder(root, above) as parent:
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        _regular(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_ino}:{found.st_ctime_ns}"


def read(root: str, path: str, most: int) -> Content:
    """Gives at most one byte more than `most`."""
    above, name = os.path.split(path)
    with folder(root, above) as parent:
        _regular(os.lstat(name, dir_fd=parent))  # Merely opening a device or a FIFO has effects.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(name, flags, dir_fd=parent)
    try:
        stamp = _stamp(_regular(os.fstat(descriptor)))
        with open(descriptor, "rb", closefd=False) as file:
            return Content(file.read(most + 1), stamp)
    finally:
        os.close(descriptor)


def draft_for(root: str, destination: str) -> str:
    """A new path in the nearest folder that exists, so that an unfinished write makes no folder."""
    above = destination
    while above := os.path.dirname(above):
        with contextlib.suppress(FileNotFoundError), folder(root, above):
            break
    return os.path.join(above, RESERVED + os.urandom(16).hex())


def write_draft(
    root: str, path: str, destination: str, data: bytes, mode: int, executable: bool | None
) -> int:
    """Returns its inode. It gets the mode and owner of the file it is to replace, if any."""
    old = look(root, destination)
    above, name = os.path.split(path)
    with folder(root, above) as parent:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, 0o600 if old else mode, dir_fd=parent), "wb") as file:
            made = os.fstat(file.fileno())
            if old and (old.st_uid, old.st_gid) != (made.st_uid, made.st_gid):
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
            mode = (old or made).st_mode & 0o777
            if executable is not None:
                mode = mode | (mode & 0o444) >> 2 if executable else mode & 0o666
            if mode != made.st_mode & 0o777:
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.fsync(parent)
    return made.st_ino


def rename_draft(root: str, path: str, destination: str, inode: int, replaces: str | None) -> None:
    """Harmless to repeat. If this raises, the destination is as it was."""
    old = look(root, destination)
    if look(root, path) is None:
        if old is None or old.st_ino != inode:
            raise OSError(errno.ESTALE, "the draft is gone")
        return
    if replaces is not None and (old is None or _stamp(old) != replaces):
        raise OSError(errno.ESTALE, "the file has changed")
    (source, draft), (above, name) = os.path.split(path), os.path.split(destination)
    with folder(root, source) as here, folder(root, above, create=True) as there:
        os.rename(draft, name, src_dir_fd=here, dst_dir_fd=there)


def sync_rename(root: str, path: str, destination: str) -> None:
    """Syncs every folder from the destination's up to the draft's."""
    above = destination
    while above != os.path.dirname(path):
        with folder(root, above := os.path.dirname(above)) as descriptor:
            os.fsync(descriptor)


def remove_draft(root: str, path: str) -> None:
    above, name = os.path.split(path)
    try:
        with folder(root, above) as parent:
            with contextlib.suppress(FileNotFoundError):
                os.lstat(name, dir_fd=parent)  # On a read-only mount, unlink would not say so.
                os.unlink(name, dir_fd=parent)
            os.fsync(parent)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise


def digest_key(root: str) -> bytes:
    """A secret for digests, made along with the root the first time."""
    files.make_folders(root)
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with (
        folder(root, "") as parent,
        open(os.open(f"{RESERVED}key", flags, 0o600, dir_fd=parent), "r+b", 0) as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        if len(key := file.read(_KEY_BYTES)) < _KEY_BYTES:
            os.pwrite(file.fileno(), key := os.urandom(_KEY_BYTES), 0)
            os.fsync(file.fileno())
            os.fsync(parent)
            with contextlib.suppress(PermissionError), folder(os.path.dirname(root), "") as above:
                os.fsync(above)
        return key
