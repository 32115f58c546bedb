"""A machine's table as JSON, for snapshots, which are a cache, and for the base, which is data."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Raw, Struct

from durafold.core.codec import Undecodable
from durafold.core.errors import UnreadableEvent, UnstorableEvent
from durafold.core.forms import Inexact
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Instance, Owed, Table
from durafold.log.receipts import Outcome, Remembered
from durafold.log.store import Source

_encode = msgspec.json.Encoder().encode
_NULL = Raw(b"null")
_RECIPE = b'{"$replay":'


class Recipe(Struct):
    """Stands in for a state that no JSON gives back: an earlier state, and the events since."""

    v: int = 1
    state: Raw = _NULL
    """null for the initial state."""
    events: list[tuple[int, str, int, Raw]] = []
    """The `seq`, stored name, version and fields of each."""


class _StoredRecipe(Struct):
    recipe: Recipe = msgspec.field(name="$replay")


Recipes = Callable[[dict[str, str]], dict[str, Recipe]]
"""Gives one for each key. It is told what is wrong with that key's state."""


class _StoredInstance(Struct, array_like=True):
    state: Raw
    version: int
    owed: dict[str, Owed] | None


class _StoredOutcome(Struct, array_like=True):
    part: int
    events: list[tuple[int, str, int, Raw]]
    state: Raw
    version: int


class _StoredTable(Struct):
    v: int
    """The version of the state class."""
    instances: dict[str, _StoredInstance]
    receipts: list[tuple[str, str, int, list[_StoredOutcome]]]
    """The key, the command id, the commit's `seq` and its outcomes."""


class Snapshot(Struct, frozen=True):
    log: str
    seq: int
    anchor: int
    reducer: str
    table: Raw


def freeze(table: Table) -> Table:
    """A copy that later commits leave alone, so that another thread can encode it."""
    assert table.machine is not None
    copy, frozen = table.machine._copy, Table(table.machine)
    frozen.instances = {
        key: Instance(copy(it.state), it.version, it.owed and dict(it.owed))
        for key, it in table.instances.items()
    }
    frozen.receipts = table.receipts.copy()
    return frozen


def encode_table(table: Table, recipes: Recipes | None = None) -> Raw:
    """`replace` validates nothing, so each state is decoded again before it is trusted."""
    machine = table.machine
    version = machine.state.__stored_version__ if machine else 0
    problems: dict[str, str] = {}

    def stored(state: Any, key: str | None = None) -> Raw:
        if machine is None or state is None:
            return _NULL
        try:
            return Raw(machine._codec.encode_state(state))
        except Inexact as error:
            if key is not None:  # A receipt's state is let go, as it is past the budget.
                problems[key] = str(error)
            return _NULL

    instances = {
        key: _StoredInstance(stored(it.state, key), it.version, it.owed)
        for key, it in table.instances.items()
    }
    if problems and machine is not None:
        if recipes is None:
            key, problem = next(iter(problems.items()))
            raise UnstorableEvent(f"the state of {machine.name} {key!r} can't be kept: {problem}")
        for key, recipe in recipes(problems).items():
            instances[key].state = Raw(_encode(_StoredRecipe(recipe)))
    receipts = [
        (
            key,
            command_id,
            it.commit,
            [_StoredOutcome(o.part, o.events, stored(o.state), o.version) for o in it.outcomes],
        )
        for (key, command_id), it in table.receipts.items()
    ]
    return Raw(_encode(_StoredTable(version, instances, receipts)))


def _parse_table(data: Raw, seq: int) -> _StoredTable:
    try:
        return msgspec.json.decode(data, type=_StoredTable)
    except (ValueError, RecursionError) as error:
        raise UnreadableEvent(seq, "the base snapshot", str(error)) from None


def _is_recipe(state: Raw) -> bool:
    return memoryview(state)[: len(_RECIPE)] == _RECIPE


def _parse_recipe(state: Raw, seq: int) -> Recipe:
    try:
        return msgspec.json.decode(state, type=_StoredRecipe).recipe
    except (ValueError, RecursionError) as error:
        raise UnreadableEvent(seq, "the base snapshot", str(error)) from None


def recipes_in(data: Raw | None, seq: int, keys: Collection[str]) -> dict[str, Recipe]:
    """How each of `keys` stood in a stored table, or in none."""
    recipes = {key: Recipe() for key in keys}
    if data is not None:
        stored = _parse_table(data, seq)
        for key in recipes.keys() & stored.instances.keys():
            state = stored.instances[key].state
            recipes[key] = (
                _parse_recipe(state, seq) if _is_recipe(state) else Recipe(stored.v, state)
            )
    return recipes


def _follow(machine: AnyMachine, key: str, recipe: Recipe) -> Any:
    fold = Fold([machine])
    start = machine.state()
    if recipe.state != _NULL:
        start = machine._codec.decode_state(recipe.v, recipe.state)
    instance = fold.table(machine).instances[key] = Instance(start)
    if events := recipe.events:
        fold.apply([Entry(seq, 0, machine.name, key, name, it, v) for seq, name, v, it in events])
    return instance.state


def decode_table(machine: AnyMachine | None, data: Raw, seq: int, only: str | None = None) -> Table:
    """With `only`, just the instance of that key, and no receipts."""
    stored = _parse_table(data, seq)
    if only is not None:
        kept = {key: it for key, it in stored.instances.items() if key == only}
        stored = _StoredTable(stored.v, kept, [])
    table = Table(machine)
    table.seq = seq
    has_recipes = _RECIPE in bytes(data)

    def state(key: str, raw: Raw) -> Any:
        if machine is None or raw == _NULL:
            return None
        try:
            if has_recipes and _is_recipe(raw):
                return _follow(machine, key, _parse_recipe(raw, seq))
            return machine._codec.decode_state(stored.v, raw)
        except Undecodable as error:
            where = f"it is the base snapshot's state of {machine.name} {key!r}"
            raise UnreadableEvent(seq, machine.state.__name__, f"{where}: {error}") from error

    table.instances = {
        key: Instance(state(key, it.state), it.version, it.owed)
        for key, it in stored.instances.items()
    }
    window = machine.command_window if machine else 0
    for key, command_id, commit, parts in stored.receipts[-window:] if window else ():
        outcomes = [Outcome(it.part, it.events, state(key, it.state), it.version) for it in parts]
        weight = sum(len(it.state) for it in parts)
        table.receipts.keep((key, command_id), Remembered(commit, outcomes), weight, window)
    return table


def encode_snapshot(log: str, last: Entry, table: Table, recipes: Recipes | None = None) -> bytes:
    assert table.machine is not None
    reducer = table.machine._fingerprint
    return _encode(Snapshot(log, last.seq, last.anchor(), reducer, encode_table(table, recipes)))


def load_snapshot(source: Source, machine: AnyMachine) -> Snapshot | None:
    """One that this log and this reducer made. Its anchor is still to be checked."""
    data = source.load_snapshot(machine.name)
    try:
        snapshot = msgspec.json.decode(data or b"", type=Snapshot)
    except (ValueError, RecursionError):
        return None
    fits = snapshot.log == source.identity() and snapshot.reducer == machine._fingerprint
    return snapshot if fits else None
