"""What a model takes from its flows: the machines that they reach, what users send to a run, and
what no run may come to."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from durafold.core import digests, shapes
from durafold.core.errors import DefinitionError, Error
from durafold.core.machine import AnyMachine, Machine
from durafold.core.values import Command, replace
from durafold.flows.flow import Flow
from durafold.flows.history import History
from durafold.flows.state import Cancel, FlowState, Start
from durafold.runtime.commit.batch import Name
from durafold.testing import phrases, samples
from durafold.testing.canonical import is_time

MOST_WAITS = 100
"""That the explorer follows one run through, unless it is given a depth."""

_TIME = re.compile(
    r"(?<![\d.])(\d{10}(?:\.\d+)?)(?!\d)|(\d{4}-\d\d-\d\d(?:T[\d:.]+(?:[+-]\d\d:\d\d)?)?)"
)


def with_reached(machines: Iterable[AnyMachine]) -> tuple[AnyMachine, ...]:
    """And the flows and machines that their flows' code names, unless a name is taken."""
    found = list(machines)
    for it in found:  # It grows meanwhile.
        for other in digests.reached(Machine, it._own, it._own) if isinstance(it, Flow) else ():
            if all(getattr(known, "name", None) != other.name for known in found):
                found.append(other)
    return tuple(found)


def made_up_starts(flow: Flow[..., Any, Any]) -> list[Start[Any]]:
    starts, arguments = [], flow._types.arguments
    for value in samples.of_type(shapes.type_of(arguments._hint)):
        with contextlib.suppress(Error):
            starts.append(Start[Any](flow.name, arguments.write(value)))
    if not starts:
        raise DefinitionError(
            f"no arguments of the flow {flow.name} can be made up from its annotations: list "
            f"some in the Model, as in starts=[{flow.name}.start(...)]"
        )
    return starts


def read_starts(starts: object) -> list[Start[Any]]:
    listed: list[Any] = list(starts) if isinstance(starts, Iterable) else [None]
    if not all(isinstance(it, Start) for it in listed):
        raise DefinitionError("a Model's starts must be a list, as in starts=[flow.start(...)]")
    return listed


def wishes(
    flows: Sequence[Flow[..., Any, Any]], starts: Sequence[Start[Any]]
) -> list[Command | type[Command]]:
    """What users may send to these flows, beside `starts`. Of two versions, the older comes first:
    its arguments are made up, since both must read them, and the newer's messages."""
    if not flows:
        return []
    oldest = {it.name: it for it in reversed(flows)}
    made_up = [
        start
        for name, it in reversed(oldest.items())
        if all(given.flow != name for given in starts)
        for start in made_up_starts(it)
    ]
    messages = {(it.name, cls.__stored_name__): cls for it in flows for cls in it.receives}
    return [*made_up, *dict.fromkeys(messages.values()), Cancel()]


def fault_of(states: Mapping[Name, Any]) -> str | None:
    """A run that has failed by a mistake in its code, which is never meant."""
    for name, state in states.items():
        failure = state.failure if isinstance(state, FlowState) else None
        if failure is not None and failure.code in ("exception", "misuse") and not failure.step:
            return f"{phrases.instance(name)} fails by a mistake in its code: {failure.message}"
    return None


def identity(state: FlowState[Any]) -> Iterator[object]:
    """The parts of a run that its future depends on. It can't tell when a message came, only when
    it took it, and the words in which a model fails an attempt mean nothing."""
    lines = state.history.lines_after(History())
    lines.sort(key=lambda it: it.startswith("message\t"))
    failure = state.failure and replace(state.failure, message=_plain(state.failure.message))
    yield replace(state, history=History(), failure=failure)
    yield _plain(text := "\n".join(lines))
    yield tuple(filter(is_time, _times_in(text)))


def _times_in(text: str) -> Iterator[float]:
    """What `run.now` gave, and the times in arguments, results and messages. As text they have no
    age, and a run would be the same after a pause as before it."""
    for seconds, written in _TIME.findall(text):
        with contextlib.suppress(ValueError):
            if seconds:
                yield float(seconds)
            else:
                moment = datetime.fromisoformat(written)
                yield moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _plain(text: str) -> str:
    for words in phrases.FAILURES:
        text = text.replace(words, phrases.LOST)
    return text


def endless(states: Mapping[Name, Any]) -> str | None:
    for name, state in states.items():
        if isinstance(state, FlowState) and state.count > MOST_WAITS and state.waits:
            return (
                f"{phrases.instance(name)} can go on for more than {MOST_WAITS} waits, as at "
                f"{state.waits[-1].line}. If a loop waits for a result that is not among those "
                "made up, list it in Service(step, returns=[...]). Otherwise set depth"
            )
    return None
