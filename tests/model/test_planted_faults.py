"""Each test breaks one promise, in the engine or in a machine, and a check must notice."""

import itertools
import time

import pytest
from msgspec import structs

from durafold import Command, Event, Machine, Send, State, replace
from durafold.log.file import reader
from durafold.log.file.store import FileStore
from durafold.log.file.tail import survey
from durafold.log.table.writing import Writing
from durafold.runtime.commit import matching
from durafold.runtime.commit.batch import Batch
from durafold.runtime.effects import attempts, deaths
from durafold.runtime.effects import scheduler as effects
from durafold.runtime.effects.board import Board
from durafold.runtime.effects.delays import Delays
from durafold.runtime.view import View
from durafold.testing import Counterexample, Model, Outcome, World, check, explore, given, simulate
from tests.model import engine_workload as w
from tests.support.machines import Arm, alarm

pytestmark = pytest.mark.thorough


@pytest.fixture
def caught(tmp_path):
    def run(model, problem, how=simulate, seed=0, steps=30):
        """A fault that few histories reach has the `seed` of one."""
        options = {}
        if how is not explore:
            options = {"histories": 2000, "steps": 10 if how is check else steps, "seed": seed}
        with pytest.raises(Counterexample) as raised:
            how(model, save_to=tmp_path, **options)
        assert problem in raised.value.problem, raised.value
        return raised.value

    return run


def lit_lamps():
    return Model([w.lamp], World(None, [w.warm]), commands=[w.Switch(True)])


def test_an_effect_started_before_its_commit_is_durable_is_caught(monkeypatch, caught):
    append = FileStore.append

    def append_and_sync_later(store, entries):
        sync, store._sync = store._sync, lambda fd: None
        try:
            append(store, entries)
        finally:
            store._sync = sync

    monkeypatch.setattr(FileStore, "append", append_and_sync_later)
    found = caught(lit_lamps(), "has started, but engine 1 has seen event 1, which a power cut")
    assert found.steps == ["engine 1 starts", "send Switch(on=True) to lamp 'a'"]


def test_an_idempotency_key_that_changes_on_restart_is_caught(monkeypatch, caught):
    monkeypatch.setattr(matching, "_match", lambda code, effects, stored: {})
    monkeypatch.setattr(matching, "_doubt", lambda *arguments, **options: None)
    found = caught(lit_lamps(), "Warm was given a new key")
    assert any("engine 2 starts" in step for step in found.steps)


def change_attempts(monkeypatch, change):
    run = attempts.Attempts.run

    async def run_changed(self, machine, effect, handler, attempt, *rest):
        change(attempt)
        await run(self, machine, effect, handler, attempt, *rest)

    monkeypatch.setattr(attempts.Attempts, "run", run_changed)


def test_a_retry_that_is_handed_another_key_is_caught(monkeypatch, caught):
    def rekey(attempt):
        attempt.idempotency_key += "-again" * attempt.uncertain

    change_attempts(monkeypatch, rekey)
    caught(lit_lamps(), "runs with another idempotency key than the log's")


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("uncertain", False, "is not marked uncertain, though it has run before"),
        ("uncertain", True, "is marked uncertain, though it can't have run before"),
        ("number", 1, "follows 1 recorded failures"),
    ],
)
def test_an_attempt_that_is_told_an_untruth_is_caught(monkeypatch, caught, field, value, problem):
    change_attempts(monkeypatch, lambda attempt: setattr(attempt, field, value))
    caught(lit_lamps(), problem)


def test_a_late_result_that_the_engine_accepts_is_caught(monkeypatch, caught):
    def deliver_regardless(self, name, idempotency_key, sends, timer_at):
        self.send(sends, "", f"effect:{idempotency_key}", timer_at or 0.0)
        return self._owed(name, idempotency_key) is None

    monkeypatch.setattr(Batch, "deliver", deliver_regardless)
    caught(w.jobs(), "was accepted when it was no longer pending", seed=780)


def test_an_effect_that_is_not_resumed_after_a_restart_is_caught(monkeypatch, caught):
    monkeypatch.setattr(View, "replace", lambda view, fold: setattr(view, "fold", fold))
    caught(lit_lamps(), "it does not settle: nothing more happens")


def test_a_timer_that_fires_early_is_caught(monkeypatch, caught):
    schedule = Board.schedule

    def schedule_at_once(self, job):
        schedule(self, job)
        if job.phase == "delayed":
            self.leave_phase(job)
            self.enqueue(job)

    monkeypatch.setattr(Board, "schedule", schedule_at_once)
    caught(w.jobs(), "fired early")


def test_a_timer_that_sleeps_through_a_suspend_is_caught(monkeypatch, caught):
    monkeypatch.setattr(Delays, "follow_the_clock", lambda *arguments: False)
    caught(Model([alarm], commands=[Arm(3600)]), "it does not settle", seed=14, steps=5)


def test_a_result_that_closing_drops_is_caught(monkeypatch, caught):
    async def at_once(self):
        pass

    monkeypatch.setattr(effects.Effects, "wind_down", at_once)
    caught(lit_lamps(), "closing lost the result of Warm()")


