"""Writes a log in PostgreSQL. A batch takes one round trip."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from durafold.core.errors import LogMissing, OutcomeUnknown, StorageError, Unreachable
from durafold.core.indexing import spell_text
from durafold.log import server
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.erasure import Erasing
from durafold.log.location import Address
from durafold.log.postgres import (
    commits,
    going_live,
    loading,
    older_engines,
    rates,
    revisions,
    schema,
)
from durafold.log.postgres.connection import (
    AWAIT_STANDBYS,
    WITHOUT_WAITING,
    Connection,
    Line,
    Statement,
    awaiting_standbys,
    number,
)
from durafold.log.postgres.functions.commit import MOST_NEWS
from durafold.log.postgres.schema import Damage
from durafold.log.postgres.sessions import Session, Sessions
from durafold.log.postgres.source import END, PostgresSource, decode_rows
from durafold.log.postgres.upkeep import PostgresUpkeep
from durafold.log.rates import Asking, Grant
from durafold.log.revisions import Presence, Revision
from durafold.log.server import (
    Busy,
    Look,
    News,
    Outcome,
    Outlook,
    Proposal,
    Read,
    Returned,
    Standing,
    Taken,
    Trade,
    Verdict,
)
from durafold.log.store import Upkeep, older_engine
from durafold.log.table.reading import Seat, as_json
from durafold.log.table.rows import Facts
from durafold.log.table.schema import NAMES

T = TypeVar("T")

_SETTLE_PAUSE_SECONDS = 0.02

_COMPACTION_POINT = """
    SELECT greatest(last_seq, first_seq - 1) FROM log, (
        SELECT last_seq FROM appends WHERE bytes >= (SELECT max(bytes) FROM appends) - $1
        ORDER BY bytes LIMIT 1
    ) point
"""

# Under the lock. It writes, so its commit waits for the standbys that the batch's would have.
_VOID = "SELECT WHERE void_batch($1, $2) IS NULL"
_FIND_BATCH = """
    SELECT (SELECT max(last_seq) FROM appends WHERE last_seq > $2 AND id = $1), first_seq FROM log
"""

_APPENDED = ("events", "appends")
_BARRED = """
    SELECT relname::text FROM pg_class WHERE relname = ANY (string_to_array($2, ' ')::name[])
    AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
    AND NOT (has_table_privilege(oid, 'INSERT') AND has_table_privilege(oid, 'UPDATE'))
"""

_Told = list[tuple[int, int, bool, str, str]]
"""A read's position, its present `seq`, whether the log has all that it lacks, and those rows."""


class _Answer(msgspec.Struct, array_like=True):
    outcome: Outcome
    outlook: Outlook
    stale: list[int] = []
    stale_ids: list[int] = []
    taken: list[str] = []
    told: _Told | None = None
    has_woken: bool = False


_decode_answer = msgspec.json.Decoder(_Answer).decode
_decode_told = msgspec.json.Decoder(_Told).decode
_decode_traded = msgspec.json.Decoder(tuple[list[str], list[Taken], list[bool] | None]).decode
_decode_outlook = msgspec.json.Decoder(Outlook).decode


