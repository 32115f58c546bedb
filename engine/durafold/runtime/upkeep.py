"""Work on the log and its table that no sender waits for: saving, sweeping, tidying, compacting."""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

import trio

from durafold.core.errors import Error, Refused
from durafold.core.machine import AnyMachine
from durafold.log.compacting import next_base
from durafold.log.store import Upkeep as Rewriting
from durafold.log.table.cache import Cache
from durafold.log.table.saving import save
from durafold.log.table.writing import Writing
from durafold.runtime.bell import Bell
from durafold.runtime.commit.batch import Batch, NextBatch
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.commit.pipeline import Pipeline
from durafold.runtime.commit.request import Request
from durafold.runtime.erasing import Eraser
from durafold.runtime.reads import Reads, off_the_loop
from durafold.runtime.telemetry.fields import about

T = TypeVar("T")
log = logging.getLogger("durafold")

_PAUSE_AFTER_FAILURE = 30.0
_SHORT_PAUSE = 1.0
_TIDY_SECONDS = 600.0
_CHECK_EVERY = 86_400 * 10**6
"""Microseconds between two checks of a large table's files."""
_USE_EVERY = 3600 * 10**6
"""Microseconds between two notes that an idle engine still uses its edition."""
_TIDY_STEPS_AT_CLOSE = 5


def _require_the_lead(batch: Batch, machines: list[AnyMachine]) -> None:
    """A base outlives its events, so it must be the work of the code that is there to stay."""
    if behind := [it.name for it in machines if not batch.leads(it.name)]:
        raise Refused(
            "newer_code",
            f"newer code of {', '.join(behind)} has this log open, or has just had: only that "
            "may compact it",
        )


def _compaction_point(batch: Batch, machines: list[AnyMachine], keep_bytes: int) -> int:
    if batch.entries:
        raise NextBatch
    _require_the_lead(batch, machines)
    batch.store.migrate()
    return batch.store.compaction_point(keep_bytes)


def _install(batch: Batch, machines: list[AnyMachine], rewriting: Rewriting) -> bool:
    _require_the_lead(batch, machines)
    rewriting.install()
    return True


