"""Projections whose result is a table, worked out from instances' states and pending effects."""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

import msgspec

from durafold.core.errors import UsageError
from durafold.core.machine import AnyMachine
from durafold.core.messages import Record
from durafold.log.base import Base, StoredTable
from durafold.log.entry import Entry
from durafold.log.fold import Fold
from durafold.log.projections.projection import Projection
from durafold.log.restore import from_base
from durafold.log.revisions import Lineage
from durafold.log.stored_states import decode_table, encode_table

R = TypeVar("R")

RowsOf = Callable[[Fold, str, str], dict[str, R]]
"""By name, the rows that an event of this machine and key can change."""


class Rows(Mapping[str, R]):
    """A table's rows by name, in order of name."""

    def __init__(self, table: "RowProjection[R]", fold: Fold) -> None:
        self._table, self._fold = table, fold
        self._known: dict[str, R] | None = None

    @property
    def _rows(self) -> dict[str, R]:
        if self._known is None:
            self._known = self._table.rows(self._fold)
        return self._known

    def __getitem__(self, name: str) -> R:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return repr(self._rows)


def _needs_entries(rows: Rows[R], record: Record) -> Rows[R]:
    raise UsageError("a built-in projection is run by project or follow: its fold can't be called")


class RowProjection(Projection[Rows[R]], Generic[R]):
    """With no `machines`, it has no states, and the pending effects of every machine."""

    def __init__(self, name: str, machines: list[AnyMachine], rows_of: RowsOf[R]) -> None:
        super().__init__(name, Rows[R], _needs_entries, machines)
        self.rows_of = rows_of

    def rows(self, fold: Fold) -> dict[str, R]:
        """Of any fold that has what it needs."""
        found: dict[str, R] = {}
        for name, table in fold.tables.items():
            for key in (
                table.instances if not self.machines or table.machine in self.machines else ()
            ):
                found.update(self.rows_of(fold, name, key))
        return dict(sorted(found.items()))

    @property
    def _edition(self) -> str:
        return " ".join([str(self.version), *(it._fingerprint for it in self.machines)])

    def _initial(self) -> Rows[R]:
        return self._from(None)

    def _apply(self, result: Rows[R], entries: list[Entry], lineage: Lineage) -> Rows[R]:
        result._fold.lineage = lineage
        result._fold.apply(entries)
        result._known = None
        return result

    def _start(self, result: Rows[R], base: Base, lineage: Lineage) -> Rows[R]:
        return self._from(base, lineage)

    def _encode(self, result: Rows[R]) -> bytes:
        tables = result._fold.tables
        return msgspec.json.encode({name: encode_table(table) for name, table in tables.items()})

    def _decode(self, data: bytes) -> Rows[R]:
        result = self._from(None)
        tables = result._fold.tables
        for name, stored in msgspec.json.decode(data, type=dict[str, StoredTable]).items():
            tables[name] = decode_table(
                tables[name].machine if name in tables else None, [stored], 0
            )
        return result

    def _from(self, base: Base | None, lineage: Lineage | None = None) -> Rows[R]:
        return Rows(self, from_base(base, self.machines, not self.machines, lineage=lineage))
