"""Tries every order of every move, breadth first, so the first failure found is a shortest one."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from durafold.core.errors import LimitExceeded, UsageError
from durafold.log.reading import Location
from durafold.runtime.front_ends.arguments import check_count, check_seconds
from durafold.testing import runs, stand_ins
from durafold.testing.canonical import Canon, field_names
from durafold.testing.counterexample import Counterexample, Step
from durafold.testing.decisions import judge
from durafold.testing.model import Broken, Commit, Model
from durafold.testing.moves import Move, identity, moves, pauses
from durafold.testing.rollouts import Rollouts
from durafold.testing.situations import Situation, beginning
from durafold.testing.transitions import Transition
from durafold.testing.wishes import Wishes
from durafold.testing.world import Scene


@dataclass(frozen=True)
class Exploration:
    states: int
    """How many distinct states of the machines and the world together were reached."""
    complete: bool
    """Whether that is all there are within the bounds on commands, faults and depth."""
    stuck: int
    """How many of them can never settle."""
    counterexample: Counterexample | None
    transitions: tuple[Transition, ...] = field(repr=False)
    """One example of each distinct thing that a command did to an instance."""


def explore(
    model: Model,
    *,
    commands: int | None = 3,
    faults: int | None = 2,
    pauses: int = 1,
    rollbacks: int = 1,
    depth: int | None = None,
    horizon: float = math.inf,
    max_states: int = 100_000,
    strict: bool = True,
    save_to: Location | None = None,
) -> Exploration:
    """Visit every state within that many user commands, faults and steps; None lifts a bound.

    If the model names no `waits`, up to `pauses` of the faults are time that passes by itself.
    If it has `new` machines, they are rolled back up to `rollbacks` times.
    Times that are more than `horizon` seconds ago count as equal. Raises a shortest
    `Counterexample`, saved within `save_to`, or `LimitExceeded` past `max_states`. With
    `strict=False` it raises neither, and the result tells.

    These count as faults: an attempt that does not arrive, or whose reply is lost or delayed; a
    crash; a timer that fires before an earlier one; one of `waits`; a pause; and an outcome that is
    marked as one. A pause is 1 s or 400 days, and ends before the next timer is due. It finds a
    time that moves when a command is repeated, and an age that passes a limit, at the price of up
    to several times as many states. States that differ only in fresh ids, or by a shift in time,
    count as one.

    In the result, `complete` means complete within the bounds, and `stuck` is how many states can
    never settle.
    """
    __tracebackhide__ = True
    if not isinstance(model, Model):
        raise UsageError(f"explore takes a Model, such as Model([machine]), not {model!r}")
    stand_ins.check_results(model.world, model._every_machine)
    for name, bound in (("commands", commands), ("faults", faults), ("depth", depth)):
        if bound is not None:
            check_count(name, bound)
    check_count("pauses", pauses)
    check_count("max_states", max_states, 1)
    check_count("rollbacks", rollbacks)
    space = Rollouts(model, rollbacks) if model._has_upgrade else _Alone(model)
    canon = Canon(check_seconds("horizon", horizon))
    search = _Search(model, space, canon, commands, faults, pauses)
    result = search.run(math.inf if depth is None else depth, max_states)
    if result.counterexample is not None and (strict or save_to is not None):
        result.counterexample.save(save_to)
    if strict and result.counterexample is not None:
        raise result.counterexample
    if strict and search.endless is not None:
        raise LimitExceeded(search.endless)
    if strict and not result.complete:
        raise LimitExceeded(
            f"there are more than {max_states:,} states, and none of those breaks a rule. "
            f"{search.most_varied()}Lower commands, faults or pauses, or set depth or horizon"
        )
    return result


class _Path(NamedTuple):
    """One way to a state. A state is visited again only by a way that has spent less."""

    state: int
    parent: "_Path | None"
    choice: int
    """Which of the parent's moves led here."""
    depth: int = 0
    commands: int = 0
    faults: int = 0
    pauses: int = 0


