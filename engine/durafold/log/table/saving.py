"""Writes what a cache has and the table lacks, behind the commits.

It goes in small transactions, so that nothing waits long for it, and each row is as new as the
moment at which it was copied. Only the last transaction moves `upto`, to where the saving began.
An instance's receipts are never written later than its row, since whoever loads that row passes
over the events that it has.

A save begins once half of the cache is unsaved, every 10,000 to 100,000 events, and at closing if
1,000 are unsaved. Once more than `cache_bytes` is unsaved senders are slowed, down to 5,000 events
or 50 MB a second at twice as much.
"""

from collections.abc import Callable

from durafold.core.errors import StorageError
from durafold.log.instances import Instance
from durafold.log.pace import Pace
from durafold.log.receipts import Remembered
from durafold.log.store import Reader, Source
from durafold.log.stored_states import without_fault
from durafold.log.table import rows
from durafold.log.table.cache import Cache, Name
from durafold.log.table.database import Statement, TableDamaged, TableLost
from durafold.log.table.loading import Shelf
from durafold.log.table.reading import Head, Seat, Survey
from durafold.log.table.rows import Facts, Stretch, Trace
from durafold.log.table.writing import Writing, state_row

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 250, 4 << 20
_SPANS_IN_A_ROW = 16


class Unverified(StorageError):
    """A writer that is mending the log's end keeps the table from being checked against it."""


def verify(source: Source, head: Head, open_reader: Callable[[int], Reader]) -> None:
    """Raises TableDamaged unless the table is of this very history."""
    if head.log != source.identity():
        raise TableDamaged("it is of another log")
    if source.database.dialect.end or head.seq < source.first_seq():
        return
    reader = open_reader(head.seq - 1)
    if (entries := next(reader.chunks(), None)) is None and not reader.caught_up:
        raise Unverified("the log is busy")
    if entries is None or entries[0].anchor() != head.anchor:
        raise TableDamaged("it is of a history that this log does not have")


def save(cache: Cache, now: int, upto: int | None = None) -> bool:
    """False if this log can't have a table. `upto` is for a base that is only partly loaded."""
    if cache.is_live:
        return True
    with cache.saving:
        writing = Writing(cache.source.database)
        with cache.lock:
            seq = cache.seq if upto is None else upto
            shelves = list(cache.shelves.values())
            names, erased = list(cache.dirty), {it.name: dict(it.erased) for it in shelves}
            head = _head(cache, writing, now)
            every = writing.names([*cache.names, *cache.shelves])
        if (survey := _take_seats(cache, writing, shelves, [head, every], now)) is None:
            return False
        last: list[Statement] = [head, every]
        for shelf in shelves:
            assert shelf.seat is not None
            keys = sorted(key for machine, key in names if machine == shelf.name)
            _Saving(cache, writing, shelf, survey, now).write(keys)
            if erased[shelf.name]:
                last += writing.erasures(shelf.seat, erased[shelf.name])
            last.append(writing.advance("table_machines", shelf.seat.machine, shelf.covers, seq))
            if edition := shelf.seat.edition:
                last.append(writing.advance("table_editions", edition, shelf.covers, seq))
                last.append(writing.used(edition, now))
        writing.database.write(last)
        _check_seats(shelves, cache.reading.survey(), seq)
        with cache.lock:
            _note_saved(cache, shelves, names, seq)
        return True


def _head(cache: Cache, writing: Writing, now: int) -> Statement:
    if not cache.sound:
        raise TableLost("the fold was interrupted")
    seq, anchor = (cache.last.seq, cache.last.anchor()) if cache.last else (0, 0)
    return writing.head(cache.source.identity(), seq, anchor, now)


def _take_seats(
    cache: Cache, writing: Writing, shelves: list[Shelf], first: list[Statement], now: int
) -> Survey | None:
    database, survey = writing.database, cache.reading.survey()
    _check_seats(shelves, survey)
    lacking = [it for it in shelves if it.seat is None or (it.machine and not it.seat.edition)]
    if not lacking:
        return survey
    if survey.head is not None and not any(it.seat for it in shelves):
        try:
            verify(cache.source, survey.head, cache.source.reader)
        except TableDamaged:
            database.discard()
    if not database.prepare(max(len(it.machine.index) if it.machine else 0 for it in lacking)):
        return None
    new = [it for it in lacking if it.seat is None]
    database.write([*first, *(one for it in new for one in writing.enter(it.name, it.start))])
    machines = cache.reading.survey().machines
    if not machines.keys() >= {it.name for it in lacking}:
        raise TableLost("the table of instances was deleted while it was being made")
    ids = {it.name: it.seat.machine if it.seat else machines[it.name].id for it in lacking}
    coded = [it for it in lacking if it.machine]
    database.write(
        [one for it in coded for one in writing.enter_edition(ids[it.name], it.digest, now)]
    )
    survey = cache.reading.survey()
    for shelf in lacking:
        edition = survey.edition(ids[shelf.name], shelf.digest)
        if shelf.machine and edition is None:
            raise TableLost("the table of instances was deleted while it was being made")
        if shelf.seat is None:
            shelf.saved = -1
        cache.has_table = True
        shelf.seat = Seat(ids[shelf.name], edition.id if edition else 0)
    _check_seats(shelves, survey)
    return survey


