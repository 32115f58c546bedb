"""How much memory and processor time children take, with their descendants."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from durafold.os.processes.identity import Identity
from durafold.os.processes.tree import Census

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Usage(NamedTuple):
    memory: int | None
    """Resident bytes."""
    cpu: float | None
    """Cores in use since the last look, if there was one."""


class Gauge:
    def __init__(self) -> None:
        self._ticks: dict[Identity, int] = {}
        self._at = 0.0

    def measure(self, children: Iterable[Identity]) -> dict[int, Usage]:
        """By pid, of those that are alive."""
        children = list(children)
        census, now = Census() if children else None, time.monotonic()
        before, self._ticks, found = self._ticks, {}, {}
        for child in children:
            if census and (members := census.tree(child)):
                ticks = self._ticks[child] = sum(it.cpu_ticks for it in members)
                spent = max(0, ticks - before.get(child, ticks)) / _TICKS_A_SECOND
                cpu = round(spent / (now - self._at), 3) if child in before else None
                found[child.pid] = Usage(resident([it.pid for it in members]), cpu)
        self._at = now
        return found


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