class _Alone:
    """What is walked when there is one version of the code. `Rollouts` is for two."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def beginning(self) -> Situation:
        return beginning(self._model)

    def unrest(self, at: Situation, scene: Scene[Any]) -> str | None:
        return self._model._unrest(scene)

    def moves(
        self, at: Situation, scene: Scene[Any], wishes: list[Commit], pausing: bool
    ) -> list[Move]:
        return moves(self._model, at, scene, wishes) + (pauses(at) if pausing else [])

    def identity(self, at: Situation) -> Iterator[object]:
        return identity(self._model, at)


class _Search:
    def __init__(
        self,
        model: Model,
        space: _Alone | Rollouts,
        canon: Canon,
        commands: int | None,
        faults: int | None,
        pauses: int,
    ) -> None:
        self._model = model
        self._space: Any = space
        """A rollout stands in for a situation."""
        self._canon = canon
        self._wishes = Wishes(model)
        self._commands = commands
        self._faults = faults
        self._pauses = 0 if model._waits else pauses
        self._numbers: dict[Hashable, int] = {}
        self._paths: list[list[_Path]] = []
        """By state, shortest first."""
        self._settled: set[int] = set()
        self._expanded: set[int] = set()
        self._fair_sources: dict[int, set[int]] = {}
        self._transitions: dict[Hashable, Transition] = {}
        self._queue: deque[tuple[_Path, Situation]] = deque()
        self._trying = _Path(0, None, 0)
        self.endless: str | None = None
        """Set if the search was ended for a run of a flow that goes on and on."""

    def run(self, depth: float, max_states: int) -> Exploration:
        try:
            self._arrive(self._trying, self._space.beginning())
            while self._queue and len(self._paths) <= max_states:
                path, situation = self._queue[0]
                if depth == math.inf and self._model._has_flows:
                    self.endless = runs.endless(situation.scene(self._model)._states)
                    if self.endless is not None:
                        break
                self._queue.popleft()
                if path.depth < depth:
                    self._expand(path, situation)
        except Broken as broken:
            found = self._counterexample(str(broken), self._trying)
            found.__cause__ = broken.__cause__
            return self._result(False, 0, found)
        stuck = self._stuck()
        return self._result(not self._queue, len(stuck), self._dead_end(stuck) if stuck else None)

    def _result(self, complete: bool, stuck: int, found: Counterexample | None) -> Exploration:
        transitions = tuple(self._transitions.values())
        return Exploration(len(self._paths), complete, stuck, found, transitions)

    def _moves(self, situation: Situation) -> list[Move]:
        scene = situation.scene(self._model)
        return list(self._space.moves(situation, scene, self._wishes.at(scene), self._pauses > 0))

    def _key(self, situation: Situation) -> Hashable:
        return self._canon.key(self._space.identity(situation), situation.now)

    def _expand(self, path: _Path, situation: Situation) -> None:
        self._trying = path
        self._expanded.add(path.state)
        for choice, move in enumerate(self._moves(situation)):
            commands = 0 if self._commands is None else path.commands + move.commands
            faults = 0 if self._faults is None else path.faults + move.faults
            if commands > (self._commands or 0) or faults > (self._faults or 0):
                continue
            if (paused := path.pauses + move.pauses) > self._pauses:
                continue
            self._trying = _Path(-1, path, choice, path.depth + 1, commands, faults, paused)
            if (done := move.make()) is None or done.situation is situation:
                continue
            for key, it in done.transitions:
                shapes = (self._canon.form(part).shape for part in (it.before, it.events, it.after))
                self._transitions.setdefault((it.machine, it.command, *shapes), it)
                judge(it.machine, key, it.after)
            reached = self._arrive(self._trying, done.situation)
            if move.fair:
                self._fair_sources.setdefault(reached, set()).add(path.state)

    def _arrive(self, path: _Path, situation: Situation) -> int:
        model = self._model
        key = self._key(situation)
        state = self._numbers.setdefault(key, len(self._numbers))
        if state == len(self._paths):
            self._paths.append([])
            scene = situation.scene(model)
            for machine in model._every_machine if state == 0 else ():
                judge(machine, "", machine.state())
            model._judge(scene)
            if self._space.unrest(situation, scene) is None:
                self._settled.add(state)
        known = self._paths[state]
        if not any(
            it.commands <= path.commands and it.faults <= path.faults and it.pauses <= path.pauses
            for it in known
        ):
            known.append(path._replace(state=state))
            self._queue.append((known[-1], situation))
        return state

    def _stuck(self) -> list[int]:
        """A state that was cut off by a bound gets the benefit of the doubt."""
        every = range(len(self._paths))
        hopeful = [it for it in every if it in self._settled or it not in self._expanded]
        can_settle = _closure(hopeful, lambda state: self._fair_sources.get(state, ()))
        return [state for state in every if state not in can_settle]

    def _dead_end(self, stuck: list[int]) -> Counterexample:
        """The shortest way to a state that can't settle, and on to where that leads."""
        path = self._paths[stuck[0]][0]
        steps, situation = self._replay(path)
        seen = {self._key(situation)}
        fate = "nothing more can happen"
        while True:
            made = [(move, move.make()) for move in self._moves(situation) if move.fair]
            options = [(move, done) for move, done in made if done is not None]
            for move, done in options:
                key = self._key(done.situation)
                if key in self._numbers and key not in seen:
                    seen.add(key)
                    situation = done.situation
                    steps.append(Step(move.tell(), done.entries, situation.world))
                    break
            else:
                if options:
                    fate = "it only goes round in circles"
                break
        scene = situation.scene(self._model)
        problem = (
            f"{len(stuck):,} of {len(self._paths):,} states can never settle. After step "
            f"{path.depth} it is too late, even if faults stop; in the end {fate}, "
            f"and {self._space.unrest(situation, scene)}"
        )
        return Counterexample(self._model, problem, steps, scene)

    def _replay(self, path: _Path) -> tuple[list[Step], Situation]:
        """Only choices are kept during the search, so the story is played again."""
        choices = []
        while path.parent is not None:
            choices.append(path.choice)
            path = path.parent
        steps, situation = [], self._space.beginning()
        for choice in reversed(choices):
            move = self._moves(situation)[choice]
            try:
                done = move.make()
            except Broken:
                done = None
            situation = done.situation if done else situation
            steps.append(Step(move.tell(), done.entries if done else [], situation.world))
        return steps, situation

    def _counterexample(self, problem: str, path: _Path) -> Counterexample:
        steps, situation = self._replay(path)
        return Counterexample(self._model, problem, steps, situation.scene(self._model))

    def most_varied(self) -> str:
        """Names the field that takes the most values among the states still waiting."""
        values: dict[str, set[Hashable]] = {}
        for path in self._paths[:: max(1, len(self._paths) // 50)]:
            situation = self._replay(path[0])[1]
            for title, value in _fields(situation):
                values.setdefault(title, set()).add(self._canon.key([value], situation.now))
        title = max(values, key=lambda it: len(values[it]))
        return f"What varies most is {title}. "


def _fields(situation: Situation) -> Iterator[tuple[str, Any]]:
    wholes = [(name[0], it.state) for name, it in situation.instances.items()]
    for title, whole in (*wholes, ("the world", situation.world)):
        if names := field_names(whole):
            yield from ((f"{name} of {title}", getattr(whole, name)) for name in names)
        else:
            yield title, whole


def _closure(start: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(start)
    stack = list(found)
    while stack:
        for state in neighbours(stack.pop()):
            if state not in found:
                found.add(state)
                stack.append(state)
    return found
