"""Who is the owner and who the guardian, asked of the kernel instead of a pid file.

Each holds byte-range locks on the data folder itself. They can't be deleted, they end with their
holder, and asking about them disturbs nobody. They are independent of the log's `flock`.

A folder can only be locked for reading, which excludes no one. So a contender locks a byte of its
own and then looks for others: of any two, at least one sees the other and steps back. The winner
locks a second byte, whose offset tells its pid.
"""

import fcntl
import os
import struct
import time
from typing import Literal

Role = Literal["owner", "guardian", "candidate"]

_SPAN = 1 << 32
_CONTENDING = {"owner": 0, "guardian": 2 * _SPAN, "candidate": 4 * _SPAN}
_FLOCK = struct.Struct("hhqqi4x")


def _lock(folder: int, kind: int, offset: int) -> None:
    fcntl.fcntl(folder, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))


def _other(folder: int, base: int) -> int | None:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, base, _SPAN, 0)
    kind, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(folder, fcntl.F_OFD_GETLK, query))
    return None if kind == fcntl.F_UNLCK else int(start - base)


def holder(data_dir: str, role: Role) -> int | None:
    """The pid of the live process that has the role."""
    try:
        folder = os.open(data_dir, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    try:
        return _other(folder, _CONTENDING[role] + _SPAN)
    finally:
        os.close(folder)


def take(data_dir: str, role: Role) -> int | None:
    """Takes the role, unless another process has it, until the returned descriptor is closed."""
    folder = os.open(data_dir, os.O_RDONLY | os.O_DIRECTORY)
    contending, holding = _CONTENDING[role], _CONTENDING[role] + _SPAN
    while _other(folder, holding) is None:
        _lock(folder, fcntl.F_RDLCK, contending + os.getpid())
        if _other(folder, contending) is None:
            _lock(folder, fcntl.F_RDLCK, holding + os.getpid())
            return folder
        _lock(folder, fcntl.F_UNLCK, contending + os.getpid())
        time.sleep(os.urandom(1)[0] / 25_000)
    os.close(folder)
    return None
