"""Which TCP ports are free, and who has those that are not."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator

_LISTEN = "0A"
_REACHED_FROM_LOOPBACK = ("0.0.0.0", "127.0.0.1", "::", "::1")


def is_free(port: int) -> bool:
    """Whether a server could listen there, on every address."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
    return True


def holder(port: int) -> str | None:
    """Who would answer a probe or the proxy on that port, in words for the log. It may be slow.

    A listener on another address is no obstacle: a program may share the number with it.
    """
    listeners = dict(_listeners(port))
    if not listeners:
        return None
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        if not listeners.keys().isdisjoint(_open_files(pid)):
            # Its name, and not its arguments, which may hold a secret.
            with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
                return f"pid {pid} ({ascii(os.fsdecode(file.read().strip()))[1:-1]})"
    return f"a process of uid {min(listeners.values())}"


def _listeners(port: int) -> Iterator[tuple[str, int]]:
    """Each socket as /proc/PID/fd names it, and its user."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as file:
            next(file, None)
            for fields in map(str.split, file):
                if fields[3] != _LISTEN:  # Listeners come first, and connections may be many.
                    break
                host, _, number = fields[1].partition(":")
                if int(number, 16) == port and _address(host) in _REACHED_FROM_LOOPBACK:
                    yield f"socket:[{fields[9]}]", int(fields[7])


def _address(text: str) -> str:
    """The kernel prints it as 32-bit words in the machine's own byte order."""
    words = (struct.pack("=I", int(text[at : at + 8], 16)) for at in range(0, len(text), 8))
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")