def _check_seats(shelves: list[Shelf], survey: Survey, upto: int = -1) -> None:
    editions = {0, *(it.id for it in survey.editions)}
    for shelf in shelves:
        if (seat := shelf.seat) is not None:
            found = survey.machines.get(shelf.name)
            is_there = found and found.id == seat.machine and seat.edition in editions
            if not (found and is_there and found.upto >= max(shelf.saved, upto)):
                raise TableLost("the table of instances was deleted or replaced")


def _note_saved(cache: Cache, shelves: list[Shelf], names: list[Name], seq: int) -> None:
    for name in names:
        if (trace := cache.dirty[name]).seq <= seq or seq < 0:
            cache.clean[name] = cache.dirty.pop(name)
            cache.unsaved -= trace.weight
    for shelf in shelves:
        receipts = cache.tables[shelf.name].receipts
        assert receipts is not None
        before = receipts.bytes
        receipts.forget(seq if seq >= 0 else cache.seq)
        cache.weight -= before - receipts.bytes
        cache.unsaved -= before - receipts.bytes
        shelf.erased = {key: it for key, it in shelf.erased.items() if it > seq}
        shelf.saved = max(shelf.saved, seq)
    cache.saved = max(cache.saved, seq)


class _Saving:
    """Of one machine's rows."""

    def __init__(
        self, cache: Cache, writing: Writing, shelf: Shelf, survey: Survey, now: int
    ) -> None:
        assert shelf.seat is not None
        self._cache, self._writing, self._shelf, self._now = cache, writing, shelf, now
        self._seat, self._table = shelf.seat, cache.tables[shelf.name]
        edition = survey.edition(shelf.seat.machine, shelf.digest)
        upto = survey.machines[shelf.name].upto
        self._known = min(upto, edition.upto if edition else upto)
        """Another process has written all up to here."""
        self._pace = Pace()

    def write(self, keys: list[str]) -> None:
        cache, receipts = self._cache, self._table.receipts
        assert receipts is not None
        keys.reverse()
        while True:
            with cache.lock:
                head = _head(cache, self._writing, self._now)
                copies, remembered = self._copy(keys), list(receipts.unwritten)
            self._write_receipts(head, remembered)
            with cache.lock:
                del receipts.unwritten[: len(remembered)]
            if copies:
                self._write_rows(head, copies)
            if not keys:
                return

    def _copy(self, keys: list[str]) -> list[tuple[str, Trace, Instance | None]]:
        machine, copies, size = self._shelf.machine, list[tuple[str, Trace, Instance | None]](), 0
        while keys and len(copies) < _ROWS_AT_ONCE and size < _BYTES_AT_ONCE:
            it = self._cache.dirty[self._shelf.name, key := keys.pop()]
            if it.seq > self._known:
                if (instance := self._table.instances.get(key)) is not None:
                    instance = instance.draft()
                    instance.state = machine._copy(instance.state) if machine else None
                trace = Trace(it.seq, it.born, it.at, list(it.spans), it.spilled, it.weight, it.lap)
                copies.append((key, trace, instance))
                size += it.weight
        return copies

    def _write_receipts(self, head: Statement, remembered: list[Remembered]) -> None:
        news = [it for it in remembered if it.commit > self._known]
        for start in range(0, len(news), 2 * _ROWS_AT_ONCE):
            some = news[start : start + 2 * _ROWS_AT_ONCE]
            self._writing.database.write([head, self._writing.receipts(self._seat, some)])

    def _write_rows(
        self, head: Statement, copies: list[tuple[str, Trace, Instance | None]]
    ) -> None:
        writing, machine, seat = self._writing, self._shelf.machine, self._seat
        codec = self._cache.lineage.codecs[machine] if machine else None
        facts, states, stretches, changes = [], [], [], []
        for key, trace, it in copies:
            self._pace()
            size, weight, spilled = 0, trace.weight, 0
            if len(trace.spans) > 2 * _SPANS_IN_A_ROW:
                spilled, stretch = len(trace.spans) - 2, Stretch(trace.spilled, trace.spans[:-2])
                trace.spans, trace.spilled = trace.spans[-2:], stretch.spans[-1]
                stretches.append((key, stretch))
            if it is not None and machine is not None and codec is not None:
                row, size = state_row(machine, codec, key, trace, it, True)
                states.append(row)
            if it is None or size > len(b"null"):
                trace.weight = rows.weight_of(size, it)
            changes.append((key, trace.weight - weight, spilled, trace.spilled))
            if it is None:
                facts.append(Facts(key, trace))
            else:
                extra = without_fault(it.extra)
                facts.append(Facts(key, trace, it.version, it.owed, it.revision, extra))
        statements = [head, *writing.facts(seat, facts, machine is None or bool(machine.effects))]
        if stretches:
            statements.append(writing.stretches(seat, stretches))
        if states and machine is not None:
            statements.append(writing.states(seat, len(machine.index), states))
        writing.database.write(statements)
        cache = self._cache
        with cache.lock:
            for key, heavier, spilled, upto in changes:
                trace = cache.dirty[self._shelf.name, key]
                del trace.spans[:spilled]
                trace.spilled, trace.weight = upto, trace.weight + heavier
                cache.weight += heavier
                cache.unsaved += heavier
                cache.note_weight((self._shelf.name, key), trace)
