"""Two leases in one scope, with a holder that dies and releases that fail or lose their replies."""

from typing import NamedTuple

import pytest

from durafold import AttemptFailed, Context, Handler, Machine, Retry, Send
from durafold.kits.cleanup import handlers as effects
from durafold.kits.cleanup import model
from durafold.kits.cleanup.model import (
    CleanupCommand,
    CleanupEvent,
    CleanupFailed,
    Guard,
    Hold,
    LeaseTaken,
    NoteFailure,
    NoteHolderGone,
    NoteReleased,
    NoteWaitEnded,
    OutliveHolder,
    Release,
    ReleaseResource,
    Resource,
    Scope,
)
from durafold.testing import Counterexample, Model, Outcome, World, check, explore
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

HOLDER = "7@100@boot"
PROCESS, FOLDER, BOX = Resource("process", "p"), Resource("folder", "f"), Resource("box", "b")


class Things(NamedTuple):
    existing: frozenset = frozenset()
    holder_lives: bool = True
    folder_wanted: bool = False


def build(cleanup):
    def leases(scene):
        return scene.state(cleanup, "a").leases

    def release(effect: ReleaseResource, attempt, scene):
        world, resource = scene.world, effect.resource
        if resource == FOLDER:
            assert PROCESS not in world.existing, "the steps ran out of order"
        done = NoteReleased(effect.lease, resource)
        yield Outcome(done, world._replace(existing=world.existing - {resource}))
        yield Outcome(AttemptFailed("busy"), fault=True)

    def outlive(effect: OutliveHolder, attempt, scene):
        if not scene.world.holder_lives:
            yield Outcome(NoteHolderGone(effect.lease, effect.holder))

    def what_is_recorded_is_acquired(scene):
        for lease in leases(scene):
            if not lease.releasing and (scene.world.holder_lives or not lease.holder):
                for resource in set(lease.resources) - scene.world.existing:
                    existing = scene.world.existing | {resource}
                    yield Outcome(world=scene.world._replace(existing=existing))

    def the_holder_dies(scene):
        if scene.world.holder_lives:
            yield Outcome(world=scene.world._replace(holder_lives=False), fault=True)

    def the_folder_is_kept(scene):
        if not scene.world.folder_wanted and scene.state(cleanup, "a").lease("job"):
            keep = Send(cleanup, "a", Release("job", ("folder",)))
            yield Outcome([keep], scene.world._replace(folder_wanted=True), fault=True)

    def whatever_exists_is_in_a_lease(scene):
        listed = {it for lease in leases(scene) for it in lease.resources}
        return scene.world.existing <= listed | ({FOLDER} if scene.world.folder_wanted else set())

    def only_the_living_hold_anything(scene):
        alive = scene.world.holder_lives
        return all(not it.releasing and (alive or not it.holder) for it in leases(scene))

    real = effects.HANDLERS[0]
    handlers = [Handler(release, retry=Retry(attempts=2), on_failure=real.on_failure), outlive]
    changes = [what_is_recorded_is_acquired, the_holder_dies, the_folder_is_kept]
    return Model(
        [cleanup],
        World(Things(), handlers, changes),
        commands=[
            Hold("job", (PROCESS, FOLDER), HOLDER),
            Hold("box", (BOX,)),
            Release("job"),
            Release("box"),
        ],
        invariants=[whatever_exists_is_in_a_lease],
        settled=only_the_living_hold_anything,
    )


def test_nothing_leaks_and_no_lease_is_taken_in_a_blocked_scope():
    result = explore(build(model.cleanup), commands=3, faults=2)
    assert result.complete
    taken = [it for it in result.transitions if any(type(e) is LeaseTaken for e in it.events)]
    assert taken and not any(it.before.leftovers for it in taken)


def test_nothing_leaks_on_the_real_engine_through_crashes():
    assert check(build(model.cleanup), histories=15).histories == 15


class Documents(NamedTuple):
    asked: bool = False
    """Whether somebody has asked for the release since they last heard of a setback."""
    holder_lives: bool = True
    taken: bool = False
    requests: int = 3


def guarding(cleanup):
    def release(effect: ReleaseResource, attempt, scene):
        assert effect.resource != FOLDER or scene.world.asked, "released behind the caller's back"
        yield Outcome(NoteReleased(effect.lease, effect.resource))
        yield Outcome(AttemptFailed("busy"), fault=True)

    def outlive(effect: OutliveHolder, attempt, scene):
        if not scene.world.holder_lives:
            yield Outcome(NoteHolderGone(effect.lease, effect.holder))

    def callers(scene):
        world, lease = scene.world, scene.state(cleanup, "a").lease("job")
        if not world.taken:
            taking = Hold("job", (PROCESS, FOLDER), HOLDER), Guard("job", ("folder",))
            yield Outcome([Send(cleanup, "a", it) for it in taking], world._replace(taken=True))
        if lease and world.requests:
            after = world._replace(asked=True, requests=world.requests - 1)
            yield Outcome([Send(cleanup, "a", Release("job"))], after)
        if lease and world.asked:
            timeout = [Send(cleanup, "a", NoteWaitEnded("job"))]
            yield Outcome(timeout, world._replace(asked=False), fault=True)
        if lease and world.holder_lives:
            yield Outcome(world=world._replace(holder_lives=False), fault=True)

    def only_what_is_guarded_waits(scene):
        return scene.state(cleanup, "a").leftovers in ((), (FOLDER,))

    real = effects.HANDLERS[0]
    handlers = [Handler(release, retry=Retry(attempts=2), on_failure=real.on_failure), outlive]
    world = World(Documents(), handlers, [callers])
    return Model([cleanup], world, commands=[], settled=only_what_is_guarded_waits)


def test_a_guarded_kind_is_never_released_unasked_and_holds_up_nothing_before_it():
    result = explore(guarding(model.cleanup), faults=3)
    assert result.complete
    failed = [it for it in result.transitions if any(type(e) is CleanupFailed for e in it.events)]
    assert failed and not any(
        effect.resource == FOLDER for it in failed for effect in model.pending(it.after)
    )


def test_a_guard_that_ignores_a_wait_that_ran_out_is_caught(tmp_path):
    def decide(state: Scope, command: CleanupCommand, ctx: Context) -> list[CleanupEvent]:
        return [] if isinstance(command, NoteWaitEnded) else model.decide(state, command, ctx)

    faulty = Machine("cleanup", Scope, decide, model.evolve, model.pending)
    with pytest.raises(Counterexample, match="behind the caller's back"):
        explore(guarding(faulty), save_to=tmp_path)


def test_a_lease_that_gives_up_after_its_last_retry_is_caught(tmp_path):
    def decide(state: Scope, command: CleanupCommand, ctx: Context) -> list[CleanupEvent]:
        if isinstance(command, NoteFailure) and state.lease(command.lease).failures:
            command = NoteReleased(command.lease, command.resource)
        return model.decide(state, command, ctx)

    faulty = Machine("cleanup", Scope, decide, model.evolve, model.pending)
    with pytest.raises(Counterexample, match="whatever_exists_is_in_a_lease"):
        explore(build(faulty), save_to=tmp_path)
