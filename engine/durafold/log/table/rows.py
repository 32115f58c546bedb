"""What the table keeps of an instance, and how that is worked out."""

import contextlib
import hashlib
import logging
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from durafold.core.codec import Codec, encode_effect
from durafold.core.forms import Inexact
from durafold.core.machine import AnyMachine
from durafold.core.values import Timer
from durafold.log.entry import Lap
from durafold.log.instances import Fault, Instance, Owed, Unsettled
from durafold.log.receipts import NULL, Remembered
from durafold.log.spans import Spans
from durafold.log.table import schema
from durafold.log.table.database import TableDamaged

T = TypeVar("T")
log = logging.getLogger("durafold")

SHARDS = 8
"""Part of the log's format: every process on a log must agree on it."""

PROVISIONAL = 1 << 61
"""Where a server numbers the events, an engine's rows count from here. The server puts in front of
each the `seq` that this stands for."""

ANY_CLASS = "*"

APART = "\x1e"
"""Comes before each piece of a row that is kept apart. No JSON has it."""

_RETRIES = " (retries)"

SLEW = 1.01
"""A chain of timers that is ahead of the wall clock runs this much slower until the clock has
caught up. Otherwise a daily job would stay early for good, by as much as the step back."""

_LAST_MICROSECOND = 1 << 62
_encode = msgspec.json.Encoder().encode
_warned_of: weakref.WeakSet[AnyMachine] = weakref.WeakSet()


class Trace(Struct, array_like=True, gc=False):
    """Where a key's records are in the log."""

    seq: int = 0
    """Of the last one, the engine's own included."""
    born: int = 0
    """Of the instance's first one. 0 if there is no instance, and below 0 as in a base."""
    at: int = 0
    """The time of its last event."""
    spans: Spans = []
    spilled: int = 0
    """The spans up to this `seq` are kept apart, in a chain of `Stretch`."""
    weight: int = 0
    """About how many bytes of memory the instance takes."""
    lap: Lap | None = None
    """Of the last one."""


class Facts(Struct, array_like=True, gc=False):
    """All that does not depend on code."""

    key: str
    trace: Trace
    version: int = 0
    owed: dict[str, Owed] | None = None
    revision: int = 0
    extra: Unsettled | None = None
    apart: int = 0
    """How many effects are kept beside the row, in place of `owed`. Reading puts them back."""

    def instance(self) -> Instance | None:
        """Without its state."""
        if not self.trace.born:
            return None
        return Instance(None, self.version, self.owed, self.revision, self.extra)


class Folded(Struct, array_like=True, gc=False):
    """What one edition makes of an instance's events up to `seq`."""

    key: str
    seq: int
    born: int
    version: int
    v: int
    """The version of the state's class."""
    state: Raw
    """null if no JSON gives it back, or there is a `fault`."""
    fault: Fault | None
    fields: list[str] | None
    """The indexed ones, spelled. None if `find` is not to give it."""
    earlier: "Folded | None" = None
    """A large state is written less often than the rest, and is kept apart."""


class StateRow(Struct, gc=False):
    listed: int
    review: int
    ended: int | None
    data: str
    fields: list[str]


class Stretch(Struct, array_like=True, gc=False):
    after: int
    """The `seq` at which the one before it ends, or 0."""
    spans: Spans


def seal(row: object) -> str:
    data = _encode(row)
    return f"{zlib.crc32(data):08x}{data.decode()}"


def _unsealing(
    shape: type[T], shift: Callable[[T, int], None] | None = None
) -> Callable[[bytes], list[T]]:
    decode = msgspec.json.Decoder(shape).decode

    def unseal(lines: bytes) -> list[T]:
        rows = []
        for line in lines.split(b"\n") if lines else ():
            start = b""
            if line.startswith(b"+"):
                start, _, line = line[1:].partition(b" ")
            if b"%08x" % zlib.crc32(data := line[8:]) != line[:8] or (
                start and not start.isdigit()
            ):
                raise TableDamaged("a row fails its checksum")
            rows.append(decode(data))
            if start and shift is not None:
                shift(rows[-1], int(start) - PROVISIONAL)
        return rows

    return unseal


def _real(seq: int, shift: int) -> int:
    return seq + shift if seq > PROVISIONAL else seq


def _shift_facts(row: Facts, by: int) -> None:
    trace = row.trace
    trace.seq, trace.born = _real(trace.seq, by), _real(trace.born, by)
    trace.spans = [_real(it, by) for it in trace.spans]


def _shift_folded(row: Folded, by: int) -> None:
    row.seq, row.born = _real(row.seq, by), _real(row.born, by)


def _shift_receipt(row: Remembered, by: int) -> None:
    row.commit = _real(row.commit, by)
    for outcome in row.outcomes:
        outcome.events = [(_real(it[0], by), *it[1:]) for it in outcome.events]


_unseal_facts, unseal_folded = _unsealing(Facts, _shift_facts), _unsealing(Folded, _shift_folded)
unseal_receipts, unseal_stretches = _unsealing(Remembered, _shift_receipt), _unsealing(Stretch)
unseal_names = _unsealing(tuple[int, str])
_unseal_changes = _unsealing(dict[str, Owed | None])


def unseal_facts(lines: bytes) -> list[Facts]:
    if (mark := APART.encode()) not in lines:
        found = _unseal_facts(lines)
    else:
        found = [_put_together(*line.split(mark)) for line in lines.split(b"\n")]
    if any(it.apart for it in found):
        raise TableDamaged("an instance's effects are not all there")
    return found


