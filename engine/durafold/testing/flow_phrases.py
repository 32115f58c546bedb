"""A flow's commands, effects, events and states, in the words of its function."""

import msgspec

from durafold.core.values import Command, Event
from durafold.flows import state as flows
from durafold.flows.state import Failure, FlowState, Wait


def _value(text: str) -> str:
    try:
        return repr(msgspec.json.decode(text))
    except msgspec.DecodeError:
        return text


def call(name: str, arguments: str) -> str:
    try:
        named = msgspec.json.decode(arguments, type=dict)
    except msgspec.DecodeError:
        return f"{name}({arguments})"
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in named.items())})"


def command(it: Command) -> str:
    if isinstance(it, flows.Start):
        return call(f"{it.flow}.start", it.arguments)
    return "how it has ended" if isinstance(it, flows.EndChild) else repr(it)


def result(it: object) -> str:
    """What a step's handler returns."""
    return _value(it.result) if isinstance(it, flows.EndWait) else repr(it)


def wait(it: Wait) -> str:
    match it.kind:
        case "step":
            subject = call(it.name, it.arguments)
        case "child":
            subject = f"the child {call(it.name, it.arguments)}"
        case "send":
            name = msgspec.json.decode(it.arguments)[1]
            subject = f"the sending of {name} to {it.name} {it.key!r}"
        case "receive":
            subject = f"the message {it.name}"
        case "sleep":
            subject = "the sleep"
    return f"{subject} at {it.line}"


def _ending(phase: str, output: str, failure: Failure | None) -> str:
    if failure is None:
        return f"has returned {_value(output)}"
    where = f" at {failure.line}" if failure.line else ""
    if phase == "cancelled":
        return f"has ended as cancelled{where}"
    return f"has failed{where} ({failure.code}: {failure.message})"


def state(it: FlowState[object]) -> str:
    if it.done:
        return _ending(it.phase, it.output, it.failure)
    if it.phase == "new":
        return "has not been started"
    return f"waits for {' and '.join(map(wait, it.waits))}"


class Narrator:
    """Tells the events of one run, in order."""

    def __init__(self) -> None:
        self._waits: dict[int, Wait] = {}

    def tell(self, event: Event) -> str | None:
        """None for what the step itself says, or says nothing about the function."""
        match event:
            case flows.WaitBegun(begun):
                self._waits[begun.number] = begun
                return f"awaits {wait(begun)}"
            case flows.WaitEnded(number, _, output) if number in self._waits:
                return _ended(self._waits[number], output)
            case flows.WaitFailed(number, _, failure) if number in self._waits:
                return _failed(self._waits[number], failure)
            case flows.WaitDropped(number) if number in self._waits:
                return f"no longer awaits {wait(self._waits[number])}"
            case flows.StopRequested(number) if number in self._waits:
                it = self._waits[number]
                does = "cancels" if it.kind == "child" else "allows one more attempt at"
                return f"{does} {wait(it)}"
            case flows.MessageTaken(name):
                return f"receives {name}"
            case flows.MessageReturned(message):
                return f"puts {message.name} back in its inbox"
            case flows.StageSet(stage):
                return f"is at the stage {stage!r}"
            case flows.Restarted(arguments):
                return call("restarts with start", arguments)
            case flows.Finished(phase, output, reason):
                return _ending(phase, output, reason)
        return None


def _ended(it: Wait, output: str) -> str | None:
    if it.kind == "receive":
        return f"times out for {wait(it)}"
    if it.kind == "child":
        return f"gets {_value(output)} from {wait(it)}"
    return f"wakes from {wait(it)}" if it.kind == "sleep" else None


def _failed(it: Wait, failure: Failure) -> str:
    if it.kind == "step":
        error = f"StepFailed(uncertain={failure.uncertain})"
    else:
        error = f"{'ChildFailed' if it.kind == 'child' else 'Refused'}({failure.code!r})"
    return f"gets {error} from {wait(it)}"
