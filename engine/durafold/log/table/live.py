"""An engine's fold on a server, where every commit writes the table.

Memory holds copies, which other engines' commits may have outdated. A commit does not mind, since
the server checks what it has read. For other reads, a copy is current if no event of its key has
come between the moment at which it was checked and the end of the log as this engine last saw it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from durafold.core import notices
from durafold.core.errors import Stranded, Unreachable
from durafold.core.locks import new_rlock
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import State
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.log.server import Outlook, Read, Server
from durafold.log.table import rows, schema
from durafold.log.table.all_states import AllStates
from durafold.log.table.cache import Cache, Name
from durafold.log.table.loading import Loaded, Shelf, load
from durafold.log.table.owed_apart import Tally
from durafold.log.table.reading import PAGE, Seat
from durafold.log.table.rows import Trace

S = TypeVar("S", bound=State)

_MOST_CHANGED = 10_000
_NEW = rows.weight_of(0, None)


def advance(trace: Trace, entry: Entry) -> None:
    is_notice = entry.type.startswith(notices.PREFIX)
    if is_notice and entry.type in notices.GONE:
        trace.born = trace.at = 0
    elif not trace.born:
        trace.born, trace.at = entry.seq, entry.at
    elif not is_notice:
        trace.at = entry.at
    trace.seq, trace.lap = entry.seq, entry.lap


class LiveCache(Cache):
    def __init__(
        self,
        server: Server,
        machines: Iterable[AnyMachine],
        every_effect: bool,
        limit: float,
        lock: "threading.RLock | None" = None,
    ) -> None:
        super().__init__(server, machines, every_effect, True, limit, lock)
        self.server = server
        self.has_table = self.is_live = True
        self.turn = new_rlock()
        """Taken before `lock`, by whoever commits or changes what is in memory."""
        self.outage: Callable[[], Unreachable | None] = lambda: None
        self.on_news: Callable[[list[Entry]], None] = self.apply
        self.on_reloaded: Callable[[Name], None] = lambda name: None
        self.wants_every_state: Callable[[Name], bool] = lambda name: False
        self.large: dict[Name, tuple[int, int]] = {}
        """The size of each state that is kept apart, and the version at which it was last."""
        self.tallies: dict[Name, Tally] = {}
        self._checked: dict[Name, int] = {}
        self._changed: dict[int, int] = {}
        """By the checksum of its key, the last of the others' events since `_known_from`."""
        self._known_from = 0
        self._all: dict[str, AllStates] = {}
        """Together they may take as much again as `limit`."""

    def shelve(self, name: str, machine: AnyMachine | None, start: int) -> Shelf:
        shelf = super().shelve(name, machine, schema.LIVE)
        shelf.is_whole, self.tables[name].seq, self.tables[name].receipts = False, 0, None
        return shelf

    def seat(self, machine: str) -> Seat:
        seat = self.shelves[machine].seat
        assert seat is not None
        return seat

    def see(self, outlook: Outlook) -> None:
        """Needs `lock`."""
        if outlook.keys is None or len(self._changed) > _MOST_CHANGED:
            self._changed, self._known_from = {}, outlook.seq
        else:
            self._changed.update(
                zip(outlook.keys, range(self.seq + 1, outlook.seq + 1), strict=False)
            )
        self.seq = outlook.seq

    def is_current(self, name: Name) -> bool:
        checked = self._checked.get(name, -1)
        if checked >= self.seq:
            return True
        changed = self._changed.get(self.server.key_checksum(name[1]), 0)
        return checked >= max(self._known_from, changed)

    def outdated(self, names: list[Name]) -> list[Name]:
        """As far as is known."""
        changed, checked, checksum = self._changed, self._checked, self.server.key_checksum
        known = [it for it in names if it in checked] if changed else []
        return [it for it in known if checked[it] < changed.get(checksum(it[1]), 0)]

    def note_checked(self, names: Iterable[Name], seq: int) -> None:
        """Needs `lock`. A key that is not in memory has been found to have no instance."""
        for name in names:
            self._checked[name] = seq
            if name in self.clean:
                self.clean.move_to_end(name)
            else:
                self.clean[name] = Trace(weight=_NEW)
                self.weight += _NEW
                if self.wants_every_state(name):
                    self.on_reloaded(name)

    def reweigh(self, name: Name, weight: int) -> None:
        trace = self.clean[name]
        self.weight, trace.weight = self.weight + weight - trace.weight, weight
        self.note_weight(name, trace)

    def get(self, machine: str, key: str) -> Instance | None:
        """As it is in memory, if it is there."""
        with self.lock:
            if (machine, key) in self.clean:
                return self.tables[machine].instances.get(key)
        return load(self.source, self.reading, self.shelves[machine], [key], True)[key][1]

    def fetch(self, names: Iterable[Name]) -> None:
        with self.lock:
            wanted = [it for it in names if it[0] in self.shelves]
            for name in filter(self.clean.__contains__, wanted):
                self.clean.move_to_end(name)
            wanted = [it for it in wanted if not self.is_current(it)]
        while wanted:
            if (outage := self.outage()) is not None:
                raise Unreachable(str(outage))
            if self.turn.acquire(timeout=0.05):
                try:
                    self.check([it for it in wanted if not self.is_current(it)])
                    return
                finally:
                    self.turn.release()

    def check(self, names: Iterable[Name]) -> bool:
        """Needs `turn`. Brings them up to now. False if a commit would have found all current."""
        every, seq, has_news = list(dict.fromkeys(names)), self.seq, False
        missing = [it for it in every if it not in self.clean]
        known = [it for it in every if it in self.clean]
        for start in range(0, len(known), PAGE):
            some = known[start : start + PAGE]
            news = self.server.news([(self.read_of(it), self._checked[it]) for it in some])
            stale = self.take({some[n]: it for n, it in news.items()}, some, seq)
            missing += [it for it in stale if not self._pass_through(it, seq)]
            has_news = has_news or bool(news)
        for machine in dict.fromkeys(it[0] for it in missing):
            keys, shelf = [key for its, key in missing if its == machine], self.shelves[machine]
            for start in range(0, len(keys), PAGE):
                loaded = load(self.source, self.reading, shelf, keys[start : start + PAGE], True)
                self._replace(machine, loaded, seq)
                has_news = has_news or any(trace.seq for trace, _ in loaded.values())
        return has_news

    def take(self, news: dict[Name, list[Entry] | None], asked: list[Name], seq: int) -> list[Name]:
        """Needs `turn`. Returns those whose news were not given."""
        for entries in filter(None, news.values()):
            self.on_news(entries)
        with self.lock:
            self.note_checked([it for it in asked if news.get(it, True)], seq)
        return [name for name, entries in news.items() if entries is None]

    def _pass_through(self, name: Name, seq: int) -> bool:
        """Applies every event that it lacks, for one who waits for a state that may not last."""
        after = max(self.clean[name].seq, self._checked[name])
        if not self.wants_every_state(name) or after < self.source.first_seq() - 1:
            return False
        for entries in self.source.select(after, *name).chunks():
            if entries:
                self.on_news(entries)
        if has_passed := self.clean[name].seq > after:
            with self.lock:
                self.note_checked([name], seq)
        return has_passed

    def _replace(self, machine: str, loaded: Loaded, seq: int) -> None:
        table = self.tables[machine]
        with self.lock:
            for key, (trace, instance) in loaded.items():
                old = self.clean.pop(name := (machine, key), None)
                table.remove(key)
                if instance is not None:
                    table.put(key, instance)
                self.clean[name], self._checked[name] = trace, max(seq, trace.seq)
                self.weight += trace.weight - (old.weight if old else 0)
                self.note_weight(name, trace)
                self.large.pop(name, None)
                if old is not None or self.wants_every_state(name):
                    self.on_reloaded(name)

    def read_of(self, name: Name) -> Read:
        trace = self.clean.get(name)
        return Read(self.seat(name[0]), name, trace.seq if trace else 0)

    def forget(self, name: Name) -> None:
        self._checked.pop(name, None)
        self.tallies.pop(name, None)
        self.large.pop(name, None)

    def trim(self) -> None:
        if self.weight > self.limit and self.turn.acquire(blocking=False):
            try:
                super().trim()
            finally:
                self.turn.release()

    def apply(self, entries: list[Entry]) -> None:
        """Needs `lock`. Of instances that are in memory, in any order but their own."""
        seq, sound, self.sound = self.seq, self.sound, False
        if news := self._follow(entries):
            Fold.apply(self, news)
        self.seq, self.sound = seq, sound

    def _follow(self, entries: list[Entry]) -> list[Entry]:
        news = []
        for entry in entries:
            if entry.seq > (trace := self.clean[entry.machine, entry.key]).seq:
                advance(trace, entry)
                trace.weight += len(entry.data)
                self.weight += len(entry.data)
                news.append(entry)
        return news

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        self.table(machine)
        name = machine.name
        mine = self._all.setdefault(name, AllStates(self.source, self.reading, self.shelves[name]))
        others = sum(it.weight for it in list(self._all.values()) if it is not mine)
        return cast(dict[str, S], mine.read(self.seq, self.limit - others))

    def origin(self, machine: str) -> int:
        """After `states`: the newest among that machine's entries."""
        return self._all[machine].origin

    def stranded(self, machine: str | None = None) -> Iterator[Stranded]:
        for name in [it for it in self.shelves if machine in (None, it)]:
            noted = self.flagged(name, schema.STRANDED).items()
            why: dict[str, Any] = {key: it.extra and it.extra.stranded for key, it in noted}
            if (seat := self.seat(name)).edition:
                for page in self.reading.states(seat, schema.LIVE, schema.UNREADABLE):
                    why |= {it.key: it.fault for it in page}
            yield from (
                Stranded(name, key, it.reason, it.problem) for key, it in sorted(why.items())
            )
