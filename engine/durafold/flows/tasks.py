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
from collections.abc import Coroutine, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from durafold import Command
from durafold.core.annotations import kind_of
from durafold.flows.calls import RUNNER, Call, Group, Restart, Single, discard
from durafold.flows.errors import Cancelled, Misuse, StepFailed
from durafold.flows.frames import is_cleaning_up
from durafold.flows.isolation import Isolated, foreign
from durafold.flows.leftovers import Leftovers, Machinery
from durafold.flows.state import Message

_MOST_AWAITS_WHEN_DROPPED = 100


class Arrival(NamedTuple):
    """A message, with its place among all that the run has been sent."""

    number: int
    stored: Message
    command: Command


class Task(Machinery):
    __slots__ = (
        *("cancelled", "context", "coroutine", "frame", "index"),
        *("owner", "shields", "unseen", "waits_for", "was_cancelled"),
    )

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
        self.was_cancelled = False
        """`Cancelled` has been raised in it."""
        self.shields = 0
        self.unseen: list[Arrival] | None = None
        """For a branch that is a call, and so runs no code of the flow's: the messages it took."""
        self.frame: FrameType | None = getattr(coroutine, "cr_frame", None)
        """Keeps its variables past its return. None after an error, which may skip an await."""

    @property
    def must_stop(self) -> bool:
        return self.cancelled and not self.shields and not is_cleaning_up(self.coroutine)

    def _lineage(self) -> Iterator["Task"]:
        task: Task | None = self
        while task is not None:
            yield task
            task = task.owner.task if task.owner else None

    @property
    def is_protected(self) -> bool:
        """Whether it, or a task that it is a branch of, is shielded or cleaning up."""
        return any(it.shields or is_cleaning_up(it.coroutine) for it in self._lineage())

    @property
    def may_be_undoing(self) -> bool:
        return self.is_protected or any(it.was_cancelled for it in self._lineage())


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
        self.unseen: dict[int, list[Arrival]] = {}
        """By branch, the messages in `results` that the flow's code has not seen."""
        self.is_stopping = self.has_ended = False
        group.branches = []

    def error(self) -> BaseException | None:
        """A fault in the code comes before a failed step, which it would otherwise hide behind."""
        failures = [it for it in self.errors if isinstance(it, StepFailed)]
        if faults := [it for it in self.errors if not isinstance(it, StepFailed)]:
            return faults[0]
        if self.winner is not None:
            failures = [it for it in _with_others(failures) if not it._may_be_dropped]
            for it in failures:
                it.others = ()
        if not failures:
            return None
        first, *later = sorted(failures, key=lambda it: it._was_stopped)
        first.others += tuple(later)
        return first


def _with_others(failures: Iterable[StepFailed]) -> list[StepFailed]:
    found = dict.fromkeys(failures)
    queue = list(found)
    for failure in queue:  # It grows meanwhile.
        queue += (new := [it for it in dict.fromkeys(failure.others) if it not in found])
        found.update(dict.fromkeys(new))
    return queue


async def _awaiting(call: Call[Any]) -> Any:
    return await call


def _note_generator(generator: Any, frame: FrameType) -> None:
    if (runner := RUNNER.get()) is not None:
        runner.leftovers.note_generator(generator, frame)


def _note_unawaited(coroutine: Any, frame: FrameType | None) -> bool:
    runner = RUNNER.get()
    return bool(runner and frame and runner.leftovers.note_freed(coroutine, frame))


def isolated() -> Isolated:
    """Whatever runs a flow's code does so within this."""
    return Isolated(_note_generator, _note_unawaited)


