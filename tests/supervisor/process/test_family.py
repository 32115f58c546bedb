"""Probes, hooks, ports, signals, adoption and `after`, checked with the owner machine."""

import pytest

from durafold import replace
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.testing import explore, simulate
from tests.supervisor.process.family_world import (
    down_signals_nothing_before_its_dependents_are_gone,
    supervisor,
)
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

PROBE = v.Probe("tcp", "target", 1, 1)
HOOKS = (v.Hook("drain", "command", None), v.Hook("stop", "command", 5))
EQUIPPED = v.Policy(hooks=HOOKS, ready=PROBE, live=PROBE, memory=1, ports=v.Ports(1, 2))
PAIR = {"db": v.Policy(has_dependents=True), "web": v.Policy(after=("db",))}
ADOPT = v.Adopt("one", v.Policy(), v.Foreigner(v.Child("boot", 99, 0), None, None, None))


def events_of(exploration):
    return {type(event) for step in exploration.transitions for event in step.events}


def test_probes_hooks_ports_and_signals_double_nothing_leak_nothing_and_settle():
    reached = events_of(
        explore(supervisor({"web": EQUIPPED}, v.Signal("SIGHUP")), commands=2, faults=1)
    )
    assert reached >= {v.PortAssigned, v.ProcessUnhealthy, v.HookEnded, v.SignalPassed}
    assert v.StopTimedOut in reached


def test_two_processes_never_have_one_fixed_port_at_once():
    def one_has_the_port(scene):
        return sum(bool(it.run and it.run.port) for it in scene.states(process).values()) <= 1

    fixed = v.Policy("never", ports=v.Ports(9, 9))
    model = supervisor({"old": fixed, "new": fixed}, invariants=[one_has_the_port])
    assert events_of(explore(model, commands=2, faults=0)) >= {v.PortAssigned, v.SpawnFailed}


def test_an_adoption_is_never_dropped_or_doubled():
    assert v.AdoptionBegun in events_of(
        explore(supervisor({"web": v.Policy()}, ADOPT), commands=2, faults=1)
    )


def test_dependents_start_last_and_stop_first():
    model = supervisor(PAIR, invariants=[down_signals_nothing_before_its_dependents_are_gone])
    assert v.DependentsStopped in events_of(explore(model, commands=2, faults=0))
    assert v.RestartDeferred in events_of(explore(model, commands=1, faults=1))


def test_what_comes_after_a_task_starts_only_on_its_success():
    def it_has_succeeded(scene):
        last = scene.state(process, "db").last_exit
        return not scene.state(process, "web").generation or bool(last and last.kind == "clean")

    policies = {**PAIR, "db": v.Policy("never", task=True, has_dependents=True)}
    model = supervisor(policies, invariants=[it_has_succeeded])
    steps = explore(model, commands=1, faults=1).transitions
    assert any(step.command == "NoteDependenciesMet" for step in steps)


def test_a_stop_that_does_not_wait_for_dependents_is_caught():
    hasty = {**PAIR, "db": v.Policy()}
    model = supervisor(hasty, invariants=[down_signals_nothing_before_its_dependents_are_gone])
    found = explore(model, commands=2, faults=0, strict=False).counterexample
    assert "down_signals_nothing_before_its_dependents_are_gone" in found.problem


def test_a_start_that_does_not_wait_for_its_dependencies_is_caught(monkeypatch):
    chain = {**PAIR, "last": v.Policy(after=("web",))}
    monkeypatch.setattr(family, "is_met", lambda state, epoch=0: True)
    found = explore(supervisor(chain), commands=1, faults=0, strict=False).counterexample
    assert "nothing_has_started_before_what_it_comes_after" in found.problem


def test_a_chain_of_three_settles_through_crashes_of_the_real_engine():
    policies = {
        "db": replace(EQUIPPED, has_dependents=True),
        "queue": v.Policy("on-failure", after=("db",), has_dependents=True),
        "web": replace(EQUIPPED, after=("queue",)),
    }
    model = supervisor(policies, v.Restart(), v.Stop(), v.Signal("SIGHUP"))
    assert simulate(model, histories=4, steps=80).histories == 4
