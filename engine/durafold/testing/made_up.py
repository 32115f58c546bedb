"""Hypothesis's part in `check`: it makes up commands, and simplifies those of a failure."""

import contextlib
import random

import hypothesis
from hypothesis import strategies as st

from durafold.core.errors import UsageError
from durafold.testing.counterexample import Counterexample
from durafold.testing.histories import Histories
from durafold.testing.model import Commit, Model
from durafold.testing.scripts import failure_of
from durafold.testing.strategies import values_of

_MOST_VALUES = 10_000
_MOST_SIMPLIFYING_RUNS = 400
"""Left alone, Hypothesis shrinks for up to five minutes."""

_Commits = st.SearchStrategy[list[Commit]]


def commits(model: Model, classes: list[type], own: object) -> _Commits:
    """Each value is one command, as a commit for each key that it may go to."""
    if own is None:
        return st.one_of([values_of(cls) for cls in classes]).map(model._expand)
    if not isinstance(own, st.SearchStrategy):
        raise UsageError(
            f"check's commands must be a Hypothesis strategy, not a {type(own).__name__}: "
            "a list belongs in the Model"
        )
    return own.map(model._expand)


def draw(strategy: _Commits, count: int, seed: int) -> list[Commit]:
    drawn: list[Commit] = []

    @hypothesis.seed(seed)
    @_settings(min(count, _MOST_VALUES), hypothesis.Phase.generate)
    @hypothesis.given(strategy)
    def keep(some: list[Commit]) -> None:
        drawn.extend(some)

    if not strategy.is_empty:
        keep()
    return drawn


def simplify(histories: Histories, strategy: _Commits, found: Counterexample) -> Counterexample:
    """Looks for the simplest command that fails in the place of each made-up one."""
    script, runs = histories.script, 0

    def fails_with(some: list[Commit]) -> bool:
        nonlocal found, runs
        for commit in some:
            if (runs := runs + 1) > _MOST_SIMPLIFYING_RUNS:
                break
            line = ("send", (commit, *script[place][1][1:]))
            other = [*script[:place], line, *script[place + 1 :]]
            again = failure_of(histories.model, histories.wishes, other, histories.patience)
            if again is not None:
                if len(repr(commit)) <= len(repr(script[place][1][0])):
                    script[place], found = line, again
                return True
        return False

    search = _settings(100, hypothesis.Phase.generate, hypothesis.Phase.shrink)
    for place in range(len(script)):
        name, arguments = script[place]
        if name == "send" and not isinstance(arguments[0], int):
            # Flaky: the runs were used up, or the machine is not pure. It has failed all the same.
            with contextlib.suppress(hypothesis.errors.NoSuchExample, hypothesis.errors.Flaky):
                hypothesis.find(strategy, fails_with, settings=search, random=random.Random(0))
    return found


def _settings(examples: int, *phases: hypothesis.Phase) -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
