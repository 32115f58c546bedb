"""Captured bytes as numbered lines.

Where a line ends depends on the bytes alone, and not on how they were read, so that a line that is
passed on again after a crash has the same number.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from durafold.supervisor.output.captured import Captured, Run

LONGEST_LINE = 1 << 16
"""In bytes, without the newline. A longer one is passed on in pieces, each with a number."""
BATCH_BYTES = 1 << 18
BATCH_LINES = 1000


class Position(NamedTuple):
    offset: int
    lines: int


class Origin(NamedTuple):
    """One stream of one log session."""

    process: str
    generation: int
    session: str
    started_at: float
    stream: str
    key: str


class Line(Struct, frozen=True):
    number: int
    """From 1, within its log session and stream."""
    offset: int
    """Of its first byte in the stream."""
    at: float
    """When it was captured, in seconds since the epoch."""
    data: bytes
    """As written. It lacks a newline if it is a piece of a very long line, or the last of all."""

    @property
    def text(self) -> str:
        """Without the newline, and with U+FFFD for what is not UTF-8."""
        return self.data.removesuffix(b"\n").decode(errors="replace")


class Batch(Struct, frozen=True):
    """Consecutive lines of one stream: its bytes from `start` up to `end`."""

    process: str
    generation: int
    session: str
    started_at: float
    stream: str
    key: str
    start: int
    end: int
    lines: tuple[Line, ...]
    missing: int = 0
    """A gap: this many bytes just before `start` are gone. Such a batch may have no lines."""


def _piece_end(data: bytes, start: int, closed: bool) -> int:
    """Of a line that has no newline in reach. `start` if more of it may yet come."""
    if len(data) - start <= LONGEST_LINE:
        return len(data) if closed else start
    end = start + LONGEST_LINE
    return next((cut for cut in range(end, end - 4, -1) if data[cut] & 0xC0 != 0x80), end)


def ends(data: bytes, closed: bool) -> Iterator[int]:
    """Where each line ends. `closed` says that nothing will follow `data`."""
    start = 0
    while True:
        end = data.find(b"\n", start, start + LONGEST_LINE + 1) + 1
        if (end := end or _piece_end(data, start, closed)) == start:
            return
        yield (start := end)


def measure(data: bytes, closed: bool) -> Position:
    """The last of `ends`, and their number, without a step for each line."""
    start = count = 0
    while True:
        if end := data.rfind(b"\n", start, start + LONGEST_LINE + 1) + 1:
            count += data.count(b"\n", start, end)
        elif (end := _piece_end(data, start, closed)) > start:
            count += 1
        else:
            return Position(start, count)
        start = end


def make_batch(
    origin: Origin, captured: Captured, after: Position, run: Run, closed: bool
) -> tuple[Batch, Position]:
    """The first lines of `run`, numbered on from `after`, and the position after them."""
    cuts = [0, *itertools.islice(ends(run.data, closed), BATCH_LINES)]
    end = run.start + cuts[-1]
    times, timed_to, at = iter(list(captured.times(run.start, end))), 0, 0.0
    lines = []
    for number, (low, high) in enumerate(itertools.pairwise(cuts), after.lines + 1):
        while timed_to < run.start + high:
            timed_to, at = next(times)
        lines.append(Line(number, run.start + low, at, run.data[low:high]))
    batch = Batch(*origin, run.start, end, tuple(lines), run.start - after.offset)
    return batch, Position(end, after.lines + len(lines))
