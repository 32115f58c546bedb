"""System calls that the kernel has, and that a Python built against old headers leaves out.

conda-forge's is one such. Each call goes through `os` or `signal` where they offer it.
"""

import errno
import os
import signal
import sys

# The same on every architecture but Alpha and MIPS.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _libc("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int, flags: int = 0) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number, None, flags)
    else:
        _libc("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, flags)


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def _libc(name: str, *arguments: int | bytes) -> int:
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None or sys.platform != "linux":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    result: int = function(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
