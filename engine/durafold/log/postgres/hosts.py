"""When each host last had an engine open on a log in PostgreSQL."""

from typing import NamedTuple

from durafold.log.location import LEASE_SECONDS
from durafold.log.postgres import schema
from durafold.log.postgres.connection import number
from durafold.log.postgres.source import PostgresSource

# An engine that has closed has no lease, and may be about to be started again. While the server
# was down nobody could be heard from, so that time does not count against a lease.
_HEARD = """
    SELECT host, (1e6 * extract(epoch FROM clock_timestamp() - max(seen)))::bigint,
        bool_or(until > clock_timestamp())
    FROM (
        SELECT host, seen, greatest(seen, pg_postmaster_start_time())
            + coalesce(nullif(lease, '0'), make_interval(secs => $1)) AS until
        FROM engines
        UNION ALL SELECT id, seen, seen FROM hosts
    ) signs
    GROUP BY host
"""


class Heard(NamedTuple):
    seconds_ago: float
    is_present: bool
    """Whether that was within a lease."""


def last_heard(source: PostgresSource) -> dict[str, Heard] | None:
    """By host, on the server's clock. None for a schema of version 1, which does not record it."""
    if source._aside(lambda it: schema.version(it, source.address)) < 2:
        return None
    return {
        host.decode(): Heard(max(number(ago) / 1e6, 0.0), bool(number(is_present)))
        for host, ago, is_present in source._ask((_HEARD, str(LEASE_SECONDS)))
    }
