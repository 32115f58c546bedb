"""What recent commands with a `command_id` led to."""

import contextlib
from collections import OrderedDict, deque
from typing import Any

import msgspec
from msgspec import Raw, Struct

from durafold.core import limits, notices
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry

_WEIGH_EVERY = 16


class Outcome(Struct, array_like=True):
    """Of one command."""

    part: int
    events: list[tuple[int, str, int, Raw]]
    """The `seq`, stored name, version and fields of each."""
    state: Any
    """None once it has been let go."""
    version: int


class Remembered(Struct, array_like=True):
    commit: int
    outcomes: list[Outcome]


class Receipts(OrderedDict[tuple[str, str], Remembered]):
    """By key and command id, oldest first.

    A state for each id would make a growing state cost its square, so past a budget the oldest
    states are let go, and their ids stay. Encoding every state to weigh it would slow replay, so
    the weights are a sample.
    """

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self._with_state: deque[tuple[Remembered, int]] = deque()
        self._bytes = self._weight = self._added = 0

    def add(self, machine: AnyMachine, entry: Entry, state: Any, version: int) -> None:
        name, commit = (entry.key, entry.command_id), entry.commit or entry.seq
        remembered = self.get(name)
        if remembered is None or remembered.commit != commit:
            if self._added % _WEIGH_EVERY == 0:
                with contextlib.suppress(Exception):  # Snapshots report such a state.
                    self._weight = len(msgspec.json.encode(state))
            self._added += 1
            remembered = Remembered(commit, [])
            self.keep(name, remembered, self._weight, machine.command_window)
        if not remembered.outcomes or remembered.outcomes[-1].part != entry.part:
            remembered.outcomes.append(Outcome(entry.part, [], None, 0))
        outcome = remembered.outcomes[-1]
        outcome.state, outcome.version = None if state is None else machine._copy(state), version
        if not entry.type.startswith(notices.PREFIX):
            outcome.events.append((entry.seq, entry.type, entry.v, entry.data.copy()))

    def keep(self, name: tuple[str, str], remembered: Remembered, weight: int, window: int) -> None:
        self.pop(name, None)
        self[name] = remembered
        if len(self) > window:
            self.popitem(last=False)
        held, room = self._with_state, limits.REMEMBERED_STATE_BYTES - weight
        while held and (len(held) >= window or self._bytes > room):
            oldest, its_weight = held.popleft()
            self._bytes -= its_weight
            for outcome in oldest.outcomes:
                outcome.state = None
        held.append((remembered, weight))
        self._bytes += weight
