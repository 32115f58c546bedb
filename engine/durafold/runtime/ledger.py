"""The commit path: lock, catch up, decide, append, apply. Synchronous, and for any thread.

It never waits for another process. Each front end calls it from wherever is quickest for that
front end, and leaves the waiting to the pipeline.
"""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from durafold.core.errors import (
    ClaimLost,
    EngineClosed,
    Error,
    HistoryCompacted,
    MachineFault,
    OutcomeUnknown,
    StorageError,
    Unreachable,
)
from durafold.core.machine import AnyMachine
from durafold.log.base import BaseReplaced
from durafold.log.entry import Entry
from durafold.log.store import Reader, Store
from durafold.log.table import opening
from durafold.log.table.cache import CACHE_BYTES, Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.saving import Unverified
from durafold.runtime.batch import FULL_BYTES, Batch, Name, NextBatch
from durafold.runtime.claims import Claims, Held, Load, Shard
from durafold.runtime.host import Host
from durafold.runtime.meter import Meter
from durafold.runtime.pending import Keys
from durafold.runtime.ranks import Ranks
from durafold.runtime.request import Request
from durafold.runtime.view import View

log = logging.getLogger("durafold")

_QUICK_SECONDS = 0.002
"""An append that usually takes less than this runs on the event loop: a thread would cost more."""

_BASE_SECONDS = 5.0
"""Between two looks at whether higher code has compacted the log."""

_EVENTS_FOR_A_ROW, _LONGEST_TAIL = 10, 10
"""Many instances that change in turn are saved less often: up to so many times `save_every`."""

_BRAKE_SECONDS, _BRAKE_BYTES = 0.0002, 10_000
"""For each event, or so many bytes, while as much again is unsaved as the cache may hold."""

_MOST_FRESH = 50_000
"""Of the effects that are known not to have run. An earlier one starts as `uncertain`."""

_TRIES = 8

_REFRESH_PATIENCE = 5.0
"""Only so that an `evolve` which reads its own engine does not wait for itself for ever."""


