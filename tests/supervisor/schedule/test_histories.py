"""The schedule machine with its real reactions, and the process and owner machines."""

import pytest

from durafold import Send
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process import choosing, roster
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import scaling
from durafold.supervisor.process.state import Timing, is_at_rest
from durafold.supervisor.release.vocabulary import Member
from durafold.supervisor.schedule import model as m
from durafold.supervisor.schedule.model import schedule
from durafold.supervisor.schedule.reactions import reactions
from durafold.testing import Model, Outcome, explore, simulate
from tests.supervisor.process import world as base
from tests.supervisor.process.stand_ins import Switch, active, without_releases
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough


def no_two_runs_overlap(scene):
    return sum(child.present for child in scene.world.children) <= 1


def each_generation_is_one_recorded_run(scene):
    states = scene.states(process).values()
    return sum(it.generation + it.start_owed for it in states) == scene.state(schedule, "job").count


def no_slot_is_left_waiting(scene):
    state = scene.state(schedule, "job")
    is_tracked = all(not is_at_rest(scene.state(process, it.process)) for it in state.running)
    return state.slot is None and not state.is_asked_for and is_tracked


def a_run_ends(scene):
    """No fault, so that a history has room for several runs."""
    for child in scene.world.children:
        if child.running:
            yield Outcome(world=scene.world.put(child._replace(exit=(0, None, scene.now))))


def supervisor(overlap=False, verbs=False, invariants=(no_two_runs_overlap,)):
    timing = Timing("@hourly", "UTC", overlap)
    policy = v.Policy("never", task=True, autostart=False, schedule=timing, role="companion")
    keep_up, choice = Send(owner, KEY, o.KeepUp()), choosing.Choice([], {"job": timing})

    def deploy(scene, id):
        declare = {f"job:{id}": v.Declare("spec", policy, scene.world.realm)}
        return [Send(active, "it", Switch(id)), *scaling.declare(scene.states(process), declare)]

    def operations(scene):
        states, id = scene.states(process), scene.state(active, "it").id
        if scene.state(owner, KEY).phase == "down":
            claim = Send(owner, KEY, o.Claim(1, scene.world.realm, revived=False))
            yield [claim, keep_up, *deploy(scene, id or "v1")]
            return
        if id == "v1":
            yield [keep_up, *deploy(scene, "v2"), Send(process, "job:v1", v.Stop("removed"))]
        if verbs:
            # The checker may send these much later, so they name all that there can be by then.
            every = dict.fromkeys(("job:v1", "job:v2"), v.Process(policy=policy))
            stops = [Send(process, key, v.Stop()) for key in every]
            yield [keep_up, *choosing.start(states, choice, run_now=True)]
            yield [*choosing.stop({}, choice), *stops]
            yield [Send(owner, KEY, o.ShutDown()), *roster.shut_down(every, keep=False)]

    own = [without_releases(it, (Member("job", "spec", policy),)) for it in reactions()]
    return Model(
        [*base.MACHINES, schedule, active],
        base.world(base.System(), own, [a_run_ends, base.the_owner_is_killed_and_revived]),
        commands=[operations],
        invariants=[*invariants, each_generation_is_one_recorded_run, base.no_child_is_forgotten],
        settled=no_slot_is_left_waiting,
    )


def test_no_order_of_slots_a_deploy_and_a_kill_overlaps_loses_or_doubles_a_run():
    found = explore(supervisor(), commands=2, faults=1, depth=11)
    reached = {type(event) for step in found.transitions for event in step.events}
    assert reached >= {m.RunBegun, m.RunEnded, m.RunSkipped, v.RemovalDeferred}
    assert v.StopBegun not in reached


def test_the_explorer_would_notice_an_overlap():
    found = explore(supervisor(overlap=True), commands=1, faults=0, depth=12, strict=False)
    assert "no_two_runs_overlap" in found.counterexample.problem


def test_start_stop_and_down_overlap_nothing_through_crashes_of_the_real_engine():
    assert simulate(supervisor(verbs=True), histories=4, steps=80).histories == 4
