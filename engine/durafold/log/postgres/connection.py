"""Connections on which no wait is endless, and whose errors hold no password.

psycopg connects. Statements go through its libpq wrapper in pipeline mode, since its cursors wait
for ever on a server that has gone silent, and can't send a statement without awaiting the answer.
"""

import contextlib
import copy
import os
import select
import socket
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from durafold.core.errors import (
    DiskFull,
    Error,
    LogMissing,
    StorageError,
    Unreachable,
    UsageError,
)
from durafold.log.location import Address

try:
    import psycopg
    from psycopg import pq
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise UsageError(
        f"a log in PostgreSQL needs psycopg 3 ({str(error).partition(chr(10))[0]}): "
        "pip install 'durafold[postgres]'"
    ) from None

T = TypeVar("T")
Value = int | str | bytes | None
Statement = tuple[str, *tuple[Value, ...]]
"""SQL, then its parameters."""
Row = list[bytes]
"""Columns in binary form, with b"" for NULL."""

OLDEST_SERVER = 14
_REDIAL_SECONDS = 0.1
_DISK_FULL, _READ_ONLY = b"53100", b"25006"
_MISSING = (b"3F000", b"42P01", b"42883")
"""No such schema, table or function."""

# A plan that was made for an empty table would scan it for ever after. `synchronous_commit` is set
# even where it is right, since a session that has not set it follows a reload of the server's.
_SETTLE_IN = """
    SELECT pg_backend_pid(),
        (SELECT extract(epoch FROM backend_start)::text
            FROM pg_stat_get_activity(pg_backend_pid())),
        current_setting('server_encoding'),
        set_config('search_path', quote_ident($1), false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('enable_seqscan', 'off', false),
        set_config('jit', 'off', false),
        set_config('durafold.schema', '2', false),
        set_config('tcp_keepalives_idle', '60', false),
        set_config('client_min_messages', 'warning', false),
        (SELECT set_config(name, CASE
            WHEN setting = 'off' OR setting = 'local' AND source <> 'client' THEN 'on' ELSE setting
        END, false) FROM pg_settings WHERE name = 'synchronous_commit')
"""

_END_SESSION = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity($1)
    WHERE extract(epoch FROM backend_start)::text = $2
"""

_STANDBY_WAIT = b"SyncRepWaitForLSN"
"""The server's function that warns when it reports a commit which no standby has confirmed."""


def number(column: bytes) -> int:
    return int.from_bytes(column, signed=True)


class Silent(Unreachable):
    """The server said nothing for too long, so to try again at once would double the wait."""


def _dial(address: Address, writable: bool) -> "psycopg.Connection[object]":
    """Raises outside the handlers: psycopg's errors quote the URL, or carry the connection."""
    defaults = {
        "application_name": f"durafold process {os.getpid()} on {socket.gethostname()}",
        "connect_timeout": str(max(2, round(2 * address.lease))),
        "target_session_attrs": "primary",
    }
    problem = None
    with contextlib.suppress(psycopg.ProgrammingError, UnicodeError):
        for given in set(conninfo_to_dict(address.conninfo())):
            defaults.pop(given, None)
        if writable:  # Whatever the URL allows its readers.
            defaults["target_session_attrs"] = "read-write"
        try:
            return psycopg.connect(
                address.conninfo(),
                autocommit=True,
                client_encoding="UTF8",
                **defaults,  # type: ignore[arg-type]
            )
        except psycopg.OperationalError as error:
            problem = _first_line(str(error)).rpartition("failed: ")[2]
            if "hot standby mode" in str(error) and not writable:
                problem += (
                    ". Only a standby answered, and it may lack commits. To read it all the same, "
                    "add target_session_attrs=any to the URL"
                )
    if problem is None:
        raise UsageError(
            f"libpq can't read the URL of {address}: look for a misspelt parameter or value, and "
            "write % as %25, & as %26 and a space as %20"
        )
    raise Unreachable(f"can't connect to {address}: {problem}")


def _first_line(text: str) -> str:
    return " ".join(text.strip().partition("\n")[0].split())


