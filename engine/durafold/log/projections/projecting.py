"""Brings a projection up to date, in transactions that keep its position with its result.

the kept position                                   what happens
--------------------------------------------------  --------------------------------
none                                                built from the start
of another version, or of another log               rebuilt
at an event that this log lacks or has otherwise    rebuilt: a backup was restored
at an event that compaction has passed              rebuilt, from what compaction left
anything else                                       resumed after that event
"""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from durafold.core.errors import HistoryCompacted, Refused, Unreachable, UsageError
from durafold.core.notices import PLACEHOLDER
from durafold.log.base import BaseReplaced
from durafold.log.entry import Entry
from durafold.log.projections.keepers import InMemory, Keeper, TurnMissed
from durafold.log.projections.projection import Projection
from durafold.log.reading import Location, open_source
from durafold.log.store import Reader, Source

T = TypeVar("T")

log = logging.getLogger("durafold")

_TRANSACTION_SECONDS = 0.1
_PORTION_SECONDS, _SMALLEST_PORTION = 0.05, 16
_WORK_PER_COMMIT = 5
"""A transaction is lengthened to this many times the cost of keeping a large result."""


class _Position(Struct, frozen=True):
    version: str
    log: str
    seq: int
    anchor: int | None
    """Of the event at `seq`; None where that is in the base."""


