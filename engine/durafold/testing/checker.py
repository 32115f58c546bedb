"""Runs the real engine through random histories of crashes, on a simulated disk and clock.

After every step:

- The invariants hold, and each engine's states, its table, `get` and `find` agree with a replay.
- Whatever anybody has seen would outlive a power cut, and never changes.
- Nothing that was refused is in the log, and no remembered `command_id` is decided twice.
- No effect starts before its commit is durable, runs twice at once, or changes its key.
  `attempt.uncertain` and `attempt.number` are truthful. No late result is accepted, and no timer
  fires early.
- A handler that keeps killing its process is parked, and the effects beside it are not.
- No file, nor one that a power cut could bring back, has anything of an erased instance.

Some engines have room for only two instances, so that they evict and page. A queue of effects is
cut only if several keys share a shard, as `a`, `j` and `s` do. Of damage to the table, that which
leaves a page valid and changes no row, such as a flipped bit in an index, is not played.

The clock runs for 100 years. A history that is left with a later timer ends without having to
settle.
"""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import trio

from durafold.core.errors import UsageError
from durafold.log.reading import Location
from durafold.runtime.front_ends.arguments import check_count
from durafold.testing import stand_ins
from durafold.testing.counterexample import Counterexample
from durafold.testing.histories import Histories
from durafold.testing.model import Model
from durafold.testing.wishes import Wishes

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_STEPS_FOR_A_VALUE = 10


@dataclass(frozen=True)
class Checked:
    histories: int
    """How many were played to their end."""
    steps: Mapping[str, int]
    """How often each rule was played."""


def check(
    model: Model,
    *,
    histories: int = 100,
    steps: int = 30,
    seed: int = 0,
    patience: int = 300,
    commands: "SearchStrategy[Any] | None" = None,
    save_to: Location | None = None,
) -> Checked:
    """Play random histories, with commands that Hypothesis makes up.

    Raises a shrunk `Counterexample`, saved within `save_to`.
    After `steps` steps faults stop, and the model must settle within `patience` more. `commands`
    is a strategy to use in place of the model's commands: it gives commands, or `Send`s.

    The first half of the histories are calm, with one engine on a sound disk, so that a machine
    gets far. Shrinking is bounded, so a counterexample is short but not always a shortest one. The
    result counts how often each rule was played.
    """
    __tracebackhide__ = True
    _check_arguments(model, histories, steps, seed, patience)
    if importlib.util.find_spec("hypothesis") is None:
        raise UsageError(
            "check needs Hypothesis: pip install 'durafold[testing]'. "
            "given, explore and simulate work without it"
        )
    from durafold.testing import made_up

    wishes = Wishes(model) if commands is None else Wishes(Model(model.machines, commands=()))
    strategy = made_up.commits(model, wishes.classes, commands)
    drawn = made_up.draw(strategy, histories * steps // _STEPS_FOR_A_VALUE + 20, seed)
    driver = Histories(model, wishes, steps, patience, drawn, 0.5 if commands is None else 1.0)
    try:
        for number in range(histories):
            driver.play(seed * histories + number, calm=number < histories // 2)
    except Counterexample as found:
        simplest = made_up.simplify(driver, strategy, found)
        raise _saved(simplest, save_to) from simplest.__cause__
    return Checked(histories, dict(driver.played))


def simulate(
    model: Model,
    *,
    histories: int = 100,
    steps: int = 30,
    seed: int = 0,
    patience: int = 300,
    save_to: Location | None = None,
) -> Checked:
    """The rules and checks of `check`, played from the seeds `seed`, `seed + 1` and so on.

    It needs no Hypothesis, and so makes up commands only from the explorer's samples.
    """
    __tracebackhide__ = True
    _check_arguments(model, histories, steps, seed, patience)
    driver = Histories(model, Wishes(model), steps, patience)
    for its_seed in range(seed, seed + histories):
        try:
            driver.play(its_seed)
        except Counterexample as found:
            again = f"simulate(model, seed={its_seed}, histories=1, steps={steps})"
            found.add_note(f"\n  To see it again: {again}")
            raise _saved(found, save_to) from found.__cause__
    return Checked(histories, dict(driver.played))


def _check_arguments(model: Model, histories: int, steps: int, seed: int, patience: int) -> None:
    if not isinstance(model, Model):
        raise UsageError(f"expected a Model, such as Model([machine]), not {model!r}")
    stand_ins.check_results(model.world, model._every_machine)
    if trio.lowlevel.in_trio_run():
        raise UsageError("the checker runs trio itself: call it from a plain function")
    check_count("histories", histories, 1)
    check_count("steps", steps, 1)
    check_count("seed", seed)
    check_count("patience", patience)


def _saved(found: Counterexample, folder: Location | None) -> Counterexample:
    found.save(folder)
    return found.with_traceback(None)  # The checker's own frames would only bury the story.
