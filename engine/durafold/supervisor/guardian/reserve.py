"""Disk space that is set aside, so that processes can be stopped on a full disk.

A stop has to be recorded, and its hooks need receipts. The reserve is a folder of allocated files,
some of which are deleted when a stop finds no room. Until that stop is over the guardian writes no
output, which would take the room at once.
"""

import contextlib
import errno
import os

from durafold.os import files
from durafold.supervisor import layout

_PIECES = 16
_PIECES_AT_ONCE = 4
_SPENT = f"{layout.RESERVE}/spent"
ROOM = 256 << 10
"""A disk counts as full while it can't take this much more."""


def is_spent() -> bool:
    return os.access(_SPENT, os.F_OK)


def has_room(folder: str, size: int = ROOM) -> bool:
    """By trying, since free blocks say nothing of quotas, inodes or what is kept for root."""
    path = f"{folder}/room.{os.getpid()}"
    try:
        disk = os.statvfs(folder)
        if disk.f_blocks and disk.f_bfree * disk.f_frsize < size:
            return False
        _allocate(path, size)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    return True


def _allocate(path: str, size: int) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.posix_fallocate(file, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
        with open(file, "wb", closefd=False) as stream:  # This file system can't allocate ahead.
            stream.write(os.urandom(size))
    finally:
        os.close(file)


def _pieces() -> list[str]:
    return [f"{layout.RESERVE}/{number}" for number in range(_PIECES)]


def fill(size: int) -> None:
    """Sets that much aside. It takes back what a stop has left, and otherwise fills no disk."""
    piece, margin = size // _PIECES, 0 if is_spent() else 2 * ROOM
    with contextlib.suppress(OSError):
        files.make_folders(layout.RESERVE)
        for path in _pieces():
            if files.size(path) < piece:
                if not has_room(layout.RESERVE, piece + margin):
                    break
                _allocate(path, piece)
    with contextlib.suppress(OSError):
        os.unlink(_SPENT)


def make_room() -> None:
    """If the disk is full, lets go of a part. The rest is for when another program takes that."""
    if has_room(layout.RUN):
        return
    for path in [it for it in _pieces() if files.size(it)][:_PIECES_AT_ONCE]:
        with contextlib.suppress(OSError):
            os.rename(path, _SPENT)  # Unlike a new file, this needs no inode.
            os.truncate(_SPENT, 0)


def release() -> None:
    """Nothing is left to stop."""
    for path in (*_pieces(), _SPENT):
        with contextlib.suppress(OSError):
            os.unlink(path)
