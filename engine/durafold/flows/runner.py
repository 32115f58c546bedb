"""One run's function, brought to the end of a history, and from there on by new events.

The history has two kinds of line. Inputs (the start, results, messages, a cancellation) are fed to
the function. What it then does must be the lines that follow, in order; past the end of the history
it becomes new events.
"""

import contextvars
import itertools
import logging
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from durafold import Command, Context, Error, LimitExceeded, Refused, UnstorableEvent, UsageError
from durafold.core import limits
from durafold.flows.calls import RUNNER, Restart, Run, Single
from durafold.flows.errors import Cancelled, ChildFailed, FlowFailed, Misfit, Misuse, StepFailed
from durafold.flows.frames import raising_line
from durafold.flows.history import History
from durafold.flows.state import (
    FAILURE,
    Ending,
    Failure,
    Finished,
    FlowEvent,
    Message,
    MessageReturned,
    MessageTaken,
    Restarted,
    StopRequested,
    ValueNoted,
    Wait,
    WaitBegun,
    WaitDropped,
    line_of,
)
from durafold.flows.tasks import Arrival, Task, Tasks, isolated
from durafold.runtime.telemetry.fields import about

if TYPE_CHECKING:
    from durafold.flows.flow import Flow

log = logging.getLogger("durafold")

MOST_WAITS = 10_000
"""That one run has at once."""
_MOST_EVENTS = 50_000
"""That one input may lead to."""
_INPUTS = frozenset(["start", "ended", "failed", "message", "cancel"])
_PARENT_KEY_CHARACTERS = 200


