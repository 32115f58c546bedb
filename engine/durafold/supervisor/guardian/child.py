"""One generation in the guardian's care, whether it spawned the child or adopted it."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from durafold.os import files
from durafold.os.processes.identity import (
    Identity,
    open_pidfd,
    read_stat,
    signal_name,
    wait_status_of_stranger,
)
from durafold.supervisor import layout
from durafold.supervisor.guardian.capture import Capture
from durafold.supervisor.guardian.loop import Loop

Reply = Callable[[Any], None]


class Generation:
    def __init__(self, loop: Loop, generation: str, output: str | None) -> None:
        """A hook or a probe has no `output` of its own."""
        self._loop = loop
        self._folder = layout.child_folder(generation)
        self._output = output
        self.child: Identity | None = None
        self.started: dict[str, Any] | None = None
        self.exited: dict[str, Any] | None = None
        self._pidfd: int | None = None
        self._outcome: int | None = None
        self._awaiting_start: list[Reply] = []
        self._awaiting_exit: list[Reply] = []
        self.captures: list[Capture] = []
        if output is None:
            return
        try:
            for stream in layout.STREAMS:
                with contextlib.suppress(FileNotFoundError):
                    file = layout.output_file(output, stream)
                    self.captures.append(Capture(loop, f"{self._folder}/{stream}", file))
        except OSError:
            self.close()
            raise

    def note_fork(self, receipt: dict[str, Any], outcome: int) -> None:
        self.started, self.child, self._outcome = receipt, receipt["child"], outcome
        self._loop.watch(outcome, self._on_executed)

    def _on_executed(self) -> None:
        self._outcome = self._drop(self._outcome)
        while self._awaiting_start:
            self.tell_start(self._awaiting_start.pop())

    def tell_start(self, reply: Reply) -> None:
        if self._outcome is not None:
            self._awaiting_start.append(reply)
        elif problem := files.read_json(f"{self._folder}/{layout.FAILED}"):
            reply({"failed": problem})
        else:
            reply(self.started)

    def adopt(self, child: Identity, realm: str) -> None:
        """Takes up a child of an earlier guardian, which may be long gone."""
        self.exited = files.read_json(f"{self._folder}/{layout.EXITED}")
        if self.exited is None and child.realm == realm:
            self._pidfd = open_pidfd(child.pid, child.start_ticks)
        self.child = child
        if self._pidfd is not None:
            stat = read_stat(child.pid)
            if stat is None or stat.dead:
                self._on_stranger_exit(seen=False)
            else:
                self._loop.watch(self._pidfd, self._on_stranger_exit)
        elif self.exited is None:
            self.note_exit(None, seen=False)

    def export(self, own: bool) -> dict[str, Any]:
        """For `restore`, in this process after an upgrade. The receipts may not have it all."""
        return {
            "output": self._output,
            "child": self.child,
            "own": own,
            "started": self.started,
            "exited": self.exited,
            "outcome": self._outcome,
            "pidfd": self._pidfd,
            "pipes": [it.pipe for it in self.captures if it.pipe is not None],
        }

    def restore(self, fields: dict[str, Any]) -> None:
        self.child = Identity(*fields["child"])
        self.started, self.exited = fields["started"], fields["exited"]
        self._outcome, self._pidfd = fields["outcome"], fields["pidfd"]
        for kept, call in (self._outcome, self._on_executed), (self._pidfd, self._on_stranger_exit):
            if kept is not None:
                os.set_inheritable(kept, False)
                self._loop.watch(kept, call)

    def _on_stranger_exit(self, seen: bool = True) -> None:
        assert self.child and self._pidfd is not None
        status = wait_status_of_stranger(self._pidfd, self.child.pid, self.child.start_ticks)
        self._pidfd = self._drop(self._pidfd)
        self.note_exit(None if status is None else os.waitstatus_to_exitcode(status), seen)

    def note_exit(self, status: int | None, seen: bool = True) -> None:
        """`status` is an exit code, or minus a signal's number."""
        self.exited = {
            "code": status if status is not None and status >= 0 else None,
            "signal": signal_name(-status) if status is not None and status < 0 else None,
            "at": time.time() if seen else None,
        }
        with contextlib.suppress(OSError):  # On a full disk it is still known while we live.
            files.write_json(f"{self._folder}/{layout.EXITED}", self.exited)
        for capture in self.captures:
            capture.drain()
        while self._awaiting_exit:
            self._awaiting_exit.pop()(self.exited)

    def tell_exit(self, reply: Reply) -> None:
        if self.exited is None:
            self._awaiting_exit = [reply]  # Whoever asked before has been fenced, or gave up.
        else:
            reply(self.exited)

    def close(self) -> int:
        """Returns how many bytes of output could not be kept."""
        lost = sum(capture.drain() for capture in self.captures)
        while self.captures:
            self.captures.pop().close()
        self._pidfd = self._drop(self._pidfd)
        self._outcome = self._drop(self._outcome)
        return lost

    def _drop(self, descriptor: int | None) -> int | None:
        if descriptor is not None:
            self._loop.forget(descriptor)
            os.close(descriptor)
        return None
