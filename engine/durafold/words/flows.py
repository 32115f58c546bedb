"""A flow's events, waits and state in words, from their stored form alone.

A flow stores arguments, results and messages as JSON within a string. Here they are unfolded.
Nothing of `durafold.flows` is imported, since `tail` of any log comes through here.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import msgspec

from durafold import replace
from durafold.words.base import Data, tidied

if TYPE_CHECKING:
    from durafold.flows import FlowState

PREFIX = "flow."
"""Of the stored names of a flow's events."""

_NESTED = frozenset(["arguments", "result", "fields"])
_SHOWN = (
    *("phase", "stage", "arguments", "waits", "inbox"),
    *("output", "failure", "cancel_requested", "parent"),
)
_MOST_LABELS = 3


def is_run(state: object) -> TypeGuard["FlowState[Any]"]:
    return type(state).__module__ == "durafold.flows.state"


def unfolded(data: Any) -> Any:
    """A flow's event or step, with values in place of the JSON text that it holds."""
    if not isinstance(data, dict):
        return data
    return {
        name: _value(it) if name in _NESTED and isinstance(it, str) else unfolded(it)
        for name, it in data.items()
        if not (name in _NESTED and it == "")
    }


def _value(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def tidied_text(text: str) -> str:
    return msgspec.json.encode(tidied(_value(text))).decode() if '"unset"' in text else text


class Phrases:
    """Values that take more than `longest` characters are cut short."""

    def __init__(self, longest: int | None = None) -> None:
        self._longest = longest

    def event(self, name: str, data: Any) -> str | None:
        """None unless it is a flow's."""
        if not name.startswith(PREFIX):
            return None
        try:
            return self._event(name.removeprefix(PREFIX), data)
        except (LookupError, TypeError, ValueError, AttributeError):  # A user's, with such a name.
            return None

    def _event(self, name: str, it: Data) -> str | None:
        match name:
            case "Started":
                parent = it.get("parent")
                whose = f" as a child of {parent['flow']} {parent['key']}" if parent else ""
                return f"started{whose}{self._with(it['arguments'])}"
            case "Restarted":
                return f"began again{self._with(it['arguments'])}"
            case "WaitBegun":
                return self.placed(it["wait"])
            case "WaitEnded" if it["result"]:
                result = self.cut(tidied_text(it["result"]))
                return f"#{it['number']} {it['name']} returned {result}"
            case "WaitEnded":  # A sleep has no name. A timeout and a send are stored alike.
                what = f"the wait for {it['name']}" if it["name"] else "the sleep"
                return f"#{it['number']} {what} is over"
            case "WaitFailed":
                doubt = ", and may have happened" if it["failure"]["uncertain"] else ""
                return f"#{it['number']} {it['name']} failed{doubt}: {self.reason(it['failure'])}"
            case "WaitDropped":
                return f"#{it['number']} is no longer awaited"
            case "StopRequested":
                return f"#{it['number']} is to stop"
            case "ChildTold":
                return f"#{it['number']} the child was told"
            case "MessageArrived":
                return f"{self.message(it['message'])} arrived"
            case "MessageTaken":
                return f"{f'#{n} ' if (n := it['number']) else ''}received {it['name']}"
            case "MessageReturned":
                return f"{self.message(it['message'])} went back to the inbox"
            case "ValueNoted" if it["name"] == "changed":
                return f"took the new way of {it['value']!r}"
            case "ValueNoted":
                return f"run.{it['name']} gave {it['value']}"
            case "StageSet":
                return f"came to the stage {it['stage']!r}"
            case "CancelRequested":
                return "a cancel was requested"
            case "Finished":
                return f"the run {self.ending(it['phase'], it['result'], it['failure'])}"
            case "ParentTold":
                return "its parent was told"
        return None

    def wait(self, it: Data) -> str:
        """As a noun."""
        name = it["name"]
        match it["kind"]:
            case "step":
                return f"the step {self.call(name, it['arguments'])}"
            case "child":
                return f"the child {self.call(name, it['arguments'])}, as {it['key']}"
            case "send":
                return f"the delivery of {_value(it['arguments'])[1]} to {name} {it['key']}"
            case "receive":
                return f"the message {name}" + (" or its timeout" if it.get("until") else "")
        return "the end of a sleep"

    def placed(self, it: Data) -> str:
        stopping = " (which is to stop)" if it.get("stopping") else ""
        return f"#{it['number']} awaits {self.wait(it)}{stopping}, at {it['line']}"

    def waiting(self, state: "FlowState[Any]") -> str:
        """Of a run that has waits: the first, and how many more."""
        first, more = msgspec.to_builtins(state.waits[0]), len(state.waits) - 1
        return f"at {first['line']} for {self.wait(first)}" + f", and for {more:,} more" * (
            more > 0
        )

    def ending(self, phase: str, result: str, failure: Data | None) -> str:
        if failure is None:
            return phase if result == "null" else f"{phase} with {self.cut(tidied_text(result))}"
        where = f" at {failure['line']}" if failure["line"] else ""
        if phase == "cancelled":
            return f"was cancelled{where}"
        return f"failed{where}: {self.reason(failure)}"

    def reason(self, failure: Data) -> str:
        code, message = failure["code"], self.cut(failure["message"])
        return message if code in ("step_failed", message) else f"{message} ({code})"

    def message(self, it: Data) -> str:
        return self.call(it["name"], it["fields"]).removesuffix("()")

    def call(self, name: str, arguments: str) -> str:
        return f"{name}({self._listed(arguments)})"

    def _with(self, arguments: str) -> str:
        return f" with {listed}" if (listed := self._listed(arguments)) else ""

    def _listed(self, arguments: str) -> str:
        try:
            fields = msgspec.json.decode(tidied_text(arguments), type=dict[str, msgspec.Raw])
        except (ValueError, RecursionError):
            return self.cut(arguments)
        return self.cut(", ".join(f"{name}={str(it, 'utf-8')}" for name, it in fields.items()))

    def cut(self, text: str) -> str:
        is_long = self._longest is not None and len(text) > self._longest
        return f"{text[: self._longest]}..." if is_long else text


WHOLE, BRIEF = Phrases(), Phrases(160)


def label(state: "FlowState[Any]") -> str:
    """The few words for a run on a timeline: what it waits for, or else its phase."""
    names = list(dict.fromkeys(it.name or it.kind for it in state.waits))
    said = ", ".join(names[:_MOST_LABELS]) + ", ..." * (len(names) > _MOST_LABELS)
    return f"{state.stage}: {said}" if said and state.stage else said or state.phase


def shown(state: "FlowState[Any]", names: Iterable[str] = _SHOWN) -> Data:
    """A run's fields, unfolded, less those that only serve to replay it. Waits are by number."""
    fields: Data = {}
    for name in names:
        value = getattr(state, name)
        if name == "waits":
            fields[name] = {str(it.number): _unnumbered(it) for it in value}
        elif name == "inbox":
            fields[name] = [unfolded(msgspec.to_builtins(it)) for it in value]
        elif name in ("arguments", "output"):
            fields["result" if name == "output" else name] = (
                tidied(_value(value)) if value else None
            )
        else:
            fields[name] = msgspec.to_builtins(value)
    return fields


def _unnumbered(wait: object) -> Data:
    fields: Data = unfolded(msgspec.to_builtins(wait))
    del fields["number"]
    return fields


def shown_apart(before: "FlowState[Any]", after: "FlowState[Any]") -> tuple[Data, Data]:
    """Two states as they are shown, less the fields and the waits that they share."""
    names = [it for it in _SHOWN if getattr(before, it) != getattr(after, it)]
    shared = set(map(id, before.waits)).intersection(map(id, after.waits))

    def own(state: "FlowState[Any]") -> Data:
        waits = tuple([it for it in state.waits if id(it) not in shared])
        return shown(replace(state, waits=waits), names)

    return own(before), own(after)
