"""How much memory a set of processes takes."""

import contextlib
import os
from collections.abc import Collection

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def resident(pids: Collection[int]) -> int:
    """Quick, but a page that several of them share is counted for each."""
    return sum(map(_resident, pids))


def proportional(pids: Collection[int]) -> int:
    """Each page is split among those who share it. It walks their page tables, so it is slow."""
    return sum(map(_proportional, pids))


def _resident(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm", "rb") as file:
        return int(file.read().split()[1]) * _PAGE_BYTES
    return 0


def _proportional(pid: int) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        for line in file:
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) << 10
    return _resident(pid)
