"""What the commit path has in common on a folder and on a server. Synchronous, and for any thread.

It never waits for another process. Each front end calls it from wherever is quickest for that
front end, and leaves the waiting to the pipeline.
"""

import abc
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from durafold.core.errors import (
    ClaimLost,
    EngineClosed,
    Error,
    MachineFault,
    OutcomeUnknown,
    StorageError,
    Unreachable,
    UsageError,
)
from durafold.core.locks import new_lock
from durafold.core.machine import AnyMachine
from durafold.log.store import Store
from durafold.log.table.cache import CACHE_BYTES, Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.runtime.commit.batch import Batch, Name, NextBatch
from durafold.runtime.commit.meter import Meter
from durafold.runtime.commit.pending import Keys
from durafold.runtime.commit.ranks import Ranks
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.acting import CHOOSING
from durafold.runtime.effects.claims import Claims, Held
from durafold.runtime.host import Host
from durafold.runtime.view import View

log = logging.getLogger("durafold")

_MOST_FRESH = 50_000
"""Of the effects that are known not to have run. An earlier one starts as `uncertain`."""


class Ledger(abc.ABC):
    """The methods that say so need `mutex`."""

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
        self.mutex = new_lock()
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
        self.meter = Meter()
        self.caller = host.caller()
        self._first_seq = 0
        """Where the log began when it was last looked at."""
        self.current = False
        """The lock is held and the log is read, so no other process can have news."""
        self.quick = False
        """Whether appends have been short enough to be made on an event loop."""
        self._set_up()

    @abc.abstractmethod
    def _set_up(self) -> None: ...

    @property
    @abc.abstractmethod
    def sound(self) -> bool:
        """Whether the fold is known to be whole: nothing failed or was interrupted in it."""

    @property
    @abc.abstractmethod
    def is_behind(self) -> bool:
        """Whether the table is due to be saved."""

    @abc.abstractmethod
    def commit(self, requests: list[Request]) -> None:
        """Needs `mutex`. Those that it leaves unsettled are to be given again."""

    @abc.abstractmethod
    def leave_the_line(self) -> None:
        """When nothing waits to be committed any more."""

    @abc.abstractmethod
    def catch_up(self) -> None:
        """Needs `mutex`. Learns what other processes have committed."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """See all that other processes have acknowledged, if that can be done soon."""

    @abc.abstractmethod
    def freshen(self) -> None:
        """As `refresh`, but it waits or fails rather than leave the fold as it was."""

    @abc.abstractmethod
    def start_over(self, cache: Cache, error: TableLost) -> None:
        """For one who has found, without the mutex, that `cache` can't rely on its table."""

    @abc.abstractmethod
    def _drop_the_fold(self) -> None:
        """The next call builds another."""

    def check_open(self) -> None:
        if os.getpid() != self.pid:
            raise EngineClosed("this engine was opened before a fork: open another in this process")
        if CHOOSING.get():  # It would wait for the commit that it is part of.
            raise UsageError("a function that is given a Reader may not use the engine: use that")
        if (ended := self.view.ended) is not None:
            raise ended.with_traceback(None)

    def _try(self, request: Request, batch: Batch) -> bool:
        """Gives it a result or an error. False if it has to wait for the next batch."""
        try:
            if request.claim is not None and not request.claim.valid():
                raise ClaimLost("this engine has lost its claim on the effect that sent this")
            if not request.withdrawn:
                request.result = request.work(batch, *request.args)
        except NextBatch:
            return False
        except (OutcomeUnknown, Unreachable, TableLost):
            raise
        except Error as error:
            request.error = error
        except Exception as error:  # A machine's values have code too: __eq__, __deepcopy__.
            request.error = MachineFault(
                f"a value of the machine can't be handled: {type(error).__name__}: {error}"
            )
            request.error.__cause__ = error
        return True

    def _follow_effects(self, batch: Batch) -> None:
        for name, keys in batch.keys.items():
            self.remember_keys(name, keys)
        self.view.touch_served(batch.keys)
        for name in batch.keys if self.view.crowds else ():
            self.view.crowds.note_opened(name, batch.opened.get(name))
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

    def _forget(self, name: Name) -> None:
        self.keys.pop(name, None)
        self.view.stuck.pop(name, None)
        self.view.crowds.pop(name, None)

    def _give_up_the_fold(self, error: Error) -> None:
        self._drop_the_fold()
        if isinstance(error, TableDamaged):
            log.warning("%s", error)
            self.store.database.discard()

    @contextmanager
    def _outside_a_commit(self, raising: bool = False) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._consider(error)
            if raising:
                raise
        except BaseException:
            self._drop_the_fold()
            self.leave_the_line()
            raise

    def _consider(self, error: Error) -> None:
        """A disk that refuses may relent. After anything else, the state can't be trusted."""
        if isinstance(error, TableLost):
            with suppress(StorageError):  # The next start meets it again.
                self._give_up_the_fold(error)
        elif not isinstance(error, StorageError) and os.getpid() == self.pid:
            self.view.end(error)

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
                with self.view.lock:
                    self.view.waits.clear()
