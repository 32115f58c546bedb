"""Unix sockets at paths of any length."""

import contextlib
import errno
import os
import socket
import stat

_LONGEST_ADDRESS = 107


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


class Listener:
    """A non-blocking listening socket. It replaces a dead socket, and nothing else."""

    def __init__(self, path: str, mode: int = 0o600) -> None:
        self.path = path
        _remove_if_dead(path)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            os.fchmod(self.socket.fileno(), 0o600)  # The file is born with this mode.
            _bind(self.socket, path)
            self.socket.listen(socket.SOMAXCONN)
            os.chmod(path, mode)
            self._file = os.lstat(path)
        except OSError:
            self.socket.close()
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


def _remove_if_dead(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "something that is not a socket is there", path)
        try:
            connect(path).close()
        except ConnectionRefusedError:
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
