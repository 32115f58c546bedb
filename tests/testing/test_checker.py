import logging
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from hypothesis import strategies as st

from durafold import DefinitionError, Handler, Retry, Send, Timer, UsageError
from durafold.testing import (
    Counterexample,
    Model,
    Outcome,
    World,
    check,
    explore,
    made_up,
    simulate,
)
from durafold.testing.scripts import perform, shorten
from durafold.testing.simulation import run_simulation
from durafold.testing.wishes import Wishes
from fixtures.examples.volume import Request, volume
from tests.model import engine_workload as w
from tests.testing.examples import Cell, Do, Go, Say, careful, careless, cell, doing, table

pytestmark = pytest.mark.thorough

SEND = ("send", (0, 0, 0))
RUN = ("run_effect", (0,))
SECOND_ENGINE = ("start_second_engine", (0, 0, 0))


@pytest.fixture
def failure(tmp_path):
    def run(how, model, **options):
        with pytest.raises(Counterexample) as raised:
            how(model, save_to=tmp_path, **options)
        return raised.value

    return run


def played(model, *script):
    """The story, the events and the world of a history that passes."""

    async def drive(sim):
        await perform(Wishes(model), list(script), 100, sim)
        return [step.text for step in sim.steps], sim.witness.entries, sim.world

    return run_simulation(model, drive)


@pytest.mark.parametrize("how", [check, simulate])
def test_a_failure_is_shrunk_to_the_steps_that_matter(failure, how):
    steps = failure(how, careless(), steps=12).steps
    assert sum(step.startswith("send") for step in steps) == 1
    assert len(steps) <= 7 and "uncertain) returns Confirm" in steps[-1]


@pytest.mark.parametrize("how", [check, simulate])
def test_a_seed_gives_the_same_histories_and_leaves_nothing_behind(how, caplog):
    threads, model = set(threading.enumerate()), w.jobs()
    filters = list(logging.getLogger("durafold").filters)
    first, again, other = (how(model, histories=5, seed=seed) for seed in (1, 1, 20))
    assert first == again != other
    assert set(threading.enumerate()) <= threads  # Idle ones of earlier tests may have ended.
    assert not caplog.records and logging.getLogger("durafold").filters == filters


def test_a_seeded_failure_says_how_to_see_it_again(failure):
    found = failure(simulate, careless(), seed=5)
    again = found.__notes__[0].partition("To see it again: ")[2]
    call = eval(f"lambda model, save_to: {again[:-1]}, save_to=save_to)")
    assert failure(call, careless()).steps == found.steps


def test_hypothesis_makes_up_field_values_beyond_the_samples(failure):
    def small(scene):
        return abs(scene.state(volume, "a").size) < 1000

    model = Model([volume], careful().world, invariants=[small])
    assert failure(check, model, steps=3).steps[-1] == "send Request(size=1000) to volume 'a'"


def test_a_made_up_value_that_does_not_matter_gives_way_to_a_sample():
    model = Model([volume], careful().world, invariants=[lambda scene: not scene.states(volume)])
    script = [("send", ((Send(volume, "a", Request(7919)),), 0, 0))]
    with pytest.raises(Counterexample) as raised:
        played(model, *script)
    found = shorten(model, Wishes(model), script, 100, raised.value)
    assert found.steps[-1] == "send Request(size=1) to volume 'a'"


def test_hypothesis_shrinks_only_for_so_long(failure, monkeypatch):
    def small(scene):
        return abs(scene.state(volume, "a").size) < 1000

    runs, run = [], made_up.failure_of
    monkeypatch.setattr(made_up, "failure_of", lambda *it: runs.append(it) or run(*it))
    monkeypatch.setattr(made_up, "_MOST_SIMPLIFYING_RUNS", 3)
    found = failure(check, Model([volume], careful().world, invariants=[small]), steps=3)
    assert len(runs) == 3 and len(found.steps) == 2


