"""Erasures: the `Erased` events that `erase` and `retain` commit, and the scrub that follows them.

The log says that a scrub is owed before it gets such an event, and until that has been scrubbed.
Every step can be repeated, so whichever engine is open finishes what a dead one began.
"""

import copy
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import trio

from durafold.core import notices
from durafold.core.errors import EngineClosed, Error, Refused, StorageError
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
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Batch, Name, NextBatch
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.pipeline import Pipeline, lock_pause
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.claims import Held
from durafold.runtime.reads import Reads, off_the_loop

T = TypeVar("T")
log = logging.getLogger("durafold")

_TARGETS_AT_ONCE = 20_000
_LOOK_SECONDS = (1.0, 60.0)
"""The bounds of the time between two looks for what is to be erased: a tenth of `retain`."""
_LONGEST_DELAY = 3600.0
"""A scrub for `retain` waits for others to share it with: a tenth of `retain`, and at most this."""
_SCRUB_SPACING = 60 * 10**6
"""The microseconds after a scrub in which `retain` asks for no other."""
_QUIET_SECONDS = 10.0
_TRIES = 5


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
    batch.erase([name], cause, now)
    return True


def _expire(
    batch: Batch, ledger: Ledger, machine: AnyMachine, keys: list[str], now: int, due: int
) -> bool:
    """False if other code has the say."""
    if batch.entries:
        raise NextBatch
    if not batch.leads(machine.name):
        return False
    fold, by = ledger.view.fold, now - (machine._retains or 0)
    fold.fetch(names := [(machine.name, key) for key in dict.fromkeys(keys)])
    with fold.lock:
        found = [(it, fold.trace(it), fold.get(*it)) for it in names]
    if names := [name for name, at, it in found if at and rows.had_ended(machine, at, it, by)]:
        batch.erase(names, "retain", due)
    return True


def _tenth(machine: AnyMachine) -> float:
    """Of `retain`, in seconds."""
    return (machine._retains or 0) / 1e7


class _Looks:
    """When to look for the instances of one machine whose `retain` has run out."""

    def __init__(self, machine: AnyMachine) -> None:
        self.machine = machine
        self.pace = min(max(_tenth(machine), _LOOK_SECONDS[0]), _LOOK_SECONDS[1])
        self._last = self._since = -math.inf
        self._seq = -1
        """The log has been at this event `_since` then."""

    def is_due(self, seq: int, now: float, pace: float) -> bool:
        is_settled = seq == self._seq and self._last - self._since >= 10 * _tenth(self.machine)
        return now - self._last >= (_LOOK_SECONDS[1] if is_settled else pace)

    def note(self, seq: int, began: float) -> None:
        self._last = began
        if seq != self._seq:
            self._seq, self._since = seq, began


def _begin(batch: Batch) -> tuple[Erasing | None, int]:
    if batch.entries:
        raise NextBatch
    return batch.store.to_scrub()


def _seal(batch: Batch, seq: int) -> bool:
    batch.store.seal(seq)
    return True


def _end(batch: Batch, upto: int) -> bool:
    if batch.entries:
        raise NextBatch
    batch.store.note_scrubbed(upto)
    return True


@contextmanager
def saying_what_is_gone(names: list[Name]) -> Iterator[None]:
    """Any other StorageError means that nothing was appended."""
    try:
        yield
    except StorageError as error:
        if not names:
            raise
        fuller = copy.copy(error)
        what = f"{names[0][0]} {names[0][1]!r} is" if len(names) == 1 else "the instances are"
        fuller.args = (f"{what} gone, but the log is not scrubbed yet: {error}",)
        raise fuller from error


