"""The tables and functions of one log, and the names of its advisory locks.

A log of version 1, as in fixtures/logs/postgresql-1.sql, is read as it is, and migrated with
its first revision. Statements name no schema: a connection's search path is the log's.
"""

import hashlib
import os
import zlib

import msgspec

from durafold.core.errors import CorruptLog, LogMissing, UnsupportedFormat
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.location import Address
from durafold.log.postgres import table
from durafold.log.postgres.connection import Connection, Statement, number
from durafold.log.revisions import Revision
from durafold.log.table.schema import NAMES

VERSION = 2

_encode = msgspec.json.Encoder().encode

# An engine of version 1 that is still running does not look at the version again.
_GUARD = f"""
    IF current_setting('durafold.schema', true) IS DISTINCT FROM '{VERSION}' THEN
        RAISE 'this log has schema version {VERSION}: upgrade durafold';
    END IF;"""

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
    PRIMARY KEY (id, machine)
)""",
    """
CREATE TABLE base_parts (
    base bigint,
    place integer,
    crc bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (base, place)
)""",
    "ALTER TABLE log ADD base_id bigint, ADD erasing text",
    # An engine of version 1 that closes later would store states there, erased ones too.
    "ALTER TABLE snapshots ADD CONSTRAINT only_notes CHECK (strpos(machine, ':') > 0) NOT VALID",
    *table.DEFINITIONS,
)
ADDED = ("revisions", "engines", "base_parts", *NAMES)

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

# The table `snapshots` goes on with the notes of claims, whose names no machine can have.
_DROP_SNAPSHOTS = "DELETE FROM snapshots WHERE strpos(machine, ':') = 0"

_FUNCTIONS = (
    f"""