def test_check_reaches_a_fault_that_lies_a_dozen_commits_deep(failure):
    def step(state, word, ctx):
        if word == "go" and state.phase:
            return None
        return Cell("busy" if state.number < 11 else "over", state.number + 1)

    def finish(effect: Do, attempt, scene):
        yield Outcome(Say("done"))

    machine = cell(step, lambda it: [Do(str(it.number))] if it.phase == "busy" else [])
    model = Model(
        [machine],
        World(0, [finish]),
        commands=[Go()],
        invariants=[lambda scene: scene.state(machine, "a").phase != "over"],
        settled=lambda scene: True,  # Or the end of every history would lead there.
    )
    found = failure(check, model, histories=20)
    assert "Cell(phase='over', number=12" in str(found)


def alarm(seconds):
    return cell(
        lambda state, word, ctx: Cell("set", at=ctx.now + seconds) if word == "go" else Cell(),
        lambda state: [Timer(state.at, Say("ring"))],
    )


@pytest.mark.parametrize(("seconds", "events"), [(86400 * 365, 2), (5e16, 1)])
def test_a_timer_fires_unless_it_is_further_off_than_the_clock_can_go(seconds, events):
    def never(effect: Do, attempt, scene):
        return []

    model = Model([alarm(seconds)], World(0, [never]), commands=[Go()])
    _, entries, _ = played(model, SEND, ("advance_time", (0,)))
    assert len(entries) == events


def test_a_timer_that_stays_unfired_for_want_of_a_handler_is_explained():
    with pytest.raises(Counterexample, match="no handler for Do, so no engine runs the effects or"):
        played(Model([alarm(5)], commands=[Go()]), SEND)


def test_a_strategy_of_ones_own_replaces_the_commands(failure):
    model = Model([volume], careful().world, invariants=[lambda scene: not scene.states(volume)])
    found = failure(check, model, steps=3, commands=st.just(Send(volume, "mine", Request(77))))
    assert found.steps[-1] == "send Request(size=77) to volume 'mine'"


def test_a_crash_at_each_io_call_of_a_commit_leaves_all_of_it_or_nothing():
    model, worlds, calls = careful(commands=[Request(1)]), set(), set()
    for count in range(1, 40, 2):
        for power in (0, 1):
            story, entries, world = played(model, ("crash_at_io", (0, count, power)), SEND)
            assert len(entries) == 2 * len(world)
            worlds.add(len(world))
            calls |= {step.split()[5] for step in story if " is killed in " in step}
    assert worlds == {0, 1}
    assert calls >= {"open", "try_lock", "write", "sync"}


def test_a_late_result_is_dropped_when_a_second_engine_has_ended_its_effect():
    model = Model([w.lamp], World(None, [w.warm]), commands=[w.Switch(True), w.Switch(False)])
    story, entries, _ = played(
        model,
        SEND,
        ("delay_reply", (0,)),
        SECOND_ENGINE,
        ("send", (1, 1, 0)),
        ("deliver_late", (0,)),
    )
    assert story[5] == "at last, Warm() of lamp 'a' returns NoteLit()"
    assert [entry.command for entry in entries] == ["Switch", "Switch"]


def test_commands_that_wait_for_the_lock_are_committed_when_it_is_free():
    model = Model([w.tally], commands=[w.Count("a")])
    _, entries, _ = played(model, ("hold_lock", ()), SEND, ("send_again", (0, 0)), SEND)
    assert [entry.command_id for entry in entries] == ["command-1", "command-2"]


def test_at_the_end_engines_are_restarted_and_parked_effects_are_retried():
    def finish(effect: Do, attempt, scene):
        yield Outcome(Say("done"), attempt.number)

    machine = cell(table(new_go="busy", busy_done="over"), doing("busy"))
    model = Model([machine], World(0, [Handler(finish, retry=Retry(attempts=1))]))
    story, _, world = played(model, SEND, ("fail_effect", (0,)), ("cut_power", (0,)))
    assert story[4:7] == ["faults stop", "engine 2 starts", "engine 2 is asked to retry"]
    assert world == 2


