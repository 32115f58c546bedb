"""The durable state as this process knows it, for any thread to read and to wait on."""

import contextlib
import inspect
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar

from durafold.core import notices
from durafold.core.errors import Error, Stranded, UsageError
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import State
from durafold.log.entry import Entry
from durafold.log.table.cache import Cache
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.waits import Waits
from durafold.runtime.effects.acting import waiting
from durafold.runtime.effects.crowds import Crowds
from durafold.runtime.followers import Followers

S = TypeVar("S", bound=State)
Wake = Callable[[], None]
"""Safe to call from any thread, and never blocks."""

_SLICE_SECONDS = 0.05


class Watch(Generic[S]):
    """Every state that an instance passes through, so that a short-lived one is not missed."""

    def __init__(self, machine: AnyMachine, wake: Wake) -> None:
        self.machine = machine
        self._wake = wake
        self._seen: deque[S | Error] = deque()
        self._is_judging = False
        self.doubts = False
        """Whether another process may have replaced the states seen so far before it began."""

    def offer(self, item: S | Error, own: bool = True) -> None:
        if self.doubts and not own:
            self._seen.clear()
        else:
            self.doubts = False  # A commit of our own has read the log to its end.
        self._seen.append(item)
        self._wake()

    @property
    def is_idle(self) -> bool:
        """From any thread: whether its predicate has turned down every state so far."""
        return not self._seen and not self._is_judging

    def assure(self) -> None:
        self.doubts = False
        self._wake()

    def first(self, predicate: Callable[[S], object]) -> S | None:
        """A slow predicate gets a slice of time, so that its caller can keep a deadline."""
        began, self._is_judging = time.monotonic(), True
        while self._seen and not self.doubts:
            item = self._seen.popleft()
            if isinstance(item, Error):
                raise item
            verdict = predicate(item)
            if inspect.iscoroutine(verdict):
                verdict.close()
                raise UsageError("the predicate of wait must be a plain function, not an async one")
            if verdict:
                return item
            if self._seen and time.monotonic() - began > _SLICE_SECONDS:
                self._wake()
                break
        self._is_judging = False
        return None

    def last_look(self, predicate: Callable[[S], object]) -> S | None:
        """When time has run out before the server answered, what is known has to do."""
        doubted, self.doubts = self.doubts, False
        return self.first(predicate) if doubted else None