class Runner(Tasks):
    def __init__(self, flow: "Flow[..., Any, Any]", key: str) -> None:
        super().__init__()
        self.flow, self.key = flow, key
        self.history = History()
        """All that it has been through."""
        self.size = 0
        """Of the history, in characters."""
        self.stage: str | None = None
        self.sent: dict[int, Command] = {}
        """The commands of its sends, which are never stored."""
        self.waits: dict[int, tuple[Task, Single[Any]]] = {}
        self._stopping: set[int] = set()
        self._count = 0
        self._inbox: dict[str, deque[Arrival]] = {}
        self._arrivals = 0
        self._to_offer: deque[str] = deque()
        """The name of each message that has come into the inbox since all tasks last waited."""
        self._receivers: dict[str, dict[int, None]] = {}
        self._changes: dict[str, bool] = {}
        self._was_cancelled = False
        self._recorded: deque[str] = deque()
        self._misfit: Misfit | None = None
        self._fault: tuple[str, BaseException] | None = None
        self._ctx: Context | None = None
        """None in a replay."""
        self._events: list[FlowEvent] = []

    def replay(self, history: History) -> None:
        """Raises Misfit, after which it is of no use. `history` must begin with its own."""
        lines = self._recorded = deque(history.lines_after(self.history))
        self.size += sum(map(len, lines))
        with isolated():
            while (line := self._next_recorded()) is not None:
                if line.partition("\t")[0] not in _INPUTS:
                    raise self._differs("waits", line)
                self._feed(lines.popleft())
        self.history = history

    def advance(self, line: str, ctx: Context) -> list[FlowEvent]:
        """Feeds it a new input. Returns what it does next."""
        self._ctx, self._events = ctx, []
        self._add(line)
        with isolated():
            self._feed(line)
        if self._fault is not None:
            problem, error = self._fault
            name = self.flow.name, self.key
            log.error("%s %r has failed: %s", *name, problem, exc_info=error, extra=about(*name))
        events, self._ctx, self._events = self._events, None, []
        return events

    def drop(self) -> None:
        self._ctx = None
        if self._tasks:
            with isolated():
                self._close_tasks()
        self.waits.clear()

    # Inputs.

    def _feed(self, line: str) -> None:
        kind, subject, text = line.split("\t", 2)
        if kind == "ended":
            task, call = self._take_wait(int(subject))
            has_result = call.kind in ("step", "child")
            read = call.target._types.result.read if has_result else lambda text: None
            self._wake(task, _read(f"the result of {call.name}", read, text))
        elif kind == "failed":
            was_stopped = int(subject) in self._stopping
            task, call = self._take_wait(int(subject))
            self._wake(task, error=_error_of(task, call, FAILURE.read(text), was_stopped))
        elif kind == "message":
            self._deliver(subject, text)
        elif kind == "cancel":
            self._was_cancelled = True
            if self._root is not None:
                self._cancel(self._root)
        else:
            self._start(int(subject), text)
        self._run_until_all_wait()
        while self._to_offer:
            self._offer(self._to_offer.popleft())

    def _start(self, count: int, arguments: str) -> None:
        args, kwargs = _read("its arguments", self.flow._types.read, arguments)
        context = contextvars.Context()
        context.run(RUNNER.set, self)
        self._count = count
        self._root = self._spawn(Task(self.flow.function(Run(self), *args, **kwargs), context))
        self._root.cancelled = self._was_cancelled
        self._wake(self._root)

    def _deliver(self, name: str, fields: str) -> None:
        if (payload := self.flow._messages.get(name)) is None:
            raise Misfit(f"it has been sent {name}, which the flow no longer receives")
        message = _read(f"the message {name}", payload.read, fields)
        self._arrivals += 1
        arrival = Arrival(self._arrivals, Message(name, fields), message)
        self._inbox.setdefault(name, deque()).append(arrival)
        self._to_offer.append(name)

    def _offer(self, name: str) -> None:
        """Gives the oldest such message to the task that has waited longest for one."""
        if self._inbox[name] and (receivers := self._receivers.get(name)):
            task, call = self._take_wait(number := next(iter(receivers)))
            self._take_message(task, call, number)
            self._run_until_all_wait()

    def _take_message(self, task: Task, call: Single[Any], number: int = 0) -> None:
        self._record(MessageTaken(call.name, number), call)
        arrival = self._inbox[call.name].popleft()
        if task.unseen is not None:
            task.unseen.append(arrival)
        self._wake(task, arrival.command)

    def _put_back(self, arrival: Arrival) -> None:
        place = sum(bisect_left(unread, arrival) for unread in self._inbox.values())
        self._record(MessageReturned(arrival.stored, place))
        insort(self._inbox[arrival.stored.name], arrival)
        self._to_offer.append(arrival.stored.name)

    def _take_wait(self, number: int) -> tuple[Task, Single[Any]]:
        task, call = self.waits.pop(number)
        self._stopping.discard(number)
        if call.kind == "receive":
            del self._receivers[call.name][number]
        return task, call

    # What the function does.

    def _begin(self, task: Task, call: Single[Any]) -> None:
        if call.kind == "receive" and self._inbox.get(call.name):
            self._take_message(task, call)
            return
        if call.kind == "step" and self.flow._effect_of.get(call.name) is not call.target.effect:
            problem = f"the flow's code does not name {call.name}: add it to @flow(steps=[...])"
            self._wake(task, error=Misuse(problem))
            return
        if len(self.waits) >= MOST_WAITS:
            problem = f"a run can wait for {MOST_WAITS:,} things at once: lower run.all's limit"
            self._wake(task, error=Misuse(problem))
            return
        task.waits_for = number = self._count = self._count + 1
        self.waits[number] = task, call
        until, key = None, call.key
        if (ctx := self._ctx) is not None:
            if (time := call.time) is not None:
                until = time.timestamp() if isinstance(time, datetime) else ctx.now + time
            if call.kind == "child" and not key:
                key = f"{self.key[:_PARENT_KEY_CHARACTERS]}/{ctx.new_id()}"
        if call.kind == "receive":
            self._receivers.setdefault(call.name, {})[number] = None
        elif call.kind == "send":
            self.sent[number] = call.target
        is_dated = isinstance(call.time, datetime)
        wait = Wait(number, call.kind, call.name, call.line, call.arguments, until, is_dated, key)
        self._record(WaitBegun(wait), call)

    def _stop(self, number: int) -> bool:
        call = self.waits[number][1]
        if call.kind in ("sleep", "receive"):
            self._take_wait(number)
            self._record(WaitDropped(number), call)
            return True
        if call.kind != "send" and number not in self._stopping:
            self._stopping.add(number)
            self._record(StopRequested(number), call)
        return False

    def note(self, name: Literal["now", "new_id"]) -> str:
        if self.is_dropped:
            self.check_alive()
            raise GeneratorExit
        if (ctx := self._ctx) is not None:
            if len(self._events) >= _MOST_EVENTS:
                raise Misuse(f"run.{name} was called {_MOST_EVENTS:,} times without a wait")
            value = repr(ctx.now) if name == "now" else ctx.new_id()
            self._record(ValueNoted(name, value))
            return value
        if (line := self._next_recorded()) is None or not line.startswith(f"{name}\t"):
            self._misfit = self._misfit or self._differs(f"calls run.{name}", line)
            raise GeneratorExit
        return self._recorded.popleft().split("\t", 2)[2]

    def changed(self, name: str) -> bool:
        if name not in self._changes:
            event = ValueNoted("changed", name)
            if self._ctx is not None:
                self._record(event)
            marks = itertools.takewhile(lambda it: it.startswith("changed\t"), self._recorded)
            self._changes[name] = self._ctx is not None or line_of(event) in marks
        return self._changes[name]

    def _check_turn(self) -> None:
        if self._misfit is not None:
            raise self._misfit

    def _finish(self, result: Any, error: BaseException | None) -> None:
        home = self.flow.function.__module__.partition(".")[0]
        line = "" if error is None else raising_line(error, home)
        mistake = self._close_leftovers()
        if self._ctx is None:
            does = "returns" if error is None else f"raises {type(error).__name__} at {line}"
            raise self._differs(does, self._next_recorded())
        if mistake and (error is None or isinstance(error, (Restart, FlowFailed, Cancelled))):
            error, line = Misuse(mistake[0]), mistake[1]
        if error is None:
            try:
                self._events.append(Finished("succeeded", self.flow._types.result.write(result)))
                return
            except Error as unstorable:
                error = unstorable
        if isinstance(error, Restart) and not self._was_cancelled:
            self._events.append(Restarted(error.args[0]))
            return
        phase, failure = self._ending(error, line)
        if failure.code in ("exception", "misuse"):
            self._fault = failure.message, error
        self._events.append(Finished(phase, "", failure))

    def _ending(self, error: BaseException, line: str) -> tuple[Ending, Failure]:
        """The text of an exception is stored only where it was written to be."""
        where = f" at {line}" if line else ""
        if isinstance(error, (Cancelled, Restart)):
            return "cancelled", Failure("cancelled", "the run was cancelled", line)
        if isinstance(error, StepFailed):
            is_cancelled = error._was_stopped and self._was_cancelled
            code = "cancelled" if is_cancelled else _text(error.code)
            failure = Failure(code, _text(error), line, _text(error.step), bool(error.uncertain))
            return "cancelled" if is_cancelled else "failed", failure
        if isinstance(error, (FlowFailed, Refused)):
            return "failed", Failure(_text(error.code), _text(error), line)
        if isinstance(error, (Misuse, UnstorableEvent, LimitExceeded, UsageError)):
            return "failed", Failure("misuse", _text(f"{line}: {error}" if line else error), line)
        return "failed", Failure("exception", type(error).__name__ + where, line)

    # The history.

    def _add(self, line: str) -> None:
        self.history = self.history.add(line)
        self.size += len(line)

    def _record(self, event: FlowEvent, call: Single[Any] | None = None) -> None:
        line = line_of(event)
        if self._ctx is not None:
            self._events.append(event)
            self._add(line)
            return
        recorded = self._next_recorded()
        if recorded != line:
            if call is None:
                raise self._differs(f"comes to {_describe(line)}", recorded)
            does = f"comes to {_describe(line)} at {call.line}"
            if recorded is None or recorded.split("\t")[:2] != line.split("\t")[:2]:
                raise self._differs(does, recorded)
            arguments = recorded.split("\t", 2)[2]
            if call.kind == "send" or not call.target._types.arguments.are_equal(
                arguments, call.arguments
            ):
                raise Misfit(f"the code {does} with other arguments than the run gave it")
        self._recorded.popleft()

    def _next_recorded(self) -> str | None:
        """Passes over the marks of `run.changed`, which the code may have stopped asking for."""
        recorded = self._recorded
        while recorded and recorded[0].startswith("changed\t"):
            self._changes.setdefault(recorded.popleft().split("\t")[2], True)
        return recorded[0] if recorded else None

    def _differs(self, does: str, recorded: str | None) -> Misfit:
        had = recorded is not None and recorded.partition("\t")[0] not in _INPUTS
        did = f"came to {_describe(recorded)}" if recorded and had else "waited"
        return Misfit(f"the code {does}, where the run {did}")


