"""The commit path: lock, catch up, decide, append, apply. Synchronous, and for any thread.

It never waits for another process. Each front end calls it from wherever is quickest for that
front end, and leaves the waiting to the pipeline.
"""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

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
from durafold.log.entry import Base
from durafold.log.fold import Fold
from durafold.log.restore import restore
from durafold.log.store import Reader, Store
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
        self.view = View(Fold(machines, every_effect, strands=strands), served)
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
        except Unreachable as error:
            self._note_outage(error)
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
            except (OutcomeUnknown, Unreachable):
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
        return start + len(taken)

    def _follow_effects(self, batch: Batch) -> None:
        for name, keys in batch.keys.items():
            self.remember_keys(name, keys)
        self.view.touch_served(batch.keys)
        self.fresh.update(batch.fresh)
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
        if self._cursor is not None:
            try:
                for entries in self._cursor.chunks():
                    self.foreign_commits += 1
                    self.view.apply(entries, own=False)
            except HistoryCompacted:
                self._cursor = None
        if self._cursor is None:
            self._first_seq = self.store.follow_first_seq()
            self._first_seq_at = self.host.microseconds()
            fold, cursor = restore(
                self.store,
                self.machines,
                every_effect=self.view.fold.every_effect,
                strands=self.view.fold.strands,
                open_reader=self.store.cursor,
            )
            self.view.replace(fold)
            self._cursor = cursor
        if not self.recovered:
            self.recovered = self._cursor.caught_up
        if self.outage is not None:
            self._note_outage(None)

    def compact(self, base: Base) -> None:
        """Under the log's lock. This code's own base changes none of its states."""
        is_followed = self.store.first_seq() == self._first_seq
        self.store.compact(base)
        if is_followed:
            self._first_seq = max(self._first_seq, base.seq + 1)

    def _follow_the_base(self) -> None:
        """A base holds its maker's states. If that was higher code, they are what this code has
        after a restart, so it must have them by the time that it leads again."""
        now = self.host.microseconds()
        if abs(now - self._first_seq_at) < min(_BASE_SECONDS, self.ranks.rollback_after / 2) * 1e6:
            return
        first_seq = self.store.follow_first_seq()
        if first_seq != self._first_seq:
            numbers, revisions = self.ranks.numbers, self.store.read_revisions().revisions
            if any(0 < numbers.get(it.machine, 0) < it.number for it in revisions):
                self._cursor = None
        self._first_seq, self._first_seq_at = first_seq, now

    def _note_outage(self, error: Unreachable | None) -> None:
        if error is not None and self.outage is None:
            log.warning("%s. The engine keeps trying", error)
        elif error is None and self.outage is not None:
            log.warning("the log's server answers again")
        self.outage = error

    @contextmanager
    def _outside_a_commit(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._consider(error)
        except BaseException:
            self._cursor = None
            self.store.unlock()
            raise

    def _consider(self, error: Error) -> None:
        """A disk that refuses may relent. After anything else, the state can't be trusted."""
        if isinstance(error, Unreachable):
            self._note_outage(error)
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
