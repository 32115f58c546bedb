"""Schedules on an engine whose wall clock the test sets."""

import contextlib
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import trio

from durafold import DefinitionError, MachineFault, Refused, Send, UsageError
from durafold.schedules import Cron, Declare, Remove, Schedule
from durafold.testing import given
from durafold.testing.disk import Drive, SimulatedDisk
from tests.kits.schedule.jobs import MACHINES, Note, Shut, jobs, journal
from tests.support.hosts import EPOCH, VirtualHost, simulated

HOUR, DAY = 3600, 86_400
HOURLY = Declare(Cron("@hourly"))  # EPOCH is on the hour.


class Site:
    def __init__(self):
        self.drive, self.hours = Drive(), 0

    @contextlib.asynccontextmanager
    async def open(self, hours=None, machines=MACHINES):
        self.host = VirtualHost(SimulatedDisk(self.drive))
        self.set(self.hours if hours is None else hours)
        async with simulated(self.drive, machines, host=self.host) as self.engine:
            yield self.engine

    def set(self, hours):
        self.hours, self.host.offset = hours, hours * HOUR - trio.current_time()

    async def at(self, *hours):
        """Sets the clock to each of these hours after EPOCH. Gives all the slots sent so far."""
        for it in hours:
            self.set(it)
            await trio.sleep(1)
        return [(it - EPOCH) / HOUR for it in self.engine.state(journal, "k").slots]


@pytest.fixture
def site():
    return Site()


async def test_each_slot_is_sent_when_it_comes_and_not_before(autojump_clock, site):
    async with site.open() as engine:
        await engine.send(jobs, "k", HOURLY)
        assert await site.at(1 - 1.1 / HOUR) == []
        await trio.sleep(0.2)
        assert await site.at() == [1]
        assert await site.at(2, 2.5, 3) == [1, 2, 3]


async def test_a_slot_has_its_zone_and_a_key_of_its_own(autojump_clock, site):
    slots = {}

    def action(slot):
        slots[slot.key] = (slot.schedule, slot.at.isoformat())
        return Send(journal, slot.key, Note(slot.at))

    nightly = Schedule("nightly", action)
    async with site.open(machines=[nightly, journal]) as engine:
        await engine.send(nightly, "de", Declare(Cron("0 3 * * *", "Europe/Berlin")))
        await site.at(20)
        assert list(engine.states(journal)) == [key := "nightly:de:2027-01-16T02:00:00Z"]
    assert slots[key] == ("de", "2027-01-16T03:00:00+01:00")


async def test_declaring_again_writes_nothing_and_loses_no_overdue_slot(autojump_clock, site):
    for hours in (0, 0.5, 1.5):
        async with site.open(hours) as engine:
            assert bool((await engine.send(jobs, "k", HOURLY)).events) == (hours == 0)
            assert await site.at(hours) == [1] * (hours > 1)


@pytest.mark.parametrize("cause", ["an outage", "a suspend"])
@pytest.mark.parametrize(
    ("rule", "sent"),
    [
        ({}, [5]),
        ({"missed": "all"}, [1, 2, 3, 4, 5]),
        ({"missed": "all", "within": timedelta(hours=2)}, [4, 5]),
        ({"within": timedelta(hours=1)}, [5]),
        ({"within": timedelta(minutes=1)}, []),
    ],
)
async def test_missed_slots_go_by_the_declared_rule(autojump_clock, site, cause, rule, sent):
    async with site.open() as engine:
        await engine.send(jobs, "k", Declare(HOURLY.cron, **rule))
        if cause == "a suspend":
            await site.at(5.5)
    async with site.open(5.5):
        assert await site.at(5.5) == sent
        assert await site.at(6) == [*sent, 6]


async def test_ten_years_of_missed_seconds_take_three_events(autojump_clock, site):
    async with site.open() as engine:
        await engine.send(jobs, "k", Declare(Cron("* * * * * *")))
    async with site.open(87_600.0001) as engine:
        await engine.wait(journal, "k", lambda it: it.slots)
        assert (await site.at(), engine.version(jobs, "k")) == ([87_600], 1 + 3)


async def test_a_change_takes_effect_from_now_on(autojump_clock, site):
    async with site.open() as engine:
        await engine.send(jobs, "k", HOURLY)
        await site.at(1, 1.75)
        await engine.send(jobs, "k", Declare(Cron("30 * * * *")))
        assert await site.at(2, 2.5) == [1, 2.5]


def test_a_change_first_reaches_an_overdue_slot_of_the_old_expression():
    later = given(jobs).when(HOURLY, now=EPOCH).when(Declare(Cron("@daily")), now=EPOCH + 2 * HOUR)
    assert (later.state.phase, later.state.last) == ("sending", EPOCH + 2 * HOUR)


def test_a_change_of_the_rule_alone_keeps_what_is_overdue():
    every = Declare(HOURLY.cron, missed="all")
    later = given(jobs).when(HOURLY, now=EPOCH).when(every, now=EPOCH + 5 * HOUR)
    assert (later.state.missed, later.state.due) == ("all", EPOCH + HOUR)


