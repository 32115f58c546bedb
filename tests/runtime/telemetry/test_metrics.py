"""The metrics, as the real SDK collects them."""

import enum
import time

import pytest

from durafold import (
    Attempt,
    AttemptFailed,
    Handler,
    LimitExceeded,
    Machine,
    Range,
    Retry,
    Send,
    State,
    UsageError,
)
from durafold.blocking import open_engine
from durafold.runtime.telemetry import census
from durafold.telemetry import count_by
from tests.runtime.telemetry.jobs import Begin, Changed, Finish, Work, is_done, job, new_machine
from tests.support.postgres import place, relay
from tests.support.programs import eventually

__all__ = ["place", "relay"]

PENDING, OLDEST = "durafold.effects.pending", "durafold.effects.oldest_age"
HOUR = 3600


@pytest.fixture
def pass_time(monkeypatch):
    now = [time.time_ns()]
    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds * 10**9)


def above_zero(points):
    return {key: round(value) for key, value in points.items() if value}


def test_sends_and_attempts_are_timed_by_outcome(sdk, tmp_path):
    def slow(effect: Work, attempt: Attempt):
        time.sleep(0.01)
        if attempt.number == 1:
            raise OSError
        return Finish()

    with open_engine(tmp_path, [job], handlers=[Handler(slow, retry=Retry(delay=0))]) as engine:
        engine.send(job, "a", Begin())
        engine.wait(job, "a", is_done, timeout=60)
    attempts = sdk.points("durafold.attempt.duration", "machine", "effect", "outcome", "key")
    assert attempts.keys() == {("job", "Work", it, None) for it in ("failed", "succeeded")}
    assert all(it.count == 1 and it.sum >= 0.01 for it in attempts.values())
    assert sdk.points("durafold.send.duration", "command", "outcome")["Begin", "succeeded"].count


def test_the_oldest_effect_is_as_old_as_it_has_been_due(sdk, location, pass_time):
    now = time.time_ns() / 1e9
    with open_engine(location, [job]) as watcher, open_engine(location, [job]) as engine:
        engine.send(job, "old", Begin())
        engine.send(job, "late", Begin(alarm=now + 2 * HOUR))
        engine.send(job, "far", Begin(alarm=now + 100 * HOUR))
        pass_time(HOUR)
        watcher.send(job, "new", Begin())
        pass_time(2 * HOUR)
        assert above_zero(sdk.gauge(OLDEST, "effect", "status")) == {
            ("Work", "due"): 3 * HOUR,
            ("Timer", "due"): HOUR,
        }
        assert above_zero(sdk.gauge(PENDING, "effect", "status", "log")) == {
            ("Work", "due", engine.log_id): 2,
            ("Timer", "due", engine.log_id): 1,
            ("Timer", "scheduled", engine.log_id): 1,
        }
        engine.send_all([Send(job, it, Finish()) for it in ("old", "new")])
        assert sdk.gauge(OLDEST, "effect", "status")["Work", "due"] == 0
    assert sdk.gauge(PENDING) == {}


def test_failing_and_parked_effects_go_on_ageing(sdk, tmp_path, pass_time):
    def fail(effect: Work, attempt: Attempt):
        raise AttemptFailed("no", park=attempt.key == "parked", retry_after=10 * HOUR)

    with open_engine(tmp_path, [job], handlers=[fail]) as engine:
        for key in ("parked", "retrying"):
            engine.send(job, key, Begin())
        eventually(lambda: all(it.failures for it in engine.pending_effects()))
        pass_time(HOUR)
        assert above_zero(sdk.gauge(OLDEST, "status", "effect")) == {
            ("parked", "Work"): HOUR,
            ("retrying", "Work"): HOUR,
        }


@pytest.mark.thorough
def test_the_gauges_are_left_out_while_the_server_is_away(sdk, place, relay):
    with open_engine(place.at(relay), [job]) as engine:
        engine.send(job, "a", Begin())
        relay.refuse()
        relay.cut()
        assert sdk.gauge(PENDING) == sdk.gauge(PENDING) == {}
        relay.heal()
        eventually(lambda: sdk.gauge(PENDING, "effect", "status").get(("Work", "due")) == 1)


def test_many_effects_are_read_over_several_collections(sdk, location, monkeypatch):
    monkeypatch.setattr(census, "MOST_EFFECTS", 500)
    with open_engine(location, [job]) as engine:
        engine.send_all([Send(job, f"k{n}", Begin()) for n in range(1200)])
    with open_engine(location, [job], cache_bytes=64 << 10) as engine:
        engine.send(job, "k0", Finish())
        seen = [sdk.gauge(PENDING, "effect", "status").get(("Work", "due")) for _ in range(4)]
    assert seen == [None, None, 1199, 1199]


def test_instances_are_counted_by_the_values_that_their_types_declare(sdk, location):
    with open_engine(location, [job]) as engine:
        engine.send(job, "a", Begin(1, "ann@example.com", size="small"))
        engine.send(job, "b", Begin(0, size="small"))
        engine.send(job, "c", Begin(0))
        assert sdk.gauge("durafold.instances", "field", "value") == {
            ("size", "small"): 2,
            ("size", "large"): 0,
            ("size", "none"): 1,
            ("is_busy", "true"): 1,
            ("is_busy", "false"): 2,
        }


def test_an_enum_is_counted_unless_it_has_many_members(sdk, tmp_path):
    colour = enum.Enum("Colour", {"RED": "red"})
    country = enum.Enum("Country", [f"c{n}" for n in range(33)])

    class Flag(State):
        paint: colour = colour.RED
        of: country = country.c0

    def decide(state, command: Finish, ctx):
        return []

    def evolve(state, event: Changed):
        return state

    with open_engine(tmp_path, [Machine("flag", Flag, decide, evolve, index=("paint", "of"))]):
        assert sdk.gauge("durafold.instances", "field", "value") == {("paint", "red"): 0}


def test_count_by_chooses_the_values(sdk, tmp_path):
    machine = new_machine()
    count_by(machine, "note", ["urgent"])
    count_by(machine, "size", [])
    count_by(machine, "is_busy", [True])
    with open_engine(tmp_path, [machine]) as engine:
        engine.send_all([Send(machine, it, Begin(note=it)) for it in ("urgent", "other")])
        counts = sdk.gauge("durafold.instances", "field", "value")
    assert counts == {("note", "urgent"): 1, ("is_busy", "true"): 2}


@pytest.mark.parametrize(
    ("machine", "field", "values", "problem"),
    [
        ("job", "note", ["a"], "takes a durafold.Machine"),
        (job, "rounds", [1], "not indexed"),
        (job, "note", "urgent", "a list of values"),
        (job, "note", [1], "can't be compared"),
        (job, "note", [Range(above="a")], "single values"),
        (job, "note", [str(n) for n in range(33)], "at most 32"),
    ],
)
def test_count_by_refuses_what_it_could_not_count(machine, field, values, problem):
    with pytest.raises((UsageError, LimitExceeded), match=problem):
        count_by(machine, field, values)


def test_many_instances_are_counted_less_often(sdk, tmp_path, monkeypatch, pass_time):
    def busy():
        return sdk.gauge("durafold.instances", "value")["true",]

    monkeypatch.setattr(census, "FEW_INSTANCES", 1)
    with open_engine(tmp_path, [job]) as engine:
        engine.send(job, "a", Begin())
        assert busy() == 1
        engine.send(job, "b", Begin())
        assert busy() == 1
        pass_time(1)
        assert busy() == 2
