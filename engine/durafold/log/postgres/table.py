"""The table of instances of a log in PostgreSQL, in the log's own schema."""

import os
from collections.abc import Callable, Sequence

from durafold.core import limits
from durafold.log.postgres.connection import Row
from durafold.log.table import schema
from durafold.log.table.database import Columns, Dialect, Statement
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
    keyed=" WITH (fillfactor = 70)",
    end="(SELECT max(last_seq) FROM appends)",
)

DEFINITIONS = (*schema.tables(POSTGRES), *schema.field_indexes(limits.INDEXED_FIELDS))

# It takes a moment, however many rows there are. `delete_dropped` deletes them, a few at a time.
_DISCARD = (
    "DELETE FROM table_head",
    "DELETE FROM table_names",
    "UPDATE table_machines SET name = NULL",
    "UPDATE table_editions SET digest = NULL",
)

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
        self._exists = False

    def exists(self) -> bool:
        """A log of schema 1 has none."""
        self._exists = self._exists or bool(
            self._ask(("SELECT to_regclass('table_head')::text",))[0][0]
        )
        return self._exists

    def prepare(self, fields: int) -> bool:
        if self.exists():
            self._adopt_strays()
        return self._exists

    def _adopt_strays(self) -> None:
        self.write([(_ADOPT.format(table=it, owner=owner),) for it, (owner, _) in OWNED.items()])

    def read(self, statement: Statement) -> list[bytes]:
        return next(iter(self._ask(statement, *self._before_answering)), [])

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        rows = self._ask(self._lock, *statements)
        return rows[-1] if rows else []

    def new_id(self) -> int:
        return 1 << 46 | int.from_bytes(os.urandom(5))

    def check(self, thoroughly: bool) -> None:
        """The server is trusted with its own files."""
        self._adopt_strays()

    def discard(self) -> None:
        self.write([(sql,) for sql in _DISCARD])

    def wipe(self) -> None:
        """The server's files are not ours."""

    def close(self) -> None:
        pass
