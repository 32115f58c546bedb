"""The explorer and the checker, on a schedule and its target."""

from datetime import timedelta

import pytest

from durafold import Command, Event, Machine, Refused, Send, State
from durafold.schedules import Cron, Declare, Remove, Schedule
from durafold.testing import Counterexample, Model, explore, simulate


class Mark(State):
    slot: float = 0.0
    is_repeated: bool = False


class Put(Command):
    slot: float


class WasPut(Event):
    slot: float


def decide(state, command: Put, ctx):
    assert ctx.now >= command.slot, "early"
    if command.slot % 3600:
        raise Refused("odd")
    return [WasPut(command.slot)]


def evolve(state, event: WasPut):
    return Mark(event.slot, event.slot <= state.slot)


mark = Machine("mark", Mark, decide, evolve, invariants=[lambda it: not it.is_repeated])
hourly = Schedule("hourly", lambda slot: Send(mark, "a", Put(slot.at.timestamp())))
COMMANDS = [
    Declare(Cron("@hourly")),
    Declare(Cron("*/30 * * * *"), missed="all", within=timedelta(hours=2)),
    Remove(),
]


def model(schedule, commands=COMMANDS):
    def nothing_is_undelivered(scene):
        return scene.state(schedule, "a").phase != "sending"

    sends = [Send(schedule, "a", it) for it in commands]
    return Model([schedule, mark], commands=sends, settled=nothing_is_undelivered)


@pytest.mark.thorough
def test_no_order_of_commands_and_crashes_sends_a_slot_twice_or_early():
    assert explore(model(hourly, [COMMANDS[0], Remove()])).complete
    assert explore(model(hourly), depth=9).states > 100


@pytest.mark.thorough
def test_no_fault_of_engines_or_disks_does():
    simulate(model(hourly), histories=10)


def test_the_explorer_would_notice(tmp_path):
    careless = Schedule(
        "careless", lambda slot: Send(mark, "a", Put(slot.at.timestamp() // 7200 * 7200))
    )
    with pytest.raises(Counterexample, match="is_repeated=True"):
        explore(model(careless, COMMANDS[:1]), save_to=tmp_path)
