"""Keeps an engine on a server up with what concerns it: its instances, and effects to run."""

import functools
from collections import Counter

import trio

from durafold.core.values import Effect
from durafold.log.server import LOOK_AHEAD
from durafold.log.table.rows import ANY_CLASS
from durafold.runtime.bell import Bell
from durafold.runtime.commit.pipeline import Pipeline
from durafold.runtime.effects.jobs import Lane
from durafold.runtime.effects.scheduler import Effects
from durafold.runtime.server.claims import Room
from durafold.runtime.server.intake import Intake
from durafold.runtime.server.ledger import ServerLedger
from durafold.runtime.upkeep import Upkeep

_MOST_AT_ONCE = 512
"""Of one class of effects, that one poll takes."""
_SKIPPING = 16
"""For each effect that was declined, so many more are taken, to get past another pool's backlog."""
_QUEUED_SECONDS = 0.25
"""An effect that has waited so long for its handler is given back: another worker may be idle."""
_MOST_HELD = 16
"""Of one handler's retries that wait for their turn in an outage. The rest stay on the server."""
_CLOSEST_SECONDS = 0.002
"""Between two polls for notifications. That doubles while they bring nothing, up to a poll's time,
so that a busy log costs an engine no more than a quiet one."""
_SWAMPED_AFTER = 8
"""So many polls in a row for news of nothing. The engine then stops listening and only polls, until
one brings something or the log goes quiet: each notification costs it and the server time."""


def _room_for_retries(lanes: list[Lane]) -> int | None:
    if not lanes or not all(it.outage.is_on for it in lanes):
        return None
    return sum(max(_MOST_HELD - len(it.outage.held), 0) for it in lanes)


