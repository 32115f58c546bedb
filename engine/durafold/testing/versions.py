"""Lets one world, and one list of commands, serve two versions of the machines."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from durafold.core import annotations
from durafold.core.errors import DefinitionError
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import Send
from durafold.core.reactions import Answer, Reaction, Reader
from durafold.core.values import BUILT_IN, Command, Effect, State
from durafold.log.revisions import Lineage
from durafold.testing.likeness import carry, namesake
from durafold.testing.requests import ReadAndSend

S = TypeVar("S", bound=State)
Named = Mapping[str, AnyMachine]


def read_new(new: Iterable[Any]) -> list[AnyMachine]:
    given = list(dict.fromkeys(new)) if isinstance(new, Iterable) else None
    if not given or not all(isinstance(it, Machine) for it in given):
        raise DefinitionError("a Model's new must be a list of the machines that have changed")
    return given


def upgraded(old: Sequence[AnyMachine], new: Sequence[AnyMachine]) -> tuple[AnyMachine, ...]:
    """All the machines of the new code: each takes the place of the one with its name."""
    names = {it.name for it in new}
    return (*(it for it in old if it.name not in names), *new)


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
        for cls in (it for it in machine.effects if it not in BUILT_IN):
            serving = [it for it in handlers if cls in it._effects]
            serving = serving or [it for it in handlers if namesake(cls, it._effects)][:1]
            if not any(cls in it._effects for it in found):
                found += [_narrowed(it, cls, machine) for it in serving]
    return found


def reactions_for(
    machines: Named, reactions: Sequence[Reaction], is_new: bool
) -> tuple[Reaction, ...]:
    """As for handlers. Of two that serve one class, old code has the first and new the last."""
    found = []
    for cls in dict.fromkeys(it for machine in machines.values() for it in machine.effects):
        serving = [it for it in reactions if cls in it._effects]
        if serving := serving or [it for it in reactions if namesake(cls, it._effects)]:
            found.append(_reacting(serving[-1 if is_new else 0], cls, machines))
    return tuple(found)


def _reacting(reaction: Reaction, cls: type[Effect], machines: Named) -> Reaction:
    own = cls if cls in reaction._effects else namesake(cls, reaction._effects)
    assert own is not None

    def react(effect: Effect, reader: Reader) -> Answer:
        answer = reaction.function(carry(effect, own) or effect, _Reader(reader, machines))
        return _answer_for(machines, reader, answer)

    react.__name__ = annotations.title(reaction.function)
    react.__annotations__["effect"] = cls
    return dataclasses.replace(reaction, function=react)


def request_for(machines: Named, request: ReadAndSend) -> ReadAndSend | None:
    def choose(reader: Reader) -> Answer:
        return _answer_for(machines, reader, request.function(_Reader(reader, machines)))

    choose.__name__ = annotations.title(request.function)
    machine = machines.get(request.machine.name)
    return None if machine is None else ReadAndSend(machine, request.key, choose)


class _Reader(Reader):
    """Whichever version of a machine is named, it gives the states that the running one has."""

    def __init__(self, real: Reader, machines: Named) -> None:
        super().__init__(real.machine, real.key)
        self._real, self._machines = real, machines

    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        return self._real.get(self._machines.get(machine.name, machine), key)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        return self._real.states(self._machines.get(machine.name, machine))


def _answer_for(machines: Named, reader: Reader, answer: Answer) -> Answer:
    """What can't be carried over is left for the engine to refuse."""

    def adapted(send: Send) -> Send:
        machine = machines.get(send.machine.name, send.machine)
        command = command_for(machine, send.command) or send.command
        return Send(machine, send.key, command, send.expected_version)

    if isinstance(answer, Command):
        return command_for(machines[reader.machine], answer) or answer
    if isinstance(answer, (list, tuple)):
        return [adapted(it) if isinstance(it, Send) else it for it in answer]
    return answer


def check_each_serves(
    handlers: Sequence[Handler | Reaction], machines: Sequence[AnyMachine]
) -> None:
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

    def report(hook: Callable[..., Command], effect: Effect, *failure: object) -> Command:
        command = hook(carry(effect, own) or effect, *failure)
        return (isinstance(command, Command) and command_for(machine, command)) or command

    serve.__name__ = annotations.title(handler.function)
    serve.__annotations__["effect"] = cls
    on_failure = handler.on_failure and functools.partial(report, handler.on_failure)
    on_give_up = handler.on_give_up and functools.partial(report, handler.on_give_up)
    return dataclasses.replace(
        handler, function=serve, on_failure=on_failure, on_give_up=on_give_up
    )
