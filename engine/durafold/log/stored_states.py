"""Instances as a base stores them, and back."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from durafold.core.codec import Undecodable
from durafold.core.errors import UnreadableEvent, UnstorableEvent
from durafold.core.forms import Inexact
from durafold.core.machine import AnyMachine
from durafold.log.base import StoredInstance, StoredTable, parse_as
from durafold.log.entry import Entry
from durafold.log.fold import Fold, Table
from durafold.log.instances import Instance, Unsettled, unreadable
from durafold.log.receipts import NULL
from durafold.log.revisions import Lineage

_RECIPE = b'{"$replay":'


class Recipe(Struct):
    """Stands in for a state that no JSON gives back: an earlier state, and the events since."""

    v: int = 1
    state: Raw = NULL
    """null for the initial state."""
    events: list[tuple[int, str, int, Raw]] = []
    """The `seq`, stored name, version and fields of each."""


class StoredRecipe(Struct):
    recipe: Recipe = msgspec.field(name="$replay")


def is_recipe(state: Raw) -> bool:
    return memoryview(state)[: len(_RECIPE)] == _RECIPE


def recipe_of(state: Raw, v: int, seq: int) -> Recipe:
    return parse_as(StoredRecipe, state, seq).recipe if is_recipe(state) else Recipe(v, state)


def without_fault(extra: Unsettled | None) -> Unsettled | None:
    """Other code may read what this can't."""
    if extra is None or extra.fault is None:
        return extra
    return None if (extra := replace(extra, fault=None)) == Unsettled() else extra


def encode_table(table: Table) -> Raw:
    """`replace` validates nothing, so each state is decoded again before it is trusted."""
    machine, instances = table.machine, {}
    for key, it in table.instances.items():
        try:
            state = Raw(machine._codec.encode_state(it.state)) if machine else NULL
        except Inexact as error:
            raise UnstorableEvent(
                f"the state of {machine} {key!r} can't be kept: {error}"
            ) from None
        instances[key] = StoredInstance(state, it.version, it.owed, it.revision, it.extra)
    version = machine.state.__stored_version__ if machine else 0
    return Raw(msgspec.json.encode(StoredTable(version, instances)))


def decode_table(
    machine: AnyMachine | None,
    parts: Iterable[StoredTable],
    seq: int,
    lineage: Lineage | None = None,
    strands: bool = False,
) -> Table:
    """With the instances in the order in which they came. `strands` is as for a fold."""
    table, lineage = Table(machine), lineage or Lineage()
    found = [
        (it.born, key, decode_instance(machine, key, it, part.v, seq, lineage, strands))
        for part in parts
        for key, it in part.instances.items()
    ]
    for _, key, instance in sorted(found, key=lambda it: it[0]):
        table.put(key, instance)
    table.seq = seq
    return table


def decode_instance(
    machine: AnyMachine | None,
    key: str,
    stored: StoredInstance,
    v: int,
    seq: int,
    lineage: Lineage,
    strands: bool,
) -> Instance:
    owed = stored.owed and {id: replace(it, data=it.data.copy()) for id, it in stored.owed.items()}
    instance = Instance(None, stored.version, owed, stored.revision, without_fault(stored.extra))
    if machine is None:
        return instance
    try:
        recipe = recipe_of(stored.state, v, seq)
        instance.state = _state(machine, key, recipe, seq, lineage)
        if recipe.events:
            fold = Fold([machine], lineage=lineage, strands=strands)
            fold.tables[machine.name].instances[key] = instance
            fold.apply(
                [Entry(n, 0, machine.name, key, name, it, v) for n, name, v, it in recipe.events]
            )
            instance.version = stored.version
    except UnreadableEvent as error:
        if not strands:
            raise
        instance.state = machine.state()
        instance.amend(fault=unreadable(error))
    return instance


def _state(machine: AnyMachine, key: str, recipe: Recipe, seq: int, lineage: Lineage) -> Any:
    if recipe.state == NULL:
        return machine.state()
    try:
        return lineage.codecs[machine].decode_state(recipe.v, recipe.state)
    except Undecodable as error:
        where = f"it is the base snapshot's state of {machine.name} {key!r}"
        raise UnreadableEvent(seq, machine.state.__name__, f"{where}: {error}") from error
