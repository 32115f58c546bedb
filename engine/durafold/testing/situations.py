"""All that an engine and its world know, as a value, and one commit on it.

The commit is the engine's own `Batch`, without a disk, so keys, late results and retries follow
the engine's rules by construction.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from durafold.core.errors import Error, Refused, Stranded, VersionConflict
from durafold.core.values import Effect
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.instances import Instance, Owed
from durafold.log.store import Store
from durafold.runtime.commit.batch import Batch, Name
from durafold.runtime.commit.pending import Keys
from durafold.runtime.commit.ranks import Ranking
from durafold.runtime.effects.claims import Claims, Held
from durafold.runtime.host import Host
from durafold.testing.canonical import EPOCH, simulated_id
from durafold.testing.decisions import by_decision, impure, is_notice, transition
from durafold.testing.model import Broken, Model
from durafold.testing.transitions import Transition
from durafold.testing.world import Outcome, Scene

T = TypeVar("T")

_REFUSALS = (Refused, VersionConflict)

_NO_STORE = cast(Store, None)


def refusals(model: Model) -> tuple[type[Error], ...]:
    """With one version of the code, a stranded instance is a fault of its machine."""
    return (*_REFUSALS, Stranded) if model._has_upgrade else _REFUSALS


class _EveryClaim(Claims):
    def for_commit(self, *_: object) -> Held:
        return cast(Held, self)


_CLAIMS = _EveryClaim(_NO_STORE, ())


UNTOUCHED = "/untouched"
"""In `certain`, ends the key of an effect whose attempts have all said that they did nothing."""


class Situation(NamedTuple):
    """Nothing in it is changed in place."""

    world: Any
    instances: dict[Name, Instance]
    keys: dict[Name, Keys]
    replies: dict[str, Outcome]
    """By idempotency key, of the attempts that have acted and not yet been heard from."""
    certain: frozenset[str] = frozenset()
    """The keys of the effects that have not run, in an engine that has not crashed since."""
    microseconds: int = EPOCH * 10**6
    ids: int = 0
    seq: int = 0
    behind: bool = False
    """Whether newer code leads."""
    runnable: dict[Name, Keys] | None = None
    """Where two versions share the log, those of `keys` that this one may run."""

    @property
    def now(self) -> float:
        return self.microseconds / 1e6

    def scene(self, model: Model) -> Scene[Any]:
        states = {name: instance.state for name, instance in self.instances.items()}
        return model._scene(states, self.world, self.now)

    def states(self) -> dict[Name, Any]:
        """Of the instances that have events."""
        return {name: it.state for name, it in self.instances.items() if it.version}

    def owing(self) -> Iterator[tuple[Name, Effect, str, Owed]]:
        keys = self.keys if self.runnable is None else self.runnable
        for name in sorted(keys):
            owed = self.instances[name].owed or {}
            for effect, key in keys[name].items():
                yield name, effect, key, owed[key]


def beginning(model: Model) -> Situation:
    return Situation(model.world.initial, {}, {}, {})


class Committed(NamedTuple):
    situation: Situation
    entries: list[Entry]
    transitions: list[tuple[str, Transition]]
    """Each with its instance's key."""


class _Host(Host):
    def __init__(self, situation: Situation) -> None:
        self._microseconds = situation.microseconds
        self.ids = situation.ids

    def microseconds(self) -> int:
        return self._microseconds

    def caller(self) -> str:
        return ""

    def chance(self) -> float:
        return 0.0

    def new_id(self) -> str:
        self.ids += 1
        return simulated_id(self.ids)


class _Fold(Fold):
    def trace(self, name: Name) -> None:
        """Rounds are not counted, so a cycle of sends is seen to go round in circles."""


def ranking(model: Model, at: Situation) -> Ranking:
    ranks = Ranking(model._numbers)
    ranks.behind = model._changed if at.behind else set()
    return ranks


def commit(model: Model, before: Situation, work: Callable[[Batch], object]) -> Committed:
    """A refusal is raised as it is, and any other error of the machine as `Broken`."""
    fold, host = _Fold(model.machines, lineage=model._lineage), _Host(before)
    fold.seq = before.seq
    for (machine_name, key), instance in before.instances.items():
        fold.tables[machine_name].instances[key] = instance
    batch = Batch(fold, _NO_STORE, _CLAIMS, before.keys, host, ranking(model, before))
    try:
        work(batch)
        if not batch.entries:
            return Committed(before, [], [])
        instances, transitions = _apply(model, fold, before, batch.entries)
    except refusals(model):
        raise
    except Error as error:
        raise Broken(str(error)) from error
    keys = {name: some for name, some in (before.keys | batch.keys).items() if some}
    owed = {key for it in instances.values() for key in it.owed or ()}
    after = Situation(
        before.world,
        instances,
        keys,
        {key: reply for key, reply in before.replies.items() if key in owed},
        frozenset(
            it for it in (*before.certain, *batch.fresh) if it.removesuffix(UNTOUCHED) in owed
        ),
        before.microseconds,
        host.ids,
        fold.seq,
        before.behind,
        before.runnable,
    )
    return Committed(after, batch.entries, transitions)


def _apply(
    model: Model, fold: Fold, before: Situation, entries: list[Entry]
) -> tuple[dict[Name, Instance], list[tuple[str, Transition]]]:
    instances, transitions = dict(before.instances), []
    for decision in by_decision(entries):
        machine, key = model._named[decision[0].machine], decision[0].key
        old = instances.get((machine.name, key)) or Instance(machine.state())
        new = old.draft()
        new.state = machine._copy(old.state)
        instances[machine.name, key] = fold.tables[machine.name].instances[key] = new
        fold.apply(decision)
        if not is_notice(decision[0]):
            again = transition(machine, old.state, decision)
            if again.after != new.state:
                raise impure(machine, key, new.state, again.after)
            transitions.append((key, again))
    return instances, transitions
