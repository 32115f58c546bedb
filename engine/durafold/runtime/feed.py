"""A subscription's position in the log. It reads the log itself, so a slow one costs no memory."""

from collections import deque
from collections.abc import Iterator

from durafold.core.errors import EngineClosed
from durafold.core.messages import Record
from durafold.log.entry import Entry
from durafold.runtime.ledger import Ledger
from durafold.runtime.view import Wake


class Feed:
    def __init__(self, ledger: Ledger, after: int, machine: str | None, key: str | None) -> None:
        self._view = ledger.view
        self._machine = machine
        self._key = key
        self._seq = after
        self._reader = ledger.store.reader(after)
        self._chunks: Iterator[list[Entry]] = iter(())
        self._entries: deque[Entry] = deque()

    @property
    def finished(self) -> bool:
        """Whether the engine was closed and all it knew has been given. A failure is raised."""
        ended = self._view.ended
        if ended is None or self._seq < self._view.fold.seq:
            return False
        if isinstance(ended, EngineClosed):
            return True
        raise ended

    def take(self, wake: Wake) -> Record | None:
        """The next record. After None, wait for `wake`: each call does a bounded amount of work."""
        # Never ahead of the fold, so that `state` is at least as new as any record.
        fold = self._view.fold
        if not self._entries and self._seq < fold.seq:
            if (chunk := next(self._chunks, None)) is None:
                self._chunks = self._reader.chunks()
                chunk = next(self._chunks, None)
            if chunk is None:  # The reader can't see what the fold has: try at the next poll.
                if self._view.ended is not None:
                    raise self._view.ended
                self._view.listen(self._seq, wake)
                return None
            self._entries.extend(chunk)
        while self._entries and (entry := self._entries[0]).seq <= fold.seq:
            wanted = self._machine in (None, entry.machine) and self._key in (None, entry.key)
            record = fold.record(entry) if wanted else None
            self._seq = self._entries.popleft().seq
            if record is not None:
                return record
        self._view.listen(self._seq, wake)
        if self._seq < self._view.fold.seq or self._view.ended is not None:
            wake()
        return None