def test_deaths_that_are_not_counted_are_caught(monkeypatch, caught):
    monkeypatch.setattr(deaths.Deaths, "begin", lambda self, job, claim: None)
    caught(lit_lamps(), "still runs after 6 deaths")


def test_an_effect_that_is_blamed_for_the_deaths_of_its_neighbour_is_caught(monkeypatch, caught):
    def is_guilty(self, job):
        return self.count(job).deaths >= 4

    monkeypatch.setattr(deaths, "SUSPECT_DEATHS", 99)
    monkeypatch.setattr(deaths.Deaths, "is_guilty", is_guilty)
    both = [Send(w.lamp, key, w.Switch(True)) for key in "ab"]
    caught(Model([w.lamp], World(None, [w.warm]), commands=[both]), "another effect was parked")


def test_a_command_id_that_is_forgotten_is_caught(monkeypatch, caught):
    monkeypatch.setattr(Batch, "_recall", lambda self, sends, command_id: None)
    caught(w.lamps(), "one command_id was decided twice")


def test_an_acknowledged_event_that_was_never_written_is_caught(monkeypatch, caught):
    monkeypatch.setattr(Batch, "_keep", lambda self, *commit: None)
    caught(lit_lamps(), "was acknowledged, but is not in the log")


def test_a_table_that_forgets_pending_effects_is_caught(monkeypatch, caught):
    facts = Writing.facts

    def without_effects(self, seat, some, *rest):
        return facts(self, seat, [structs.replace(it, owed=None) for it in some], *rest)

    monkeypatch.setattr(Writing, "facts", without_effects)
    caught(lit_lamps(), "have other idempotency keys than in the log")


def test_a_reader_that_sees_an_unsynced_event_is_caught(monkeypatch, caught):
    def settle_without_lock_or_fsync(self):
        header, start = self._known_durable()
        return survey(self._folder, header, start.offset).end

    monkeypatch.setattr(reader.FileReader, "_settle", settle_without_lock_or_fsync)
    caught(w.lamps(), "a reader has seen event", seed=29)


# A worker whose exit is reported by the world, and not as the result of an effect: only `decide`
# can tell that such a report is about an older generation.


class Worker(State):
    generation: int = 0
    running: bool = False
    since: float = 0.0


class Restart(Command):
    pass


class NoteExit(Command):
    generation: int


class Restarted(Event):
    pass


class Exited(Event):
    pass


def evolve(state, event: Restarted | Exited):
    if isinstance(event, Exited):
        return replace(state, running=False)
    return replace(state, generation=state.generation + 1, running=True)


def workers(checks_generation, evolve=evolve):
    def decide(state, command: Restart | NoteExit, ctx):
        if isinstance(command, Restart):
            return [Restarted()]
        current = command.generation == state.generation or not checks_generation
        return [Exited()] if current and state.running else []

    worker = Machine("worker", Worker, decide, evolve)

    def an_exit_is_reported(scene):
        for generation in range(1, scene.state(worker, "a").generation + 1):
            if generation not in scene.world:
                yield Outcome([Send(worker, "a", NoteExit(generation))], scene.world | {generation})

    def a_live_worker_counts_as_running(scene):
        state = scene.state(worker, "a")
        return state.running or not state.generation or state.generation in scene.world

    world = World(frozenset(), changes=[an_exit_is_reported])
    return Model([worker], world, commands=[Restart], invariants=[a_live_worker_counts_as_running])


@pytest.mark.parametrize("how", [explore, check, simulate])
def test_a_result_from_an_older_generation_that_is_accepted_is_caught(caught, how):
    found = caught(workers(checks_generation=False), "a_live_worker_counts_as_running", how)
    assert found.steps[-3:] == [
        "send Restart() to worker 'a'",
        "send Restart() to worker 'a'",
        "in the world: an_exit_is_reported, which sends NoteExit(generation=1) to worker 'a'",
    ]


def test_the_same_worker_passes_when_it_checks_the_generation():
    assert explore(workers(checks_generation=True)).states == 15
    simulate(workers(checks_generation=True), histories=10)


def evolve_by_the_clock(state, event: Restarted | Exited):
    return replace(evolve(state, event), since=time.time())


@pytest.mark.parametrize("how", [explore, check, simulate])
def test_a_reducer_that_reads_the_clock_is_caught(monkeypatch, caught, how):
    if how is not check:  # Hypothesis reads the clock too.
        monkeypatch.setattr(time, "time", map(float, itertools.count()).__next__)
    caught(workers(True, evolve_by_the_clock), "evolve must depend on nothing but the state", how)


def test_a_reducer_that_reads_the_clock_is_caught_in_a_single_decision(monkeypatch):
    monkeypatch.setattr(time, "time", map(float, itertools.count()).__next__)
    with pytest.raises(AssertionError, match="evolve must depend on nothing but the state"):
        given(workers(True, evolve_by_the_clock).machines[0]).when(Restart())
