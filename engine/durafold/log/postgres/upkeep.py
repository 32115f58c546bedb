"""Rewrites the past of a log in PostgreSQL, for a compaction or an erasure.

The right to do so is a session, which each change checks.
"""

import itertools
import zlib
from collections.abc import Iterator

import msgspec

from durafold.log.base import NewBase
from durafold.log.erasure import Target, Targets, scrubbed
from durafold.log.location import Address
from durafold.log.postgres import base, schema
from durafold.log.postgres.connection import Row, Statement, number
from durafold.log.postgres.sessions import Ask, Session, Sessions
from durafold.log.postgres.source import decode_rows

_SWEEP_ROWS = 20_000
_EVENTS_AT_ONCE = 200

_SWEEP = """
    WITH gone AS (
        DELETE FROM {table} WHERE {seq} < least(
            (SELECT first_seq - {kept} FROM log), (SELECT min({seq}) FROM {table}) + $1
        ) RETURNING true
    ) SELECT count(*) FROM gone
"""

_NEWEST = f"""
    SELECT seq, crc, entry FROM events WHERE key_crc = $1 AND seq < $2 AND machine = $3
    ORDER BY seq DESC LIMIT {_EVENTS_AT_ONCE}
"""
_REPLACE = "UPDATE events SET entry = $2, crc = $3 WHERE seq = $1"

# A call that arrives after a later one fails, or a late sweep would delete the parts of a draft.
# It comes last, since a renewal of the session waits for that row.
_COUNT = """
    WITH counted AS (UPDATE sessions SET trades = $2 WHERE id = $1 AND trades <= $2 RETURNING id)
    SELECT WHERE require_session((SELECT id FROM counted)) IS NULL
"""

_END_TURNS = "DELETE FROM turns WHERE until < clock_timestamp()"
"""They name keys."""

_encode = msgspec.json.Encoder().encode


class PostgresUpkeep:
    def __init__(self, address: Address, sessions: Sessions, session: Session, ask: Ask) -> None:
        self._address, self._sessions, self._session, self._ask = address, sessions, session, ask
        self._install: Statement | None = None
        self._calls = 0

    def _call(self, *statements: Statement) -> list[Row]:
        """Each can be repeated, as it is if its connection is lost."""
        id, self._calls = self._session.id, self._calls + 1
        requiring = ("SELECT WHERE require_session($1) IS NULL", id)
        return self._ask(requiring, *statements, (_COUNT, id, self._calls))

    def draft(self, new: NewBase) -> None:
        self._install = None
        for statement in base.drafting(new):
            if self._install is not None:
                self._call(self._install)
            self._install = statement

    def install(self) -> None:
        assert self._install is not None
        self._call(self._install)

    def scrub(self, targets: Targets) -> None:
        changes = (
            change
            for (machine, key), target in targets.items()
            for change in self._changes(machine, key, target)
        )
        while some := list(itertools.islice(changes, _EVENTS_AT_ONCE)):
            self._call(*some)

    def _changes(self, machine: str, key: str, target: Target) -> Iterator[Statement]:
        """Newest first. Keys can share a checksum, so the rows are read, and judged here."""
        before, only = target.seq, {(machine, key): target}
        while True:
            rows = self._call((_NEWEST, schema.key_crc(key), before, machine.encode()))
            for seq, crc, line in rows:
                before = number(seq)
                (entry,) = decode_rows(self._address, before - 1, crc, line, narrowed=False)
                if (left := scrubbed(entry, only)) is not entry:
                    data = _encode(left)
                    yield _REPLACE, before, data, zlib.crc32(data)
            if len(rows) < _EVENTS_AT_ONCE:
                return

    def sweep(self) -> None:
        for table, seq, kept in [("events", "seq", 0), ("appends", "last_seq", 1)]:
            sql = _SWEEP.format(table=table, seq=seq, kept=kept)
            while number(self._call((sql, _SWEEP_ROWS))[0][0]):
                pass
        some = "SELECT ctid FROM base_parts WHERE base IS DISTINCT FROM (SELECT base_id FROM log)"
        sql = f"DELETE FROM base_parts WHERE ctid = ANY (ARRAY({some} LIMIT 200)) RETURNING true"
        while self._call((sql,)):
            pass
        self._ask(schema.locking(self._address), (_END_TURNS,))

    def drop_copies(self) -> None:
        """The migration has ended the snapshots of schema 1, and `sweep` does the rest."""

    def close(self) -> None:
        self._sessions.end(self._session)
