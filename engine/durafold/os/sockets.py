"""Unix sockets at paths of any length, and why a connection failed."""

import contextlib
import errno
import os
import socket
import stat
import struct
from collections.abc import Callable

from durafold.os import files

_LONGEST_ADDRESS = 107
_CREDENTIALS = struct.Struct("iII")


def connect(path: str) -> socket.socket:
    """A non-blocking connection. BlockingIOError means that the listener's queue is full."""
    target = os.open(path, os.O_PATH)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(f"/proc/self/fd/{target}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(target)
    return connection


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and the uid at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid


def root_cause(error: BaseException) -> BaseException:
    """The system's error behind a library's, or else the innermost. Its text may name a host."""
    for _ in range(16):  # A chain of causes can be a loop.
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, OSError) and error.errno:
            break
        else:
            error = error.__cause__ or error.__context__ or error
    return error


class Listener:
    """A non-blocking listening socket. It replaces a dead socket of its user, and nothing else."""

    def __init__(self, path: str, mode: int = 0o600, uid: int = -1, gid: int = -1) -> None:
        self.path = path
        remove_if_dead(path, uid)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            os.fchmod(self.socket.fileno(), 0o600)  # The file is born with this mode.
            _bind(self.socket, path)
            self.socket.listen(socket.SOMAXCONN)
            self._file = os.lstat(path)
        except OSError:
            self.socket.close()
            raise
        try:
            if (uid, gid) != (-1, -1):  # First, or the wrong group would be let in for a moment.
                os.chown(path, uid, gid, follow_symlinks=False)
            os.chmod(path, mode)
        except OSError:
            self.close()
            raise

    def is_reachable(self) -> bool:
        """Whether the path still leads to this socket."""
        try:
            return os.path.samestat(os.lstat(self.path), self._file)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_reachable():
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        self.socket.close()


class Door:
    """A `Listener` that a readiness loop watches. `admit` gets each connection."""

    def __init__(
        self,
        path: str,
        watch: Callable[[int, Callable[[], None]], None],
        forget: Callable[[int], None],
        admit: Callable[[socket.socket], object],
    ) -> None:
        self._path, self._watch, self._forget, self._admit = path, watch, forget, admit
        self._listener: Listener | None = None

    def open(self) -> None:
        files.make_folders(os.path.dirname(self._path))
        listener = Listener(self._path)
        self.close()
        self._listener = listener
        self._watch(listener.socket.fileno(), self._accept)

    def tend(self) -> None:
        """Opens it if it can't be reached, as after its file was deleted. It never raises."""
        if self._listener is None or not self._listener.is_reachable():
            with contextlib.suppress(OSError):
                self.open()

    def close(self) -> None:
        if self._listener:
            self._forget(self._listener.socket.fileno())
            self._listener.close()
            self._listener = None

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):
            self._admit(self._listener.socket.accept()[0])


def remove_if_dead(path: str, uid: int = -1) -> None:
    """Raises unless the path is free, or was a dead socket of this user or of `uid`."""
    with contextlib.suppress(FileNotFoundError):
        found = os.lstat(path)
        if not stat.S_ISSOCK(found.st_mode):
            raise OSError(errno.EEXIST, "something that is not a socket is there", path)
        try:
            connect(path).close()
        except ConnectionRefusedError:
            if found.st_uid not in (os.geteuid(), uid):
                raise OSError(errno.EEXIST, "another user's socket is there", path) from None
            os.unlink(path)
            return
        except BlockingIOError:
            pass
        raise OSError(errno.EADDRINUSE, "another process is listening there", path)


def _bind(listener: socket.socket, path: str) -> None:
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        listener.bind(path)
        return
    folder = os.open(os.path.dirname(path) or ".", os.O_PATH | os.O_DIRECTORY)
    try:
        short = f"/proc/self/fd/{folder}/.{os.urandom(6).hex()}.sock"
        listener.bind(short)
        try:
            os.link(short, path)
        finally:
            os.unlink(short)
    finally:
        os.close(folder)
