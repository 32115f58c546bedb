"""The process that a candidate has to wait for, talk to and, as the last resort, kill."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterator
from typing import Any, Self

from durafold import Error, Refused
from durafold.os import json_lines, sockets, syscalls
from durafold.os.processes import identity
from durafold.supervisor import presence
from durafold.supervisor.control import protocol
from durafold.supervisor.control.client import advertised_socket

_MOST_REPLY_BYTES = 1 << 16


class NotReplaced(Error):
    code = "not_replaced"


class Absent(Exception):
    """The connection was refused or closed, or led to another process."""


class Malformed(Exception):
    pass


class Silent(Exception):
    pass


class LacksCommand(Exception):
    """It gave exactly the answer of an owner that does not know the command."""


class Holder:
    """Bound to one process by a pidfd, so that a pid which changes hands misleads nobody."""

    def __init__(self, pid: int, pidfd: int) -> None:
        self.pid = pid
        self._pidfd = pidfd

    @classmethod
    @contextlib.contextmanager
    def find(cls, role: presence.Role, data_dir: str = ".") -> Iterator[Self | None]:
        pid = presence.holder(data_dir, role)
        stat = identity.read_stat(pid) if pid else None
        if not stat or (pidfd := identity.open_pidfd(stat.pid, stat.start_ticks)) is None:
            yield None
            return
        try:
            yield cls(stat.pid, pidfd) if presence.holder(data_dir, role) == pid else None
        finally:
            os.close(pidfd)

    def ends_within(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def kill(self, patience: float) -> None:
        """Returns once it is dead, and so has let go of every lock."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            # Seen from another pid namespace, the number in the lock is somebody else's.
            if not os.path.samefile(f"/proc/{self.pid}/cwd", "."):
                raise NotReplaced(f"pid {self.pid} is not this folder's: run `up` where it runs")
            syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        if not self.ends_within(patience):
            raise NotReplaced(
                f"pid {self.pid} has outlived SIGKILL, so nothing takes its place yet"
            )


class Incumbent(Holder):
    def listens_at(self, path: str) -> bool:
        with contextlib.suppress(OSError), sockets.connect(path) as connection:
            return sockets.peer(connection)[0] == self.pid
        return False

    def connect(self) -> socket.socket:
        try:
            connection = sockets.connect(advertised_socket("."))
        except OSError as error:
            raise Absent(f"its control socket can't be reached: {error.strerror}") from None
        if sockets.peer(connection)[0] != self.pid:
            connection.close()
            raise Absent("another process listens on its control socket")
        return connection

    def ask(self, request: dict[str, Any], timeout: float) -> None:
        """Returns if the request was carried out."""
        command = request["command"]
        try:
            with self.connect() as connection:
                connection.settimeout(timeout)
                connection.sendall(protocol.encode(**request))
                line = _read_reply(connection, timeout)
        except TimeoutError:
            raise Silent from None
        except OSError as error:
            raise Absent(f"it closed the connection: {error.strerror}") from None
        unknown = {"code": "unknown_command", "message": f"unknown command: {command}"}
        if line == protocol.encode(ok=False, error=unknown):
            raise LacksCommand
        match json_lines.decode(line):
            case {"ok": True, "result": dict()}:
                return
            case {"ok": _, "error": {"code": str(code), "message": str(message)}}:
                raise Refused(code, message)
        raise Malformed


def require_same_pid_namespace() -> None:
    """Or neither side could watch the other, and a successor would not find the children."""
    with contextlib.suppress(OSError), sockets.connect(advertised_socket(".")) as connection:
        pid = sockets.peer(connection)[0]
        if pid == 0 or not os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
            raise NotReplaced("the owner is in another pid namespace: run `up` where it runs")


def _read_reply(connection: socket.socket, timeout: float) -> bytes:
    """With whatever came along after it, so that only an exact answer compares equal."""
    reader = json_lines.LineReader(_MOST_REPLY_BYTES)
    try:
        line = reader.read(connection, timeout)
    except (TimeoutError, json_lines.LineTooLong):
        if not reader.unread:
            raise
        raise Absent("its reply was cut short") from None
    if not line.endswith(b"\n"):
        raise Absent("its reply was cut short" if line else "it closed the connection")
    return line + reader.unread
