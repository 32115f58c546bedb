"""A writer's session with the server, and the claims that live and die with it.

The append lock and every claim are advisory locks of the one session that also appends. So the
server, with no clock but its own, refuses the commit of a holder that has lost its claim: that
session is gone. It ends a session that says nothing for the length of the lease.
"""

import contextlib
import time
from collections.abc import Collection, Iterator

from durafold.core.errors import StorageError, Unreachable
from durafold.log.location import Address
from durafold.log.postgres.claims import PostgresClaim, take_claim
from durafold.log.postgres.connection import Connection, Line, number
from durafold.log.postgres.schema import lock_key
from durafold.log.store import Company

_LOCKS = """(
    SELECT classid::bigint << 32 | objid::bigint AS key, pid FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
) locks"""

# The server's timeout is only for idle sessions. These stopped in the middle of a message.
_END_STALLED = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY (ARRAY(SELECT pid FROM {_LOCKS} WHERE key = $1))
    AND (wait_event = 'ClientWrite' OR wait_event = 'ClientRead' AND state = 'active')
    AND state_change < clock_timestamp() - make_interval(secs => $2)
"""


class Sessions:
    """One session after another."""

    def __init__(self, address: Address) -> None:
        self.line = Line(address, True, self._greet)
        self._address = address
        self._presence = lock_key(address, "presence")
        self._joined: set[str] = set()
        self._looked_at = time.monotonic()

    def _greet(self, connection: Connection) -> None:
        self._joined = set()
        sql = (
            "SELECT set_config('idle_session_timeout', $1, false), pg_try_advisory_lock_shared($2)"
        )
        lease = round(self._address.lease * 1000)
        if not number(connection.call((sql, lease, self._presence))[0][1]):
            raise Importing(f"a log is being imported into {self._address}")

    def claim(self, connection: Connection, name: str, shard: int) -> PostgresClaim | None:
        return take_claim(connection, self._address, name, shard)

    def census(
        self, connection: Connection, names: Collection[str], shards: int
    ) -> dict[str, Company]:
        def member(name: str) -> int:
            return lock_key(self._address, "serves", name)

        try:
            rows = connection.call(
                *[
                    (f"SELECT WHERE pg_advisory_{verb}_shared($1) IS NULL", member(name))
                    for verb, some in [
                        ("lock", set(names) - self._joined),
                        ("unlock", self._joined - set(names)),
                    ]
                    for name in some
                ],
                (f"SELECT key, count(*) FROM {_LOCKS} WHERE pid <> pg_backend_pid() GROUP BY 1",),
            )
        except StorageError:
            connection.close()  # Or it would hold locks that nobody knows of.
            raise
        self._joined = set(names)
        others = {number(key): number(count) for key, count in rows}
        found = {
            name: Company(
                1 + others.get(member(name), 0),
                {
                    it
                    for it in range(shards)
                    if lock_key(self._address, "shard", name, it) in others
                },
            )
            for name in names
        }
        if any(company.taken for company in found.values()):
            self.end_the_stalled(connection)
        return found

    def end_the_stalled(self, connection: Connection) -> None:
        """When another session is in the way."""
        lease = self._address.lease
        if time.monotonic() - self._looked_at > lease / 4:
            self._looked_at = time.monotonic()
            with _unless_lost():  # This role may see that session, and have no right to end it.
                connection.call((_END_STALLED, self._presence, str(lease)))

    def holder(self, connection: Connection, key: int) -> str:
        sql = f"SELECT pid, application_name FROM {_LOCKS} JOIN pg_stat_activity USING (pid) "
        for pid, name in connection.call((sql + "WHERE key = $1", key)):
            return f"{name.decode(errors='replace') or 'a process'} (server process {number(pid)})"
        return "another process"


class Importing(Unreachable):
    """`load` has the log to itself."""


@contextlib.contextmanager
def _unless_lost() -> Iterator[None]:
    try:
        yield
    except Unreachable:
        raise
    except StorageError:
        pass
