"""The process and owner machines, checked together against a guardian and its children."""

import pytest

from durafold.supervisor.owner.model import owner
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.vocabulary import Backoff, Policy
from durafold.testing import check, explore, simulate
from tests.supervisor.process.world import supervisor
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

GIVES_UP = Policy("on-failure", backoff=Backoff(attempts=1))


def events_of(exploration):
    return {type(event) for step in exploration.transitions for event in step.events}


@pytest.mark.parametrize("policy", [Policy(), Policy("never"), GIVES_UP], ids=lambda it: it.restart)
def test_no_process_is_doubled_or_leaked_whatever_two_operations_and_a_fault_do(policy):
    assert explore(supervisor(policy), commands=2, faults=1).states > 1000


@pytest.mark.parametrize("policy", [Policy(), Policy("never")], ids=lambda it: it.restart)
def test_a_started_process_comes_back_after_any_two_faults(policy):
    assert explore(supervisor(policy), commands=1, faults=2).states > 300


def test_the_checks_reach_every_way_to_start_to_stop_and_to_be_found_again():
    reached = events_of(explore(supervisor(Policy()), commands=2, faults=1))
    reached |= events_of(explore(supervisor(GIVES_UP), commands=1, faults=1))
    others = ("Replacement", "Incumbent", "OwnerRetired")
    assert reached >= {it for it in owner.events if not it.__name__.startswith(others)}
    assert reached >= {v.SpawnFailed, v.SpawnAbandoned, v.ProcessReady, v.ProcessSeenAgain}
    assert reached >= {v.SignalSent, v.StopTimedOut, v.ProcessExited, v.GenerationEnded}
    assert reached >= {v.RestartScheduled, v.GaveUp}


def test_a_stop_that_overlooks_a_spawn_whose_reply_was_lost_is_caught(monkeypatch):
    decide = process.decide

    def decide_hastily(state, command, ctx):
        unborn = state.run and not state.run.child and not state.run.over
        events = decide(state, command, ctx)
        hasty = isinstance(command, v.Stop) and unborn and events
        return [*events, v.SpawnAbandoned(state.generation)] if hasty else events

    monkeypatch.setattr(process, "decide", decide_hastily)
    found = explore(supervisor(Policy()), commands=2, faults=1, strict=False).counterexample
    assert "a generation is cleared while its child runs" in found.problem


def test_two_processes_are_supervised_through_crashes_of_the_real_engine():
    model = supervisor(Policy(), names=("web", "worker"))
    assert simulate(model, histories=20, steps=50).histories == 20
    assert check(model, histories=10).histories == 10
