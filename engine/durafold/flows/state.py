"""The state, commands and events that all flows share, and their `evolve`.

None of this runs a flow's function, so a run's state can be folded whatever has become of its code.
Arguments, results and messages are held as JSON text.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Struct

from durafold import Command, Event, State, Stranded, UsageError, replace
from durafold.flows.errors import FlowFailed
from durafold.flows.history import History
from durafold.flows.payloads import Payload
from durafold.telemetry import begins_trace

R = TypeVar("R", covariant=True)

Kind = Literal["step", "sleep", "receive", "send", "child"]
Ending = Literal["succeeded", "failed", "cancelled"]
Phase = Literal["new", "running", "succeeded", "failed", "cancelled"]


class Failure(Struct, frozen=True, forbid_unknown_fields=True):
    code: str
    message: str
    line: str = ""
    """Where in the flow it was raised, as `file.py:12`."""
    step: str = ""
    uncertain: bool = False
    """Whether that step may have happened."""


class Wait(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One thing that a run waits for."""

    number: int
    """Counts the run's waits from 1, so that two equal steps are two effects."""
    kind: Kind
    name: str
    """Of the step, the message, the child's flow or the machine that is sent to."""
    line: str
    """Where the flow asked for it, as `file.py:12`."""
    arguments: str = ""
    """Of a step or a child. Of a send, the key and the command's name."""
    until: float | None = None
    wall_clock: bool = False
    """Whether `until` was given as a datetime."""
    key: str = ""
    """Of the child, or of the instance that is sent to."""
    stopping: bool = False
    """A step is not to be tried again, and a child is to be cancelled."""
    told: int = 0
    """How many commands the child has had: its start, then its cancellation."""


class Parent(Struct, frozen=True, forbid_unknown_fields=True):
    flow: str
    key: str
    number: int


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    fields: str


class FlowState(State, Generic[R]):
    """The state of one run."""

    _flow: ClassVar[str]
    _result: ClassVar[Payload]

    phase: Phase = "new"
    stage: str = ""
    """What the flow last gave to `run.set_stage`."""
    waits: tuple[Wait, ...] = ()
    inbox: tuple[Message, ...] = ()
    """The messages that it has not received yet."""
    failure: Failure | None = None
    cancel_requested: bool = False
    parent: Parent | None = None
    """Until that has been told how the run ended."""
    key: str = ""
    arguments: str = ""
    """Of its start."""
    output: str = ""
    count: int = 0
    """The number of its last wait."""
    history: History = History()
    """Since its start or its last restart. Empty once it is done."""

    @property
    def done(self) -> bool:
        return self.phase not in ("new", "running")

    @property
    def result(self) -> R:
        """What the flow returned. Raises FlowFailed if the run failed or was cancelled."""
        if self.failure is not None:
            raise FlowFailed(self.failure.code, self.failure.message)
        if not self.done:
            raise UsageError("the run has no result yet: wait until its state is `done`")
        try:
            result: R = self._result.read(self.output)
        except Exception as error:
            problem = (
                f"the flow's return type can't read its result ({type(error).__name__}: {error}). "
                "Undo that change, or convert the result with @flow(upcast=...)"
            )
            raise Stranded(self._flow, self.key, "unreadable", problem) from error
        return result


class Start(Command, Generic[R], name="flow.Start"):
    """Made by `flow.start(...)`."""

    flow: str
    arguments: str
    parent: Parent | None = None


class Cancel(Command, name="flow.Cancel"):
    """Raises `Cancelled` in the run."""


class EndWait(Command, name="flow.EndWait"):
    """A step has returned, a time has come, or a send was taken."""

    number: int
    result: str = ""


class FailWait(Command, name="flow.FailWait"):
    number: int
    failure: Failure


class NoteFailedAttempt(Command, name="flow.NoteFailedAttempt"):
    """Ends a step that is `stopping`."""

    number: int
    message: str


class ConfirmTold(Command, name="flow.ConfirmTold"):
    number: int


class EndChild(Command, name="flow.EndChild"):
    number: int
    key: str
    result: str
    failure: Failure | None


class ConfirmReported(Command, name="flow.ConfirmReported"):
    """The parent has been told how the run ended."""


COMMANDS = (
    *(Start, Cancel, EndWait, FailWait),
    *(NoteFailedAttempt, ConfirmTold, EndChild, ConfirmReported),
)


class Started(Event, name="flow.Started"):
    key: str
    arguments: str
    parent: Parent | None = None


@begins_trace
class Restarted(Event, name="flow.Restarted"):
    arguments: str


class WaitBegun(Event, name="flow.WaitBegun"):
    wait: Wait


class WaitEnded(Event, name="flow.WaitEnded"):
    number: int
    name: str
    result: str


class WaitFailed(Event, name="flow.WaitFailed"):
    number: int
    name: str
    failure: Failure


class WaitDropped(Event, name="flow.WaitDropped"):
    """A sleep or a receive is no longer wanted."""

    number: int


class StopRequested(Event, name="flow.StopRequested"):
    """A step or a child is no longer wanted, and the run waits for it to end."""

    number: int


