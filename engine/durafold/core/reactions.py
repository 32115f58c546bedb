"""Pure functions of several instances' states, whose reads are checked when they commit."""

import abc
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from durafold.core import annotations
from durafold.core.errors import DefinitionError
from durafold.core.handlers import Retry
from durafold.core.machine import Machine
from durafold.core.messages import Send
from durafold.core.values import BUILT_IN, Command, Effect, State

S = TypeVar("S", bound=State)

Answer = Command | Sequence[Send] | None
"""A command for the function's own instance, commands for any, or None."""


class Reader(abc.ABC):
    """The states of one moment, for a reaction or `read_and_send`. It notes what is read."""

    def __init__(self, machine: str, key: str) -> None:
        self.machine = machine
        """The name of the machine of the function's own instance."""
        self.key = key
        """The key of that instance."""

    @abc.abstractmethod
    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        """The instance's state; None if there is none."""

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        """The instance's state; the initial one if there is none."""
        found = self.get(machine, key)
        return machine.state() if found is None else found

    @abc.abstractmethod
    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        """Every instance's state, by key. Any change to that machine then counts."""


@dataclass(frozen=True)
class Reaction:
    """A pure function of `(effect, reader)`, which goes among the `handlers`.

    It serves the effects that its first annotation names. It returns a command or a list of `Send`
    that ends the effect, or None for "not yet", and is then called again when anything that it
    read has changed. `retry` is for when it raises, or its commands are refused.

    It may take the place of a handler that only waits, while those effects are in flight. On
    PostgreSQL a call may see outdated states, and is then repeated.
    """

    function: Callable[[Any, Reader], Answer]
    _: KW_ONLY
    retry: Retry = field(default_factory=Retry)
    _effects: tuple[type[Effect], ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        role = f"reaction {annotations.title(self.function)}"
        if inspect.iscoroutinefunction(self.function):
            raise DefinitionError(f"{role} must be pure, not async: I/O belongs in a handler")
        parameters, _ = annotations.signature(self.function, role, "effect, reader")
        effects = annotations.members(parameters[0], Effect, f"{role}'s first parameter")
        for cls in set(BUILT_IN).intersection(effects):
            raise DefinitionError(f"{role} is for {cls.__name__}, which the engine runs itself")
        if not isinstance(self.retry, Retry):
            raise DefinitionError(f"{role}'s retry must be a Retry, not {self.retry!r}")
        object.__setattr__(self, "_effects", effects)
