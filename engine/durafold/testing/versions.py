"""Lets one world, and one list of commands, serve two versions of the machines."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from durafold.core import annotations
from durafold.core.errors import DefinitionError
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import Command, Effect, Timer
from durafold.log.revisions import Lineage
from durafold.testing.likeness import carry, namesake


def upgraded(old: Sequence[AnyMachine], new: Iterable[AnyMachine]) -> tuple[AnyMachine, ...]:
    """All the machines of the new code: each takes the place of the one with its name."""
    given = list(dict.fromkeys(new)) if isinstance(new, Iterable) else None
    if not given or not all(isinstance(it, Machine) for it in given):
        raise DefinitionError("a Model's new must be a list of the machines that have changed")
    names = {it.name for it in given}
    return (*(it for it in old if it.name not in names), *given)


def lineage_of(*versions: Sequence[AnyMachine]) -> Lineage:
    """Of a log that these versions have opened, in this order."""
    lineage = Lineage()
    for machines in versions:
        added = [lineage.next(it, 0) for it in machines if not lineage.has(it)]
        lineage.learn([*lineage.revisions, *added])
    return lineage


def command_for(machine: AnyMachine, command: Command) -> Command | None:
    """The same command in that machine's class for it, if it has one."""
    cls = namesake(command, machine.commands)
    return None if cls is None else carry(command, cls)


def handlers_for(machines: Sequence[AnyMachine], handlers: Sequence[Handler]) -> list[Handler]:
    """A handler serves its own classes, and any with their names that have no handler."""
    found: list[Handler] = []
    for machine in machines:
        for cls in (it for it in machine.effects if it is not Timer):
            serving = [it for it in handlers if cls in it._effects]
            serving = serving or [it for it in handlers if namesake(cls, it._effects)][:1]
            if not any(cls in it._effects for it in found):
                found += [_narrowed(it, cls, machine) for it in serving]
    return found


def check_each_serves(handlers: Sequence[Handler], machines: Sequence[AnyMachine]) -> None:
    effects = [cls for machine in machines for cls in machine.effects]
    for handler in handlers:
        if not any(namesake(cls, effects) for cls in handler._effects):
            raise DefinitionError(
                f"handler {annotations.title(handler.function)} serves "
                f"{handler._effects[0].__name__}, which neither the old code nor the new has"
            )


def _narrowed(handler: Handler, cls: type[Effect], machine: AnyMachine) -> Handler:
    own = cls if cls in handler._effects else namesake(cls, handler._effects)
    assert own is not None

    def serve(effect: Effect, attempt: Any, scene: Any) -> Any:
        return handler.function(carry(effect, own) or effect, attempt, scene)

    def report(on_failure: Callable[[Any, str], Command], effect: Effect, text: str) -> Command:
        command = on_failure(carry(effect, own) or effect, text)
        return (isinstance(command, Command) and command_for(machine, command)) or command

    serve.__name__ = annotations.title(handler.function)
    serve.__annotations__["effect"] = cls
    on_failure = handler.on_failure and functools.partial(report, handler.on_failure)
    return dataclasses.replace(handler, function=serve, on_failure=on_failure)
