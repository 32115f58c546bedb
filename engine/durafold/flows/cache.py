"""The coroutines of recent runs, so that a step does not replay the steps before it.

A runner is used only for a history that begins with its own. That is checked by content, so it
holds whatever has happened meanwhile: a commit that failed, another process's commit, another
engine with the same key, or the explorer trying another branch.

About 32 MiB is kept for runs with a step in flight or a long history, and 1 MiB for other
unfinished ones. The estimate leaves out their local variables.
"""

import atexit
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from durafold.core.locks import new_rlock
from durafold.flows.history import History
from durafold.flows.runner import Runner

if TYPE_CHECKING:
    from durafold.flows.flow import Flow

_BUSY_BYTES, _IDLE_BYTES, _ENDED_BYTES = 32 << 20, 1 << 20, 4 << 20
_RUNNER_BYTES, _WAIT_BYTES = 4096, 1024
_SHORT_HISTORY = 2048

Name = tuple["Flow[..., Any, Any]", str]


class _Shelf:
    """Longest unused first. The newest stays, whatever it weighs."""

    def __init__(self, limit: int) -> None:
        self.runners: OrderedDict[Name, tuple[Runner, int]] = OrderedDict()
        self._limit, self._weight = limit, 0

    def take(self, name: Name) -> Runner | None:
        runner, weight = self.runners.pop(name, (None, 0))
        self._weight -= weight
        return runner

    def put(self, runner: Runner) -> None:
        weight = _RUNNER_BYTES + _WAIT_BYTES * len(runner.waits) + 2 * runner.size
        self.runners[runner.flow, runner.key] = runner, weight
        self._weight += weight
        while self._weight > self._limit and len(self.runners) > 1:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        _, (runner, weight) = self.runners.popitem(last=False)
        self._weight -= weight
        runner.drop()


class Runners:
    """Every method needs `lock`, since the table is saved in a thread that calls `pending`."""

    def __init__(self) -> None:
        self.lock = new_rlock()
        self._busy = _Shelf(_BUSY_BYTES)
        self._idle = _Shelf(_IDLE_BYTES)
        """Those that are quick to replay and wait for no step. They don't push the others out."""
        self._ended = _Shelf(_ENDED_BYTES)
        """Those that have finished or restarted after a long history. They have no coroutine, and
        only vouch for the earlier states that the table may still be saving."""

    def __digest_parts__(self) -> Iterator[object]:
        yield from ()

    def peek(self, name: Name, history: History) -> Runner | None:
        """One that has been through that history, and perhaps further. It must not be run."""
        for shelf in (self._busy, self._idle, self._ended):
            if (found := shelf.runners.get(name)) and found[0].history.begins_with(history):
                return found[0]
        return None

    def take(self, flow: "Flow[..., Any, Any]", key: str, history: History) -> Runner:
        """One that is at the end of that history, to be put back or dropped. Raises Misfit."""
        runner = self._busy.take((flow, key)) or self._idle.take((flow, key))
        if runner is not None and not history.begins_with(runner.history):
            runner.drop()
            runner = None
        runner = runner or Runner(flow, key)
        if runner.history == history:
            runner.history = history  # Shared pages are compared at once.
            return runner
        try:
            runner.replay(history)
        except BaseException:
            runner.drop()
            raise
        return runner

    def put(self, runner: Runner) -> None:
        is_idle = runner.size < _SHORT_HISTORY and not any(
            call.kind == "step" for _, call in runner.waits.values()
        )
        (self._idle if is_idle else self._busy).put(runner)

    def end(self, runner: Runner) -> None:
        runner.drop()
        if runner.size >= _SHORT_HISTORY:
            self._ended.take((runner.flow, runner.key))
            self._ended.put(runner)

    def clear(self) -> None:
        with self.lock:
            for shelf in (self._busy, self._idle, self._ended):
                while shelf.runners:
                    shelf.drop_oldest()


RUNNERS = Runners()

atexit.register(RUNNERS.clear)  # Or Python would close them outside their runs.
os.register_at_fork(
    before=RUNNERS.lock.acquire,
    after_in_parent=RUNNERS.lock.release,
    after_in_child=RUNNERS.lock._at_fork_reinit,  # type: ignore[attr-defined]
)
