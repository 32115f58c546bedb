"""A session and its lease, with two processes, starts and closes that fail, and lost replies."""

from typing import NamedTuple

import pytest

from durafold import AttemptFailed, Handler, Reaction, Retry, Send
from durafold.kits.cleanup.model import NoteHolderGone, OutliveHolder, ReleaseResource, cleanup
from durafold.kits.cleanup.model import NoteReleased as NoteStepDone
from durafold.kits.session import handlers as effects
from durafold.kits.session import model, reactions
from durafold.kits.session.model import (
    Cancel,
    Close,
    NoteLeased,
    NoteNotReleased,
    NoteReleased,
    NoteStarted,
    NoteStartFailed,
    Open,
    OpenEnded,
    Reclaim,
    RunEnded,
    StartClient,
    TakeLease,
    session,
)
from durafold.testing import Counterexample, Model, Outcome, World, check, explore
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

NAME, SCOPE = "main", "session/main"
MORTAL, SURVIVOR = "7@100@boot", "8@100@boot"


class Host(NamedTuple):
    clients: frozenset = frozenset()
    """The runs that have something outside, which outlives their holder."""
    alive: frozenset = frozenset({MORTAL, SURVIVOR})


def on_failure_of(effect):
    return next(it.on_failure for it in effects.HANDLERS if effect in it._effects)


def build(leasing=reactions.take_lease):
    def start(effect: StartClient, attempt, scene):
        if effect.holder in scene.world.alive:
            world = scene.world._replace(clients=scene.world.clients | {effect.run})
            yield Outcome(NoteStarted(effect.run), world)
            yield Outcome(NoteStartFailed(effect.run, "no"), world, fault=True, note="half made")

    def close(effect: ReleaseResource, attempt, scene):
        world = scene.world._replace(clients=scene.world.clients - {effect.resource.name})
        yield Outcome(NoteStepDone(effect.lease, effect.resource), world)
        yield Outcome(AttemptFailed("stuck"), fault=True)

    def outlive(effect: OutliveHolder, attempt, scene):
        if effect.holder not in scene.world.alive:
            yield Outcome(NoteHolderGone(effect.lease, effect.holder))

    def reclaiming(scene):
        holder = scene.state(session, NAME).holder
        gone = holder is not None and holder not in scene.world.alive
        return [Send(session, NAME, Reclaim(holder))] if gone else []

    def closing(scene, caller):
        run = scene.state(session, NAME).run
        handing = reactions.handing_over(NAME, run.id)
        return [*reclaiming(scene), Send(session, NAME, Close(caller)), *handing]

    def calls(scene):
        state = scene.state(session, NAME)
        for caller in sorted(scene.world.alive):
            for target in ("a", "b") if caller == MORTAL else ("b",):
                yield [*reclaiming(scene), Send(session, NAME, Open("open", target, caller))]
            if state.run is not None:
                yield closing(scene, caller)
        if state.opening is not None:
            yield Send(session, NAME, Cancel("open"))
            yield Send(session, NAME, NoteNotReleased(state.run.id))  # Its caller's timeout.

    def a_process_dies(scene):
        if MORTAL in scene.world.alive:
            yield Outcome(world=scene.world._replace(alive=frozenset({SURVIVOR})), fault=True)

    def the_survivor_uses_the_session(scene):
        if reclaiming(scene):
            yield Outcome(closing(scene, SURVIVOR))

    def no_client_starts_over_the_leftovers_of_another(scene):
        return len(scene.world.clients) <= 1

    def every_client_is_in_a_lease(scene):
        return scene.world.clients <= {it.name for it in scene.state(cleanup, SCOPE).leases}

    def the_open_run_has_its_client_and_its_lease_is_held(scene):
        if (run := scene.state(session, NAME).run) is None or run.phase != "open":
            return True
        if run.holder not in scene.world.alive:
            return True
        lease = scene.state(cleanup, SCOPE).lease(run.id)
        return run.id in scene.world.clients and lease is not None and not lease.releasing

    def only_an_open_run_of_the_living_has_anything(scene):
        run = scene.state(session, NAME).run
        is_open = run is not None and run.phase == "open" and run.holder in scene.world.alive
        leases = {it.name for it in scene.state(cleanup, SCOPE).leases}
        wanted = {run.id} if is_open else set()
        owed = [it for it in scene.pending() if not isinstance(it, OutliveHolder)]
        return not owed and scene.world.clients == leases == wanted

    handlers = [
        Reaction(leasing),
        Handler(start, on_failure=on_failure_of(StartClient)),
        Handler(close, retry=Retry(attempts=1), on_failure=on_failure_of(ReleaseResource)),
        Reaction(reactions.hand_over),
        Reaction(reactions.await_release),
        outlive,
    ]
    return Model(
        [session, cleanup],
        World(Host(), handlers, [a_process_dies, the_survivor_uses_the_session]),
        commands=[calls],
        invariants=[
            no_client_starts_over_the_leftovers_of_another,
            every_client_is_in_a_lease,
            the_open_run_has_its_client_and_its_lease_is_held,
        ],
        settled=only_an_open_run_of_the_living_has_anything,
    )


@pytest.fixture
def ignoring_failed_cleanup(monkeypatch):
    def decide(state, command, ctx):
        if isinstance(command, NoteNotReleased):
            command = NoteReleased(command.run)
        return model.decide(state, command, ctx)

    monkeypatch.setattr(session, "decide", decide)


def unfenced(effect: TakeLease, reader):
    if reader.state(cleanup, SCOPE).leases:
        return NoteLeased(effect.run)
    return reactions.take_lease(effect, reader)


def test_there_is_never_a_second_client_and_none_is_leaked():
    result = explore(build(), commands=3, faults=2)
    assert result.complete
    events = [event for it in result.transitions for event in it.events]
    assert {it.verdict for it in events if isinstance(it, OpenEnded)} == set(model.Verdict.__args__)
    assert {it.reason for it in events if isinstance(it, RunEnded)} == set(model.Ending.__args__)
    assert any(
        it.after.opening.stage == "reopening"
        for it in result.transitions
        if getattr(it.after, "opening", None)
    )


def test_no_client_is_doubled_or_leaked_on_the_real_engine_through_crashes():
    assert check(build(), histories=15).histories == 15


def test_a_new_client_started_over_pending_cleanup_is_caught(ignoring_failed_cleanup, tmp_path):
    faulty = build(unfenced)
    with pytest.raises(Counterexample, match="no_client_starts_over_the_leftovers_of_another"):
        explore(faulty, save_to=tmp_path)


def test_the_lease_refuses_that_client_even_if_the_session_would_start_it(ignoring_failed_cleanup):
    assert explore(build(), commands=2).complete
