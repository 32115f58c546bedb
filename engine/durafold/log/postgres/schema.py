"""The tables of one log, and how they are created and migrated.

A log of version 1, as in fixtures/logs/postgresql-1.sql, is read as it is, and migrated with
its first revision. Statements name no schema: each call's search path is the log's.
"""

import os
import zlib

import msgspec

from durafold.core.errors import CorruptLog, LogMissing, UnsupportedFormat, UsageError
from durafold.log.entry import Entry
from durafold.log.location import Address
from durafold.log.postgres import rates, table
from durafold.log.postgres.connection import Connection, Statement, number
from durafold.log.postgres.connection import lock_key as lock_key
from durafold.log.postgres.functions import claims, commit, events, waits
from durafold.log.revisions import Revision
from durafold.log.table.schema import NAMES

VERSION = 2

_encode = msgspec.json.Encoder().encode

_FUNCTIONS = (*events.ALL, *commit.ALL, *claims.ALL, *waits.ALL, rates.TAKE_STARTS)

_FIRST_TABLES = (
    """
CREATE TABLE log (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version integer NOT NULL,
    identity text NOT NULL,
    first_seq bigint NOT NULL,
    base_crc bigint,
    base bytea
)""",
    """
CREATE TABLE appends (
    last_seq bigint PRIMARY KEY,
    bytes bigint NOT NULL UNIQUE,
    id bigint NOT NULL
)""",
    """
CREATE TABLE events (
    seq bigint PRIMARY KEY,
    key_crc bigint NOT NULL,
    crc bigint NOT NULL,
    machine text NOT NULL,
    entry text NOT NULL
)""",
    "CREATE INDEX events_by_key ON events (key_crc, seq)",
    "CREATE TABLE snapshots (machine text PRIMARY KEY, crc bigint NOT NULL, data bytea NOT NULL)",
)

_ADDED_TABLES = (
    """
CREATE TABLE revisions (
    position integer PRIMARY KEY,
    crc bigint NOT NULL,
    entry text NOT NULL
)""",
    """
CREATE TABLE engines (
    id text,
    machine text,
    revision integer NOT NULL,
    handlers boolean NOT NULL,
    seen timestamptz NOT NULL,
    lease interval NOT NULL,
    host text NOT NULL,
    PRIMARY KEY (id, machine)
)""",
    "CREATE TABLE hosts (id text PRIMARY KEY, seen timestamptz NOT NULL)",
    """
CREATE TABLE base_parts (
    base bigint,
    place integer,
    crc bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (base, place)
)""",
    "ALTER TABLE log ADD base_id bigint, ADD erasing_after bigint, ADD erasing_until bigint, "
    "ADD erasing_due bigint",
    "DROP TABLE snapshots",
    """
CREATE TABLE sessions (
    id bigint PRIMARY KEY,
    name text NOT NULL,
    upkeep boolean UNIQUE,
    seen timestamptz NOT NULL,
    lease interval NOT NULL,
    trades bigint NOT NULL DEFAULT 0
)""",
    """
CREATE TABLE effects (
    id text PRIMARY KEY,
    machine bigint NOT NULL,
    key text COLLATE "C" NOT NULL,
    name text NOT NULL,
    effect text COLLATE "C" NOT NULL,
    due bigint,
    holder bigint,
    tried boolean NOT NULL,
    note text NOT NULL DEFAULT '',
    declined bigint[],
    sleeper bigint,
    awaits text[],
    is_retry boolean NOT NULL DEFAULT false
)""",
    "CREATE INDEX effects_to_take ON effects (machine, effect, due) WHERE holder IS NULL",
    "CREATE INDEX effects_untried ON effects (machine, effect, due) "
    "WHERE holder IS NULL AND NOT is_retry",
    "CREATE INDEX effects_held ON effects (holder) WHERE holder IS NOT NULL",
    "CREATE INDEX effects_ending ON effects (machine, key) WHERE due IS NULL",
    "CREATE INDEX effects_declined ON effects (machine, key) WHERE declined IS NOT NULL",
    *waits.INDEXES,
    "CREATE TABLE voids (id bigint PRIMARY KEY, seen bigint)",
    """
CREATE TABLE turns (
    engine bigint PRIMARY KEY,
    since timestamptz NOT NULL,
    until timestamptz NOT NULL,
    names text[] NOT NULL
)""",
    *rates.TABLES,
    *table.DEFINITIONS,
)
ADDED = (
    *("revisions", "engines", "hosts", "base_parts", "sessions", "effects", "voids", "turns"),
    *("rates", "held_back"),
    *NAMES,
)

# Whoever may use the events may use the added tables, and the log's owner owns them.
_SHARE_RIGHTS = f"""
DO $$
DECLARE
    given record;
    added text;
BEGIN
    FOR given IN
        SELECT privilege_type, grantee FROM pg_class, aclexplode(relacl)
        WHERE oid = 'events'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON {", ".join(ADDED)} TO %s', given.privilege_type,
            CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END
        );
    END LOOP;
    SELECT relowner::regrole::text AS owner INTO given FROM pg_class WHERE oid = 'events'::regclass;
    FOREACH added IN ARRAY ARRAY{list(ADDED)} LOOP
        EXECUTE format('ALTER TABLE %I OWNER TO %s', added, given.owner);
    END LOOP;
END $$"""

# `to_regclass` only checks the right to the schema. Its answer may be what the session knew before
# it waited for a lock.
_HAS_LOG = """
    SELECT to_regclass(quote_ident($1) || '.log')::text FROM pg_class WHERE relname = 'log'
    AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
    AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = 'only_row')
"""
_NAMES_IN = """
    SELECT relname::text FROM pg_class WHERE relname = ANY (string_to_array($2, ' ')::name[])
    AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
"""


