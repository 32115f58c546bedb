"""A throwaway PostgreSQL server, on a Unix socket and on loopback.

The fixture `postgres_url` gives a place of its own on a server that the whole run shares. A test
that kills or reconfigures a server starts its own `Server`. `Pooler` puts PgBouncer before one.
"""

import contextlib
import fcntl
import functools
import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.programs import eventually
from tests.support.tcp_relay import Relay

USER, PASSWORD = "durafold", "canary-7c1e-password"
_PATIENCE = 100
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "shared_buffers": "32MB",
    "max_connections": "400",
    "dynamic_shared_memory_type": "mmap",
    "wal_init_zero": "off",
}
# It ends the server and removes its files when its pipe closes, however the tests ended.
_JANITOR = """
import os, shutil, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.read()
try:
    pid = int(open(sys.argv[1] + "/data/postmaster.pid").readline())
    if sys.argv[1] in open(f"/proc/{pid}/cmdline").read():
        os.kill(pid, signal.SIGQUIT)
        time.sleep(1)
except (OSError, ValueError):
    pass
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def programs():
    """The folder of the newest server's programs, or None."""
    found = sorted(
        glob.glob("/usr/lib/postgresql/*/bin/initdb"), key=lambda it: float(it.split("/")[4])
    )
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).parent


def require():
    pytest.importorskip("psycopg", reason="psycopg is not installed")
    if not programs():
        pytest.skip("PostgreSQL is not installed")


