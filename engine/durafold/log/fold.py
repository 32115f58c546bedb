"""Folds entries into states and pending effects.

Replay and catching up with other processes go through `apply`. So do one's own commits, unless
`adopt` can take the instances that deciding them has already evolved, from their stored bytes.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from durafold.core import notices
from durafold.core.annotations import kind_of
from durafold.core.codec import Codec, Undecodable
from durafold.core.errors import (
    DefinitionError,
    MachineFault,
    Stranded,
    UnreadableEvent,
    UsageError,
)
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Record
from durafold.core.values import Event, State
from durafold.log.entry import Entry
from durafold.log.instances import (
    Fault,
    Instance,
    Owed,
    decode_notice,
    describe,
    note,
    settle,
    stranding,
    unreadable,
)
from durafold.log.receipts import Receipts, Remembered
from durafold.log.revisions import Lineage

S = TypeVar("S", bound=State)

_NOTHING = "\ud800"
"""Equal to no stored name, which is valid Unicode, and quicker to compare with than None."""


class EvolveFailed(MachineFault):
    """Carries the event, so that a debugger can be brought back to it."""

    entry: Entry


class Table:
    """One machine's instances, in memory."""

    __slots__ = ("instances", "machine", "receipts", "seq", "stranded")

    def __init__(self, machine: AnyMachine | None) -> None:
        self.machine = machine
        self.instances: dict[str, Instance] = {}
        self.receipts: Receipts | None = None
        """Is told of each command id, where those matter."""
        self.seq = 0
        """The entries up to here came from a base or the table, and are skipped."""
        self.stranded: set[str] = set()
        """Has every key that this code can't read or that the log says is stranded, and may have
        some that have been freed."""

    def put(self, key: str, instance: Instance) -> None:
        self.instances[key] = instance
        if (extra := instance.extra) is not None and (extra.fault or extra.stranded):
            self.stranded.add(key)

    def remove(self, key: str) -> None:
        self.instances.pop(key, None)
        self.stranded.discard(key)


