"""The checker's rules as a Hypothesis state machine, which finds a failure and shrinks it."""

import functools
import queue
import random
import sys
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from durafold.core.errors import DefinitionError, UsageError
from durafold.testing.counterexample import Counterexample
from durafold.testing.model import Commit, Model
from durafold.testing.rules import rules_for, weights
from durafold.testing.scripts import TIGHT, Line, play, shorten
from durafold.testing.settling import settle
from durafold.testing.simulation import Simulation, run_simulation
from durafold.testing.strategies import values_of
from durafold.testing.wishes import Wishes

_Work = Callable[[Simulation], Awaitable[Any]]

_MOST_SHRINKING_STEPS = 3000
"""Left alone, Hypothesis shrinks for up to five minutes. `shorten` does the rest in seconds."""

_STEPS_PER_START = 10
"""What starting and ending a history costs."""

_ONE_TIGHT_IN = 4


class _Enough(BaseException):
    """Ends the search. Hypothesis would take an Exception for one more failure to shrink."""


@functools.cache
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


class _Stage:
    """Runs a simulation in a thread of its own, which stands still between Hypothesis's steps."""

    def __init__(self, model: Model, tight: bool) -> None:
        self.ended = False
        self._orders: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[Any] | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(model, tight), daemon=True)
        self._thread.start()
        self.simulation: Simulation = self._answer()

    def _run(self, model: Model, tight: bool) -> None:
        async def obey(simulation: Simulation) -> None:
            self._answers.put((simulation,))
            while (work := self._orders.get()) is not None:
                self._answers.put((await work(simulation),))

        try:
            run_simulation(model, obey, tight)
        except BaseException as error:
            self._answers.put(error)

    def _answer(self) -> Any:
        answer = self._answers.get()
        if isinstance(answer, BaseException):
            self.close()
            raise answer
        return answer[0]

    def do(self, work: _Work) -> Any:
        self._orders.put(work)
        return self._answer()

    def close(self) -> None:
        self.ended = True
        self._orders.put(None)
        self._thread.join()


def run_hypothesis(
    model: Model,
    wishes: Wishes,
    strategy: Any,
    histories: int,
    steps: int,
    seed: int,
    patience: int,
    played: Counter[str],
) -> int:
    """Returns how many histories were played to their end."""
    if strategy is not None and not isinstance(strategy, st.SearchStrategy):
        raise UsageError(
            f"check's commands must be a Hypothesis strategy, not a {type(strategy).__name__}: "
            "a list belongs in the Model"
        )
    finished = shrinking = 0
    latest: tuple[list[Line], Counterexample] | None = None

    class History(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            spend(_STEPS_PER_START)
            self.chance = random.Random(seed)
            self.script: list[Line] = []

        @functools.cached_property
        def stage(self) -> _Stage:
            return _Stage(model, TIGHT in self.script)

        # One Hypothesis rule for all of ours. Given each by itself, Hypothesis turns off half of
        # them in a history and weighs the rest evenly, and under 1% of steps run an effect.
        @stateful.rule(number=_below(1 << 14), data=st.data())
        def step(self, number: int, data: st.DataObject) -> None:
            spend(1)
            # Most of Hypothesis's examples are an earlier one with a draw changed. Each draw stirs
            # all later choices, so that such a history is a new one from there on.
            self.chance.seed(self.chance.getrandbits(64) + number)
            if not self.script and number % _ONE_TIGHT_IN == 1:
                self.script.append(TIGHT)
            offered = weights(self.stage.simulation, calm)
            name = self.chance.choices(list(offered), list(offered.values()))[0]
            arguments: list[Any] = list(map(self.chance.randrange, rules_for(model)[name].choices))
            if name == "send" and (made := make_up(data)):
                arguments[0] = made[arguments[0] % len(made)]
            played[name] += 1
            self.script.append((name, tuple(arguments)))
            self.do(lambda simulation: play(simulation, wishes, self.script[-1]))

        def do(self, work: _Work) -> None:
            nonlocal latest
            try:
                self.stage.do(work)
            except Counterexample as found:
                latest = self.script, found
                raise
            except DefinitionError as mistake:
                raise _Enough from mistake

        def teardown(self) -> None:
            nonlocal finished
            try:
                if not self.stage.ended and sys.exc_info()[1] is handled_outside:
                    self.do(lambda simulation: settle(simulation, patience))
                    finished += 1
            finally:
                self.stage.close()

    def spend(cost: int) -> None:
        nonlocal shrinking
        shrinking += 0 if latest is None else cost
        if shrinking > _MOST_SHRINKING_STEPS:
            raise _Enough

    def make_up(data: st.DataObject) -> list[Commit]:
        """Nothing, to send one of those that the explorer would."""
        if strategy is not None:
            return model._expand(data.draw(strategy))
        if wishes.classes and data.draw(_below(2)) == 1:
            cls = wishes.classes[data.draw(_below(len(wishes.classes)))]
            return model._expand(data.draw(values_of(cls)))
        return []

    handled_outside = sys.exc_info()[1]
    settings = hypothesis.settings(
        stateful_step_count=steps,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    try:
        for calm, count in ((True, histories // 2), (False, histories - histories // 2)):
            if count:
                share = hypothesis.settings(settings, max_examples=count)
                seeded = hypothesis.seed(2 * seed + calm)(History)
                stateful.run_state_machine_as_test(seeded, settings=share)
    except _Enough as enough:
        if enough.__cause__ is not None:
            raise enough.__cause__ from None
    except (Counterexample, hypothesis.errors.Flaky):
        # A machine that is not pure may fail once and never again. It has failed all the same.
        if latest is None:
            raise
    if latest is None:
        return finished
    script, found = latest
    found.__notes__ = []  # Hypothesis lists its own draws there, and the story says it better.
    # Hypothesis keeps needless steps, since leaving one out changes which rules later ones play.
    raise shorten(model, wishes, script, patience, found)
