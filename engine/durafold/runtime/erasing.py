"""Erasures: the `Erased` events that `erase` and `retain` commit, and the scrub that follows them.

The log says that a scrub is owed before it gets such an event, and until that has been scrubbed.
Every step can be repeated, so whichever engine is open finishes what a dead one began.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from durafold.core import notices
from durafold.core.errors import Error, Refused
from durafold.core.machine import AnyMachine
from durafold.log.erasure import Erasing, Target, Targets, base_without
from durafold.log.pace import Pace
from durafold.log.spans import clip
from durafold.log.store import Store, Upkeep
from durafold.log.table import finding, rows
from durafold.log.table.cache import Cache
from durafold.log.table.database import TableDamaged, TableLost
from durafold.log.table.opening import without_states
from durafold.log.table.reading import PAGE
from durafold.log.table.saving import save
from durafold.log.table.writing import Writing
from durafold.runtime.batch import Batch, Name, NextBatch
from durafold.runtime.bell import Bell
from durafold.runtime.claims import Held
from durafold.runtime.ledger import Ledger
from durafold.runtime.pipeline import Pipeline, lock_pause
from durafold.runtime.reads import Reads, off_the_loop
from durafold.runtime.request import Request

T = TypeVar("T")
log = logging.getLogger("durafold")

_TARGETS_AT_ONCE = 20_000
_LOOK_SECONDS = (1.0, 60.0)
"""The bounds of the time between two looks for what is to be erased: a tenth of `retain`."""
_LONGEST_DELAY = 3600.0
"""A scrub for `retain` waits for others to share it with: a tenth of `retain`, and at most this."""
_QUIET_SECONDS = 10.0
_TRIES = 5


def _erase(batch: Batch, names: list[Name], cause: str, due: int) -> None:
    store = batch.store
    store.migrate()
    known = store.erasing()
    erasing = Erasing(batch.seq, batch.seq + len(names), due)
    if known is not None:
        erasing = Erasing(known.after, max(known.until, erasing.until), min(known.due, due))
    store.note_erasing(erasing)
    batch.erase(names, cause)


def erase_one(batch: Batch, name: Name, force: bool, cause: str, now: int) -> bool:
    """False if there is no such instance."""
    if batch.entries:
        raise NextBatch
    if (instance := batch.stored(name)) is None:
        return False
    if instance.owed and not force:
        effects = ", ".join(sorted({it.effect for it in instance.owed.values()}))
        raise Refused(
            "effects_pending",
            f"{name[0]} {name[1]!r} still owes {effects}: let that end first, or force the "
            "erasure, which drops it",
        )
    _erase(batch, [name], cause, now)
    return True


def _expire(
    batch: Batch, cache: Callable[[], Cache], machine: AnyMachine, keys: list[str], now: int
) -> int:
    if batch.entries:
        raise NextBatch
    assert machine._retains is not None
    fold, names = cache(), []
    fold.fetch((machine.name, key) for key in keys)
    for name in (
        [(machine.name, key) for key in dict.fromkeys(keys)] if batch.leads(machine.name) else ()
    ):
        if rows.has_ended(machine, fold.get(*name)) and (trace := fold.trace(name)):
            names += [name] * (trace.at + machine._retains <= now)
    if names:
        _erase(batch, names, "retain", now + round(_delay(machine) * 1e6))
    return len(names)


def _delay(machine: AnyMachine) -> float:
    return min((machine._retains or 0) / 1e7, _LONGEST_DELAY)


def _begin(batch: Batch) -> tuple[Erasing | None, int]:
    if batch.entries:
        raise NextBatch
    return batch.store.erasing(), batch.seq


def _seal(batch: Batch, seq: int) -> bool:
    batch.store.seal(seq)
    return True


def _end(batch: Batch, upto: int) -> bool:
    if batch.entries:
        raise NextBatch
    if (left := batch.store.erasing()) is not None:
        is_done = left.until <= upto or batch.seq == upto
        batch.store.note_erasing(None if is_done else Erasing(upto, left.until, left.due))
    return True


class Eraser:
    def __init__(self, ledger: Ledger, pipeline: Pipeline, reads: Reads) -> None:
        self._ledger, self._pipeline, self._reads = ledger, pipeline, reads
        self._turn = trio.Lock()
        self._scrubbed = 0
        """Every erasure up to this `seq` is."""
        self._callers = 0
        self.bell = Bell()

    async def _aside(self, work: Callable[[], T]) -> T:
        return await off_the_loop(self._ledger.host.threads, work)

    async def erase(self, name: Name, force: bool, cause: str, claim: Held | None) -> bool:
        now = self._ledger.host.microseconds()
        request = Request(erase_one, (name, force, cause, now), claim)
        self._callers += 1
        try:
            existed: bool = await self._pipeline.call(request)
            seq = self._ledger.view.fold.seq
            async with self._turn:
                if seq > self._scrubbed:  # Or another caller's scrub has done it.
                    async with self._upkeep() as upkeep:
                        await self.scrub(upkeep)
        except BaseException:
            self.bell.ring()
            raise
        finally:
            self._callers -= 1
        return existed

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[Upkeep]:
        """The right to rewrite the past, however long another process keeps it."""
        async with self._turn, self._upkeep() as upkeep:
            yield upkeep

    @asynccontextmanager
    async def _upkeep(self) -> AsyncIterator[Upkeep]:
        began, has_told = trio.current_time(), False
        while (upkeep := await self._aside(self._ledger.store.upkeep)) is None:
            self._ledger.check_open()
            if (waited := trio.current_time() - began) > _QUIET_SECONDS and not has_told:
                log.warning("waiting for another process that is compacting or scrubbing the log")
                has_told = True
            await trio.sleep(lock_pause(waited) * 5)
        try:
            yield upkeep
        finally:
            with trio.CancelScope(shield=True):
                await off_the_loop(self._ledger.remote, upkeep.close)

    async def scrub(self, upkeep: Upkeep) -> None:
        """All that has been erased so far."""
        erasing, upto = await self._pipeline.call(Request(_begin))
        if erasing is not None:
            await self._reads.aside(lambda cache: save(cache, self._ledger.host.microseconds()))
            scrub = _Scrub(self._ledger.store, upkeep, self._ledger.host.microseconds())
            batches = scrub.targets(erasing.after, upto)
            while targets := await self._aside(lambda: next(batches, None)):
                last = max((it.spans[-1] for it in targets.values() if it.spans), default=0)
                await self._pipeline.call(Request(_seal, (last,)))
                await self._aside(lambda: scrub.rewrite(targets))
            await self._aside(scrub.finish)
            await self._pipeline.call(Request(_end, (upto,)))
        self._scrubbed = upto

    async def run(self) -> None:
        """Erases what `retain` has run out for, and scrubs what is due."""
        ledger = self._ledger
        retaining = [it for it in ledger.machines if it.retain is not None]
        shortest, longest = _LOOK_SECONDS
        pause = max(min([longest, *map(_delay, retaining)]), shortest)
        has_failed = False
        while True:
            wait = pause
            try:
                for machine in retaining:
                    await self._retain(machine)
                wait = min(wait, await self._scrub_if_due())
                has_failed = False
            except Error as error:
                level = logging.DEBUG if has_failed or ledger.outage else logging.WARNING
                log.log(level, "an erasure is put off: %s", error)
                has_failed, wait = True, min(pause, _QUIET_SECONDS)
            with trio.move_on_after(wait):
                await self.bell.wait()

    async def _retain(self, machine: AnyMachine) -> None:
        ledger, now = self._ledger, self._ledger.host.microseconds()
        cache, pages = ledger.view.fold, None
        if not cache.shelves[machine.name].is_swept:
            return

        def next_page(now_cached: Cache) -> list[str]:
            nonlocal pages
            if now_cached is not cache:
                return []
            if pages is None:
                self._reads.save_much(cache)
                pages = finding.ended(cache, machine, now - (machine._retains or 0))
            keys: list[str] = next(pages, [])
            cache.fetch((machine.name, key) for key in keys)
            return keys

        while keys := await self._reads.aside(next_page):
            await self._pipeline.call(
                Request(_expire, (lambda: ledger.view.fold, machine, keys, now))
            )
            if machine.name in ledger.ranks.behind:
                return

    async def _scrub_if_due(self) -> float:
        """Returns the seconds until one is."""
        erasing = await off_the_loop(self._ledger.remote, self._ledger.store.erasing)
        if erasing is None or self._callers:
            return math.inf
        left = (erasing.due - self._ledger.host.microseconds()) / 1e6
        if 0 < left <= _LONGEST_DELAY:  # With more, the clock has been set back.
            return left
        async with self.alone() as upkeep:
            await self.scrub(upkeep)
        return math.inf


class _Scrub:
    """Needs no machine's code. The table is brought past the erasures first, so that a process
    which is behind can't put an erased instance back into it."""

    def __init__(self, store: Store, upkeep: Upkeep, now: int) -> None:
        self._store, self._upkeep, self._now = store, upkeep, now

    def targets(self, after: int, upto: int) -> Iterator[Targets]:
        found: dict[Name, int] = {}
        after, pace = max(after, self._store.first_seq() - 1), Pace()
        for entries in self._store.reader(after).chunks() if after < upto else ():
            found |= {
                (it.machine, it.key): it.seq
                for it in entries
                if it.type == notices.ERASED and it.seq <= upto
            }
            after = entries[-1].seq
            if found and (len(found) >= _TARGETS_AT_ONCE or after >= upto):
                yield self._retrying(lambda: self._locate(found))  # noqa: B023
                found = {}
            if after >= upto:
                return
            pace()
        if after < upto:
            raise Refused("log_busy", f"the log could not be read up to event {upto}: try again")

    def _retrying(self, work: Callable[[], T]) -> T:
        for _ in range(_TRIES - 1):
            try:
                return work()
            except TableDamaged:
                self._store.database.discard()
            except TableLost:
                pass
        return work()

    def _locate(self, erased: dict[Name, int]) -> Targets:
        cache = without_states(self._store, sorted({it[0] for it in erased}), self._now)
        if cache.seq < max(erased.values()):
            raise Refused("log_busy", "the log could not be read to its end: try again")
        save(cache, self._now)
        names, first, targets = list(erased), self._store.first_seq(), Targets()
        for start in range(0, len(names), PAGE):
            cache.fetch(some := names[start : start + PAGE])
            for name in some:
                trace, seat = cache.trace(name), cache.shelves[name[0]].seat
                assert seat is not None
                spans = cache.reading.spans(seat, name[1], trace, first - 1) if trace else []
                if not clip(spans, erased[name] - 1, erased[name]):
                    raise TableDamaged("it does not have an erasure that the log has")
                spans = clip(spans, first - 1, erased[name] - 1)
                targets[name] = Target(erased[name], spans)
            cache.trim()
        return targets

    def rewrite(self, targets: Targets) -> None:
        self._upkeep.scrub(targets)
        if (base := self._store.base()) is not None and (new := base_without(base, targets)):
            self._upkeep.draft(new)
            self._upkeep.install()

    def finish(self) -> None:
        self._upkeep.sweep()
        self._upkeep.drop_copies()
        self._retrying(self._wipe)

    def _wipe(self) -> None:
        database = self._store.database
        database.prepare(0)
        writing = Writing(database)
        database.write(writing.drop_unused((), 0))
        while writing.delete_dropped():
            pass
        database.wipe()
