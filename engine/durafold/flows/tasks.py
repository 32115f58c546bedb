"""Runs the coroutines of one run, in an order that depends only on its history.

Each input wakes one task or cancels the run, and tasks then take turns until all of them wait.

    a cancelled task waits for    then
    a sleep or a message          the wait is dropped, and `Cancelled` is raised
    a step or a child             that is asked to stop. The task gets its result or its failure,
                                  and `Cancelled` at its next await
    a send                        likewise, but a send is not stopped
    a group                       its branches are cancelled, and it ends when they have
    anything, while cleaning up   nothing, until it awaits outside that block
"""

import contextlib
import contextvars
from collections import deque
from collections.abc import Coroutine
from typing import Any

from durafold.core.annotations import kind_of
from durafold.flows.calls import Call, Group, Restart, Single, discard
from durafold.flows.errors import Cancelled, Misuse, StepFailed
from durafold.flows.frames import is_cleaning_up
from durafold.flows.isolation import foreign

_MOST_AWAITS_WHEN_DROPPED = 100


class Task:
    __slots__ = ("cancelled", "context", "coroutine", "index", "owner", "shields", "waits_for")

    def __init__(
        self,
        coroutine: Coroutine[Any, Any, Any],
        context: contextvars.Context,
        owner: "Branches | None" = None,
        index: int = 0,
    ) -> None:
        self.coroutine, self.context, self.owner, self.index = coroutine, context, owner, index
        self.waits_for: int | Branches | None = None
        """The number of a wait, or a group."""
        self.cancelled = False
        """`Cancelled` is yet to be raised in it."""
        self.shields = 0

    @property
    def must_stop(self) -> bool:
        return self.cancelled and not self.shields and not is_cleaning_up(self.coroutine)


class Branches:
    """A group that is under way."""

    def __init__(self, task: Task, group: Group[Any]) -> None:
        self.task, self.limit = task, group.limit
        self.waiting = deque(enumerate(group.branches))
        self.running: dict[Task, None] = {}
        self.results: list[Any] = [None] * len(group.branches)
        self.missing = len(group.branches)
        self.winner: int | None = None
        self.errors: list[BaseException] = []
        self.is_stopping = self.has_ended = False
        group.branches = []

    def error(self) -> BaseException | None:
        """A fault in the code comes before a failed step, which it would otherwise hide behind."""
        failures = [it for it in self.errors if isinstance(it, StepFailed)]
        if faults := [it for it in self.errors if not isinstance(it, StepFailed)]:
            return faults[0]
        if not failures or self.winner is not None:
            return None
        first, *later = sorted(failures, key=lambda it: it._was_stopped)
        first.others += tuple(later)
        return first


async def _awaiting(call: Call[Any]) -> Any:
    return await call


