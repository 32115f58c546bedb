"""The rules of a schedule. A *slot* is one of the times that its cron expression names.

    unset, removed --Declare--> waiting --its timer--> sending --its Tell--> waiting

- No slot is reached twice, whatever is declared or removed and wherever the clock is set.
- No slot is reached before its time.
- A slot that was reached is sent exactly once, before the next is reached, unless `Remove` comes
  first.
- The state has a fixed size.
"""

import math
from typing import Literal

from durafold import Command, Context, Event, Refused, State, replace
from durafold.kits.schedule.cron import Cron
from durafold.kits.schedule.declaration import Declare, Missed
from durafold.telemetry import begins_trace

_LONGEST_KEY = 900
"""A slot's key adds the machine's name and a time, and must fit the engine's limit for keys."""

_MOST_GAPS = 4


class Timetable(State):
    """One schedule. Its times are seconds since the epoch."""

    phase: Literal["unset", "waiting", "sending", "removed"] = "unset"
    key: str = ""
    expression: str = ""
    zone: str = ""
    missed: Missed = "latest"
    within: float | None = None
    due: float | None = None
    """The next slot."""
    last: float | None = None
    """The slot that was reached last. While the phase is "sending", it is yet to be delivered."""
    refusal: str | None = None
    """The code with which the target refused that slot's command."""
    highest: float = 0.0
    """The latest slot that was ever reached. It is above `last` after the clock was corrected."""
    gaps: tuple[tuple[int, int], ...] = ()
    """The last few spans below `highest` in which no slot was reached, without their ends.

    A schedule goes back into one if the clock had been ahead. They are in milliseconds, since the
    explorer would take seconds for ages that grow without end.
    """

    @property
    def cron(self) -> Cron | None:
        """None unless it is declared."""
        return Cron(self.expression, self.zone) if self.due is not None else None


class Remove(Command):
    """Ends a schedule, and drops a slot that is not yet delivered. Harmless to repeat."""


class Reach(Command):
    slot: float


class Confirm(Command):
    slot: float
    refusal: str | None = None


class Declared(Event):
    key: str
    expression: str
    zone: str
    missed: Missed
    within: float | None
    due: float


class Realigned(Event):
    """The next slot is another, since the clock was corrected or the zone's rules have changed."""

    due: float


class SlotsSkipped(Event):
    first: float
    due: float
    """The first that is not skipped."""


@begins_trace
class SlotReached(Event):
    slot: float
    due: float
    after_gap: bool
    """Whether there are slots between `highest` and this one."""


@begins_trace
class SlotSent(Event):
    slot: float


@begins_trace
class SlotRefused(Event):
    slot: float
    code: str


class Removed(Event):
    pass


Commands = Declare | Remove | Reach | Confirm
Events = Declared | Realigned | SlotsSkipped | SlotReached | SlotSent | SlotRefused | Removed


def decide(state: Timetable, command: Commands, ctx: Context) -> list[Events]:
    match command:
        case Declare() if len(ctx.key) > _LONGEST_KEY:
            raise Refused(
                "key_too_long",
                f"a schedule's key has {len(ctx.key)} characters, and the limit is {_LONGEST_KEY}",
            )
        case Declare():
            return _declare(state, command, ctx)
        case Remove() if state.due is not None:
            return [Removed()]
        case Reach(slot) if slot == state.due:
            return _reach(state, ctx.now)
        case Confirm(slot, refusal) if state.phase == "sending" and slot == state.last:
            return [SlotSent(slot) if refusal is None else SlotRefused(slot, refusal)]
    return []  # It is late, or a repeat.


