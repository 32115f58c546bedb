"""Rights that last while their holder is heard from: to run effects, or to rewrite the past.

A session is a row with a lease on the server's clock, and its id is the fencing number that commits
check. Nobody takes over what it holds before that row is deleted, and a deleted one never returns.
One thread renews all of a store's sessions, whatever the engine is busy with, and listens.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from durafold.core.errors import StorageError
from durafold.core.locks import new_lock
from durafold.log.location import Address
from durafold.log.postgres import schema
from durafold.log.postgres.connection import WITHOUT_WAITING, Line, Row, Statement
from durafold.log.postgres.listening import TICK_SECONDS, Listener

Ask = Callable[..., list[Row]]

_MARGIN = 0.8
"""The part of the lease for which a session counts as held, so that it lapses here first."""

_BEAT_SECONDS = 1.0
"""The most between two renewals, so that a suspended holder is soon named."""

_BEGIN = """
    INSERT INTO sessions VALUES (
        $1, current_setting('application_name'), $2, clock_timestamp(), make_interval(secs => $3)
    )
    ON CONFLICT DO NOTHING
"""
_RENEW = "UPDATE sessions SET seen = clock_timestamp() WHERE id = $1 RETURNING true"

# A transaction of durafold's shares the first lock, and an engine of schema 1 the second. Each
# sends a request in one piece, and these stopped half way.
_END_STALLED = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY (ARRAY(
        SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND granted
        AND mode = 'ShareLock' AND (classid::bigint << 32 | objid::bigint) IN ($1, $2)
    ))
    AND datname = current_database() AND wait_event IN ('ClientRead', 'ClientWrite')
    AND state <> 'idle' AND state_change < clock_timestamp() - make_interval(secs => $3)
"""


class Session:
    def __init__(self, lease: float) -> None:
        self.id = schema.new_append_id() >> 1 | 1
        self.heard = time.monotonic()
        self._lasts, self._is_over = _MARGIN * lease, False

    def valid(self) -> bool:
        """From any thread. Once false, it stays so."""
        self._is_over = self._is_over or time.monotonic() - self.heard >= self._lasts
        return not self._is_over

    def lose(self) -> None:
        self._is_over = True


class Sessions:
    def __init__(self, address: Address, ask: Ask, own: Line) -> None:
        self.on_news: Callable[[], None] = lambda: None
        self.wants_news: Callable[[], bool] = lambda: False
        self._address, self._ask, self._own = address, ask, own
        self._live: list[Session] = []
        self._thread: threading.Thread | None = None
        self._guard = new_lock()
        self._is_closed = False

    def ending(self, session: int = 0) -> Statement:
        """Ends that session, and all that have lapsed."""
        lock = schema.lock_key(self._address, "append")
        return "SELECT WHERE end_sessions($1, $2) IS NULL", lock, session

    def begin(self, for_upkeep: bool = False) -> Session | None:
        """None if it is for upkeep, and another has that."""
        session, lease = Session(self._address.lease), self._address.lease
        beginning = (_BEGIN, session.id, "true" if for_upkeep else None, str(lease))
        if not self._ask(self.ending(), beginning, (_RENEW, session.id)):
            return None
        self._live = [*self._live, session]
        self.start()
        return session

    def end(self, session: Session, *first: Statement) -> bool:
        """False if the server can't be told. The lease then ends it."""
        session.lose()
        self._live = [it for it in self._live if it is not session]
        with contextlib.suppress(StorageError):
            notify = ("SELECT pg_notify($1, '')", self._address.schema)
            self._ask(WITHOUT_WAITING, *first, self.ending(session.id), notify)
            return True
        return False

    def end_the_stalled(self) -> None:
        """When a lock has been waited for in vain."""
        marks = [schema.lock_key(self._address, it) for it in ("transaction", "presence")]
        with contextlib.suppress(StorageError):  # This role may have no right to end that one.
            self._ask((_END_STALLED, *marks, str(self._address.lease)))

    def start(self) -> None:
        with self._guard:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="durafold", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        every = min(self._address.lease / 4, _BEAT_SECONDS)
        with contextlib.closing(Listener(self._address, True, self._own)) as listener:
            while not self._is_closed:
                if listener.wait(self.wants_news(), min(TICK_SECONDS, every / 2)):
                    self.on_news()
                for session in self._live:
                    if session.valid() and time.monotonic() - session.heard >= every:
                        with contextlib.suppress(StorageError):
                            _renew(listener.line, session)

    def close(self) -> None:
        for session in self._live:
            self.end(session)
        self._is_closed = True


def _renew(line: Line, session: Session) -> None:
    began = time.monotonic()
    if not line.run(lambda it: it.call(WITHOUT_WAITING, (_RENEW, session.id))):
        session.lose()
    elif session.valid():
        session.heard = began
