"""A replay of the kept events, with no help from the table: at full speed, or step by step."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import msgspec
from msgspec import Struct

from durafold.core.errors import HistoryCompacted, Refused, UnreadableEvent
from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.core.notices import GONE, PREFIX
from durafold.log.base import Base
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table, decode_event
from durafold.log.instances import Instance, Owed
from durafold.log.revisions import Lineage
from durafold.log.store import Source
from durafold.log.stored_states import decode_table
from durafold_projections.history.changes import Change, as_data, state_changes
from durafold_projections.history.flows import stand_in_by_base, stand_in_by_event
from durafold_projections.history.selecting import Report, end_of, select


class Step(Struct, frozen=True):
    """One event, and what it did to its instance."""

    entry: Entry
    machine: AnyMachine | None
    """None if its code was not given, or has no state for it; the states are then None too."""
    before: Any
    after: Any
    version: int
    closed: dict[str, Owed]
    """The effects that left `pending`, by idempotency key. `entry.opened` has those that came."""
    lineage: Lineage | None = None

    @property
    def is_gone(self) -> bool:
        """Whether it is an erasure or a placeholder, which leaves no instance."""
        return self.entry.type in GONE

    @property
    def changes(self) -> list[Change]:
        return [] if self.is_gone else state_changes(self.before, self.after)

    @property
    def data(self) -> Any:
        return event_data(self.machine, self.entry, self.lineage)


def event_data(machine: AnyMachine | None, entry: Entry, lineage: Lineage | None = None) -> Any:
    """The event's fields as the machine's classes read them today, or else as they are stored."""
    if machine is None or entry.type.startswith(PREFIX):
        return msgspec.json.decode(entry.data)
    return as_data(decode_event(machine, entry.seq, entry.type, entry.v, entry.data, lineage))


class InvariantBroken(Refused):
    def __init__(self, machine: str, key: str, invariant: str, entry: Entry | None, seq: int):
        when = (
            f"after event {seq} ({entry.type})" if entry else f"in the base snapshot at event {seq}"
        )
        super().__init__("invariant_broken", f"{machine} {key!r} breaks {invariant} {when}")
        self.machine, self.key, self.invariant, self.entry = machine, key, invariant, entry


class History:
    """Starts at what compaction left, with `apps` and the built-in machines, and only goes forward.

    `machine` and `key` narrow it to those instances, whose events alone are then decoded. With
    `every_effect` the pending effects of machines without code are followed too. `check` raises
    InvariantBroken after the first decision that breaks one: a state between two events of one
    decision is never seen by anyone, and owes nothing to the invariants. With `on_broken`, that is
    told in its place, and the replay goes on. With `strands`, an event that can't be read or
    evolved stops only its instance. `on_entries` sees the events before they are folded. With
    `flows`, those whose code was not given are folded all the same. `among` narrows a `machine`
    to those keys, in one pass over its events.
    """

    def __init__(
        self,
        source: Source,
        apps: list[AnyMachine],
        machine: str | None = None,
        key: str | None = None,
        *,
        every_effect: bool = False,
        check: bool = False,
        strands: bool = False,
        flows: bool = False,
        among: Set[str] | None = None,
        progress: Report | None = None,
        on_broken: Callable[[InvariantBroken], None] | None = None,
        on_entries: Callable[[list[Entry]], None] | None = None,
    ) -> None:
        self._source, self._machine, self._key = source, machine, key
        self._check, self._progress, self._flows = check, progress, flows
        self._among = among
        self._on_broken, self.on_entries = on_broken, on_entries
        self._mid_decision: int | None = None
        base = source.base()
        self.fold = Fold(apps, every_effect, source.read_revisions(), strands)
        self.unloaded: set[str] = set()
        """The machines that are in the log, and whose code was not given."""
        self._met = set(self.fold.tables)
        self.erasure: Entry | None = None
        """With a `key`: its last erasure or placeholder that has been read."""
        self.first = base.seq + 1 if base else 1
        """The first event that compaction has kept."""
        if base is not None:
            self._load(base)

    @property
    def machines(self) -> list[AnyMachine]:
        return [table.machine for table in self.fold.tables.values() if table.machine]

    def instance(self, machine: str, key: str) -> Instance | None:
        table = self.fold.tables.get(machine)
        return table.instances.get(key) if table else None

    def advance(self, until: int | None = None) -> None:
        """To event `until`, or to the end of the log if that comes first."""
        for entries in self._chunks(until):
            if not self._check:
                self.fold.apply(entries)
                continue
            start = 0
            for stop in range(1, len(entries) + 1):
                if self._ends_decision(entries, stop):
                    self.fold.apply(entries[start:stop])
                    self._judge(entries[stop - 1].machine, entries[stop - 1].key, entries[stop - 1])
                    start = stop
            if start < len(entries):  # `until` is within a decision.
                self.fold.apply(entries[start:])

    def steps(
        self, until: int | None = None, last: Callable[[Step], bool] | None = None
    ) -> Iterator[Step]:
        """Like `advance`. While a step is looked at, and if no more are taken, `fold` is at it.

        It ends early after a step for which `last` is true.
        """
        for entries in self._chunks(until):
            for stop, entry in enumerate(entries, 1):
                yield (step := self._step(entry))
                if self._check and self._ends_decision(entries, stop):
                    self._judge(entry.machine, entry.key, entry)
                if last is not None and last(step):
                    return

    def _step(self, entry: Entry) -> Step:
        table = self.fold.tables.get(entry.machine)
        machine = table.machine if table else None
        old = self.instance(entry.machine, entry.key)
        owed = (old.owed if old else None) or {}
        left = entry.closed + (entry.upgrade.withdrawn if entry.upgrade else ())
        closed = {id: owed[id] for id in (owed if entry.type in GONE else left) if id in owed}
        before = (
            self.fold.state(machine, entry.key) if machine and not (old and old.fault) else None
        )
        self.fold.apply([entry])
        new = self.instance(entry.machine, entry.key)
        if new is not None and new.fault is not None:
            machine = before = None
        after = self.fold.state(machine, entry.key) if machine else None
        return Step(
            entry, machine, before, after, new.version if new else 0, closed, self.fold.lineage
        )

    def _chunks(self, until: int | None) -> Iterator[list[Entry]]:
        fold, source = self.fold, self._source
        if until is not None and until < self.first - 1:
            raise HistoryCompacted(self.first)
        narrowed = self._machine is not None or self._key is not None
        last = end_of(source) if narrowed or self._progress else None
        end = until if last is None else last if until is None else min(until, last)
        self._mid_decision = until if self._check and _splits_decision(source, until) else None
        for entries in select(
            source, self._machine, self._key, after=fold.seq, until=end, progress=self._progress
        ):
            if self._among is not None:
                entries = [it for it in entries if it.key in self._among]
                if not entries:
                    continue
            for name in {entry.machine for entry in entries} - self._met:
                telling = (it for it in entries if it.machine == name and it.type not in GONE)
                if (first := next(telling, None)) is not None:
                    self._meet(first)
            if self._key is not None:
                self.erasure = next((it for it in entries[::-1] if it.type in GONE), self.erasure)
            if self.on_entries is not None:
                self.on_entries(entries)
            yield entries
        if narrowed and end is not None:
            fold.seq = max(fold.seq, end)

    def _ends_decision(self, entries: list[Entry], stop: int) -> bool:
        """Whether the entry in front of index `stop` is the last that its `decide` gave."""
        last = entries[stop - 1]
        if stop == len(entries):
            return last.seq != self._mid_decision
        return entries[stop].seq != last.seq + 1 or not entries[stop].continues(last)

    def _meet(self, first: Entry) -> None:
        """A user's machine may have a built-in one's name; its first event tells them apart."""
        self._met.add(first.machine)
        machine, is_notice = built_in(first.machine), first.type.startswith(PREFIX)
        if not machine or not (first.type in machine._codec.current or is_notice):
            machine = stand_in_by_event(first) if self._flows else None
        if machine is None:
            self.unloaded.add(first.machine)
        else:
            self.fold.tables[machine.name] = Table(machine)

    def _load(self, base: Base) -> None:
        fold = self.fold
        fold.seq = base.seq
        for name in base.machines:
            if self._machine not in (None, name):
                continue
            given = name in fold.tables
            machine = fold.tables[name].machine if given else built_in(name)
            keys = self._among if self._key is None else {self._key}
            some = (
                base.tables(name) if keys is None else (base.only(name, it) for it in sorted(keys))
            )
            parts = list(some)
            if self._flows and not given:
                machine = stand_in_by_base(name, parts) or machine
            try:
                table = decode_table(machine, parts, base.seq, fold.lineage, fold.strands and given)
            except UnreadableEvent:
                if given:
                    raise
                table = decode_table(None, parts, base.seq)
            if not table.instances:
                continue
            self._met.add(name)
            if table.machine is None:
                self.unloaded.add(name)
            if table.machine is not None or fold.every_effect:
                fold.tables[name] = table
            for key in table.instances if self._check else ():
                self._judge(name, key, None)

    def _judge(self, name: str, key: str, entry: Entry | None) -> None:
        table = self.fold.tables.get(name)
        if table and table.machine and (found := table.instances.get(key)) and not found.fault:
            broken = broken_invariant(table.machine, found.state)
            if broken is not None:
                error = InvariantBroken(name, key, broken, entry, self.fold.seq)
                if self._on_broken is None:
                    raise error
                self._on_broken(error)


def built_in(name: str) -> AnyMachine | None:
    from durafold.supervisor.builtin import MACHINES  # Slow to import, and `tail` needs none.

    return next((machine for machine in MACHINES if machine.name == name), None)


def _splits_decision(source: Source, seq: int | None) -> bool:
    if seq is None or seq < source.first_seq():
        return False
    pair = [it for entries in select(source, after=seq - 1, until=seq + 1) for it in entries]
    return len(pair) == 2 and pair[1].continues(pair[0])
