"""Keeps an engine on a folder up with what other processes do: their commits, and their claims."""

import functools
import logging
from collections.abc import Collection

import trio

from durafold.runtime.bell import Bell
from durafold.runtime.commit.folder_ledger import FolderLedger
from durafold.runtime.commit.pipeline import Pipeline
from durafold.runtime.effects.claims import Load, Shard, covers
from durafold.runtime.effects.scheduler import Effects
from durafold.runtime.telemetry.fields import about
from durafold.runtime.upkeep import Upkeep

log = logging.getLogger("durafold")

_BRISK_POLL_SECONDS = 0.002
_IDLE_POLLS, _IDLE_SLOWING = 40, 5
"""After that many polls without news, they come that many times less often."""


class Poller:
    def __init__(
        self, ledger: FolderLedger, pipeline: Pipeline, effects: Effects, upkeep: Upkeep, now: Bell
    ) -> None:
        self._ledger, self._pipeline = ledger, pipeline
        self._effects, self._upkeep = effects, upkeep
        self._now = now
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Until the engine fails. A poll costs a stat and a two-byte read, and needs no thread
        and no inotify slot."""
        ledger, pause = self._ledger, 0.0
        seq = quiet = 0
        while ledger.view.ended is None:
            seen = ledger.foreign_commits
            await self._poll_after(pause)
            pause = 0.0 if ledger.foreign_commits != seen else pause * 1.5
            quiet = 0 if ledger.view.fold.seq != seq or self._effects.awaits_claims else quiet + 1
            seq = ledger.view.fold.seq
            longest = ledger.host.poll_seconds * (_IDLE_SLOWING if quiet > _IDLE_POLLS else 1)
            pause = min(max(pause, _BRISK_POLL_SECONDS), longest)

    async def _poll_after(self, pause: float) -> None:
        ledger = self._ledger
        with trio.move_on_after(pause):
            await self._now.wait()
        # A thread that is committing has just read the log, and to wait for it would slow it down.
        look = self._effects.upgrading.wants_a_look()
        if not ledger.current or look or self._has_more_to_do_than_read():
            load = self._effects.load()
            poll = functools.partial(self._poll, load, look, self._effects.backlog.about_to_fetch())
            await self._pipeline.exclusively(poll, slow=not ledger.sound)
        self._effects.follow_claims()
        for shard, error in ledger.claims.unusable.items():
            ledger.view.fail_watches(error, functools.partial(covers, shard))
            if str(error) not in self._warned:
                self._warned.add(str(error))
                log.error("effects of %s can't run: %s", shard[0], error, extra=about(shard[0]))

    def _has_more_to_do_than_read(self) -> bool:
        ledger = self._ledger
        claims = self._effects.shards or ledger.claims.held or ledger.claims.unusable
        return bool(claims) or self._upkeep.needs_measuring or ledger.ranks.is_due

    def _poll(self, load: Load, look: bool, coming: Collection[Shard]) -> None:
        # A claim that was let go in between would make a first attempt `uncertain`.
        held = self._ledger.claims.held if coming else ()
        kept = [it for it in held if (it[0].partition("+")[0], it[1]) in coming]
        self._ledger.poll(list(dict.fromkeys([*self._effects.shards, *kept])), load, look)
        if self._ledger.sound:
            self._upkeep.measure()
