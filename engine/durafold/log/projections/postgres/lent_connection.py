"""A psycopg connection whose transaction can be lent to a fold, which can't end it unnoticed.

the fold                   what stops it
-------------------------  ----------------------------------------------------------------
commit(), rollback()       they are refused here, and send nothing
COMMIT in SQL              the server runs a held cursor at a commit, and ours fails
ROLLBACK in SQL            the server reports that a local setting is undone, and from then on
                           every statement is refused here
hides a failed statement   the server refuses all that follows, the position too
"""

import contextlib
import math
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from durafold.log.location import Address
from durafold.log.postgres.connection import dial, first_line

# isort: split
# After `connection`, which says how to install it.
import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow, tuple_row

_LEASES_OF_SILENCE = 6
"""After which TCP gives the other end up. A statement of fold's may take any time."""

_LEND = """
    SET LOCAL application_name = %s;
    DECLARE durafold_guard CURSOR WITH HOLD FOR
        SELECT current_setting('only the keeper of a projection may commit')
"""

_BREACH = (
    "a projection must leave PostgreSQL's transaction to its keeper: take commit(), rollback(), "
    "close(), `with db:`, COMMIT and ROLLBACK out of fold and reset"
)
_AFTER_ROLLBACK = (
    ". If a statement came after a ROLLBACK in the same call, it was kept without its position: "
    "raise the projection's version, to rebuild it"
)


class LentConnection(psycopg.Connection[TupleRow]):
    probe_seconds = silence_milliseconds = 0
    breach = ""
    """How the borrower tried to end the transaction, in words for the user."""
    failure = ""
    """Of the last statement that failed for a reason of its own."""
    _mark: bytes | None = None
    """The application name of the transaction that is lent."""

    def ask(
        self, sql: str, values: Sequence[object] | Mapping[str, object] | None = None
    ) -> list[TupleRow]:
        """Any number of statements in one round trip, whatever factories the user has set. It
        gives the rows of the last."""
        with psycopg.ClientCursor(self, row_factory=tuple_row) as cursor:
            cursor.execute(sql.encode(), values)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else []

    def is_at_rest(self) -> bool:
        return self.closed or self.pgconn.transaction_status == TransactionStatus.IDLE

    def lend(self) -> None:
        self.ask(_LEND, [f"durafold fold in process {os.getpid()} on {socket.gethostname()}"[:63]])
        self._mark = self.pgconn.parameter_status(b"application_name")

    def take_back_and_commit(self, last: str, values: Sequence[object]) -> None:
        """The cursor is there only in the transaction that was lent."""
        self._refuse_after_a_breach()
        self._mark = None
        self.ask(f"CLOSE durafold_guard; {last}; COMMIT", values)

    def take_back_and_roll_back(self) -> None:
        self._mark = None
        if not self.breach and not self.is_at_rest():
            with contextlib.suppress(psycopg.Error):
                self.ask("ROLLBACK")
        if self.breach or not self.is_at_rest():
            self.close()
        self.breach = ""

    def commit(self) -> None:
        self._refuse_if_lent()
        super().commit()

    def rollback(self) -> None:
        self._refuse_if_lent()
        super().rollback()

    def close(self) -> None:
        if self._mark is not None:
            self.breach = self.breach or _BREACH
        super().close()

    def wait(self, *arguments: Any, **options: Any) -> Any:
        """psycopg has every exchange with the server go through this."""
        self._refuse_after_a_breach()
        try:
            result = super().wait(*arguments, **options)
        except psycopg.Error as error:
            if not isinstance(error, psycopg.errors.InFailedSqlTransaction):
                self.failure = first_line(str(error))
            if self._has_left_its_transaction():
                self.breach = _BREACH
            raise
        if self._has_left_its_transaction():
            self.breach = _BREACH + _AFTER_ROLLBACK
            self._refuse_after_a_breach()
        return result

    def _has_left_its_transaction(self) -> bool:
        """A failed one has lost the mark too, but is still there, and takes no statement."""
        if self._mark is None or self.closed:
            return False
        is_sound = self.pgconn.transaction_status != TransactionStatus.INERROR
        return is_sound and self.pgconn.parameter_status(b"application_name") != self._mark

    def _refuse_if_lent(self) -> None:
        if self._mark is not None:
            self.breach = self.breach or _BREACH
        self._refuse_after_a_breach()

    def _refuse_after_a_breach(self) -> None:
        if self.breach:
            raise psycopg.ProgrammingError(self.breach)


def connect(address: Address) -> LentConnection:
    probe, silence = math.ceil(address.lease), round(1000 * _LEASES_OF_SILENCE * address.lease)
    tcp = {"keepalives_idle": probe, "keepalives_interval": probe, "tcp_user_timeout": silence}
    db = dial(address, True, LentConnection, **{name: str(it) for name, it in tcp.items()})
    db.prepare_threshold = None  # A prepared statement would stay with the session.
    db.probe_seconds, db.silence_milliseconds = probe, silence
    return db
