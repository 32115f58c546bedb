"""A history that went wrong: its story, and its events as a real log."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from durafold.core.errors import Error, UnreadableEvent, UsageError
from durafold.core.machine import AnyMachine
from durafold.core.values import BUILT_IN
from durafold.flows.state import FlowEvent, FlowState
from durafold.log.entry import Entry
from durafold.log.file.store import FileStore
from durafold.log.fold import decode_event
from durafold.log.reading import Location, locate
from durafold.testing import flow_phrases, phrases
from durafold.testing.canonical import EPOCH, ID
from durafold.testing.decisions import is_notice
from durafold.testing.model import Model
from durafold.testing.world import Scene

_TIME = re.compile(r"(?<![\w.])1[7-9]\d{8}\.\d+")
_FIRST_STEPS, _LAST_STEPS = 40, 10
"""All that is told of a longer story."""


class Step(NamedTuple):
    text: str
    entries: list[Entry]
    world: Any
    """After the step."""


class Counterexample(Error, AssertionError):
    """`problem` is what went wrong, `steps` is how, and `path` is where the log was saved.

    In the steps, `#1` is the first generated id, and `T+5` is five seconds after the start.
    """

    code = "counterexample"

    def __init__(self, model: Model, problem: str, steps: list[Step], end: Scene[Any]) -> None:
        super().__init__(problem)
        self.problem = _shorten(problem)
        self.steps = [_shorten(step.text) for step in steps]
        self.path: Path | None = None
        self._machines = model._versions[-1].machines
        self._revisions = model._lineage.revisions
        self._entries = [entry for step in steps for entry in step.entries]
        self._story = _shorten("\n".join([*_tell(model, steps), "", *_ending(model, end)]))

    def __str__(self) -> str:
        text = f"{self.problem}\n\n{self._story}"
        if self.path is None:
            return text
        apps = "".join(f" --app {app}" for app in dict.fromkeys(map(_app, self._machines)))
        return f"{text}\n\n  durafold replay --data-dir {shlex.quote(str(self.path))}{apps}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Machines can't cross to another process, but the story can."""
        return AssertionError, (str(self),)

    def save(self, folder: Location | None = None) -> Path:
        """Write the events as a log, in a new folder within `folder` or the temporary one."""
        try:
            if folder is not None:
                os.makedirs(folder, exist_ok=True)
            path = tempfile.mkdtemp(prefix="counterexample-", dir=folder)
        except OSError as error:
            raise UsageError(f"can't save a counterexample in {folder}: {error.strerror}") from self
        store = FileStore(locate(path), lambda: str(uuid.uuid4()))
        try:
            store.prepare()
            store.try_lock()
            list(store.cursor(0).chunks())
            if self._revisions:
                store.add_revisions(self._revisions)
            if self._entries:
                store.append(self._entries)
            store.unlock()
        finally:
            store.close()
        self.path = Path(path).absolute()
        return self.path


def _shorten(text: str) -> str:
    text = ID.sub(lambda match: f"#{int(match[1])}", text)
    return _TIME.sub(lambda match: f"T+{round(float(match[0]) - EPOCH, 3):.10g}", text)


def _tell(model: Model, steps: list[Step]) -> Iterator[str]:
    world = model.world.initial
    narrators: dict[tuple[str, str], flow_phrases.Narrator] = defaultdict(flow_phrases.Narrator)
    for number, step in enumerate(steps, 1):
        told = [(it, _describe(model, it, narrators[it.machine, it.key])) for it in step.entries]
        if _FIRST_STEPS < number <= len(steps) - _LAST_STEPS:
            if number == _FIRST_STEPS + 1:
                yield "     ..."
            continue
        yield f"{number:3}. {step.text}"
        if step.world != world:
            world = step.world
            yield f"       world: {world!r}"
        for entry, text in told:
            if text is not None:
                yield f"       {phrases.instance((entry.machine, entry.key))}: {text}"


def _describe(model: Model, entry: Entry, narrator: flow_phrases.Narrator) -> str | None:
    if not is_notice(entry):
        for version in reversed(model._versions):
            with contextlib.suppress(KeyError, UnreadableEvent):
                machine = version._named[entry.machine]
                event = decode_event(machine, entry.seq, entry.type, entry.v, entry.data)
                return narrator.tell(event) if isinstance(event, FlowEvent) else repr(event)
        return f"{entry.type} {bytes(entry.data).decode()}"
    fields = msgspec.json.decode(entry.data)
    if entry.type.endswith("Changed"):
        withdrawn = entry.upgrade.withdrawn if entry.upgrade else ()
        changes = [f"{it.effect} is owed, with key {it.id}" for it in entry.opened]
        changes += [f"key {it} is withdrawn" for it in withdrawn]
        changes += [f"key {it} is closed" for it in entry.closed]
        return ", ".join(changes) or "other code takes charge"
    if entry.type.endswith("Stranded"):
        return f"stranded, as {fields['reason']}"
    if entry.type.endswith("Erased"):
        return "erased, by retain" if entry.cause == "retain" else "erased"
    if entry.type.endswith("Freed"):
        return "freed"
    if entry.type.endswith("Settled"):
        same = fields["same_as"]
        verdict = f"the same work as {same['effect']} {same['data']}" if same else "other work"
        return f"{fields['effect']} with key {fields['idempotency_key']} is {verdict}"
    if entry.type.endswith("Parked"):
        return f"{fields['effect']} is parked"
    if entry.type.endswith("Failed") and fields["error"] not in phrases.FAILURES:
        return f"{fields['effect']} failed: {fields['error']}"
    return None


def _ending(model: Model, end: Scene[Any]) -> Iterator[str]:
    yield "  In the end:"
    handled = {
        it for version in model._versions for it in (*version._handlers, *version._reactions)
    }
    for machine in end._machines.values():
        for key, state in end.states(machine).items():
            title = phrases.instance((machine.name, key))
            if isinstance(state, FlowState):
                yield f"       {title} {flow_phrases.state(state)}"
                continue
            yield f"       {title} is {state!r}"
            try:
                effects = end.pending(machine, key)
            except Error:
                continue  # That is the problem itself.
            for effect in effects:
                served = type(effect) in handled or isinstance(effect, BUILT_IN)
                remark = "" if served else ", which has no handler"
                yield f"         pending: {phrases.effect(effect)}{remark}"
    yield f"       the world is {end.world!r}"


def _app(machine: AnyMachine) -> str:
    """The name under which the command can import this machine."""
    home = getattr(getattr(machine, "function", machine.decide), "__module__", "")
    for name in (home, *sys.modules):
        for attribute, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
            if value is machine and attribute.isidentifier() and name != "__main__":
                return f"{name}:{attribute}"
    return "MODULE:ATTR"
