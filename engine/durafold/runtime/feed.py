"""A subscription's position in the log. It reads the log itself, so a slow one costs no memory."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import trio

from durafold.core.errors import EngineClosed, Unreachable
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
        self._store = ledger.store
        self._reader = None if ledger.remote else ledger.store.reader(after)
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
        if not self._entries and self._seq < fold.seq and not self._fill(wake):
            return None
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

    def _fill(self, wake: Wake) -> bool:
        return self._accept(self._read(), wake)

    def _read(self) -> list[Entry] | None:
        if (chunk := next(self._chunks, None)) is None:
            self._reader = self._reader or self._store.reader(self._seq)
            self._chunks = self._reader.chunks()
            chunk = next(self._chunks, None)
        return chunk

    def _accept(self, chunk: list[Entry] | None, wake: Wake) -> bool:
        if chunk is None:  # The reader can't see what the fold has: try at the next poll.
            if self._view.ended is not None:
                raise self._view.ended
            self._view.listen(self._seq, wake)
            return False
        self._entries.extend(chunk)
        return True


class RemoteFeed(Feed):
    """Reads in a thread, so that no event loop waits for the server."""

    _reading = False
    _outcome: Any = None

    def _fill(self, wake: Wake) -> bool:
        def deliver(outcome: Any) -> None:
            self._outcome = outcome
            wake()

        if not self._reading:
            self._reading = True
            trio.lowlevel.start_thread_soon(self._read, deliver, name="durafold subscriber")
        if (outcome := self._outcome) is None:
            return False
        self._reading, self._outcome = False, None
        try:
            chunk = outcome.unwrap()
        except Unreachable:
            chunk = None
        return self._accept(chunk, wake)
