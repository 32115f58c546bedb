"""What users may send to a model's machines."""

import contextlib
import random
from typing import Any

from durafold.core.errors import DefinitionError
from durafold.core.machine import AnyMachine
from durafold.core.values import Command
from durafold.flows.flow import Flow
from durafold.flows.state import Start
from durafold.testing import runs
from durafold.testing.model import Broken, Commit, Model, is_function, raised
from durafold.testing.moves import moves
from durafold.testing.situations import beginning
from durafold.testing.world import Scene

_TRIAL_WALKS = 60
_TRIAL_STEPS = 25


class Wishes:
    def __init__(self, model: Model) -> None:
        if model._wishes is None:
            keyed = [it for it in model._every_machine if isinstance(it, Flow) and model._keys[it]]
            of_flows = [*model._starts, *runs.wishes(keyed, model._starts)]
            left = _left_by_every_version(model, of_flows)
            model._wishes = list(dict.fromkeys([*of_flows, *left]))
        self._model = model
        self._functions = [wish for wish in model._wishes if is_function(wish)]
        self._fixed = [
            sends
            for wish in model._wishes
            if not is_function(wish)
            for sends in model._expand(wish)
        ]
        self.starts = [
            place
            for place, sends in enumerate(self._fixed)
            if any(isinstance(it.command, Start) for it in sends)
        ]
        """Which of those that `at` gives start a flow."""
        self.classes: list[type] = [wish for wish in model._wishes if isinstance(wish, type)]
        """Those whose fields are made up."""

    def at(self, scene: Scene[Any]) -> list[Commit]:
        found = list(self._fixed)
        for function in self._functions:
            try:
                wishes = list(function(scene))
            except Exception as error:
                raise raised(function, error) from error
            found += [sends for wish in wishes for sends in self._model._expand(wish)]
        return found


def _left_by_every_version(model: Model, of_flows: list[Any]) -> list[type[Command]]:
    """Of two classes with one name the newer, whose values old code gets as far as it can."""
    left = [_left_to_users(version, of_flows) for version in model._versions]
    sent = {
        cls.__stored_name__
        for version, some in zip(model._versions, left, strict=True)
        for machine in version.machines
        for cls in machine.commands
        if model._has_upgrade and cls not in some and _takes_any(model, machine)
    }
    newer = {cls.__stored_name__ for some in left[1:] for cls in some}
    classes = [cls for cls in left[0] if cls.__stored_name__ not in newer]
    return [cls for some in (classes, *left[1:]) for cls in some if cls.__stored_name__ not in sent]


def _takes_any(model: Model, machine: AnyMachine) -> bool:
    """Whether any of its commands may be a user's. Of a flow's, it is known which are."""
    return bool(model._keys[machine]) and not isinstance(machine, Flow)


def _left_to_users(model: Model, of_flows: list[Any]) -> list[type[Command]]:
    """No annotation tells what a timer or a world sends, so watch them in some random walks."""
    left = {cls: None for it in model.machines if _takes_any(model, it) for cls in it.commands}
    if of_flows and not left:
        return []
    known = [sends for it in of_flows for sends in map(model._adapt, model._expand(it)) if sends]
    offers: dict[type[Command], list[Commit]] = {}
    for cls in left:
        with contextlib.suppress(DefinitionError):  # It matters only if it is left to users.
            offers[cls] = list(filter(None, map(model._adapt, model._expand(cls))))
    chance = random.Random(0)
    for _ in range(_TRIAL_WALKS):
        at = beginning(model)
        with contextlib.suppress(Broken):  # Perhaps only by a command that no user would send.
            for _ in range(_TRIAL_STEPS):
                wishes = [chance.choice(offers[cls]) for cls in left if cls in offers]
                possible = moves(model, at, at.scene(model), [*wishes, *known])
                for move in possible:
                    for send in move.sends:
                        left.pop(type(send.command), None)
                fair = [move for move in possible if move.fair]
                pool = fair if fair and chance.random() < 0.5 else possible
                if pool and (done := (move := chance.choice(pool)).make()) is not None:
                    at = done.situation
                    for _, it in () if move.commands else done.transitions:  # From `on_failure`.
                        for cls in it.machine.commands:
                            if cls.__stored_name__ == it.command:
                                left.pop(cls, None)
    if not (left or of_flows or model.world._changes):
        raise DefinitionError(
            "every command is also sent by a handler or a timer, or has no key to go to: "
            "list those that users send in the Model's commands"
        )
    return list(left)
