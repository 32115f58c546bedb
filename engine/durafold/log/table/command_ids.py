"""Tells whether a command id is known, from the receipts in memory and those in the table."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from durafold.core.machine import AnyMachine
from durafold.log.receipts import Receipts, Remembered, digest

if TYPE_CHECKING:
    from durafold.log.table.cache import Cache


class CommandIds:
    """For whoever commits. What it has fetched is at hand until `forget`."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Remembered | None] = {}
        self._in_window: dict[tuple[str, int], bool] = {}
        """By machine and commit."""

    def forget(self) -> None:
        if self.found:
            self.found, self._in_window = {}, {}

    def fetch(self, cache: "Cache", wanted: Iterable[tuple[str, str, str]]) -> None:
        """By machine, key and command id."""
        missing: dict[str, list[tuple[str, str, int]]] = {}
        for machine, key, command_id in wanted:
            id, shelf = digest(key, command_id), cache.shelves[machine]
            with cache.lock:
                found = _receipts(cache, machine).recent.get(id)
                erased = shelf.erased.get(key, 0)
            if found is None and shelf.seat is not None:
                missing.setdefault(machine, []).append((key, id, erased))
            else:
                self.found[machine, id] = _unless_erased(found, erased)
        for machine, some in missing.items():
            shelf = cache.shelves[machine]
            assert shelf.seat is not None
            stored = cache.reading.receipts(shelf.seat, shelf.saved, [it[:2] for it in some])
            for _, id, erased in some:
                self.found[machine, id] = _unless_erased(stored.get(id), erased)

    def recall(
        self, cache: "Cache", machine: AnyMachine, key: str, command_id: str, now: int
    ) -> Remembered | None:
        if (name := (machine.name, digest(key, command_id))) not in self.found:
            self.fetch(cache, [(machine.name, key, command_id)])
        found = self.found[name]
        if found is None or found.at >= now - machine._remembers:
            return found
        if (commit := (machine.name, found.commit)) not in self._in_window:
            self._in_window[commit] = _is_in_window(cache, machine, found.commit)
        return found if self._in_window[commit] else None


def _is_in_window(cache: "Cache", machine: AnyMachine, commit: int) -> bool:
    shelf, receipts = cache.shelves[machine.name], _receipts(cache, machine.name)
    with cache.lock:
        seat, saved = shelf.seat, shelf.saved
        after = max(commit, saved if seat else 0)
        later = sum(it.commit > after for it in receipts.recent.values())
    if seat is not None:
        later += cache.reading.ids_between(seat, commit, saved, machine.command_window)
    return later < machine.command_window


def _receipts(cache: "Cache", machine: str) -> Receipts:
    receipts = cache.tables[machine].receipts
    assert receipts is not None
    return receipts


def _unless_erased(found: Remembered | None, erased: int) -> Remembered | None:
    if found is None or found.commit > erased:
        return found
    return Remembered(found.key, found.id, found.commit, found.at, [])
