"""What has happened at the services that a flow's steps call: the value of a `Services` world."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from durafold.core.errors import UsageError
from durafold.flows.steps import Step
from durafold.testing import flow_phrases
from durafold.testing.canonical import parts_of


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """One time that a step has happened."""

    step: Step[Any]
    flow: str
    """The name of the flow that called it."""
    key: str
    """Of the run."""
    _number: int
    _idempotency_key: str
    _arguments: str
    _result: str
    undone: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names of the step's parameters."""
        return self.step._types.by_name(self._arguments)

    @property
    def result(self) -> Any:
        return self.step._types.result.read(self._result)

    def __repr__(self) -> str:
        return "undone " * self.undone + flow_phrases.call(self.step.name, self._arguments)


@dataclasses.dataclass(frozen=True, repr=False)
class Ledger:
    """Each method takes a step that the world describes, and the key of a run, or none for all."""

    _steps: tuple[str, ...]
    _calls: tuple[Call, ...] = ()
    """In the order in which each run began them, so that the order of arrival makes no state."""

    def calls(self, step: Step[Any], key: str | None = None) -> list[Call]:
        """Each time that it has happened, whether or not the flow has heard of it."""
        if not isinstance(step, Step):
            raise UsageError(f"a ledger is asked about a step, not about {step!r}")
        if step.name not in self._steps:
            raise UsageError(
                f"the world keeps no count of {step.name}: give the Model "
                f"Services(Idempotent({step.name})) or Services(Service({step.name}))"
            )
        return [it for it in self._calls if it.step.name == step.name and key in (None, it.key)]

    def count(self, step: Step[Any], key: str | None = None) -> int:
        """How often it has happened."""
        return len(self.calls(step, key))

    def standing(self, step: Step[Any], key: str | None = None) -> int:
        """How often it has happened and has not been undone."""
        return sum(not it.undone for it in self.calls(step, key))

    def _with(self, call: Call, undoing: list[Call]) -> "Ledger":
        calls = [*self._calls, call]
        for it in undoing:
            calls[calls.index(it)] = dataclasses.replace(it, undone=True)
        calls.sort(key=lambda it: (it.flow, it.key, it._number, it._result, it.undone))
        return Ledger(self._steps, tuple(calls))

    def __repr__(self) -> str:
        many = len({it.key for it in self._calls}) > 1
        calls = (f"{it!r} of {it.key!r}" if many else repr(it) for it in self._calls)
        return f"[{', '.join(calls)}]"


def undone_by(
    undo: Call, calls: list[Call], matches: Callable[[Call, Call], bool] | None
) -> list[Call]:
    """The one of a step's `calls` that it undoes, if any: its own run's first, the oldest first."""
    standing = sorted((it for it in calls if not it.undone), key=lambda it: it.key != undo.key)
    if matches is not None:
        return [it for it in standing if matches(it, undo)][:1]
    return [it for it in standing if _refers_to(undo, it, calls)][:1]


def _refers_to(undo: Call, call: Call, calls: list[Call]) -> bool:
    """Some argument must be that call's, and none may be only another's. If any could be its
    result, one of those must be that or its run's key: an equal amount does not name a payment."""
    given, theirs, is_linked = undo.arguments, call.arguments, False
    if not given:
        return (undo.flow, undo.key) == (call.flow, call.key)
    results = [it for it in _within([call.result]) if it is not None and type(it) is not bool]
    kinds = set(map(type, results))
    alike = [it for name, it in given.items() if name not in theirs and type(it) in kinds]
    if alike and not any(it in results or it == call.key for it in alike):
        return False
    for name, value in given.items():
        if name in theirs:
            if value != theirs[name]:
                return False
            is_linked = True
        elif _has(call, value):
            is_linked = True
        elif any(_has(it, value) for it in calls):
            return False
    return is_linked


def _has(call: Call, value: object) -> bool:
    if value is None or isinstance(value, bool):
        return False
    return value in _within([call.key, call.result, *call.arguments.values()])


def _within(value: object) -> Iterator[object]:
    for part in parts_of(value) or ():
        yield part
        yield from _within(part)
