"""Appends to a log in PostgreSQL. A batch takes two round trips: lock and read, then append."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from durafold.core.errors import LogMissing, OutcomeUnknown, StorageError, Unreachable
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.location import Address
from durafold.log.postgres import loading, revisions, schema
from durafold.log.postgres.connection import Connection, Statement, number
from durafold.log.postgres.sessions import Importing, Sessions
from durafold.log.postgres.source import (
    END,
    Page,
    PostgresReader,
    PostgresSource,
    confirm,
    page_of,
    reading,
)
from durafold.log.postgres.upkeep import take_upkeep
from durafold.log.revisions import Presence, Revision
from durafold.log.store import Claim, Company, Upkeep, older_engine

T = TypeVar("T")

_PATIENCE = 20
"""Tries after which a waiter stops respecting the turnstile, whose holder may be suspended."""

_SETTLE_PAUSE_SECONDS = 0.02

# A write, so that its commit waits for the standbys that the append's own would have waited for.
_FIND_APPEND = "UPDATE appends SET id = id WHERE last_seq = $1 AND id = $2 RETURNING true"

_COMPACTION_POINT = """
    SELECT greatest(last_seq, first_seq - 1) FROM log, (
        SELECT last_seq FROM appends WHERE bytes >= (SELECT max(bytes) FROM appends) - $1
        ORDER BY bytes LIMIT 1
    ) point
"""


class _Cursor(PostgresReader):
    """Reads on the writer's session, which keeps that alive."""

    def __init__(self, store: "PostgresStore", after: int) -> None:
        super().__init__(store.address, store._fetch, after)
        self._store = store
        self.ahead: Page | None = None
        """The page that came with the lock."""
        self.level = False
        """It has read to the end under the lock that is still held."""

    def chunks(self) -> Iterator[list[Entry]]:
        if not self.level:
            yield from super().chunks()
            self.level = self._store._locked is not None

    def _next_page(self) -> Page:
        page, self.ahead = self.ahead, None
        return page or super()._next_page()


