"""Looks at a process that durafold did not start, before it is adopted."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable

from durafold import Refused
from durafold.os import surroundings, syscalls
from durafold.os.processes import identity, tree
from durafold.os.processes.identity import Identity, Stat
from durafold.supervisor import presence

MOST_PID = 1 << 22

_CLOCK_SLACK = 2.0


def read_pid_file(path: str) -> int:
    """Refuses a file that is older than the process: the pid has changed hands since."""
    with open(path, "rb", opener=lambda it, flags: os.open(it, flags | os.O_NONBLOCK)) as file:
        words, written_at = (file.read(100) or b"").split(), os.fstat(file.fileno()).st_mtime
    if not (words and words[0].isdigit() and 0 < int(words[0]) <= MOST_PID):
        raise Refused("bad_pid_file", f"{path} does not begin with a pid")
    found = identity.read_stat(pid := int(words[0]))
    if found and time.time() - identity.age(found.start_ticks) > written_at + _CLOCK_SLACK:
        raise Refused("bad_pid_file", f"{path} is stale: pid {pid} began after it was written")
    return pid


def inspect(pid: int) -> Stat:
    """Refuses one that is gone, that we could not stop, or that would take us with it."""
    found = identity.read_stat(pid)
    if found is None or found.dead:
        raise Refused("no_such_process", f"there is no live process with pid {pid}")
    try:
        os.close(syscalls.pidfd_open(pid))
        os.kill(pid, 0)
    except OSError as error:
        raise Refused("cannot_adopt", f"pid {pid} is out of reach: {error.strerror}") from None
    if found.session == 0 and 2 in (pid, found.parent):
        raise Refused("cannot_adopt", f"pid {pid} is a thread of the kernel")
    below = {it.pid for it in tree.Census().tree(Identity("", pid, found.start_ticks))}
    if pid == 1 or os.getpid() in below:
        raise Refused("cannot_adopt", f"durafold itself runs under pid {pid}: give another")
    return found


def require_unsupervised(foreigner: Identity, children: Iterable[tuple[str, Identity]]) -> None:
    """`children` are this supervisor's, with their names."""
    pid, census = foreigner.pid, tree.Census()
    own = {it.pid for it in census.tree(foreigner)}
    if own & {os.getpid(), presence.holder(".", "guardian")}:
        raise Refused("cannot_adopt", f"durafold itself runs under pid {pid}: give another")
    for name, child in children:
        if own & {it.pid for it in census.tree(child)}:
            raise Refused("cannot_adopt", f"pid {pid} is supervised already, as part of {name}")


def output_file(pid: int, descriptor: int) -> str | None:
    """The regular file that it has open there, if any."""
    link = f"/proc/{pid}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        path, opened = os.readlink(link), os.stat(link)
        if stat.S_ISREG(opened.st_mode) and os.path.samestat(opened, os.stat(path)):
            return path
    return None


def port(pid: int) -> int | None:
    """The PORT that it was started with."""
    with contextlib.suppress(OSError):
        value = surroundings.variables_of(pid).get("PORT", "")
        if value.isascii() and value.isdigit() and len(value) <= 5 and 0 < int(value) < 65536:
            return int(value)
    return None