class Upkeep:
    def __init__(
        self,
        ledger: Ledger,
        pipeline: Pipeline,
        reads: Reads,
        eraser: Eraser,
        history_limit: int | None,
    ) -> None:
        self._ledger, self._pipeline, self._reads, self._eraser = ledger, pipeline, reads, eraser
        self._history_limit = history_limit
        self._compact_now, self._save_now, self._sweep_now = Bell(), Bell(), Bell()
        self._outgrown = False
        ledger.on_unsaved = self._save_now.ring

    @property
    def needs_measuring(self) -> bool:
        return self._history_limit is not None

    def measure(self) -> None:
        """Needs the ledger's mutex."""
        limit = self._history_limit
        self._outgrown = limit is not None and self._ledger.store.outgrown(limit)
        if self._outgrown:
            self._compact_now.ring()

    def follow_new_fold(self) -> None:
        """Or one that has more to be swept."""
        self._sweep_now.ring()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_saving)
            nursery.start_soon(self._keep_compacting)
            if not self._ledger.ranks.guest:  # The command line leaves when it has its answer.
                nursery.start_soon(self._keep_sweeping)
                nursery.start_soon(self._keep_tidying)
                nursery.start_soon(self._eraser.run)

    async def _keep_saving(self) -> None:
        ledger, pause = self._ledger, _SHORT_PAUSE
        while True:
            if ledger.is_behind:
                ledger.can_save = await self.save(loudly=ledger.can_save)
                if not ledger.can_save:
                    await trio.sleep(pause)
                pause = _SHORT_PAUSE if ledger.can_save else min(2 * pause, _PAUSE_AFTER_FAILURE)
                await trio.lowlevel.checkpoint()
            else:
                await self._save_now.wait()

    async def save(self, loudly: bool = True) -> bool:
        ledger = self._ledger
        try:
            return await self._reads.aside(lambda it: save(it, ledger.host.microseconds()))
        except Error as error:
            level = logging.WARNING if loudly and not ledger.outage else logging.DEBUG
            log.log(level, "instances stay in memory, and the next start replays more: %s", error)
            return False

    async def finish(self) -> None:
        ledger, cache = self._ledger, self._ledger.view.fold
        if ledger.sound and cache.seq - cache.saved >= max(ledger.host.save_every // 10, 1):
            try:
                await self._aside(lambda: self._save_and_tidy(cache))
            except Error as error:
                log.warning("the table was not saved, so the next start replays more: %s", error)

    def _save_and_tidy(self, cache: Cache) -> None:
        """A program that never stays open must take out as many rows as it puts in."""
        save(cache, self._ledger.host.microseconds())
        for _ in range(_TIDY_STEPS_AT_CLOSE):
            if not self._tidy(cache):
                return

    async def _keep_sweeping(self) -> None:
        pause = _SHORT_PAUSE
        while True:
            shelves = list(self._ledger.view.fold.shelves.values())
            if (name := next((it.name for it in shelves if not it.is_swept), None)) is None:
                await self._sweep_now.wait()
                continue
            try:
                has_gone_on = await self._reads.aside(lambda it: self._reads.sweep_on(it, name))
            except Error as error:
                level = logging.WARNING if pause == _SHORT_PAUSE else logging.DEBUG
                log.log(
                    level,
                    "the states of %s can't be folded anew just now: %s",
                    name,
                    error,
                    extra=about(name),
                )
                await trio.sleep(pause := min(2 * pause, _PAUSE_AFTER_FAILURE))
            else:
                await trio.sleep(0 if has_gone_on else _SHORT_PAUSE)

    async def _keep_tidying(self) -> None:
        is_first = True
        while True:
            with contextlib.suppress(Error):  # Saving tells what is wrong.
                await self._look_after_the_table(is_first)
            is_first = False
            await trio.sleep(_TIDY_SECONDS)

    async def _look_after_the_table(self, is_first: bool) -> None:
        thoroughly = await self._reads.aside(lambda it: self._note_use(it, not is_first))
        if thoroughly is not None and (thoroughly or is_first):
            await self._check(thoroughly)
        while await self._reads.aside(self._tidy):
            await trio.lowlevel.checkpoint()

    def _note_use(self, cache: Cache, may_check: bool) -> bool | None:
        """Whether it is for this engine to check the table thoroughly. None if there is none."""
        ours = {it.seat.edition for it in list(cache.shelves.values()) if it.seat}
        if not ours or (survey := cache.reading.survey()).head is None:
            return None
        writing, now = Writing(cache.source.database), self._ledger.host.microseconds()
        stale = [it.id for it in survey.editions if abs(now - it.used) > _USE_EVERY]
        statements = [writing.used(it, now) for it in stale if it in ours]
        if is_due := may_check and abs(now - survey.head.checked) > _CHECK_EVERY:
            statements.append(writing.checked(now))
        if statements or stale:
            writing.database.write([*statements, writing.drop_unused(now)])
        return is_due

    async def _check(self, thoroughly: bool) -> None:
        """A row checks itself when it is read. This is for damage to the indexes. It reads all of
        a large table, so closing does not wait for that."""

        def check() -> None:
            self._reads.call(lambda it: it.source.database.check(thoroughly))

        await off_the_loop(self._ledger.host.threads, check, abandon=thoroughly)

    def _tidy(self, cache: Cache) -> bool:
        """Deletes some rows that are of no more use. False if there were none."""
        shelves = [it for it in list(cache.shelves.values()) if it.seat]
        writing, now = Writing(cache.source.database), self._ledger.host.microseconds()
        if shelves and writing.delete_dropped():
            return True
        compacted = cache.source.first_seq() - 1 if shelves else 0
        for shelf in shelves:
            assert shelf.seat is not None
            id, machine = shelf.seat.machine, shelf.machine
            if compacted and writing.delete_compacted(id, min(compacted, shelf.saved)):
                return True
            # Other code may remember for longer, and the newest has the say.
            newest = max((it.number for it in cache.lineage.of(shelf.name)), default=0)
            if machine is not None and self._may_forget(machine, newest):
                before = now - machine._remembers
                if writing.delete_old_receipts(id, machine.command_window, before):
                    return True
        return False

    def _may_forget(self, machine: AnyMachine, newest: int) -> bool:
        ranks = self._ledger.ranks
        if ranks.numbers[machine.name] != newest:
            with self._ledger.mutex:
                ranks.look()
        return ranks.settled and machine.name not in ranks.behind

    async def _keep_compacting(self) -> None:
        while True:
            await self._compact_now.wait()
            if self._outgrown and self._history_limit is not None:
                try:
                    await self.compact(self._history_limit // 2)
                except Error as error:
                    level = logging.DEBUG if error.code == "newer_code" else logging.WARNING
                    log.log(level, "the log is past its history_limit: %s", error)
                    await trio.sleep(_PAUSE_AFTER_FAILURE)
                self._outgrown = False

    async def _aside(self, work: Callable[[], T]) -> T:
        return await off_the_loop(self._ledger.host.threads, work)

    async def compact(self, keep_bytes: int) -> int:
        ledger, store, call = self._ledger, self._ledger.store, self._pipeline.call
        async with self._eraser.alone() as rewriting:
            seq = await call(Request(_compaction_point, (ledger.machines, keep_bytes)))
            if seq >= await self._aside(store.first_seq):
                await self._eraser.scrub(rewriting)
                if await self._aside(store.database.exists):
                    await self.save()  # Or it would have to be filled anew, from the base.
                await self._aside(lambda: self._draft(rewriting, seq))
                await call(Request(_install, (ledger.machines, rewriting)))
            await self._aside(rewriting.sweep)
        return await off_the_loop(ledger.remote, store.first_seq)

    def _draft(self, rewriting: Rewriting, seq: int) -> None:
        ledger = self._ledger
        with next_base(ledger.store, ledger.machines, seq, ledger.host.microseconds()) as base:
            rewriting.draft(base)
