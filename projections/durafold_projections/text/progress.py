"""A line on a terminal's stderr that says how far long work has come."""

import contextlib
import os
import stat
import sys
import time
from typing import Self, TextIO

_PATIENCE_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


class Progress:
    """Call it with how many are done and of how many. Quick work, and a pipe, get no line."""

    def __init__(self, doing: str, unit: str = "events") -> None:
        self._doing, self._unit = doing, unit
        self._wanted = sys.stderr.isatty() and os.getenv("TERM") != "dumb"
        # A pipe may lead to the same terminal, through `grep` or `less`. A file does not.
        self._shares_terminal = self._wanted and not _is_file(sys.stdout)
        self._due = time.monotonic() + _PATIENCE_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, done: int, total: int) -> None:
        if self._wanted and (now := time.monotonic()) >= self._due:
            self._due = now + _REDRAW_SECONDS
            share = min(100, 100 * done // max(total, 1))
            line = f"{self._doing}: {share}% ({done:,} of {total:,} {self._unit})"
            # A line that wraps can't be taken back.
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            self._write(line.ljust(self._width))
            self._width = max(self._width, len(line))

    def clear(self) -> None:
        """Call it before printing. The line comes back only if the work goes quiet again."""
        if self._width:
            self._write(" " * self._width + "\r")
            self._width = 0
        self._due = time.monotonic() + _PATIENCE_SECONDS

    def make_way(self) -> None:
        """Call it before each of many lines on stdout. If they go to a file, the line stays."""
        if self._shares_terminal:
            self.clear()

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write("\r" + text)
            sys.stderr.flush()


def _is_file(stream: TextIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):
        return False