def _put_together(line: bytes, *pieces: bytes) -> Facts:
    if not (found := _unseal_facts(line)):
        raise TableDamaged("a row is empty")
    if (row := found[0]).apart:
        owed: dict[str, Owed | None] = {}
        for changes in _unseal_changes(b"\n".join(pieces)):
            owed |= changes
        row.owed = {id: it for id, it in owed.items() if it is not None}
        row.apart -= len(row.owed)
    return row


def receipts_of(key: str) -> str:
    """Begins the name of each of that key's receipts."""
    return hashlib.blake2b(key.encode(), digest_size=12).hexdigest()


def receipt_name(key: str, id: str) -> str:
    """It checks itself, so a search that damage has led astray is noticed."""
    name = receipts_of(key) + id
    return f"{name}{zlib.crc32(name.encode()):08x}"


def is_receipt_name(name: bytes) -> bool:
    return not name or b"%08x" % zlib.crc32(name[:-8]) == name[-8:]


def flags_of(instance: Instance | None) -> int:
    if instance is None:
        return schema.GONE
    flags = schema.STRANDED if instance.extra and instance.extra.stranded else 0
    if instance.owed:
        flags |= schema.OWES
        for it in [it for it in instance.owed.values() if it.parked or it.retry_at is not None]:
            flags |= schema.PARKED * it.parked | schema.FAILING * (it.retry_at is not None)
    return flags


def shard_number(key: str) -> int:
    return zlib.crc32(key.encode()) % SHARDS


def due_at(owed: Owed) -> int:
    """In microseconds."""
    at = owed.since if owed.retry_at is None else owed.retry_at
    if owed.effect == Timer.__stored_name__ and not owed.failures:
        at = msgspec.json.decode(owed.data)["at"]
    return int(min(max(at * 1e6, 0), _LAST_MICROSECOND))


def longest_wait(owed: Owed) -> int:
    """In microseconds, whatever the clocks say. A timer that was set in the past has none."""
    if owed.retry_at is not None:
        seconds = owed.backoff
    elif owed.failures or owed.effect != Timer.__stored_name__:
        return 0
    else:
        seconds = SLEW * (msgspec.json.decode(owed.data)["at"] - owed.since)
    return int(min(max(seconds * 1e6, 0), _LAST_MICROSECOND // 2))


def class_of(owed: Owed) -> str:
    """By which workers ask a server for it. One that was renamed has a class in each code."""
    return ANY_CLASS if any(it.effect != owed.effect for it in owed.same_as) else owed.effect


def queue_of(owed: Owed) -> str:
    """In a folder. Retries have a queue of their own, so that first attempts can go past them."""
    return owed.effect if owed.retry_at is None else owed.effect + _RETRIES


def queues_of(machine: AnyMachine) -> list[str]:
    return [it.__stored_name__ + ending for it in machine.effects for ending in ("", _RETRIES)]


def first_due(owed: Iterable[Owed]) -> dict[str, int]:
    """By queue, when the first of the effects that are not parked is due."""
    due: dict[str, int] = {}
    for it in owed:
        if not it.parked:
            queue = queue_of(it)
            due[queue] = min(due_at(it), due.get(queue, _LAST_MICROSECOND))
    return due


def encode_state(codec: Codec, instance: Instance) -> Raw:
    if instance.fault is None:
        with contextlib.suppress(Inexact):
            return Raw(codec.encode_state(instance.state))
    return NULL


def fields_of(machine: AnyMachine, instance: Instance | None) -> list[str] | None:
    if instance is None or not instance.version or instance.fault is not None:
        return None
    return [_or_else(it.of, instance.state, "0") for it in machine._indexed]


def review_of(machine: AnyMachine, instance: Instance) -> int:
    """It errs towards a review, which only costs a closer look."""
    if instance.extra is not None:
        return schema.UNSURE if instance.fault is None else schema.UNREADABLE
    if (pending := machine.pending) is None:
        return schema.UNSURE * bool(instance.owed)

    def differs(state: Any) -> bool:
        effects = dict.fromkeys(pending(machine._copy(state)))
        owed = (instance.owed or {}).values()
        wanted = sorted((it.__stored_name__, encode_effect(it)) for it in effects)
        return wanted != sorted((it.effect, bytes(it.data)) for it in owed)

    return schema.UNSURE * _or_else(differs, instance.state, True)


def ended_at(machine: AnyMachine, trace: Trace, instance: Instance | None) -> int | None:
    """None unless it is final, and owes nothing either by the log or by this code. A key that has
    had command ids and no event ends when those are forgotten."""
    if machine.final is None or instance is None or instance.owed:
        return None
    if instance.extra is not None and (instance.fault or instance.extra.stranded):
        return None
    if not instance.version:
        return trace.at + machine._remembers
    final, pending = machine.final, machine.pending

    def ended(state: Any) -> bool:
        try:
            is_final = bool(final(state))
        except Exception as error:
            if machine not in _warned_of:  # Without its message, which may hold the state.
                _warned_of.add(machine)
                kind = type(error).__name__
                log.warning("final of %s raises %s, so such instances are kept", machine.name, kind)
            return False
        return is_final and not (pending and list(pending(state)))

    return trace.at if _or_else(ended, machine._copy(instance.state), False) else None


def had_ended(machine: AnyMachine, trace: Trace, instance: Instance | None, by: int) -> bool:
    return trace.at <= by and (at := ended_at(machine, trace, instance)) is not None and at <= by


def _or_else(function: Callable[[Any], T], state: Any, otherwise: T) -> T:
    """One state that the machine's code fails on must not keep all the others out of the table."""
    try:
        return function(state)
    except Exception:
        return otherwise


def weight_of(state_bytes: int, instance: Instance | None) -> int:
    owed = instance.owed.values() if instance and instance.owed else ()
    return 900 + 4 * state_bytes + sum(900 + 4 * len(it.data) for it in owed)