class Connection:
    """One session, for one thread at a time. Once it has raised Unreachable, it is closed."""

    def __init__(self, address: Address, writable: bool) -> None:
        self._address = address
        self._owner = _dial(address, writable)
        self._pq = self._owner.pgconn
        self._socket = self._pq.socket
        self._unanswered = 0
        self.closed = False
        self.heard = 0.0
        """On the monotonic clock, a time after which the server was still keeping this session."""
        self.confirmed = 0
        """The event up to which the server's synchronous standbys are known to have the log."""
        self._warnings: list[bytes | None] = []
        note = self._warnings.append  # Not through `self`, which would make a cycle.
        self._pq.notice_handler = lambda it: note(
            it.error_field(pq.DiagnosticField.SOURCE_FUNCTION)
        )
        _open.add(self)
        try:
            if self._pq.server_version < OLDEST_SERVER * 10000:
                raise UsageError(f"{address} is older than PostgreSQL {OLDEST_SERVER}: upgrade it")
            self._pq.enter_pipeline_mode()
            pid, self.started, encoding, *_ = self.call((_SETTLE_IN, address.schema))[0]
            if encoding not in (b"UTF8", b"SQL_ASCII"):
                raise UsageError(
                    f"the database {address} is encoded in {encoding.decode()}: use one in UTF8"
                )
        except BaseException:
            self.close()
            raise
        self.pid = number(pid)

    def call(self, *statements: Statement) -> list[Row]:
        """One round trip and one transaction, which gives all their rows.

        After any error but Unreachable, the transaction is known to have been rolled back.
        """
        began = time.monotonic()
        rows, failure = self._guarded(lambda: self._exchange(statements))
        self.heard = began
        if failure is not None:
            raise failure
        return rows

    def post(self, statement: Statement) -> None:
        """Send without waiting. If it fails, the next call closes the connection."""
        self._guarded(lambda: self._send((statement,)))

    def notifiers(self, seconds: float) -> list[int]:
        """The sessions that have notified this one, waiting that long for the first."""

        def collect() -> list[int]:
            return [it.be_pid for it in iter(self._pq.notifies, None)]

        def listen() -> list[int]:
            if not (found := collect()) and self._ready(select.POLLIN, seconds):
                self._pq.consume_input()
                return collect()
            return found

        return self._guarded(listen)

    def _guarded(self, work: Callable[[], T]) -> T:
        problem = "it was closed"
        try:
            if not self.closed:
                return work()
        except psycopg.Error as error:
            problem = _first_line(str(error)).rpartition("failed: ")[2]
        except BaseException:
            self.close()  # Nobody knows how much of the exchange is left.
            raise
        self.close()
        raise Unreachable(f"the connection to {self._address} was lost: {problem}")

    def _send(self, statements: tuple[Statement, ...]) -> None:
        for sql, *values in statements:
            formats = [int(isinstance(it, bytes)) for it in values]
            encoded = [
                it if it is None or isinstance(it, bytes) else str(it).encode() for it in values
            ]
            self._pq.send_query_params(sql.encode(), encoded, None, formats, pq.Format.BINARY)
        self._pq.pipeline_sync()
        self._unanswered += 1
        while self._pq.flush():
            self._await(select.POLLIN | select.POLLOUT)

    def _exchange(self, statements: tuple[Statement, ...]) -> tuple[list[Row], Error | None]:
        self._send(statements)
        rows: list[Row] = []
        failure = None
        while self._unanswered:
            while self._pq.is_busy():
                self._await(select.POLLIN)
            if (result := self._pq.get_result()) is None:
                if self._pq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the server closed it")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                self._unanswered -= 1
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                failure = self._failure(result)
            elif self._unanswered == 1:
                columns = range(result.nfields)
                for row in range(result.ntuples):
                    rows.append([result.get_value(row, it) or b"" for it in columns])
        if _STANDBY_WAIT in self._warnings:  # As good as no answer: a failover could undo it.
            raise psycopg.OperationalError("its wait for the synchronous standby was cancelled")
        self._warnings.clear()
        return rows, failure

    def _failure(self, result: "pq.abc.PGresult") -> Error:
        state = result.error_field(pq.DiagnosticField.SQLSTATE)
        said = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        problem = _first_line(said.decode(errors="replace"))
        severity = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
        if severity != b"ERROR" or state == _READ_ONLY or self._unanswered > 1:
            raise psycopg.OperationalError(problem)
        if state == _DISK_FULL:
            return DiskFull(f"the disk of {self._address} is full. Free some space and try again")
        if state in _MISSING:
            return LogMissing(f"the log in {self._address} is gone, or a part of it: {problem}")
        return StorageError(f"{self._address} refused: {problem}")

    def _await(self, events: int) -> None:
        patience = 2 * self._address.lease
        if not self._ready(events, patience):
            raise Silent(f"{self._address} has not answered for {patience:g} s")
        self._pq.consume_input()

    def _ready(self, events: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(seconds * 1000))

    def close(self) -> None:
        self.closed = True
        _open.discard(self)
        self._owner.close()


_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown_in_child() -> None:
    """A forked child would keep its parent's sessions, and their locks, past the parent's death."""
    for connection in list(_open):
        with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), connection._socket, inheritable=False)
        connection.close()


os.register_at_fork(after_in_child=_disown_in_child)


class Line:
    """A connection that is made when it is needed, and again when it was lost."""

    def __init__(
        self,
        address: Address,
        writable: bool,
        greet: Callable[[Connection], None] = lambda connection: None,
    ) -> None:
        self.last: Connection | None = None
        """The newest one that was greeted."""
        self._address, self._writable, self._greet = address, writable, greet
        self._failure, self._redial_at = Unreachable(), 0.0

    def connection(self) -> Connection:
        if self.last is None or self.last.closed:
            if time.monotonic() < self._redial_at:
                raise copy.copy(self._failure)
            try:
                self.last = self._connect()
            except Unreachable as error:
                self._failure = copy.copy(error)
                self._redial_at = time.monotonic() + _REDIAL_SECONDS
                raise
        return self.last

    def _connect(self) -> Connection:
        connection = Connection(self._address, self._writable)
        try:
            if (old := self.last) is not None:
                # The server may not know yet that it is over, and be keeping it and its locks.
                connection.call((_END_SESSION, old.pid, old.started))
            self._greet(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def run(self, work: Callable[[Connection], T]) -> T:
        """For what may be repeated: a connection can have ended unnoticed since its last use."""
        if self.last is not None and not self.last.closed:
            try:
                return work(self.last)
            except Silent:
                raise
            except Unreachable:
                pass
        return work(self.connection())

    def close(self) -> None:
        if self.last is not None:
            self.last.close()
