"""Tells the program's log of a suspended process that holds up this engine's effects, and
tells `durafold why` of the effects that this engine holds back itself."""

import contextlib
import functools
import logging
from collections import Counter

import trio

from durafold.core.errors import Error
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.effects.hold_ups import Holders, complaint, suspended_holders
from durafold.runtime.effects.scheduler import Effects
from durafold.runtime.offloading import in_a_thread

log = logging.getLogger("durafold")

_LOOK_SECONDS = 2.0


class Lookout:
    def __init__(self, ledger: Ledger, effects: Effects) -> None:
        self.holders: Holders = {}
        """As of the last look."""
        self._ledger, self._effects = ledger, effects

    async def _say_what_is_held_back(self) -> None:
        ledger = self._ledger
        if (reasons := self._effects.held_back()) and not ledger.outage:
            now, span = ledger.host.microseconds(), round(2.5 * _LOOK_SECONDS * 1e6)
            note = functools.partial(ledger.store.note_held_back, reasons, now, span)
            with contextlib.suppress(Error):
                await in_a_thread(note, abandon=True)

    async def run(self) -> None:
        look = functools.partial(suspended_holders, self._ledger.store)
        while True:
            await trio.sleep(_LOOK_SECONDS)
            await self._say_what_is_held_back()
            before, found = self.holders, {}
            waiting, remote = self._effects.held_up(), self._ledger.remote
            if (waiting or remote) and not self._ledger.outage:
                found = await in_a_thread(look, abandon=True)
            if remote:  # There, only their holder knows of the effects.
                served = self._ledger.claims.served
                waiting = {it: 1 for it in found if it and it[0] in served}
            self.holders = {shard: it for shard, it in found.items() if shard in waiting}
            counts = Counter[str]()
            for shard, count in waiting.items():
                if shard in self.holders and shard not in before:
                    counts[self.holders[shard]] += count
            for holder, count in counts.items():
                log.warning("%s", complaint(holder, count))