class PostgresStore(PostgresSource):
    """`patience` is how long to keep trying to learn the fate of a commit that got no answer."""

    _writable = True

    def __init__(self, address: Address, new_id: Callable[[], str], patience: float) -> None:
        super().__init__(address, confirming=True)
        self.lease = address.lease
        self._new_id = new_id
        self._patience = max(patience, address.lease)
        self._line = Line(address, True)
        self._line.patience = self._side.patience
        self._sessions = Sessions(address, self._ask, self._line)
        self._lock = schema.lock_key(address, "append")
        self._notify: Statement = ("SELECT pg_notify($1, '')", address.schema)
        self._seq, self._append_id = -1, 0
        """The end of the log, as it was last seen."""
        self._kept_bytes = self._first_seq = 0
        self._engine = schema.new_append_id() >> 1 & END | 1
        self._here: Collection[Presence] = ()

    def _aside(self, work: Callable[[Connection], T]) -> T:
        return self._past_the_stalled(lambda: super(PostgresStore, self)._aside(work))

    def _past_the_stalled(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Busy:
            self._sessions.end_the_stalled()
            raise

    def prepare(self) -> bool:
        with contextlib.suppress(Busy):
            self._identity = self._aside(self._find_or_create)
        return bool(self._identity)

    def _find_or_create(self, connection: Connection) -> str:
        """Empty while an import is under way."""
        presence = schema.lock_key(self.address, "presence")
        if not connection.call(("SELECT WHERE pg_try_advisory_xact_lock_shared($1)", presence)):
            return ""
        with contextlib.suppress(LogMissing):
            log = schema.identity(connection, self.address)
            if schema.restoring(connection, self.address):
                with connection.transaction():
                    connection.call(schema.locking(self.address))
                    connection.call(*schema.restoring(connection, self.address))
            return log
        with connection.transaction():
            connection.call(schema.locking(self.address))
            with contextlib.suppress(LogMissing):
                return schema.identity(connection, self.address)
            log = self._new_id()
            connection.call(*schema.creating(connection, self.address), *schema.starting(log))
            return log

    def load(
        self,
        identity: str,
        base: NewBase | None,
        chunks: Iterable[list[Entry]],
        revisions: Sequence[Revision] = (),
    ) -> None:
        loading.load(self.address, identity, revisions, base, chunks)

    def holder(self) -> str:
        sql = """
            SELECT pid, application_name FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND granted AND datname = current_database()
            AND (classid::bigint << 32 | objid::bigint) = $1
        """
        with contextlib.suppress(StorageError):
            for pid, name in self._ask((sql, self._lock), older_engines.with_claims(self.address)):
                who = name.decode(errors="replace") or "a process"
                return f"{who} (server process {number(pid)})"
        return "another process"

    def check_writable(self) -> None:
        """Raises if the server is read-only, or a commit lacks a right. It writes no row."""
        trials = [(f"INSERT INTO {it} SELECT * FROM {it} WHERE false",) for it in _APPENDED]
        barred = (_BARRED, self.address.schema, " ".join(("effects", *NAMES)))
        if rows := self._ask(*trials, barred):
            raise StorageError(f"{self.address} refuses writes to the table {rows[0][0].decode()}")

    def migrate(self) -> None:
        if not self.database.exists():
            if self._ask(older_engines.connected(self.address)):
                raise older_engine()
            self.add_revisions([])

    def add_revisions(self, added: Sequence[Revision]) -> None:
        """Not if others have been added since `lineage` was read."""
        known = len(self.lineage.revisions)

        def add(connection: Connection) -> None:
            with connection.transaction():
                connection.call(schema.locking(self.address))
                if len(revisions.read(connection, self.address)) == known:
                    migrating = schema.migrating(connection, self.address)
                    connection.call(*migrating, *revisions.adding(added), self._notify)

        self._aside(add)
        self.read_revisions()

    def attend(self, here: Collection[Presence], now: int) -> None:
        if not self._here:
            self._aside(revisions.forget_the_long_gone)
        self._here = here
        self._aside(lambda it: revisions.note(it, str(self._engine), here, self.lease))

    def take_starts(self, asking: Asking, now: int) -> Grant | None:
        return rates.take_starts(self._ask, self.address, asking)

    def note_held_back(self, reasons: Mapping[tuple[str, str], str], now: int, span: int) -> None:
        rates.note_held_back(self._ask, reasons, span / 1e6)

    # Commits.

    def key_checksum(self, key: str) -> int:
        return schema.key_crc(key)

    def _follow(self, outlook: Outlook) -> None:
        if outlook.kept_bytes is None:
            raise Damage(self.address, outlook.seq, "rows of the table `appends` are missing")
        if self._seq >= 0 and not outlook.is_same_history:
            raise Damage(
                self.address,
                self._seq,
                "the server no longer has that event as this process read it: it was restored, "
                "or a standby that lagged took its place",
            )
        if outlook.revisions > len(self.lineage.revisions):
            self.read_revisions()
        self._seq, self._append_id = outlook.seq, outlook.append_id
        self._kept_bytes, self._first_seq = outlook.kept_bytes, outlook.first_seq

    def commit(self, proposal: Proposal, most_keys: int) -> Verdict:
        entries, batch = proposal.entries, schema.new_append_id()
        places, before = commits.places_of(entries), self._seq
        values = [
            *(self._lock, batch, self._engine, str(proposal.turn), len(self.lineage.revisions)),
            *(before, self._append_id, most_keys, commits.numbers(sorted(proposal.fences))),
            *commits.parameters(proposal, places),
        ]
        sql = f"SELECT commit_batch({', '.join(f'${n + 1}' for n in range(len(values)))})"
        connection = self._line.connection()
        try:
            # A transaction that notifies holds a lock of the whole server until it is on disk, and
            # would make every log there wait for this one. So that is left to the next.
            answer = self._past_the_stalled(
                lambda: connection.call(
                    (sql, *values), AWAIT_STANDBYS, then=self._notify if entries else None
                )
            )
        except Unreachable as error:
            if not entries or (last := self._settle(batch, before, error)) is None:
                raise
            first, known = self._first_seq, len(self.lineage.revisions)
            after = last - len(entries)
            keys: list[int] | None = [] if after == before else None
            verdict = Verdict("done", Outlook(after, 0, True, first, self._kept_bytes, known, keys))
            verdict.was_in_doubt = True
        else:
            it = _decode_answer(answer[0][0])
            verdict = Verdict(it.outcome, it.outlook, it.stale, it.stale_ids, it.taken)
            verdict.has_woken = it.has_woken
            if it.told is not None:
                verdict.news = self._news_in(it.told, proposal.reads)
        self._follow(verdict.outlook)
        if verdict.outcome == "done" and entries:
            commits.renumber(entries, places, verdict.outlook.seq)
            self._seq, self._append_id = entries[-1].seq, batch
        return verdict

    def _settle(self, batch: int, before: int, lost: Unreachable) -> int | None:
        """The last `seq` of a batch whose answer was lost. If it has not landed, it never will."""
        deadline = time.monotonic() + self._patience
        asking = (
            schema.locking(self.address),
            (_VOID, batch, before),
            (_FIND_BATCH, batch, before),
        )
        while time.monotonic() < deadline and not self._line.patience.has_run_out:
            with contextlib.suppress(StorageError):
                found = self._past_the_stalled(lambda: self._line.connection().call(*asking))
                last, first_seq = found[0]
                if last:
                    return number(last)
                if number(first_seq) - 1 <= before:
                    return None
                break  # Compaction may have taken the evidence.
            time.sleep(_SETTLE_PAUSE_SECONDS)
        raise OutcomeUnknown(
            f"{lost}. The last commit may or may not be in the log: repeat it by its command_id"
        ) from None

    def look(self, seats: Sequence[Seat], most_keys: int, trade: Trade | None = None) -> Look:
        machines, editions = (commits.numbers([it[n] for it in seats]) for n in (0, 1))
        # In this order, so that a commit which asks for a review is known to have outdated a copy.
        statements: list[Statement] = [
            ("SELECT standings($1, $2)", machines, editions),
            ("SELECT outlook($1, $2, $3)", self._seq, self._append_id, most_keys),
        ]
        if trade is not None:
            wanted = [(it[0], spell_text(it[1]), *it[2:]) for it in trade.wanted]
            named = [(machine, spell_text(name), id) for machine, name, id in trade.named]
            asked = {"returned": trade.returned, "wanted": wanted, "named": named}
            held = {} if trade.held is None else {"held": dict.fromkeys(trade.held)}
            sql = "SELECT trade_effects($1, $2, $3, $4)"
            terms = (trade.session.id, trade.number, trade.horizon, as_json(asked | held))
            statements.append((sql, *terms))
            statements.insert(0, self._sessions.ending())
        statements.append(awaiting_standbys("(SELECT max(last_seq) FROM appends) <> $1", self._seq))
        then = self._notify if trade is not None and trade.returned else None
        answer = self._past_the_stalled(
            lambda: self._line.run(lambda it: it.call(*statements, then=then))
        )
        if not answer[1][0]:
            raise Damage(self.address, 0, "rows of the table `appends` or `log` are missing")
        self._follow(outlook := _decode_outlook(answer[1][0]))
        standings = msgspec.json.decode(answer[0][0] or b"[]", type=list[Standing | None])
        if trade is None:
            return Look(outlook, standings, [], [], [])
        if not answer[2][0]:
            trade.session.lose()
        return Look(outlook, standings, *_decode_traded(answer[2][0] or b"[[],[],null]"))

    def news(self, reads: Sequence[tuple[Read, int]]) -> News:
        asking: Statement = (
            "SELECT news($1, $2, $3, $4)",
            commits.numbers([it.seat.machine for it, _ in reads]),
            commits.texts([spell_text(it.name[1]) for it, _ in reads]),
            commits.numbers([it.seq for it, _ in reads]),
            commits.numbers([checked for _, checked in reads]),
        )
        told = _decode_told(self._ask(asking, AWAIT_STANDBYS)[0][0])
        return self._news_in(told, [it for it, _ in reads])

    def _news_in(self, told: _Told, reads: list[Read]) -> News:
        found: News = {}
        for n, present, is_kept, crcs, lines in told:
            read, stored = reads[n - 1], (bytes.fromhex(crcs), lines.encode())
            every = decode_rows(self.address, read.seq, *stored, narrowed=True)
            entries = [it for it in every if (it.machine, it.key) == read.name]
            is_whole = is_kept and entries and entries[-1].seq >= present
            found[n - 1] = entries if is_whole and len(every) < MOST_NEWS else None
            if any(it.upgrade for it in entries):
                self.read_revisions()
        return found

    def go_live(self, name: str, seat: Seat, owing: Iterable[list[Facts]]) -> None:
        going_live.go_live(self._ask, self.address, name, seat, owing)

    # Sessions, and the effects that they hold.

    def begin_session(self) -> Session:
        session = self._sessions.begin()
        assert session is not None
        return session

    def end_session(self, session: server.Session, returned: Sequence[Returned] = ()) -> bool:
        assert isinstance(session, Session)
        asked = as_json({"returned": returned})
        returning = ("SELECT trade_effects($1, $2, 0, $3)", session.id, END, asked)
        return self._sessions.end(session, schema.locking(self.address), returning)

    def leave_note(self, session: server.Session, id: str, note: str) -> None:
        sql = "UPDATE effects SET note = $3 WHERE id = $1 AND holder = $2"
        with contextlib.suppress(StorageError):
            self._ask(WITHOUT_WAITING, (sql, id, session.id, note))

    def reconsider(
        self, session: server.Session, machine: int, ids: Collection[str] | None
    ) -> None:
        which = "($3::text[] IS NULL OR id = ANY ($3))"
        sql = (
            "UPDATE effects SET declined = array_remove(declined, $1) "
            f"WHERE declined IS NOT NULL AND machine = $2 AND $1 = ANY (declined) AND {which}"
        )
        given = None if ids is None else commits.texts(list(ids))
        self._ask(schema.locking(self.address), WITHOUT_WAITING, (sql, session.id, machine, given))

    def listen(self, wanted: Callable[[], bool], on_news: Callable[[], None]) -> None:
        self._sessions.wants_news, self._sessions.on_news = wanted, on_news
        self._sessions.start()

    # The past.

    def outgrown(self, limit: int) -> bool:
        return self._kept_bytes > limit - limit // 8

    def follow_first_seq(self) -> int:
        return self._first_seq or self.first_seq()

    def compaction_point(self, keep_bytes: int) -> int:
        return number(self._ask((_COMPACTION_POINT, min(keep_bytes, END)))[0][0])

    def to_scrub(self) -> tuple[Erasing | None, int]:
        seq = self.last_seq()
        return self.erasing(), seq

    def note_scrubbed(self, upto: int) -> None:
        columns = (
            f"{it} = CASE WHEN erasing_until > $1 THEN {value} END"
            for it, value in [
                ("erasing_after", "$1"),
                ("erasing_until", "erasing_until"),
                ("erasing_due", "erasing_due"),
            ]
        )
        self.database.write([(f"UPDATE log SET {', '.join(columns)}", upto)])

    def seal(self, seq: int) -> None:
        """A row can be changed where it is."""

    def upkeep(self) -> Upkeep | None:
        self.migrate()
        if (session := self._sessions.begin(for_upkeep=True)) is None:
            return None
        return PostgresUpkeep(self.address, self._sessions, session, self._ask)

    def begin_closing(self) -> None:
        self._line.patience.is_closing = True

    def close(self) -> None:
        self.begin_closing()
        self._sessions.close()
        if self._here:
            with contextlib.suppress(StorageError):
                self._aside(lambda it: revisions.note(it, str(self._engine), self._here, 0))
        self._line.close()
        super().close()
