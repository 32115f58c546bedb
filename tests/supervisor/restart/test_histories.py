"""Rolling restarts with their real reactions, and the process and owner machines."""

import pytest

from durafold import Send
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process import choosing, roster
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.restart import model as m
from durafold.supervisor.restart.model import restart
from durafold.supervisor.restart.reactions import reactions
from durafold.testing import Model, explore, simulate
from tests.supervisor.process import family_world
from tests.supervisor.process import world as base
from tests.supervisor.process.stand_ins import active, without_releases
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

KEYS = ["web#0", "web#1"]


def at_most_one_is_being_replaced(scene):
    """Only for a world in which nothing but a restart stops a replica."""
    states = scene.states(process).values()
    return sum(it.generation + it.start_owed > 1 and not family.is_met(it) for it in states) <= 1


def it_has_ended(scene):
    return not m.is_rolling(scene.state(restart, "web"))


def supervisor(changes, invariants, probe=None, stops=False):
    policy = v.Policy("never", replicas=2, ready=probe)
    keep_up = Send(owner, KEY, o.KeepUp())

    def operations(scene):
        states, realm = scene.states(process), scene.world.realm
        if not states:
            claim = Send(owner, KEY, o.Claim(1, realm, revived=False))
            yield [claim, *roster.apply(states, {"web": v.Declare("spec", policy, realm)})]
        elif all(it.generation > 1 or family.is_met(it) for it in states.values()):
            yield [keep_up, *choosing.restart(states, choosing.Choice(KEYS, {}))]
            yield from (Send(process, key, v.Stop()) for key in KEYS if stops)

    own = [family_world.check, *map(without_releases, reactions())]
    return Model(
        [*base.MACHINES, restart, active],
        base.world(base.System(), own, changes),
        commands=[operations],
        invariants=[base.no_process_is_doubled, *invariants],
        settled=it_has_ended,
    )


def test_one_replica_is_out_at_a_time_whenever_the_owner_is_killed_or_a_spawn_fails():
    model = supervisor([base.the_owner_is_killed_and_revived], [at_most_one_is_being_replaced])
    steps = explore(model, commands=2, faults=1).transitions
    ends = {it.outcome for step in steps for it in step.events if isinstance(it, m.RollEnded)}
    assert ends == {"done", "failed"}


def test_the_explorer_would_notice_replicas_that_restart_together(monkeypatch):
    monkeypatch.setattr(choosing, "rolling", lambda states, keys: {})
    model = supervisor([], [at_most_one_is_being_replaced])
    found = explore(model, commands=2, faults=0, strict=False).counterexample
    assert "at_most_one_is_being_replaced" in found.problem


def test_it_comes_to_an_end_through_exits_stops_and_crashes_of_the_real_engine():
    changes = [base.a_child_ends, base.the_owner_is_killed_and_revived]
    model = supervisor(changes, [], v.Probe("tcp", "target", 1, 1), stops=True)
    assert simulate(model, histories=4, steps=80).histories == 4
