"""The table, searches and erasure under the checker. Then faults are planted, to be caught."""

import math
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest

from durafold import DefinitionError
from durafold.log import erasure
from durafold.log.file.upkeep import FileUpkeep
from durafold.log.table import finding, listing, loading, opening, rows, saving, sweep
from durafold.log.table.cache import Cache
from durafold.log.table.writing import Writing
from durafold.runtime import erasing
from durafold.runtime.effects import backlog
from durafold.runtime.effects.comparing import Comparer
from durafold.testing import Counterexample, Model, check, explore, scripts, simulate
from durafold.testing.database import SimulatedDatabase
from durafold.testing.rules import RULES
from durafold.testing.simulation import run_simulation
from durafold.testing.wishes import Wishes
from tests.model import table_workload as t

pytestmark = pytest.mark.thorough

OPEN, NOTE, CLOSE, OPEN_ALL = (("send", (number, 0, 0)) for number in (0, 3, 6, 9))
"""All but the last are for ticket 'a', and each has a command_id."""
AGAIN, SAVE, COMPACT = ("send_again", (0, 0)), ("save", (0,)), ("compact", (0, 0))
ERASE, FORCE = ("erase", (0, 0, 0)), ("erase", (0, 0, 1))
RUN, RESTART = ("run_effect", (0,)), ("restart", (0, 0, 0))

DIFFERS_FROM_A_REPLAY = "^in the (live state|table plus the tail)|^the table of ticket"


def played(model, *script, tight=False):
    """The story and the witness of a history that passes."""

    async def drive(sim):
        await scripts.perform(Wishes(model), list(script), 100, sim)
        return [step.text for step in sim.steps], sim.witness

    return run_simulation(model, drive, tight)


def kinds(witness):
    return [it.type.removeprefix("durafold.") for it in witness.entries]


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            counts[name] += 1
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(loading, "_refold")
    count(loading, "_give_state")
    count(sweep.Sweep, "_from_events")
    count(Comparer, "_release")
    count(finding, "due")
    return counts


def test_ordinary_histories_play_every_rule_and_page_instances_and_effects(calls):
    assert set(simulate(t.tickets(), histories=60).steps) == set(RULES) - {"change_world"}
    assert calls["_give_state"] and calls["_release"] and calls["due"]


def test_ordinary_histories_of_a_deploy_refold_on_demand_and_sweep(calls):
    assert simulate(t.redeployed(), histories=8).steps["erase"]
    assert calls["_refold"] and calls["_from_events"]


def test_hypothesis_erases_and_searches_too():
    assert {"erase", "find"} <= set(check(t.tickets(), histories=8).steps)


def test_a_history_erases_nothing_unless_the_model_or_retain_asks():
    assert "erase" not in simulate(t.tickets(force_erase=()), histories=3).steps
    _, witness = played(t.tickets(t.version(retain=None), force_erase=()), OPEN, CLOSE, ERASE)
    assert kinds(witness) == ["Opened", "Moved"]


def test_an_erasure_is_forced_only_if_the_model_allows_it():
    model = t.tickets(machine := t.version(retain=None), force_erase=(), erase=[machine])
    assert "Erased" not in kinds(played(model, OPEN, FORCE)[1])
    assert kinds(played(model, OPEN, CLOSE, FORCE)[1]) == ["Opened", "Moved", "Erased"]


def test_an_erased_key_refuses_a_repeat_and_takes_a_new_command():
    _, witness = played(t.tickets(), NOTE, ERASE, AGAIN, NOTE)
    assert kinds(witness) == ["Noted", "Erased", "Noted"]
    assert witness.states["ticket", "a"].notes == 1


def test_a_command_id_may_be_decided_again_once_its_time_and_its_window_have_passed():
    notes, first_again, later = [NOTE] * 3, ("send_again", (2, 0)), ("advance_time", (4,))
    assert len(played(t.tickets(), *notes, first_again)[1].entries) == 3
    assert len(played(t.tickets(), *notes, later, first_again)[1].entries) == 4


def test_an_invariant_that_retain_breaks_is_a_counterexample_for_all_but_the_explorer():
    def once_closed_always_there(scene):
        return bool(scene.states(t.ticket)) or scene.now < 1_700_000_010

    model = t.tickets(invariants=[once_closed_always_there], keys=["a"], commands=[t.Close()])
    assert explore(model, pauses=0).complete
    with pytest.raises(Counterexample, match=r"(?s)always_there is broken.*'a': erased, by retain"):
        played(model, ("send", (0, 0, 0)))


