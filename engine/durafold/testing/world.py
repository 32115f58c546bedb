"""The outside world as a test sees it: one hashable value, and what may happen to it."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from durafold.core import annotations
from durafold.core.errors import DefinitionError, MachineFault, Stranded, UsageError
from durafold.core.handlers import Handler
from durafold.core.machine import AnyMachine, Machine
from durafold.core.messages import Send
from durafold.core.reactions import Reaction
from durafold.core.values import Command, Effect, State
from durafold.log.instances import Fault, stranding
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.pending import pending_of

S = TypeVar("S", bound=State)
W = TypeVar("W")

Result = Command | Sequence[Send] | Exception | None


class _Same(enum.Enum):
    UNCHANGED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    """One way that an attempt, or a change of the world, can go.

    `result` is what the real handler would return, or the exception that it would raise. `world`
    is the world afterwards; leave it out if nothing changed. A `fault` is bad luck, which runs out:
    nothing may depend on it to settle. `note` is for the story of a counterexample.
    """

    result: Result = None
    world: Any = _Same.UNCHANGED
    _: KW_ONLY
    fault: bool = False
    note: str = ""

    def _after(self, world: Any) -> Any:
        return world if self.world is _Same.UNCHANGED else self.world


class Scene(Generic[W]):
    """The world and the durable state of every instance, at one instant.

    In a model with new code, either version of a machine gives the states as that one reads them.
    """

    __slots__ = ("_machines", "_other", "_states", "now", "world")

    def __init__(
        self,
        machines: Mapping[str, AnyMachine],
        states: Mapping[Name, Any],
        world: W,
        now: float,
        other: "Scene[W] | None" = None,
    ) -> None:
        self._other = other
        self._machines = machines
        self._states = states
        self.world = world
        self.now = now
        """In seconds since the epoch, as `ctx.now` is."""

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        """The initial state for a key that has no events."""
        state = self._of(machine)._states.get((machine.name, key))
        if isinstance(state, Fault):
            raise stranding(machine.name, key, state)
        return machine.state() if state is None else machine._copy(state)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        """By key, the state of every instance that has events."""
        return {
            key: machine._copy(it)
            for (name, key), it in self._of(machine)._states.items()
            if name == machine.name and not isinstance(it, Fault)
        }

    def pending(self, machine: AnyMachine | None = None, key: str | None = None) -> list[Effect]:
        """The pending effects, timers and parked ones included."""
        scene, wanted = self if machine is None else self._of(machine), machine and machine.name
        return [
            effect
            for (name, its_key), state in scene._states.items()
            if wanted in (None, name) and key in (None, its_key) and not isinstance(state, Fault)
            for effect in self._pending_of(scene._machines[name], its_key, state)
        ]

    def _pending_of(self, machine: AnyMachine, key: str, state: State) -> Iterable[Effect]:
        """A flow strands a run that the other version has taken another way."""
        try:
            return pending_of(machine, key, state)
        except MachineFault as fault:
            if self._other is None or not isinstance(fault.__cause__, Stranded):
                raise
            return ()

    def _of(self, machine: AnyMachine) -> "Scene[W]":
        if self._machines.get(getattr(machine, "name", "")) is machine:
            return self
        if self._other is None:
            raise UsageError(f"{machine!r} is not one of this model's machines")
        return self._other._of(machine)


class World(Generic[W]):
    """`initial` is any hashable value. The functions are pure, and yield each possible `Outcome`.

    A handler is a function of `(effect, attempt, scene)`, and serves the effects that its first
    annotation names. While it yields nothing, the attempt waits. Wrap it in `durafold.Handler` to
    give it the `retry` and the `on_failure` of the real one. A `Reaction` needs no stand-in: give
    the real one among the handlers.

    A change is a function of `(scene)`: something that happens by itself, at any moment. The result
    of its outcome, if any, is a list of `Send`, and the world changes only if they are accepted.

    An exception in a handler or a change is a counterexample, so a handler can `assert` that it is
    never asked to do something.
    """

    def __init__(
        self,
        initial: W,
        handlers: Iterable[object] = (),
        changes: Iterable[Callable[[Scene[W]], Iterable[Outcome]]] = (),
    ) -> None:
        if callable(handlers) or isinstance(handlers, (Handler, Reaction)) or callable(changes):
            raise DefinitionError("a World takes a list of handlers and a list of changes")
        if problem := unhashable(initial):
            raise DefinitionError(problem)
        self.initial = initial
        given: list[Any] = list(handlers)
        self._reactions = tuple(it for it in given if isinstance(it, Reaction))
        self._handlers = tuple(_as_handler(it) for it in given if not isinstance(it, Reaction))
        self._changes = tuple(changes)
        for change in self._changes:
            annotations.signature(change, f"change {annotations.title(change)}", "scene")


def unhashable(world: object) -> str | None:
    """What is wrong with this value as a world, if anything is."""
    try:
        hash(world)
    except TypeError as error:
        return f"a world must be hashable ({error}): use tuples, frozensets and frozen structs"
    return None


def _as_handler(given: Handler | Callable[..., Iterable[Outcome]]) -> Handler:
    function = given.function if isinstance(given, Handler) else given
    role = f"the world's handler {annotations.title(function)}"
    annotations.signature(function, role, "effect, attempt, scene")
    if isinstance(given, Handler) and given.pool is not None:
        raise DefinitionError(f"{role} has a pool, and a model has none: give it pool=None")
    return given if isinstance(given, Handler) else Handler(given)
