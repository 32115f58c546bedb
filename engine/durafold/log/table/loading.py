"""Reads instances from the table, and folds anew the states that it lacks for this code."""

from collections.abc import Collection

from msgspec import Struct

from durafold.core.codec import Undecodable
from durafold.core.errors import HistoryCompacted
from durafold.core.machine import AnyMachine
from durafold.log.fold import Fold
from durafold.log.instances import Instance
from durafold.log.receipts import NULL
from durafold.log.spans import clip
from durafold.log.store import Source
from durafold.log.stored_states import decode_instance
from durafold.log.table import rows
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.reading import Found, Reading, Seat
from durafold.log.table.rows import Facts, Folded, Trace

Loaded = dict[str, tuple[Trace, Instance | None]]

_TRIES = 3


class Shelf(Struct):
    """How one machine's instances are shared out between memory and the table."""

    name: str
    machine: AnyMachine | None
    start: int
    """The fold has followed it from here."""
    saved: int
    """The table has all up to here, if there is a seat."""
    seat: Seat | None = None
    digest: str = ""
    """Of the edition."""
    covers: int = -1
    """This process writes every instance that changed after this. -1 if it began with them all."""
    is_whole: bool = True
    """Whether every instance is in memory."""
    is_swept: bool = True
    """Whether the edition has the instances that last changed before `covers`."""
    releases: int = 0
    listed: int = 0
    """How many effects have been listed from the table."""
    revision: int = 0
    """The highest that the table named when the fold began."""
    erased: dict[str, int] = {}
    """The `seq` of each erasure that the table may lack."""

    @property
    def stamp(self) -> tuple[int, int]:
        return self.saved, self.releases


class _Overtaken(Exception):
    """The events are not what the row says. An erasure or a compaction may have come between."""


def load(
    source: Source,
    reading: Reading,
    shelf: Shelf,
    keys: Collection[str],
    strands: bool,
    found: Found | None = None,
) -> Loaded:
    """`found` has their rows, if those have been read."""
    assert shelf.seat is not None
    loaded: Loaded = {}
    for _ in range(_TRIES):
        facts, states = found or reading.lookup(shelf.seat, shelf.saved, keys)
        again, found = [], None
        for key in keys:
            if (row := facts.get(key)) is None:
                loaded[key] = Trace(weight=rows.weight_of(0, None)), None
                continue
            instance, folded = row.instance(), states.get(key)
            try:
                if instance is not None and shelf.machine is not None:
                    _give_state(source, reading, shelf, row, folded, instance, strands)
            except (_Overtaken, HistoryCompacted):
                again.append(key)
                continue
            size = len(folded.state) if folded and folded.state != NULL else row.trace.weight // 4
            row.trace.weight = rows.weight_of(size, instance)
            loaded[key] = row.trace, instance
        if not (keys := again):
            return loaded
    listing = reading.survey().machines.get(shelf.name)
    if listing is None or listing.upto < source.first_seq() - 1:
        raise TableLost("a compaction has left the table of instances behind")
    raise TableDamaged("an instance's row does not agree with its events")


def stored_state(
    source: Source, machine: AnyMachine, row: Facts, folded: Folded | None, strands: bool
) -> Instance | None:
    """With no more than a state and its version, or a fault."""
    if folded is None or folded.born != row.trace.born:
        return None
    if folded.fault is not None and strands:
        found = Instance(machine.state(), folded.version)
        found.amend(fault=folded.fault)
        return found
    if folded.state == NULL:
        return None
    try:
        state = source.lineage.codecs[machine].decode_state(folded.v, folded.state)
    except Undecodable:
        return None
    return Instance(state, folded.version)


def _give_state(
    source: Source,
    reading: Reading,
    shelf: Shelf,
    row: Facts,
    folded: Folded | None,
    instance: Instance,
    strands: bool,
) -> None:
    assert shelf.machine is not None
    if folded is not None and folded.state == NULL and folded.fault is None:
        folded = folded.earlier
    found = stored_state(source, shelf.machine, row, folded, strands)
    if found is None or (found.version != row.version and found.fault is None):
        after = folded.seq if found and folded else 0
        found = _refold(source, reading, shelf, row, found, after, strands)
    instance.state = found.state
    if found.fault is not None:
        instance.amend(fault=found.fault)


def _refold(
    source: Source,
    reading: Reading,
    shelf: Shelf,
    row: Facts,
    start: Instance | None,
    after: int,
    strands: bool,
) -> Instance:
    machine, key, trace, base = shelf.machine, row.key, row.trace, source.base()
    assert machine is not None and shelf.seat is not None
    if base is not None and after < base.seq:
        start, after = None, base.seq
        part = base.only(machine.name, key) if trace.born <= base.seq else None
        if part is not None and (stored := part.instances.get(key)) is not None:
            start = decode_instance(machine, key, stored, part.v, after, source.lineage, strands)
    fold, after = (
        Fold([machine], lineage=source.lineage, strands=strands),
        max(after, trace.born - 1),
    )
    instances = fold.table(machine).instances
    instances[key] = start or Instance(machine.state())
    try:
        spans = reading.spans(shelf.seat, key, trace, after)
    except TableLost:
        raise _Overtaken from None
    for entries in source.events(machine.name, key, clip(spans, after, trace.seq)):
        fold.apply(entries)
    if (found := instances.get(key)) is None or found.version != row.version:
        raise _Overtaken
    return found
