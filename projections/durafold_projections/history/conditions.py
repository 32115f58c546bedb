"""`FIELD=VALUE`: a test of an instance's state after an event, or of the event itself."""

import json
import re
from typing import Any

import msgspec
from msgspec import UNSET

from durafold.core.errors import UsageError
from durafold.core.machine import AnyMachine
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import phase
from durafold.words.flows import is_run, shown
from durafold_projections.history.changes import as_data
from durafold_projections.history.replay import Step

_NAME = r'[^.\[\]="]+'
_PART = rf'\.({_NAME})|\[(-?[0-9]{{1,9}})\]|\[("(?:[^"\\]|\\.)*")\]'
_CONDITION = re.compile(rf"(?P<head>{_NAME})(?P<rest>(?:{_PART})*)=(?P<value>.*)", re.DOTALL)
_EVENT = "event"
_UNFOLDED = {"arguments": "arguments", "result": "output"}
"""The fields in which a flow keeps these as text."""


class Condition:
    """FIELD is a path, as `changes` spells it. VALUE is JSON, or text without its quotes."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            if (found := _CONDITION.fullmatch(text)) is None:
                raise ValueError
            self._path: list[Any] = [
                name.strip() or (int(index) if index else json.loads(quoted))
                for name, index, quoted in re.findall(_PART, found["rest"])
            ]
        except ValueError:
            raise UsageError(
                f"--until {text}: write FIELD=VALUE, such as phase=ready or run.child.pid=4242. "
                "To stop at a sequence number or a time, use --at"
            ) from None
        self._head, self._word = found["head"].strip(), found["value"]
        try:
            self._value = msgspec.json.decode(self._word)
        except (ValueError, RecursionError, msgspec.DecodeError):
            self._value = self._word.strip()

    def holds(self, step: Step) -> bool:
        found = self._subject(step)
        for part in self._path:
            try:
                found = found[part] if isinstance(found, (dict, list)) else UNSET
            except (LookupError, TypeError):
                return False
        if isinstance(found, bool) != isinstance(self._value, bool):
            return bool(found == self._word)
        return bool(found == self._value or found == self._word)

    def is_known_to(self, machines: list[AnyMachine]) -> bool:
        return self._head == _EVENT or any(self._head in fields_of(it) for it in machines)

    def _subject(self, step: Step) -> Any:
        if step.machine is not None and not step.is_gone:
            state = step.machine.state
            if is_run(step.after) and self._head in _UNFOLDED:
                return shown(step.after, [_UNFOLDED[self._head]])[self._head]
            for field, stored in zip(state.__struct_fields__, _stored_names(state), strict=True):
                if self._head in (field, stored):
                    return as_data(getattr(step.after, field))
            if step.machine is process and self._head == "phase":
                return phase(step.after)
        if self._head != _EVENT:
            return UNSET
        entry = step.entry
        envelope = ("seq", "machine", "key", "type", "command", "cause")
        return {"data": step.data} | {name: getattr(entry, name) for name in envelope}


def _stored_names(state: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = state.__struct_encode_fields__
    return names


def fields_of(machine: AnyMachine) -> set[str]:
    derived = ["phase"] if machine is process else ["result"] * is_run(machine.state())
    return {*machine.state.__struct_fields__, *_stored_names(machine.state), *derived}