class View:
    def __init__(self, fold: Cache, served: Collection[str]) -> None:
        self.fold = fold
        self.lock = fold.lock
        """Held while the fold changes. What is needed under it is fetched before."""
        self.followers = Followers()
        self.waits = Waits()
        self.crowds = Crowds()
        self.partial: list[str] = []
        """The machines that were not all in memory when the fold came, and so were not touched."""
        self.on_interest: Wake = lambda: None
        """Is called when `wants_news` may have become true."""
        self.on_new_fold: Wake = lambda: None
        self.ended: Error | None = None
        """Why there will be no more changes."""
        self.on_effects: Wake = lambda: None
        self.on_doubt: Wake | None = None
        """Asks for a poll, where a look at the log is too slow to take before each wait."""
        self.stuck: dict[Name, Error] = {}
        """The instances whose effects can't be known, so that waiting on them is in vain."""
        self._served = served
        self._touched: dict[Name, None] = {}
        self._watches: dict[Name, list[Watch[Any]]] = {}
        self._doubting: set[Wake] = set()
        self._listeners: dict[Wake, int] = {}

    def apply(self, entries: list[Entry], own: bool, in_order: bool = True) -> None:
        """Unless they are `in_order`, they are not the next of the whole log."""
        with self.lock:
            if self._watches:
                self._apply_watched(entries, own)
            else:
                self.fold.apply(entries)
            for entry in entries if self._served else ():
                # Another process may have another `pending`, so all it writes is looked at.
                if entry.machine in self._served and (
                    not own
                    or entry.opened
                    or entry.closed
                    or entry.upgrade
                    or entry.type.startswith(notices.PREFIX)
                ):
                    self._touched[entry.machine, entry.key] = None
            if self.waits.machines or self.waits.origins:
                for id, name in self.waits.follow(entries).items():
                    self._touched[name] = None
                    self.crowds.note_key(name, id)
            if self.crowds:
                self.crowds.note_entries(entries, own)
            self._touch_the_stranded(entries)
            if self.followers and in_order:
                self.followers.hand_out(entries)
        if self._touched or self._listeners or self.waits.is_lost:
            self.announce()

    def touch_served(self, names: Iterable[Name]) -> None:
        """Needs `lock`. Effects can change unseen by the log, in fields outside their identity."""
        for name in names:
            if name[0] in self._served:
                self._touched[name] = None

    def _touch_the_stranded(self, entries: list[Entry]) -> None:
        """Whether they are is for any engine to record, with handlers or without."""
        for name, table in self.fold.tables.items():
            for entry in entries if table.stranded and table.machine else ():
                if entry.machine == name and entry.key in table.stranded:
                    self._touched[name, entry.key] = None

    def _state(self, machine: AnyMachine, key: str) -> State | Error:
        try:
            state: State = self.fold.state(machine, key)
        except Stranded as error:
            return error
        return state

    def _apply_watched(self, entries: list[Entry], own: bool) -> None:
        start = 0
        for stop, entry in enumerate(entries, 1):
            watches = self._watches.get((entry.machine, entry.key))
            if watches and not (stop < len(entries) and entries[stop].continues(entry)):
                self.fold.apply(entries[start:stop])
                start = stop
                for watch in watches:
                    watch.offer(self._state(watch.machine, entry.key), own)
        if start < len(entries):
            self.fold.apply(entries[start:])

    def replace(self, fold: Cache) -> None:
        fold.fetch(self.watched())
        with self.lock:
            self.followers.detach_all()
            self.waits.clear()
            self.crowds.clear()
            self.partial = [it.name for it in fold.shelves.values() if not it.is_whole]
            self.fold = fold
            for name, table in fold.tables.items():
                keys: Iterable[str] = sorted(table.stranded) if table.machine else ()
                if name in self._served:
                    keys = table.instances
                self._touched.update({(name, key): None for key in keys})
            for (_, key), watches in self._watches.items():
                for watch in watches:
                    watch.offer(self._state(watch.machine, key), own=False)
        self.on_new_fold()
        self.announce()

    def reloaded(self, name: Name) -> None:
        """Needs `lock`. The instance has changed, by events that were not seen."""
        for watch in self._watches.get(name, ()):
            watch.offer(self._state(watch.machine, name[1]), own=False)
        if name[0] in self._served:
            self.touch(name)

    @property
    def wants_news(self) -> bool:
        """Whether anybody is waiting for what others commit."""
        waits = any(it != sys.maxsize for it in list(self._listeners.values()))
        return bool(self._watches or self.followers or waits)

    def watched(self) -> list[Name]:
        with self.lock:
            return list(self._watches)

    def is_watched(self, name: Name) -> bool:
        return name in self._watches

    def announce(self) -> None:
        if self._touched or self.waits.is_lost:
            self.on_effects()
        if self._listeners:
            with self.lock:
                for wake, seq in list(self._listeners.items()):
                    if seq < self.fold.seq or self.ended:
                        del self._listeners[wake]
                        wake()

    def touch(self, name: Name, id: str = "") -> None:
        """With an `id`, only the effect that has that key needs to be looked at."""
        with self.lock:
            self._touched[name] = None
            if id:
                self.crowds.note_key(name, id)
            else:
                self.crowds.doubt(name)
        self.on_effects()

    def take_touched(self) -> Collection[Name]:
        """The instances whose effects may have changed since the last call."""
        with self.lock:
            touched, self._touched = self._touched, {}
        return touched

    def end(self, reason: Error) -> None:
        with self.lock:
            if self.ended is None:
                self.ended = reason
                self.fail_watches(reason, lambda name: True)
                self.followers.wake_all()
        self.announce()

    def fail_watch(self, name: Name, error: Error) -> None:
        with self.lock:
            for watch in self._watches.get(name, ()):
                watch.offer(error)

    def fail_watches(self, error: Error, affected: Callable[[Name], bool]) -> None:
        with self.lock:
            for name, watches in self._watches.items():
                for watch in watches if affected(name) else ():
                    watch.offer(error)

    @contextlib.contextmanager
    def watching(self, machine: Machine[S, Any, Any], key: str, wake: Wake) -> Iterator[Watch[S]]:
        name, watch = (machine.name, key), Watch[Any](machine, wake)
        with self.lock:
            if self.ended or self.on_doubt is None or self.fold.has(name):
                watch.offer(self.ended or self._state(machine, key))  # Or a poll will load it.
            if not self.fold.shelves[name[0]].is_whole and name[0] in self._served:
                self.touch(name)  # It may be stuck, and have been forgotten.
            if name in self.stuck:
                watch.offer(self.stuck[name])
            elif self.on_doubt is not None and self.ended is None:
                watch.doubts = True
                self.doubt(watch.assure)
            self._watches.setdefault(name, []).append(watch)
        try:
            with waiting(self, name):
                yield watch
        finally:
            with self.lock:
                self._doubting.discard(watch.assure)
                self._watches[name].remove(watch)
                if not self._watches[name]:
                    del self._watches[name]

    def watches_of(self, name: tuple[str, str]) -> list[Watch[Any]]:
        with self.lock:
            return list(self._watches.get(name, ()))

    def doubt(self, wake: Wake) -> None:
        """Call `wake` after the first look at the log that begins from now on."""
        assert self.on_doubt is not None
        with self.lock:
            self._doubting.add(wake)
        self.on_doubt()

    def doubting(self) -> list[Wake]:
        """Before a look at the log, to be assured after it."""
        with self.lock:
            return list(self._doubting)

    def assure(self, doubting: list[Wake]) -> None:
        with self.lock:
            for wake in self._doubting.intersection(doubting):
                self._doubting.remove(wake)
                wake()

    def listen(self, seq: int, wake: Wake) -> None:
        """Call `wake` once, at the first `announce` that finds the fold past `seq`, or ended."""
        with self.lock:
            self._listeners[wake] = seq
        self.on_interest()

    @contextlib.contextmanager
    def ending(self, wake: Wake) -> Iterator[None]:
        """Call `wake` once `ended` is set."""
        self.listen(sys.maxsize, wake)
        try:
            self.announce()
            yield
        finally:
            with self.lock:
                self._listeners.pop(wake, None)
