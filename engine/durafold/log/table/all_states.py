"""Every state of a machine on a server, as they all were at one moment.

The table is read in pages while engines go on committing, so one page may have half of a commit.
The events since the first page are therefore folded on top, which brings all to the same `seq`.

`pending_effects` without a key is different: it is read in pages of 500 instances, each of its own
moment.
"""

from durafold.core.errors import HistoryCompacted
from durafold.core.locks import new_lock
from durafold.core.values import State
from durafold.log.fold import Fold
from durafold.log.receipts import NULL
from durafold.log.store import Source
from durafold.log.table import rows
from durafold.log.table.loading import Loaded, Shelf, load
from durafold.log.table.reading import PAGE, Reading

_EVENTS_FOR_A_ROW = 10
"""With more to catch up on, the table is quicker."""
_NEW = rows.weight_of(0, None)


class AllStates:
    """They are kept for the next call while they fit, and then only the news are read."""

    def __init__(self, source: Source, reading: Reading, shelf: Shelf) -> None:
        assert shelf.machine is not None
        self._source, self._reading, self._shelf = source, reading, shelf
        self._machine = shelf.machine
        self._lock = new_lock()
        self._fold: Fold | None = None
        self._seq = 0
        self.weight = self.origin = 0

    def read(self, seq: int, room: float) -> dict[str, State]:
        """As of `seq`, which the log has reached, or later."""
        with self._lock:
            fold, self._fold = self._fold, None
            try:
                fold = self._bring_up(fold, seq)
                self._fold = fold if self.weight <= room else None
            finally:
                self.weight = self.weight if self._fold else 0
            return fold.states(self._machine)

    def _bring_up(self, fold: Fold | None, seq: int) -> Fold:
        if fold is not None and self._seq >= seq:
            return fold
        count = len(fold.table(self._machine).instances) if fold else 0
        while True:
            loaded = Loaded()
            if fold is None or seq - self._seq > _EVENTS_FOR_A_ROW * (count + PAGE):
                self._seq = self._source.last_seq()
                fold = self._fold_of(loaded := self._load())
            try:
                self._catch_up(fold, loaded)
                return fold
            except HistoryCompacted:
                fold = None

    def _load(self) -> Loaded:
        shelf, found = self._shelf, Loaded()
        assert shelf.seat is not None
        for page in self._reading.pages(shelf.seat, shelf.saved):
            # A page lacks the large states, which are kept apart.
            large = {key for key, it in page[1].items() if it.state == NULL and key in page[0]}
            found |= load(self._source, self._reading, shelf, page[0].keys() - large, True, page)
            found |= load(self._source, self._reading, shelf, large, True) if large else {}
        # Later ones come with their events, and so in their order.
        return {key: it for key, it in found.items() if it[0].born <= self._seq}

    def _fold_of(self, loaded: Loaded) -> Fold:
        fold = Fold([self._machine], lineage=self._source.lineage, strands=True)
        table = fold.table(self._machine)
        for key, (_, instance) in sorted(loaded.items(), key=lambda item: item[1][0].born):
            if instance is not None:
                table.put(key, instance)
        self.weight = sum(trace.weight for trace, _ in loaded.values())
        origins = (it.lap.origin if it.lap else it.seq for it, _ in loaded.values())
        self.origin = max(origins, default=0)
        return fold

    def _catch_up(self, fold: Fold, loaded: Loaded) -> None:
        selection = self._source.select(self._seq, self._machine.name, None)
        instances = fold.table(self._machine).instances
        for entries in selection.chunks():
            news = [it for it in entries if it.key not in loaded or it.seq > loaded[it.key][0].seq]
            if news:
                count = len(instances)
                fold.apply(news)
                self.origin = max(self.origin, *(it.origin for it in news))
                self.weight += _NEW * (len(instances) - count) + sum(len(it.data) for it in news)
        self._seq = max(self._seq, selection.seq)
