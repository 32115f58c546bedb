"""Engines of schema 1 that are still connected. The advisory locks of their sessions show them.

Each holds the lock "presence", shared, for as long as its session lasts, and an exclusive lock for
each shard whose effects it may be running. One that the migration has stopped lets its shards go
when its handlers have ended, and the server ends its session after a lease of silence.
"""

from durafold.log.location import Address
from durafold.log.postgres.connection import Statement, lock_key

# Today's code has "presence" only for a moment, in a transaction that has the lock $2 as well.
_FIND = """
    SELECT pid, application_name FROM (
        SELECT pid, mode, classid::bigint << 32 | objid::bigint AS key FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    ) held JOIN pg_stat_activity USING (pid)
    GROUP BY 1, 2
    HAVING bool_or(key = $1 AND mode = 'ShareLock') AND NOT bool_or(key = $2) AND {}
"""


def _finding(address: Address, condition: str) -> Statement:
    return _FIND.format(condition), lock_key(address, "presence"), lock_key(address, "transaction")


def connected(address: Address) -> Statement:
    """Gives a row for each: its server process, and its name."""
    return _finding(address, "true")


def with_claims(address: Address) -> Statement:
    return _finding(address, "bool_or(mode = 'ExclusiveLock')")
