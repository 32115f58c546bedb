"""Which process a pid is, and how it ended. A bare pid is never trusted."""

import fcntl
import os
import resource
import signal
import struct
import time
from typing import NamedTuple

from durafold.os import syscalls

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")


class Identity(NamedTuple):
    realm: str
    pid: int
    start_ticks: int


class Stat(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    start_ticks: int
    dead: bool
    wait_status: int
    suspended: bool = False
    cpu_ticks: int = 0
    """With those of the children it has reaped, so that a tree's sum does not fall as they end."""


def realm(data_dir: str = ".") -> str:
    """Names this boot and this very folder: a copy of it must not adopt the original's children."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read().strip()
    folder = os.stat(data_dir)
    return f"{boot}/{folder.st_dev}:{folder.st_ino}"


def read_stat(pid: int) -> Stat | None:
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            line = os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = line.rpartition(b")")[2].split()
    if len(fields) < 50:
        return None
    # A process whose first thread has ended looks like a zombie while its other threads run on.
    dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    parent, group, session = map(int, fields[1:4])
    began, status, spent = int(fields[19]), int(fields[49]), sum(map(int, fields[11:15]))
    return Stat(pid, parent, group, session, began, dead, status, fields[0] in b"Tt", spent)


def age(start_ticks: int) -> float:
    """Of a process of this boot, in seconds."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")


def is_running(identity: Identity, here: str) -> bool:
    stat = read_stat(identity.pid) if identity.realm == here else None
    return stat is not None and stat.start_ticks == identity.start_ticks and not stat.dead


def open_pidfd(pid: int, start_ticks: int) -> int | None:
    """A descriptor of that very process, dead or alive; None if it has been reaped."""
    try:
        pidfd = syscalls.pidfd_open(pid)
    except OSError:
        if (stat := read_stat(pid)) and stat.start_ticks == start_ticks and not stat.dead:
            raise
        return None
    # Checked after the opening, so that the pid can't have changed hands in between.
    if (stat := read_stat(pid)) and stat.start_ticks == start_ticks:
        return pidfd
    os.close(pidfd)
    return None


def wait_status_of_stranger(pidfd: int, pid: int, start_ticks: int) -> int | None:
    """How a dead process that is not our child ended, if the kernel will still say."""
    stat = read_stat(pid)
    if stat and stat.start_ticks == start_ticks and (stat.wait_status or _may_inspect(pid)):
        return stat.wait_status
    info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)  # Linux 6.15 and later, once it is reaped.
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def _may_inspect(pid: int) -> bool:
    """/proc shows another user's exit as 0. `prlimit` asks for the same rights, and tells."""
    try:
        resource.prlimit(pid, resource.RLIMIT_CORE)
    except OSError:
        return False
    return True


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"