class ServerPoller:
    def __init__(
        self, ledger: ServerLedger, pipeline: Pipeline, effects: Effects, upkeep: Upkeep, now: Bell
    ) -> None:
        self._ledger, self._pipeline = ledger, pipeline
        self._effects, self._upkeep, self._now = effects, upkeep, now
        self._is_urgent = self._is_brisk = self._has_news = False
        self._in_vain = 0
        self._nap = trio.CancelScope()
        self._reviewed: dict[str, int] = {}
        ledger.view.on_doubt = self._hurry
        ledger.view.on_interest = self._take_interest
        ledger.on_outdated = self._hurry
        ledger.claims.room_for = self._has_room
        ledger.claims.on_left = now.ring
        ledger.claims.on_admitted = self._shorten_the_nap
        effects.on_room = self._fill_room

    def _hurry(self) -> None:
        self._is_urgent = True
        self._now.ring()

    def _take_interest(self) -> None:
        if not self._is_brisk:
            self._now.ring()

    def _fill_room(self) -> None:
        if self._ledger.claims.crowded or self._has_news or self._is_swamped:
            self._hurry()

    def _hear(self) -> None:
        """From the listener's thread. A worker with no room leaves the news to its next poll."""
        self._has_news = True
        if self._ledger.view.wants_news or self._has_a_free_lane():
            self._now.ring()

    def _has_a_free_lane(self) -> bool:
        every = (effect for machine in self._ledger.machines for effect in machine.effects)
        return any(lane.free for effect in every for lane in self._effects.lanes_for(effect))

    def _shorten_the_nap(self) -> None:
        soon = trio.current_time() + 2 * self._ledger.host.poll_seconds
        if soon < self._nap.deadline:
            self._nap.deadline = soon

    def _has_room(self, effect: Effect, taken: int) -> bool:
        """For a commit, from its thread. The attempt whose result it has may be about to end."""
        lanes = self._effects.lanes_for(type(effect))
        return taken < min(sum(it.room(it.limit) for it in lanes), _MOST_AT_ONCE)

    def _wants_news(self) -> bool:
        is_concerned = bool(self._ledger.claims.served) or self._ledger.view.wants_news
        return is_concerned and not self._is_swamped

    @property
    def _is_swamped(self) -> bool:
        return self._in_vain >= _SWAMPED_AFTER

    async def run(self) -> None:
        """Until the engine fails."""
        ledger, lease = self._ledger, self._ledger.server.lease
        ledger.server.listen(self._wants_news, self._hear)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_the_lease, lease)
            spacing, gains, was_prompted = _CLOSEST_SECONDS, ledger.gains, False
            while ledger.view.ended is None:
                self._is_urgent, self._has_news, seq = False, False, ledger.view.fold.seq
                await self._poll()
                has_gained, gains = ledger.gains != gains, ledger.gains
                is_in_vain = not has_gained and ledger.view.fold.seq != seq
                counts = is_in_vain and (was_prompted or self._is_swamped)
                self._in_vain = self._in_vain + 1 if counts else 0
                spacing = min(2 * spacing, ledger.host.poll_seconds)
                spacing = _CLOSEST_SECONDS if has_gained else spacing
                was_prompted = await self._rest(spacing)
            nursery.cancel_scope.cancel()

    async def _rest(self, spacing: float) -> bool:
        """Until the next poll. True if there was soon a reason for it."""
        ledger, polled, often = self._ledger, trio.current_time(), self._ledger.host.poll_seconds
        self._is_brisk = ledger.view.wants_news
        claims, effects = ledger.claims, self._effects
        has_work = claims.has_returns or any(it.phase != "held" for it, _ in effects.waiting())
        if self._is_brisk or has_work or ledger.outage or not ledger.sound:
            polls = 1 if self._is_swamped else 2
        elif self._is_swamped and self._has_a_free_lane():
            polls = 2
        else:
            polls = 5 if effects.shards or claims.held else 20  # To learn what is to be cancelled.
        is_prompted = False
        with trio.move_on_after(min(polls * often, ledger.server.lease / 5)) as self._nap:
            await self._now.wait()
            is_prompted = trio.current_time() < polled + 2 * often
            with trio.move_on_at(polled + spacing):
                while not self._is_urgent:
                    await self._now.wait()
        return is_prompted

    async def _watch_the_lease(self, lease: float) -> None:
        """A poll can't do this: it is itself waiting for the server when a claim lapses."""
        while True:
            await trio.sleep(lease / 10)
            self._effects.cancel_lapsed()

    async def _poll(self) -> None:
        ledger, effects = self._ledger, self._effects
        self._give_back()
        ledger.claims.awaited = [(name[0], it.effect, id) for name, id, it in effects.awaited()]
        wanted, look = self._wanted(), effects.upgrading.wants_a_look()
        await self._pipeline.exclusively(functools.partial(self._look, wanted, look))
        effects.cancel_lapsed()
        effects.follow_claims()
        if (
            ledger.sound
            and not ledger.outage
            and any(it[2] == _MOST_AT_ONCE and it[:2] in ledger.claims.crowded for it in wanted)
        ):
            self._hurry()
        if ledger.sound:
            self._review()
            if not all(it.is_swept for it in ledger.view.fold.shelves.values()):
                self._upkeep.follow_new_fold()

    def _look(self, wanted: list[Room], look: bool) -> None:
        self._ledger.look_around(self._effects.instances(), wanted, look)
        if self._ledger.sound:
            self._upkeep.measure()

    def _give_back(self) -> None:
        claims, effects, now = self._ledger.claims, self._effects, trio.current_time()
        for job, seconds in effects.waiting():
            if job.alone:
                continue
            if (held := claims.held.get(job.shard)) and held.valid() and not effects.is_closing:
                # No other worker could start one that waits for a rate.
                lacks_a_place = job.phase == "queued" and not (job.lane.permits and job.lane.free)
                held.queued_at = (held.queued_at or now) if lacks_a_place else None
                # One that has not run here was due by the server's clock, and would come back.
                is_far = job.started and seconds >= 2 * LOOK_AHEAD
                if not is_far and now - (held.queued_at or now) < _QUEUED_SECONDS:
                    continue
            effects.put_off(job)
        for job in effects.held_beyond(_MOST_HELD):
            if not job.alone:
                effects.put_off(job)
        effects.clear_queues()
        claims.give_back(effects.shards, effects.running_claims())

    def _wanted(self) -> list[Room]:
        claims, wanted = self._ledger.claims, []
        with self._ledger.view.lock:
            coming = Counter(held.kind for some in claims.unseen.values() for _, held in some)
        for machine in [it for it in self._ledger.machines if it.name in claims.served]:
            rooms = {
                effect.__stored_name__: sum(
                    max(it.room(it.free), 0) for it in self._effects.lanes_for(effect)
                )
                for effect in machine.effects
            }
            retries = {
                effect.__stored_name__: _room_for_retries(self._effects.lanes_for(effect))
                for effect in machine.effects
            }
            rooms[ANY_CLASS] = min(1, max(rooms.values()))
            for effect, room in rooms.items():
                kind = (machine.name, effect)
                if (room := max(room - coming[kind], 0)) and not coming[kind]:
                    room += _SKIPPING * claims.passed_over.pop(kind, 0)
                wanted.append((*kind, int(min(room, _MOST_AT_ONCE)), retries.get(effect)))
        return wanted

    def _review(self) -> None:
        intake = self._effects.backlog
        assert isinstance(intake, Intake)
        for machine, count in list(self._ledger.reviews.items()):
            if count != self._reviewed.get(machine) and intake.review(machine):
                self._reviewed[machine] = count
        intake.go_on()