class PostgresStore(PostgresSource):
    """`patience` is how long to keep trying to learn the fate of a commit that got no answer."""

    _writable = True

    def __init__(self, address: Address, new_id: Callable[[], str], patience: float) -> None:
        super().__init__(address)
        self.lease: float | None = address.lease
        self._new_id = new_id
        self._patience = max(patience, address.lease)
        self._sessions = Sessions(address)
        self._main = schema.lock_key(address, "append")
        self._turnstile = schema.lock_key(address, "turnstile")
        self._cursor: _Cursor | None = None
        self._locked: Connection | None = None
        self._first_in_line: Connection | None = None
        self._tries = self._kept_bytes = 0
        self._appended = False
        self._engine = os.urandom(8).hex()
        self._here: Collection[Presence] = ()

    def _run(self, work: Callable[[Connection], T]) -> T:
        """Under the lock no other session will do, since it would not have the lock."""
        return self._sessions.line.run(work) if self._locked is None else work(self._locked)

    def _fetch(self, statement: Statement) -> Page:
        def fetch(connection: Connection) -> Page:
            page = page_of(self.address, connection.call(statement)[0])
            return self._learn(connection, confirm(connection, page))

        page = self._run(fetch)
        self._kept_bytes = page.kept_bytes
        return page

    def prepare(self) -> bool:
        try:
            self._identity = self._run(self._find_or_create)
        except Importing:
            return False
        return bool(self._identity)

    def _find_or_create(self, connection: Connection) -> str:
        with contextlib.suppress(LogMissing):
            return schema.identity(connection, self.address)
        if not number(connection.call(("SELECT pg_try_advisory_lock($1)", self._main))[0][0]):
            self._sessions.end_the_stalled(connection)
            return ""
        try:
            with contextlib.suppress(LogMissing):
                return schema.identity(connection, self.address)
            log = self._new_id()
            connection.call(*schema.creating(connection, self.address), *schema.starting(log))
            return log
        finally:
            connection.call(("SELECT pg_advisory_unlock($1)", self._main))

    def load(
        self,
        identity: str,
        base: NewBase | None,
        chunks: Iterable[list[Entry]],
        revisions: Sequence[Revision] = (),
    ) -> None:
        loading.load(self.address, identity, revisions, base, chunks)

    def add_revisions(self, added: Sequence[Revision]) -> None:
        """If the answer is lost, the next look at the log tells whether they are there."""
        connection = self._locked
        assert connection is not None
        connection.call(*schema.migrating(connection, self.address), *revisions.adding(added))
        self._fetch(reading(END))

    def attend(self, here: Collection[Presence], now: int) -> None:
        if not self._here:
            self._run(revisions.forget_the_long_gone)
        self._here = here
        self._run(lambda it: revisions.note(it, self._engine, here, self.address.lease))

    def cursor(self, after: int) -> PostgresReader:
        self._cursor = _Cursor(self, after)
        return self._cursor

    def try_lock(self) -> bool:
        cursor = self._cursor
        page = self._sessions.line.run(
            lambda it: self._take_lock(it, cursor.seq if cursor else END)
        )
        if cursor is not None:
            cursor.ahead, cursor.level = page, False
        return page is not None

    def _take_lock(self, connection: Connection, after: int) -> Page | None:
        """With the lock comes what follows `after`."""
        self._tries += 1
        first, impatient = self._first_in_line is connection, self._tries > _PATIENCE
        take = "SELECT * FROM take_lock($1, $2, $3, $4)", self._main, self._turnstile, first
        try:
            (in_line, held), row = connection.call((*take, impatient), reading(after))
            page = page_of(self.address, row)
            if number(held):
                self._learn(connection, confirm(connection, page))
        except Exception:
            connection.close()  # It may have the lock, which no rollback frees.
            raise
        self._first_in_line = connection if number(in_line) else None
        if not number(held):
            self._sessions.end_the_stalled(connection)
            return None
        self._locked, self._tries, self._kept_bytes = connection, 0, page.kept_bytes
        return page

    def unlock(self) -> None:
        """Others are notified here, not in the commit: a transaction that notifies holds a lock of
        the whole server until it is on disk, and would make every log there wait for this one."""
        locked, in_line, appended = self._locked, self._first_in_line, self._appended
        self._locked = self._first_in_line = None
        self._tries, self._appended = 0, False
        if self._cursor is not None:
            self._cursor.ahead, self._cursor.level = None, False
        with contextlib.suppress(Unreachable):  # The lock has gone with the session.
            if locked is not None and appended:
                sql = "SELECT pg_advisory_unlock($1), pg_notify($2, '')"
                locked.post((sql, self._main, self.address.schema))
            elif locked is not None:
                locked.post(("SELECT pg_advisory_unlock($1)", self._main))
            elif in_line is not None:
                in_line.post(("SELECT pg_advisory_unlock($1)", self._turnstile))

    def holder(self) -> str:
        try:
            return self._run(lambda it: self._sessions.holder(it, self._main))
        except Importing:
            return "an import"
        except StorageError:
            return "another process"

    def append(self, entries: list[Entry]) -> None:
        cursor, connection = self._cursor, self._locked
        assert cursor is not None and cursor.caught_up and connection is not None
        append_id = schema.new_append_id()
        try:
            size = connection.call(schema.appending(entries, append_id))[0][0]
            self._kept_bytes += number(size)
        except Unreachable as error:
            cursor.level = False
            if not self._has_landed(entries, append_id, error):
                raise
        self._appended = True
        cursor.seq, cursor.append_id = entries[-1].seq, append_id

    def _has_landed(self, entries: list[Entry], append_id: int, lost: Unreachable) -> bool:
        """Once another session has the lock, the one that was lost can commit nothing more."""
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            if self._locked is not None:
                self._locked.close()
                self._locked = None
            with contextlib.suppress(StorageError):
                connection = self._sessions.line.connection()
                if (page := self._take_lock(connection, END)) is not None:
                    if connection.call((_FIND_APPEND, entries[-1].seq, append_id)):
                        return True
                    if page.first_kept - 1 <= entries[-1].seq:
                        return False
                    break  # Compaction has taken the evidence.
            time.sleep(_SETTLE_PAUSE_SECONDS)
        raise OutcomeUnknown(
            f"{lost}. The last commit may or may not be in the log: repeat it by its command_id"
        ) from None

    def claim(self, machine: str, shard: int) -> Claim | None:
        return self._run(lambda it: self._sessions.claim(it, machine, shard))

    def census(self, names: Collection[str], shards: int) -> dict[str, Company]:
        return self._run(lambda it: self._sessions.census(it, names, shards))

    def _is_own(self, pid: int) -> bool:
        return (session := self._sessions.line.last) is not None and session.pid == pid

    def outgrown(self, limit: int) -> bool:
        return self._kept_bytes > limit - limit // 8

    def follow_first_seq(self) -> int:
        return self.first_seq()

    def compaction_point(self, keep_bytes: int) -> int:
        rows = self._run(lambda it: it.call((_COMPACTION_POINT, min(keep_bytes, END))))
        return number(rows[0][0])

    def migrate(self) -> None:
        connection, presence = self._locked, schema.lock_key(self.address, "presence")
        assert connection is not None
        if not self.database.exists():
            if not number(
                connection.call(("SELECT pg_try_advisory_xact_lock($1)", presence))[0][0]
            ):
                raise older_engine()
            self.add_revisions([])

    def note_erasing(self, erasing: Erasing | None) -> None:
        self._run(lambda it: it.call(schema.noting(erasing)))

    def seal(self, seq: int) -> None:
        """A row can be changed where it is."""

    def upkeep(self) -> Upkeep | None:
        return take_upkeep(self.address)

    def close(self) -> None:
        """Waits until the locks are free, for whoever opens or imports next."""
        if (session := self._sessions.line.last) is not None:
            with contextlib.suppress(StorageError):
                if self._here:
                    revisions.note(session, self._engine, self._here, 0)
                session.call(("SELECT pg_advisory_unlock_all()",))
            session.close()
        super().close()
