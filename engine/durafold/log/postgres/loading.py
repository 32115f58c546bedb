"""Fills a missing or empty log in PostgreSQL, in one transaction."""

import contextlib
from collections.abc import Iterable

from durafold.core.errors import LogMissing, OutcomeUnknown, Refused, Unreachable
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import has_erasure
from durafold.log.location import Address
from durafold.log.postgres import schema
from durafold.log.postgres.base import drafting
from durafold.log.postgres.connection import Connection, Statement, number
from durafold.log.postgres.revisions import adding, attendance
from durafold.log.postgres.source import END, page_of, reading
from durafold.log.revisions import Revision

_INTRODUCTION = (
    "SELECT set_config('application_name', 'an import by ' || current_setting('application_name'), "
    "true)",
)
"""For whoever waits for its lock."""


def load(
    address: Address,
    log: str,
    revisions: Iterable[Revision],
    base: NewBase | None,
    chunks: Iterable[list[Entry]],
) -> None:
    is_sent = False
    with contextlib.closing(Connection(address, writable=True)) as connection:
        try:
            with connection.transaction(may_stall=True):
                starting = schema.starting(log, base.seq if base else 0)
                connection.call(*_clearing(connection, address), *starting, *adding(revisions))
                for statement in drafting(base) if base else ():
                    connection.call(statement)
                erases = False
                for entries in chunks:
                    connection.call(schema.appending(entries, schema.new_append_id()))
                    erases = erases or has_erasure(entries)
                if erases:  # The export may have been made before its scrub.
                    connection.call(schema.ALL_IS_TO_BE_SCRUBBED)
                is_sent = True
        except Unreachable as error:
            if not is_sent:
                raise
            raise OutcomeUnknown(
                f"{error}. The log is there whole or not at all: `durafold verify` tells which"
            ) from None


def _clearing(connection: Connection, address: Address) -> list[Statement]:
    """No engine opens while the lock that this takes is held. One of schema 1 shares it."""
    presence = schema.lock_key(address, "presence")
    alone = number(connection.call(("SELECT pg_try_advisory_xact_lock($1)", presence))[0][0])
    if alone:
        connection.call(_INTRODUCTION, schema.locking(address))
    try:
        schema.identity(connection, address)
    except LogMissing:
        statements = schema.creating(connection, address)
    else:
        if newest := page_of(address, connection.call(reading(END))[0]).newest:
            raise Refused(
                "log_not_empty",
                f"the log in {address} has events up to {newest}: import into an empty schema",
            )
        alone = alone and all(attendance(connection, address).values())
        tables = ("log", "appends", *schema.ADDED)
        statements = schema.migrating(connection, address)
        statements += [(f"DELETE FROM {table}",) for table in tables]
    if not alone:
        raise Refused("log_in_use", f"another process has the log in {address} open: stop it first")
    return statements
