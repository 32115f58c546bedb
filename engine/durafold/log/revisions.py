"""The versions of each machine's code that have opened a log.

They are data, kept beside the events and not among them: a field's first default must be known
before the events that lack the field are read, and those come first.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from durafold.core.codec import Codec
from durafold.core.digests import PYTHON
from durafold.core.machine import AnyMachine

FIRST = 1
"""Events that name no revision are the first one's, as are those of a log that is older."""


class Revision(Struct, frozen=True):
    """The same code in other files, as after an edit of a handler, repeats the number."""

    machine: str
    number: Annotated[int, Meta(ge=FIRST)]
    """Its rank among that machine's revisions, which is the order in which they first came."""
    at: int = 0
    """Microseconds since the epoch."""
    python: str = ""
    code: str = ""
    """A digest of the bytecode, which only that version of Python can compare."""
    files: str = ""
    """A digest of the source files; empty if they were not to be had."""
    effects: tuple[str, ...] = ()
    defaults: dict[str, dict[str, Raw]] = {}
    """By place and field, those that no revision before it had."""


class Presence(NamedTuple):
    """Of the engines that have one revision of one machine, with its handlers or without."""

    machine: str
    revision: int
    handlers: bool


Attendance = dict[Presence, float]
"""For how many seconds no such engine has been open; 0 while one is."""

LONGEST_ABSENCE = 3600.0
"""After this many seconds, a store may forget that there was such an engine."""


class _Codecs(dict[AnyMachine, Codec]):
    def __init__(self, revisions: Sequence[Revision]) -> None:
        self._revisions = revisions

    def __missing__(self, machine: AnyMachine) -> Codec:
        recorded: dict[str, dict[str, tuple[int, bytes]]] = {}
        for revision in self._revisions:
            for place, fields in (
                revision.defaults.items() if revision.machine == machine.name else ()
            ):
                for field, default in fields.items():
                    first = (revision.number, bytes(default))
                    recorded.setdefault(place, {}).setdefault(field, first)
        codec = self[machine] = machine._codec.given(recorded)
        return codec


class Lineage:
    """What is known of one log's revisions. A source keeps its own as new as any entry it gives."""

    def __init__(self, revisions: Iterable[Revision] = ()) -> None:
        self.revisions: tuple[Revision, ...] = ()
        self.codecs = _Codecs(())
        """By machine, the one that reads this log."""
        self.learn(revisions)

    def learn(self, revisions: Iterable[Revision]) -> None:
        """They only grow, so a thread that has read them earlier changes nothing."""
        if len(revisions := tuple(revisions)) > len(self.revisions):
            self.revisions, self.codecs = revisions, _Codecs(revisions)

    def of(self, machine: str) -> list[Revision]:
        return [it for it in self.revisions if it.machine == machine]

    def has(self, machine: AnyMachine) -> bool:
        """Whether there is nothing to record of that code.

        A class from a library can gain a field while the revision stays the same.
        """
        if files := machine._revision_by_files:
            known = any(it.files == files for it in self.of(machine.name))
        else:
            known = self.number_of(machine) is not None
        return known and not self.codecs[machine].unrecorded_defaults()

    def number_of(self, machine: AnyMachine) -> int | None:
        """None for code that this log has not seen."""
        known, files = self.of(machine.name), machine._revision_by_files
        same = [it for it in known if files and it.files == files]
        same = same or [it for it in known if (it.python, it.code) == (PYTHON, machine._revision)]
        return same[0].number if same else None

    def next(self, machine: AnyMachine, at: int) -> Revision:
        defaults = self.codecs[machine].unrecorded_defaults()
        highest = max((it.number for it in self.of(machine.name)), default=FIRST - 1)
        return Revision(
            machine.name,
            self.number_of(machine) or highest + 1,
            at,
            PYTHON,
            machine._revision,
            machine._revision_by_files,
            tuple(it.__stored_name__ for it in machine.effects),
            {place: {k: Raw(it) for k, it in some.items()} for place, some in defaults.items()},
        )


def decode_revisions(data: bytes) -> list[Revision]:
    return msgspec.json.decode(data, type=list[Revision])
