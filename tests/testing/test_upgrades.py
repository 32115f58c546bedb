"""A model with new code, as a user writes one, and effects that declare their identity."""

import sys
import types

import pytest

from durafold import DefinitionError, Machine, Send, Stranded, UsageError
from durafold.blocking import open_engine
from durafold.testing import Counterexample, Model, Outcome, World, check, explore, given, simulate
from tests.model import upgrade_workload as u

thorough = pytest.mark.thorough
EACH_WAY = [explore, pytest.param(simulate, marks=thorough), pytest.param(check, marks=thorough)]
each_way = pytest.mark.parametrize("how", EACH_WAY)


def run(how, model, **options):
    bounds = {"commands": 2, "faults": 1} if how is explore else {"histories": 8, "steps": 20}
    return how(model, **bounds | options)


@pytest.fixture
def failure(tmp_path):
    def fail(how, model):
        with pytest.raises(Counterexample) as raised:
            run(how, model, save_to=tmp_path, **({} if how is explore else {"histories": 300}))
        return raised.value

    return fail


def against(new, **options):
    options = {"commands": [u.Place(), u.Note()]} | options
    return Model([u.plain], World(None, [u.provide]), new=[new], **options)


def test_an_operator_who_pairs_the_changed_effects_charges_nobody_twice():
    assert run(explore, u.counting("a typo"), commands=1).complete


def test_an_operator_who_takes_them_for_other_work_does(failure):
    asked = []
    found = failure(
        explore, u.counting("a typo", same_work=lambda old, new: asked.append((old, new)))
    )
    assert found.problem == "invariant nobody_is_charged_twice is broken"
    assert any("an operator settles order 'a'" in step for step in found.steps)
    assert set(asked) == {(u.Charge(100, "diner"), u.Charge(100, "dinner"))}


def test_the_log_of_a_counterexample_opens_with_the_new_code(failure):
    new = u.EDITS["a new event"][1]
    found = failure(
        explore, against(new, invariants=[lambda it: it.states(u.plain) == it.states(new)])
    )
    assert "Gifted()" in str(found)
    with open_engine(found.path, [new]) as engine:
        assert engine.state(new, "a").points == 1


@each_way
def test_new_code_that_cannot_read_an_old_event_is_caught(failure, how):
    found = failure(how, against(u.in_cents(lambda fields: {"cents": fields["sum"]})))
    assert found.problem.startswith("new code strands order 'a'") and "KeyError" in found.problem


@each_way
def test_a_new_pending_that_raises_on_an_old_state_is_caught(failure, how):
    def pending(state) -> list[u.Charge]:
        assert not state.points
        return u.plain.pending(state)

    found = failure(how, against(Machine("order", u.Order, u.decide, u.evolve, pending)))
    assert "pending of order 'a' failed: AssertionError" in found.problem


def test_a_rule_that_only_a_rollback_breaks_holds_without_one(failure):
    new = u.version(before=u.Screen)

    def provide(effect: u.Charge | u.Screen, attempt, scene):
        state = scene.state(new, "a")
        is_unscreened = scene.world == "new" and isinstance(effect, u.Charge) and not state.done
        assert not is_unscreened, "charged unscreened"
        yield Outcome(u.Finish(u.step_of(effect)), "new" if effect == u.Screen() else scene.world)

    model = Model([u.plain], World("", [provide]), new=[new], commands=[u.Place()])
    assert run(explore, model, rollbacks=0).complete
    assert any(step.startswith("a rollback") for step in failure(explore, model).steps)


def test_the_state_of_an_instance_that_old_code_cannot_read_is_stranded_in_a_scene():
    seen = set()

    def look(scene):
        try:
            scene.state(u.plain, "a")
        except Stranded as error:
            seen.add((error.reason, len(scene.states(u.plain)), len(scene.pending(u.plain))))

    run(explore, against(u.with_gifts(), invariants=[look]), faults=0)
    assert seen == {("unreadable", 0, 0)}


SHOP = """
from durafold import Command, Effect, Event, Machine, State

class Order(State):
    phase: int = 0
class Place(Command): {field}
class Finish(Command): pass
class Moved(Event): phase: int
class Charge(Effect): {field}

def decide(state, command: Place | Finish, ctx):
    return [Moved(state.phase + 1)] if state.phase == isinstance(command, Finish) else []
def evolve(state, event: Moved):
    return Order(event.phase)
def pending(state) -> list[Charge]:
    return [Charge()] if state.phase == 1 else []

order = Machine("order", Order, decide, evolve, pending)
"""


