"""A dry run as text."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from durafold.words.amounts import counted
from durafold_projections.history.changes import change_text
from durafold_projections.history.text import effect_text
from durafold_projections.terminal import plain
from durafold_projections.verify.dry_run import Changed, Outlook, Some, States, Unreadable

T = TypeVar("T")

_LONGEST_LINE = 400
_FATES = {
    "opened": "would be opened, with a new key",
    "back": "would come back, with the old key",
    "withdrawn": "would be withdrawn",
    "closed": "would be closed",
    "left": "would be left waiting for newer code",
    "stranded": "would be stranded",
}


def outlook_lines(it: Outlook) -> Iterator[str]:
    revision = f"is revision {it.revision}" if it.known else f"would be revision {it.revision}"
    yield plain(f"{it.machine}: {counted(it.instances, 'instance')}; this code {revision}")
    yield from _section("can't be read", "kind of event", it.unreadable, _unreadable)
    yield from _section(
        "would be stranded",
        "instance",
        it.stranded,
        lambda one: plain(f"{one.key} ({one.reason}): {one.problem}"),
    )
    yield from _section("broke an invariant", "instance", it.broken, lambda one: plain(one.problem))
    yield from _section("would be erased at once", "instance", it.erased, plain)
    if it.ended:
        yield f"  {counted(it.ended, 'instance')} would be erased when `retain` runs out"
    if it.instances:
        yield from _states(it.states)
    if kept := it.effects["kept"].count:
        yield f"  {counted(kept, 'effect')} in flight would be kept"
    for fate, words in _FATES.items():
        yield from _section(
            words,
            "effect",
            it.effects[fate],
            lambda one: f"{plain(one.key)}: {effect_text(one.effect, one.data)}",
        )
    if it.effects["withdrawn"].count and it.effects["opened"].count:
        yield "  if an opened effect does the work of a withdrawn one, that work may be done twice"
    if it.instances and not any(some.count for some in it.effects.values()):
        yield "  no effect is in flight, or would be opened"


def _section(words: str, noun: str, some: Some[T], text: Callable[[T], str]) -> Iterator[str]:
    if not some.count:
        return
    head, of, rest = noun.partition(" of ")
    yield f"  {counted(some.count, noun, f'{head}s{of}{rest}')} {words}{':' * bool(some.first)}"
    for line in map(text, some.first):
        yield f"    {line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + '...'}"
    if some.first and (more := some.count - len(some.first)):
        yield f"    and {more:,} more"


def _unreadable(it: Unreadable) -> str:
    where = f"{counted(it.events, 'event')} from event {it.first_seq} on"
    return plain(f"{it.type}, version {it.version}, {where}: {it.problem}")


def _changed(it: Changed) -> str:
    return f"{plain(it.key)}: {'; '.join(map(change_text, it.changes))}"


def _states(it: States) -> Iterator[str]:
    advice = "Give --against the code that runs now"
    if it.against is None:
        yield f"  whether states would change can't be told: none is stored yet. {advice}"
        return
    against = "--against" if it.against == "code" else f"the {it.against} at event {it.seq}"
    if it.same:
        yield f"  {counted(it.same, 'state')} would stay the same, going by {against}"
    yield from _section(f"would change, going by {against}", "state", it.changed, _changed)
    if it.unknown:
        unknown = f"  whether {counted(it.unknown, 'state')} would change can't be told"
        if it.against == "code":
            yield f"{unknown}: one of the two codes has no state for them"
        else:
            yield f"{unknown}: they can't be compared with {against}. {advice}"
