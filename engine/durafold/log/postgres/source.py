"""Reads a log in PostgreSQL, a page at a time, with no transaction open in between.

Appends are serialised, and each is visible before the next begins. So whatever a reader is shown
is a beginning of the log, and no event can turn up later behind one that it has seen.

A commit is hidden until the synchronous standbys have it, unless that wait is cut short: by the end
of its session, a cancellation or a restart of the server. Then it is visible, though a failover
would undo it. So a reader that acts on what it reads first makes sure that the standbys have it.

It does so with an empty `pg_logical_emit_message` after each read of others' commits. That costs a
round trip and a commit, and only where `synchronous_standby_names` is set.
"""

import contextlib
import itertools
import struct
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from durafold.core.errors import HistoryCompacted, LogMissing, UnreadableEvent
from durafold.core.locks import new_lock
from durafold.log.base import Base, BaseReplaced
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.location import Address
from durafold.log.postgres import revisions, schema
from durafold.log.postgres.base import read_base, stamp_of
from durafold.log.postgres.connection import (
    AWAIT_STANDBYS,
    Connection,
    Line,
    Row,
    Silent,
    Statement,
    number,
)
from durafold.log.postgres.listening import Listener
from durafold.log.postgres.schema import Damage
from durafold.log.postgres.table import PostgresDatabase
from durafold.log.revisions import Attendance, Lineage
from durafold.log.spans import Spans
from durafold.log.table.database import Database

T = TypeVar("T")

END = sys.maxsize
"""A page after this has only the log's bounds."""

_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_entries = msgspec.json.Decoder(Entry).decode_lines

_READ = """
    SELECT *, current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery(),
        (SELECT xmin FROM log)
    FROM read_events($1, $2, $3)
"""

_DURABILITY = "SELECT current_setting('fsync')::boolean, pg_is_in_recovery()"


class Page(Struct, frozen=True):
    """What `read_events` gives."""

    first_kept: int
    newest: int
    after_id: int | None
    """Of the append that ends where the page begins, if one does."""
    upto: int
    upto_id: int
    crcs: bytes
    lines: bytes
    has_standbys: bool
    """Synchronous ones."""
    stamp: bytes
    """Changes when the revisions do."""


class Durability(Struct, frozen=True):
    fsync: bool
    standby: bool


def reading(after: int, machine: str | None = None, key: str | None = None) -> Statement:
    return (
        _READ,
        min(after, END),
        None if machine is None else machine.replace("\0", "?").encode(errors="replace"),
        None if key is None else schema.key_crc(key),
    )


def page_of(address: Address, row: Row) -> Page:
    first_kept, newest, _, strays, after_id, upto, upto_id = map(number, row[:7])
    if not row[1] or strays:
        raise Damage(address, newest + 1, "rows of the table `appends` or `log` are missing")
    known = after_id if row[4] else None
    crcs, lines, has_standbys = row[7], row[8], bool(number(row[9]))
    return Page(first_kept, newest, known, upto, upto_id, crcs, lines, has_standbys, row[10])


def confirm(connection: Connection, page: Page) -> Page:
    """Waits until no failover can undo the page, which must have come over that connection."""
    if page.has_standbys and page.upto > connection.confirmed:
        try:
            connection.call(AWAIT_STANDBYS)
        except Silent as error:
            raise Silent(f"{error}, while it waited for its synchronous standby") from None
        connection.confirmed = page.newest
    return page


class PostgresReader:
    def __init__(
        self,
        address: Address,
        fetch: Callable[[Statement], Page],
        after: int,
        machine: str | None = None,
        key: str | None = None,
    ) -> None:
        self.seq = after
        self.append_id: int | None = None
        """Of the append that ends at `seq`. It tells this history from one that replaced it."""
        self.caught_up = False
        self._address, self._fetch = address, fetch
        self._machine, self._key = machine, key
        self._narrowed = machine is not None or key is not None
        if after + 1 < (first_kept := fetch(reading(END)).first_kept):
            raise HistoryCompacted(first_kept)

    def chunks(self) -> Iterator[list[Entry]]:
        self.caught_up = False
        while not self.caught_up:
            page = self._fetch(reading(self.seq, self._machine, self._key))
            if self.seq + 1 < page.first_kept:
                raise HistoryCompacted(page.first_kept)
            if self.append_id not in (None, page.after_id):
                raise Damage(
                    self._address,
                    self.seq,
                    "the server no longer has that event as this process read it: it was restored, "
                    "or a standby that lagged took its place",
                )
            self.append_id = page.after_id
            if page.upto:
                entries = self._decode(page)
                self.seq, self.append_id = page.upto, page.upto_id
                yield entries
            self.caught_up = self.seq >= page.newest

    def _decode(self, page: Page) -> list[Entry]:
        entries = decode_rows(self._address, self.seq, page.crcs, page.lines, self._narrowed)
        if self._narrowed:  # Keys can share a checksum.
            machine, key = self._machine, self._key
            return [it for it in entries if machine in (None, it.machine) and key in (None, it.key)]
        if [it.seq for it in entries] != list(range(self.seq + 1, page.upto + 1)):
            seqs = zip(itertools.count(self.seq + 1), [*(it.seq for it in entries), 0])
            missing = next(wanted for wanted, found in seqs if wanted != found)
            raise Damage(self._address, missing, "its row is missing")
        return entries


