"""Reads entries back as what each call of `decide` did, and judges it by its machine's rules."""

from collections.abc import Iterator
from typing import Any

from durafold.core import notices
from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.fold import decode_event
from durafold.log.instances import Fault
from durafold.testing import phrases
from durafold.testing.likeness import is_plainly_readable, namesake
from durafold.testing.model import Broken, Model
from durafold.testing.transitions import Transition


def by_decision(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Each of the engine's own notices comes by itself."""
    start = 0
    for stop, entry in enumerate(entries, 1):
        following = entries[stop] if stop < len(entries) else None
        if (
            not (following and following.continues(entry))
            or is_notice(following)
            or is_notice(entry)
        ):
            yield entries[start:stop]
            start = stop


def is_notice(entry: Entry) -> bool:
    return entry.type.startswith(notices.PREFIX)


def transition(machine: AnyMachine, before: Any, decision: list[Entry]) -> Transition:
    """Folds the stored events without the engine's help."""
    events = tuple(decode_event(machine, it.seq, it.type, it.v, it.data) for it in decision)
    state = machine._copy(before)
    for event in events:
        try:
            state = machine.evolve(state, event)
        except Exception as error:
            raise Broken(f"evolve of {machine.name} fails on replay: {error!r}") from error
    return Transition(machine, before, decision[0].command, events, state)


def check_reading(reader: Model, author: Model, decision: list[Entry], fault: Fault) -> None:
    """Only old code may be unable to follow a decision, and only for a reason."""
    name = (decision[0].machine, decision[0].key)
    if reader._is_new or reader is author:
        raise Broken(f"{reader._title} strands {phrases.instance(name)}: {fault.problem}")
    machine, classes = author._named[name[0]], reader._named[name[0]].events
    events = [decode_event(machine, it.seq, it.type, it.v, it.data) for it in decision]
    if fault.reason == "unreadable" and all(
        is_plainly_readable(it, namesake(it, classes)) for it in events
    ):
        raise Broken(
            f"old code strands {phrases.instance(name)}, though it has room for all that "
            f"{', '.join(map(repr, events))} says: {fault.problem}"
        )


def judge(machine: AnyMachine, key: str, state: Any) -> None:
    if (broken := broken_invariant(machine, state)) is not None:
        raise Broken(f"{machine.name} {key!r} breaks invariant {broken}")


def impure(machine: AnyMachine, key: str, one: Any, other: Any) -> Broken:
    return Broken(
        f"the same events of {machine.name} {key!r} gave {one!r} and then {other!r}: "
        "evolve must depend on nothing but the state and the event"
    )
