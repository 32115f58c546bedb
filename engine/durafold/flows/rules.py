"""`decide` and `pending` of every flow.

`decide` records one input, runs the function until it waits again, and records what it did.
`pending` is the state's waits. It also checks that the code fits the history, and by raising it
strands a run that the code can't go on with.
"""

from typing import TYPE_CHECKING, Any

from durafold import Command, Context, Effect, Refused, Stranded, Tell, Timer, replace
from durafold.flows import state as flows
from durafold.flows.cache import RUNNERS
from durafold.flows.errors import Misfit
from durafold.flows.runner import Runner
from durafold.flows.state import Failure, FlowEvent, FlowState, Wait

if TYPE_CHECKING:
    from durafold.flows.flow import Flow

MOST_UNREAD = 1000
_MOST_RESTARTS = 2 * MOST_UNREAD
"""Without a wait between them. A flow may restart for each unread message."""


def decide(
    flow: "Flow[..., Any, Any]", state: FlowState[Any], command: Command, ctx: Context
) -> list[FlowEvent]:
    if (event := _event_for(flow, state, command, ctx)) is None:
        return []
    if isinstance(event, flows.Started):
        line = flows.start_line(0, event.arguments)
    elif state.phase != "running" or not (line := flows.line_of(event)):
        return [event]
    with RUNNERS.lock:
        events = [event, *_advance(flow, state, line, ctx)]
        applied = restarts = 0
        while applied < len(events) and isinstance(restart := events[-1], flows.Restarted):
            if (restarts := restarts + 1) > _MOST_RESTARTS:
                problem = f"it has restarted {_MOST_RESTARTS:,} times without waiting for anything"
                return [*events, flows.Finished("failed", "", Failure("misuse", problem))]
            for it in events[applied:]:
                state = flows.evolve(state, it)
            applied, line = len(events), flows.start_line(state.count, restart.arguments)
            events += _advance(flow, replace(state, history=flows.unread(state)), line, ctx)
    return events


def _advance(
    flow: "Flow[..., Any, Any]", state: FlowState[Any], line: str, ctx: Context
) -> list[FlowEvent]:
    runner = RUNNERS.take(flow, ctx.key, state.history)
    try:
        events = runner.advance(line, ctx)
    except BaseException:
        runner.drop()
        raise
    if events and isinstance(events[-1], (flows.Finished, flows.Restarted)):
        RUNNERS.end(runner)
    else:
        RUNNERS.put(runner)
    if runner.stage not in (None, state.stage):
        events.insert(0, flows.StageSet(runner.stage or ""))
    return events


def _event_for(
    flow: "Flow[..., Any, Any]", state: FlowState[Any], command: Command, ctx: Context
) -> FlowEvent | None:
    """None for a repeat, and for what comes too late."""
    match command:
        case (
            flows.EndWait()
            | flows.FailWait()
            | flows.NoteFailedAttempt()
            | flows.ConfirmTold()
            | flows.EndChild()
        ):
            at = flows.place_of(state.waits, command.number)
            return None if at < 0 else _event_of_wait(state.waits[at], command)
        case flows.Start():
            return _start(flow, state, command, ctx)
        case flows.Cancel():
            return None if state.done or state.cancel_requested else flows.CancelRequested()
        case flows.ConfirmReported():
            return flows.ParentTold() if state.done and state.parent else None
    name = command.__stored_name__
    if state.done:
        raise Refused("ended", f"{flow.name} {ctx.key!r} has ended, and takes no more messages")
    is_awaited = any(it.kind == "receive" and it.name == name for it in state.waits)
    if len(state.inbox) >= MOST_UNREAD and not is_awaited:
        raise Refused("inbox_full", f"{flow.name} {ctx.key!r} has {MOST_UNREAD:,} unread messages")
    return flows.MessageArrived(flows.Message(name, flow._messages[name].write(command)))


def _event_of_wait(wait: Wait, command: Command) -> FlowEvent | None:
    match command:
        case flows.EndWait(number, result):
            return flows.WaitEnded(number, wait.name, result)
        case flows.FailWait(number, failure):
            return flows.WaitFailed(number, wait.name, failure)
        case flows.NoteFailedAttempt(number, message) if wait.stopping:
            return flows.WaitFailed(number, wait.name, step_failure(wait.name, message, True))
        case flows.ConfirmTold(number):
            return flows.ChildTold(number)
        case flows.EndChild(number, key, result, reported) if wait.kind == "child":
            if key != wait.key:
                return None
            if reported is None:
                return flows.WaitEnded(number, wait.name, result)
            return flows.WaitFailed(number, wait.name, reported)
    return None


def step_failure(name: str, message: str, uncertain: bool) -> Failure:
    return Failure("step_failed", message, "", name, uncertain)


def _start(
    flow: "Flow[..., Any, Any]", state: FlowState[Any], command: flows.Start[Any], ctx: Context
) -> FlowEvent | None:
    if command.flow != flow.name:
        raise Refused("wrong_flow", f"this start was made by {command.flow}, not by {flow.name}")
    if state.phase == "new":
        return flows.Started(ctx.key, command.arguments, command.parent)
    if command.parent is not None:
        raise Refused("already_started", f"{flow.name} {ctx.key!r} exists, so it can't be a child")
    if not flow._types.arguments.are_equal(state.arguments, command.arguments):
        raise Refused(
            "already_started", f"{flow.name} {ctx.key!r} was started with other arguments"
        )
    return None


def pending(flow: "Flow[..., Any, Any]", state: FlowState[Any]) -> list[Effect]:
    if state.phase != "running":
        if (parent := state.parent) is None:
            return []
        report = flows.EndChild(parent.number, state.key, state.output, state.failure)
        told = flows.ConfirmReported()
        return [Tell(parent.flow, parent.key, report, told, lambda error: told)]
    sent, steps = _fitting(flow, state).sent, flow._effect_of
    effects: list[Effect] = []
    for wait in state.waits:
        if wait.kind == "step":
            effects.append(steps[wait.name](wait.number, wait.arguments))
        elif wait.until is not None:
            effects.append(Timer(wait.until, flows.EndWait(wait.number), wait.wall_clock))
        elif wait.kind == "send":
            effects.append(_tell(wait, sent[wait.number], flows.EndWait(wait.number)))
        elif wait.kind == "child" and not wait.told:
            start: Command = flows.Start(
                wait.name, wait.arguments, flows.Parent(flow.name, state.key, wait.number)
            )
            effects.append(_tell(wait, start, flows.ConfirmTold(wait.number)))
        elif wait.kind == "child" and wait.stopping and wait.told == 1:
            effects.append(_tell(wait, flows.Cancel(), flows.ConfirmTold(wait.number)))
    return effects


def _tell(wait: Wait, command: Command, then: Command) -> Tell:
    def refused(error: Refused) -> Command:
        """Without the refusal's message, which was not written to be stored."""
        problem = f"{wait.name} {wait.key!r} refused {command.__stored_name__} ({error.code})"
        return flows.FailWait(wait.number, Failure(error.code, problem))

    return Tell(wait.name, wait.key, command, then, refused)


def _fitting(flow: "Flow[..., Any, Any]", state: FlowState[Any]) -> Runner:
    """One that has been through the state's history, and perhaps further."""
    with RUNNERS.lock:
        if (runner := RUNNERS.peek((flow, state.key), state.history)) is None:
            try:
                runner = RUNNERS.take(flow, state.key, state.history)
            except Misfit as error:
                problem = f"the flow's code does not fit its history: {error}"
                raise Stranded(flow.name, state.key, "failing", problem) from error
            RUNNERS.put(runner)
        return runner
