import pickle

import pytest

from durafold import (
    AttemptFailed,
    Handler,
    LimitExceeded,
    Refused,
    Retry,
    Send,
    Timer,
    UsageError,
    replace,
)
from durafold.testing import Counterexample, Model, Outcome, World, explore
from fixtures.examples.volume import Created, Request, Requested, volume
from tests.testing.examples import Cell, Do, Go, Say, careful, careless, cell, doing, table

UNBOUNDED = {"commands": None, "faults": None}


def done(effect: Do, attempt, scene):
    yield Outcome(Say("done"))


def task(handler=done, world=None, **options):
    machine = cell(table(new_go="busy", busy_done="over"), doing("busy"))
    return Model([machine], World(world, [handler]), commands=[Go()], **options)


def found(model, **bounds):
    return explore(model, strict=False, **bounds).counterexample


def never(phase, machine):
    return lambda scene: scene.state(machine, "a").phase != phase


def test_it_counts_the_states_of_the_machine_and_the_world_together():
    result = explore(careful(commands=[Request(1)]), faults=0)
    assert (result.states, result.complete, result.stuck) == (3, True, 0)
    # Failed, lost, delayed and crashed; all but the first two lead straight back to those three.
    assert explore(careful(commands=[Request(1)]), faults=1).states == 7


def test_several_keys_are_explored_in_every_order():
    model = Model([volume], careful().world, keys=["a", "b"], commands=[Request(1)])
    assert explore(model, faults=0).states == 3 * 3


def test_it_raises_a_shortest_counterexample(tmp_path):
    with pytest.raises(Counterexample, match="invariant one_file is broken") as raised:
        explore(careless(), save_to=tmp_path, **UNBOUNDED)
    assert len(raised.value.steps) == 3
    assert found(careless(), depth=2) is None
    assert found(careless(), faults=0) is None


def test_without_strict_it_returns_the_counterexample_and_saves_nothing():
    result = explore(careless(), strict=False)
    assert result.counterexample.path is None
    assert result.states > 3 and not result.complete


def test_the_story_of_a_counterexample_can_cross_to_another_process():
    story = found(careless())
    assert str(pickle.loads(pickle.dumps(story))) == str(story)


def test_the_bound_on_commands_is_exact():
    machine = cell(lambda state, word, ctx: Cell("n", state.number + 1))
    assert explore(Model([machine], commands=[Go()]), commands=5).states == 6


def test_a_state_first_reached_at_a_high_cost_is_still_explored_at_a_lower_one():
    machine = cell(table(new_go="there", new_walk="way", way_walk="there", there_go="bad"))

    def walk(scene):
        yield Outcome([Send(machine, "a", Say("walk"))])

    world = World(None, changes=[walk])
    model = Model([machine], world, commands=[Go()], invariants=[never("bad", machine)])
    assert len(found(model, commands=1).steps) == 3


def test_attempts_keep_their_key_and_are_uncertain_after_a_failure_or_a_crash():
    seen = set()

    def record(effect: Do, attempt, scene):
        seen.add((attempt.idempotency_key, attempt.number, attempt.uncertain))
        yield Outcome(Say("done"))

    explore(task(record), faults=1)
    assert len({key for key, _, _ in seen}) == 1
    assert {it[1:] for it in seen} == {(1, False), (2, True), (1, True)}


def test_an_effect_that_enters_again_gets_a_new_key_and_the_late_result_of_the_old_is_dropped():
    machine = cell(table(new_go="busy", busy_go="new", busy_done="over"), doing("busy"))

    def act(effect: Do, attempt, scene):
        yield Outcome(Say("done"), scene.world | {attempt.idempotency_key})

    def only_the_last_key_counts(scene):
        state = scene.state(machine, "a")
        return state.phase != "over" or len(scene.world) < 2

    world = World(frozenset(), [act])
    model = Model([machine], world, commands=[Go()], invariants=[only_the_last_key_counts])
    story = found(model).steps
    assert "key #1" in story[1] and "key #2, attempt 1) returns" in story[-1]


