"""One instance's events in a folder, without reading those of all the others."""

import contextlib
from collections.abc import Iterator

from durafold.core.errors import HistoryCompacted, StorageError
from durafold.log.entry import Entry
from durafold.log.spans import Spans, clip
from durafold.log.store import Selection, Source
from durafold.log.table.reading import Reading, Seat
from durafold.log.table.saving import verify


def locate(source: Source, machine: str, key: str, after: int) -> tuple[Spans, int] | None:
    """Where its events are between `after` and the `seq` that is returned, if the table knows."""
    reading = Reading(source.database)
    with contextlib.suppress(StorageError, HistoryCompacted):
        survey = reading.survey()
        if survey.head is None or (listing := survey.machines.get(machine)) is None:
            return None
        if listing.upto <= after:
            return None
        verify(source, survey.head, source.reader)
        editions = [it.id for it in survey.editions if it.machine == listing.id]
        seat = Seat(listing.id, max(editions, default=0))
        row = reading.lookup(seat, listing.upto, [key])[0].get(key)
        spans = reading.spans(seat, key, row.trace, after) if row else []
        return clip(spans, after, listing.upto), listing.upto
    return None


class Located:
    """A selection that jumps from span to span, and then goes through the rest."""

    def __init__(
        self, events: Iterator[list[Entry]], after: int, upto: int, rest: Selection
    ) -> None:
        self.seq, self.caught_up = after, False
        self._events, self._upto, self._rest = events, upto, rest

    def chunks(self) -> Iterator[list[Entry]]:
        for entries in self._events:
            self.seq = entries[-1].seq
            yield entries
        self.seq, self.caught_up = max(self.seq, self._upto), False
        for entries in self._rest.chunks():
            self.seq = max(self.seq, self._rest.seq)
            yield entries
        self.seq, self.caught_up = max(self.seq, self._rest.seq), self._rest.caught_up
