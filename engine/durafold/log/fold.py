"""Folds entries into states, pending effects and remembered receipts.

Replay and catching up with other processes go through `apply`. So do one's own commits, unless
`adopt` can take the instances that deciding them has already evolved, from their stored bytes.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from durafold.core import notices
from durafold.core.annotations import kind_of
from durafold.core.codec import Undecodable
from durafold.core.errors import DefinitionError, MachineFault, UnreadableEvent, UsageError
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import PendingEffect, Record
from durafold.core.values import Event, State
from durafold.log.entry import Entry
from durafold.log.receipts import Receipts

S = TypeVar("S", bound=State)

_NOTHING = "\ud800"
"""Equal to no stored name, which is valid Unicode, and quicker to compare with than None."""

_UNKNOWN_BACKOFF = sys.float_info.max


class EvolveFailed(MachineFault):
    """Carries the event, so that a debugger can be brought back to it."""

    entry: Entry


class Owed(Struct, frozen=True, omit_defaults=True):
    """A pending effect."""

    effect: str
    data: Raw
    failures: int = 0
    forgiven: int = 0
    """The failures before the last `retry`, which the retry policy does not count."""
    error: str = ""
    retry_at: float | None = None
    parked: bool = False
    since: float = 0.0
    """The `ctx.now` of the commit that made it pending."""
    backoff: float = _UNKNOWN_BACKOFF
    """The seconds from the last failure to `retry_at`."""


class Instance(Struct, array_like=True, gc=False):
    state: Any
    version: int = 0
    owed: dict[str, Owed] | None = None
    """By idempotency key."""


class Table:
    """All that is known of one machine's instances."""

    __slots__ = ("instances", "machine", "receipts", "seq")

    def __init__(self, machine: AnyMachine | None) -> None:
        self.machine = machine
        self.instances: dict[str, Instance] = {}
        self.receipts = Receipts()
        self.seq = 0
        """The entries up to here came in a snapshot, and are skipped."""


class Fold:
    """With `every_effect`, the pending effects of machines that are not given are followed too."""

    def __init__(self, machines: Iterable[AnyMachine], every_effect: bool = False) -> None:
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

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        instance = self.table(machine).instances.get(key)
        return machine.state() if instance is None else machine._copy(instance.state)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        instances = self.table(machine).instances
        return {key: machine._copy(it.state) for key, it in instances.items() if it.version}

    def owing(self) -> Iterator[tuple[str, str, dict[str, Owed]]]:
        for name, table in self.tables.items():
            for key, instance in table.instances.items():
                if instance.owed:
                    yield name, key, instance.owed

    def pending_effects(self) -> list[PendingEffect]:
        return [
            describe(machine, key, idempotency_key, owed)
            for machine, key, every in self.owing()
            for idempotency_key, owed in every.items()
        ]

    def apply(self, entries: list[Entry]) -> None:
        """This loop is all of replay. It works on locals, which are looked up again only when the
        machine, the key or the type changes, and stored when it leaves an instance."""
        name = _NOTHING
        instance = Instance(None)  # Of nobody, until the first key.
        state, version = instance.state, 0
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
                        instances, machine = table.instances, table.machine
                        if machine is None:
                            decoders = {}
                        else:
                            loaded, decoders = machine, machine._codec.current
                            evolve, state_type = machine.evolve, machine.state
                if known and entry.seq <= known:
                    continue
                if entry.key != key:
                    instance.state, instance.version = state, version
                    key = entry.key
                    if (found := instances.get(key)) is None:
                        found = instances[key] = Instance(machine.state() if machine else None)
                    instance, state, version = found, found.state, found.version
                try:
                    if entry.type != kind:
                        present, decode = decoders[entry.type]
                        kind = entry.type
                    event = decode(entry.data) if entry.v == present else None
                except Exception:
                    event = None
                if event is not None or (event := _unusual(machine, instance, entry)) is not None:
                    try:
                        evolved = evolve(state, event)
                        if type(evolved) is not state_type:
                            raise wrong_result(loaded, evolved)
                    except Exception as error:
                        raise _evolve_failed(entry, error) from error
                    state = evolved
                    version += 1
                if entry.opened or entry.closed:
                    settle(instance, entry)
                if entry.command_id and machine is not None:
                    self.tables[name].receipts.add(machine, entry, state, version)
        finally:
            instance.state, instance.version = state, version
        self.last = entries[-1]
        self.seq = self.last.seq

    def adopt(self, entries: list[Entry], after: dict[tuple[str, str], Instance]) -> None:
        """In place of `apply`, for events with no `command_id`. `after` is what it would give."""
        for (machine, key), instance in after.items():
            self.tables[machine].instances[key] = instance
        self.last = last = entries[-1]
        self.seq = last.seq

    def record(self, entry: Entry) -> Record:
        table = self.tables.get(entry.machine)
        event = None
        if entry.type.startswith(notices.PREFIX):
            event = _decode_notice(entry)
        elif table is not None and table.machine is not None:
            event = decode_event(table.machine, entry.seq, entry.type, entry.v, entry.data)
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


def _unusual(machine: AnyMachine | None, instance: Instance, entry: Entry) -> Event | None:
    """Follows a notice, upcasts an old event, or says why the entry can't be read."""
    if entry.type.startswith(notices.PREFIX):
        note(instance, entry)
    elif machine is not None:
        return decode_event(machine, entry.seq, entry.type, entry.v, entry.data)
    return None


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


def decode_event(machine: AnyMachine, seq: int, name: str, version: int, data: Raw) -> Event:
    try:
        return machine._codec.decode_event(name, version, data)
    except Undecodable as error:
        raise UnreadableEvent(seq, name, f"in machine {machine.name}, {error}") from error


def _decode_notice(entry: Entry) -> Event:
    try:
        return msgspec.json.decode(entry.data, type=notices.NOTICES[entry.type])
    except (KeyError, msgspec.DecodeError):
        raise UnreadableEvent(entry.seq, entry.type, "a later durafold wrote it: upgrade") from None


def describe(machine: str, key: str, idempotency_key: str, owed: Owed) -> PendingEffect:
    return PendingEffect(
        machine,
        key,
        owed.effect,
        msgspec.json.decode(owed.data),
        idempotency_key,
        owed.failures,
        owed.error,
        owed.retry_at,
        owed.parked,
    )


def settle(instance: Instance, entry: Entry) -> None:
    """Follow the effects that left and entered `pending`."""
    owed = instance.owed or {}
    for idempotency_key in entry.closed:
        owed.pop(idempotency_key, None)
    for effect in entry.opened:
        since = effect.since or entry.at / 1e6
        # A copy, since a Raw keeps alive the whole chunk that it was read from.
        owed[effect.id] = Owed(effect.effect, effect.data.copy(), since=since)
    instance.owed = owed or None


def note(instance: Instance, entry: Entry) -> None:
    """Follow one of the engine's own events."""
    notice = _decode_notice(entry)
    idempotency_key = getattr(notice, "idempotency_key", "")
    if not instance.owed or (owed := instance.owed.get(idempotency_key)) is None:
        return
    match notice:
        case notices.EffectFailed(attempt=attempt, error=error, retry_at=retry_at):
            backoff = retry_at - entry.at / 1e6
            owed = replace(owed, failures=attempt, error=error, retry_at=retry_at, backoff=backoff)
        case notices.EffectParked(attempt=attempt, error=error):
            owed = replace(owed, failures=attempt, error=error, retry_at=None, parked=True)
        case notices.EffectResumed():
            owed = replace(owed, forgiven=owed.failures, retry_at=None, parked=False)
    instance.owed[idempotency_key] = owed