async def test_a_removed_schedule_sends_nothing_and_owes_nothing_when_declared_again(
    autojump_clock, site
):
    async with site.open() as engine:
        await engine.send(jobs, "k", HOURLY)
        for events in (1, 0):
            assert len((await engine.send(jobs, "k", Remove())).events) == events
        assert await site.at(3.5) == []
        assert (await engine.find(jobs, where={"phase": "removed"}, count=True)).count == 1
        await engine.send(jobs, "k", Declare(HOURLY.cron, missed="all"))
        assert await site.at(4) == [4]


async def test_a_refusal_is_noted_by_its_code_and_the_schedule_goes_on(autojump_clock, site):
    async with site.open() as engine:
        await engine.send_all([Send(jobs, "k", HOURLY), Send(journal, "k", Shut())])
        await site.at(1, 2)
        state = engine.state(jobs, "k")
    assert (state.phase, state.refusal, state.last) == ("waiting", "shut", EPOCH + 2 * HOUR)


async def test_a_slot_waits_for_a_process_that_has_its_target(autojump_clock, site):
    async with site.open(machines=[jobs]) as engine:
        await engine.send(jobs, "k", HOURLY)
        site.set(1)
        await engine.wait(jobs, "k", lambda it: it.phase == "sending")
    async with site.open(3.5):
        assert await site.at(3.5) == [1, 3]


async def test_a_clock_that_is_set_back_brings_no_slot_early_or_again(autojump_clock, site):
    async with site.open() as engine:
        await engine.send(jobs, "k", HOURLY)
        assert await site.at(1, 2, 3 - 5 / HOUR, 0.5) == [1, 2]
        await trio.sleep(10)
        for command in (HOURLY, Remove(), Declare(Cron("0 0-23 * * *"))):
            await engine.send(jobs, "k", command)
        assert await site.at(1, 2) == [1, 2]
        assert await site.at(3) == [1, 2, 3]


@pytest.mark.parametrize("from_the_start", [False, True])
async def test_declaring_again_brings_it_back_from_a_clock_that_was_ahead(
    autojump_clock, site, from_the_start
):
    async with site.open(999.5 if from_the_start else 0) as engine:
        await engine.send(jobs, "k", HOURLY)
        await site.at(1000, 1001, 2.5)
        await engine.send(jobs, "k", HOURLY)
        assert await site.at(3, 4, 999, 1000, 1001, 1002) == [1000, 1001, 3, 4, 999, 1002]


@pytest.mark.parametrize("seed", range(5))
def test_no_slot_is_reached_twice_or_early_and_the_state_stays_small(seed):
    rng, scenario, now, reached = random.Random(seed), given(jobs), EPOCH, []
    crons = [Cron("@hourly"), Cron("*/20 * * * *", "Asia/Kolkata")]
    for _ in range(300):
        now += rng.choice([600, HOUR, HOUR, 5 * HOUR, -4 * HOUR])
        if rng.random() < 0.3:
            command = Declare(rng.choice(crons), rng.choice(["latest", "all"]))
            scenario = scenario.when(rng.choice([command] * 4 + [Remove()]), now=now)
        elif scenario.state.phase == "waiting":
            scenario = scenario.when(jobs.pending(scenario.state)[0].command, now=now)
        if scenario.state.phase == "sending":
            (tell,) = jobs.pending(scenario.state)
            reached.append(tell.command.at.astimezone(UTC))
            assert reached[-1] <= datetime.fromtimestamp(now, UTC)
            scenario = scenario.when(tell.then, now=now)
        assert len(msgspec.json.encode(scenario.state)) < 400
    assert len(set(reached)) == len(reached) > 20


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda slot: Note(slot.at), "must return a Send"),
        (lambda slot: Send(journal, "k", Remove()), "does not take"),
        (lambda slot: Send(journal, "k", Shut(), 3), "expected_version"),
        (lambda slot: slot.when, "no attribute 'when'"),
    ],
)
async def test_a_faulty_action_fails_the_declaration(autojump_clock, site, action, words):
    faulty = Schedule("faulty", action)
    async with site.open(machines=[faulty]) as engine:
        with pytest.raises(MachineFault, match=words):
            await engine.send(faulty, "k", HOURLY)


@pytest.mark.parametrize("action", [None, lambda: None, trio.sleep])
def test_an_action_must_be_a_plain_function_of_a_slot(action):
    with pytest.raises(DefinitionError, match="the action of schedule 'faulty'"):
        Schedule("faulty", action)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"cron": "@daily"}, "takes a Cron"),
        ({"missed": "skip"}, "set within="),
        ({"within": 60}, "takes a timedelta"),
        ({"within": timedelta()}, "a second or more"),
    ],
)
def test_a_bad_declaration_is_refused_where_it_is_made(wrong, words):
    with pytest.raises(UsageError, match=words):
        Declare(**{"cron": HOURLY.cron, **wrong})


async def test_a_key_must_leave_room_for_the_key_of_a_slot(autojump_clock, site):
    async with site.open() as engine:
        with pytest.raises(Refused, match="the limit is 900"):
            await engine.send(jobs, "k" * 901, HOURLY)


def test_durafold_does_without_cronsim_and_schedules_without_trio():
    code = (
        "import sys, durafold; assert 'cronsim' not in sys.modules\n"
        "import durafold.schedules; assert 'trio' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
