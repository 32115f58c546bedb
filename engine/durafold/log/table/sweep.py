"""Folds anew, for code that has changed, the states of the instances that nobody has needed yet.

It reads the log in order, in steps, and the edition's `upto` is where it stands. So any process
with the same code can go on with it, and they take turns.

The table keeps states for up to four versions of a machine. One that has not been used for a day is
dropped, unless it is the latest.
"""

from collections.abc import Iterable, Iterator

from durafold.core import notices
from durafold.core.errors import HistoryCompacted
from durafold.log.base import Base
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.log.pace import Pace
from durafold.log.stored_states import decode_instance
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableLost
from durafold.log.table.loading import Shelf, load, stored_state
from durafold.log.table.reading import PAGE
from durafold.log.table.rows import Facts, Trace
from durafold.log.table.saving import save
from durafold.log.table.writing import REVIEW, Writing, state_row

_TURN = 3_000_000
"""Microseconds without a step, after which another process takes over."""
_STEP_EVENTS = 50_000


class Sweep:
    """Of one machine. For one thread at a time."""

    def __init__(self, cache: Cache, shelf: Shelf) -> None:
        assert shelf.machine is not None
        self._cache, self._shelf, self._machine = cache, shelf, shelf.machine
        self._source, self._writing = cache.source, Writing(cache.source.database)
        self._id = cache.source.database.new_id()
        self._parts: Iterator[None] | None = None
        self._origin = 0
        """Of the base that `_parts` goes through. A compaction may come between two steps."""
        self._pace = Pace()

    def step(self, now: int) -> bool:
        """False if it has to wait for another process. In the end the shelf `is_swept`."""
        cache, shelf, writing = self._cache, self._shelf, self._writing
        if shelf.seat is None or not shelf.seat.edition:
            save(cache, now)
        assert shelf.seat is not None
        answer = writing.database.write(writing.take_turn(shelf.seat.edition, self._id, now, _TURN))
        if not answer:
            raise TableLost("the table of instances was deleted or replaced")
        sweeper, upto = map(int, answer)
        if upto >= shelf.covers:
            save(cache, now)
            if cache.is_live:  # Other code may go on committing, and then anyone may sweep again.
                writing.database.write([writing.end_turn(shelf.seat.edition, self._id)])
            with cache.lock:
                shelf.is_swept = upto >= shelf.covers
            return True
        if sweeper != self._id:
            return False
        try:
            base = self._source.base()
            if upto < (origin := base.seq if base else 0):
                if self._parts is None or self._origin != origin:
                    self._parts, self._origin = self._from_base(base), origin
                if next(self._parts, True) is None:
                    return True
                self._parts, reached = None, origin
            else:
                reached = self._from_events(upto)
        except HistoryCompacted:
            self._parts = None
            return True
        advance = writing.advance("table_editions", shelf.seat.edition, upto, reached)
        writing.database.write([advance])
        return True

    def _from_base(self, base: Base | None) -> Iterator[None]:
        machine, shelf, lineage = self._machine, self._shelf, self._source.lineage
        assert shelf.seat is not None
        for part in base.tables(machine.name) if base else ():
            assert base is not None
            facts, states = self._cache.reading.lookup(shelf.seat, shelf.saved, part.instances)
            found = []
            for key, row in facts.items():
                seq, stored = min(row.trace.seq, base.seq), part.instances[key]
                if row.trace.born == stored.born and (key not in states or states[key].seq < seq):
                    it = decode_instance(machine, key, stored, part.v, base.seq, lineage, True)
                    found.append((row, seq, it))
                    self._pace()
            self._write(found)
            yield

    def _from_events(self, after: int) -> int:
        """Returns how far it got."""
        machine, end = self._machine, self._shelf.covers
        fold = Fold([machine], lineage=self._source.lineage, strands=True)
        instances = fold.table(machine).instances
        rows: dict[str, Facts | None] = {}
        reached: dict[str, int] = {}
        """By key, the `seq` of its state. One that can't go on from the table is not here."""
        selection, size = self._source.select(after, machine.name, None), 0
        for entries in selection.chunks():
            entries = [it for it in entries if it.seq <= end]
            size += self._meet(
                {it.key for it in entries} - rows.keys(), after, rows, reached, instances
            )
            if news := list(self._news(entries, rows, reached)):
                fold.apply(news)
            size += sum(len(it.data) for it in news)
            self._pace()
            is_full = size > self._cache.limit // 4 or selection.seq - after >= _STEP_EVENTS
            if is_full or selection.seq >= end:
                break
        upto = min(max(selection.seq, after), end)
        found = [
            (row, reached[key], instances[key])
            for key, row in rows.items()
            if row and key in reached
        ]
        self._write(found)
        # A state that no JSON gives back can't be carried from step to step.
        whole = [
            key
            for key, row in rows.items()
            if row
            and key not in reached
            and (row.trace.seq <= upto or (self._cache.is_live and upto == end))
        ]
        self._write_whole(whole)
        return upto

    def _meet(
        self,
        new: set[str],
        after: int,
        rows: dict[str, Facts | None],
        reached: dict[str, int],
        instances: dict[str, Instance],
    ) -> int:
        shelf, keys, size = self._shelf, sorted(new), 0
        assert shelf.seat is not None
        for start in range(0, len(keys), PAGE):
            some = keys[start : start + PAGE]
            facts, states = self._cache.reading.lookup(shelf.seat, shelf.saved, some)
            for key in some:
                row, folded = facts.get(key), states.get(key)
                is_done = row and folded and folded.seq >= row.trace.seq
                rows[key] = row = row if row and row.trace.born and not is_done else None
                size += 100
                if row is None:
                    continue
                size += row.trace.weight
                if (
                    found := stored_state(self._source, self._machine, row, folded, True)
                ) and folded:
                    instances[key], reached[key] = found, folded.seq
                elif row.trace.born > after:
                    instances[key], reached[key] = (
                        Instance(self._machine.state()),
                        row.trace.born - 1,
                    )
        return size

    def _news(
        self, entries: list[Entry], rows: dict[str, Facts | None], reached: dict[str, int]
    ) -> Iterator[Entry]:
        for it in entries:
            if it.seq > reached.get(it.key, it.seq):
                reached[it.key] = it.seq
                if it.type in notices.GONE:  # It has been erased since its row was read.
                    rows[it.key] = None
                    del reached[it.key]
                else:
                    yield it

    def _write_whole(self, keys: list[str]) -> None:
        for start in range(0, len(keys), PAGE):
            some = keys[start : start + PAGE]
            loaded = load(self._source, self._cache.reading, self._shelf, some, True)
            self._write(
                (Facts(key, trace, it.version, it.owed, it.revision, it.extra), trace.seq, it)
                for key, (trace, it) in loaded.items()
                if it is not None
            )

    def _write(self, found: Iterable[tuple[Facts, int, Instance]]) -> None:
        machine, seat, states = self._machine, self._shelf.seat, []
        codec = self._source.lineage.codecs[machine]
        assert seat is not None
        for row, seq, folded in sorted(found, key=lambda it: it[0].key):
            instance = Instance(folded.state, folded.version, row.owed, row.revision, row.extra)
            if folded.fault is not None:
                instance.amend(fault=folded.fault)
            trace, is_last = Trace(seq, row.trace.born, row.trace.at), seq == row.trace.seq
            states.append(state_row(machine, codec, row.key, trace, instance, is_last)[0])
            self._pace()
        for start in range(0, len(states), PAGE):
            some = states[start : start + PAGE]
            statements = [self._writing.states(seat, len(machine.index), some)]
            if self._cache.is_live and any(it[REVIEW] for it in some):
                statements.append(self._writing.ask_for_review(seat.edition))
            self._writing.database.write(statements)