def test_a_delayed_reply_arrives_after_other_commands():
    def step(state, word, ctx):
        if word == "go":
            return replace(state, phase="busy", number=state.number + 1)
        return Cell("fresh" if word == str(state.number) else "stale")

    machine = cell(step, doing("busy"))

    def look(effect: Do, attempt, scene):
        yield Outcome(Say(str(scene.state(machine, "a").number)))

    world, invariants = World(None, [look]), [never("stale", machine)]
    story = found(Model([machine], world, commands=[Go()], invariants=invariants)).steps
    assert "its reply is delayed" in story[1] and story[3].startswith("at last")


def test_a_result_may_be_a_list_of_sends_to_several_machines_which_commit_together():
    def refuse(state, word, ctx):
        if state.phase:
            raise Refused("taken")
        return Cell("taken")

    seat = cell(refuse, name="seat")
    guest = cell(table(new_go="busy", busy_done="seated"), doing("busy"), name="guest")

    def sit(effect: Do, attempt, scene):
        yield Outcome([Send(guest, attempt.key, Say("done")), Send(seat, "1", Go())])

    def seated(scene):
        return [it.phase for it in scene.states(guest).values()].count("seated")

    model = Model(
        [guest, seat],
        World(None, [sit]),
        keys={guest: ["a", "b"]},
        commands=[Go()],
        invariants=[lambda scene: seated(scene) == len(scene.states(seat))],
        settled=lambda scene: seated(scene) == 1 or not scene.pending(),
    )
    assert any(it.machine is seat for it in explore(model).transitions)


def test_a_bounded_policy_parks_an_effect_and_an_operator_retries_it():
    def impatient(effect: Do, attempt, scene):
        assert attempt.number < 3
        yield Outcome(Say("done"))

    story = found(task(Handler(impatient, retry=Retry(attempts=2))))
    assert story.steps[-1] == "an operator retries cell 'a'"
    assert "Do is parked" in str(story)


def test_on_failure_is_committed_with_each_failed_attempt():
    machine = cell(table(new_go="busy", busy_done="over", busy_ouch="hurt"), doing("busy"))
    handler = Handler(done, on_failure=lambda effect, message: Say("ouch"))
    model = Model([machine], World(None, [handler]), invariants=[never("hurt", machine)])
    assert found(model).steps[-1].endswith("fails without reaching the world")


def test_on_give_up_is_committed_with_the_last_failed_attempt():
    machine = cell(table(new_go="busy", busy_done="over", busy_ouch="hurt"), doing("busy"))
    handler = Handler(done, retry=Retry(attempts=2), on_give_up=lambda *_: Say("ouch"))
    model = Model([machine], World(None, [handler]), invariants=[never("hurt", machine)])
    assert sum("fails without reaching the world" in it for it in found(model).steps) == 2


def test_giving_up_is_certain_only_if_no_fault_came_between_the_refusals():
    def declined(effect: Do, attempt, scene):
        yield Outcome(AttemptFailed("declined", uncertain=False))

    def give_up(effect, message, uncertain):
        return Say("ouch" if uncertain else "done")

    machine = cell(table(new_go="busy", busy_done="over", busy_ouch="hurt"), doing("busy"))
    handler = Handler(declined, retry=Retry(attempts=3), on_give_up=give_up)
    model = Model([machine], World(None, [handler]), invariants=[never("hurt", machine)])
    assert explore(model, faults=0).complete
    assert found(model)


def test_it_reports_the_states_that_can_never_settle():
    def once_only(effect: Do, attempt, scene):
        yield Outcome(AttemptFailed("409")) if scene.world else Outcome(Say("done"), True)

    assert explore(task(once_only, False), faults=0).stuck == 0
    result = explore(task(once_only, False), faults=1, strict=False)
    assert result.complete and result.stuck == 2
    assert "2 of 8 states can never settle. After step 2" in result.counterexample.problem
    assert "its reply is lost" in result.counterexample.steps[1]
    assert "goes round in circles" in result.counterexample.problem


def test_settling_may_not_depend_on_a_fault_or_on_a_user():
    def by_luck(effect: Do, attempt, scene):
        yield Outcome(Say("done"), fault=True)

    assert "nothing more can happen" in found(task(by_luck), **UNBOUNDED).problem
    machine = cell(table(new_go="busy", busy_go="over"), doing("busy"))
    assert "which has no handler" in str(found(Model([machine], commands=[Go()])))


