"""Stores a trace's context with the effects that a commit opens. It needs no OpenTelemetry.

The context is a part of the pending effect. So it goes wherever that does: into the table, the base
and exports, and out of them all with an erasure.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from durafold.log.entry import Entry, Traced
from durafold.runtime.commit.batch import Batch
from durafold.runtime.telemetry.choices import BEGINNERS

MOST_HOPS = 100
"""So many effects in a row, or retries of them, share a trace. The next starts another."""


class Carrier:
    """Of one send or attempt. By itself it hands a trace on, where this process records none."""

    def __init__(self, traced: Traced | None) -> None:
        self.traced = traced
        self.has_written = False

    def commit(self, batch: Batch, work: Callable[..., Any], *args: object) -> Any:
        """Does a request's work."""
        start = len(batch.entries)
        result = work(batch, *args)
        self.has_written = len(batch.entries) > start
        if self.traced is not None:
            _stamp(batch, batch.entries[start:], self.traced)
        return result

    def enter(self) -> None:
        """Makes its span the current one, for the rest of a task's or a call's own context."""

    def fail(self, kind: str) -> None:
        """`kind` is the name of an error's class."""

    def end(self, has_succeeded: bool) -> None:
        pass


def handing_on(traced: Traced | None) -> Traced | None:
    return traced and Traced(traced.parent, min(traced.hops + 1, MOST_HOPS))


def _stamp(batch: Batch, entries: list[Entry], traced: Traced) -> None:
    """The drafts of these entries' instances are this commit's own, so they may be changed."""
    anew = set()
    for entry in entries:
        name, machine = (entry.machine, entry.key), batch._fold.tables[entry.machine].machine
        if machine and any(
            it.__stored_name__ == entry.type and it in machine.events for it in BEGINNERS
        ):
            anew.add(name)
        if entry.opened:
            its = Traced(traced.parent, MOST_HOPS) if name in anew else traced
            entry.opened = tuple(replace(it, traced=its) for it in entry.opened)
            owed = batch.drafts[name].owed or {}
            owed.update(
                {it.id: replace(owed[it.id], traced=its) for it in entry.opened if it.id in owed}
            )
