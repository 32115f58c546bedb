"""The table of instances of a log in PostgreSQL, in the log's own schema."""

import os
from collections.abc import Callable, Sequence

from durafold.core import limits
from durafold.log.postgres.connection import Row
from durafold.log.table import schema
from durafold.log.table.database import Columns, Dialect, Statement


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
)

DEFINITIONS = (*schema.tables(POSTGRES), *schema.field_indexes(limits.INDEXED_FIELDS))

# Until the server has analysed a table that has grown, it would rather sort than use an index.
_PLAN = (
    "SELECT set_config('enable_sort', 'off', true), set_config('enable_bitmapscan', 'off', true)",
)


class PostgresDatabase:
    dialect = POSTGRES

    def __init__(self, ask: Callable[..., list[Row]], lock: int) -> None:
        self._ask = ask
        self._lock = ("SELECT pg_advisory_xact_lock($1)", lock)
        self._exists = False

    def exists(self) -> bool:
        """A log of schema 1 has none."""
        self._exists = self._exists or bool(
            self._ask(("SELECT to_regclass('table_head')::text",))[0][0]
        )
        return self._exists

    def prepare(self, fields: int) -> bool:
        return self.exists()

    def read(self, statement: Statement) -> list[bytes]:
        return next(iter(self._ask(_PLAN, statement)[1:]), [])

    def write(self, statements: Sequence[Statement]) -> list[bytes]:
        rows = self._ask(_PLAN, self._lock, *statements)[2:]
        return rows[-1] if rows else []

    def new_id(self) -> int:
        return 1 << 46 | int.from_bytes(os.urandom(5))

    def check(self, thoroughly: bool) -> None:
        """The server is trusted with its own files."""

    def discard(self) -> None:
        self.write([(f"DELETE FROM {name}",) for name in schema.NAMES])

    def wipe(self) -> None:
        """The server's files are not ours."""

    def close(self) -> None:
        pass