@pytest.mark.parametrize("power", [0, 1, 3])
def test_an_erasure_that_is_cut_at_any_change_of_the_disk_is_finished_or_never_began(power):
    model, outcomes = t.tickets(t.version(retain=None)), set()

    async def cut(changes, sim):
        for line in (OPEN, SAVE, COMPACT, NOTE):
            await scripts.play(sim, Wishes(model), line)
        RULES["crash_at_io"].play(sim, 0, 0, power)
        (actor,) = sim.actors
        actor.trap.calls = changes
        await scripts.perform(Wishes(model), [FORCE], 100, sim)
        return actor.disk.dead, bool(sim.witness.erasures)

    changes = power  # Each kind of crash takes every third call.
    while (False, True) not in outcomes:
        outcomes.add(run_simulation(model, partial(cut, changes)))
        changes += 3
    assert outcomes == {(True, False), (True, True), (False, True)}


def test_a_key_that_has_only_command_ids_is_kept_until_the_last_is_forgotten():
    ignored, wait = ("send", (11, 0, 0)), ("advance_time", (3,))
    _, witness = played(t.tickets(), ignored, wait, ignored, wait, wait)
    assert kinds(witness) == ["CommandIgnored", "CommandIgnored", "Erased"]


def test_an_engine_that_dies_while_it_closes_ends():
    story, _ = played(t.tickets(), CLOSE, ("crash_at_io", (0, 1, 0)), ("close_engine", (0,)))
    assert story[2] == "engine 1 closes" and story[3].startswith("engine 1 is killed in")


@pytest.mark.parametrize("loss", [("delete_table", (0,)), ("damage_table", (3, 0))])
def test_a_result_that_meets_a_lost_table_while_its_engine_closes_is_committed(loss):
    script = (OPEN_ALL, SAVE, ("delay_reply", (0,)), loss, ("close_engine", (0,)))
    story, _ = played(t.tickets(), *script, tight=True)
    assert story[6].startswith("at last, File")


def test_the_deaths_of_an_effect_that_waited_in_the_table_are_counted():
    idle = ("start_second_engine", (3, 0, 0))
    _, witness = played(t.tickets(), idle, OPEN_ALL, ("crash_loop", (1,)), tight=True)
    assert len(witness.convicted) == 1


@pytest.mark.parametrize("given", [t.ticket, "ticket", ["ticket"], [t.version()]])
def test_what_may_be_erased_must_be_a_list_of_the_models_machines(given):
    with pytest.raises(DefinitionError, match=r"erase (must be a list of machines|has .* not a)"):
        Model([t.ticket], erase=given)


@pytest.fixture
def caught(monkeypatch, tmp_path):
    """`seed` is the first that catches it. Later ones are there for when the engine changes."""
    monkeypatch.setattr(scripts, "_MOST_SHRINKING_RUNS", 0)

    def run(problem, seed, model=None):
        with pytest.raises(Counterexample, match=problem):
            simulate(model or t.tickets(), seed=seed, histories=300, save_to=tmp_path)

    return run


def test_evicting_an_unsaved_instance_is_caught(monkeypatch, caught):
    trim = Cache.trim

    def trim_the_unsaved_too(self):
        if self.weight > self.limit and self.has_table:
            self.clean.update(self.dirty)
            self.dirty.clear()
        trim(self)

    monkeypatch.setattr(Cache, "trim", trim_the_unsaved_too)
    caught(DIFFERS_FROM_A_REPLAY, seed=2)


def test_a_row_that_is_written_without_its_receipts_is_caught(monkeypatch, caught):
    monkeypatch.setattr(saving._Saving, "_write_receipts", lambda *arguments: None)
    caught("^one command_id was decided twice", seed=3)


def test_an_entry_that_is_applied_again_to_a_row_that_is_ahead_is_caught(monkeypatch, caught):
    follow = Cache._follow

    def pass_over_none(self, entries):
        follow(self, entries)
        return entries

    monkeypatch.setattr(Cache, "_follow", pass_over_none)
    caught(DIFFERS_FROM_A_REPLAY, seed=6)


def test_a_timer_that_is_lost_when_its_queue_is_cut_is_caught(monkeypatch, caught):
    pass_over = backlog.Queue.pass_over

    def forget_timers(self, due):
        if self.effect != "Timer" or due == finding.FIRST_DUE:
            pass_over(self, due)

    monkeypatch.setattr(backlog.Queue, "pass_over", forget_timers)
    caught(r"(?s)^it does not settle: nothing more happens.*pending: Timer", seed=7)


