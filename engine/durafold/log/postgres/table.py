"""The table of instances of a log in PostgreSQL, in the log's own schema.

A table that was dropped comes back when an engine of the schema's owner next opens. Of single rows
that were deleted, engines notice an effect's or an instance's, `verify` also a state's, and nothing
a command id's.
"""

import itertools
import os
from collections.abc import Callable, Sequence

from durafold.core import limits
from durafold.core.indexing import spell_text
from durafold.log.postgres.connection import Row
from durafold.log.table import schema
from durafold.log.table.database import Columns, Dialect, Statement, TableDamaged
from durafold.log.table.reading import Reading, Seat, as_json
from durafold.log.table.writing import OWNED


def _rows(parameter: str, columns: Columns) -> str:
    picked = (
        f"(value->>{n}){'::bigint' if kind is int else ''} AS {name}"
        for n, (name, kind) in enumerate(columns.items())
    )
    return f"(SELECT {', '.join(picked)} FROM jsonb_array_elements({parameter}::jsonb))"


POSTGRES = Dialect(
    _rows,
    lines="string_agg({}, chr(10))",
    among="= ANY (ARRAY({}))",
    for_each="{each}, LATERAL (SELECT name FROM {table} r WHERE {where} OFFSET 0) found",
    text='text COLLATE "C"',
    end="(SELECT max(last_seq) FROM appends)",
    facts="data || coalesce(owed, '') || coalesce(owed_changes, '')",
)

DEFINITIONS = (
    *schema.tables(POSTGRES),
    *schema.field_indexes(limits.INDEXED_FIELDS),
    "ALTER TABLE table_instances ADD owed text, ADD owed_changes text",  # See owed_apart.py.
    # With room in its page, a row is updated without touching its indexes.
    *(f"ALTER TABLE table_{it} SET (fillfactor = 70)" for it in ("instances", "states")),
)

# It takes a moment, however many rows there are. `delete_dropped` deletes them, a few at a time.
_DISCARD = (
    "DELETE FROM table_head",
    "DELETE FROM table_names",
    "UPDATE table_machines SET name = NULL",
    "UPDATE table_editions SET digest = NULL",
)

_UNMARK = "DELETE FROM effects WHERE due IS NULL AND key = ''"
"""The list then counts as emptied, and whoever may be running an effect is given time to stop."""

# A commit writes an instance and its effects together, so only one that is unchanged is judged.
_FIND_UNLISTED = """
    SELECT it->>0 FROM jsonb_array_elements($2::jsonb) it
    WHERE (it->>2)::bigint = (SELECT seq FROM table_instances WHERE machine = $1 AND key = it->>1)
    AND (SELECT name FROM table_machines WHERE id = $1) IS NOT NULL
    AND (
        SELECT holder IS NULL OR holder IN (SELECT id FROM sessions) FROM effects WHERE id = it->>0
    ) IS NOT true
    LIMIT 1
"""

# Rows whose owner was deleted get one that is dropped, or no erasure would ever reach them.
_ADOPT = """
    WITH RECURSIVE owners (id) AS (
        SELECT min({owner}) FROM {table}
        UNION ALL
        SELECT (SELECT min({owner}) FROM {table} WHERE {owner} > id) FROM owners
        WHERE id IS NOT NULL
    )
    INSERT INTO table_{owner}s (id) SELECT id FROM owners WHERE id IS NOT NULL
    ON CONFLICT DO NOTHING
"""


class PostgresDatabase:
    dialect = POSTGRES

    def __init__(
        self, ask: Callable[..., list[Row]], lock: Statement, before_answering: list[Statement]
    ) -> None:
        self._ask = ask
        self._lock, self._before_answering = lock, before_answering
        self._exists = self._has_lost_claims = False

    def exists(self) -> bool:
        """A log of schema 1 has none."""
        self._exists = self._exists or bool(
            self._ask(("SELECT to_regclass('table_head')::text",))[0][0]
        )
        return self._exists

    def prepare(self, fields: int) -> bool:
        if self.exists():
            self.write([(_ADOPT.format(table=it, owner=of),) for it, (of, _) in OWNED.items()])
        return self._exists

    def read(self, statement: Statement) -> list[bytes]:
        return next(iter(self._ask(statement, *self._before_answering)), [])

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        rows = self._ask(self._lock, *statements)
        return rows[-1] if rows else []

    def new_id(self) -> int:
        return 1 << 46 | int.from_bytes(os.urandom(5))

    def check(self, thoroughly: bool) -> None:
        """The server is trusted with its own files. But an effect whose row was deleted would
        never run, and nothing that reads the table would notice."""
        reading = Reading(self)
        for listing in (it for it in reading.survey().machines.values() if it.is_live):
            pages = reading.facts(Seat(listing.id), 0, schema.OWES)
            for page in itertools.islice(pages, None if thoroughly else 1):
                owed = [
                    [id, spell_text(it.key), it.trace.seq]
                    for it in page
                    for id, one in (it.owed or {}).items()
                    if not one.parked
                ]
                if self.read((_FIND_UNLISTED, listing.id, as_json(owed))):
                    self._has_lost_claims = True
                    raise TableDamaged("an effect is missing from its list of effects")

    def discard(self) -> None:
        self.write([(sql,) for sql in (*_DISCARD, *[_UNMARK] * self._has_lost_claims)])
        self._has_lost_claims = False

    def wipe(self) -> None:
        """The server's files are not ours."""

    def close(self) -> None:
        pass
