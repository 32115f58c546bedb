"""What is checked: machines, a world, what users send, and what must hold.

The explorer and the checker call the user's functions only through here, so that both judge alike.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from durafold.core import annotations
from durafold.core.errors import DefinitionError, Error
from durafold.core.handlers import Handler
from durafold.core.identity import copy_of
from durafold.core.machine import AnyMachine, Machine, machines_in
from durafold.core.messages import Send
from durafold.core.reactions import Reaction
from durafold.core.values import Attempt, Command, Effect, State, Tell
from durafold.flows.flow import Flow
from durafold.flows.state import Start
from durafold.log.fold import Fold
from durafold.log.revisions import FIRST, Lineage
from durafold.runtime.commit.batch import Name
from durafold.runtime.effects.handlers import match_handlers, reactions_among
from durafold.runtime.front_ends.arguments import check_name, check_seconds, check_sends
from durafold.testing import runs, stand_ins, versions
from durafold.testing.requests import Asking, ReadAndSend
from durafold.testing.samples import samples
from durafold.testing.services import Service, Services
from durafold.testing.world import Outcome, Scene, World, unhashable

Wish = type[Command] | Command | Send | Sequence[Send] | ReadAndSend
Commit = tuple[Send, ...]


class Broken(Exception):
    """What went wrong. Whoever drives the steps adds the story."""


def nothing_is_pending(scene: Scene[Any]) -> bool:
    return not scene.pending()


class Model:
    """Machines in a world.

    `commands` is what users may send at any moment. A command goes to each of `keys`, a command
    class stands for values made from its field types, a `Send` names its instance, a list of `Send`
    is one atomic commit, a `ReadAndSend` is such a request, and a function of a scene yields any
    of these. The default is every command class that nothing else is seen to send.

    A flow needs no handlers, and brings the flows and machines that its code names. By default
    users start it, with `starts` or with made-up arguments, send its messages and cancel it.

    `invariants` are functions of a scene that return False or raise when it is wrong; the machines'
    own are checked too. `settled` says whether a scene is one to come to rest in. `waits` are
    spans, in seconds, that may pass with nothing done: name those that the machines compare with.

    `new` are the machines of the next version of the code, each in place of the one with its name.
    They are deployed, and rolled back, at any moment. `same_work(old_effect, new_effect)` is what
    an operator would say where the engine can't tell.

    `erase` are the machines whose instances users may erase at any moment, and `force_erase` those
    for which they may also force it. The explorer erases nothing.

    With `new`, one world serves both versions. A handler also serves the other version's class of
    the same stored name, and each version gets a command in its own class of that name, less the
    fields that it lacks. Read a scene with the new machine: old code may raise `Stranded`. By
    default effects of one name are the same work, as are those of a renamed class with a field in
    common.

    An erased instance leaves the scene. The invariants must hold until `retain` has erased all that
    has ended; `settled` need not.
    """

    def __init__(
        self,
        machines: Iterable[object],
        world: World[Any] | None = None,
        *,
        keys: Sequence[str] | Mapping[AnyMachine, Sequence[str]] = ("a",),
        commands: Iterable[Wish | Callable[[Scene[Any]], Iterable[Wish]]] | None = None,
        starts: Iterable[Start[Any]] = (),
        invariants: Iterable[Callable[[Scene[Any]], bool | None]] = (),
        settled: Callable[[Scene[Any]], bool | None] = nothing_is_pending,
        waits: Iterable[float] = (),
        new: Iterable[object] | None = None,
        same_work: Callable[[Any, Any], bool] | None = None,
        erase: Iterable[AnyMachine] = (),
        force_erase: Iterable[AnyMachine] = (),
    ) -> None:
        if isinstance(machines, Machine) or callable(invariants) or callable(commands):
            raise DefinitionError("a Model's machines, commands and invariants are each a list")
        for name, given in (("keys", keys), ("commands", commands), ("waits", waits)):
            if given is not None and not isinstance(given, Iterable):
                raise DefinitionError(f"a Model's {name} must be a list, not {given!r}")
        if not isinstance(world, (World, type(None))):
            found = type(world).__name__
            hint = f": give it as Services({found}(...))" if isinstance(world, Service) else ""
            raise DefinitionError(f"a Model's world must be a World, not {found}{hint}")
        listed = list(dict.fromkeys(machines_in(machines)))
        self.machines = runs.with_reached(listed)
        if not self.machines:
            raise DefinitionError("a Model needs at least one machine")
        if same_work is not None and new is None:
            raise DefinitionError("same_work compares old effects with new ones: give new too")
        if same_work is not None:
            annotations.signature(same_work, "same_work", "old_effect, new_effect")
        self._has_flows = any(isinstance(it, Flow) for it in self.machines)
        self.world: World[Any] = world or (Services() if self._has_flows else World(None))
        self._starts = runs.read_starts(starts)
        self._same_work = same_work
        self._invariants = tuple(invariants)
        self._settled = settled
        for function in (*self._invariants, settled):
            _check_judges_a_scene(function)
        self._waits = tuple(check_seconds("a wait", seconds) for seconds in waits)
        if float("inf") in self._waits:
            raise DefinitionError("a wait must end: give a number of seconds")
        self._wishes: list[Any] | None = None if commands is None else [*self._starts, *commands]
        """None until the default has been worked out, which takes a trial run."""
        self._versions: tuple[Model, ...] = (self,)
        """This model, which is of the old code, and then its twin for the new."""
        self._is_new, self._title = False, "old code"
        self._lineage = Lineage()
        self._changed: set[str] = set()
        """The machines that have two revisions."""
        if new is None:
            self._load(self.world._handlers)
        else:
            listed += (added := versions.read_new(new))
            self._add_version(versions.upgraded(self.machines, runs.with_reached(added)))
        stand_ins.check_services(self.world, self._every_machine)
        self._keys = self._read_keys(keys, {it.name for it in listed})
        self._forced = self._read_machines("force_erase", force_erase)
        self._erasable = self._read_machines("erase", erase) | self._forced
        for version in self._versions:
            version._keys = self._keys
            version._forced, version._erasable = self._forced, self._erasable
        for start in self._starts:
            self._expand(start)
        for wish in self._wishes or ():
            if is_function(wish):
                annotations.signature(wish, f"commands' {annotations.title(wish)}", "scene")
            else:
                self._expand(wish)

    def _load(self, handlers: Sequence[Handler]) -> None:
        self._fold = Fold(self.machines)
        self._named = {machine.name: machine for machine in self.machines}
        plain = stand_ins.plain_steps(self.world, handlers, self.machines)
        self._plain_steps = set() if self._has_upgrade else plain
        handlers = stand_ins.with_steps(self.world, handlers, self.machines, self._has_upgrade)
        self._serving = handlers
        reactions = self.world._reactions
        if self._has_upgrade:
            reactions = versions.reactions_for(self._named, reactions, self._is_new)
        self._reactions = reactions_among(reactions)
        matched, self._served = match_handlers(list(self.machines), [*handlers, *reactions])
        self._handlers = {effect: handler for effect, (handler,) in matched.items()}
        known = self._lineage.revisions
        self._numbers = {
            it.name: (known and self._lineage.number_of(it)) or FIRST for it in self.machines
        }

    def _add_version(self, machines: tuple[AnyMachine, ...]) -> None:
        Fold(self.machines), Fold(machines)
        serving: list[Handler | Reaction] = [*self.world._handlers, *self.world._reactions]
        versions.check_each_serves(serving, (*self.machines, *machines))
        self._lineage = versions.lineage_of(self.machines, machines)
        twin = copy.copy(self)
        twin.machines, twin._is_new, twin._title = machines, True, "new code"
        self._versions = twin._versions = (self, twin)
        for version in self._versions:
            version._load(versions.handlers_for(version.machines, self.world._handlers))
        self._changed.update(name for name, number in twin._numbers.items() if number > FIRST)
        if twin._numbers == self._numbers:
            raise DefinitionError(
                "the new machines have the revisions of the old ones, so an engine takes them for "
                "the same code. If their rules do differ, raise Machine(..., version=)"
            )

    @property
    def _has_upgrade(self) -> bool:
        return len(self._versions) > 1

    def _composes(self, effect: Effect) -> bool:
        """Whether the engine serves it within a commit, with no attempt in the world."""
        return isinstance(effect, Tell) or type(effect) in self._reactions

    @property
    def _every_machine(self) -> list[AnyMachine]:
        return list(dict.fromkeys(it for version in self._versions for it in version.machines))

    def _version_with(self, machine: object) -> "Model":
        return next((it for it in self._versions if machine in it.machines), self)

    def _read_machines(self, option: str, given: Iterable[AnyMachine]) -> frozenset[str]:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise DefinitionError(f"a Model's {option} must be a list of machines, not {given!r}")
        for machine in (given := list(given)):
            if machine not in self._every_machine:
                raise DefinitionError(
                    f"{option} has {machine!r}, which is not a machine of this model"
                )
        return frozenset(it.name for it in given)

    def _read_keys(self, keys: Any, listed: set[str]) -> dict[AnyMachine, tuple[str, ...]]:
        """A machine that only a flow has brought gets no keys from a list."""
        given = keys
        if not isinstance(keys, Mapping):
            given = {it: keys for it in self._every_machine if it.name in listed}
        for machine, some in given.items():
            self._version_with(machine)._fold.table(machine)
            if isinstance(some, str):
                raise DefinitionError(f"keys must be a list, such as [{some!r}]")
        named = {machine.name: some for machine, some in given.items()}
        return {
            machine: tuple(check_name("a key", key) for key in named.get(machine.name, ()))
            for machine in self._every_machine
        }

    def _expand(self, wish: object) -> list[Commit]:
        """Each commit that a wish stands for, in the terms of either version."""
        if isinstance(wish, ReadAndSend):
            self._version_with(wish.machine)._fold.table(wish.machine)
            return [Asking.of(wish)]
        if isinstance(wish, (Send, list, tuple)):
            return [self._checked([wish] if isinstance(wish, Send) else wish)]
        cls = wish if isinstance(wish, type) else type(wish)
        takers = list({it.name: it for it in self._every_machine if cls in it.commands}.values())
        if isinstance(wish, Start):
            if not (takers := [it for it in takers if it.name == wish.flow]):
                raise DefinitionError(f"the flow {wish.flow} is not among this model's machines")
        elif wish is Start:
            keyed = [it for it in takers if isinstance(it, Flow) and self._keys[it]]
            starts = [start for it in keyed for start in runs.made_up_starts(it)]
            return [commit for it in starts for commit in self._expand(it)]
        if not takers:
            raise DefinitionError(f"none of this model's machines takes a {cls.__name__}")
        if not any(self._keys[machine] for machine in takers):
            raise DefinitionError(f"{cls.__name__} is for {takers[0].name}, which has no keys")
        return [
            (Send(machine, key, command),)
            for machine in takers
            for key in self._keys[machine]
            for command in ([wish] if isinstance(wish, Command) else samples(cls))
        ]

    def _checked(self, sends: Iterable[Any]) -> Commit:
        return tuple(
            checked
            for send in sends
            for checked in check_sends(
                self._version_with(getattr(send, "machine", None))._fold, [send]
            )
        )

    def _adapt(self, sends: Commit) -> Commit | None:
        """In this version's terms. None if it lacks one of the commands."""
        if not self._has_upgrade:
            return sends
        if isinstance(sends, Asking):
            request = versions.request_for(self._named, sends.request)
            return None if request is None else Asking.of(request)
        adapted = []
        for send in sends:
            machine = self._named.get(send.machine.name)
            if machine is None or (command := versions.command_for(machine, send.command)) is None:
                return None
            adapted.append(Send(machine, send.key, command, send.expected_version))
        return tuple(adapted)

    def _scene(
        self,
        states: Mapping[Name, Any],
        world: Any,
        now: float,
        theirs: Mapping[Name, Any] | None = None,
    ) -> Scene[Any]:
        """`theirs` are the states as the other version reads them."""
        if not self._has_upgrade:
            return Scene(self._named, states, world, now)
        twin = self._versions[not self._is_new]
        other = Scene(twin._named, states if theirs is None else theirs, world, now)
        return Scene(self._named, states, world, now, other)

    def _outcomes(self, effect: Effect, attempt: Attempt, scene: Scene[Any]) -> list[Outcome]:
        if (handler := self._handlers.get(type(effect))) is None:
            return []
        outcomes = _collect(handler.function, copy_of(effect), attempt, scene)
        for place, outcome in enumerate(outcomes):
            if not isinstance(outcome.result, Exception):
                sends = self._sends(handler.function, outcome, (attempt.machine, attempt.key))
                if self._has_upgrade and sends:
                    outcomes[place] = self._adapted(handler.function, outcome, sends)
        return outcomes

    def _adapted(self, source: object, outcome: Outcome, sends: Commit) -> Outcome:
        if (adapted := self._adapt(sends)) is None:
            raise DefinitionError(
                f"an outcome of {annotations.title(source)} has a result that the {self._title} "
                f"does not take: {', '.join(repr(it.command) for it in sends)}"
            )
        is_one = isinstance(outcome.result, Command)
        return dataclasses.replace(outcome, result=adapted[0].command if is_one else adapted)

    def _changes(self, scene: Scene[Any]) -> list[tuple[str, Outcome, Commit]]:
        return [
            (outcome.note or annotations.title(change), outcome, self._sends(change, outcome))
            for change in self.world._changes
            for outcome in _collect(change, scene)
        ]

    def _sends(self, source: object, outcome: Outcome, name: Name | None = None) -> Commit:
        result: Any = outcome.result
        if isinstance(result, Command) and name is not None:
            takers = [it for it in self._every_machine if it.name == name[0]]
            machine = next((it for it in takers if type(result) in it.commands), takers[0])
            result = [Send(machine, name[1], result)]
        try:
            if not isinstance(result, (list, tuple, type(None))):
                wanted = "a command, an exception or " if name else ""
                found = annotations.kind_of(result)
                raise DefinitionError(f"give {wanted}a list of Send, not {found}")
            return self._checked(result or ())
        except Error as error:
            title = annotations.title(source)
            raise DefinitionError(f"an outcome of {title} has a wrong result: {error}") from None

    def _judge(self, scene: Scene[Any]) -> None:
        if self._has_flows and (fault := runs.fault_of(scene._states)):
            raise Broken(fault)
        for invariant in self._invariants:
            title = annotations.title(invariant)
            try:
                verdict = invariant(scene)
            except Exception as error:
                detail = _gist(error) or type(error).__name__
                raise Broken(f"invariant {title} is broken ({detail})") from error
            if not _holds(invariant, verdict):
                raise Broken(f"invariant {title} is broken")

    def _unrest(self, scene: Scene[Any]) -> str | None:
        """Why this scene is not settled, unless it is."""
        title = annotations.title(self._settled)
        try:
            verdict = self._settled(scene)
        except AssertionError as error:
            return f"{title} says: {_gist(error)}" if _gist(error) else f"{title} fails"
        except Exception as error:
            raise raised(self._settled, error) from error
        return None if _holds(self._settled, verdict) else f"{title} is false"


