"""How an owner or a guardian is started, and what each does first."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from durafold.os import surroundings, syscalls
from durafold.supervisor.guardian import diagnostics, reserve

ALREADY_DOWN = 4
"""The exit status of an owner that was brought back after the supervisor had gone down."""


def launch(
    argv: list[str], data_dir: str, given: object = None, stdout: int = subprocess.DEVNULL
) -> "subprocess.Popen[bytes]":
    """Starts a process in the data folder, with no tie to the caller's terminal or pipes.

    It gets `given` from `settle_in`, by a way that neither `ps` nor the disk sees.
    """
    with in_memory(given) as stdin:
        stderr = diagnostics.open_for_child(data_dir)
        try:
            return subprocess.Popen(
                argv,
                cwd=data_dir,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=surroundings.of_children().variables,
                start_new_session=True,
            )
        finally:
            os.close(stderr)


@contextlib.contextmanager
def in_memory(given: object) -> Iterator[int]:
    """A standard input for `settle_in`."""
    with open(syscalls.memfd_create("given"), "w+") as file:
        json.dump(given, file)
        file.seek(0)
        yield file.fileno()


def settle_in() -> Any:
    """Sheds what the launcher happened to block or ignore, and makes room for many children.

    Returns what `launch` was given.
    """
    diagnostics.bound_stderr()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    given = sys.stdin.read()
    # Not read-only, as a shell opens it for `command &`: a stop tells the two apart by that.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)  # Tasks, hooks and probes inherit it.
    os.close(nothing)
    orders = json.loads(given) if given else None
    # A stop may be waiting for this process. None waits for the candidate of a replacement.
    if not (orders and orders.get("candidate")):
        reserve.make_room()
    return orders


def where_am_i() -> str | None:
    """The data folder's present path; None once it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def complain(role: str, message: str) -> None:
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {role} {os.getpid()}: {message}\n"
    diagnostics.write(line.encode(errors="backslashreplace"))