@pytest.mark.parametrize(
    ("owner", "name", "problem", "seed"),
    [
        (erasing, "base_without", "left in log/base", 8),
        (FileUpkeep, "scrub", r"event \d+ of it is left in log/\d+\.log", 0),
        (SimulatedDatabase, "wipe", "left in table/", 0),
    ],
)
def test_a_scrub_that_skips_a_place_is_caught(monkeypatch, caught, owner, name, problem, seed):
    monkeypatch.setattr(owner, name, lambda *arguments: None)
    caught(problem, seed)


def test_a_scrub_that_leaves_a_torn_copy_is_caught(monkeypatch):
    script = (("crash_at_io", (0, 2, 0)), OPEN_ALL, RESTART, OPEN, FORCE)
    played(t.tickets(), *script)
    monkeypatch.setattr(FileUpkeep, "drop_copies", lambda self: None)
    with pytest.raises(Counterexample, match="event 1 of it is left in log/torn"):
        played(t.tickets(), *script)


def test_a_scrub_that_nobody_resumes_is_caught(monkeypatch, caught):
    async def never(self):
        self._scrub_look = math.inf

    monkeypatch.setattr(erasing.Eraser, "_scrub_if_due", never)
    caught("^a scrub is never finished", 39, t.tickets(t.version(retain=None)))


def test_a_scrub_that_takes_the_events_of_a_neighbour_is_caught(monkeypatch, caught):
    def scrub_every_key(entry, targets):
        return erasure.scrubbed(entry, {(entry.machine, entry.key): max(targets.values())})

    monkeypatch.setattr("durafold.log.file.upkeep.scrubbed", scrub_every_key)
    caught("but not so in what is on the disk", seed=3)


def test_an_erased_instance_that_a_process_which_is_behind_writes_back_is_caught(monkeypatch):
    script = (("start_second_engine", (0, 0, 0)), NOTE, ("erase", (1, 0, 0)), SAVE)
    played(t.tickets(), *script)
    upsert = Writing._upsert

    def unguarded(self, table, columns, where, *rest):
        return upsert(self, table, columns, "true", *rest)

    monkeypatch.setattr(Writing, "_upsert", unguarded)
    monkeypatch.setattr(saving._Saving, "_known", property(lambda _: -1, lambda *_: None), False)
    with pytest.raises(Counterexample, match=r"(?s)of it is left in table/.*1 saves the table"):
        played(t.tickets(), *script)


def test_a_search_that_is_served_a_stale_edition_is_caught(monkeypatch, caught):
    monkeypatch.setattr(opening, "edition_of", lambda *arguments: "any")
    caught("of its events|^(get|find) gives", 0, t.redeployed())


def test_a_search_that_misses_what_is_unsaved_is_caught(monkeypatch):
    monkeypatch.setattr(listing, "unsaved", lambda *arguments, **options: {})
    with pytest.raises(Counterexample, match=r"^find gives Page\(states={}"):
        played(t.tickets(), NOTE, *[("find", (0, seed)) for seed in range(3)])


def test_a_get_that_is_not_fresh_is_caught(monkeypatch, caught):
    monkeypatch.setattr(
        "durafold.runtime.commit.folder_ledger.FolderLedger.freshen", lambda self: None
    )
    caught("^(get|find) gives", seed=4)


def test_a_repeat_that_brings_back_an_erased_instance_is_caught(monkeypatch):
    recall = Cache.recall
    monkeypatch.setattr(
        Cache, "recall", lambda *given: (it := recall(*given)) and (it if it.outcomes else None)
    )
    with pytest.raises(Counterexample, match=r"^one command_id was decided twice"):
        played(t.tickets(), NOTE, ERASE, AGAIN)


def test_a_command_id_that_is_forgotten_within_its_time_is_caught(monkeypatch, caught):
    recall = Cache.recall
    monkeypatch.setattr(Cache, "recall", lambda *given: recall(*given[:-1], given[-1] + 10**9))
    caught("^one command_id was decided twice", seed=9)


def test_a_retain_that_erases_early_is_caught(monkeypatch, caught):
    had_ended = rows.had_ended
    monkeypatch.setattr(rows, "had_ended", lambda *it: had_ended(*it[:-1], it[-1] + 10**7))
    caught("before its retain was over", seed=23)


def test_a_retain_that_erases_an_instance_which_owes_something_is_caught(monkeypatch, caught):
    machine = t.version(retain=timedelta(seconds=1))
    monkeypatch.setattr(rows, "ended_at", lambda code, trace, it: trace.at if it else None)
    caught("was erased without force, though it owes", 0, t.tickets(machine, commands=[t.Open()]))


def test_a_retain_that_never_erases_is_caught(monkeypatch, caught):
    monkeypatch.setattr(finding, "ended", lambda *arguments: iter(()))
    caught("has ended, and retain does not erase it", seed=0)
