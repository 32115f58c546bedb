"""Finds and signals the descendants of a child, without cgroups.

Ancestry is lost by a double fork, the session by `setsid`, and the environment by `env -i` or by
setting a process title. So each child is also marked with a resource limit that Linux no longer
enforces but still hands down: RLIMIT_LOCKS, set to a huge number made from its identity.
"""

import contextlib
import os
import resource
import signal
import zlib
from collections import defaultdict
from collections.abc import Iterable

from durafold.os import syscalls
from durafold.os.processes.identity import Identity, Stat, open_pidfd, read_stat

SIGNALS_BLOCKED = (
    "signals through pidfds are blocked ({}), so no process can be stopped: "
    "allow pidfd_send_signal in the seccomp profile or SystemCallFilter="
)

_RLIMIT_LOCKS = 10
_PIDFD_SIGNAL_PROCESS_GROUP = 1 << 2
_MOST_LISTINGS = 8


def _mark(child: Identity) -> int:
    # Within a boot, two children share a mark only if they share a pid and, to 39 bits, a start.
    start = (child.start_ticks ^ zlib.crc32(child.realm.encode())) % (1 << 39)
    return 1 << 62 | start << 23 | child.pid


def mark_self(child: Identity) -> None:
    with contextlib.suppress(ValueError, OSError):  # A finite hard limit leaves the other signs.
        hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
        resource.setrlimit(_RLIMIT_LOCKS, (_mark(child), hard))


def _mark_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except PermissionError:
        if os.geteuid() != 0:
            raise
    # Root in a container may start and kill another user's processes, but not ask for their limits.
    with open(f"/proc/{pid}/limits", "rb") as file:
        return int(file.read().partition(b"Max file locks")[2].lstrip().partition(b" ")[0])


class Census:
    """All processes at one moment, but for those in `spare`."""

    def __init__(self, spare: Iterable[int | None] = ()) -> None:
        self._stats: dict[int, Stat] = {}
        self._by_parent: defaultdict[int, list[Stat]] = defaultdict(list)
        self._by_session: defaultdict[int, list[Stat]] = defaultdict(list)
        self._by_mark: defaultdict[int, list[Stat]] = defaultdict(list)
        seen = {str(pid) for pid in spare}
        # A process that forks and exits while we read is succeeded by one that was not listed.
        for _ in range(_MOST_LISTINGS):
            fresh = [name for name in os.listdir("/proc") if name.isdigit() and name not in seen]
            if not fresh:
                break
            seen.update(fresh)
            for name in fresh:
                self._add(int(name))

    def _add(self, pid: int) -> None:
        if stat := read_stat(pid):
            self._stats[pid] = stat
            self._by_parent[stat.parent].append(stat)
            self._by_session[stat.session].append(stat)
            with contextlib.suppress(OSError, ValueError):
                self._by_mark[_mark_of(pid)].append(stat)

    def tree(self, child: Identity, known: Iterable[Stat] = ()) -> list[Stat]:
        """The living among the child, its descendants, and those `known` from an earlier census."""
        roots = list(self._by_mark.get(_mark(child), ()))
        for pid, start_ticks in [child[1:], *((stat.pid, stat.start_ticks) for stat in known)]:
            if (stat := self._stats.get(pid)) and stat.start_ticks == start_ticks:
                roots.append(stat)
        # The child's session is its own for as long as a proven member keeps the number in use.
        if any(stat.session == child.pid for stat in roots):
            roots += self._by_session[child.pid]
        return self._with_descendants(roots)

    def descendants(self, pid: int) -> list[Stat]:
        return self._with_descendants(self._by_parent.get(pid, ()))

    def _with_descendants(self, roots: Iterable[Stat]) -> list[Stat]:
        found: dict[int, Stat] = {}
        stack = list(roots)
        while stack:
            stat = stack.pop()
            if found.setdefault(stat.pid, stat) is stat and stat.pid in self._by_parent:
                stack += (s for s in self._by_parent[stat.pid] if s.pid not in found)
        return [stat for stat in found.values() if not stat.dead]


def send(members: list[Stat], number: int) -> list[int]:
    """Signals each member once. Returns the pids that we are not permitted to signal."""
    # A group is signalled as one where the kernel can (6.9), so that no fork slips through.
    groups = set()
    if number != signal.SIGKILL:
        for stat in members:
            if stat.pid == stat.session:
                with contextlib.suppress(OSError):
                    if send_to(stat.pid, stat.start_ticks, number, _PIDFD_SIGNAL_PROCESS_GROUP):
                        groups.add(stat.group)
    refused = []
    for stat in members:
        if stat.group not in groups:
            try:
                send_to(stat.pid, stat.start_ticks, number)
            except PermissionError:
                refused.append(stat.pid)
    return refused


def send_to(pid: int, start_ticks: int, number: int, flags: int = 0) -> bool:
    """False if that process is gone."""
    pidfd = open_pidfd(pid, start_ticks)
    if pidfd is None:
        return False
    try:
        syscalls.pidfd_send_signal(pidfd, number, flags)
        if number != signal.SIGKILL:  # A suspended process could not act on it.
            syscalls.pidfd_send_signal(pidfd, signal.SIGCONT, flags)
    except ProcessLookupError:
        pass
    finally:
        os.close(pidfd)
    return True


def why_signals_fail() -> str | None:
    """A seccomp filter may let a pidfd be opened, and yet let no signal through it."""
    pidfd = syscalls.pidfd_open(os.getpid())
    try:
        syscalls.pidfd_send_signal(pidfd, 0)
    except OSError as error:
        return error.strerror
    finally:
        os.close(pidfd)
    return None
