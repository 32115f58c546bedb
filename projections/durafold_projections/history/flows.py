"""Folds a flow whose code was not given. All flows share one state and one `evolve`."""

import functools
from collections.abc import Iterable

import msgspec

from durafold.core.errors import UnreadableEvent
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import Context
from durafold.log.base import StoredTable
from durafold.log.entry import Entry
from durafold.log.fold import decode_event
from durafold.words.flows import PREFIX


@functools.cache
def stand_in(name: str) -> AnyMachine:
    """It can fold a run, and can neither decide for one nor say what one is owed."""
    from durafold.flows import Cancel, FlowState
    from durafold.flows.state import FlowEvent, evolve

    def decide(state: FlowState[object], command: Cancel, ctx: Context) -> list[FlowEvent]:
        return []

    return Machine(name, FlowState, decide, evolve, index=("phase", "stage"))


def stand_in_by_event(entry: Entry) -> AnyMachine | None:
    """None unless that is a flow's event."""
    if not entry.type.startswith(PREFIX):
        return None
    try:
        decode_event(machine := stand_in(entry.machine), entry.seq, entry.type, entry.v, entry.data)
    except UnreadableEvent:
        return None
    return machine


class _Marks(msgspec.Struct):
    """Fields that every run's stored state has."""

    waits: msgspec.Raw
    cancel_requested: bool
    history: msgspec.Raw


def stand_in_by_base(name: str, parts: Iterable[StoredTable]) -> AnyMachine | None:
    """None unless the first state there looks like a run's."""
    first = next((it for part in parts for it in part.instances.values()), None)
    try:
        return stand_in(name) if first and msgspec.json.decode(first.state, type=_Marks) else None
    except (ValueError, RecursionError):
        return None
