"""How a machine is put into words, and the facts about an instance that the words are given."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Struct

from durafold import Command, Machine, Reaction, State, Tell
from durafold.words.amounts import counted

S = TypeVar("S", bound=State)

Data = dict[str, Any]
Phrase = str | Callable[[Data], str]
"""A template of the stored fields, or a function of them. An empty one says nothing."""

TELL = Tell.__stored_name__

_LONGEST_FIELDS = 160


class Named(NamedTuple):
    """An event or an effect, by its stored name."""

    name: str
    json: bytes

    @property
    def data(self) -> dict[str, Any]:
        data = msgspec.json.decode(self.json)
        return data if isinstance(data, dict) else {"value": data}


class Subject(NamedTuple):
    machine: str
    key: str
    part: str | None = None
    """Of an instance that holds several things: the id of a release."""


class Awaited(Struct, frozen=True):
    machine: str
    key: str | None
    """None for any of its instances."""


class Wait(Struct, frozen=True):
    effect: str
    idempotency_key: str
    text: str
    since: int | None
    """The event that made it pending."""
    failures: int
    error: str | None
    next_at: float | None
    """When the timer fires, or the next attempt is due."""
    parked: bool
    instances: tuple[Awaited, ...] = ()
    """A Tell's target, a flow's child, or the last few that a reaction which waits has read."""
    line: str | None = None
    """Where a flow waits for it. If that takes no effect, `effect` and the key are empty."""


class Exit(Struct, frozen=True):
    kind: str
    code: int | None
    signal: str | None
    at: float
    text: str


class OutputLine(Struct, frozen=True):
    stream: str
    text: str


class Run(Struct):
    """The generation of a process that tells most."""

    process: str
    generation: int
    command: list[str] | None = None
    cwd: str | None = None
    exit: Exit | None = None
    probe: str | None = None
    output: list[OutputLine] = []


class Log(Protocol):
    """The rest of the log, at the same event."""

    def states(self, machine: Machine[S, Any, Any]) -> Mapping[str, S]: ...

    def is_held_up(self, subject: Subject) -> bool:
        """Whether an attempt at one of its pending effects has failed."""


class Trouble(NamedTuple):
    """A commit that brought bad news."""

    event: Named
    """Its first."""
    effect: Named | None
    """The instance's own effect that sent it."""


class Case(NamedTuple):
    """An instance that is being explained."""

    subject: Subject
    state: Any
    stage: str
    events: int
    """How many it has had."""
    trouble: Trouble | None
    """The last, if it came after the request that is being explained."""
    awaiting: list[Wait]
    log: Log