class Tasks:
    """A subclass begins and stops the waits, and hears how the function ended."""

    def __init__(self) -> None:
        self.current: Task
        self.unawaited: dict[Call[Any], None] = {}
        self.is_dropped = False
        self._awaits_when_dropped = 0
        self._root: Task | None = None
        self._ready: list[tuple[Task | Branches, Any, BaseException | None]] = []
        """A stack, so that a branch runs until it waits before its group goes on."""
        self._tasks: dict[Task, None] = {}

    def _begin(self, task: Task, call: Single[Any]) -> None:
        raise NotImplementedError

    def _stop(self, number: int) -> bool:
        """True if the wait is over."""
        raise NotImplementedError

    def _finish(self, result: Any, error: BaseException | None) -> None:
        raise NotImplementedError

    def _check_turn(self) -> None:
        """Called whenever a coroutine has run."""
        raise NotImplementedError

    def _spawn(self, task: Task) -> Task:
        self._tasks[task] = None
        return task

    def _wake(self, task: Task, result: Any = None, error: BaseException | None = None) -> None:
        task.waits_for = None
        self._ready.append((task, result, error))

    def _run_until_all_wait(self) -> None:
        while self._ready:
            it, result, error = self._ready.pop()
            if isinstance(it, Task):
                self._turn(it, result, error)
            else:
                self._advance(it)

    def _turn(self, task: Task, result: Any, error: BaseException | None) -> None:
        self.current = task
        try:
            if error is None:
                call = task.context.run(task.coroutine.send, result)
            else:
                self.unawaited.clear()  # The error may rightly keep them from being awaited.
                call = task.context.run(task.coroutine.throw, error)
        except StopIteration as stop:
            result, error = stop.value, None
        except (KeyboardInterrupt, MemoryError):
            raise  # No fault of the flow's, and a replay would not meet it.
        except BaseException as raised:
            result, error = None, raised
        else:
            self._check_turn()
            self._wait(task, call)
            return
        self._check_turn()
        del self._tasks[task]
        if task.owner is None:
            self._finish(result, error)
        else:
            self._end_branch(task.owner, task, result, error)

    def _wait(self, task: Task, call: object) -> None:
        if not isinstance(call, Call):
            self._wake(task, error=foreign(f"what it awaits here, which yields {kind_of(call)}"))
        elif task.must_stop:
            discard([call])
            self._raise_cancelled(task)
        elif isinstance(call, Single):
            self._begin(task, call)
        else:
            assert isinstance(call, Group)
            task.waits_for = branches = Branches(task, call)
            self._ready.append((branches, None, None))

    def _raise_cancelled(self, task: Task) -> None:
        task.cancelled = False
        self._wake(task, error=Cancelled())

    def _cancel(self, task: Task) -> None:
        task.cancelled = True
        if task.waits_for is not None and task.must_stop:
            if isinstance(task.waits_for, Branches):
                self._stop_branches(task.waits_for)
            elif self._stop(task.waits_for):
                self._raise_cancelled(task)

    def _stop_branches(self, group: Branches) -> None:
        if not group.is_stopping:
            group.is_stopping = True
            discard(it for _, it in group.waiting)
            group.waiting.clear()
            for task in list(group.running):
                self._cancel(task)

    def _end_branch(
        self, group: Branches, task: Task, result: Any, error: BaseException | None
    ) -> None:
        del group.running[task]
        if error is None:
            group.results[task.index] = result
            group.missing -= 1
            if group.limit is None and group.winner is None and not group.errors:
                group.winner = task.index
        elif not (isinstance(error, Cancelled) and group.is_stopping):
            group.errors.append(error)
        if error is not None or group.limit is None:
            self._stop_branches(group)
        self._ready.append((group, None, None))

    def _advance(self, group: Branches) -> None:
        """Begins one branch, and comes back once that waits. So a race that is won at once begins
        no more, and takes only one message."""
        if group.waiting and len(group.running) < (group.limit or len(group.results)):
            index, it = group.waiting.popleft()
            coroutine = _awaiting(it) if isinstance(it, Call) else it
            task = self._spawn(Task(coroutine, group.task.context.copy(), group, index))
            group.running[task] = None
            self._ready += ((group, None, None), (task, None, None))
        elif not (group.waiting or group.running or group.has_ended):
            group.has_ended = True
            if (error := group.error()) is not None:
                self._wake(group.task, error=error)
            elif group.winner is not None:
                self._wake(group.task, group.results[group.winner])
            elif group.missing:
                self._raise_cancelled(group.task)
            else:
                self._wake(group.task, group.results)

    def check_alive(self) -> None:
        """Dropping a coroutine runs its `finally` blocks, whose steps must do nothing."""
        if self.is_dropped:
            self._awaits_when_dropped += 1
            if self._awaits_when_dropped < _MOST_AWAITS_WHEN_DROPPED:  # Or it catches everything.
                raise GeneratorExit

    def _close_tasks(self) -> None:
        self.is_dropped = True
        tasks, self._tasks = self._tasks, {}
        self._ready.clear()
        for task in reversed(tasks):
            self.current, self._awaits_when_dropped = task, 0
            with contextlib.suppress(Exception, Cancelled, Misuse, Restart):
                if isinstance(task.waits_for, Branches):
                    discard(it for _, it in task.waits_for.waiting)
                task.context.run(task.coroutine.close)
            # One that would not close is closed again when it is freed, and must know its run then.
            task.context.run(delattr, task, "coroutine")
        self.unawaited.clear()
