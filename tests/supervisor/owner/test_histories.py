import pytest

from durafold.supervisor.owner import model as o
from durafold.testing import explore, simulate
from tests.supervisor.owner.world import going_down, replacements
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough


def test_there_are_never_two_owners_whatever_two_faults_do_to_two_replacements():
    explored = explore(replacements(), faults=2, max_states=20_000)
    assert explored.complete and explored.states > 500


def test_an_incumbent_that_is_not_fenced_after_the_commit_is_caught(monkeypatch):
    monkeypatch.setattr(o, "is_fenced", lambda state: state.prepared is not None)
    found = explore(replacements(), faults=0, max_states=20_000, strict=False).counterexample
    assert found and "ReplacementCommitted" in str(found)


def test_replacements_survive_crashes_of_the_real_engine():
    assert simulate(replacements(), histories=10, steps=40).histories == 10


def test_down_stops_every_process_before_the_guardian_whenever_it_comes():
    explored = explore(going_down(), commands=3, faults=1, max_states=5_000)
    assert explored.complete and explored.states > 50


def test_a_down_that_misses_a_process_is_caught():
    model = going_down(lambda keep, reader: o.ShutDown())
    found = explore(model, commands=2, faults=0, strict=False).counterexample
    assert found and "settle" in found.problem and "ShutdownBegun" in str(found)
