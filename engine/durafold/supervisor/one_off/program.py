"""The processes of a one-off: the caller, the command, and a keeper.

The command stays in the caller's process group and has its descriptors, so the terminal treats it
as any program of the shell's. The caller waits for it, passes on the signals that only it was sent,
and stops when the command stops. The keeper is in a session of its own, out of reach of a kill of
the whole job, and ends the command's tree if the caller dies.
"""

import contextlib
import errno
import marshal
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from durafold.os.processes import holders, leased, programs, tree
from durafold.os.processes.identity import Identity
from durafold.supervisor.guardian import spawn

NOT_RUN, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127

_JOB_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_HEARD = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class OneOff:
    """Nothing is executed before `run`. Make it before there are threads."""

    def __init__(self, argv: list[str], say: Callable[[str], None]) -> None:
        self._say = say
        self._heard: set[int] = set()
        self._status = 0
        holders.here()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no exit status is kept.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HEARD)
        self.pid, self._gate = _fork(lambda gate: _become_command(gate, argv, mask, say))
        self._name = holders.name_of(self.pid) or ""
        self.keeper, self._lifeline = _fork(self._keep)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _keep(self, lifeline: int) -> int:
        os.close(self._gate)
        os.setsid()
        os.read(lifeline, 1)
        leased.end_tree(self._name)
        return 0

    def run(self, orders: dict[str, Any]) -> int:
        """Its exit status, as a shell gives it, once nothing of it is left."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _HEARD)
        with contextlib.suppress(BrokenPipeError), open(self._gate, "wb") as gate:
            marshal.dump((tuple(holders.parse(self._name)), orders), gate)
        status = self._status = self._wait()
        try:
            leased.end_tree(self._name)
        except OSError as error:
            self._say(f"what the command left behind can't be ended: {error.strerror}")
        return status if status >= 0 else 128 - status

    def dismiss_keeper(self) -> None:
        os.kill(self.keeper, signal.SIGKILL)
        os.waitpid(self.keeper, 0)

    def share_an_interrupt(self) -> None:
        """Dies of a Ctrl-C that the command died of. After a mere status of 130, a shell would
        take it for handled, and go on with its script or loop."""
        was_heard = signal.SIGINT in self._heard | signal.sigpending()
        if was_heard and self._status == -signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def _wait(self) -> int:
        while True:
            found, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if found and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if found:
                self._stop_too(os.WSTOPSIG(status))
                continue
            heard = signal.sigwaitinfo(_HEARD)
            self._heard.add(heard.si_signo)
            if _is_for_the_command(heard, self.pid):
                self._pass_on(heard.si_signo)

    def _pass_on(self, number: int) -> None:
        with contextlib.suppress(PermissionError):  # It may be sudo.
            os.kill(self.pid, number)

    def _stop_too(self, number: int) -> None:
        """So that the shell takes the terminal back. Without a shell, the kernel drops the stop."""
        if number not in _JOB_STOPS:
            if not any(map(os.isatty, (0, 1, 2))):
                return  # Whoever sent it SIGSTOP will continue it, and knows nothing of us.
            number = signal.SIGTSTP
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        signal.sigtimedwait({signal.SIGCONT}, 0)
        self._pass_on(signal.SIGCONT)


def _is_for_the_command(heard: signal.struct_siginfo, command: int) -> bool:
    """What the terminal sends, or the command itself, has gone to the whole group already."""
    if heard.si_code > 0:  # From the kernel, which tells only a session's leader of a hang-up.
        return heard.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
    return heard.si_signo != signal.SIGCHLD and heard.si_pid not in (command, os.getpid())


def _fork(main: Callable[[int], int]) -> tuple[int, int]:
    """Its pid, and a pipe to it."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        status = NOT_RUN
        try:
            os.close(writer)
            status = main(reader)
        finally:
            os._exit(status)
    os.close(reader)
    return pid, writer


def _become_command(
    gate: int, argv: list[str], mask: set[int | signal.Signals], say: Callable[[str], None]
) -> int:
    with open(gate, "rb") as pipe:
        identity, orders = marshal.load(pipe)
    tree.mark_self(Identity(*identity))
    problem = "its limits can't be set"
    try:
        spawn.set_limits_and_umask(orders)
        if user := orders["user"]:
            problem = f"uid {user['uid']} can't be taken on"
            spawn.become_user(user, [])
        problem = f"its folder {orders['cwd']} can't be entered"
        os.chdir(orders["cwd"])
    except OSError as error:
        say(f"{problem}: {error.strerror}")
        return NOT_RUN
    # Python has changed these. What the caller ignores, as under nohup, stays ignored.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    if callable(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        _execute(argv, orders["env"])
    except OSError as error:
        missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
        say(f"{programs.shown(argv[0])}: {error.strerror}")
        return NOT_FOUND if missing else NOT_EXECUTABLE


def _execute(argv: list[str], env: dict[str, str]) -> NoReturn:
    """Finds the program as a shell does, and takes a script without `#!` for a shell's."""
    program = argv[0]
    if os.sep not in program:
        paths = (os.path.join(folder or ".", program) for folder in os.get_exec_path(env))
        if not (found := [path for path in paths if os.path.isfile(path)]):
            advice = ". A line for a shell needs sh -c '...'" if " " in program else ""
            if "=" in program.partition(" ")[0]:
                advice = ". To set a variable, put `env` in front"
            raise OSError(errno.ENOENT, f"not found on the process's PATH{advice}")
        program = next((path for path in found if os.access(path, os.X_OK)), found[0])
    try:
        os.execve(program, argv, env)
    except OSError as error:
        if error.errno == errno.ENOENT and (why := spawn.lacks_interpreter(program)):
            raise OSError(errno.ENOENT, why) from None
        if error.errno != errno.ENOEXEC or _is_binary(program):
            raise
    os.execve("/bin/sh", ["sh", program, *argv[1:]], env)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)
