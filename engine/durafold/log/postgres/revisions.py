"""The revisions of a log in PostgreSQL, and which of them have an engine open."""

from collections.abc import Collection, Iterable

import msgspec

from durafold.log.host_id import this_host
from durafold.log.location import Address
from durafold.log.postgres import schema
from durafold.log.postgres.connection import WITHOUT_WAITING, Connection, Statement, number
from durafold.log.revisions import LONGEST_ABSENCE, Attendance, Presence, Revision

_NOTE = """
    INSERT INTO engines
    SELECT $1, machine, revision, handlers, clock_timestamp(), make_interval(secs => $2), $4
    FROM json_to_recordset($3::json) AS given (machine text, revision integer, handlers boolean)
    ON CONFLICT (id, machine) DO UPDATE SET seen = excluded.seen, lease = excluded.lease
"""

# While the server was down nobody could be heard from, so that time does not count as absence.
_LEAVES = """
    CASE WHEN lease = '0' THEN seen ELSE greatest(seen, pg_postmaster_start_time()) + lease END
"""

# Of engines that are alike, only the one that was there last counts. A host is known for longer.
_FORGET = f"""
    WITH gone AS (
        DELETE FROM engines WHERE ctid = ANY (ARRAY(
            SELECT e.ctid FROM engines e JOIN (
                SELECT machine, revision, handlers, max(seen) AS last FROM engines GROUP BY 1, 2, 3
            ) alike USING (machine, revision, handlers)
            WHERE {_LEAVES} < greatest(last, clock_timestamp() - make_interval(secs => $1))
            FOR UPDATE OF e SKIP LOCKED
        )) RETURNING host, seen
    )
    INSERT INTO hosts SELECT host, max(seen) FROM gone GROUP BY host ORDER BY host
    ON CONFLICT (id) DO UPDATE SET seen = greatest(hosts.seen, excluded.seen)
"""
_FORGET_HOSTS = """
    DELETE FROM hosts WHERE id = ANY (ARRAY(
        SELECT id FROM hosts WHERE seen < clock_timestamp() - interval '90 days'
        FOR UPDATE SKIP LOCKED
    ))
"""

_ATTENDANCE = f"""
    SELECT machine, revision, handlers,
        (1e6 * extract(epoch FROM clock_timestamp() - max({_LEAVES})))::bigint
    FROM engines GROUP BY 1, 2, 3
"""


def read(connection: Connection, address: Address) -> list[Revision]:
    if schema.version(connection, address) < 2:
        return []
    rows = connection.call(("SELECT crc, entry FROM revisions ORDER BY position",))
    return [schema.checked_revision(address, number(crc), entry) for crc, entry in rows]


def adding(revisions: Iterable[Revision]) -> list[Statement]:
    """Readers look again when the row of `log` has changed."""
    return [*map(schema.adding_revision, revisions), ("UPDATE log SET version = version",)]


def note(connection: Connection, engine: str, here: Collection[Presence], lease: float) -> None:
    """An engine counts as open for `lease` seconds more. No standby need have that."""
    rows = msgspec.json.encode([it._asdict() for it in here]).decode()
    connection.call(
        WITHOUT_WAITING,
        (_NOTE, engine, str(lease), rows, this_host()),
    )


def forget_the_long_gone(connection: Connection) -> None:
    connection.call(WITHOUT_WAITING, (_FORGET, str(LONGEST_ABSENCE)), (_FORGET_HOSTS,))


def attendance(connection: Connection, address: Address) -> Attendance:
    if schema.version(connection, address) < 2:
        return {}
    return {
        Presence(machine.decode(), number(revision), bool(number(handlers))): max(
            number(away) / 1e6, 0.0
        )
        for machine, revision, handlers, away in connection.call((_ATTENDANCE,))
    }
