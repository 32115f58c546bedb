"""A subscription's position in the log.

One that has caught up is handed its new entries by whoever applies them, so a commit costs nothing
for the subscribers that it does not concern. One that is slow reads the log, and costs no memory.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import trio

from durafold.core.errors import EngineClosed, Unreachable
from durafold.core.messages import Record
from durafold.log.entry import Entry
from durafold.log.store import Selection
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.acting import waiting
from durafold.runtime.followers import Follower
from durafold.runtime.view import Wake

_Chunk = tuple[list[Entry], int] | None
"""Entries, and how far the log has been gone through. None if the reader gets no further."""


class Feed:
    def __init__(self, ledger: Ledger, after: int, machine: str | None, key: str | None) -> None:
        self._view, self._store = ledger.view, ledger.store
        self._follower = Follower(machine, key, after)
        self._reader: Selection | None = None
        self._chunks: Iterator[list[Entry]] = iter(())
        self._entries: deque[Entry] = deque()
        """Read from the log. They come before any that the follower is handed."""
        if not ledger.remote and after < self._view.fold.seq:
            self._reader = self._store.select(after, machine, key)

    @property
    def finished(self) -> bool:
        """Whether the engine was closed and all it knew has been given. A failure is raised."""
        view, follower = self._view, self._follower
        if (ended := view.ended) is None or follower.entries:
            return False
        if self._entries and self._entries[0].seq <= view.fold.seq:
            return False
        if not follower.is_attached and follower.seq < view.fold.seq:
            return False
        if isinstance(ended, EngineClosed):
            return True
        raise ended

    def take(self, wake: Wake) -> Record | None:
        """The next record. After None, wait for `wake`: each call does a bounded amount of work."""
        view, follower = self._view, self._follower
        follower.wake = wake
        if not (self._entries or follower.entries):
            with view.lock:
                if not (follower.is_attached or follower.entries) and follower.seq >= view.fold.seq:
                    view.followers.attach(follower, view.fold.seq)
                    view.on_interest()
                    self._reader, self._chunks = None, iter(())
                is_behind = not (follower.is_attached or follower.entries)
            if is_behind:
                if not self._fill(wake):
                    return None
                if not self._entries:
                    wake()
        if entries := self._entries or follower.entries:
            # Never ahead of the fold, so that `state` is at least as new as any record.
            if entries[0].seq <= view.fold.seq:
                record = view.fold.record(entries[0])
                entries.popleft()
                return record
            view.listen(entries[0].seq - 1, wake)
            if entries[0].seq <= view.fold.seq:
                wake()
        if view.ended is not None:
            wake()
        return None

    def waiting(self) -> AbstractContextManager[None]:
        """Around the wait for `wake`."""
        machine, key = self._follower.name
        return waiting(self._view, None if machine is None or key is None else (machine, key))

    def _fill(self, wake: Wake) -> bool:
        return self._accept(self._read(), wake)

    def _read(self) -> _Chunk:
        follower = self._follower
        reader = self._reader = self._reader or self._store.select(follower.seq, *follower.name)
        if (chunk := next(self._chunks, None)) is None:
            self._chunks = reader.chunks()
            chunk = next(self._chunks, None)
        return None if chunk is None and reader.seq <= follower.seq else (chunk or [], reader.seq)

    def _accept(self, chunk: _Chunk, wake: Wake) -> bool:
        follower = self._follower
        if chunk is None:  # The reader can't see what the fold has: try at the next poll.
            if self._view.ended is not None:
                raise self._view.ended
            self._view.listen(follower.seq, wake)
            return False
        self._entries.extend(chunk[0])
        follower.seq = max(follower.seq, chunk[1])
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
