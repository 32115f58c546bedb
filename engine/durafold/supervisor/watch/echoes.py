"""Tells the files that a process writes itself from those that are edited, so that it does not
restart for ever.

The kernel does not say who wrote a file, so this is found out by trial. If a file changes at the
same moment after several starts in a row, the next restarts are put off, each by another pause. An
editor or a build keeps to its own time. Only a file that moves with the start each time is the
process's own, and even then a change that comes much later than its usual one counts.

What has been learnt is no more than a cache: a new owner finds it out again.

A process that writes a new name at each start, or at irregular times, is not found out.
"""

from typing import NamedTuple

PAUSES = (0.0, 0.0, 0.0, 2.0, 3.5, 5.0)
"""How long a file must be left alone before each restart of such a row."""
ALIKE = 0.5
"""Two changes came at the same moment after their starts if they differ by no more seconds."""
_SLACK = 1.0
_MOST_PROCESSES = 4096


class _Row(NamedTuple):
    gap: float
    restarts: int
    """Those that it has caused, each after its whole pause."""


class Echoes:
    """Of one process."""

    def __init__(self) -> None:
        self._since = 0.0
        self._graces: dict[str, float] = {}
        """For each file of its own: within how many seconds of the last a write is its own too."""
        self._written: dict[str, float] = {}
        self._rows: dict[str, _Row] = {}
        self._earlier_rows: dict[str, _Row] = {}

    def begin(self, since: float) -> None:
        """Called for each start. Another call for the same start changes nothing."""
        if since != self._since:
            self._since, self._written = since, {}
            self._earlier_rows, self._rows = self._rows, {}

    def pause(self, path: str, at: float) -> float | None:
        """How long the file must be left alone before a restart, or None if the write is ours."""
        gap = at - self._written.get(path, self._since)
        if gap > self._graces.get(path, -1.0):
            if path not in self._rows:
                before = self._earlier_rows.get(path)
                restarts = before.restarts if before and abs(before.gap - gap) <= ALIKE else 0
                self._rows[path] = _Row(gap, restarts)
            if (restarts := self._rows[path].restarts) < len(PAUSES):
                return PAUSES[restarts]
            del self._rows[path]
            self._earlier_rows.pop(path, None)
            self._graces[path] = 2 * gap + _SLACK
        self._written[path] = at
        return None

    def note_restart(self, path: str) -> None:
        """The file has been left alone for its pause, and the process is to restart."""
        row = self._rows[path]
        self._rows[path] = _Row(row.gap, row.restarts + 1)

    def own_files(self) -> set[str]:
        return set(self._graces)


_known: dict[str, Echoes] = {}


def of(process: str) -> Echoes:
    """Those of the processes that were asked for longest ago are forgotten."""
    _known[process] = echoes = _known.pop(process, None) or Echoes()
    if len(_known) > _MOST_PROCESSES:
        del _known[next(iter(_known))]
    return echoes
