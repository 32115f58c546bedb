"""What an erasure leaves of an instance's events, and of its place in the base.

An `Erased` event ends the instance. A scrub then puts placeholders in the place of its earlier
events, newest first and the base last. So whoever reads the log meanwhile, or after a crash, gets
a true beginning of the instance's history, and then only placeholders.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from durafold.core import notices
from durafold.log.base import Base, NewBase, Part, parse
from durafold.log.entry import Entry
from durafold.log.pace import Pace
from durafold.log.receipts import digest
from durafold.log.spans import Spans

_NOTHING = Raw(b"{}")


class Erasing(Struct, frozen=True):
    """Is durable before an `Erased` event is written, and stays until that has been scrubbed."""

    after: int = 0
    """Those up to here have been."""
    until: int = 0
    """There is none after this."""
    due: int = 0
    """When the scrub is to begin, in microseconds since the epoch."""


class Target(NamedTuple):
    seq: int
    """Of its `Erased` event."""
    spans: Spans


Targets = dict[tuple[str, str], Target]
"""By machine and key."""


def has_erasure(entries: list[Entry]) -> bool:
    """An export that a scrub overtook has placeholders, and ends before their `Erased` event."""
    return any(it.type in notices.GONE for it in entries)


def scrubbed(entry: Entry, targets: Targets) -> Entry:
    """The same object, if it stays."""
    target = targets.get((entry.machine, entry.key))
    if target is None or entry.seq >= target.seq or entry.type in notices.GONE:
        return entry
    left = Entry(entry.seq, entry.at, entry.machine, entry.key, notices.PLACEHOLDER, _NOTHING)
    left.command_id = entry.command_id and digest(entry.key, entry.command_id)
    left.commit, left.part = entry.commit, entry.part
    return left


def base_without(base: Base, targets: Targets) -> NewBase | None:
    """None if it has none of them. Their `Erased` events all come after it."""
    if not any(base.only(*name).instances for name in sorted(targets)):
        return None
    whole, machines, pace = base.copy(), {machine for machine, _ in targets}, Pace()

    def parts() -> Iterator[Part]:
        for part in whole.parts:
            pace()
            yield _part_without(part, base.seq, targets) if part.machine in machines else part

    return whole._replace(parts=parts())


def _part_without(part: Part, seq: int, targets: Targets) -> Part:
    table = parse(part.table, seq)
    gone = [key for key in table.instances if (part.machine, key) in targets]
    told = [it for it in table.remembered if it.outcomes and (part.machine, it.key) in targets]
    for key in gone:
        del table.instances[key]
    for remembered in told:
        remembered.outcomes = []
    return Part(part.machine, part.last, Raw(msgspec.json.encode(table))) if gone or told else part