def test_a_machine_that_does_not_converge_is_a_counterexample(failure):
    def in_vain(effect: Do, attempt, scene):
        yield Outcome(None)

    model = Model([cell(table(new_go="busy"), doing("busy"))], World(0, [in_vain]), commands=[Go()])
    found = failure(partial(simulate, steps=3, patience=60), model)
    assert found.problem.startswith("it does not settle: 60 steps after faults stopped")
    assert "\n     ...\n" in str(found)


def test_a_machine_that_raises_on_a_result_is_a_counterexample_however_quiet_logging_is(
    failure, caplog
):
    caplog.set_level(logging.CRITICAL, "durafold")

    def finish(effect: Do, attempt, scene):
        yield Outcome(Say("done"))

    machine = cell(lambda state, word, ctx: Cell("busy") if word == "go" else 1 / 0, doing("busy"))
    found = failure(simulate, Model([machine], World(0, [finish]), commands=[Go()]), steps=3)
    assert found.problem.startswith("decide of cell 'a' failed: ZeroDivisionError")
    assert isinstance(found.__cause__.__cause__, ZeroDivisionError)


def test_only_check_needs_hypothesis_and_it_says_how_to_get_it():
    code = """
import sys
sys.modules["hypothesis"] = None
from durafold.testing import *
from tests.testing.examples import *
explore(careful()), simulate(careful(), histories=1), given(volume).when(Confirm("a")).then()
check(careful())
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "UsageError: check needs Hypothesis: pip install 'durafold[testing]'" in done.stderr


async def awaits(scene):
    return False


def forgets_all(scene):
    return (state.size < 0 for state in scene.states(volume).values())


@pytest.mark.parametrize("how", [explore, check, simulate])
@pytest.mark.parametrize(
    "options", [{"invariants": [forgets_all]}, {"invariants": [awaits]}, {"settled": forgets_all}]
)
def test_a_condition_that_could_never_be_false_is_refused(how, options):
    with pytest.raises(DefinitionError, match="so it checks nothing"):
        how(Model([volume], careful().world, commands=[Request(1)], **options))


@pytest.mark.parametrize("options", [{"keys": 2}, {"commands": Request(1)}, {"waits": 5}])
def test_one_value_in_place_of_a_list_is_named(options):
    with pytest.raises(DefinitionError, match=f"{next(iter(options))} must be a list"):
        Model([volume], **options)


def test_a_class_in_place_of_a_result_is_named_at_once():
    def finish(effect: Do, attempt, scene):
        yield Outcome(Go)

    model = Model([cell(table(new_go="busy"), doing("busy"))], World(0, [finish]), commands=[Go()])
    with pytest.raises(DefinitionError, match="not the class Go"):
        check(model)


def test_a_wrong_argument_is_named():
    with pytest.raises(UsageError, match="expected a Model"):
        check(volume)
    with pytest.raises(UsageError, match="histories must be a whole number, 1 or more"):
        simulate(careful(), histories=0)
    with pytest.raises(UsageError, match="must be a Hypothesis strategy, not a list"):
        check(careful(), commands=[Request(1)])


async def test_a_call_from_an_async_test_is_refused_with_the_cause():
    with pytest.raises(UsageError, match="call it from a plain function"):
        simulate(careful())


def test_a_failure_that_does_not_come_again_is_still_a_counterexample(failure):
    verdicts = iter([False])
    invariants = [lambda scene: not scene.states(volume) or next(verdicts, True)]
    found = failure(check, Model([volume], careful().world, invariants=invariants), steps=3)
    assert found.problem == "invariant <lambda> is broken"


def test_the_explorer_and_the_real_engine_hand_out_the_same_attempts():
    def attempts_under(how, **options):
        seen = set()

        def warm(effect: w.Warm, attempt, scene):
            seen.add((min(attempt.number, 3), attempt.uncertain))
            return w.warm(effect, attempt, scene)

        how(Model([w.lamp], World(None, [warm]), commands=[w.Switch]), **options)
        return seen

    explored = attempts_under(explore, commands=None, faults=None)
    assert explored == {(1, False), (1, True), (2, True), (3, True)}
    assert attempts_under(simulate, histories=25) == explored
