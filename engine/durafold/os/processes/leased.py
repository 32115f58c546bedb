"""Starts a process that runs nothing until it has been recorded, and ends it with all it began."""

import contextlib
import errno
import marshal
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from durafold.os.pacing import pauses
from durafold.os.processes import holders, signalled, tree
from durafold.os.processes.descent import Descent
from durafold.os.processes.identity import Stat

TERM_SECONDS = 2.0
"""From SIGTERM to SIGKILL."""

KILL_SECONDS = 5.0
"""From SIGKILL to giving up."""

Stream = int | IO[Any] | None
_GATE = os.path.join(os.path.dirname(__file__), "gate.py")


class Gated:
    """A process in a session of its own that waits for `run`, and exits if `close` comes first."""

    def __init__(self, cwd: str | None, stdin: Stream, stdout: Stream, stderr: Stream) -> None:
        holders.here()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            orders, self._orders = os.pipe()
            theirs.callback(os.close, orders)
            self._orders_file = ours.enter_context(open(self._orders, "wb", buffering=0))
            self._report, report = os.pipe()
            theirs.callback(os.close, report)
            ours.callback(os.close, self._report)
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", _GATE, str(orders), str(report)],
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(orders, report),
                start_new_session=True,
            )
            self._ours = ours.pop_all()
        self.name = holders.name_of(self.process.pid) or ""
        # Its release may come from a process that is not its parent and so can't reap it.
        threading.Thread(target=self.process.wait, name="durafold reaper", daemon=True).start()

    def run(self, argv: Sequence[bytes], env: Mapping[bytes, bytes]) -> None:
        orders = marshal.dumps((tuple(holders.parse(self.name)), list(argv), dict(env)))
        with self._orders_file, open(self._orders, "wb", closefd=False) as pipe:
            pipe.write(orders)
        if number := os.read(self._report, 16):
            raise OSError(int(number), os.strerror(int(number)))

    def close(self) -> None:
        self._ours.close()


def end_tree(name: str, give_up: Callable[[], bool] = lambda: False) -> None:
    """Returns once neither that process nor any descendant of it is left."""
    root = holders.parse(name)
    if root.realm != holders.here():
        return
    began, pace = time.monotonic(), pauses(0.002, 0.1)
    members: list[Stat] = []
    descent = Descent(signal.SIGTERM)
    sent: list[signalled.Sent] = []
    while members := tree.Census(spare=[os.getpid()]).tree(root, members):
        waited = time.monotonic() - began
        if waited > TERM_SECONDS + KILL_SECONDS or give_up():
            raise OSError(errno.ETIMEDOUT, f"still running: {_listed([it.pid for it in members])}")
        if waited >= TERM_SECONDS:
            refused = tree.send(members, signal.SIGKILL)
        else:
            due = descent.due(members, sent, TERM_SECONDS - waited)
            sent += signalled.deliver(due, signal.SIGTERM)
            refused = [it.pid for it in sent if it.refused]
        if all(it.pid in refused for it in members):
            raise OSError(errno.EPERM, f"not permitted to signal {_listed(refused)}")
        time.sleep(next(pace))


def _listed(pids: list[int]) -> str:
    return "pid " + ", ".join(map(str, sorted(pids)[:10]))