class Eraser:
    def __init__(self, ledger: Ledger, pipeline: Pipeline, reads: Reads) -> None:
        self._ledger, self._pipeline, self._reads = ledger, pipeline, reads
        self._turn = trio.Lock()
        self._scrubbed = 0
        """Every erasure up to this `seq` is."""
        self._scrubbed_at = 0
        self._callers = 0
        self._looks = [_Looks(it) for it in ledger.machines if it.retain is not None]
        self._looking = trio.Lock()
        self._scrub_look = -math.inf
        """When to ask the log next whether a scrub is due."""
        self._leave_at = math.inf
        """The engine is closing, and waits for nothing after this."""
        self.bell = Bell()

    @property
    def is_looking(self) -> bool:
        return self._looking.locked()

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
                    with saying_what_is_gone([name] if existed else []):
                        async with self._upkeep() as upkeep:
                            await self.scrub(upkeep)
                if not existed:  # Its only commit may have been torn, and a copy of that kept.
                    async with self._upkeep() as upkeep:
                        await self._aside(upkeep.drop_copies)
        except BaseException:
            self._scrub_look = -math.inf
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
            if trio.current_time() > self._leave_at:
                raise EngineClosed("the engine is closed")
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
            self._scrubbed_at = self._ledger.host.microseconds()
        self._scrubbed = upto

    async def run(self) -> None:
        """Erases what `retain` has run out for, and scrubs what is due."""
        pace, has_failed = min([_LOOK_SECONDS[1], *(it.pace for it in self._looks)]), False
        host = self._ledger.host
        while True:
            try:
                await self._look(is_last=False)
                has_failed, wait = False, min(pace, self._scrub_look - host.monotonic())
            except Error as error:
                is_known = has_failed or self._ledger.outage or isinstance(error, EngineClosed)
                level = logging.DEBUG if is_known else logging.WARNING
                log.log(level, "an erasure is put off: %s", error)
                has_failed, wait = True, min(pace, _QUIET_SECONDS)
            with host.move_on_at(host.monotonic() + max(wait, 0), is_routine=True):
                await self.bell.wait()

    async def finish(self, deadline: float) -> None:
        """At closing, so that a program that never stays open erases too. A scrub that is due
        is not cut short, since each short run would only begin it again."""
        self._leave_at, ledger = deadline, self._ledger
        is_idle = not self._looks and self._scrub_look > ledger.host.monotonic()
        if is_idle or ledger.ranks.guest or ledger.outage or not ledger.sound:
            return
        try:
            await self._look(is_last=True)
        except Error as error:
            log.warning("an erasure is left to the next engine: %s", error)

    async def stop(self) -> None:
        """Once nothing can be committed: waits for other threads' `erase` and `compact` to fail."""
        self._leave_at = -math.inf
        async with self._turn:
            pass

    async def _look(self, is_last: bool) -> None:
        async with self._looking:
            for looks in self._looks:
                seq, began = self._ledger.view.fold.seq, self._ledger.host.monotonic()
                is_due = looks.is_due(seq, began, 0 if is_last else looks.pace * 0.99)
                if is_due and await self._is_swept(looks.machine.name, wait=is_last):
                    await self._retain(looks.machine)
                    looks.note(seq, began)
            if self._ledger.host.monotonic() >= self._scrub_look:
                await self._scrub_if_due()

    async def _is_swept(self, machine: str, wait: bool) -> bool:
        while not self._ledger.view.fold.shelves[machine].is_swept:
            if not wait or trio.current_time() >= self._leave_at:
                return False
            wait = await self._reads.aside(lambda it: self._reads.sweep_on(it, machine))
        return True

    async def _retain(self, machine: AnyMachine) -> None:
        ledger, now = self._ledger, self._ledger.host.microseconds()
        delay = round(min(_tenth(machine), _LONGEST_DELAY) * 1e6)
        due = max(now + delay, min(self._scrubbed_at, now) + _SCRUB_SPACING)
        cache, pages = ledger.view.fold, None

        def next_page(present: Cache) -> list[str]:
            nonlocal pages
            if present is not cache:
                return []
            if pages is None:
                self._reads.save_much(cache)
                pages = finding.ended(cache, machine, now - (machine._retains or 0))
            keys: list[str] = next(pages, [])
            cache.fetch((machine.name, key) for key in keys)
            return keys

        while keys := await self._reads.aside(next_page):
            leads = await self._pipeline.call(Request(_expire, (ledger, machine, keys, now, due)))
            self._scrub_look = -math.inf
            if not leads or trio.current_time() >= self._leave_at:
                return

    async def _scrub_if_due(self) -> None:
        ledger, wait = self._ledger, _LOOK_SECONDS[1]
        erasing = await off_the_loop(ledger.remote, ledger.store.erasing)
        if erasing is not None:
            left = (erasing.due - ledger.host.microseconds()) / 1e6
            if self._callers:
                wait = _LOOK_SECONDS[0]
            elif 0 < left <= _LONGEST_DELAY:  # With more, the clock has been set back.
                wait = min(wait, max(left, 0.001))
            else:
                async with self.alone() as upkeep:
                    await self.scrub(upkeep)
        self._scrub_look = ledger.host.monotonic() + wait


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
                if it.type in notices.GONE and it.seq <= upto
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
        database.write([writing.drop_unused(0)])
        while writing.delete_dropped():
            pass
        database.wipe()