def test_a_leak_is_a_state_that_does_not_settle():
    machine = cell(table(new_go="busy", busy_done="over", busy_go="gone"), doing("busy"))

    def acquire(effect: Do, attempt, scene):
        yield Outcome(Say("done"), True)

    def nothing_leaks(scene):
        assert not scene.world or scene.state(machine, "a").phase == "over", "it is held"

    model = Model([machine], World(False, [acquire]), commands=[Go()], settled=nothing_leaks)
    assert found(model).problem.endswith("nothing_leaks says: it is held")


def ticking(keeps_start):
    def step(state, word, ctx):
        return Cell("on", state.number or keeps_start * int(ctx.now), ctx.now + 1, ctx.new_id())

    machine = cell(step, lambda state: [Timer(state.at, Say("tick"))])
    return Model([machine], commands=[Go()], settled=lambda scene: True)


def test_fresh_ids_and_the_passing_of_time_make_no_new_states():
    assert explore(ticking(False), commands=None, faults=0).states == 2


def test_an_age_that_grows_without_end_is_named_and_a_horizon_bounds_it():
    with pytest.raises(LimitExceeded, match=r"more than 100 states.*varies most is number of cell"):
        explore(ticking(True), faults=0, max_states=100)
    assert not explore(ticking(True), faults=0, max_states=100, strict=False).complete
    assert explore(ticking(True), faults=0, horizon=5).states == 1 + 7


def test_states_with_the_same_ids_in_other_places_are_told_apart():
    def step(state, word, ctx):
        if not state.phase:
            return Cell(first := ctx.new_id(), id=first if word == "same" else ctx.new_id())
        return None

    assert explore(Model([cell(step)], commands=[Say("same"), Say("other")])).states == 3


def test_a_later_timer_overtakes_an_earlier_one_only_as_a_fault():
    def step(state, word, ctx):
        if word == "go":
            return None if state.phase else Cell("set", at=ctx.now)
        return Cell(word, at=ctx.now - state.at)

    def timers(state):
        both = [Timer(state.at + 10, Say("first")), Timer(state.at + 20, Say("second"))]
        return both if state.phase == "set" else []

    machine = cell(step, timers)
    model = Model([machine], invariants=[never("second", machine)])
    assert explore(model, faults=0).transitions[-1].after == Cell("first", at=10.0)
    assert found(model).steps[-1] == "20 s pass, and a timer of cell 'a' sends Say(word='second')"


def test_time_passes_by_the_waits_of_the_model():
    def step(state, word, ctx):
        if not state.phase:
            return Cell("new", at=ctx.now)
        return Cell("old") if ctx.now - state.at > 3600 else None

    machine = cell(step)
    options = {"commands": [Go()], "invariants": [never("old", machine)]}
    assert found(Model([machine], waits=[1200], **options)) is None
    assert found(Model([machine], waits=[3601], **options)).steps[1] == "3601 s pass"


def test_a_change_whose_command_is_refused_leaves_the_world_as_it_was():
    def call(scene):
        yield Outcome([Send(volume, "a", Request(scene.world + 1))], scene.world + 1)

    world = World(0, changes=[call])
    model = Model([volume], world, commands=[], settled=lambda scene: scene.world <= 1)
    assert explore(model, faults=0).states == 2


def test_the_invariants_of_a_machine_and_its_exceptions_are_counterexamples():
    def small(state):
        assert state.number < 2, "too many"

    counting = cell(lambda state, word, ctx: Cell("n", state.number + 1), invariants=[small])
    assert "cell 'a' breaks invariant small (too many" in found(Model([counting])).problem
    story = found(Model([cell(lambda state, word, ctx: 1 / 0)]))
    assert story.problem.startswith("decide of cell 'a' failed: ZeroDivisionError")
    assert story.steps == ["send Go() to cell 'a'"]


def test_the_transitions_are_enough_to_draw_the_machine():
    edges = {
        (it.before.phase, it.command, *map(type, it.events), it.after.phase)
        for it in explore(careful()).transitions
    }
    assert edges == {
        ("absent", "Request", Requested, "creating"),
        ("creating", "Confirm", Created, "ready"),
    }


def test_a_wrong_argument_is_named():
    with pytest.raises(UsageError, match="explore takes a Model"):
        explore(volume)
    with pytest.raises(UsageError, match="faults must be a whole number"):
        explore(careful(), faults=-1)