def _declare(state: Timetable, wish: Declare, ctx: Context) -> list[Events]:
    cron, within = wish.cron, wish.within.total_seconds() if wish.within else None

    def declared(due: float) -> Declared:
        return Declared(ctx.key, cron.expression, cron.zone, wish.missed, within, due)

    if cron != state.cron or state.due is None:
        # An overdue slot of the old expression must not depend on whether its timer came first.
        events = _reach(state, ctx.now)
        for event in events:
            state = evolve(state, event)
        return [*events, declared(_unspent_after(state, cron, ctx.now))]
    due = state.due if state.due <= ctx.now else _unspent_after(state, cron, ctx.now)
    if (wish.missed, within) != (state.missed, state.within):
        return [declared(due)]
    return [] if due == state.due else [Realigned(due)]


def _reach(state: Timetable, now: float) -> list[Events]:
    cron, due = state.cron, state.due
    if state.phase != "waiting" or cron is None or due is None or now < due:
        return []
    slot = _latest(cron, due, now) if state.missed == "latest" else due
    if state.within is not None and now - slot > state.within:
        slot = _after(cron, math.ceil(now - state.within) - 1)
    if _is_spent(state, slot):
        slot = _unspent_after(state, cron, slot)
    events: list[Events] = [] if slot == due else [SlotsSkipped(due, slot)]
    if slot <= now:
        after_gap = _after(cron, state.highest) < slot
        events.append(SlotReached(slot, _unspent_after(state, cron, slot), after_gap))
    return events


def _after(cron: Cron, time: float) -> float:
    return cron.next(time).timestamp()


def _latest(cron: Cron, slot: float, now: float) -> float:
    """The last slot up to `now`, by bisection, so that a long outage costs no more than a short."""
    end = now  # There is no slot between `end` and `now`.
    while _after(cron, slot) <= now:
        middle = (slot + end) / 2
        if (found := _after(cron, middle)) <= now:
            slot = found
        else:
            end = middle
    return slot


def _is_spent(state: Timetable, slot: float) -> bool:
    return slot <= state.highest and not any(low < slot * 1000 < high for low, high in state.gaps)


def _unspent_after(state: Timetable, cron: Cron, time: float) -> float:
    slot = _after(cron, time)
    while _is_spent(state, slot):
        later_gaps = (low / 1000 for low, _ in state.gaps if low >= slot * 1000)
        slot = _after(cron, min(later_gaps, default=state.highest))
    return slot


def evolve(state: Timetable, event: Events) -> Timetable:
    match event:
        case Declared(key, expression, zone, missed, within, due):
            return replace(
                state,
                phase="sending" if state.phase == "sending" else "waiting",
                key=key,
                expression=expression,
                zone=zone,
                missed=missed,
                within=within,
                due=due,
            )
        case Realigned(due) | SlotsSkipped(_, due):
            return replace(state, due=due)
        case SlotReached(slot, due):
            return replace(
                state,
                phase="sending",
                due=due,
                last=slot,
                refusal=None,
                highest=max(state.highest, slot),
                gaps=_gaps_after(state, event),
            )
        case SlotSent():
            return replace(state, phase="waiting")
        case SlotRefused(_, code):
            return replace(state, phase="waiting", refusal=code)
        case Removed():
            return replace(state, phase="removed", due=None)


def _gaps_after(state: Timetable, event: SlotReached) -> tuple[tuple[int, int], ...]:
    at = round(event.slot * 1000)
    if event.slot <= state.highest:
        return tuple((at if low < at < high else low, high) for low, high in state.gaps)
    if event.after_gap:
        return (*state.gaps, (round(state.highest * 1000), at))[-_MOST_GAPS:]
    return state.gaps


def is_removed(state: Timetable) -> bool:
    return state.phase == "removed"


def the_next_slot_was_never_reached(state: Timetable) -> bool:
    return state.due is None or not _is_spent(state, state.due)


def only_a_declared_schedule_has_a_next_slot(state: Timetable) -> bool:
    return (state.due is not None) == (state.phase in ("waiting", "sending"))


INVARIANTS = (the_next_slot_was_never_reached, only_a_declared_schedule_has_a_next_slot)