@pytest.fixture
def shops(monkeypatch):
    """Two copies of a module, which share no class."""
    modules = []
    for name, field in (("shop_old", "pass"), ("shop_new", "express: bool = False")):
        modules.append(module := types.ModuleType(name))
        monkeypatch.setitem(sys.modules, name, module)
        exec(SHOP.format(field=field), vars(module))
    return modules


@each_way
def test_one_handler_and_the_default_commands_serve_two_copies_of_a_module(shops, how):
    old, new = shops
    served = set()

    def charge(effect: new.Charge, attempt, scene):
        served.add(effect)
        yield Outcome(new.Finish(), scene.world | {attempt.idempotency_key})

    def is_charged_once(scene):
        return len(scene.world) <= 1 and (
            scene.state(new.order, "a").phase < 2 or bool(scene.world)
        )

    world = World(frozenset(), [charge])
    run(how, Model([old.order], world, new=[new.order], invariants=[is_charged_once]))
    assert served == {new.Charge(False)}


@each_way
def test_a_machine_that_only_new_code_has_is_sent_to_only_by_new_code(how):
    refunds = Machine("refund", u.Order, u.decide, u.evolve)
    reached = set()
    model = against(
        refunds,
        commands=[u.Place(), Send(refunds, "r", u.Place())],
        invariants=[lambda scene: reached.update(scene.states(refunds))],
    )
    run(how, model)
    assert "r" in reached


def test_a_result_that_one_version_does_not_take_is_a_mistake_in_the_model(shops):
    old, new = shops

    def charge(effect: new.Charge, attempt, scene):
        yield Outcome(u.Note())

    with pytest.raises(DefinitionError, match="an outcome of charge has a wrong result"):
        explore(Model([old.order], World(None, [charge]), new=[new.order], commands=[new.Place()]))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"new": u.plain}, "new must be a list"),
        ({"new": []}, "new must be a list"),
        ({"new": [u.version()]}, "have the revisions of the old ones"),
        ({"new": [u.with_gifts(), u.with_coupons()]}, "both named 'order'"),
        ({"same_work": lambda old, new: True}, "give new too"),
        ({"new": [u.with_gifts()], "same_work": lambda effect: True}, "old_effect, new_effect"),
    ],
)
def test_a_wrong_model_is_refused_with_the_reason(options, problem):
    with pytest.raises(DefinitionError, match=problem):
        Model([u.plain], **options)


def test_a_handler_must_serve_one_of_the_versions():
    def thank(effect: u.Thank, attempt, scene):
        yield Outcome()

    with pytest.raises(DefinitionError, match="neither the old code nor the new"):
        Model([u.plain], World(None, [thank]), new=[u.with_gifts()])


def test_rollbacks_is_a_count():
    with pytest.raises(UsageError, match="rollbacks"):
        explore(u.model("a typo"), rollbacks=-1)


def pending_with_a_memo(state) -> list[u.ByTotal]:
    return [u.ByTotal(state.total, str(state.points))] if state.total and not state.done else []


annotated = Machine("order", u.Order, u.decide, u.evolve, pending_with_a_memo)


def test_a_decision_may_change_a_field_outside_an_effects_identity():
    placed = given(annotated).when(u.Place()).then_pending(u.ByTotal(100, "0"))
    placed.when(u.Note()).then(u.Noted()).then_pending(u.ByTotal(100, "1"))


@each_way
def test_an_effect_keeps_its_key_while_its_identity_stays(how):
    memos = set()

    def charge(effect: u.ByTotal, attempt, scene):
        memos.add(effect.memo)
        yield Outcome(u.Finish("charge"), scene.world | {attempt.idempotency_key})

    def note_at_once(scene):
        yield u.Note() if scene.state(annotated, "a").total else u.Place()

    world, commands = World(frozenset(), [charge]), [note_at_once]
    model = Model([annotated], world, commands=commands, invariants=[lambda it: len(it.world) < 2])
    run(how, model, **({} if how is explore else {"histories": 60}))
    assert memos == {"0", "1"}