class ChildTold(Event, name="flow.ChildTold"):
    number: int


class MessageArrived(Event, name="flow.MessageArrived"):
    message: Message


class MessageTaken(Event, name="flow.MessageTaken"):
    """The oldest of that name. It ends the wait with that `number`, if there was one."""

    name: str
    number: int = 0


class MessageReturned(Event, name="flow.MessageReturned"):
    """A group took it and gave no result, so it goes back to that `place` in the inbox."""

    message: Message
    place: int


class ValueNoted(Event, name="flow.ValueNoted"):
    """What `run.now`, `run.new_id` or `run.changed` gave."""

    name: Literal["now", "new_id", "changed"]
    value: str


class StageSet(Event, name="flow.StageSet"):
    stage: str


class CancelRequested(Event, name="flow.CancelRequested"):
    pass


class Finished(Event, name="flow.Finished"):
    phase: Ending
    result: str = ""
    failure: Failure | None = None


class ParentTold(Event, name="flow.ParentTold"):
    pass


FlowEvent = (
    WaitBegun
    | WaitEnded
    | WaitFailed
    | WaitDropped
    | StopRequested
    | ChildTold
    | MessageArrived
    | MessageTaken
    | MessageReturned
    | ValueNoted
    | StageSet
    | CancelRequested
    | Started
    | Restarted
    | Finished
    | ParentTold
)


def line_of(event: FlowEvent) -> str:
    """Its line in the history, with tabs between the parts. Empty if a replay does not need it."""
    match event:
        case WaitBegun(wait):
            return f"{wait.kind}\t{wait.name}\t{wait.arguments}"
        case WaitEnded(number, _, result):
            return f"ended\t{number}\t{result}"
        case WaitFailed(number, _, failure):
            return f"failed\t{number}\t{FAILURE.write(failure)}"
        case WaitDropped(number):
            return f"dropped\t{number}\t"
        case StopRequested(number):
            return f"stopped\t{number}\t"
        case MessageArrived(message):
            return f"message\t{message.name}\t{message.fields}"
        case MessageTaken(name):
            return f"taken\t{name}\t"
        case MessageReturned(message):
            return f"returned\t{message.name}\t"
        case ValueNoted(name, value):
            return f"{name}\t\t{value}"
        case CancelRequested():
            return "cancel\t\t"
    return ""


def start_line(count: int, arguments: str) -> str:
    return f"start\t{count}\t{arguments}"


FAILURE = Payload(Failure, "a failure")


def evolve(state: FlowState[Any], event: FlowEvent) -> FlowState[Any]:
    history = state.history.add(line) if (line := line_of(event)) else state.history
    match event:
        case WaitBegun(wait):
            return replace(state, history=history, waits=(*state.waits, wait), count=wait.number)
        case WaitEnded(number) | WaitFailed(number) | WaitDropped(number):
            return replace(state, history=history, waits=_without(state.waits, number))
        case StopRequested(number) | ChildTold(number):
            waits, at = state.waits, place_of(state.waits, number)
            if isinstance(event, ChildTold):
                wait = replace(waits[at], told=waits[at].told + 1)
            else:
                wait = replace(waits[at], stopping=True)
            return replace(state, history=history, waits=(*waits[:at], wait, *waits[at + 1 :]))
        case MessageArrived(message):
            return replace(state, history=history, inbox=(*state.inbox, message))
        case MessageTaken(name, number):
            at = next(n for n, it in enumerate(state.inbox) if it.name == name)
            inbox = state.inbox[:at] + state.inbox[at + 1 :]
            return replace(state, history=history, inbox=inbox, waits=_without(state.waits, number))
        case MessageReturned(message, at):
            inbox = (*state.inbox[:at], message, *state.inbox[at:])
            return replace(state, history=history, inbox=inbox)
        case ValueNoted():
            return replace(state, history=history)
        case StageSet(stage):
            return replace(state, stage=stage)
        case CancelRequested():
            return replace(state, history=history, cancel_requested=True)
        case Started(key, arguments, parent):
            history = history.add(start_line(0, arguments))
            return replace(
                state, history=history, phase="running", key=key, arguments=arguments, parent=parent
            )
        case Restarted(arguments):
            return replace(state, history=unread(state).add(start_line(state.count, arguments)))
        case Finished(phase, result, failure):
            return replace(
                state, history=History(), waits=(), phase=phase, output=result, failure=failure
            )
        case ParentTold():
            return replace(state, parent=None)


def unread(state: FlowState[Any]) -> History:
    """What a history begins with after a restart."""
    history = History()
    for message in state.inbox:
        history = history.add(line_of(MessageArrived(message)))
    return history


def place_of(waits: tuple[Wait, ...], number: int) -> int:
    """-1 if it is not among them. They are in the order of their numbers."""
    at = bisect_left(waits, number, key=_NUMBER)
    return at if at < len(waits) and waits[at].number == number else -1


_NUMBER = attrgetter("number")


def _without(waits: tuple[Wait, ...], number: int) -> tuple[Wait, ...]:
    return waits if (at := place_of(waits, number)) < 0 else waits[:at] + waits[at + 1 :]
