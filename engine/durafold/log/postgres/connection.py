"""Connections on which no wait is endless, and whose errors hold no password.

psycopg connects. Statements go through its libpq wrapper in pipeline mode, since its cursors wait
for ever on a server that has gone silent.

Each call is a transaction that brings its own settings. Nothing is left with the session, and
nothing is expected of it, so a pooler may give each call another.

That includes `synchronous_commit`, so a reload of the server's settings can't weaken it. `local` is
kept only if the connection asks for it, with `options=-csynchronous_commit%3Dlocal`. PgBouncer
passes an `application_name` in the URL on to clients that give none.
"""

import contextlib
import copy
import hashlib
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from durafold.core.errors import (
    DiskFull,
    Error,
    LogMissing,
    StorageError,
    Unreachable,
    UsageError,
)
from durafold.log.location import Address
from durafold.log.postgres.patience import Patience
from durafold.log.server import Busy

try:
    import psycopg
    from psycopg import pq
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise UsageError(
        f"a log or a table in PostgreSQL needs psycopg 3 ({str(error).partition(chr(10))[0]}): "
        "pip install 'durafold[postgres]'"
    ) from None

T = TypeVar("T")
C = TypeVar("C", bound=psycopg.Connection[Any])
Value = int | str | bytes | None
Statement = tuple[str, *tuple[Value, ...]]
"""SQL, then its parameters."""
Row = list[bytes]
"""Columns in binary form, with b"" for NULL."""

OLDEST_SERVER = 14
_REDIAL_SECONDS = 0.1
_DISK_FULL, _READ_ONLY = b"53100", b"25006"
_WAITED_IN_VAIN = (b"55P03", b"40P01")
"""For a lock: the time ran out, or there was a deadlock."""
_MISSING = (b"3F000", b"42P01", b"42883")
"""No such schema, table or function."""

# A name that came with the connection would be left by PgBouncer to its next client that has none.
_ASK_ABOUT_US = """
    SELECT pg_backend_pid(),
        (SELECT extract(epoch FROM backend_start)::text
            FROM pg_stat_get_activity(pg_backend_pid())),
        current_setting('server_encoding'),
        (SELECT CASE
            WHEN setting = 'off' OR setting = 'local' AND source <> 'client' THEN 'on' ELSE setting
        END FROM pg_settings WHERE name = 'synchronous_commit'),
        current_setting('synchronous_standby_names'),
        CASE WHEN pg_backend_pid() = $1 THEN set_config('application_name', $2, false) END
"""

_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED",)
_COMMIT: Statement = ("COMMIT",)

# It gives no row. A plan that was made for an empty table would scan or sort it for ever after.
_SETTLE_IN = """
    SELECT WHERE concat(
        set_config('search_path', quote_ident($1), true),
        set_config('synchronous_commit', $2, true),
        set_config('lock_timeout', $3, true),
        set_config('application_name', $4, true),
        pg_try_advisory_xact_lock_shared($5),
        set_config('enable_seqscan', 'off', true),
        set_config('enable_bitmapscan', 'off', true),
        set_config('enable_sort', 'off', true),
        set_config('jit', 'off', true),
        set_config('durafold.schema', '2', true),
        set_config('client_min_messages', 'warning', true)
    ) IS NULL
"""


def awaiting_standbys(condition: str = "true", *values: Value) -> Statement:
    """It changes no table and needs no right to one. But it writes to the WAL, so its commit waits
    until the standbys have all that came before."""
    return (
        "SELECT WHERE CASE WHEN current_setting('synchronous_standby_names') <> '' "
        f"AND NOT pg_is_in_recovery() AND {condition} "
        "THEN pg_logical_emit_message(true, 'durafold', '') IS NULL END",
        *values,
    )


AWAIT_STANDBYS = awaiting_standbys()

WITHOUT_WAITING: Statement = ("SELECT WHERE set_config('synchronous_commit', 'off', true) IS NULL",)
"""For a transaction that a crash may undo."""

_END_SESSION = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity($1)
    WHERE extract(epoch FROM backend_start)::text = $2
"""

_STANDBY_WAIT = b"SyncRepWaitForLSN"
"""The server's function that warns when it reports a commit which no standby has confirmed."""


