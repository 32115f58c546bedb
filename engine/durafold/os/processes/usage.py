"""How much memory and processor time children take, with their descendants."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from durafold.os.processes import memory
from durafold.os.processes.identity import Identity
from durafold.os.processes.tree import Census

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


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
            if census and (pids := [stat.pid for stat in census.tree(child)]):
                ticks = self._ticks[child] = sum(map(_ticks, pids))
                spent = max(0, ticks - before.get(child, ticks)) / _TICKS_A_SECOND
                cpu = round(spent / (now - self._at), 3) if child in before else None
                found[child.pid] = Usage(memory.resident(pids), cpu)
        self._at = now
        return found


def _ticks(pid: int) -> int:
    """With those of the children it has reaped, so that a tree's sum does not fall as they end."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return sum(map(int, file.read().rpartition(b") ")[2].split()[11:15]))
    return 0