def _describe(line: str) -> str:
    """Without arguments, which don't belong in an error."""
    kind, name, _ = line.split("\t", 2)
    words = {
        "step": f"the step {name}",
        "child": f"the child flow {name}",
        "send": f"a send to {name}",
        "sleep": "a sleep",
        "receive": f"a wait for {name}",
        "taken": f"the message {name}",
        "returned": f"the return of {name} to the inbox",
        "dropped": f"the end of wait {name}",
        "stopped": f"the end of wait {name}",
    }
    return words.get(kind, f"run.{kind}")


def _read(what: str, read: Callable[[str], Any], text: str) -> Any:
    try:
        return read(text)
    except Exception as error:
        raise Misfit(f"the code's types can't read {what} ({type(error).__name__})") from error


def _error_of(task: Task, call: Single[Any], failure: Failure, was_stopped: bool) -> Exception:
    if call.kind == "send":
        return Refused(failure.code, failure.message)
    cls = ChildFailed if call.kind == "child" else StepFailed
    error = cls(failure.message, uncertain=failure.uncertain, step=call.name)
    error.code = failure.code
    # A child that is told to stop and ends in another way may have failed to clean up.
    error._was_stopped = was_stopped and (call.kind == "step" or failure.code == "cancelled")
    error._may_be_dropped = error._was_stopped if was_stopped else not task.may_be_undoing
    return error


def _text(value: object) -> str:
    return str(value)[: limits.FAILURE_CHARACTERS].encode(errors="backslashreplace").decode()
