"""What /proc tells of how a process will take a signal, and of what a shell is waiting for."""

import contextlib
import os
import signal
from typing import NamedTuple

_ALMQUIST = ("sh", "dash", "ash")
_SHELLS = (*_ALMQUIST, "bash", "rbash", "zsh", "ksh", "ksh93", "mksh", "yash")


class Traits(NamedTuple):
    """The sets of signals are bit masks. What /proc does not show us is left empty."""

    name: str = ""
    caught: int = 0
    blocked: int = 0
    ignored: int = 0
    suspended: bool = False
    sleeps: int = 0
    """How often it has gone to sleep."""
    asleep_in: str = ""
    """A function of the kernel."""
    streams: tuple[str, ...] = ("", "", "")
    """What its standard input, output and error are."""

    @property
    def is_shell(self) -> bool:
        return self.name in _SHELLS

    def handles(self, number: int) -> bool:
        # One that takes signals with sigwait() blocks them, except while it is in that call.
        waits = "sigtimedwait" in self.asleep_in
        return waits or _has(self.caught | self.blocked, number)

    def ignores(self, number: int) -> bool:
        return _has(self.ignored, number)


class Wait(NamedTuple):
    """A shell that is asleep until one of these children ends."""

    sleeps: int
    children: tuple[int, ...]
    """The oldest first."""


def read(pid: int) -> Traits:
    status = _status(pid)
    caught, blocked, ignored = (
        int(status.get(it, "0"), 16) for it in ("SigCgt", "SigBlk", "SigIgn")
    )
    return Traits(
        os.path.basename(_text(pid, "cmdline").partition("\0")[0]).lstrip("-"),
        caught,
        blocked,
        ignored,
        status.get("State", "").startswith("T"),
        int(status.get("voluntary_ctxt_switches", 0)),
        _text(pid, "wchan"),
        tuple(_open_file(pid, descriptor) for descriptor in range(3)),
    )


def wait_of(pid: int) -> Wait | None:
    """None unless it slept all the while that we looked, so that the parts belong together."""
    before = read(pid)
    children = tuple(map(int, _text(pid, f"task/{pid}/children").split()))
    after = read(pid)
    slept = before.asleep_in == after.asleep_in == "do_wait" and before.sleeps == after.sleeps
    return Wait(after.sleeps, children) if slept and children else None


def is_in_foreground(pid: int, own: Traits, shell_pid: int, shell: Traits) -> bool:
    """Whether the shell holds back its traps until this child of it has ended.

    No file says so. But POSIX has a shell begin `command &` with SIGINT and SIGQUIT ignored and
    with /dev/null as its input, and few programs undo all of that.
    """
    if shell.name in _ALMQUIST and not _has(shell.blocked, signal.SIGCHLD):  # Else `sh` is bash.
        # These sleep in sigsuspend() for `wait`, and in wait4() only for a foreground command.
        if "sigsuspend" in shell.asleep_in:
            return False
        if (wait := wait_of(shell_pid)) and wait.children[-1] == pid:
            return True
    if not shell.ignores(signal.SIGINT) and any(map(own.ignores, (signal.SIGINT, signal.SIGQUIT))):
        return False
    if own.handles(signal.SIGINT) and own.streams[0] == os.devnull:
        inherited = shell.streams[0] == os.devnull and _input_mode(pid) == _input_mode(shell_pid)
        if not inherited:
            return False
    # Job control leaves none of those signs. A script turns it on for the sake of background jobs.
    with contextlib.suppress(OSError):
        if os.getpgid(pid) == pid != os.getsid(pid):
            return shell.handles(signal.SIGINT) or shell.ignores(signal.SIGINT)
    return True


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _status(pid: int) -> dict[str, str]:
    return _fields(_text(pid, "status"))


def _input_mode(pid: int) -> int:
    return int(_fields(_text(pid, "fdinfo/0")).get("flags", "0"), 8) & os.O_ACCMODE


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.split("\n"))
    return {name: value.strip() for name, _, value in pairs}


def _text(pid: int, file: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{file}", "rb") as source:
        return os.fsdecode(source.read(1 << 16))
    return ""


def _open_file(pid: int, descriptor: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""