def decode_rows(
    address: Address, after: int, crcs: bytes, text: bytes, narrowed: bool
) -> list[Entry]:
    """Events as the server strings them together. `narrowed` ones need not follow each other."""
    lines = text.split(b"\n") if crcs else []
    stored = struct.unpack(f">{len(crcs) // 8}q", crcs)
    with contextlib.suppress(ValueError):
        entries: list[Entry] = _decode_entries(text) if lines else []
        if (
            len(entries) == len(lines)
            and tuple(map(schema.checksum, lines, entries, stored)) == stored
        ):
            return entries
    seq, which = after + 1, "its row, or a later one," if narrowed else "its row"
    for line, crc in zip(lines, stored, strict=False):
        try:
            entry = _decode_entry(line)
        except ValueError as error:
            if zlib.crc32(line) == crc:
                raise UnreadableEvent(
                    seq, "unknown type", f"its envelope is wrong: {error}"
                ) from None
            break
        if schema.checksum(line, entry, crc) != crc:
            break
        seq = entry.seq + 1
    raise Damage(address, seq, f"{which} fails its checksum")


class PostgresSource:
    """With `confirming`, it gives no event that a failover to a synchronous standby could undo."""

    _writable = False

    def __init__(self, address: Address, confirming: bool = False) -> None:
        self.address = address
        self.lineage = Lineage()
        self._confirming = confirming
        self._stamp = b""
        self._identity = ""
        self._side = Line(address, self._writable)
        self._side_guard = new_lock()
        self._closed = False
        self._base: tuple[tuple[int, int], Base] | None = None
        self.scratch: str | None = None
        self.database: Database = PostgresDatabase(
            self._ask, schema.locking(address), [AWAIT_STANDBYS] * confirming
        )

    def _aside(self, work: Callable[[Connection], T]) -> T:
        with self._side_guard:
            try:
                return self._side.run(work)
            finally:
                if self._closed:  # A subscriber may still be reading what it is owed.
                    self._side.close()

    def _ask(self, *statements: Statement) -> list[Row]:
        return self._aside(lambda connection: connection.call(*statements))

    def _page(self, statement: Statement) -> Page:
        def fetch(connection: Connection) -> Page:
            page = self._learn(connection, page_of(self.address, connection.call(statement)[0]))
            return confirm(connection, page) if self._confirming else page

        return self._aside(fetch)

    def _learn(self, connection: Connection, page: Page) -> Page:
        if page.stamp != self._stamp:
            if self._identity and self._identity != schema.identity(connection, self.address):
                raise LogMissing(
                    f"the log that this process opened in {self.address} is gone, and another has "
                    "taken its place: open it again"
                )
            self.lineage.learn(revisions.read(connection, self.address))
            self._stamp = page.stamp
        return page

    def read_revisions(self) -> Lineage:
        self._page(reading(END))
        return self.lineage

    def attendance(self, now: int) -> Attendance:
        """By the server's clock."""
        return self._aside(lambda it: revisions.attendance(it, self.address))

    def durability(self) -> Durability:
        return Durability(*(bool(number(it)) for it in self._ask((_DURABILITY,))[0]))

    def identity(self) -> str:
        if not self._identity:
            self._identity = self._aside(lambda it: schema.identity(it, self.address))
        return self._identity

    def first_seq(self) -> int:
        return self._page(reading(END)).first_kept

    def last_seq(self) -> int:
        return self._page(reading(END)).newest

    def base(self) -> Base | None:
        while (stamp := stamp_of(self._ask)) is not None:
            with contextlib.suppress(BaseReplaced):
                if (known := self._base) is None or known[0] != stamp:
                    known = self._base = stamp, read_base(self._ask, self.address, stamp)
                return known[1]
        return None

    def erasing(self) -> Erasing | None:
        sql = "SELECT erasing_after, erasing_until, erasing_due FROM log WHERE erasing_due >= 0"
        rows = self._ask((sql,)) if self.database.exists() else []
        return Erasing(*map(number, rows[0])) if rows else None

    def reader(self, after: int) -> PostgresReader:
        return PostgresReader(self.address, self._page, after)

    def select(self, after: int, machine: str | None, key: str | None) -> PostgresReader:
        return PostgresReader(self.address, self._page, after, machine, key)

    def events(self, machine: str, key: str, spans: Spans) -> Iterator[list[Entry]]:
        """The server has an index of its own, so only the bounds matter."""
        selection = self.select(spans[0] - 1, machine, key) if spans else None
        for entries in selection.chunks() if selection else ():
            if some := [it for it in entries if it.seq <= spans[-1]]:
                yield some
            if selection is not None and selection.seq >= spans[-1]:
                return

    def changes(self) -> Generator[bool, None, None]:
        listener = Listener(self.address, self._writable)
        try:
            while True:
                yield listener.wait(wanted=True)
        finally:
            listener.close()

    def close(self) -> None:
        with self._side_guard:
            self._closed = True
            self._side.close()
