"""Rewrites the past of a log in PostgreSQL, for a compaction or an erasure.

It has a session of its own, which holds the right to do so and makes every change.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator

import msgspec

from durafold.core.errors import StorageError
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Target, Targets, scrubbed
from durafold.log.location import Address
from durafold.log.postgres import base, schema
from durafold.log.postgres.connection import Connection, Statement, number
from durafold.log.postgres.schema import Damage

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

# It is silent while a compaction sorts the events, however long that takes.
_TAKE = "SELECT pg_try_advisory_lock($1), set_config('idle_session_timeout', '0', false)"

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Entry).decode


class PostgresUpkeep:
    def __init__(self, address: Address, connection: Connection) -> None:
        self._address, self._connection = address, connection
        self._install: Statement | None = None

    def draft(self, new: NewBase) -> None:
        self._install = None
        for statement in base.drafting(new):
            if self._install is not None:
                self._connection.call(self._install)
            self._install = statement

    def install(self) -> None:
        assert self._install is not None
        self._connection.call(self._install)

    def scrub(self, targets: Targets) -> None:
        changes = (
            change
            for (machine, key), target in targets.items()
            for change in self._changes(machine, key, target)
        )
        while some := list(itertools.islice(changes, _EVENTS_AT_ONCE)):
            self._connection.call(*some)

    def _changes(self, machine: str, key: str, target: Target) -> Iterator[Statement]:
        """Newest first. Keys can share a checksum, so the rows are read, and judged here."""
        before, only = target.seq, {(machine, key): target}
        while True:
            rows = self._connection.call((_NEWEST, schema.key_crc(key), before, machine.encode()))
            for seq, crc, line in rows:
                before = number(seq)
                if zlib.crc32(line) != number(crc):
                    raise Damage(self._address, before, "its row fails its checksum")
                if (left := scrubbed(entry := _decode(line), only)) is not entry:
                    data = _encode(left)
                    yield _REPLACE, before, data, zlib.crc32(data)
            if len(rows) < _EVENTS_AT_ONCE:
                return

    def sweep(self) -> None:
        for table, seq, kept in [("events", "seq", 0), ("appends", "last_seq", 1)]:
            sql = _SWEEP.format(table=table, seq=seq, kept=kept)
            while number(self._connection.call((sql, _SWEEP_ROWS))[0][0]):
                pass
        some = "SELECT ctid FROM base_parts WHERE base IS DISTINCT FROM (SELECT base_id FROM log)"
        sql = f"DELETE FROM base_parts WHERE ctid = ANY (ARRAY({some} LIMIT 200)) RETURNING true"
        while self._connection.call((sql,)):
            pass

    def drop_copies(self) -> None:
        """The migration has ended the snapshots of schema 1, and `sweep` does the rest."""

    def close(self) -> None:
        with contextlib.suppress(StorageError):  # It waits until the lock is free.
            self._connection.call(("SELECT pg_advisory_unlock_all()",))
        self._connection.close()


def take_upkeep(address: Address) -> PostgresUpkeep | None:
    with contextlib.ExitStack() as undo:
        connection = Connection(address, writable=True)
        undo.callback(connection.close)
        if not number(connection.call((_TAKE, schema.lock_key(address, "upkeep")))[0][0]):
            return None
        undo.pop_all()
    return PostgresUpkeep(address, connection)