def number(column: bytes) -> int:
    return int.from_bytes(column, signed=True)


def lock_key(address: Address, *name: object) -> int:
    """Advisory locks are the whole database's, so each log's are told apart by its schema."""
    text = "/".join(map(str, ("durafold", address.schema, *name)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


class Silent(Unreachable):
    """The server said nothing for too long, so to try again at once would double the wait."""


def dial(address: Address, writable: bool, kind: type[C], **more: str) -> C:
    """Raises outside the handlers: psycopg's errors quote the URL, or carry the connection."""
    defaults = {
        "connect_timeout": str(max(2, round(2 * address.lease))),
        "target_session_attrs": "primary",
        **more,
    }
    problem = None
    with contextlib.suppress(psycopg.ProgrammingError, UnicodeError):
        for given in set(conninfo_to_dict(address.conninfo())):
            defaults.pop(given, None)
        if writable:  # Whatever the URL allows its readers.
            defaults["target_session_attrs"] = "read-write"
        try:
            return kind.connect(
                address.conninfo(),
                autocommit=True,
                client_encoding="UTF8",
                **defaults,  # type: ignore[arg-type]
            )
        except psycopg.OperationalError as error:
            problem = first_line(str(error)).rpartition("failed: ")[2]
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


def _dial_aside(address: Address, writable: bool, patience: Patience) -> "psycopg.Connection[Any]":
    """In a thread, since nothing can cut a dial short, and closing must not wait for it."""
    dialled: Future[psycopg.Connection[Any]] = Future()

    def work() -> None:
        try:
            dialled.set_result(dial(address, writable, psycopg.Connection))
        except BaseException as error:
            dialled.set_exception(error)

    if not patience.has_run_out:
        try:
            threading.Thread(target=work, name="durafold dial", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts none at exit, when a declared engine closes.
            work()
    try:
        # Each of a URL's hosts has a timeout of its own.
        while not patience.wait(lambda seconds: bool(wait([dialled], seconds).done)):
            if patience.has_run_out:
                raise Silent(f"{address} has not answered for {patience.seconds:g} s")
    except BaseException:
        dialled.add_done_callback(lambda it: None if it.exception() else it.result().close())
        raise
    return dialled.result()


def first_line(text: str) -> str:
    return " ".join(text.strip().partition("\n")[0].split())


class Connection:
    """For one thread at a time. Once it has raised Unreachable, it is closed."""

    def __init__(self, address: Address, writable: bool, patience: Patience | None = None) -> None:
        self._address, self._patience = address, patience or Patience(address.lease)
        self._owner = _dial_aside(address, writable, self._patience)
        self._pq = self._owner.pgconn
        self._socket = self._pq.socket
        self._is_in_transaction = False
        self._standbys = b""
        self.closed = False
        self.heard = 0.0
        """On the monotonic clock, a time after which the server has answered."""
        self.confirmed = 0
        """The event up to which the server's synchronous standbys are known to have the log."""
        self._warnings: list[bytes | None] = []
        note = self._warnings.append  # Not through `self`, which would make a cycle.
        self._pq.notice_handler = lambda it: note(
            it.error_field(pq.DiagnosticField.SOURCE_FUNCTION)
        )
        name = str(conninfo_to_dict(address.conninfo()).get("application_name", "")) or (
            f"durafold process {os.getpid()} on {socket.gethostname()}"
        )
        _open.add(self)
        try:
            if self._pq.server_version < OLDEST_SERVER * 10000:
                raise UsageError(f"{address} is older than PostgreSQL {OLDEST_SERVER}: upgrade it")
            self._pq.enter_pipeline_mode()
            [about] = self._run((_ASK_ABOUT_US, self._pq.backend_pid, name))
            pid, self.started, encoding, durability, self._standbys, _ = about
            if encoding not in (b"UTF8", b"SQL_ASCII"):
                raise UsageError(
                    f"the database {address} is encoded in {encoding.decode()}: use one in UTF8"
                )
        except BaseException:
            self.close()
            raise
        self.pid = number(pid)
        self.is_pooled = self.pid != self._pq.backend_pid
        """A pooler makes up the number that a client is told."""
        lock_wait, mark = round(address.lease * 500), lock_key(address, "transaction")
        self._settings = (_SETTLE_IN, address.schema, durability.decode(), lock_wait, name, mark)

    def call(self, *statements: Statement, then: Statement | None = None) -> list[Row]:
        """One round trip and one transaction, which gives all their rows. `then` follows its
        commit, in the same round trip, and can't fail it.

        After any error but Unreachable, the transaction is known to have been rolled back.
        """
        if self._is_in_transaction:
            return self._run(*statements)
        return self._run(_BEGIN, self._settings, *statements, _COMMIT, then=then)

    @contextlib.contextmanager
    def transaction(self, may_stall: bool = False) -> Iterator[None]:
        """The calls within it make one. Unless it `may_stall`, others end it after a lease."""
        self._run(_BEGIN, (*self._settings[:-1], None) if may_stall else self._settings)
        self._is_in_transaction = True
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._is_in_transaction = False
        self._run(_COMMIT)

    def _run(self, *statements: Statement, then: Statement | None = None) -> list[Row]:
        began = time.monotonic()
        rows, failure = self._guarded(lambda: self._exchange(statements, then))
        self.heard = began
        if failure is not None:
            with contextlib.suppress(Unreachable):
                self._guarded(lambda: self._exchange((("ROLLBACK",),), None))
            raise failure
        return rows

    def is_sound(self) -> bool:
        """False if the server has hung up, so that nothing need be sent to find that out."""
        with contextlib.suppress(Unreachable):
            while not self.closed and self._ready(select.POLLIN, 0):
                self._guarded(self._pq.consume_input)
        return not self.closed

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
            problem = first_line(str(error)).rpartition("failed: ")[2]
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
        while self._pq.flush():
            self._await(select.POLLIN | select.POLLOUT)

    def _exchange(
        self, statements: tuple[Statement, ...], then: Statement | None
    ) -> tuple[list[Row], Error | None]:
        self._send((*statements, then) if then else statements)
        rows: list[Row] = []
        failure, left = None, len(statements)
        while True:
            while self._pq.is_busy():
                self._await(select.POLLIN)
            if (result := self._pq.get_result()) is None:
                if self._pq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the server closed it")
            elif (status := result.status) == pq.ExecStatus.PIPELINE_SYNC:
                break
            elif (left := left - 1) < 0:
                pass  # Of `then`.
            elif status == pq.ExecStatus.FATAL_ERROR:
                failure = self._failure(result)
            elif status == pq.ExecStatus.TUPLES_OK:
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
        problem = first_line(said.decode(errors="replace"))
        severity = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
        if severity != b"ERROR" or state == _READ_ONLY:
            raise psycopg.OperationalError(problem)
        if state == _DISK_FULL:
            return DiskFull(f"the disk of {self._address} is full. Free some space and try again")
        if state in _WAITED_IN_VAIN:
            return Busy(f"another process keeps a lock of {self._address}: try again")
        if state in _MISSING:
            return LogMissing(f"the log in {self._address} is gone, or a part of it: {problem}")
        return StorageError(f"{self._address} refused: {problem}")

    def _await(self, events: int) -> None:
        if not self._patience.wait(lambda seconds: self._ready(events, seconds)):
            patience = self._patience.seconds
            why = ", and may be waiting for its synchronous standby" if self._standbys else ""
            raise Silent(f"{self._address} has not answered for {patience:g} s{why}")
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
    """A forked child would keep its parent's connections open past the parent's death."""
    for connection in list(_open):
        with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), connection._socket, inheritable=False)
        connection.close()


os.register_at_fork(after_in_child=_disown_in_child)


class Line:
    """A connection that is made when it is needed, and again when it was lost."""

    def __init__(self, address: Address, writable: bool) -> None:
        self.last: Connection | None = None
        self.patience = Patience(address.lease)
        self._address, self._writable = address, writable
        self._failure, self._redial_at = Unreachable(), 0.0

    def connection(self) -> Connection:
        if self.last is None or not self.last.is_sound():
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
        connection = Connection(self._address, self._writable, self.patience)
        try:
            if (old := self.last) is not None and not (old.is_pooled or connection.is_pooled):
                # The server may not know yet that it is over, and be keeping it and its locks.
                connection.call((_END_SESSION, old.pid, old.started))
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
