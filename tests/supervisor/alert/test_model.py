"""The alert machine, with a receiver that loses messages and replies."""

from typing import NamedTuple

import pytest

from durafold import AttemptFailed, Timer, replace
from durafold.supervisor.alert import model, reactions
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.model import alert
from durafold.testing import Counterexample, Model, Outcome, World, explore, given, simulate


def trouble(name, calm=0.0):
    return v.Trouble(name, f"{name} is ill", "process", name, calm)


class Pager(NamedTuple):
    turns: int
    """How often something may still fall ill or get well."""
    ill: frozenset = frozenset()
    ever_ill: frozenset = frozenset()
    ever_told: frozenset = frozenset()
    ringing: frozenset = frozenset()
    """The names and ids of the incidents that the receiver believes to be open."""
    seen: frozenset = frozenset()
    """The ids by which it drops a repeat."""


def look(scene):
    state, ill = scene.state(alert, "ops"), sorted(scene.world.ill)
    found = reactions.Findings([trouble(it, calm=10.0) for it in ill], lambda it: "is well")
    return reactions.report(state, "task", found)


def await_change(effect: v.AwaitChange, attempt, scene):
    if news := look(scene):
        yield Outcome(news)


def deliver(effect: v.Deliver, attempt, scene):
    yield Outcome(AttemptFailed("503"), fault=True)
    pager, outbox = scene.world, scene.state(alert, "ops").outbox
    [message] = [it for it in outbox if it.id == effect.message]
    if message.id not in pager.seen:
        told = {(it.name, it.id) for it in message.incidents}
        if message.status == "firing":
            assert not dict(told).keys() & dict(pager.ringing), "an alert was repeated"
        else:
            assert told <= pager.ringing, "a recovery came without its alert"
        pager = pager._replace(
            ringing=pager.ringing ^ told,
            ever_told=pager.ever_told | set(dict(told)),
            seen=frozenset(pager.seen & {it.id for it in outbox} | {message.id}),
        )
    yield Outcome(v.NoteDelivered(message.id), pager)


def paging(names, turns):
    def fall_ill_or_get_well(scene):
        pager = scene.world
        # What is in trouble is seen at least once, as a state that lasts is.
        if pager.turns and scene.state(alert, "ops").on and not look(scene):
            for name in names:
                ill = pager.ill ^ {name}
                turned = pager._replace(turns=pager.turns - 1, ill=ill)
                yield Outcome(world=turned._replace(ever_ill=pager.ever_ill | ill))

    def the_receiver_knows_it_all(scene):
        pager = scene.world
        is_quiet = all(
            isinstance(it, v.AwaitChange) for it in alert.pending(scene.state(alert, "ops"))
        )
        knows = dict(pager.ringing).keys() == pager.ill and pager.ever_told == pager.ever_ill
        return is_quiet and knows

    return Model(
        [alert],
        World(Pager(turns), [await_change, deliver], [fall_ill_or_get_well]),
        keys=["ops"],
        commands=[v.Configure(("task",)), v.Flush()],
        settled=the_receiver_knows_it_all,
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("names", "turns"), [("a", 4), ("ab", 2)])
def test_each_trouble_is_told_once_and_then_its_recovery_whatever_is_lost(names, turns):
    assert explore(paging(names, turns), commands=2, faults=1, pauses=0).complete


@pytest.mark.thorough
def test_that_holds_on_the_real_engine_through_crashes():
    simulate(paging("abc", 10), histories=4, steps=60)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_that_holds_in_longer_histories():
    explore(paging("ab", 3), commands=2, faults=1, pauses=0)
    simulate(paging("abc", 20), histories=40, steps=120)


@pytest.mark.thorough
def test_the_model_check_would_find_a_recovery_that_overtakes_its_alert(monkeypatch, tmp_path):
    batches = model._batches
    monkeypatch.setattr(model, "_batches", lambda state: batches(replace(state, outbox=())))
    careless = type(alert)("alert", v.Alert, model.decide, model.evolve, model.pending)
    monkeypatch.setitem(globals(), "alert", careless)
    with pytest.raises(Counterexample, match="a recovery came without its alert"):
        explore(paging("a", 2), commands=1, faults=0, pauses=0, save_to=tmp_path)


class Clock:
    """Plays reports at given times, with the timers between them."""

    def __init__(self, is_receiving=True):
        self.scenario = given(alert, v.AlertConfigured(("task",)))
        self.state, self.sent, self.is_receiving = self.scenario.state, [], is_receiving

    def send(self, command, now):
        self.scenario = self.scenario.when(command, now=now)
        self.state = self.scenario.state
        for message in self.state.outbox[:1] if self.is_receiving else ():
            self.sent.append((now, message.status, len(message.incidents)))
            self.send(v.NoteDelivered(message.id), now)

    def run_until(self, now):
        while due := [
            it for it in alert.pending(self.state) if isinstance(it, Timer) and it.at <= now
        ]:
            self.send(due[0].command, due[0].at)

    def ill(self, now, *names):
        self.run_until(now)
        self.send(v.Report("task", seen=tuple(map(trouble, names))), now)

    def well(self, now, *names):
        self.run_until(now)
        self.send(v.Report("task", eased=tuple(v.Relief(it, "is well") for it in names)), now)


def test_what_fails_within_a_second_shares_one_alert_and_one_recovery():
    clock, names = Clock(), [f"host{number}" for number in range(40)]
    for number, name in enumerate(names):
        clock.ill(100 + number / 50, name)
    clock.well(200, *names)
    clock.run_until(1000)
    assert clock.sent == [(101, "firing", 40), (201, "resolved", 40)]


def test_a_storm_that_goes_on_is_told_ever_more_slowly_and_nothing_is_left_out():
    clock = Clock()
    for number in range(50):
        clock.ill(100 + 2 * number, f"host{number}")
    clock.run_until(1000)
    assert [at for at, _, _ in clock.sent] == [101, 106, 121, 151, 181, 211]
    assert sum(count for _, _, count in clock.sent) == 50


def test_what_flaps_for_hours_is_told_three_times_and_recovers_once_it_is_calm():
    clock = Clock()
    for start in range(100, 10_000, 120):
        clock.ill(start, "web")
        clock.well(start + 60, "web")
    assert [status for _, status, _ in clock.sent] == ["firing", "resolved"] * 2 + ["firing"]
    clock.run_until(11_000)
    assert clock.sent[5:] == [(start + 60 + 300 + 1, "resolved", 1)]
    clock.ill(20_000, "web")
    clock.well(20_010, "web")
    clock.run_until(20_011)
    assert clock.sent[6:] == [(20_001, "firing", 1), (20_011, "resolved", 1)]


def test_while_the_receiver_is_down_the_outbox_is_bounded_and_the_rest_gathers():
    clock = Clock(is_receiving=False)
    for number in range(20):
        clock.ill(100 * (number + 1), f"host{number}")
    clock.run_until(3000)
    assert len(clock.state.outbox) == model.MOST_MESSAGES
    clock.is_receiving = True
    clock.send(v.Advance(), 3000)
    assert [count for _, _, count in clock.sent] == [1] * 8 + [12]


def test_a_clock_that_was_set_back_holds_up_no_alert():
    clock = Clock()
    clock.ill(90_000, "a")
    clock.run_until(90_001)
    clock.ill(100, "b")
    assert clock.sent[1:] == [(100, "firing", 1)]
