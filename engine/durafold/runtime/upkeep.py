"""Snapshots and compaction: work on the log that no sender waits for."""

import logging
from collections.abc import Callable
from typing import TypeVar

import trio

from durafold.core.errors import Error, Refused
from durafold.core.machine import AnyMachine
from durafold.log.entry import Base
from durafold.log.recipes import Gatherer
from durafold.log.restore import build_base
from durafold.log.snapshots import encode_snapshot, freeze, load_snapshot
from durafold.runtime.batch import Batch, NextBatch
from durafold.runtime.bell import Bell
from durafold.runtime.ledger import Ledger
from durafold.runtime.pipeline import Pipeline
from durafold.runtime.request import Request

T = TypeVar("T")
log = logging.getLogger("durafold")

_PAUSE_AFTER_FAILURE = 30.0


async def off_the_loop(threads: bool, work: Callable[[], T]) -> T:
    if not threads:
        return work()
    return await trio.to_thread.run_sync(work, limiter=trio.CapacityLimiter(1))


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
    return batch.store.compaction_point(keep_bytes)


def _install(batch: Batch, ledger: Ledger, base: Base) -> bool:
    _require_the_lead(batch, ledger.machines)
    ledger.compact(base)
    return True


class Upkeep:
    def __init__(
        self, ledger: Ledger, pipeline: Pipeline, history_limit: int | None, first_seq: int
    ) -> None:
        self._ledger = ledger
        self._pipeline = pipeline
        self._history_limit = history_limit
        self._bell = Bell()
        self._outgrown = False
        self._carried = 0
        """How many events the last snapshots hold in place of states."""
        fold = ledger.view.fold
        self._saved = min((table.seq for table in fold.tables.values()), default=0)
        self._saved = max(self._saved, first_seq - 1)

    def measure(self) -> None:
        """Needs the ledger's mutex."""
        limit = self._history_limit
        self._outgrown = limit is not None and self._ledger.store.outgrown(limit)
        if self._outgrown or self._snapshot_is_due():
            self._bell.ring()

    def needs_measuring(self) -> bool:
        return self._history_limit is not None or self._snapshot_is_due()

    def _snapshot_is_due(self) -> bool:
        """Spaced by their size, so that their cost for each event does not grow with the state."""
        fold = self._ledger.view.fold
        since = fold.seq - self._saved
        return since >= self._ledger.host.snapshot_every and since >= 2 * (
            self._carried
            + sum(len(it.instances) + len(it.receipts) for it in list(fold.tables.values()))
        )

    async def run(self) -> None:
        while True:
            await self._bell.wait()
            if self._snapshot_is_due():
                await self.snapshot()
            if self._outgrown and self._history_limit is not None:
                try:
                    await self.compact(self._history_limit // 2)
                except Error as error:
                    level = logging.DEBUG if error.code == "newer_code" else logging.WARNING
                    log.log(level, "the log is past its history_limit: %s", error)
                    await trio.sleep(_PAUSE_AFTER_FAILURE)
                self._outgrown = False

    async def finish(self) -> None:
        since = self._ledger.view.fold.seq - self._saved
        if since and since >= self._ledger.host.snapshot_every // 10:
            await self.snapshot()

    async def snapshot(self) -> None:
        await off_the_loop(self._ledger.host.threads, self._save_snapshots)

    def _save_snapshots(self) -> None:
        ledger = self._ledger
        with ledger.mutex:
            fold = ledger.view.fold
            if not ledger.sound or (last := fold.last) is None:
                return
            ledger.ranks.try_to_look()  # A machine has one snapshot, which is the leading code's.
            tables = {
                name: freeze(it)
                for name, it in fold.tables.items()
                if it.machine and name not in ledger.ranks.behind
            }
        self._saved, self._carried = last.seq, 0
        for name, table in tables.items():
            try:
                gatherer = Gatherer(ledger.store, name, last.seq, snapshot_of=table.machine)
                data = encode_snapshot(ledger.store.identity(), last, table, fold.lineage, gatherer)
                self._carried += gatherer.events
                ledger.store.save_snapshot(name, data)
            except Error as error:
                log.warning("no snapshot was made, so the next start replays more: %s", error)

    def _has_foreign_snapshots(self) -> bool:
        store = self._ledger.store
        return any(
            store.load_snapshot(it.name) and not load_snapshot(store, it)
            for it in self._ledger.machines
        )

    async def compact(self, keep_bytes: int) -> int:
        ledger = self._ledger
        seq = await self._pipeline.call(Request(_compaction_point, (ledger.machines, keep_bytes)))
        if seq:
            if await off_the_loop(ledger.host.threads, self._has_foreign_snapshots):
                await self.snapshot()  # Other code's would not agree with this base.
            base = await off_the_loop(
                ledger.host.threads, lambda: build_base(ledger.store, ledger.machines, seq)
            )
            await self._pipeline.call(Request(_install, (ledger, base)))
        await off_the_loop(ledger.remote, ledger.store.sweep)
        return await off_the_loop(ledger.remote, ledger.store.first_seq)
