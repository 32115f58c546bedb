"""A claim in PostgreSQL: an advisory lock, and a note in a row of the table `snapshots`."""

import contextlib
import time
from collections.abc import Callable

from durafold.core.errors import StorageError
from durafold.log.location import Address
from durafold.log.postgres.connection import Connection, Row, Statement, number
from durafold.log.postgres.schema import lock_key

_MARGIN = 0.8
"""The part of the lease for which a claim counts as held, so that it lapses here first."""

_NOTE = "claim:"
"""Begins the name of a note's row. No machine's name has a colon."""

_SILENT_SECONDS = 2
"""The holder of a claim speaks ten times a second."""

# It waits for no disk. It can't fail either, since a posted statement that does ends the session.
_WRITE = """
    DO $$ BEGIN
        PERFORM set_config('synchronous_commit', 'off', true);
        {};
    EXCEPTION WHEN OTHERS THEN NULL;
    END $$
"""

_SILENT = f"""
    SELECT classid::bigint << 32 | objid::bigint, application_name,
        extract(epoch FROM clock_timestamp() - state_change)::bigint
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted AND datname = current_database()
    AND (state = 'idle' OR wait_event IN ('ClientRead', 'ClientWrite'))
    AND state_change < clock_timestamp() - interval '{_SILENT_SECONDS} seconds'
"""


class PostgresClaim:
    def __init__(
        self, connection: Connection, key: int, lease: float, row: str, note: bytes
    ) -> None:
        self._connection, self._key = connection, key
        self._lasts = _MARGIN * lease
        self._row, self._note = row, note
        self._released = False

    def valid(self) -> bool:
        connection = self._connection
        if self._released or connection.closed:
            return False
        return time.monotonic() - connection.heard < self._lasts

    def note(self) -> bytes:
        return self._note

    def leave(self, note: bytes, wait: bool) -> None:
        # A DO block takes no parameters, so the values are written out, as hex.
        row = f"convert_from(decode('{self._row.encode().hex()}', 'hex'), 'UTF8')"
        sql = f"DELETE FROM snapshots WHERE machine = {row}"
        if note:
            sql = (
                f"INSERT INTO snapshots VALUES ({row}, 0, decode('{note.hex()}', 'hex')) "
                "ON CONFLICT (machine) DO UPDATE SET data = excluded.data"
            )
        with contextlib.suppress(StorageError):
            (self._connection.call if wait else self._connection.post)((_WRITE.format(sql),))

    def release(self) -> None:
        self._released = True
        try:
            self._connection.call(("SELECT pg_advisory_unlock($1)", self._key))
        except StorageError:
            self._connection.close()


def take_claim(
    connection: Connection, address: Address, name: str, shard: int
) -> PostgresClaim | None:
    key, row = lock_key(address, "shard", name, shard), f"{_NOTE}{name}/{shard}"
    try:
        # Two statements, so that the second sees all that the lock's last holder wrote.
        taken, *notes = connection.call(
            ("SELECT pg_try_advisory_lock($1)", key),
            ("SELECT data FROM snapshots WHERE machine = $1", row),
        )
    except StorageError:
        connection.close()  # It may have the lock, which no rollback frees.
        raise
    if not number(taken[0]):
        return None
    return PostgresClaim(connection, key, address.lease, row, notes[0][0] if notes else b"")


def suspended_holders(
    ask: Callable[[Statement], list[Row]], address: Address
) -> dict[tuple[str, int] | None, str]:
    silent = {
        number(key): f"{name.decode(errors='replace') or 'a process'} (silent for {number(age)} s)"
        for key, name, age in ask((_SILENT,))
    }
    locks: dict[tuple[str, int] | None, int] = {None: lock_key(address, "append")}
    notes = ("SELECT machine FROM snapshots WHERE starts_with(machine, $1)", _NOTE)
    for (row,) in ask(notes) if silent else ():
        name, _, shard = row.decode().removeprefix(_NOTE).rpartition("/")
        locks[name, int(shard)] = lock_key(address, "shard", name, shard)
    return {what: silent[key] for what, key in locks.items() if key in silent}
