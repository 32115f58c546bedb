"""A machine's table as JSON, for snapshots, which are a cache, and for the base, which is data."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from durafold.core.codec import Undecodable
from durafold.core.errors import UnreadableEvent, UnstorableEvent
from durafold.core.forms import Inexact
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table
from durafold.log.instances import Instance, Owed, Unsettled, unreadable
from durafold.log.receipts import Outcome, Remembered
from durafold.log.revisions import FIRST, Lineage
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


class _StoredInstance(Struct, array_like=True, omit_defaults=True):
    state: Raw
    version: int
    owed: dict[str, Owed] | None
    revision: int = FIRST
    extra: Unsettled | None = None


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
        key: Instance(copy(it.state), it.version, it.owed and dict(it.owed), it.revision, it.extra)
        for key, it in table.instances.items()
    }
    frozen.receipts = table.receipts.copy()
    return frozen


def encode_table(
    table: Table, recipes: Recipes | None = None, lineage: Lineage | None = None
) -> Raw:
    """`replace` validates nothing, so each state is decoded again before it is trusted."""
    machine = table.machine
    version = machine.state.__stored_version__ if machine else 0
    codec = (lineage or Lineage()).codecs[machine] if machine else None
    problems: dict[str, str] = {}

    def stored(state: Any, key: str | None = None) -> Raw:
        if codec is None or state is None:
            return _NULL
        try:
            return Raw(codec.encode_state(state))
        except Inexact as error:
            if key is not None:  # A receipt's state is let go, as it is past the budget.
                problems[key] = str(error)
            return _NULL

    instances = {
        key: _StoredInstance(stored(it.state, key), it.version, it.owed, it.revision, it.extra)
        for key, it in table.instances.items()
    }
    for key, it in instances.items():
        if it.extra is not None and it.extra.fault is not None:
            problems[key], it.extra = it.extra.fault.problem, replace(it.extra, fault=None)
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


def has_recipes(table: Raw) -> bool:
    return _RECIPE in bytes(table)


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


def decode_table(
    machine: AnyMachine | None,
    data: Raw,
    seq: int,
    only: str | None = None,
    lineage: Lineage | None = None,
    strands: bool = False,
) -> Table:
    """With `only`, just the instance of that key, and no receipts. `strands` is as for a fold."""
    stored = _parse_table(data, seq)
    if only is not None:
        kept = {key: it for key, it in stored.instances.items() if key == only}
        stored = _StoredTable(stored.v, kept, [])
    fold = Fold([machine] if machine else [], lineage=lineage, strands=strands)
    table = fold.table(machine) if machine else Table(None)
    codec = fold.lineage.codecs[machine] if machine else None
    any_recipe = has_recipes(data)

    def state(key: str, raw: Raw, version: int = stored.v) -> Any:
        if machine is None or codec is None or raw == _NULL:
            return None
        try:
            return codec.decode_state(version, raw)
        except Undecodable as error:
            where = f"it is the base snapshot's state of {machine.name} {key!r}"
            raise UnreadableEvent(seq, machine.state.__name__, f"{where}: {error}") from error

    def follow(machine: AnyMachine, key: str, instance: Instance, recipe: Recipe) -> None:
        version, start = instance.version, state(key, recipe.state, recipe.v)
        instance.state = machine.state() if start is None else start
        if events := recipe.events:
            fold.apply([Entry(at, 0, machine.name, key, name, it, v) for at, name, v, it in events])
        instance.version = version

    for key, it in stored.instances.items():
        instance = table.instances[key] = Instance(None, it.version, it.owed, it.revision)
        if it.extra is not None:
            instance.extra = it.extra
            instance.amend(fault=None)
            table.stranded.update([key] if it.extra.stranded else ())
        try:
            if any_recipe and machine is not None and _is_recipe(it.state):
                follow(machine, key, instance, _parse_recipe(it.state, seq))
            else:
                instance.state = state(key, it.state)
        except UnreadableEvent as error:
            if not strands or machine is None:
                raise
            instance.state = machine.state()
            instance.amend(fault=unreadable(error))
            table.stranded.add(key)

    def remembered(key: str, raw: Raw) -> Any:
        try:
            return state(key, raw)
        except UnreadableEvent:
            return None  # As one that was let go.

    window = machine.command_window if machine else 0
    for key, command_id, commit, parts in stored.receipts[-window:] if window else ():
        outcomes = [Outcome(o.part, o.events, remembered(key, o.state), o.version) for o in parts]
        weight = sum(len(it.state) for it in parts)
        table.receipts.keep((key, command_id), Remembered(commit, outcomes), weight, window)
    table.seq = seq
    return table


def _reducer(machine: AnyMachine, lineage: Lineage) -> str:
    return f"{machine._fingerprint} {lineage.codecs[machine].edition}"


def encode_snapshot(
    log: str, last: Entry, table: Table, lineage: Lineage, recipes: Recipes | None = None
) -> bytes:
    assert table.machine is not None
    reducer, data = _reducer(table.machine, lineage), encode_table(table, recipes, lineage)
    return _encode(Snapshot(log, last.seq, last.anchor(), reducer, data))


def load_snapshot(source: Source, machine: AnyMachine) -> Snapshot | None:
    """One that this log and this reducer made. Its anchor is still to be checked."""
    data = source.load_snapshot(machine.name)
    try:
        snapshot = msgspec.json.decode(data or b"", type=Snapshot)
    except (ValueError, RecursionError):
        return None
    fits = snapshot.log == source.identity()
    return snapshot if fits and snapshot.reducer == _reducer(machine, source.lineage) else None