class Fold:
    """With `every_effect`, the pending effects of machines that are not given are followed too.

    With `strands`, an event that can't be read or evolved stops only its instance.
    """

    def __init__(
        self,
        machines: Iterable[AnyMachine],
        every_effect: bool = False,
        lineage: Lineage | None = None,
        strands: bool = False,
    ) -> None:
        self.lineage = lineage or Lineage()
        self.strands = strands
        self.tables: dict[str, Table] = {}
        self.every_effect = every_effect
        self.seq = 0
        self.last: Entry | None = None
        for machine in machines:
            if not isinstance(machine, Machine):
                raise UsageError(f"{machine!r} is not a durafold.Machine")
            if self.tables.setdefault(machine.name, Table(machine)).machine is not machine:
                raise DefinitionError(f"two machines are both named {machine.name!r}")

    def table(self, machine: AnyMachine) -> Table:
        table = self.tables.get(getattr(machine, "name", ""))
        if table is None or table.machine is not machine:
            hint = ": give the Machine itself, not its name" if isinstance(machine, str) else ""
            raise UsageError(
                f"{machine!r} is not one of the machines that this log was opened with{hint}"
            )
        return table

    def get(self, machine: str, key: str) -> Instance | None:
        return self.tables[machine].instances.get(key)

    def recall(self, machine: AnyMachine, key: str, command_id: str, now: int) -> Remembered | None:
        """Only an engine's fold remembers."""
        return None

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        self.table(machine)
        instance = self.get(machine.name, key)
        if instance is None:
            return machine.state()
        if instance.extra is not None and (fault := instance.fault) is not None:
            raise stranding(machine.name, key, fault)
        return machine._copy(instance.state)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        return {
            key: machine._copy(it.state)
            for key, it in self.table(machine).instances.items()
            if it.version and not (it.extra and it.extra.fault)
        }

    def stranded(self, machine: str | None = None) -> Iterator[Stranded]:
        """The instances that this code can't read, and those that the leading code can't serve."""
        for name, table in self.tables.items():
            for key in sorted(table.stranded) if machine in (None, name) else ():
                extra = table.instances[key].extra
                if why := extra and (extra.fault or extra.stranded):
                    yield Stranded(name, key, why.reason, why.problem)

    def owing(
        self, machine: str | None = None, halted: bool = False
    ) -> Iterator[tuple[str, str, dict[str, Owed]]]:
        """With `halted`, those that have no parked or failing effect may be left out."""
        for name, table in self.tables.items():
            for key, instance in table.instances.items() if machine in (None, name) else ():
                if instance.owed:
                    yield name, key, instance.owed

    def pending_effects(self, machine: str | None = None) -> list[PendingEffect]:
        return [
            describe(name, key, idempotency_key, owed)
            for name, key, every in self.owing(machine)
            for idempotency_key, owed in every.items()
        ]

    def apply(self, entries: list[Entry]) -> None:
        """This loop is all of replay. It works on locals, which are looked up again only when the
        machine, the key or the type changes, and stored when it leaves an instance."""
        name = _NOTHING
        instance = Instance(None)  # Of nobody, until the first key.
        state, version = instance.state, 0
        codec: Codec | None
        try:
            for entry in entries:
                if entry.machine != name:
                    name, key, kind = entry.machine, _NOTHING, _NOTHING
                    table = self.tables.get(name)
                    if table is None and self.every_effect:
                        table = self.tables[name] = Table(None)
                    if table is None:
                        known = sys.maxsize
                    else:
                        known = table.seq if table.seq >= entry.seq else 0
                        instances, machine, receipts = (
                            table.instances,
                            table.machine,
                            table.receipts,
                        )
                        if machine is None:
                            codec, decoders = None, {}
                        else:
                            codec = self.lineage.codecs[machine]
                            loaded, decoders = machine, codec.current
                            evolve, state_type = machine.evolve, machine.state
                if known and entry.seq <= known:
                    continue
                if entry.key != key:
                    instance.state, instance.version = state, version
                    key = entry.key
                    if (found := instances.get(key)) is None:
                        found = instances[key] = Instance(machine.state() if machine else None)
                    instance, state, version = found, found.state, found.version
                    if found.extra is not None and found.extra.fault is not None:
                        self._pass_over(instance, entry)
                        key, version = _NOTHING, instance.version
                        continue
                try:
                    if entry.type != kind:
                        present, decode = decoders[entry.type]
                        kind = entry.type
                    event = decode(entry.data) if entry.v == present else None
                except Exception:
                    event = None
                try:
                    if event is not None or (event := self._unusual(instance, entry)) is not None:
                        evolved = evolve(state, event)
                        if type(evolved) is not state_type:
                            raise wrong_result(loaded, evolved)
                        state = evolved
                        version += 1
                    elif entry.type in notices.GONE:
                        self._pass_over(instance, entry)
                        key = _NOTHING
                        continue
                    elif machine is None and not entry.type.startswith(notices.PREFIX):
                        version += 1
                except Exception as error:
                    instance.version = version
                    self._strand(instance, entry, error, was_read=event is not None)
                    key, version = _NOTHING, instance.version
                    continue
                if entry.opened or entry.closed or entry.upgrade:
                    settle(instance, entry)
                if entry.command_id and receipts is not None:
                    receipts.add(entry, codec, state, version, entries)
        finally:
            instance.state, instance.version = state, version
        self.last = entries[-1]
        self.seq = self.last.seq

    def _unusual(self, instance: Instance, entry: Entry) -> Event | None:
        """Follows a notice, upcasts an old event, or says why the entry can't be read."""
        table = self.tables[entry.machine]
        if entry.type.startswith(notices.PREFIX):
            note(instance, entry)
            if instance.extra is not None and instance.extra.stranded is not None:
                table.stranded.add(entry.key)
        elif table.machine is not None:
            return self.decode(table.machine, entry.seq, entry.type, entry.v, entry.data)
        return None

    def _strand(self, instance: Instance, entry: Entry, error: Exception, was_read: bool) -> None:
        if not self.strands or entry.type.startswith(notices.PREFIX):
            if was_read:
                raise _evolve_failed(entry, error) from error
            raise error
        problem = f"evolve fails on event {entry.seq} ({entry.type}), with {type(error).__name__}"
        instance.amend(fault=Fault("failing", problem) if was_read else unreadable(error))
        self.tables[entry.machine].stranded.add(entry.key)
        self._pass_over(instance, entry)

    def _pass_over(self, instance: Instance, entry: Entry) -> None:
        """All but the state is still followed, to be whole for the code that can read it."""
        table = self.tables[entry.machine]
        if entry.type.startswith(notices.PREFIX):
            note(instance, entry)
        else:
            instance.version += 1
        settle(instance, entry)
        if entry.type in notices.GONE:
            table.remove(entry.key)
        if entry.command_id and table.receipts is not None:
            table.receipts.add(entry, None, None, instance.version)

    def decode(self, machine: AnyMachine, seq: int, name: str, version: int, data: Raw) -> Event:
        return decode_event(machine, seq, name, version, data, self.lineage)

    def record(self, entry: Entry) -> Record:
        table = self.tables.get(entry.machine)
        event = None
        if entry.type.startswith(notices.PREFIX):
            event = decode_notice(entry)
        elif table is not None and table.machine is not None:
            event = self.decode(table.machine, entry.seq, entry.type, entry.v, entry.data)
        data = msgspec.json.decode(entry.data)
        return Record(
            entry.seq,
            entry.at / 1e6,
            entry.machine,
            entry.key,
            entry.type,
            event,
            data,
            entry.command,
            entry.cause,
        )


def _evolve_failed(entry: Entry, error: Exception) -> EvolveFailed:
    fault = EvolveFailed(
        f"evolve of {entry.machine} {entry.key!r} failed on event {entry.seq} "
        f"({entry.type}): {type(error).__name__}: {error}"
    )
    fault.entry = entry
    return fault


def wrong_result(machine: AnyMachine, result: object) -> TypeError:
    hint = ": is a case missing?" if result is None else ""
    return TypeError(f"it returned {kind_of(result)}, not {kind_of(machine.state())}{hint}")


def decode_event(
    machine: AnyMachine,
    seq: int,
    name: str,
    version: int,
    data: Raw,
    lineage: Lineage | None = None,
) -> Event:
    codec = lineage.codecs[machine] if lineage else machine._codec
    try:
        return codec.decode_event(name, version, data)
    except Undecodable as error:
        raise UnreadableEvent(seq, name, f"in machine {machine.name}, {error}") from error
