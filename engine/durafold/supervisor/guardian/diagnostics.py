"""run/diagnostics.txt: the standard error of owner and guardian, which keeps its newest part."""

import contextlib
import io
import os
import stat
import sys
from typing import Any

from durafold.supervisor import layout

MOST_BYTES = 1 << 20
_KEPT_BYTES = MOST_BYTES // 2
_CUT = b"[durafold: older lines were dropped]\n"


def open_for_child(data_dir: str) -> int:
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(data_dir, layout.RUN), 0o700)
        path = os.path.join(data_dir, layout.DIAGNOSTICS)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)


def trim(coming: int = 0) -> None:
    """Cuts standard error in place, since other processes append to the same file.

    Python's own writes do it. The guardian also does it on each tick, for those that bypass
    `sys.stderr`: a C library's, or those of a program that a sink runs.
    """
    with contextlib.suppress(OSError):
        found = os.fstat(2)
        if stat.S_ISREG(found.st_mode) and found.st_size + coming > MOST_BYTES:
            kept = max(_KEPT_BYTES - coming, 0)
            with open("/proc/self/fd/2", "rb") as file:
                file.seek(max(found.st_size - kept, 0))
                newest = file.read(kept).partition(b"\n")[2]
            os.ftruncate(2, 0)
            os.write(2, _CUT + newest)


def write(data: bytes) -> None:
    """What a full disk refuses is dropped: a print is no reason for a sink or an owner to fail."""
    data = data[-_KEPT_BYTES:]
    trim(len(data))
    with contextlib.suppress(OSError):
        os.write(2, data)


class _Bounded(io.FileIO):
    def write(self, data: Any, /) -> int:
        write(data := bytes(data))
        return len(data)


def bound_stderr() -> None:
    raw = io.BufferedWriter(_Bounded(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True)
