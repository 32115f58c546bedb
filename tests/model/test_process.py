"""The process and owner machines, checked together against a guardian and its children."""

import pytest

from durafold.machines.owner.model import owner
from durafold.machines.process.model import process
from durafold.machines.process.vocabulary import Backoff, Policy
from durafold.testing import check, explore, simulate
from tests.model.process_world import supervisor

GIVES_UP = Policy("on-failure", backoff=Backoff(attempts=1))


def events_of(exploration):
    return {type(event) for step in exploration.transitions for event in step.events}


@pytest.mark.parametrize("policy", [Policy(), Policy("never"), GIVES_UP], ids=lambda it: it.restart)
def test_no_process_is_doubled_or_leaked_whatever_two_operations_and_a_fault_do(policy):
    assert explore(supervisor(policy), commands=2, faults=1).states > 1000


def test_a_started_process_comes_back_after_any_two_faults():
    assert explore(supervisor(Policy()), commands=1, faults=2).states > 300


def test_the_checks_reach_every_event_but_a_planned_retirement():
    reached = events_of(explore(supervisor(Policy()), commands=2, faults=1))
    reached |= events_of(explore(supervisor(GIVES_UP), commands=1, faults=1))
    missed = {*process.events, *owner.events} - reached
    assert {event.__name__ for event in missed} == {"OwnerRetired"}


def test_two_processes_are_supervised_through_crashes_of_the_real_engine():
    model = supervisor(Policy(), names=("web", "worker"))
    assert simulate(model, histories=20, steps=50).histories == 20
    assert check(model, histories=10).histories == 10