class Tasks(Machinery):
    """A subclass begins and stops the waits, and hears how the function ended."""

    def __init__(self) -> None:
        self.current: Task
        self.leftovers = Leftovers()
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

    def _put_back(self, arrival: Arrival) -> None:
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
                task.frame = None
                self.leftovers.excuse([task.coroutine])
                call = task.context.run(task.coroutine.throw, error)
        except StopIteration as stop:
            result, error = stop.value, None
            if task.frame is not None:
                self.leftovers.note_variables(task.frame, with_items=task.owner is None)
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
        task.frame = None
        if task.owner is None:
            self._finish(result, error)
        else:
            self._end_branch(task.owner, task, result, error)

    def _wait(self, task: Task, call: object) -> None:
        if not isinstance(call, Call):
            self._wake(task, error=foreign(f"what it awaits here, which yields {kind_of(call)}"))
        elif task.must_stop:
            self._discard([call])
            self._raise_cancelled(task)
        elif isinstance(call, Single):
            self._begin(task, call)
        else:
            assert isinstance(call, Group)
            task.waits_for = branches = Branches(task, call)
            self._ready.append((branches, None, None))

    def _discard(self, branches: list[Any]) -> None:
        self.leftovers.excuse(branches)
        discard(branches)

    def _raise_cancelled(self, task: Task) -> None:
        task.cancelled, task.was_cancelled = False, True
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
            self._discard([it for _, it in group.waiting])
            group.waiting.clear()
            for task in list(group.running):
                self._cancel(task)

    def _end_branch(
        self, group: Branches, task: Task, result: Any, error: BaseException | None
    ) -> None:
        del group.running[task]
        if task.unseen:
            group.unseen[task.index] = task.unseen
        if error is None:
            group.results[task.index] = result
            group.missing -= 1
            if group.limit is None and group.winner is None and not group.errors:
                group.winner = task.index
        elif not (isinstance(error, Cancelled) and group.is_stopping):
            group.errors.append(error)
        if group.limit is None or (error is not None and not group.task.is_protected):
            self._stop_branches(group)
        self._ready.append((group, None, None))

    def _advance(self, group: Branches) -> None:
        """Begins one branch, and comes back once that waits. So a race that is won at once begins
        no more, and takes only one message."""
        if group.waiting and len(group.running) < (group.limit or len(group.results)):
            index, it = group.waiting.popleft()
            coroutine = _awaiting(it) if isinstance(it, Call) else it
            task = self._spawn(Task(coroutine, group.task.context.copy(), group, index))
            if isinstance(it, Call):
                task.unseen, task.frame = [], None
            group.running[task] = None
            self._ready += ((group, None, None), (task, None, None))
        elif not (group.waiting or group.running or group.has_ended):
            self._end_group(group)

    def _end_group(self, group: Branches) -> None:
        """The messages that are not in its result go back to the inbox."""
        group.has_ended = True
        given: Iterable[int] = ()
        if (error := group.error()) is not None:
            self._wake(group.task, error=error)
        elif group.winner is not None:
            self._wake(group.task, group.results[group.winner])
            given = [group.winner]
        elif group.missing:
            self._raise_cancelled(group.task)
        else:
            self._wake(group.task, group.results)
            given = list(group.unseen)
        passed_on = [it for index in given for it in group.unseen.pop(index, ())]
        if group.task.unseen is not None:
            group.task.unseen += passed_on
        for arrival in sorted(it for some in group.unseen.values() for it in some):
            self._put_back(arrival)

    def check_alive(self) -> None:
        """Dropping a coroutine runs its `finally` blocks, whose steps must do nothing."""
        if self.is_dropped:
            self._awaits_when_dropped += 1
            if self._awaits_when_dropped < _MOST_AWAITS_WHEN_DROPPED:  # Or it catches everything.
                raise GeneratorExit

    def _close_leftovers(self) -> tuple[str, str] | None:
        """When the function has ended or is dropped. Gives a mistake that it made, and its line."""
        self.is_dropped, mistake = True, None
        if forgotten := self.leftovers.never_awaited():
            mistake = f"{forgotten[0]} was called, but never awaited", forgotten[1]
        for generator, line in list(self.leftovers.generators.items()):
            if not self.current.context.run(self._closes_at_once, generator) and not mistake:
                name = generator.__name__
                problem = (
                    f"the async generator {name} was left open, so it has not cleaned up: "
                    f"loop within `async with contextlib.aclosing({name}(...))`"
                )
                mistake = problem, line
            del generator  # One that would not close must know its run when it is freed.
        self.current.context.run(self.leftovers.clear)
        return mistake

    def _closes_at_once(self, generator: Any) -> bool:
        """False if closing it awaits, raises or ends a shield: the run has gone on without that."""
        if generator.ag_frame is None or generator.ag_running:
            return True
        self._awaits_when_dropped, shields = 0, self.current.shields
        with contextlib.suppress(Exception, Cancelled, Misuse, Restart):
            try:
                generator.aclose().send(None)
            except StopIteration:
                return not self._awaits_when_dropped and shields == self.current.shields
        return False

    def _close_tasks(self) -> None:
        self.is_dropped = True
        tasks, self._tasks = self._tasks, {}
        self._ready.clear()
        for task in reversed(tasks):
            self.current, self._awaits_when_dropped, task.frame = task, 0, None
            with contextlib.suppress(Exception, Cancelled, Misuse, Restart):
                if isinstance(task.waits_for, Branches):
                    discard(it for _, it in task.waits_for.waiting)
                task.context.run(task.coroutine.close)
            # One that would not close is closed again when it is freed, and must know its run then.
            task.context.run(delattr, task, "coroutine")
        self._close_leftovers()
