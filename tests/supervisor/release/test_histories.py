"""The release, process and owner machines, checked together."""

import pytest

from durafold import replace
from durafold.supervisor.owner import model as o
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.rules import activation
from durafold.supervisor.release import handover, rules
from durafold.supervisor.release import vocabulary as v
from durafold.testing import explore, simulate
from tests.supervisor.process import world
from tests.supervisor.release import world as release_world
from tests.supervisor.release.world import BROKER, CLOCK, FRAIL, LEADER, WEB, WORKER, supervisor
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough


def reached(model, commands, faults):
    steps = explore(model, commands=commands, faults=faults, horizon=0).transitions
    return {type(event) for step in steps for event in step.events}


def problem(model, commands, faults=0):
    found = explore(model, commands=commands, faults=faults, horizon=0, strict=False)
    return found.counterexample.problem


def test_a_deploy_and_a_replacement_never_give_two_owners_releases_or_singletons():
    events = reached(supervisor(CLOCK, "deploy", "replace"), commands=2, faults=0)
    assert events >= {o.ReplacementCommitted, o.ReplacementAborted, v.SingletonsVacated}


def test_a_rollback_at_any_step_of_the_drain_settles_on_one_release():
    events = reached(supervisor(CLOCK, "deploy", "rollback"), commands=2, faults=0)
    assert events >= {v.RollbackBegun, v.ReleaseStopped}


def test_a_deploy_settles_whatever_dies_at_whichever_step():
    changes = [world.a_child_ends, release_world.a_long_request_arrives]
    events = reached(supervisor(WEB, "deploy", changes=changes), commands=1, faults=1)
    assert events >= {v.DeployFailed, v.ReleaseActivated, o.OwnerLost, p.RestartScheduled}
    assert v.FailureSeen in events


def test_a_releases_services_are_quieted_at_the_switch_and_stop_last():
    events = reached(supervisor(BROKER | WORKER, "deploy"), commands=1, faults=0)
    assert events >= {p.ProcessQuieted, v.ProbationEnded}


def test_a_singleton_that_does_not_wait_for_the_old_one_is_caught(monkeypatch):
    monkeypatch.setattr(rules, "rivals", lambda active, states: [])
    assert "never_two_singletons" in problem(supervisor(CLOCK, "deploy"), commands=1)


def test_a_rollback_at_any_step_gets_past_a_migration_that_the_old_release_does_not_know():
    assert v.RollbackBegun in reached(release_world.migrating(), commands=2, faults=0)


def test_a_rollback_that_runs_the_old_migration_is_caught(monkeypatch):
    monkeypatch.setattr(rules, "skipped", lambda state, release, states: [])
    assert "no_rollback_fails_by_itself" in problem(release_world.migrating(), commands=2)


def test_a_proxied_process_that_does_not_wait_for_the_migration_is_caught(monkeypatch):
    monkeypatch.setattr(rules, "as_started", lambda state, release, states: release)
    assert "nothing_serves_before_its_migration" in problem(release_world.migrating(), commands=0)


def test_two_releases_are_never_active_whichever_hook_fails_and_whatever_dies():
    model = release_world.leading(LEADER, "deploy", changes=[world.a_child_ends])
    events = reached(model, commands=1, faults=1)
    assert events >= {p.ProcessActivated, p.ProcessUnhealthy, v.ReleaseReactivated, o.OwnerLost}


def test_an_activation_that_does_not_wait_for_the_quiet_hook_is_caught(monkeypatch):
    monkeypatch.setattr(handover, "rivals", lambda states, id: [])
    found = problem(release_world.leading(LEADER, "deploy"), commands=1)
    assert "never_two_releases_with_an_active_service" in found


def test_trusting_a_quiet_hook_after_an_activation_that_timed_out_is_caught(monkeypatch):
    def trustingly(run, failure):
        return replace(run, activation="doubtful" if failure else "inactive")

    monkeypatch.setattr(activation, "after_quiet_hook", trustingly)
    found = problem(release_world.leading(LEADER, "deploy"), commands=1, faults=1)
    assert "never_two_releases_with_an_active_service" in found


def test_a_crash_at_any_step_of_a_fresh_release_ends_with_a_release_that_runs():
    events = reached(release_world.crash_looping(FRAIL, "deploy"), commands=1, faults=1)
    assert events >= {v.DeployFailed, v.CrashLoopSeen, v.RollbackBegun}


def test_an_heir_that_does_not_wait_for_the_lock_is_caught():
    def a_hasty_heir(scene):
        return release_world.the_heir_takes_charge(scene, waits=False)

    assert "never_two_owners" in problem(supervisor(WEB, "replace", changes=[a_hasty_heir]), 1)


def test_all_policies_settle_through_crashes_of_the_real_engine():
    assert simulate(release_world.everything(), histories=3, steps=150).histories == 3