def _account():
    """The server refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _hand_over(folder):
    if account := _account():
        subprocess.run(["chown", "-R", f"{account['user']}:{account['group']}", folder], check=True)


def _template():
    """What initdb makes. It takes seconds, so it is kept for the other servers and runs."""
    version = int((programs() / "initdb").stat().st_mtime)
    home = Path(tempfile.gettempdir()) / f"durafold-initdb-{os.geteuid()}-{version}"
    home.mkdir(mode=0o755, exist_ok=True)
    assert home.lstat().st_uid == os.geteuid(), f"{home} is another user's"
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "made").exists():
            shutil.rmtree(home / "draft", ignore_errors=True)
            (draft := home / "draft").mkdir()
            (draft / "password").write_text(PASSWORD)
            _hand_over(draft)
            options = ["--no-sync", "--no-locale", "--encoding=UTF8", "--wal-segsize=1"]
            options += ["--auth-local=trust", "--auth-host=password", f"--username={USER}"]
            argv = [programs() / "initdb", *options, "--pwfile=password", "data"]
            subprocess.run(argv, cwd=draft, check=True, stdout=subprocess.DEVNULL, **_account())
            draft.rename(home / "made")
    return home / "made/data"


class Server:
    """Keywords are settings of the server. With `primary`, it is a streaming standby of that."""

    def __init__(self, primary=None, **settings):
        self._settings = {**_SETTINGS, **settings}
        self._process = None
        # Not under pytest's folder, which is closed to other users and too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="durafold-pg-"))
        self._janitor = subprocess.Popen(
            [sys.executable, "-ISc", _JANITOR, self.folder], stdin=subprocess.PIPE
        )
        copy = ["cp", "-a", _template()]
        if primary:
            copy = [programs() / "pg_basebackup", "-d", primary.url(), "-RN", "-c", "fast", "-D"]
        subprocess.run([*copy, self.folder / "data"], check=True)
        _hand_over(self.folder)
        self.port = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error):
        self.close()

    def url(self, port=None, database="postgres", **parameters):
        query = "&".join(f"{name}={value}" for name, value in parameters.items())
        place = f"127.0.0.1:{port or self.port}/{database}"
        return f"postgresql://{USER}:{PASSWORD}@{place}{'?' if query else ''}{query}"

    def sql(self, statement, parameters=None, database="postgres"):
        import psycopg

        where = {"host": str(self.folder), "port": self.port, "user": USER, "dbname": database}
        with psycopg.connect(autocommit=True, **where) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def reload(self, name, value):
        """Changes a setting as an administrator would, under the sessions that are open."""
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        eventually(lambda: self.sql(f"SHOW {name}") == [(value,)])

    def start(self):
        import psycopg

        deadline, chosen = time.monotonic() + _PATIENCE, self.port
        while True:
            # Its port may be taken, or the memory of a killed one not yet free.
            if self._process is None or self._process.poll() is not None:
                self.port = chosen or free_port()
                self._launch()
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            assert time.monotonic() < deadline, (self.folder / "server.log").read_text()[-2000:]
            time.sleep(0.02)

    def _launch(self):
        settings = {**self._settings, "port": self.port, "unix_socket_directories": self.folder}
        argv = [programs() / "postgres", "-D", self.folder / "data"]
        argv += [f"--{name}={value}" for name, value in settings.items()]
        with open(self.folder / "server.log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(argv, cwd=self.folder, **streams, **_account())

    def stop(self, how=signal.SIGINT):
        """SIGINT is a fast shutdown, and SIGQUIT an immediate one."""
        if self._process is not None:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None

    def kill(self):
        """SIGKILL for the server and all of its children, each of which has a session."""
        pid = self._process.pid
        os.kill(pid, signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED)  # It now neither forks nor reaps.
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                if int(stat.read_text().rpartition(") ")[2].split()[1]) == pid:
                    os.kill(int(stat.parent.name), signal.SIGKILL)
        self.stop(signal.SIGKILL)

    def close(self):
        self.stop(signal.SIGQUIT)
        self._janitor.stdin.close()
        self._janitor.wait()


class Pooler:
    """PgBouncer in transaction mode. A transaction gets the next of `size` server connections."""

    def __init__(self, server, size=3):
        self._program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            pytest.skip("PgBouncer is not installed")
        self.server, self.size, self.port = server, size, None
        self.folder = Path(tempfile.mkdtemp(prefix="pooler-", dir=server.folder))
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        _hand_over(self.folder)
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def url(self, **parameters):
        return self.server.url(self.port, **parameters)

    def start(self):
        deadline, chosen = time.monotonic() + _PATIENCE, self.port
        while True:
            if self._process is None or self._process.poll() is not None:
                self.port = chosen or free_port()
                self._launch()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert time.monotonic() < deadline, (self.folder / "log").read_text()[-2000:]
            time.sleep(0.02)

    def _launch(self):
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "plain",
            "auth_file": "users",
            "pool_mode": "transaction",
            "default_pool_size": self.size,
            "server_round_robin": 1,
            "server_login_retry": 0.1,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "ini").write_text("\n".join(lines))
        _hand_over(self.folder)
        # The kernel ends it with the thread that started it, however the tests ended.
        argv = ["setpriv", "--pdeathsig=KILL", self._program, "ini"]
        with open(self.folder / "log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(argv, cwd=self.folder, **streams, **_account())

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


@functools.cache
def shared():
    """This process's server, until it exits. It does without fsync: no test cuts the power."""
    import atexit

    require()
    server, pid = Server(fsync="off").__enter__(), os.getpid()
    atexit.register(lambda: os.getpid() == pid and server.close())
    return server


def fresh_schema():
    return f"log_{uuid.uuid4().hex[:12]}"


@pytest.fixture
def postgres_url():
    return shared().url(schema=fresh_schema())


class Place:
    """One log's schema, reached directly, or through a relay or a pooler."""

    def __init__(self, server):
        self.server, self.schema = server, fresh_schema()
        self.url = self.at()

    def at(self, relay=None, **parameters):
        return self.server.url(relay and relay.port, schema=self.schema, **parameters)

    def sql(self, statement, parameters=None):
        """`{}` stands for the schema."""
        return self.server.sql(statement.replace("{}", self.schema), parameters)


@pytest.fixture
def place():
    return Place(shared())


@pytest.fixture
def relay():
    with Relay(shared().port) as it:
        yield it


@pytest.fixture
def pooler():
    with Pooler(shared()) as it:
        yield it