class _Portions:
    """Gives a reader's chunks in portions of whole commits, each of which is soon folded.

    A fold that asks a server about each event would need many seconds for one chunk.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._chunk: list[Entry] = []
        self._given, self._size = 0, _SMALLEST_PORTION

    def __iter__(self) -> Iterator[list[Entry]]:
        """It goes on where an earlier iteration was left."""
        yield from self._rest()
        for chunk in self._reader.chunks():
            self._chunk, self._given = chunk, 0
            yield from self._rest()

    def _rest(self) -> Iterator[list[Entry]]:
        chunk = self._chunk
        while (start := self._given) < len(chunk):
            end = start + self._size
            while end < len(chunk) and chunk[end].commit:
                end += 1
            self._given = end
            yield chunk[start:end]

    def took(self, count: int, seconds: float) -> None:
        """Sizes the next portion by how long the last one took to fold."""
        fitting = int(count * _PORTION_SECONDS / max(seconds, 1e-6))
        self._size = max(_SMALLEST_PORTION, min(fitting, 4 * self._size))


class Run(Generic[T]):
    result: T

    def __init__(
        self,
        projection: Projection[T],
        source: Source,
        keeper: Keeper[T] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if not isinstance(projection, Projection):
            raise UsageError(f"{projection!r} is not a durafold.projections.Projection")
        if keeper is not None and not hasattr(keeper, "rollback"):
            raise UsageError(
                f"a {type(keeper).__name__} is not a keeper: use InFile(path), "
                "InSQLite(db, reset=SQL) or InPostgres(url, reset=SQL)"
            )
        self._projection, self._source, self._progress = projection, source, progress
        self._keeper = InMemory[T]() if keeper is None else keeper
        self._position: _Position | None = None
        self._reader: _Portions | None = None
        self._interruption: Unreachable | None = None
        self._seconds = _TRANSACTION_SECONDS
        self.changed = False
        """Set whenever the result may have changed."""

    @property
    def seq(self) -> int:
        return self._position.seq if self._position else 0

    def advance(self, until: int) -> T:
        """The result after event `until` exactly."""
        while self.step(until):
            pass
        if self.seq < until:
            raise no_such_event(until, self.seq)
        return self.result

    def step(self, until: int = sys.maxsize) -> bool:
        """One transaction, if there is anything to do. Whether there may be more."""
        if self._interruption is not None:
            error, self._interruption = self._interruption, None
            raise error
        if self._position is not None and self.seq >= until:
            return False
        chunks = self._chunks()
        if self._reader is not None:
            first = next(chunks, None)
            if first is None:
                return self._reader is None
            chunks = itertools.chain([first], chunks)
        try:
            self._transact(chunks, until)
        except BaseException as error:
            self._reader = None
            self._keeper.rollback()
            if not isinstance(error, BaseReplaced):
                raise
        return True

    def _chunks(self) -> Iterator[list[Entry]]:
        try:
            self._reader = self._reader or _Portions(self._source.reader(self.seq))
            yield from self._reader
        except HistoryCompacted:
            self._reader = None
        except Unreachable as error:  # What has been folded is committed first.
            self._reader, self._interruption = None, error

    def _transact(self, chunks: Iterator[list[Entry]], until: int) -> None:
        projection, began = self._projection, time.monotonic()
        kept = _parse(self._keeper.begin(projection))
        if kept is not None and kept == self._position and self._reader is not None:
            self.result, position = self._keeper.load(projection), kept
        else:
            position, chunks = self._resume(kept, until), self._chunks()
            self.changed = self.changed or position != self._position
            self._position, self._reader = position, None
        resumed = time.monotonic()
        for entries in chunks if position.seq < until else ():
            if entries[-1].seq > until:
                entries, self._reader = entries[: until - position.seq], None
            started = time.monotonic()
            self.result = projection._apply(self.result, entries, self._source.lineage)
            if self._reader is not None:
                self._reader.took(len(entries), time.monotonic() - started)
            self.changed = self.changed or any(map(projection._wants, entries))
            position = replace(position, seq=entries[-1].seq, anchor=entries[-1].anchor())
            if self._progress:
                self._progress(position.seq, until)
            if position.seq == until or time.monotonic() - resumed > self._seconds:
                break
        folded = time.monotonic()
        self._keeper.commit(projection, msgspec.json.encode(position).decode(), self.result)
        self._position = position
        cost = resumed - began + time.monotonic() - folded
        self._seconds = max(_TRANSACTION_SECONDS, cost * _WORK_PER_COMMIT)

    def _resume(self, kept: _Position | None, until: int) -> _Position:
        projection, source = self._projection, self._source
        start = _Position(projection._edition, source.identity(), 0, None)
        if kept and (kept.version, kept.log) != (start.version, start.log):
            if self._position:
                raise Refused(
                    "projection_replaced",
                    f"another run has rebuilt projection {projection.name!r}, "
                    "at another version or from another log: stop one of the two",
                )
        elif kept and self._holds(kept):
            if kept.seq > until:
                raise Refused(
                    "projection_ahead",
                    f"projection {projection.name!r} is kept at event {kept.seq}, "
                    f"which is past {until}: run it without its keeper",
                )
            self.result = self._keeper.load(projection)
            return kept
        self.result = self._keeper.reset(projection)
        if (base := source.base()) is None:
            return start
        if base.seq > until:
            raise HistoryCompacted(base.seq + 1)
        self.result = projection._start(self.result, base, source.read_revisions())
        return replace(start, seq=base.seq)

    def _holds(self, kept: _Position) -> bool:
        """Whether the log can be read on from there, and is still the one that led there."""
        if kept.seq < (first := self._source.first_seq()):
            return kept.seq == first - 1
        try:
            entries = next(self._source.reader(kept.seq - 1).chunks(), None)
        except HistoryCompacted:
            return self._holds(kept)
        if entries is None:
            return False
        return entries[0].type == PLACEHOLDER or entries[0].anchor() == kept.anchor


def _parse(position: str | None) -> _Position | None:
    try:
        return msgspec.json.decode(position or "", type=_Position)
    except msgspec.DecodeError:
        return None


def no_such_event(seq: int, last: int) -> Refused:
    return Refused("no_such_event", f"there is no event {seq}: the log ends at {last}")


def project(
    projection: Projection[T],
    location: Location,
    keeper: Keeper[T] | None = None,
    *,
    until: int | None = None,
) -> T:
    """The result with every event that is durable now, or just those up to event `until`."""
    if until is not None and (type(until) is not int or until < 0):
        raise UsageError(f"until must be an event's sequence number, not {until!r}")
    with closing(open_source(location, confirming=True)) as source:
        run, last = Run(projection, source, keeper), source.last_seq()
        if until is not None and until > last:
            raise no_such_event(until, last)
        if until is not None:
            return run.advance(until)
        while run.step() and run.seq < last:
            pass
        return run.result


def follow(
    projection: Projection[T],
    location: Location,
    keeper: Keeper[T] | None = None,
    *,
    stop: threading.Event | None = None,
) -> Generator[T, None, None]:
    """The result once it has caught up, and again after more of its events, until `stop` is set.

    Each is given after the keeper has committed it. A server that goes away is waited for.
    """
    stop = stop or threading.Event()
    with (
        closing(open_source(location, confirming=True)) as source,
        closing(source.changes()) as changes,
    ):
        run, last = Run(projection, source, keeper), source.last_seq()
        is_waiting = False
        for _ in changes:
            try:
                while not stop.is_set() and run.step():
                    if run.changed and run.seq >= last:
                        run.changed = False
                        yield run.result
                is_waiting = False
            except (Unreachable, TurnMissed) as error:
                if not is_waiting:
                    log.warning("projection %r is waiting: %s", projection.name, error)
                is_waiting = True
            if stop.is_set():
                return
