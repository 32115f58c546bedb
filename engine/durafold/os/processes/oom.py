"""Notices that the kernel has killed a process for lack of memory.

A cgroup with the memory controller counts its own kills, and a child that ends badly within 5 s of
one is taken for its victim. Otherwise there is only the whole machine's count, and a child that
dies of SIGKILL, or exits with 137, within 3 s of a rise in it has "probably" run out of memory.
"""

import contextlib
import math
import time
from typing import NamedTuple, NoReturn

import trio

_POLL = 1.0
_RECENT = 3 * _POLL


class Kills(NamedTuple):
    total: int
    detail: str
    """Safe for the event log."""


def in_group(path: str) -> Kills | None:
    """Of the group and all below it. None if it has no memory controller."""
    events = _counters(f"{path}/memory.events")
    if "oom_kill" not in events:
        return None
    with contextlib.suppress(OSError, ValueError), open(f"{path}/memory.max") as limit:
        if events.get("oom"):  # It counts only the times that this group's own limit was hit.
            return Kills(events["oom_kill"], f"its tier's limit is {int(limit.read()) >> 20} MiB")
    return Kills(events["oom_kill"], "the machine or an outer cgroup ran short")


class Alarm:
    """Reads the machine's count of kills, so that no group is read while that stands still."""

    def __init__(self, counters: str = "/proc/vmstat") -> None:
        self._file = counters
        self._count = _counters(counters).get("oom_kill")
        self._rose_at = -math.inf
        self._polling = trio.Lock()
        self._rung = trio.Event()

    def suspect(self, killed_at: float) -> Kills | None:
        """What can be said of a process that died of SIGKILL at that time."""
        if time.time() - killed_at < _RECENT and self._rose_just_now():
            return Kills(1, "probably, since the kernel made one at that moment")
        return None

    def _rose_just_now(self) -> bool:
        count = _counters(self._file).get("oom_kill")
        if count != self._count:
            self._count, self._rose_at = count, time.monotonic()
        return time.monotonic() - self._rose_at < _RECENT

    async def wait(self) -> None:
        """Returns each second while a kill is recent, or if the kernel keeps no count."""
        await self._rung.wait()

    async def keep_watch(self) -> NoReturn:
        """Runs until it is cancelled. Of all who call it, one at a time does the reading."""
        async with self._polling:
            while True:
                await trio.sleep(_POLL)
                if self._rose_just_now() or self._count is None:
                    self._rung.set()
                    self._rung = trio.Event()


def _counters(path: str) -> dict[str, int]:
    with contextlib.suppress(OSError), open(path) as file:
        return {name: int(count) for name, count in map(str.split, file)}
    return {}
