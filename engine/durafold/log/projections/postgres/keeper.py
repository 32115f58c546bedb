"""The keeper whose result is tables in PostgreSQL.

Its settings, its lock and its cursor all end with each transaction, so a pooler may give the next
one another session.
"""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from durafold.core.errors import Error, StorageError, Unreachable, UsageError
from durafold.log.location import SCHEMA, Address, find
from durafold.log.projections.keepers import POSITIONS, TurnMissed
from durafold.log.projections.projection import Projection, ProjectionFailed

if TYPE_CHECKING:
    from psycopg import Connection

    from durafold.log.projections.postgres.lent_connection import LentConnection

_LOCK_NOT_AVAILABLE, _IN_FAILED_TRANSACTION = "55P03", "25P02"

_IS_LOG = """EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = {} AND relname IN ('log', 'appends', 'events') HAVING count(*) = 3
)"""

# The position is read after the lock is had, which needs READ COMMITTED. The TCP settings end the
# transaction of a run whose host has vanished. A log's schema is taken off the search path, since
# `DROP TABLE IF EXISTS events` must not find the log's: a role named durafold has it there unasked.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL tcp_keepalives_idle = %(probe)s;
    SET LOCAL tcp_keepalives_interval = %(probe)s;
    SET LOCAL tcp_user_timeout = %(silence)s;
    SET LOCAL lock_timeout = %(patience)s;
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock(%(lock)s);
    SELECT set_config('search_path', concat(string_agg(quote_ident(it), ',' ORDER BY n)), true)
    FROM unnest(current_schemas(false)) WITH ORDINALITY path (it, n)
    WHERE NOT {_IS_LOG.format("it")};
    SELECT quote_ident(current_schema()), {_IS_LOG.format("%(named)s")},
        to_regclass(quote_ident(current_schema()) || '.{POSITIONS}')::text
"""

# Committed by itself, so that the other projections need not wait for this one's first fold.
_CREATE = f"""
    SELECT pg_advisory_xact_lock(%s);
    CREATE TABLE IF NOT EXISTS {POSITIONS} (projection text PRIMARY KEY, position text NOT NULL);
    COMMIT
"""

_READ = f"SET LOCAL lock_timeout TO DEFAULT; SELECT position FROM {POSITIONS} WHERE projection = %s"

_WRITE = f"""
    INSERT INTO {{}}.{POSITIONS} VALUES (%s, %s)
    ON CONFLICT (projection) DO UPDATE SET position = excluded.position
"""


def _lock_key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{POSITIONS}/{name}".encode()).digest()[:8]) >> 1


class InPostgres:
    """Keeps a result in tables of the database at `url`. The result is a `psycopg.Connection`.

    `reset` is the SQL that drops those tables, if they exist, and creates them empty. It connects
    at once, and again whenever its connection has been closed or lost.
    """

    def __init__(self, url: str, *, reset: str) -> None:
        place = find(url) if isinstance(url, str) and url else None
        if not isinstance(place, Address) or not isinstance(reset, str):
            raise UsageError(
                "InPostgres takes a postgresql:// URL, since it makes its own connections, "
                "and the SQL that resets its tables"
            )
        self._address, self._reset = place, reset
        self._db = self._connect()
        self._schema = ""
        self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._db.close()

    def begin(self, projection: "Projection[Connection[Any]]") -> str | None:
        if not self._db.is_at_rest():
            raise UsageError(
                "the PostgreSQL connection is in a transaction: end it before the projection goes "
                "on, and give each run a keeper of its own"
            )
        self._begun = True
        if not self._db.closed:
            with contextlib.suppress(Unreachable):  # It may have ended since its last use.
                return self._begin(projection.name)
        self._db = self._connect()
        return self._begin(projection.name)

    def load(self, projection: "Projection[Connection[Any]]") -> "Connection[Any]":
        return self._db

    def reset(self, projection: "Projection[Connection[Any]]") -> "Connection[Any]":
        with self._translating(f"reset the tables of {projection.name!r}"):
            self._db.ask(self._reset)
        return self._db

    def commit(
        self, projection: "Projection[Connection[Any]]", position: str, result: "Connection[Any]"
    ) -> None:
        write = _WRITE.format(self._schema.replace("%", "%%"))
        with self._translating(f"commit {projection.name!r}"):
            self._db.take_back_and_commit(write, [projection.name, position])
        self._begun = False

    def rollback(self) -> None:
        if not self._begun:
            return
        self._begun, failure = False, sys.exception()
        deeper = self._explain(failure.__cause__) if isinstance(failure, ProjectionFailed) else None
        self._db.take_back_and_roll_back()
        if deeper is not None:
            raise deeper

    def _connect(self) -> "LentConnection":
        from durafold.log.projections.postgres.lent_connection import connect

        return connect(self._address)

    def _begin(self, name: str) -> str | None:
        db, address = self._db, self._address
        settings = {
            "probe": db.probe_seconds,
            "silence": db.silence_milliseconds,
            "patience": round(2000 * address.lease),
            "lock": _lock_key(name),
            "named": address.schema,
        }
        with self._translating(f"begin a transaction for {name!r}", waits_for_turn=True):
            db.autocommit = True
            [(self._schema, names_a_log, positions)] = db.ask(_BEGIN, settings)
            if address.schema != SCHEMA and not names_a_log:
                raise UsageError(
                    f"schema= in a URL names a log's schema, and {address} has no log there. Take "
                    "it out, and name your tables' schema in your SQL or in the search path"
                )
            if self._schema is None:
                raise UsageError(
                    f"the search path in {address} has no schema for the tables of {name!r}: "
                    "add one that exists, and that holds no durafold log"
                )
            if positions is None:
                db.ask(_CREATE, [_lock_key("")])
                db.ask(_BEGIN, settings)
            found = db.ask(_READ, [name])
            db.lend()
        return found[0][0] if found else None

    @contextlib.contextmanager
    def _translating(self, doing: str, waits_for_turn: bool = False) -> Iterator[None]:
        try:
            yield
        except self._db.Error as error:
            if waits_for_turn and error.sqlstate == _LOCK_NOT_AVAILABLE:
                raise TurnMissed(
                    f"{self._address} can't {doing}: another run has had its turn for "
                    f"{2 * self._address.lease:g} s. Try again, or end that run if it is stuck"
                ) from None
            problem = f"{self._address} can't {doing}: {self._db.failure}"
            raise self._explain(error) or StorageError(problem) from None

    def _explain(self, error: BaseException | None) -> Error | None:
        """What lies behind the error, if it is only a symptom."""
        db = self._db
        if db.breach:
            return UsageError(db.breach)
        if db.broken:
            return Unreachable(f"the connection to {self._address} was lost: {db.failure}")
        if getattr(error, "sqlstate", None) == _IN_FAILED_TRANSACTION:
            return UsageError(
                f"a projection went on after a statement had failed ({db.failure}), which spoils "
                "PostgreSQL's whole transaction: run a statement that may fail in "
                "`with db.transaction():`, and catch the error outside that"
            )
        return None
