"""Keeps an engine on a server up with what concerns it: its instances, and effects to run."""

import functools

import trio

from durafold.core.values import Effect
from durafold.runtime.bell import Bell
from durafold.runtime.effects import Effects
from durafold.runtime.pipeline import Pipeline
from durafold.runtime.server.claims import LOOK_AHEAD
from durafold.runtime.server.intake import Intake
from durafold.runtime.server.ledger import ServerLedger
from durafold.runtime.upkeep import Upkeep

_MOST_AT_ONCE = 512
"""Of one class of effects, that one poll takes."""
_QUEUED_SECONDS = 0.25
"""An effect that has waited so long for its handler is given back: another worker may be idle."""
_CLOSEST_SECONDS = 0.002
"""Between two polls for notifications. That doubles while they bring nothing, up to a poll's time,
so that a busy log costs an engine no more than a quiet one."""


class ServerPoller:
    def __init__(
        self, ledger: ServerLedger, pipeline: Pipeline, effects: Effects, upkeep: Upkeep, now: Bell
    ) -> None:
        self._ledger, self._pipeline = ledger, pipeline
        self._effects, self._upkeep, self._now = effects, upkeep, now
        self._is_urgent = self._is_brisk = self._has_more = False
        self._reviewed: dict[str, int] = {}
        ledger.view.on_doubt = self._hurry
        ledger.view.on_interest = self._take_interest
        ledger.on_outdated = self._hurry
        ledger.claims.room_for = self._has_room
        effects.on_room = self._fill_room

    def _hurry(self) -> None:
        self._is_urgent = True
        self._now.ring()

    def _take_interest(self) -> None:
        if not self._is_brisk:
            self._now.ring()

    def _fill_room(self) -> None:
        if self._has_more:
            self._hurry()

    def _has_room(self, effect: Effect, taken: int) -> bool:
        """For a commit, from its thread. The attempt whose result it has may be about to end."""
        lanes = self._effects.lanes_for(type(effect))
        return taken < min(sum(it.limit - len(it.queue) for it in lanes), _MOST_AT_ONCE)

    def _wants_news(self) -> bool:
        return bool(self._ledger.claims.served) or self._ledger.view.wants_news

    async def run(self) -> None:
        """Until the engine fails."""
        ledger, lease = self._ledger, self._ledger.server.lease
        ledger.server.listen(self._wants_news, self._now.ring)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_the_lease, lease)
            spacing = _CLOSEST_SECONDS
            while ledger.view.ended is None:
                self._is_urgent, gains = False, ledger.gains
                await self._poll()
                polled, often = trio.current_time(), ledger.host.poll_seconds
                spacing = min(2 * spacing, often) if ledger.gains == gains else _CLOSEST_SECONDS
                self._is_brisk = ledger.view.wants_news
                has_work = self._effects.shards or ledger.claims.held or ledger.claims.has_returns
                busy = self._is_brisk or has_work or ledger.outage or not ledger.sound
                with trio.move_on_after(min(often * (2 if busy else 20), lease / 5)):
                    await self._now.wait()
                    with trio.move_on_at(polled + spacing):
                        while not self._is_urgent:
                            await self._now.wait()
            nursery.cancel_scope.cancel()

    async def _watch_the_lease(self, lease: float) -> None:
        """A poll can't do this: it is itself waiting for the server when a claim lapses."""
        while True:
            await trio.sleep(lease / 10)
            self._effects.cancel_lapsed()

    async def _poll(self) -> None:
        ledger, effects = self._ledger, self._effects
        self._give_back()
        wanted, look = self._wanted(), effects.upgrading.wants_a_look()
        await self._pipeline.exclusively(functools.partial(self._look, wanted, look))
        effects.follow_claims()
        if ledger.sound:
            self._review()
            if not all(it.is_swept for it in ledger.view.fold.shelves.values()):
                self._upkeep.follow_new_fold()

    def _look(self, wanted: list[tuple[str, str, int]], look: bool) -> None:
        self._has_more = self._ledger.look_around(self._effects.instances(), wanted, look)
        if self._ledger.sound:
            self._upkeep.measure()

    def _give_back(self) -> None:
        claims, now = self._ledger.claims, trio.current_time()
        for job, seconds in self._effects.waiting():
            if job.alone:
                continue
            if (held := claims.held.get(job.shard)) is not None and held.valid():
                held.queued_at = (held.queued_at or now) if job.phase == "queued" else None
                if seconds < 2 * LOOK_AHEAD and now - (held.queued_at or now) < _QUEUED_SECONDS:
                    continue
            self._effects.put_off(job)
        claims.give_back(self._effects.shards)

    def _wanted(self) -> list[tuple[str, str, int]]:
        claims, wanted = self._ledger.claims, []
        coming = sum(len(it) for it in list(claims.unseen.values()))
        for machine in self._ledger.machines:
            for effect in machine.effects if machine.name in claims.served else ():
                lanes = self._effects.lanes_for(effect)
                room = sum(max(it.free - len(it.queue), 0) for it in lanes) - coming
                wanted.append((machine.name, effect.__stored_name__, int(min(room, _MOST_AT_ONCE))))
        return wanted

    def _review(self) -> None:
        intake = self._effects.backlog
        assert isinstance(intake, Intake)
        for machine, count in list(self._ledger.reviews.items()):
            if count != self._reviewed.get(machine) and intake.review(machine):
                self._reviewed[machine] = count
