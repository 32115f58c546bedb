"""Who is due the stop signal, as a stop makes its way down a tree of processes.

A program knows best how to stop its own children: a worker lets its job finish, and a wrapper
passes the signal on. So a process is due only once it has no parent left in the tree. Three cases
bend that rule:

- A shell runs no trap while it waits for a foreground command, so that command is due with it.
- A process that may have been passed the signal gets half the time that is left first, since a
  second signal often means "quit now".
- The reader of a pipeline is due after its writer, which would otherwise die of SIGPIPE.

With no deadline, that half is a minute. Linux does not say which child of a shell is in the
foreground, so two cases in a bash script with a trap are misread. A foreground command that looks
like one under `&` gets only SIGKILL, and a background one that undoes all signs of `&`, or whose
script itself runs under `&`, gets the signal twice if the trap passes it on.
"""

import contextlib
import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from durafold.os.processes import tree
from durafold.os.processes.identity import Stat
from durafold.os.processes.signalled import Sent, Target

_ALMQUIST = ("sh", "dash", "ash")
_SHELLS = (*_ALMQUIST, "bash", "rbash", "zsh", "ksh", "ksh93", "mksh", "yash")

GRACE_WITHOUT_DEADLINE = 60.0
"""Stands for half of an unlimited time, so that no process goes without the signal for ever."""

READER_GRACE = 1.0
"""For the reader of a pipeline to take in what its writer left."""

_Key = tuple[int, int]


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


def _read_traits(pid: int) -> Traits:
    status = _fields(_text(pid, "status"))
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
    before = _read_traits(pid)
    children = tuple(map(int, _text(pid, f"task/{pid}/children").split()))
    after = _read_traits(pid)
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


def _key(stat: Stat) -> _Key:
    return stat.pid, stat.start_ticks


class Member(NamedTuple):
    pid: int
    start_ticks: int
    parent: int
    catches: bool


class _Look:
    """The tree at one moment. A process that we may not signal holds up none of its children."""

    def __init__(self, members: Iterable[Stat], sent: Iterable[Sent]) -> None:
        self.sent = {(it.pid, it.start_ticks): it for it in sent}
        refused = {key for key, it in self.sent.items() if it.refused}
        self.members = {it.pid: it for it in members if _key(it) not in refused}
        self.traits = {pid: _read_traits(pid) for pid in self.members}
        self.children: defaultdict[int, list[Stat]] = defaultdict(list)
        self._writers: defaultdict[str, list[int]] = defaultdict(list)
        for pid, stat in self.members.items():
            self.children[stat.parent].append(stat)
            for stream in self.traits[pid].streams[1:]:
                if stream.startswith("pipe:"):
                    self._writers[stream].append(pid)

    def is_fed(self, pid: int, number: int) -> bool:
        """Whether its input is the output of another, which is not waiting for it in turn."""
        source, *outputs = self.traits[pid].streams
        return any(
            not self.traits[writer].ignores(number)
            and self.traits[writer].streams[0] not in outputs
            and pid not in self._lineage(writer)
            for writer in self._writers.get(source, ())
        )

    def _lineage(self, pid: int) -> set[int]:
        found = set()
        while pid in self.members and pid not in found:
            found.add(pid)
            pid = self.members[pid].parent
        return found


class Descent:
    """One stop of one tree. `survey` is that of an earlier `Descent` of the same stop.

    What it remembers only hastens a stop. Without that, each orphan gets its half of the time.
    """

    def __init__(self, number: int, survey: Sequence[Member] = ()) -> None:
        self.survey = survey
        """The tree as it was before the first signal."""
        self._number = number
        self._handlers = {it[:2] for it in survey if it.catches}
        self._defenceless = {it[:2] for it in survey if not it.catches}
        """They had no handler before the first signal, so if they live they have not had it."""
        starts = {it.pid: it.start_ticks for it in survey}
        self._parents = {
            it[:2]: (it.parent, starts[it.parent]) for it in survey if it.parent in starts
        }
        self._background: set[_Key] = set()
        self._waits: dict[_Key, Wait] = {}
        self._stuck: set[_Key] = set()
        """The foreground commands of shells that were passed the signal by their parents."""
        self._fed: set[_Key] = set()
        self._due_at: dict[_Key, float] = {}

    def due(self, members: Iterable[Stat], sent: Iterable[Sent], left: float) -> list[Target]:
        """Parents first. `left` is the time until SIGKILL. It also wakes the suspended."""
        look = _Look(members, sent)
        self._remember(look)
        half = GRACE_WITHOUT_DEADLINE if math.isinf(left) else left / 2
        ahead = list(self._released(look, half))
        targets = []
        for stat, grace in ahead:
            key, own = _key(stat), look.traits[stat.pid]
            if key in look.sent:
                continue
            if look.is_fed(stat.pid, self._number):
                self._fed.add(key)
                continue
            if key in self._fed:
                grace = max(grace, min(half, READER_GRACE))
            if self._due_at.setdefault(key, time.monotonic() + grace) <= time.monotonic():
                targets.append(Target(*key, own.handles(self._number)))
                ahead += ((it, 0.0) for it in self._foreground(look, stat))
        return list(dict.fromkeys(targets))

    def _remember(self, look: _Look) -> None:
        if not look.sent:
            self.survey = [
                Member(*_key(it), it.parent, look.traits[pid].handles(self._number))
                for pid, it in look.members.items()
            ]
        for pid, stat in look.members.items():
            key, own = _key(stat), look.traits[pid]
            if own.handles(self._number):
                self._handlers.add(key)
                self._defenceless.discard(key)
            elif not look.sent:
                self._defenceless.add(key)
            if parent := look.members.get(stat.parent):
                self._parents[key] = _key(parent)
                if own.is_shell and key in self._handlers and key not in look.sent:
                    self._watch_shell(look, stat)
            if own.suspended:  # It could not act on what its parent tells it.
                with contextlib.suppress(OSError):
                    tree.send_to(*key, signal.SIGCONT)

    def _watch_shell(self, look: _Look, shell: Stat) -> None:
        """One that woke, and went back to waiting for the same children, has had a signal."""
        if wait := wait_of(shell.pid):
            last, self._waits[_key(shell)] = self._waits.get(_key(shell), wait), wait
            if look.sent and wait.children == last.children and wait.sleeps > last.sleeps:
                self._stuck.update(map(_key, self._foreground(look, shell)))

    def _released(self, look: _Look, half: float) -> Iterator[tuple[Stat, float]]:
        """Those that nobody else is going to stop, each with the time that it gets first."""
        any_caught = any(it.catches for it in look.sent.values())
        for stat in look.members.values():
            key = _key(stat)
            grace = 0.0 if key in self._defenceless else half
            if stat.parent not in look.members:
                parent = self._parents.get(key)
                if parent in look.sent:
                    caught = look.sent[parent].catches
                else:
                    caught = any_caught and (parent is None or parent in self._handlers)
                yield stat, grace if caught else 0.0
            elif key in self._stuck:
                yield stat, grace
            if record := look.sent.get(key):
                # A command that began between our look and the signal. Later ones are a trap's.
                for it in self._foreground(look, stat):
                    if (it.start_ticks, it.pid) <= (record.at_ticks, record.last_pid):
                        yield it, 0.0

    def _foreground(self, look: _Look, parent: Stat) -> Iterator[Stat]:
        if (shell := look.traits[parent.pid]).is_shell:
            for it in look.children.get(parent.pid, ()):
                if _key(it) in self._background:
                    continue
                if is_in_foreground(it.pid, look.traits[it.pid], parent.pid, shell):
                    yield it
                else:
                    self._background.add(_key(it))
