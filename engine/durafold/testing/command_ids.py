"""The promise about command ids: one is decided once for as long as it is remembered."""

from collections import Counter
from typing import NamedTuple

from durafold.log.entry import Entry
from durafold.runtime.commit.batch import Name
from durafold.testing.model import Broken, Model


class Decided(NamedTuple):
    seq: int
    at: int
    names: frozenset[Name]
    counts: dict[str, int]
    """By machine, how many ids it had been given by the end of that commit."""


class CommandIds:
    def __init__(self, model: Model) -> None:
        self.decided: dict[str, list[Decided]] = {}
        """An id is decided again only once it may have been forgotten."""
        self._machines = model._every_machine
        self._counts = Counter[str]()

    def see(self, commit: list[Entry]) -> None:
        if not (first := commit[0]).command_id:
            return
        earlier = self.decided.setdefault(first.command_id, [])
        if earlier and any(self._remembers(it, earlier[-1], first.at) for it in earlier[-1].counts):
            raise Broken(
                f"one command_id was decided twice, at events {earlier[-1].seq} and {first.seq}"
            )
        names = frozenset((it.machine, it.key) for it in commit)
        self._counts.update(machine for machine, _ in names)  # An id is each instance's own.
        counts = {machine: self._counts[machine] for machine, _ in names}
        earlier.append(Decided(first.seq, first.at, names, counts))

    def _remembers(self, machine: str, decided: Decided, now: int) -> bool:
        later = self._counts[machine] - decided.counts[machine]
        return all(
            later < it.command_window or now - decided.at <= it._remembers
            for it in self._machines
            if it.name == machine
        )