CREATE OR REPLACE FUNCTION append_events(
    after bigint, append_id bigint, machines text, key_crcs bigint[], crcs bigint[], lines text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    head appends;
    size bigint := octet_length(lines) + 100 * cardinality(crcs);  -- With rows and indexes.
BEGIN{_GUARD}
    SELECT * INTO head FROM appends ORDER BY last_seq DESC LIMIT 1;
    IF head.last_seq IS DISTINCT FROM after THEN
        RAISE 'the log ends at event %, not at %', head.last_seq, after;
    END IF;
    INSERT INTO events (seq, key_crc, crc, machine, entry)
    SELECT after + n, k, c, m, e
    FROM unnest(key_crcs, crcs, string_to_array(machines, E'\\n'), string_to_array(lines, E'\\n'))
        WITH ORDINALITY AS given (k, c, m, e, n);
    INSERT INTO appends VALUES (after + cardinality(crcs), head.bytes + size, append_id);
    RETURN size;
END $$""",
    f"""
CREATE OR REPLACE FUNCTION read_events(
    after bigint, of_machine text, of_key bigint,
    OUT first_kept bigint, OUT newest bigint, OUT kept_bytes bigint, OUT strays boolean,
    OUT after_id bigint, OUT upto bigint, OUT upto_id bigint, OUT crcs bytea, OUT lines text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    most_rows CONSTANT integer := 2000;
    most_bytes CONSTANT integer := 262144;
    cut bigint;
BEGIN{_GUARD}
    SELECT l.first_seq, head.last_seq, head.bytes - tail.bytes,
        (SELECT max(seq) FROM events) > head.last_seq,
        (SELECT id FROM appends WHERE last_seq = after)
    INTO first_kept, newest, kept_bytes, strays, after_id
    FROM log l
    JOIN appends tail ON tail.last_seq = l.first_seq - 1,
    (SELECT * FROM appends ORDER BY last_seq DESC LIMIT 1) head;
    IF newest IS NULL OR after >= newest OR after < first_kept - 1 THEN
        RETURN;
    END IF;

    -- A page ends with the append in which it grows too long, so it splits no commit.
    IF of_key IS NOT NULL THEN
        SELECT min(seq) INTO cut FROM (
            SELECT seq, row_number() OVER w AS n, sum(octet_length(entry)) OVER w AS size
            FROM (
                SELECT seq, entry FROM events WHERE key_crc = of_key AND seq > after
                ORDER BY seq LIMIT most_rows
            ) found WINDOW w AS (ORDER BY seq)
        ) sized WHERE n = most_rows OR size > most_bytes;
    ELSE
        SELECT last_seq INTO cut FROM appends
        WHERE bytes > most_bytes * CASE WHEN of_machine IS NULL THEN 2 ELSE 16 END
            + (SELECT bytes FROM appends WHERE last_seq <= after ORDER BY last_seq DESC LIMIT 1)
        ORDER BY bytes LIMIT 1;
    END IF;
    SELECT last_seq, id INTO upto, upto_id FROM appends
    WHERE last_seq >= least(cut, newest) ORDER BY last_seq LIMIT 1;

    IF of_key IS NOT NULL THEN
        SELECT string_agg(int8send(crc), ''), string_agg(entry, E'\\n') INTO crcs, lines FROM (
            SELECT crc, entry FROM events WHERE key_crc = of_key AND seq > after AND seq <= upto
            ORDER BY seq
        ) page;
    ELSE
        SELECT string_agg(int8send(crc), ''), string_agg(entry, E'\\n') INTO crcs, lines FROM (
            SELECT crc, entry FROM events
            WHERE seq > after AND seq <= upto AND machine = coalesce(of_machine, machine)
            ORDER BY seq
        ) page;
    END IF;
END $$""",
    """
CREATE OR REPLACE FUNCTION take_lock(
    main bigint, turnstile bigint, INOUT first_in_line boolean, impatient boolean, OUT held boolean
) LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    held := false;
    IF NOT (first_in_line OR impatient) THEN
        IF NOT pg_try_advisory_lock_shared(turnstile) THEN
            RETURN;
        END IF;
        PERFORM pg_advisory_unlock_shared(turnstile);
    END IF;
    held := pg_try_advisory_lock(main);
    IF NOT held THEN
        BEGIN
            PERFORM pg_advisory_lock(main);
            held := true;
        EXCEPTION WHEN lock_not_available THEN
            -- It may have been granted just as the time ran out.
            held := EXISTS (
                SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'
                AND granted AND (classid::bigint << 32 | objid::bigint) = main
            );
        END;
    END IF;
    IF held AND first_in_line THEN
        first_in_line := NOT pg_advisory_unlock(turnstile);
    ELSIF NOT (held OR first_in_line) THEN
        first_in_line := pg_try_advisory_lock(turnstile);
    END IF;
END $$""",
)


class Damage(CorruptLog):
    """`file` is the URL without its password, and `offset` a sequence number."""

    def __init__(self, address: Address, seq: int, problem: str) -> None:
        super().__init__(repr(address), seq, problem)

    def __str__(self) -> str:
        return (
            f"the log is damaged in {self.file} at event {self.offset}: {self.problem}. "
            "Restore the database from a backup"
        )


def lock_key(address: Address, *name: object) -> int:
    """Advisory locks are the whole database's, so each log's are told apart by its schema."""
    text = "/".join(map(str, ("durafold", address.schema, *name)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def key_crc(key: str) -> int:
    return zlib.crc32(key.encode(errors="replace"))


def new_append_id() -> int:
    return number(os.urandom(8))


def identity(connection: Connection, address: Address) -> str:
    """Raises LogMissing if the schema has no log."""
    if not connection.call(("SELECT to_regclass($1)::text", f'"{address.schema}".log'))[0][0]:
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
    steps = (*_ADDED_TABLES, _SHARE_RIGHTS, *_FUNCTIONS, f"UPDATE log SET version = {VERSION}")
    return [(sql,) for sql in (*steps, _DROP_SNAPSHOTS)]


def creating(connection: Connection, address: Address) -> list[Statement]:
    """A schema that is there already needs no right to create schemas."""
    name = f'"{address.schema}"'
    exists = connection.call(("SELECT to_regnamespace($1)::text", name))[0][0]
    definitions = (*_FIRST_TABLES, *_ADDED_TABLES, *_FUNCTIONS)
    return [(sql,) for sql in (*([] if exists else [f"CREATE SCHEMA {name}"]), *definitions)]


def starting(log: str, seq: int = 0) -> list[Statement]:
    """`seq` is that of the base, which is to follow."""
    return [
        ("INSERT INTO log (version, identity, first_seq) VALUES ($1, $2, 1)", VERSION, log),
        ("INSERT INTO appends VALUES ($1, 0, $2)", seq, new_append_id()),
    ]


def noting(erasing: Erasing | None) -> Statement:
    return "UPDATE log SET erasing = $1", None if erasing is None else _encode(erasing)


def adding_revision(revision: Revision) -> Statement:
    entry = _encode(revision)
    sql = "INSERT INTO revisions SELECT coalesce(max(position), 0) + 1, $1, $2 FROM revisions"
    return sql, zlib.crc32(entry), entry


def checked_revision(address: Address, crc: int, entry: bytes) -> Revision:
    if zlib.crc32(entry) != crc:
        raise Damage(address, 0, "a row of the table `revisions` fails its checksum")
    return msgspec.json.decode(entry, type=Revision)


def appending(entries: list[Entry], append_id: int) -> Statement:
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
