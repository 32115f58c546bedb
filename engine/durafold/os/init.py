"""The duties of PID 1, for a command that finds itself the first process of a container.

The kernel hands PID 1 every orphan, and drops the signals for which it has no handler. Waiting for
any child would take exit statuses from under `subprocess`, so the command goes on in a child, and
PID 1 does nothing but reap and pass signals on.
"""

import contextlib
import os
import signal
from typing import NoReturn

from durafold.os.processes import identity

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
}
_HEARD = {signal.SIGCHLD, *_FORWARDED}
_WRAPPERS = {"catatonit", "docker-init", "dumb-init", "podman-init", "tini", "tini-static"}
"""Init programs that run one command, and exit when it does."""

_split = False


def split() -> None:
    """Returns only in the child. Call it before there are threads."""
    global _split
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no exit status is kept.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_HEARD, signal.SIGTTOU})
    if child := os.fork():
        _serve(child)
    _take_terminal()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _split = True


def ends_container() -> bool:
    """Whether every process of this PID namespace is killed when this one exits."""
    return _split or _is_command_of_wrapper()


def _is_command_of_wrapper() -> bool:
    """Orphans are its children too, but none is older than its command."""
    if os.getppid() != 1:
        return False
    with contextlib.suppress(OSError), open("/proc/1/comm", errors="replace") as name:
        if name.read().strip() in _WRAPPERS:
            stats = (identity.read_stat(int(it)) for it in os.listdir("/proc") if it.isdecimal())
            ages = sorted((it.start_ticks, it.pid) for it in stats if it and it.parent == 1)
            return bool(ages) and ages[0][1] == os.getpid()
    return False


def _take_terminal() -> None:
    """In PID 1's own group a Ctrl-C would come twice, and the second means "stop waiting"."""
    group = os.getpgrp()
    os.setpgid(0, 0)
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == group:
            os.tcsetpgrp(terminal.fileno(), os.getpid())


def _serve(child: int) -> NoReturn:
    while True:
        if (number := signal.sigwait(_HEARD)) != signal.SIGCHLD:
            os.kill(child, number)
            continue
        while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = found
            if pid != child:
                continue
            if not os.WIFSTOPPED(status):
                code = os.waitstatus_to_exitcode(status)
                os._exit(code if code >= 0 else 128 - code)
            if os.WSTOPSIG(status) == signal.SIGTSTP:  # No shell is there to undo a Ctrl-Z.
                os.kill(child, signal.SIGCONT)