class Damage(CorruptLog):
    """`file` is the URL without its password, and `offset` a sequence number."""

    def __init__(self, address: Address, seq: int, problem: str) -> None:
        super().__init__(repr(address), seq, problem)

    def __str__(self) -> str:
        return (
            f"the log is damaged in {self.file} at event {self.offset}: {self.problem}. "
            "Restore the database from a backup"
        )


def locking(address: Address) -> Statement:
    """Takes the lock under which the log and its table change, until the transaction ends."""
    return "SELECT WHERE pg_advisory_xact_lock($1) IS NULL", lock_key(address, "append")


def key_crc(key: str) -> int:
    return zlib.crc32(key.encode(errors="replace"))


def new_append_id() -> int:
    return number(os.urandom(8))


def identity(connection: Connection, address: Address) -> str:
    """Raises LogMissing if the schema has no log."""
    if not connection.call((_HAS_LOG, address.schema)):
        raise LogMissing(f"there is no durafold log in {address}")
    version(connection, address)
    return connection.call(("SELECT identity FROM log",))[0][0].decode()


def version(connection: Connection, address: Address) -> int:
    rows = connection.call(("SELECT version FROM log",))
    if not rows:
        raise Damage(address, 0, "the table `log` has lost its row")
    if not 1 <= (found := number(rows[0][0])) <= VERSION:
        raise UnsupportedFormat(
            f"{address} has schema version {found}, and this durafold reads up to version "
            f"{VERSION}: upgrade durafold"
        )
    return found


def migrating(connection: Connection, address: Address) -> list[Statement]:
    """For one transaction, under the append lock."""
    if version(connection, address) == VERSION:
        return []
    if taken := _present(connection, address, ADDED):
        raise UsageError(
            f"{address} has a table {min(taken)!r} that is not durafold's, and the new version of "
            "the log needs that name: `export` the log, and `import` it into a `schema` of its own"
        )
    steps = (*_ADDED_TABLES, _SHARE_RIGHTS, *_FUNCTIONS, f"UPDATE log SET version = {VERSION}")
    return [(sql,) for sql in steps]


def _present(connection: Connection, address: Address, names: tuple[str, ...]) -> set[str]:
    return {it[0].decode() for it in connection.call((_NAMES_IN, address.schema, " ".join(names)))}


def restoring(connection: Connection, address: Address) -> list[Statement]:
    """The derived tables that were dropped. They come back empty, and so are rebuilt."""
    derived = ("effects", *NAMES)
    missing = set(derived) - _present(connection, address, derived)
    if not missing or version(connection, address) != VERSION:
        return []
    wanted = [(sql,) for sql in _ADDED_TABLES if missing.intersection(sql.split()[:8])]
    return [*wanted, (_SHARE_RIGHTS,)]


def creating(connection: Connection, address: Address) -> list[Statement]:
    """A schema that is there already needs no right to create schemas."""
    name = f'"{address.schema}"'
    exists = connection.call(("SELECT FROM pg_namespace WHERE nspname = $1", address.schema))
    if taken := _present(connection, address, ("log", "appends", "events", "snapshots", *ADDED)):
        raise UsageError(
            f"{address} has no durafold log, but has the table {min(taken)!r}, whose name that "
            "needs: choose another `schema` in the URL"
        )
    definitions = (*_FIRST_TABLES, *_ADDED_TABLES, *_FUNCTIONS)
    return [(sql,) for sql in (*([] if exists else [f"CREATE SCHEMA {name}"]), *definitions)]


def starting(log: str, seq: int = 0) -> list[Statement]:
    """`seq` is that of the base, which is to follow."""
    return [
        ("INSERT INTO log (version, identity, first_seq) VALUES ($1, $2, 1)", VERSION, log),
        ("INSERT INTO appends VALUES ($1, 0, $2)", seq, new_append_id()),
    ]


ALL_IS_TO_BE_SCRUBBED = ("UPDATE log SET erasing_after = 0, erasing_until = 0, erasing_due = 0",)


def adding_revision(revision: Revision) -> Statement:
    entry = _encode(revision)
    sql = "INSERT INTO revisions SELECT coalesce(max(position), 0) + 1, $1, $2 FROM revisions"
    return sql, zlib.crc32(entry), entry


def checked_revision(address: Address, crc: int, entry: bytes) -> Revision:
    if zlib.crc32(entry) != crc:
        raise Damage(address, 0, "a row of the table `revisions` fails its checksum")
    return msgspec.json.decode(entry, type=Revision)


def checksum(line: bytes, entry: Entry, stored: int) -> int:
    """What `stored` must be. Where the server has numbered the event, it has also written the
    numbers in front of `at`, and they are checked apart from the rest."""
    if stored < 1 << 32:
        return zlib.crc32(line)
    place = entry.seq - entry.commit if entry.commit else 0
    rest = zlib.crc32(line[line.find(b',"at":') :])
    return rest ^ place | (entry.seq % (1 << 30) + 1) << 32


def appending(entries: list[Entry], append_id: int) -> Statement:
    """For an import, whose events have their numbers."""
    lines = list(map(_encode, entries))
    return (
        "SELECT append_events($1, $2, $3, $4, $5, $6)",
        entries[0].seq - 1,
        append_id,
        "\n".join([entry.machine for entry in entries]).encode(),
        "{" + ",".join([str(key_crc(entry.key)) for entry in entries]) + "}",
        "{" + ",".join(map(str, map(zlib.crc32, lines))) + "}",
        b"\n".join(lines),
    )
