"""An effect is recognised for what it is, from one commit to the next and after a restart."""

import dataclasses
import math
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import pytest

from durafold import DefinitionError, Effect, Event, Machine, State, Timer, UnstorableEvent
from durafold.blocking import open_engine
from tests.support.values import LISBON, Put, define

FIRST = datetime(2027, 10, 31, 1, 30, tzinfo=LISBON)
SECOND = FIRST.replace(fold=1)


class Diary(State):
    times: tuple[datetime, ...] = ()


class Planned(Event):
    times: tuple[datetime, ...]


class Remind(Effect):
    at: datetime


def decide(state, command: Put, ctx):
    return [Planned(command.value)]


def evolve(state, event: Planned):
    return Diary(event.times)


def reminders(state) -> list[Remind]:
    return [Remind(it) for it in state.times]


diary = Machine("diary", Diary, decide, evolve, reminders)


def keys(engine):
    return {it.data["at"]: it.idempotency_key for it in engine.pending_effects()}


def test_effects_in_the_two_passes_of_a_repeated_hour_are_two_effects(tmp_path):
    with open_engine(tmp_path, [diary]) as engine:
        engine.send(diary, "k", Put((FIRST,)))
        first = keys(engine)
        engine.send(diary, "k", Put((FIRST, SECOND)))
        both = keys(engine)
        engine.compact()
    assert both.keys() == {"2027-10-31T01:30:00+01:00", "2027-10-31T01:30:00Z"}
    assert len(set(both.values())) == 2 and first.items() < both.items()
    with open_engine(tmp_path, [diary]) as engine:
        engine.send(diary, "k", Put((SECOND,)))
        assert keys(engine).items() == both.items() - first.items()


def test_a_handler_gets_the_zone_and_the_same_key_after_compaction(tmp_path):
    with open_engine(tmp_path, [diary]) as engine:
        engine.send(diary, "k", Put((SECOND,)))
        (key,) = keys(engine).values()
        engine.compact()
    seen = []

    def remind(effect: Remind, attempt):
        seen.append((repr(effect.at), attempt.idempotency_key))
        return Put(())

    with open_engine(tmp_path, [diary], handlers=[remind]) as engine:
        engine.wait(diary, "k", lambda state: not state.times)
    assert seen == [(repr(SECOND), key)]


def test_a_timer_worked_out_from_a_zone_is_the_same_after_compaction(tmp_path):
    def a_season_on(state) -> list[Timer]:
        return [Timer((it + timedelta(days=200)).timestamp(), Put(())) for it in state.times]

    machine = Machine("diary", Diary, decide, evolve, a_season_on)
    with open_engine(tmp_path, [machine]) as engine:
        engine.send(machine, "k", Put((SECOND,)))
        before = keys(engine)
        engine.compact()
    with open_engine(tmp_path, [machine]) as engine:
        engine.send(machine, "k", Put(engine.state(machine, "k").times))
        assert keys(engine) == before
    assert list(before) == [datetime(2028, 5, 18, 1, 30, tzinfo=LISBON).timestamp()]


def owing(kind, value):
    report = define(Effect, "Report", [("value", kind)])

    def pending(state) -> list[report]:
        return [report(value)] if state.times else []

    return Machine("diary", Diary, decide, evolve, pending)


def test_an_effect_with_a_part_that_equals_only_itself_is_refused():
    part = dataclasses.make_dataclass("Part", [], frozen=True, eq=False)
    with pytest.raises(DefinitionError, match=r"Part is not equal .* remove eq=False"):
        owing(part, part())


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (float, math.nan, "Report.value holds nan"),
        (tuple[Any, ...], (None, Decimal("NaN")), r"Report.value\[1\] holds nan"),
    ],
)
def test_an_effect_with_a_nan_is_refused_at_the_send(tmp_path, kind, value, said):
    machine = owing(kind, value)
    with open_engine(tmp_path, [machine]) as engine:
        with pytest.raises(UnstorableEvent, match=said):
            engine.send(machine, "k", Put((FIRST,)))
        assert engine.version(machine, "k") == 0
