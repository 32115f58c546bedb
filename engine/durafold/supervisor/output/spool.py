"""The default sink: a durable index of the captured bytes, which are not copied.

It remembers how far it has accepted even when it holds nothing, so a line is never spooled twice.
The methods block, and may be called from several threads.
"""

import os
import threading
from typing import NamedTuple

import msgspec

from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.output import lines
from durafold.supervisor.output.captured import Captured, Run
from durafold.supervisor.output.lines import Batch, Origin, Position

_RANGE_BYTES = 1 << 20
_RANGES_AT_ONCE = 32


class Range(NamedTuple):
    start: int
    end: int
    lines_before: int
    lines_after: int


class Index(msgspec.Struct, frozen=True):
    session: str
    started_at: float
    accepted: Position = Position(0, 0)
    removed: int = 0
    ranges: tuple[Range, ...] = ()
    """What lies between `removed` and `accepted` and is in no range is a gap."""


class Spool:
    def __init__(self, origin: Origin, committed: Position, delivered: int) -> None:
        """The event log's `committed` and `delivered` count where the index knows less."""
        self._origin = origin
        folder = layout.output_folder(origin.process, origin.generation)
        self._captured = Captured(folder, origin.stream)
        self._path = f"{folder}/{origin.stream}.spool"
        self._writing = threading.Lock()
        self.index = self._load() or Index(origin.session, origin.started_at)
        self.catch_up(committed, delivered)

    def _load(self) -> Index | None:
        try:
            index = msgspec.convert(files.read_json(self._path), Index)
        except msgspec.ValidationError:
            return None
        return index if index.session == self._origin.session else None

    def catch_up(self, committed: Position, delivered: int) -> None:
        """The index may have been deleted, or another sink may have had its turn."""
        if committed > self.index.accepted or delivered > self.index.removed:
            with self._writing:
                index = self.index
                self.index = msgspec.structs.replace(
                    index,
                    accepted=max(index.accepted, committed),
                    removed=max(index.removed, delivered),
                    ranges=tuple(it for it in index.ranges if it.end > delivered),
                )

    def _store(self, **changes: object) -> None:
        index = msgspec.structs.replace(self.index, **changes)
        data = msgspec.json.encode(index)
        if index.accepted != self.index.accepted or not os.path.exists(self._path):
            files.write_file(self._path, data, durable=True)
        else:
            # A removal that a power cut undoes only repeats lines, so no folder need be synced.
            files.replace(self._path, f"{self._path}.draft", [data])
        self.index = index

    def take(self, final: bool) -> bool:
        """Accepts the lines that have been captured since. Returns whether more are waiting."""
        before = position = self.index.accepted
        found: list[Range] = []
        for _ in range(_RANGES_AT_ONCE):
            run = self._captured.read(position.offset, _RANGE_BYTES)
            more = len(run.data) == _RANGE_BYTES or run.before_hole
            size, count = lines.measure(run.data, run.before_hole or (final and not more))
            if count:
                found.append(
                    Range(run.start, run.start + size, position.lines, position.lines + count)
                )
            position = Position(run.start + size, position.lines + count)
            if not more:
                break
        if position == before:
            return False
        self._captured.sync(before.offset)
        oldest = self._captured.read(0, 1).start
        with self._writing:
            if self.index.accepted != before:  # An attempt that was cancelled got there first.
                return True
            ranges = [it for it in self.index.ranges if it.end > oldest]
            for it in found:
                if (
                    ranges
                    and ranges[-1].end == it.start
                    and it.end - ranges[-1].start <= _RANGE_BYTES
                ):
                    it = ranges.pop()._replace(end=it.end, lines_after=it.lines_after)
                ranges.append(it)
            self._store(accepted=position, ranges=tuple(ranges))
        return more

    def is_empty(self) -> bool:
        index = self.index
        return index.removed >= index.accepted.offset

    def delivered(self) -> Position:
        """How far it has been emptied, or the very start if a gap follows there."""
        index = self.index
        if index.ranges and index.ranges[0].start == index.removed:
            return Position(index.removed, index.ranges[0].lines_before)
        return index.accepted if index.removed >= index.accepted.offset else Position(0, 0)

    def first(self) -> tuple[Batch, Position]:
        """The oldest batch, and what to `remove` once it has been acknowledged."""
        index = self.index
        offset, count = index.accepted
        held = index.ranges[0] if index.ranges else Range(offset, offset, count, count)
        run, before = self._read(held)
        after = Position(min(index.removed, run.start), before)
        return lines.make_batch(self._origin, self._captured, after, run, run.end == held.end)

    def _read(self, held: Range) -> tuple[Run, int]:
        """As much as a batch needs, and the number of the line before it."""
        size = min(held.end - held.start, lines.BATCH_BYTES)
        run = self._captured.read(held.start, size)
        if (run.start, len(run.data)) == (held.start, size):
            return run, held.lines_before
        # Its beginning has been dropped. The whole lines that are left are counted from its end.
        run = self._captured.read(run.start, max(held.end - run.start, 0))
        rest = run.data.partition(b"\n")[2] if run.end == held.end else b""
        before = held.lines_after - lines.measure(rest, closed=True).lines
        return Run(held.end - len(rest), rest[: lines.BATCH_BYTES]), before

    def remove(self, acknowledged: Position) -> None:
        offset, count = acknowledged
        with self._writing:
            ranges = [it for it in self.index.ranges if it.end > offset]
            if ranges and ranges[0].start < offset:
                ranges[0] = ranges[0]._replace(start=offset, lines_before=count)
            self._store(removed=max(offset, self.index.removed), ranges=tuple(ranges))
