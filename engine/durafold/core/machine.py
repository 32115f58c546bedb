"""A machine: a state type and three pure functions, checked when it is defined."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, Generic, TypeVar

from durafold.core import annotations, defaults, digests, indexing, models, shapes
from durafold.core.codec import Codec, Upcaster
from durafold.core.errors import DefinitionError, UsageError
from durafold.core.forms import Form, Inexact
from durafold.core.identity import hash_by_content, settle_equality
from durafold.core.notices import PREFIX
from durafold.core.sameness import difference, spell_path
from durafold.core.values import (
    BUILT_IN,
    MACHINE_NAME,
    Command,
    Context,
    Effect,
    Event,
    State,
    Tell,
    Timer,
    Value,
)

S = TypeVar("S", bound=State)
C = TypeVar("C", bound=Command)
E = TypeVar("E", bound=Event)

_MICROSECOND = timedelta(microseconds=1)


class Machine(Generic[S, C, E]):
    """The command, event and effect types are read from the functions' annotations.

    `invariants` are functions of a state that return False or raise when it is wrong; the model
    checker and `durafold verify` call them. `index` names the fields that `find` can use. An
    instance whose state is `final`, and that owes nothing, is erased `retain` after its last event.
    A command id is remembered for `remember_ids`, and for as long as it is among this machine's
    last `command_window`. Raise `version` when the rules change in a way that their code does not
    show, as in a file that they read. A cycle of sends or reactions is parked once it has come back
    to an instance `max_rounds` times with no command from outside.

    An indexed field holds text, a number, a bool, an enum, a UUID, a date, a datetime, a timedelta
    or None. An enum sorts by value, a naive datetime counts as UTC, and a property that raises
    counts as None.

    An ended instance gets its `Erased` event within a tenth of `retain`, but between 1 s and a
    minute. Its data is scrubbed within a further tenth, but between a minute and an hour, and
    perhaps only in the next run of a program that never stays open. One on which `final` raises is
    kept, with a warning. A key that has had command ids and no event ends `remember_ids` after the
    last of them. A change to `final`, `retain`, `remember_ids` or `command_window` is a new
    revision.

    mypy and pyright both find another machine's command in a send, and a wrong field in `replace`
    of a state. Only mypy checks `replace` of other structs, and it misses a wrong message to a flow
    that receives several classes.
    """

    def __init__(
        self,
        name: str,
        state: type[S],
        decide: Callable[[S, C, Context], Iterable[E]],
        evolve: Callable[[S, E], S],
        pending: Callable[[S], Iterable[Effect]] | None = None,
        *,
        invariants: Iterable[Callable[[S], bool | None]] = (),
        upcasters: Iterable[Upcaster] = (),
        index: Iterable[str] = (),
        final: Callable[[S], bool] | None = None,
        retain: timedelta | None = None,
        remember_ids: timedelta = timedelta(days=7),
        command_window: int = 10_000,
        version: int = 1,
        max_rounds: int = 10_000,
    ) -> None:
        if not (isinstance(name, str) and MACHINE_NAME.fullmatch(name)):
            raise DefinitionError(
                f"{name!r} can't name a machine: use 1 to 64 letters, digits, '_', '.' or '-'"
            )
        for option, given in (("invariants", invariants), ("upcasters", upcasters)):
            if not isinstance(given, Iterable):
                raise DefinitionError(f"machine {name!r}: {option}= takes a list")
        self.name = name
        self.state = state
        self.decide = decide
        self.evolve = evolve
        self.pending = pending
        self.invariants = tuple(invariants)
        self.upcasters = tuple(upcasters)
        self.final = final
        self.retain = retain
        self.remember_ids = remember_ids
        self.command_window = command_window
        self.version = version
        self.max_rounds = max_rounds
        try:
            self._check_state()
            self.commands: tuple[type[Command], ...]
            self.events: tuple[type[Event], ...]
            self.commands, self.events = self._read_commands_and_events()
            self._check_effects()
            for invariant in self.invariants:
                self._signature(invariant, f"invariant {annotations.title(invariant)}", "state")
            if type(command_window) is not int or command_window < 1:
                raise DefinitionError(f"command_window must be 1 or more, not {command_window!r}")
            if type(max_rounds) is not int or max_rounds < 1:
                raise DefinitionError(f"max_rounds must be 1 or more, not {max_rounds!r}")
            self._indexed = indexing.fields_of(state, index)
            self._remembers = _microseconds("remember_ids", remember_ids)
            self._retains = None if retain is None else _microseconds("retain", retain)
            self._check_final()
        except DefinitionError as error:
            raise DefinitionError(f"machine {name!r}: {error}") from None
        self.index = tuple(it.name for it in self._indexed)
        # A state with a list or a dict in it is only ever handed out as a copy, so that code which
        # changes it in place can't make the live state differ from the log.
        self._copier: Callable[[S], S] | None = shapes.copier(state)
        self._copy: Callable[[S], S] = self._copier or (lambda state: state)

    def __repr__(self) -> str:
        return f"<Machine {self.name}>"

    @cached_property
    def effects(self) -> tuple[type[Effect], ...]:
        return self._read_effects()

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self.state, self.events, self.effects, self.upcasters)

    def _check_effects(self) -> None:
        _ = self.effects, self._codec

    @cached_property
    def _fingerprint(self) -> str:
        """Of all that builds a state."""
        stored = (self.state, *self.events)
        return digests.wide([*self._folding(stored), *map(shapes.describe, stored)], self._own)

    @cached_property
    def _edition(self) -> str:
        """Of all that the table keeps with a state."""
        roots = [self._fingerprint, self.index, self.final, *self._owing]
        return digests.wide(roots, self._own) if self.final or self.pending else repr(roots)

    @cached_property
    def _revision(self) -> str:
        return digests.narrow(self._rules, self._own)

    @cached_property
    def _revision_by_files(self) -> str:
        return digests.of_files(self._rules, self._own)

    @cached_property
    def _rules(self) -> list[object]:
        stored = [self.state, *self.events, *(it for it in self.effects if it not in BUILT_IN)]
        return [self.decide, *self._owing, self.commands, *self._folding(stored), *self._keeping]

    @property
    def _owing(self) -> list[object]:
        """The code that says which effects a state is owed."""
        return [self.pending]

    @property
    def _keeping(self) -> list[object]:
        """Only leading code deletes, so code that would keep more has to be able to lead."""
        return [self.final, self._retains, self._remembers, self.command_window]

    def _folding(self, stored: Sequence[type]) -> list[object]:
        upcasters = [(it.type, it.from_version, it.convert) for it in self.upcasters]
        return [self.version, self.evolve, upcasters, shapes.classes_within(stored)]

    @property
    def _own(self) -> list[object]:
        return [self.state, self.decide, self.evolve, self.pending or self.evolve]

    def _check_state(self) -> None:
        state = self.state
        if not (isinstance(state, type) and issubclass(state, State)):
            raise DefinitionError(f"its state must be a subclass of durafold.State, not {state!r}")
        shapes.check_storable([state])
        try:
            initial = state()
        except Exception as error:
            raise DefinitionError(
                f"{state.__name__}() must give the initial state, so every field needs a default: "
                f"{error}"
            ) from None
        varying = [(it.name,) for it in shapes.type_of(state).fields if defaults.varies(it)]
        if not varying and (changed := difference(initial, state(), as_event=True)):
            varying.append(changed.path)
        if varying:
            raise DefinitionError(
                f"the default of {spell_path(state.__name__, varying[0])} may differ from one "
                "replay to the next: make it a constant, and put an id or a time in an event"
            )
        for field in shapes.type_of(state).fields if models.in_use() else ():
            if shapes.holds_model(field.type) and not _is_hashable(field.default):
                raise DefinitionError(
                    f"the default of {state.__name__}.{field.name} can be changed in place, and "
                    "all instances would share it: use msgspec.field(default_factory=...)"
                )
        try:
            Form(state).check_type(initial)
        except Inexact as error:
            raise DefinitionError(f"a default of {state.__name__} is wrong: {error}") from None

    def _check_final(self) -> None:
        if self.final is None:
            if self.retain is not None:
                raise DefinitionError(
                    "retain= needs final=, which tells when an instance has ended"
                )
        elif not callable(self.final) or inspect.iscoroutinefunction(self.final):
            raise DefinitionError("final= takes a plain function of a state")
        else:
            try:
                self.final(self.state())
            except Exception as error:
                raise DefinitionError(f"final fails on the initial state: {error!r}") from None

    def _signature(self, function: Any, role: str, shape: str) -> tuple[list[Any], Any]:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise DefinitionError(f"{role} must be pure, not async: I/O belongs in a handler")
        parameters, result = annotations.signature(function, role, shape)
        first = parameters[0]
        ours = isinstance(first, type) and issubclass(first, Value)
        if ours and not issubclass(self.state, first):
            raise DefinitionError(
                f"{role} takes a {first.__name__} first, but the state is {self.state.__name__}"
            )
        return parameters, result

    def _read_commands_and_events(
        self,
    ) -> tuple[tuple[type[Command], ...], tuple[type[Event], ...]]:
        (_, command, _), decided = self._signature(self.decide, "decide", "state, command, ctx")
        (_, event), _ = self._signature(self.evolve, "evolve", "state, event")
        commands = annotations.members(command, Command, "decide's second parameter")
        events = annotations.members(event, Event, "evolve's second parameter")
        if annotations.is_stated(decided):
            for cls in annotations.members(decided, Value, "decide's result"):
                if cls is not Event and cls not in events:
                    raise DefinitionError(
                        f"decide may return {cls.__name__}, which evolve does not take"
                    )
        check_names(commands)
        check_names(events)
        shapes.check_storable(events)
        return commands, events

    def _read_effects(self) -> tuple[type[Effect], ...]:
        if self.pending is None:
            return ()
        _, result = self._signature(self.pending, "pending", "state")
        effects = annotations.members(result, Effect, "pending's result")
        check_names(cls for cls in effects if cls is not Tell)
        own = [cls for cls in effects if cls not in BUILT_IN]
        for cls in own:
            if issubclass(cls, Timer) or cls.__stored_name__ == "Timer":
                raise DefinitionError(f"{cls.__name__} stands in for durafold.Timer: use that")
            if issubclass(cls, Tell):
                raise DefinitionError(f"{cls.__name__} stands in for durafold.Tell: use that")
        shapes.check_storable(own)
        for cls in own:
            settle_equality(cls)
        for command in self.commands if Timer in effects and models.in_use() else ():
            with contextlib.suppress(Exception):  # A command's annotations need not be storable.
                if shapes.holds_model(shapes.type_of(command)):
                    hash_by_content(command)  # A timer's hash is that of its command.
        try:
            given = self.pending(self.state())
            owed = list(given) if isinstance(given, Iterable) else None
        except Exception as error:
            raise DefinitionError(f"pending fails on the initial state: {error!r}") from None
        if owed is None:
            raise DefinitionError(
                f"pending gives {annotations.kind_of(given)} for the initial state: it must "
                "return a list of effects, and [] when nothing is owed"
            )
        if owed:
            raise DefinitionError(
                f"pending gives {owed[0]!r} for the initial state, which every unused key is in: "
                "an effect needs an event first"
            )
        return effects


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _microseconds(option: str, length: object) -> int:
    if not isinstance(length, timedelta) or length < timedelta():
        raise DefinitionError(f"{option}= takes a timedelta of 0 or more, not {length!r}")
    return min(length // _MICROSECOND, 1 << 60)


def check_names(classes: Iterable[type[Value]]) -> None:
    taken: dict[str, type[Value]] = {}
    for cls in classes:
        name = cls.__stored_name__
        if name.startswith(PREFIX):
            raise DefinitionError(f"{cls.__name__}: names that start with {PREFIX!r} are reserved")
        if taken.setdefault(name, cls) is not cls:
            raise DefinitionError(
                f"{taken[name].__qualname__} and {cls.__qualname__} are both stored as {name!r}: "
                "give one of them another name="
            )


AnyMachine = Machine[Any, Any, Any]


def machines_in(given: Iterable[object]) -> list[AnyMachine]:
    """A public parameter is an `Iterable[object]`, which is what mypy makes of two machines in a
    list. So its items are checked here."""
    listed: list[Any] = list(given)
    for it in listed:
        if not isinstance(it, Machine):
            raise UsageError(f"{annotations.kind_of(it)} is among the machines, and is no Machine")
    return listed
