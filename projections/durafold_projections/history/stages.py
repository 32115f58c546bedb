"""Where an instance stands, and which events are bad news: for `why`, `list` and the drawings."""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import inspect as info

from durafold.core import shapes
from durafold.core.errors import UsageError
from durafold.core.machine import AnyMachine
from durafold.core.notices import InstanceStranded
from durafold.log.entry import Entry
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner.words import CRASH
from durafold.testing.canonical import field_names
from durafold.words.base import Words

Stage = Callable[[Any], str]

PENDING = "pending"
"""In place of a field: the names of the pending effects."""

_USUAL_NAMES = ("phase", "stage", "status", "state")
_BAD_WORD = re.compile(
    r"(Fail(ed|ure)|Lost|GaveUp|Unhealthy|TimedOut|Aborted|Refused|Rejected|Crashed|EffectParked)"
    r"(?![a-z])"
)


@functools.cache
def _built_in_words() -> dict[str, Words]:
    """By the machine's name."""
    from durafold.supervisor.words import WORDS  # `list` of a user's machine does without them.

    return {machine.name: words for machine, words in WORDS.items()}


def is_crash(entry: Entry) -> bool:
    return entry.type == CRASH and entry.machine == "owner"


def is_trouble(entry: Entry) -> bool:
    """By its name, which is all that is known of a user's event."""
    if _sounds_bad(entry.type):
        return True
    if entry.type == "flow.Finished":
        return bytes(entry.data).startswith(b'{"phase":"failed"')
    words = _built_in_words().get(entry.machine)
    return words is not None and words.is_bad_news(entry.type, entry.data)


@functools.lru_cache(maxsize=1024)
def _sounds_bad(name: str) -> bool:
    return name == InstanceStranded.__stored_name__ or _BAD_WORD.search(name) is not None


def stage_of(machine: AnyMachine, by: Sequence[str] = (), part: str | None = None) -> Stage:
    """By the fields given; otherwise by those that look most like a phase. A part is a release."""
    if part is not None:
        return functools.partial(_built_in_words()[machine.name].stage_of_part, part=part)
    if by:
        return _by_fields(machine, by)
    if machine in MACHINES:
        return _built_in_words()[machine.name].stage
    initial = machine.state()
    for name in _USUAL_NAMES:
        if isinstance(getattr(initial, name, None), (str, enum.Enum)):
            return _by_fields(machine, [name])
    fields = {it.name: _members(it.type) for it in shapes.type_of(machine.state).fields}
    for kinds in ({info.LiteralType, info.EnumType}, {info.BoolType, info.NoneType}):
        if names := [name for name, members in fields.items() if members & kinds]:
            return _by_fields(machine, names, presence=info.NoneType in kinds)
    return _by_fields(machine, [PENDING])


@functools.cache
def lenient_stage(machine: AnyMachine) -> Stage:
    """Also for a state between two events of one decision, which `pending` need not expect."""
    stage = stage_of(machine)

    def lenient(state: Any) -> str:
        try:
            return stage(state)
        except Exception:
            return "?"

    return lenient


def _members(node: info.Type) -> set[type]:
    if isinstance(node, info.Metadata):
        return _members(node.type)
    if isinstance(node, info.UnionType):
        return {kind for member in node.types for kind in _members(member)}
    return {type(node)}


def _by_fields(machine: AnyMachine, paths: Sequence[str], presence: bool = False) -> Stage:
    """With `presence`, a field is named if it is set, whatever its value."""
    initial = machine.state()
    for path in paths:
        if path != PENDING and not hasattr(initial, path.partition(".")[0]):
            choices = ", ".join((*initial.__struct_fields__, PENDING))
            raise UsageError(f"{machine.name} has no field {path!r}: choose from {choices}")

    def word(state: Any, path: str) -> str:
        if path == PENDING and not hasattr(state, path):
            effects = machine.pending(machine._copy(state)) if machine.pending else ()
            return ", ".join(dict.fromkeys(effect.__stored_name__ for effect in effects))
        value = state
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is None or value is False:
            return ""
        if isinstance(value, enum.Enum):
            return value.name
        if presence or value is True or field_names(value) is not None:
            return name
        if isinstance(value, (tuple, list, set, frozenset, dict)):
            return name if value else ""
        return value if isinstance(value, str) else f"{name} {value}"

    return lambda state: ", ".join(filter(None, [word(state, it) for it in paths])) or "idle"
