"""The commit path on a folder: lock, catch up, decide, append, apply."""

import time
from collections.abc import Collection
from typing import cast

from durafold.core.errors import (
    Error,
    HistoryCompacted,
    OutcomeUnknown,
)
from durafold.log.base import BaseReplaced
from durafold.log.entry import Entry
from durafold.log.store import LockedStore, Reader
from durafold.log.table import opening
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableLost
from durafold.log.table.saving import Unverified
from durafold.runtime.commit.batch import FULL_BYTES, Batch
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.claims import Held, Load, Shard

_QUICK_SECONDS = 0.002
"""An append that usually takes less than this runs on the event loop: a thread would cost more."""

_BASE_SECONDS = 5.0
"""Between two looks at whether higher code has compacted the log."""

_EVENTS_FOR_A_ROW, _LONGEST_TAIL = 10, 10
"""Many instances that change in turn are saved less often: up to so many times `save_every`."""

_BRAKE_SECONDS, _BRAKE_BYTES = 0.0002, 10_000
"""For each event, or so many bytes, while as much again is unsaved as the cache may hold."""

_TRIES = 8

_REFRESH_PATIENCE = 5.0
"""Only so that an `evolve` which reads its own engine does not wait for itself for ever."""


class FolderLedger(Ledger):
    """`mutex` is held across the fsync."""

    def _set_up(self) -> None:
        self._locked = cast(LockedStore, self.store)
        self.foreign_commits = 0
        self._cursor: Reader | None = None
        self._unapplied: list[Entry] = []
        """The cursor has passed these, and their instances could not be fetched."""
        self._first_seq_at = 0
        self._append_seconds: float | None = None

    @property
    def sound(self) -> bool:
        return self._cursor is not None and self.view.ended is None

    @property
    def is_behind(self) -> bool:
        cache, every = self.view.fold, self.host.save_every
        if cache.seq - cache.saved < every and 2 * cache.unsaved <= cache.limit:
            return False  # As after most commits, which are spared the rest.
        if cache.pressure > 0.5 and cache.seq > cache.saved:
            return True
        # A row costs as much as five sends, so by default it waits for 200.
        spacing = min(max(_EVENTS_FOR_A_ROW, every // 50) * len(cache.dirty), _LONGEST_TAIL * every)
        return cache.seq - cache.saved >= max(every, spacing)

    def commit(self, requests: list[Request]) -> None:
        """Settles every request, or none if another process has the lock."""
        try:
            self.check_open()
            if self._cursor is None:
                self.catch_up()  # It may take long, and other writers need not wait for that.
            if not self._locked.try_lock():
                return
            try:
                self.catch_up()
                if not self.ranks.settled:
                    self.ranks.record(self._highest_revision)
                self.current = True
                done = 0
                while done < len(requests):
                    done = self._commit_batch(requests, done)
            finally:
                self.current = False
                self._locked.unlock()
        except TableLost as error:
            self._consider(error)
            for request in requests:
                if not request.settled:
                    request.result = request.error = None
        except Error as error:
            self._consider(error)
            for request in requests:
                if not request.settled:
                    request.fail(error)
        except BaseException:
            # A KeyboardInterrupt may come between any two steps. The log knows how far we got.
            self._cursor, self.current = None, False
            for request in requests:
                if not request.settled:
                    request.fail(OutcomeUnknown("the commit was interrupted: repeat it by its id"))
            self._locked.unlock()
            raise

    def _highest_revision(self, machine: str) -> int:
        fold = self.view.fold
        instances = fold.tables[machine].instances.values()
        return max([fold.shelves[machine].revision, *(it.revision for it in instances)])

    def leave_the_line(self) -> None:
        self._locked.unlock()

    def _commit_batch(self, requests: list[Request], start: int) -> int:
        view = self.view
        batch = Batch(view.fold, self.store, self.claims, self.keys, self.host, self.ranks)
        batch.origins, taken = view.waits.origins, []
        if view.fold.has_table:
            self._fetch(requests[start:])
        for request in requests[start:] if start else requests:
            if batch.size >= FULL_BYTES:
                break
            if not self._try(request, batch):
                break
            taken.append(request)
        if entries := batch.entries:
            began = time.perf_counter()
            self._locked.append(entries)
            took, usual = time.perf_counter() - began, self._append_seconds
            self._append_seconds = usual = took if usual is None else 0.9 * usual + 0.1 * took
            self.quick = usual < _QUICK_SECONDS
            with view.lock:
                self.meter.note(batch.commits, took)
                if batch.keys:
                    self._follow_effects(batch)
                view.apply(entries, own=True)
        if batch.waits:
            with view.lock:
                view.waits.add(batch.lasting_waits())
        # Only now, since a refusal too may rest on an event that was not durable yet.
        for request in taken:
            request.settled = True
        self._tend(max(len(entries), batch.size // _BRAKE_BYTES))
        return start + len(taken)

    def _fetch(self, requests: list[Request]) -> None:
        cache = self.view.fold
        if not cache.is_whole:
            cache.fetch([(it.machine.name, it.key) for each in requests for it in each.sends])
        ids = [
            (it.machine.name, it.key, request.command_id)
            for request in requests
            if request.command_id
            for it in request.sends
        ]
        if ids:
            cache.command_ids.fetch(cache, ids)

    def _tend(self, events: int) -> None:
        """After the fold has changed."""
        cache = self.view.fold
        cache.trim()
        if events and self.is_behind:
            self.on_unsaved()
            if self.current and self.can_save and self.host.threads:
                excess = min(cache.pressure - 1, 1)
                self.pause = max(excess * events * _BRAKE_SECONDS, 0)

    def catch_up(self) -> None:
        for tries in range(_TRIES, 0, -1):
            try:
                if self._cursor is None:
                    self._restore()
                else:
                    self._read_on()
                break
            except Unverified:
                return  # Under the lock, it can be.
            except (HistoryCompacted, TableLost) as error:
                self._give_up_the_fold(error)
                if tries == 1:
                    raise
        if not self.recovered and self._cursor is not None:
            self.recovered = self._cursor.caught_up

    def _read_on(self) -> None:
        assert self._cursor is not None
        cache, chunks = self.view.fold, self._cursor.chunks()
        while entries := self._unapplied or next(chunks, []):
            self._unapplied = entries
            cache.fetch_for(entries)
            self._unapplied = []
            self.foreign_commits += 1
            self.view.apply(entries, own=False)
            opening.make_room(cache, self.host.microseconds())
            self._tend(len(entries))
        if cache.weight > cache.limit:
            cache.trim()

    def _restore(self) -> None:
        old, store, now = self.view.fold, self.store, self.host.microseconds()
        self._first_seq, self._first_seq_at = store.follow_first_seq(), now
        cache = Cache(store, self.machines, old.every_effect, old.strands, old.limit, old.lock)
        cursor = opening.begin(cache, self._locked.cursor, now, self.host.short_log)
        opening.read_on(cache, cursor, now)
        cache.in_use = lambda name: self.in_use(name) or self.view.is_watched(name)
        cache.on_release = self._forget
        self.keys = {}
        self.view.replace(cache)
        self._cursor, self._unapplied = cursor, []
        self.on_unsaved()

    def _drop_the_fold(self) -> None:
        self._cursor, self.quick = None, False

    def start_over(self, cache: Cache, error: TableLost) -> None:
        with self.mutex, self._outside_a_commit(raising=True):
            self.check_open()
            if cache is self.view.fold and self._cursor is not None:
                self._give_up_the_fold(error)
            self.catch_up()

    def _follow_the_base(self) -> None:
        """A base holds its maker's states. If that was other code, they are what this code has
        after a restart, so it must have them by the time that it leads again."""
        now, store = self.host.microseconds(), self.store
        if abs(now - self._first_seq_at) < min(_BASE_SECONDS, self.ranks.rollback_after / 2) * 1e6:
            return
        first_seq = store.follow_first_seq()
        if first_seq != self._first_seq and self._cursor is not None:
            try:
                base, lineage = store.base(), store.read_revisions()
                for it in self.view.fold.shelves.values():
                    if it.machine and it.digest != opening.edition_of(it.machine, base, lineage):
                        self._cursor = None
            except BaseReplaced:
                return
        self._first_seq, self._first_seq_at = first_seq, now

    def refresh(self) -> None:
        """It does not wait out an fsync."""
        self.check_open()
        patience = time.monotonic() + _REFRESH_PATIENCE
        while self.mutex.locked():
            if self.current or not self.host.threads:
                return
            if time.monotonic() > patience:
                return
            time.sleep(0.00005)  # Its holder is only reading, and may have looked too early.
        with self.mutex, self._outside_a_commit():
            self.check_open()
            self.catch_up()
        self.check_open()

    def freshen(self) -> None:
        self.check_open()
        began = time.monotonic()
        while True:
            waited, is_taken = time.monotonic() - began, self.mutex.locked()
            if is_taken and (self.current or not self.host.threads):
                return
            if not is_taken:
                with self.mutex, self._outside_a_commit(raising=True):
                    self.check_open()
                    self.catch_up()
                    if self._cursor is not None:
                        return
                if waited > _REFRESH_PATIENCE or not self.host.threads:
                    raise Unverified("another process is mending the log's end: try again")
            time.sleep(min(max(waited / 10, 0.00005), 0.01))

    def poll(self, wanted: Collection[Shard], load: Load, look: bool = False) -> None:
        """Needs `mutex`. Claim the shards that have work, then read what their last holders did."""
        gained: dict[Shard, Held] = {}
        try:
            with self._outside_a_commit():
                self.check_open()
                self.ranks.keep_attending()
                if look:
                    self.ranks.try_to_look()
                self.claims.review(wanted, load, gained)
                doubting = self.view.doubting()
                self._follow_the_base()
                self.catch_up()
                self.view.assure(doubting)
                if self.recovered:
                    self.claims.held.update(gained)
                    gained = {}
        finally:
            for claim in gained.values():
                claim.release()
        self.view.announce()
