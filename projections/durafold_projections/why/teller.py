"""How one machine is put into words. This class does for any; tellers/ has better for some."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from durafold.core.machine import AnyMachine
from durafold.core.values import Tell
from durafold_projections.history.stages import lenient_stage
from durafold_projections.text.counting import counted
from durafold_projections.text.durations import whole_span
from durafold_projections.why.causes import Moment, Named, Trail
from durafold_projections.why.explanation import Run, Subject, Wait

Data = dict[str, Any]
Phrase = str | Callable[[Data], str]
"""A template of the stored fields, or a function of them. An empty one says nothing."""

TELL = Tell.__stored_name__

_LONGEST_FIELDS = 160


class Log(Protocol):
    """The rest of the log, at the same event."""

    def states(self, machine: AnyMachine) -> Mapping[str, Any]: ...

    def is_held_up(self, subject: Subject) -> bool:
        """Whether an attempt at one of its pending effects has failed."""


class Case(NamedTuple):
    subject: Subject
    state: Any
    trail: Trail
    awaiting: list[Wait]
    log: Log

    @property
    def trouble(self) -> Moment | None:
        """The last failure, if it came after the request that is being explained."""
        last, turn = self.trail.last_trouble, self.trail.turn
        root = turn.root if turn else None
        return last if last and (root is None or last.seq >= root.seq) else None


class Teller:
    events: ClassVar[Mapping[str, Phrase]] = {}
    effects: ClassVar[Mapping[str, Phrase]] = {}
    """What is being waited for, as a noun."""
    timers: ClassVar[Mapping[str, str]] = {}
    """The same, by the name of the timer's command."""
    needs_owner = False

    def __init__(self, machine: AnyMachine | None) -> None:
        self.machine = machine

    def stage(self, state: Any, part: str | None) -> str:
        return lenient_stage(self.machine)(state) if self.machine else ""

    def concerns(self, named: Named, part: str) -> bool:
        return True

    def awaits(self, effect: Named, part: str, state: Any) -> bool:
        return self.concerns(effect, part)

    def title(self, subject: Subject) -> str:
        return f"{subject.machine} {subject.key}"

    def actor(self, subject: Subject, effect: Named) -> str:
        """Who acted, when the handler of that effect sent a command to another instance."""
        name = "a Tell" if effect.name == TELL else effect.name
        return f"{name} of {self.title(subject)}"

    def summary(self, case: Case) -> str:
        """The rest of a sentence that begins with the title."""
        if self.machine is None:
            return f"has had {counted(case.trail.totals[0], 'event')}{hold_up(case)}"
        stage = case.trail.stage
        is_one_word = stage.replace("_", "").isalpha() and stage.islower()
        return f"is {stage if is_one_word else f'at {stage!r}'}{hold_up(case)}"

    def related(self, case: Case) -> Iterable[Subject]:
        return ()

    def run(self, case: Case) -> Run | None:
        return None

    def hints(self, case: Case) -> Iterable[str]:
        return ()

    def event(self, event: Named) -> str:
        said = _say(self.events.get(event.name), event)
        return with_fields(in_words(event.name), event.data) if said is None else said

    def effect(self, effect: Named) -> str:
        if effect.name == "Timer":
            command = effect.data["command"]
            return self.timers.get(command, f"a timer that sends {command}")
        if effect.name == TELL:
            return "the delivery of {command} to {machine} {key}".format_map(effect.data)
        said = _say(self.effects.get(effect.name), effect)
        return said or with_fields(f"the effect {effect.name}", effect.data)


def _say(phrase: Phrase | None, named: Named) -> str | None:
    if phrase is None:
        return None
    try:
        return phrase.format_map(named.data) if isinstance(phrase, str) else phrase(named.data)
    except (LookupError, TypeError):  # It was stored by another version.
        return None


def hold_up(case: Case) -> str:
    stuck = next((it for it in case.awaiting if it.failures or it.parked), None)
    if stuck is None:
        return ""
    if not stuck.failures:
        return f", and {stuck.effect} is parked: {stuck.error}"
    fate = "is parked after" if stuck.parked else "has had"
    return f", and {stuck.effect} {fate} {counted(stuck.failures, 'failed attempt')}: {stuck.error}"


def in_words(name: str) -> str:
    """ "HTTPCheckFailed" is "HTTP check failed"."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", name).split(" ")
    return " ".join(word if word[1:].isupper() else word.lower() for word in words)


def with_fields(text: str, data: Data) -> str:
    fields = ", ".join(f"{name}={msgspec.json.encode(it).decode()}" for name, it in data.items())
    if len(fields) > _LONGEST_FIELDS:
        fields = fields[:_LONGEST_FIELDS] + "..."
    return f"{text} ({fields})" if fields else text


def span(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    return whole_span(seconds)