class Ledger:
    """The methods that say so need `mutex`. It is held across the fsync."""

    def __init__(
        self,
        store: Store,
        machines: list[AnyMachine],
        served: Collection[str],
        host: Host,
        ranks: Ranks,
        every_effect: bool = False,
        strands: bool = True,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.ranks = ranks
        self.store = store
        self.remote = store.lease is not None
        """Whether calls on the store cross a network, and so must stay off every event loop."""
        self.outage: Unreachable | None = None
        """Why the server could not be reached, the last time that was tried."""
        self.machines = machines
        self.host = host
        self.mutex = threading.Lock()
        self.view = View(Cache(store, machines, every_effect, strands, cache_bytes), served)
        self.in_use: Callable[[Name], bool] = lambda name: False
        self.on_unsaved: Callable[[], None] = lambda: None
        self.can_save = True
        """False while the table can't be written, when there is no point in waiting for it."""
        self.pause = 0.0
        """The seconds that the next commit is to wait, so that the table keeps up."""
        self.claims = Claims(store, served)
        self.keys: dict[Name, Keys] = {}
        self.fresh: dict[str, Held] = {}
        """Effects committed here that have not run yet."""
        self.pid = os.getpid()
        self.recovered = False
        """Whether the end of the log has been seen. Until then the state may be an old one."""
        self.foreign_commits = 0
        self.meter = Meter()
        self.caller = host.caller()
        self._cursor: Reader | None = None
        self._unapplied: list[Entry] = []
        """The cursor has passed these, and their instances could not be fetched."""
        self._first_seq = self._first_seq_at = 0
        """Where the log began when it was last looked at, and when that was."""
        self.current = False
        """The lock is held and the log is read, so no other process can have news."""
        self._append_seconds: float | None = None
        self.quick = False
        """Whether appends have been short enough to be made on an event loop."""

    @property
    def sound(self) -> bool:
        """Whether the fold is known to be whole: nothing failed or was interrupted in it."""
        return self._cursor is not None and self.view.ended is None

    @property
    def is_behind(self) -> bool:
        """Whether the table is due to be saved."""
        cache, every = self.view.fold, self.host.save_every
        if cache.seq - cache.saved < every and 2 * cache.unsaved <= cache.limit:
            return False  # As after most commits, which are spared the rest.
        if cache.pressure > 0.5 and cache.seq > cache.saved:
            return True
        # A row costs as much as five sends, so by default it waits for 200.
        spacing = min(max(_EVENTS_FOR_A_ROW, every // 50) * len(cache.dirty), _LONGEST_TAIL * every)
        return cache.seq - cache.saved >= max(every, spacing)

    def check_open(self) -> None:
        if os.getpid() != self.pid:
            raise EngineClosed("this engine was opened before a fork: open another in this process")
        if (ended := self.view.ended) is not None:
            raise ended.with_traceback(None)

    def commit(self, requests: list[Request]) -> None:
        """Needs `mutex`. Settles every request, or none if another process has the lock.

        If the server goes away, the rest are left to be decided again.
        """
        try:
            self.check_open()
            if self._cursor is None:
                self.catch_up()  # It may take long, and other writers need not wait for that.
            if not self.store.try_lock():
                self._note_outage(None)
                return
            try:
                self.catch_up()
                if not self.ranks.settled:
                    self.ranks.record(self.view.fold)
                self.current = True
                done = 0
                while done < len(requests):
                    if done and self.remote:
                        self.catch_up()  # The last append may have had to take the lock anew.
                    done = self._commit_batch(requests, done)
            finally:
                self.current = False
                self.store.unlock()
        except (Unreachable, TableLost) as error:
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
            self.store.unlock()
            raise

    def _commit_batch(self, requests: list[Request], start: int) -> int:
        view = self.view
        batch = Batch(view.fold, self.store, self.claims, self.keys, self.host, self.ranks)
        taken = []
        if view.fold.has_table:
            self._fetch(requests[start:])
        for request in requests[start:] if start else requests:
            if batch.size >= FULL_BYTES:
                break
            try:
                if request.claim is not None and not request.claim.valid():
                    raise ClaimLost("this engine has lost the shard of the effect that sent this")
                if not request.withdrawn:
                    request.result = request.work(batch, *request.args)
            except NextBatch:
                break
            except (OutcomeUnknown, Unreachable, TableLost):
                raise
            except Error as error:
                request.error = error
            except Exception as error:  # A machine's values have code too: __eq__, __deepcopy__.
                request.error = MachineFault(
                    f"a value of the machine can't be handled: {type(error).__name__}: {error}"
                )
                request.error.__cause__ = error
            taken.append(request)
        if entries := batch.entries:
            began = time.perf_counter()
            self.store.append(entries)
            took, usual = time.perf_counter() - began, self._append_seconds
            self._append_seconds = usual = took if usual is None else 0.9 * usual + 0.1 * took
            self.quick = usual < _QUICK_SECONDS and not self.remote
            with view.lock:
                self.meter.note(batch.commits, took)
                if batch.keys:
                    self._follow_effects(batch)
                view.apply(entries, own=True, after=batch.drafts if batch.plain else None)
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

    def _follow_effects(self, batch: Batch) -> None:
        for name, keys in batch.keys.items():
            self.remember_keys(name, keys)
        self.view.touch_served(batch.keys)
        self.fresh.update(batch.fresh)
        if len(self.fresh) > _MOST_FRESH:
            for idempotency_key in list(itertools.islice(self.fresh, _MOST_FRESH // 10)):
                del self.fresh[idempotency_key]
        for entry in batch.entries if self.fresh else ():
            for idempotency_key in entry.closed + (
                entry.upgrade.withdrawn if entry.upgrade else ()
            ):
                self.fresh.pop(idempotency_key, None)

    def remember_keys(self, name: Name, keys: Keys) -> None:
        if keys:
            self.keys[name] = keys
        else:
            self.keys.pop(name, None)

    def catch_up(self) -> None:
        """Needs `mutex`. Apply what other processes have committed."""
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
        if self.outage is not None:
            self._note_outage(None)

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
        cursor = opening.begin(cache, store.cursor, now, self.host.short_log)
        opening.read_on(cache, cursor, now)
        cache.in_use = lambda name: self.in_use(name) or self.view.is_watched(name)
        cache.on_release = self._forget
        self.keys = {}
        self.view.replace(cache)
        self._cursor, self._unapplied = cursor, []
        self.on_unsaved()

    def _forget(self, name: Name) -> None:
        self.keys.pop(name, None)
        self.view.stuck.pop(name, None)

    def _give_up_the_fold(self, error: Error) -> None:
        self._cursor, self.quick = None, False
        if isinstance(error, TableDamaged):
            log.warning("%s", error)
            self.store.database.discard()

    def start_over(self, cache: Cache, error: TableLost) -> None:
        """For one who has found, without the mutex, that `cache` can't rely on its table."""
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

    def _note_outage(self, error: Unreachable | None) -> None:
        if error is not None and self.outage is None:
            log.warning("%s. The engine keeps trying", error)
        elif error is None and self.outage is not None:
            log.warning("the log's server answers again")
        self.outage = error

    @contextmanager
    def _outside_a_commit(self, raising: bool = False) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._consider(error)
            if raising:
                raise
        except BaseException:
            self._cursor = None
            self.store.unlock()
            raise

    def _consider(self, error: Error) -> None:
        """A disk that refuses may relent. After anything else, the state can't be trusted."""
        if isinstance(error, Unreachable):
            self._note_outage(error)
        elif isinstance(error, TableLost):
            with suppress(StorageError):  # The next start meets it again.
                self._give_up_the_fold(error)
        elif isinstance(error, OutcomeUnknown) and self.remote:
            pass  # The server knows, and the next read tells.
        elif not isinstance(error, StorageError) and os.getpid() == self.pid:
            self.view.end(error)

    def refresh(self) -> None:
        """See all that other processes have acknowledged, without waiting out an fsync."""
        self.check_open()
        if self.outage:
            return  # The poller is trying.
        patience = time.monotonic() + _REFRESH_PATIENCE
        while self.mutex.locked():
            if self.current or self.outage or not self.host.threads:
                return
            if time.monotonic() > patience:
                return
            time.sleep(0.00005)  # Its holder is only reading, and may have looked too early.
        with self.mutex, self._outside_a_commit():
            self.check_open()
            self.catch_up()
        self.check_open()

    def freshen(self) -> None:
        """As `refresh`, but it waits or fails rather than leave the fold as it was."""
        self.check_open()
        began = time.monotonic()
        while True:
            waited, is_taken = time.monotonic() - began, self.mutex.locked()
            if is_taken and not self.remote and (self.current or not self.host.threads):
                return
            if self.remote or not is_taken:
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

    def close(self) -> None:
        if os.getpid() != self.pid:
            return  # A forked child: these descriptors' numbers may be another file's by now.
        self.view.end(EngineClosed("the engine is closed"))
        with self.mutex:
            try:
                self.claims.release_all()
                self.ranks.leave()
            finally:
                self.store.close()