class Words:
    """All that the command says of one machine. This class does for any, and each built-in machine
    has a subclass in its words.py."""

    events: ClassVar[Mapping[str, Phrase]] = {}
    effects: ClassVar[Mapping[str, Phrase]] = {}
    """What is being waited for, as a noun."""
    timers: ClassVar[Mapping[str, str]] = {}
    """The same, by the name of the timer's command."""
    needs_owner: ClassVar[bool] = False
    """Whether only the supervisor's owner runs its effects."""
    example_part: ClassVar[str | None] = None
    """Of an instance that holds several things, the one whose life `graph` draws."""
    requests: ClassVar[frozenset[str]] = frozenset()
    """If there are any, all other events stem from the last of these, whoever sent them."""

    def stage(self, state: Any) -> str:
        """The few words that say where an instance stands. Only a built-in machine is asked."""
        stage: str = state.phase
        return stage

    def stage_of_part(self, state: Any, part: str) -> str:
        return self.stage(state)

    def concerns(self, named: Named, part: str) -> bool:
        """Whether an event or an effect is about that part."""
        return True

    def awaits(self, effect: Named, part: str, state: Any) -> bool:
        return self.concerns(effect, part)

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        """For the events whose names don't say so, as "Failed" and "Lost" do."""
        return False

    def in_use(self, state: Any) -> str | None:
        """Why `erase` must leave the instance, if it must. Only a built-in machine is asked.

        A state may be the only record of a process, a box or a file that outlives an engine, also
        while it owes no effect. To erase such a record would leak what it names.
        """
        return "it is the supervisor's, which itself erases finished jobs and pruned releases"

    def examples(self, state: Any) -> Iterable[Command]:
        """Commands for `graph` to try, where its guesses would be too many or too poor."""
        return ()

    def reactions(self) -> Iterable[Reaction]:
        """Those that serve its effects. `why` calls them to learn what they wait for.

        They are imported here, since they bring other subjects along, which `list` does without.
        """
        return ()

    def title(self, subject: Subject) -> str:
        return f"{subject.machine} {subject.key}"

    def actor(self, subject: Subject, effect: Named) -> str:
        """Who acted, when the handler of that effect sent a command to another instance."""
        name = "a Tell" if effect.name == TELL else effect.name
        return f"{name} of {self.title(subject)}"

    def summary(self, case: Case) -> str:
        """The rest of a sentence that begins with the title."""
        if case.state is None:  # The machine's code was not given.
            return f"has had {counted(case.events, 'event')}{hold_up(case)}"
        stage = case.stage
        is_one_word = stage.replace("_", "").isalpha() and stage.islower()
        return f"is {stage if is_one_word else f'at {stage!r}'}{hold_up(case)}"

    def related(self, case: Case) -> Iterable[Subject]:
        """The instances that hold it up, which are explained below it.

        Where it gives none, `why` takes those that a waiting reaction has read last.
        """
        return ()

    def run(self, case: Case) -> Run | None:
        """The generation of a process whose command and output are shown."""
        return None

    def hints(self, case: Case) -> Iterable[str]:
        return ()

    def waits(self, state: Any, owed: list[tuple[Named, Wait]]) -> list[Wait] | None:
        """All that it waits for, where its state tells more than its effects."""
        return None

    def answer(self, event: Named, effect: Named) -> str | None:
        """Of an event that one of its effects led to, if that needs no word on the effect."""
        return None

    def event(self, event: Named) -> str:
        said = _say(self.events.get(event.name), event)
        return _with_fields(_spaced(event.name), event.data) if said is None else said

    def effect(self, effect: Named) -> str:
        if effect.name == "Timer":
            command = effect.data["command"]
            return self.timers.get(command, f"a timer that sends {command}")
        if effect.name == TELL:
            return "the delivery of {command} to {machine} {key}".format_map(effect.data)
        said = _say(self.effects.get(effect.name), effect)
        return said or _with_fields(f"the effect {effect.name}", effect.data)


def _say(phrase: Phrase | None, named: Named) -> str | None:
    if phrase is None:
        return None
    try:
        return phrase.format_map(named.data) if isinstance(phrase, str) else phrase(named.data)
    except (LookupError, TypeError):  # It was stored by another version.
        return None


def hold_up(case: Case) -> str:
    """The clause that ends a summary if an effect is failing or parked."""
    stuck = next((wait for wait in case.awaiting if wait.failures or wait.parked), None)
    if stuck is None:
        return ""
    if not stuck.failures:
        return f", and {stuck.effect} is parked: {stuck.error}"
    fate = "is parked after" if stuck.parked else "has had"
    return f", and {stuck.effect} {fate} {counted(stuck.failures, 'failed attempt')}: {stuck.error}"


def _spaced(name: str) -> str:
    """ "HTTPCheckFailed" is "HTTP check failed"."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", name).split(" ")
    return " ".join(word if word[1:].isupper() else word.lower() for word in words)


def _with_fields(text: str, data: Data) -> str:
    data = tidied(data)
    fields = ", ".join(f"{name}={msgspec.json.encode(it).decode()}" for name, it in data.items())
    if len(fields) > _LONGEST_FIELDS:
        fields = fields[:_LONGEST_FIELDS] + "..."
    return f"{text} ({fields})" if fields else text


def tidied(data: Any) -> Any:
    """Stored JSON for people: without the marks that say which fields of a pydantic model were
    left at their defaults, as nearly every model has some."""
    if not (isinstance(data, dict) and isinstance(marks := data.get("$exact"), list)):
        return data
    rest = {name: it for name, it in data.items() if name != "$exact"}
    if kept := [it for it in marks if not (isinstance(it, list) and it[1:2] == ["unset"])]:
        return {**data, "$exact": kept}
    return rest["$value"] if rest.keys() == {"$value"} else rest
