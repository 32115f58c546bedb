"""What compaction leaves in place of the first events. It is data, not a cache.

It comes in small parts, in the order of machine and key, so that it is written and read as a
stream, and one instance can be looked up.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from durafold.core.errors import HistoryCompacted, UnreadableEvent
from durafold.log.instances import Owed, Unsettled
from durafold.log.receipts import Outcome, Remembered, digest
from durafold.log.revisions import FIRST

T = TypeVar("T")

PART_BYTES = 64 << 10

_encode = msgspec.json.Encoder().encode


class BaseReplaced(HistoryCompacted):
    """While it was read, by a compaction or an erasure. To start over is enough."""

    def __str__(self) -> str:
        return "the base snapshot was replaced while it was being read: try again"


class StoredInstance(Struct, array_like=True, gc=False):
    state: Raw
    version: int
    owed: dict[str, Owed] | None
    revision: int = FIRST
    extra: Unsettled | None = None
    born: int = 0
    """The `seq` of its first event. Below 0 where only the order is known."""
    at: int = 0
    """The time of its last event, or 0."""


class StoredTable(Struct):
    v: int
    """The version of the state class."""
    instances: dict[str, StoredInstance]
    remembered: list[Remembered] = []


class _FirstTable(StoredTable):
    """Of format 1, in which a machine has one."""

    receipts: list[tuple[str, str, int, list[Outcome]]] = []


class Maker(Struct, frozen=True):
    """The code whose states a base holds for one machine."""

    revision: int
    reducer: str
    since: int
    """The `seq` of the last base before this one that other code made, or 0."""
    seq: int


class Part(Struct, frozen=True):
    machine: str
    last: str
    """The last key that has an instance in it, or in that machine's parts before it."""
    table: Raw


class NewBase(NamedTuple):
    seq: int
    makers: dict[str, Maker]
    parts: Iterable[Part]


class Listed(Struct, array_like=True, frozen=True):
    """Where a store keeps a part."""

    last: str
    place: int
    size: int


class Manifest(Struct):
    makers: dict[str, Maker]
    parts: dict[str, list[Listed]] = {}

    def add(self, part: Part, place: int, size: int) -> None:
        self.parts.setdefault(part.machine, []).append(Listed(part.last, place, size))


class Base:
    """Reading it may raise BaseReplaced."""

    def __init__(
        self, seq: int, manifest: Callable[[], Manifest], read: Callable[[Listed], Raw]
    ) -> None:
        self.seq = seq
        self._get_manifest, self._read = manifest, read
        self._last: tuple[Listed, StoredTable] | None = None

    @cached_property
    def _manifest(self) -> Manifest:
        return self._get_manifest()

    @property
    def machines(self) -> list[str]:
        return list(self._manifest.parts)

    def maker(self, machine: str) -> Maker | None:
        return self._manifest.makers.get(machine)

    def parts(self, machine: str) -> Iterator[Part]:
        for listed in self._manifest.parts.get(machine, ()):
            yield Part(machine, listed.last, self._read(listed))

    def tables(self, machine: str) -> Iterator[StoredTable]:
        return (parse(it.table, self.seq) for it in self.parts(machine))

    def only(self, machine: str, key: str) -> StoredTable:
        """With that instance, if there is one, and nothing else."""
        parts = self._manifest.parts.get(machine, [])
        if (n := bisect.bisect_left(parts, key, key=lambda it: it.last)) == len(parts):
            return StoredTable(0, {})
        if (last := self._last) is None or last[0] is not parts[n]:
            last = self._last = parts[n], parse(self._read(parts[n]), self.seq)
        found = last[1].instances.get(key)
        return StoredTable(last[1].v, {key: found} if found else {})

    def copy(self) -> NewBase:
        parts = (part for machine in self.machines for part in self.parts(machine))
        return NewBase(self.seq, dict(self._manifest.makers), parts)

    def check(self) -> None:
        for _ in self.copy().parts:
            pass


class WholeBase(Base):
    """Of format 1. It is read in one piece, and then cut into parts in memory."""

    def __init__(self, seq: int, tables: Callable[[], dict[str, Raw]]) -> None:
        parts: list[Raw] = []

        def manifest() -> Manifest:
            found = Manifest({})
            for machine, data in sorted(tables().items()):
                found.makers[machine] = Maker(0, "", seq, seq)
                for part in _cut(machine, parse_as(_FirstTable, data, seq)):
                    parts.append(part.table)
                    found.add(part, len(parts) - 1, len(part.table))
            return found

        super().__init__(seq, manifest, lambda listed: parts[listed.place])

    def maker(self, machine: str) -> Maker:
        return Maker(0, "", self.seq, self.seq)


class FirstBase(Struct):
    """As format 1 stores it."""

    seq: int
    machines: dict[str, Raw]


def _cut(machine: str, table: _FirstTable) -> Iterator[Part]:
    items: list[tuple[str, Remembered | StoredInstance]] = []
    for key, command_id, commit, outcomes in table.receipts:
        for outcome in outcomes:
            outcome.v = table.v
        items.append((key, Remembered(key, digest(key, command_id), commit, 0, outcomes)))
    for born, (key, instance) in enumerate(table.instances.items(), -len(table.instances)):
        instance.born = born
        items.append((key, instance))
    return into_parts(machine, table.v, sorted(items, key=lambda it: it[0]))


def into_parts(
    machine: str, v: int, items: Iterable[tuple[str, Remembered | StoredInstance]]
) -> Iterator[Part]:
    """`items` are in the order of their keys, and an instance follows its command ids."""
    instances: dict[str, Raw] = {}
    remembered: list[Raw] = []
    last, size = "", 0

    def part() -> Part:
        table = {"v": v, "instances": instances, "remembered": remembered}
        return Part(machine, last, Raw(_encode(table)))

    for key, item in items:
        data = Raw(_encode(item))
        if isinstance(item, Remembered):
            remembered.append(data)
        else:
            instances[last := key] = data
        if (size := size + len(key) + len(data)) >= PART_BYTES:
            yield part()
            instances, remembered, size = {}, [], 0
    if size:
        yield part()


def parse(data: Raw, seq: int) -> StoredTable:
    return parse_as(StoredTable, data, seq)


def parse_as(shape: type[T], data: Raw, seq: int) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (ValueError, RecursionError) as error:
        raise UnreadableEvent(seq, "the base snapshot", str(error)) from None
