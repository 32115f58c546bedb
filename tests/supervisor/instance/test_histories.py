"""Never two writers of one database, and never a fresh boot over existing data.

`python -m tests.supervisor.instance.test_histories` goes deeper, for some minutes.
"""

import pytest

from durafold import Context, Machine, Refused, replace
from durafold.supervisor.instance import model, reactions
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.rules import replica
from durafold.supervisor.instance.state import Instance, Match, Move, WakeCycle
from durafold.testing import Counterexample, check, explore, simulate
from tests.supervisor.instance.world import EAST, WEST, build, setup_of
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

EVERYTHING = ("wake", "park", "move", "cancel", "down")
LOST = "no_acknowledged_write_is_lost"


def test_waking_parking_and_going_down_lose_no_write_and_never_boot_fresh_over_data():
    world = build(instance, writes=1, wishes=("wake", "down"))
    assert explore(world, commands=3, faults=1).states > 500


def test_a_removal_ends_with_every_write_in_the_replica_whichever_step_fails():
    found = explore(build(instance, writes=1, wishes=("remove", "add")), commands=3, faults=1)
    assert any(v.InstanceRemoved() in step.events for step in found.transitions)


def test_a_spoiled_replica_is_rebuilt_whichever_step_of_that_fails():
    assert explore(build(instance, writes=1, wishes=()), commands=1, faults=3).states > 500


def test_a_launch_that_a_reboot_cuts_short_loses_no_write_and_settles():
    found = explore(build(instance, writes=1, wishes=(), reboots=True), commands=1, faults=1)
    assert any(v.ParkBegun("reboot") in step.events for step in found.transitions)


def test_moves_there_and_back_never_have_two_writers():
    assert explore(build(instance, writes=1, wishes=("move",)), commands=3, faults=0).states > 500


def test_a_move_that_meets_a_fault_leaves_one_supervisor_with_all_the_data():
    assert explore(build(instance, writes=0, wishes=("move",)), commands=2, faults=1).states > 500


def test_supervisors_that_share_a_store_and_are_both_asked_never_have_two_writers(
    tmp_path, planted
):
    def ignore_the_claim(state, command):
        surveyed = isinstance(command, v.NoteSurveyed)
        return state, replace(command, claimed_by=None) if surveyed else command

    options = {"writes": 1, "wishes": ("wake",), "shared": True}
    assert explore(build(instance, **options), commands=2, faults=0).states > 200
    with pytest.raises(Counterexample, match="never_two_writers"):
        explore(build(planted(ignore_the_claim), **options), commands=2, faults=0, save_to=tmp_path)


def test_no_move_begins_while_litestream_or_the_app_may_be_spawning_without_strictness():
    setup, ctx = setup_of(EAST), Context(key=EAST, now=0.0, new_id=lambda: "id")
    waking = ("vetting", "promoting", "restoring", "attaching", "launching")
    for step in (*waking, "comparing", "rebuilding", "rechecking"):
        with pytest.raises(Refused, match="is starting"):
            model.decide(
                Instance(setup, stint=WakeCycle("s", setup, step)), v.BeginMove("m", "t"), ctx
            )


def test_a_source_does_not_take_the_copy_of_its_own_abandoned_move_for_an_unknown_one():
    setup, some = setup_of(EAST), v.Holdings(1, 1)
    state = Instance(setup, withdrawals=(Move("m", WEST, setup),))
    found = v.NoteSurveyed("s", False, some, some, staged_by="m")
    assert replica.choose_origin(state, setup, found) == v.RestoreBegun(1)


def test_a_log_that_confirmed_a_transaction_without_a_comparison_gets_one_before_the_removal():
    setup, ctx = setup_of(EAST), Context(key=EAST, now=0.0, new_id=lambda: "id")
    state = Instance(setup, stint=WakeCycle("s", setup, "detaching"), local=EAST, confirmed=EAST)
    assert model.decide(state, v.NoteDone("s", "detaching"), ctx) == [v.ComparisonBegun()]


def test_the_real_engine_keeps_the_same_promises_through_crashes():
    simulate(build(instance, wishes=EVERYTHING), histories=6, steps=80)


@pytest.fixture
def planted(monkeypatch):
    def plant(twist):
        """The machine, with `twist(state, command)` giving what its `decide` sees."""

        def decide(state, command: v.InstanceCommand, ctx) -> list[v.InstanceEvent]:
            return model.decide(*twist(state, command), ctx)

        machine = Machine("instance", Instance, decide, model.evolve, model.pending)
        monkeypatch.setattr(reactions, "instance", machine)
        return machine

    return plant


def forget_the_transaction(state, command):
    return replace(state, txid=0) if isinstance(command, v.NoteSurveyed) else state, command


def give_up_on_a_handover(state, command):
    if isinstance(command, v.CancelMove) and state.move:
        command = v.Reclaim()
    return state, command


def taking_for_a_match(kind, step):
    def twist(state, command):
        if isinstance(command, kind) and command.step == step:
            command = v.NoteMatched(command.stint, step, Match(state.txid, ""))
        return state, command

    return twist


@pytest.mark.parametrize(
    ("twist", "wishes", "bounds", "caught"),
    [
        (forget_the_transaction, ("wake",), (2, 1), "a fresh boot over existing data"),
        (give_up_on_a_handover, ("move", "cancel"), (3, 0), "never_two_writers"),
        (taking_for_a_match(v.NoteDiffered, "comparing"), (), (1, 1), LOST),
        (taking_for_a_match(v.NoteFailed, "comparing"), (), (1, 2), LOST),
        (taking_for_a_match(v.NoteDiffered, "rechecking"), (), (1, 2), LOST),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, planted, twist, wishes, bounds, caught):
    lossy = twist is forget_the_transaction
    world = build(planted(twist), writes=int(not wishes or lossy), wishes=wishes, disk_loss=lossy)
    with pytest.raises(Counterexample, match=caught):
        explore(world, commands=bounds[0], faults=bounds[1], save_to=tmp_path)


def test_a_lost_replica_never_leads_to_a_fresh_boot():
    world = build(instance, writes=1, wishes=("wake",), disk_loss=True)
    assert explore(world, commands=2, faults=1).states > 100


if __name__ == "__main__":
    for wishes, commands, faults in (
        (("wake", "park", "down"), 4, 2),
        (("remove", "add", "wake", "down"), 4, 2),
        (("move",), 3, 1),
        (("move",), 2, 2),
        (("move", "cancel", "wake"), 3, 1),
        (("move", "cancel"), 4, 0),
    ):
        world = build(instance, writes=1, wishes=wishes)
        found = explore(world, commands=commands, faults=faults, max_states=1_000_000)
        print(wishes, commands, faults, found.states, "states", flush=True)
    for commands, faults in ((3, 0), (2, 1)):
        world = build(instance, writes=1, wishes=("wake", "move"), shared=True)
        found = explore(world, commands=commands, faults=faults, max_states=1_000_000)
        print("one store", commands, faults, found.states, "states", flush=True)
    simulate(build(instance, wishes=EVERYTHING), histories=300, steps=150)
    print(check(build(instance, wishes=EVERYTHING), histories=30, steps=100).histories)
