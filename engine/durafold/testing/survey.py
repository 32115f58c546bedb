"""Explores one instance of a machine without a world, to learn its shape.

`explore` needs to be told what the world may answer, and proves something. A survey sends whatever
`guesses` offers and proves nothing, but every transition that it returns is one that `decide` and
`evolve` really made. With no bound on commands there is no end to the states, so it takes the least
familiar first, and stops when it has long learned nothing. The result is the same in every run.
"""

import enum
import heapq
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.core.values import Command, Context, Effect, Event, Timer, in_seconds
from durafold.testing.canonical import EPOCH, ID, field_names, is_time, simulated_id
from durafold.testing.guesses import Clues, guesses
from durafold.testing.transitions import Transition

Examples = Callable[[Any], Iterable[Command]]
"""Gives commands to send in a state, and a class that it has given is no longer guessed at."""

PATIENCE = 6_000
"""It stops after this many decisions in a row that showed no new transition."""
MOST_DECISIONS = 200_000

_MUCH_LATER = 30 * 86400.0
_MOST_TEXTS = 12
_LARGEST_COUNT = 20
_DEEPEST = 8


class _Place(NamedTuple):
    state: Any
    stage: Hashable
    effects: list[Effect]
    now: float
    ids: int


class _Context(Context):
    """Notices whether `decide` looked at the time."""

    __slots__ = ("_now", "ids", "timed")

    def __init__(self, now: float, ids: int) -> None:
        self.key = "a"
        self._now = now
        self.ids = ids
        self.timed = False

    @property
    def now(self) -> float:  # type: ignore[override]
        self.timed = True
        return self._now

    def new_id(self) -> str:
        self.ids += 1
        return simulated_id(self.ids)


def survey(
    machine: AnyMachine,
    stage: Callable[[Any], Hashable],
    examples: Examples = lambda state: (),
    tick: Callable[[int], object] = lambda decisions: None,
) -> list[Transition]:
    """One transition for each way between two stages."""
    return _Survey(machine, stage, examples).run(tick)


def _blanks(command: Command) -> int:
    return sum(getattr(command, name) == "" for name in command.__struct_fields__)


class _Survey:
    def __init__(
        self, machine: AnyMachine, stage: Callable[[Any], Hashable], examples: Examples
    ) -> None:
        self._machine = machine
        self._stage = stage
        self._examples = examples
        self._given: set[type] = set()
        self._found: dict[Hashable, Transition] = {}
        self._queue: list[tuple[int, int, _Place]] = []
        self._order = itertools.count()
        self._met: set[str] = set()
        self._traits: dict[Hashable, set[Hashable]] = {}
        self._texts: dict[str, set[str]] = {}
        self._decisions = 0
        self._last_news = 0

    def run(self, tick: Callable[[int], object]) -> list[Transition]:
        initial = self._machine.state()
        self._arrive(_Place(initial, self._stage(initial), [], float(EPOCH), 0))
        while self._queue and self._decisions < min(self._last_news + PATIENCE, MOST_DECISIONS):
            self._expand(heapq.heappop(self._queue)[2])
            tick(self._decisions)
        return list(self._found.values())

    def _expand(self, place: _Place) -> None:
        for timer in place.effects:
            if isinstance(timer, Timer):
                self._send(place, timer.command, max(place.now, timer.at))
        clues = Clues([*place.effects, place.state], place.now)
        examples = list(self._examples(place.state))
        self._given.update(map(type, examples))
        for command in examples:
            self._send(place, command, place.now)
        for cls in self._machine.commands:
            if cls not in self._given:
                self._guess(place, guesses(cls, clues))

    def _guess(self, place: _Place, commands: list[Command]) -> None:
        """An empty text is seldom meant, so it counts only where it leads to other events."""
        outcomes: set[Hashable] = set()
        for _, some in itertools.groupby(sorted(commands, key=_blanks), _blanks):
            outcomes |= {self._send(place, command, place.now, outcomes) for command in some}

    def _send(
        self, place: _Place, command: Command, now: float, unless: Container[Hashable] = ()
    ) -> Hashable:
        """Returns the types of the events."""
        ctx = _Context(now, place.ids)
        events = self._decide(place, command, ctx)
        if (outcome := tuple(map(type, events))) in unless:
            return outcome
        self._follow(place, command, events, ctx)
        if ctx.timed:
            ctx = _Context(now + _MUCH_LATER, place.ids)
            late = self._decide(place, command, ctx)
            if tuple(map(type, late)) != outcome:
                self._follow(place, command, late, ctx)
        return outcome

    def _decide(self, place: _Place, command: Command, ctx: _Context) -> tuple[Event, ...]:
        self._decisions += 1
        try:
            return tuple(self._machine.decide(self._machine._copy(place.state), command, ctx))
        except Exception:  # A refusal, or a command that nobody would send.
            return ()

    def _follow(
        self, place: _Place, command: Command, events: tuple[Event, ...], ctx: _Context
    ) -> None:
        if not events:
            return
        machine = self._machine
        try:
            state = machine._copy(place.state)
            for event in events:
                state = machine.evolve(state, event)
            given = machine.pending(machine._copy(state)) if machine.pending else []
            effects = list(map(in_seconds, given))
        except Exception:  # The engine would not commit this either.
            return
        if type(state) is not machine.state or broken_invariant(machine, state) is not None:
            return
        stage = self._stage(state)
        way = (place.stage, *map(type, events), stage, *map(type, effects))
        if way not in self._found:
            name = command.__stored_name__
            self._found[way] = Transition(machine, place.state, name, events, state)
            self._last_news = self._decisions
        self._arrive(_Place(state, stage, effects, ctx.now, ctx.ids))

    def _arrive(self, place: _Place) -> None:
        """A state is as strange as the strangest thing in it, for its stage and its effects."""
        if (text := repr(place.state)) in self._met:
            return
        self._met.add(text)
        setting = (place.stage, *map(type, place.effects))
        known = self._traits.setdefault(setting, set())
        new = set(self._describe("", place.state, 0)) - known
        if not known:
            rank = 0
        elif any(type(value) is not int for _, value in new):
            rank = 1
        else:
            rank = 2 if new else 3
        known.update(new, [setting])
        heapq.heappush(self._queue, (rank, next(self._order), place))

    def _describe(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Hashable]]:
        """What a rule is likely to ask about a value. A count is given as an int."""
        if value is None or isinstance(value, (bool, enum.Enum)):
            yield path, str(value)
        elif isinstance(value, str):
            texts = self._texts.setdefault(path, set())
            if len(texts) < _MOST_TEXTS and not ID.search(value):
                texts.add(value)
            yield path, value if value in texts else "some text"
        elif isinstance(value, (int, float)):
            yield path, "a time" if is_time(value) else str(value > 0)
            if isinstance(value, int) and abs(value) <= _LARGEST_COUNT:
                yield path, int(value)
        elif depth > _DEEPEST:
            return
        elif (names := field_names(value)) is not None:
            for name in names:
                yield from self._describe(f"{path}.{name}", getattr(value, name), depth + 1)
        elif isinstance(value, (tuple, list, set, frozenset, Mapping)):
            yield path, str(min(len(value), 2))
            yield path, min(len(value), _LARGEST_COUNT)
            items = value.values() if isinstance(value, Mapping) else value
            for item in sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items:
                yield from self._describe(f"{path}[]", item, depth + 1)
        else:
            yield path, type(value).__name__
