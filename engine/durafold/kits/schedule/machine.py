"""Joins the rules of a schedule to what an application sends at each slot."""

import inspect
from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import msgspec

from durafold import Context, DefinitionError, Machine, Send, Tell, Timer
from durafold.kits.schedule import model
from durafold.kits.schedule.declaration import Declare
from durafold.kits.schedule.model import Commands, Confirm, Events, Reach, Timetable
from durafold.toolkit import check_function


class Slot(msgspec.Struct, frozen=True):
    """One time of one schedule."""

    schedule: str
    """The key under which the schedule was declared."""
    at: datetime
    """When it was due, in the schedule's zone, however late it is sent."""
    key: str
    """A key that no other slot has, such as "reports:daily:2027-01-16T02:00:00Z"."""


class Schedule(Machine[Timetable, Commands, Events]):
    """A machine that sends `action(slot)` at each slot, exactly once. It needs no handler.

    Each of its instances is one schedule, which `Declare` sets and `Remove` ends. `action` must be
    pure, since it is called any number of times for a slot.
    """

    def __init__(self, name: str, action: Callable[[Slot], Send]) -> None:
        check_function(f"the action of schedule {name!r}", action, "slot")
        if inspect.iscoroutinefunction(action):
            raise DefinitionError(
                f"the action of schedule {name!r} must be pure, not async: have it start a flow"
            )

        def decide(state: Timetable, command: Commands, ctx: Context) -> list[Events]:
            if isinstance(command, Declare):  # A faulty action fails now, and not in the night.
                first = command.cron.next(ctx.now).timestamp()
                _tell(action, _slot(name, ctx.key, first, command.cron.zone))
            return model.decide(state, command, ctx)

        def pending(state: Timetable) -> list[Timer | Tell]:
            if state.phase == "sending" and state.last is not None:
                return [_tell(action, _slot(name, state.key, state.last, state.zone))]
            if state.due is None:
                return []
            return [Timer(state.due, Reach(state.due), wall_clock=True)]

        super().__init__(
            name,
            Timetable,
            decide,
            model.evolve,
            pending,
            invariants=model.INVARIANTS,
            index=("phase", "due"),
            final=model.is_removed,
        )


def _slot(machine: str, key: str, at: float, zone: str) -> Slot:
    own_key = f"{machine}:{key}:{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return Slot(key, datetime.fromtimestamp(at, ZoneInfo(zone)), own_key)


def _tell(action: Callable[[Slot], Send], slot: Slot) -> Tell:
    send, at = action(slot), slot.at.timestamp()
    if not isinstance(send, Send):
        raise TypeError(
            f"its action must return a Send(machine, key, command), not {type(send).__name__}"
        )
    if send.expected_version is not None:
        raise TypeError("its action's Send can't have an expected_version")
    return Tell(
        send.machine, send.key, send.command, Confirm(at), lambda error: Confirm(at, error.code)
    )
