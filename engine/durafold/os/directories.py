"""Tells directories from their successors, and removes them without leaving them."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Callable, Iterator

_OPEN = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NOT_A_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16
_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _STATX_BTIME = 0x100, 0x1000, 0x800
_STATX_ATTR_MOUNT_ROOT = 0x2000
_STATX = struct.Struct("I4xQ64xqI164x")
_statx = getattr(ctypes.CDLL(None), "statx", None)


def identify(path: str) -> str:
    with _closing(os.open(path, _OPEN)) as directory:
        return _identity(directory)


def _identity(directory: int) -> str:
    """An inode number is not enough: ext4 gives it to the very next directory."""
    found, generation = os.fstat(directory), 0
    born = _extras(directory)[0] or int(getattr(found, "st_birthtime", 0) * 1e9)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            generation = struct.unpack_from(
                "I", fcntl.ioctl(directory, _FS_IOC_GETVERSION, bytes(8))
            )[0]
    # A device may have another number after a reboot, so it is the last resort.
    return f"{found.st_ino}:{generation}:{born}:{0 if born or generation else found.st_dev}"


def _extras(directory: int, name: str = "") -> tuple[int, bool]:
    """Its birth time and whether it is a mount point; 0 and False where the system won't say."""
    buffer, flags = ctypes.create_string_buffer(_STATX.size), _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW
    if _statx is None or _statx(directory, os.fsencode(name), flags, _STATX_BTIME, buffer):
        return 0, False
    mask, attributes, seconds, nanoseconds = _STATX.unpack(buffer.raw)
    born = seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else 0
    return born, bool(attributes & _STATX_ATTR_MOUNT_ROOT)


def remove(path: str, identity: str, give_up: Callable[[], bool] = lambda: False) -> None:
    """Durably remove the directory that has this identity, if it is still at `path`.

    Without an identity nobody has been given the directory, so it is removed only if it is empty.
    """
    above, name = os.path.split(path)
    try:
        parent = os.open(above, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if error.errno in _NOT_A_DIRECTORY:
            return
        raise
    with _closing(parent):
        try:
            if identity:
                if (directory := _open_if_ours(parent, name, identity)) is None:
                    return
                with _closing(directory):
                    _empty(os.dup(directory), give_up)
                    if not os.path.samestat(os.fstat(directory), os.lstat(name, dir_fd=parent)):
                        return
            os.rmdir(name, dir_fd=parent)
        except OSError as error:
            gone = error.errno in _NOT_A_DIRECTORY and error.filename == name
            if not (gone or (error.errno in _NOT_EMPTY and not identity)):
                raise
        finally:
            # Also when it is gone already: an earlier run may have died just before this line.
            os.fsync(parent)


def _open_if_ours(parent: int, name: str, identity: str) -> int | None:
    try:
        directory = os.open(name, _OPEN, dir_fd=parent)
    except PermissionError:
        inode, _, born, _ = identity.split(":")
        found = os.lstat(name, dir_fd=parent).st_ino, _extras(parent, name)[0]
        if found[0] != int(inode) or found[1] not in (0, int(born)):
            return None
        directory = _enter(parent, name)
    with _closing(directory):
        # What is mounted on our directory hides it, and must not be taken for its successor.
        if _extras(directory)[1] or os.fstat(directory).st_dev != os.fstat(parent).st_dev:
            raise OSError(errno.EBUSY, "a file system is mounted on it")
        return os.dup(directory) if _identity(directory) == identity else None


def _enter(parent: int, name: str) -> int:
    try:
        return os.open(name, _OPEN, dir_fd=parent)
    except PermissionError as refusal:
        try:
            os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        except (NotImplementedError, ValueError):
            raise refusal from None
        return os.open(name, _OPEN, dir_fd=parent)


def _empty(current: int, give_up: Callable[[], bool]) -> None:
    """Takes the descriptor. One is open at a time, so that no tree is too deep."""
    way_back: list[tuple[os.stat_result, list[str]]] = []
    try:
        full = _remove_leaves(current, give_up)
        while full or way_back:
            if full:
                here = os.fstat(current)
                try:
                    below = _enter(current, full[-1])
                except FileNotFoundError:
                    full.pop()
                    continue
                way_back.append((here, full))
                os.close(current)
                current = below
                if os.fstat(current).st_dev != here.st_dev:
                    raise OSError(errno.EBUSY, "a file system is mounted in it")
                full = _remove_leaves(current, give_up)
            else:
                expected, full = way_back.pop()
                above = os.open("..", _OPEN, dir_fd=current)
                os.close(current)
                current = above
                if not os.path.samestat(os.fstat(current), expected):
                    raise OSError(errno.EAGAIN, "a directory was moved while it was emptied")
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(full.pop(), dir_fd=current)
    except OSError as error:
        raise OSError(error.errno, error.strerror) from None  # Inner names are not for the log.
    finally:
        os.close(current)


def _remove_leaves(directory: int, give_up: Callable[[], bool]) -> list[str]:
    """Returns the subdirectories that are not empty."""
    if os.fstat(directory).st_mode & 0o700 != 0o700:
        with contextlib.suppress(PermissionError):
            os.fchmod(directory, 0o700)
    full = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if give_up():
                raise OSError(errno.ECANCELED, "the removal was stopped")
            try:
                # rmdir refuses a mount point as busy, even a bind mount of this very device.
                unlink = os.rmdir if entry.is_dir(follow_symlinks=False) else os.unlink
                unlink(entry.name, dir_fd=directory)
            except OSError as error:
                if error.errno in _NOT_EMPTY:
                    full.append(entry.name)
                elif error.errno != errno.ENOENT:
                    raise
    return full


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