def _check_judges_a_scene(function: Callable[..., object]) -> None:
    title = annotations.title(function)
    (taken,), _ = annotations.signature(function, title, "scene")
    if isinstance(taken, type) and issubclass(taken, State):
        raise DefinitionError(
            f"{title} takes a state, and a Model gives it a scene: use scene.state(machine, key), "
            "or make it one of the Machine's invariants"
        )


def is_function(wish: object) -> bool:
    return callable(wish) and not isinstance(wish, type)


def raised(function: object, error: Exception) -> Broken:
    return Broken(f"{annotations.title(function)} raised {type(error).__name__}: {_gist(error)}")


def _gist(error: Exception) -> str:
    """Under pytest, a failed assertion goes on for many lines."""
    return str(error).partition("\n")[0]


def _holds(function: object, verdict: object) -> bool:
    if inspect.isgenerator(verdict) or inspect.iscoroutine(verdict):  # True, without having run.
        verdict.close()
        raise DefinitionError(
            f"{annotations.title(function)} gave a {type(verdict).__name__}, so it checks nothing: "
            "make it a plain function that returns a bool, such as all(...)"
        )
    return verdict is None or bool(verdict)


def _collect(function: Callable[..., Any], *arguments: object) -> list[Outcome]:
    try:
        given = function(*arguments)
        outcomes = list(given) if isinstance(given, Iterable) else None
    except Exception as error:
        raise raised(function, error) from error
    if outcomes is None or not all(isinstance(outcome, Outcome) for outcome in outcomes):
        if inspect.iscoroutine(given):
            given.close()
        raise DefinitionError(
            f"{annotations.title(function)} must be a plain function that yields each Outcome, "
            "or returns a list of them"
        )
    for outcome in outcomes:
        if problem := unhashable(outcome.world):
            raise DefinitionError(f"in an outcome of {annotations.title(function)}, {problem}")
    return outcomes
