"""Which instances a send or a reaction waits for.

A Tell names its target in the log. What a reaction waits for is known only from calling it, so
that takes its code.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from durafold import Error, Machine, Reaction, Reader, State, Tell
from durafold.core.machine import AnyMachine
from durafold.log.instances import Instance
from durafold.log.revisions import Lineage
from durafold.runtime.commit.matching import Code, assess
from durafold.words.base import Awaited, Named, Subject, Wait

S = TypeVar("S", bound=State)
Call = Callable[[Reader], object]

_MOST_NAMED = 4
OVER = " (no longer held up: the owner's next commit ends it)"


class States(Protocol):
    def state(self, machine: AnyMachine, key: str) -> Any: ...

    def states(self, machine: AnyMachine) -> Mapping[str, Any]: ...


class _Reader(Reader):
    def __init__(self, subject: Subject, log: States) -> None:
        super().__init__(subject.machine, subject.key)
        self.read: dict[Awaited, bool] = {}
        """Whether each exists."""
        self._log = log

    def get(self, machine: Machine[S, Any, Any], key: str) -> S | None:
        state: S | None = self._log.state(machine, key)
        self.read[Awaited(machine.name, key)] = state is not None
        return state

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        self.read[Awaited(machine.name, None)] = True
        return dict(self._log.states(machine))


def reaction_calls(
    machine: AnyMachine, key: str, found: Instance, lineage: Lineage, reactions: Sequence[Reaction]
) -> dict[str, Call]:
    """By idempotency key, for the owed effects that a reaction serves. They are matched with
    `pending` as an engine would, since an older version may have stored them."""
    serving = {
        cls: it.function for it in reactions for cls in it._effects if cls in machine.effects
    }
    names = {cls.__stored_name__ for cls in serving}
    if not any(owed.effect in names for owed in (found.owed or {}).values()):
        return {}
    try:
        keys = assess(Code(machine, lineage, found.revision, borrowed=True), key, found, {}).keys
    except Error:  # Its `pending` fails, so that no engine calls them either.
        return {}
    return {
        id: functools.partial(serving[type(effect)], effect)
        for effect, id in keys.items()
        if type(effect) in serving
    }


def follow(
    wait: Wait,
    effect: Named,
    subject: Subject,
    call: Call | None,
    log: States,
    has_phrase: bool,
) -> Wait:
    """The wait, with the instances that it is for. With `has_phrase` its text tells enough."""
    if effect.name == Tell.__stored_name__:
        return replace(wait, instances=(Awaited(effect.data["machine"], effect.data["key"]),))
    if call is None:
        return wait
    reader = _Reader(subject, log)
    try:
        if call(reader) is not None:
            over = OVER if has_phrase else ", whose reaction has an answer to commit"
            return replace(wait, text=wait.text + over)
    except Exception as error:  # Without its message, which may hold a secret.
        return replace(wait, text=f"{wait.text}, whose reaction raises {type(error).__name__}")
    # A function stops reading at what it lacks, so the last is the likeliest cause.
    read = list(reversed(reader.read))
    if has_phrase:  # The supervisor's reactions also try keys that are not in use.
        return replace(wait, instances=tuple(filter(reader.read.get, read))[:_MOST_NAMED])
    names = [f"any {it.machine}" if it.key is None else f"{it.machine} {it.key}" for it in read]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED:,} more"]
    text = f"{wait.text}, whose reaction waits for a change of {' or '.join(names) or 'nothing'}"
    return replace(wait, text=text, instances=tuple(read[:_MOST_NAMED]))
