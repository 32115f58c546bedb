"""The explorer and the checker take a flow as it is written."""

import enum
import inspect
from datetime import UTC, datetime, timedelta
from typing import Annotated, NoReturn

import msgspec
import pytest

from durafold import Attempt, Command, DefinitionError, LimitExceeded, Refused, Retry
from durafold.flows import Cancel, Cancelled, ChildFailed, Run, StepFailed, flow, step
from durafold.testing import (
    Counterexample,
    Idempotent,
    Model,
    Outcome,
    Service,
    Services,
    World,
    check,
    explore,
    given,
    simulate,
)
from fixtures.examples.volume import Request, volume
from tests.testing.examples import create


@step
def charge(attempt: Attempt, cents: int) -> str:
    raise AssertionError("a body is never run")


@step
def refund(attempt: Attempt, payment: str) -> None:
    raise AssertionError("a body is never run")


@step(retry=Retry(attempts=5))
def ship(attempt: Attempt, item: str) -> None:
    raise AssertionError("a body is never run")


@step
def recall(attempt: Attempt, item: str) -> None:
    raise AssertionError("a body is never run")


class Approve(Command):
    yes: bool


@flow
async def order(run: Run, cents: int, item: str) -> None:
    with run.shield():
        payment = await charge(cents)
    try:
        await ship(item)
    except (StepFailed, Cancelled):
        await recall(item)
        await refund(payment)
        raise


@flow
async def forgetful(run: Run, cents: int, item: str) -> None:
    with run.shield():
        await charge(cents)
        try:
            await ship(item)
        except StepFailed:
            await recall(item)
            raise
    if not item:
        await refund("")


@flow
async def unshielded(run: Run, cents: int, item: str) -> None:
    payment = await charge(cents)
    try:
        await ship(item)
    except (StepFailed, Cancelled):
        await recall(item)
        await refund(payment)
        raise


def shop(it, charging=Idempotent, **options):
    def charged_once(scene):
        return scene.world.count(charge) <= 1

    def refunded_unless_shipped(scene):
        world = scene.world
        return not scene.state(it, "a").done or world.standing(charge) == world.standing(ship)

    world = Services(charging(charge, undo=refund), Idempotent(ship, undo=recall))
    rules = [charged_once, refunded_unless_shipped]
    return Model([it], world, starts=[it.start(5, "tea")], invariants=rules, **options)


def line(it, words):
    lines, first = inspect.getsourcelines(it.function)
    return f"test_checking.py:{first + next(n for n, text in enumerate(lines) if words in text)}"


@pytest.fixture
def story(tmp_path):
    def of(model, search=explore, **options):
        with pytest.raises(Counterexample) as caught:
            search(model, save_to=tmp_path, **options)
        return str(caught.value)

    return of


def endings(machines, world=None, faults=2, commands=3, **options):
    """Each result that the first flow can return, and the code of each failure."""
    seen = set()

    def note(scene):
        if (state := scene.state(machines[0], "a")).done:
            seen.add(state.failure.code if state.failure else state.result)

    model = Model(machines, world, invariants=[note], **options)
    explore(model, faults=faults, commands=commands)
    return seen


def test_a_flow_is_checked_with_nothing_written():
    assert endings([order], faults=1) == {None, "step_failed", "cancelled"}


@pytest.mark.thorough
def test_a_right_flow_passes_however_many_faults_there_are():
    assert explore(shop(order), commands=None, faults=None).complete


def test_a_forgotten_refund_is_told_in_the_words_of_the_flow(story):
    charging, shipping = line(forgetful, "charge("), line(forgetful, "ship(")
    assert story(shop(forgetful)).splitlines()[:11] == [
        "invariant refunded_unless_shipped is broken",
        "",
        "  1. send forgetful.start(cents=5, item='tea') to forgetful 'a'",
        f"       forgetful 'a': awaits charge(cents=5) at {charging}",
        "  2. charge(cents=5) of forgetful 'a' (key #1, attempt 1) returns 'charge-#1'",
        "       world: [charge(cents=5)]",
        f"       forgetful 'a': awaits ship(item='tea') at {shipping}",
        "  3. ship(item='tea') of forgetful 'a' (key #2, attempt 1) is refused for good",
        "       forgetful 'a': gets StepFailed(uncertain=False) from ship(item='tea') at "
        + shipping,
        f"       forgetful 'a': awaits recall(item='tea') at {line(forgetful, 'recall(')}",
        "  4. recall(item='tea') of forgetful 'a' (key #3, attempt 1) returns None",
    ]


def test_a_cancel_during_a_charge_is_found(story):
    told = story(shop(unshielded))
    assert "2. send Cancel() to unshielded 'a'" in told
    assert "happens, but its reply is lost" in told
    assert f"unshielded 'a' has ended as cancelled at {line(unshielded, 'charge(')}" in told


def test_listed_commands_leave_out_the_cancel():
    explore(shop(unshielded, commands=[]))


def test_a_service_that_is_not_idempotent_charges_twice(story):
    assert "invariant charged_once is broken" in story(shop(order, Service))


def test_endless_attempts_at_such_a_service_make_few_states():
    model = Model([order], Services(Service(charge)), commands=[order.start(5, "tea")])
    assert explore(model, faults=None).states < 500


@pytest.mark.thorough
@pytest.mark.parametrize("search", [check, simulate])
def test_the_checker_passes_a_right_flow(search):
    search(shop(order), histories=4)


@pytest.mark.thorough
@pytest.mark.parametrize("faulty", [forgetful, unshielded])
def test_the_checker_finds_what_the_explorer_finds(faulty, story):
    told = story(shop(faulty), check, steps=12)
    assert "invariant refunded_unless_shipped is broken" in told
    assert f"awaits charge(cents=5) at {line(faulty, 'charge(')}" in told
    assert "Wait" not in told


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(3))
def test_the_checker_comes_to_the_failure_of_a_tenth_step(seed, story):
    @flow
    async def long(run: Run) -> None:
        for cents in range(10):
            await charge(cents)

    def the_last_never_fails(scene):
        return not (scene.state(long, "a").phase == "failed" and scene.world.count(charge) == 9)

    model = Model([long], Services(Idempotent(charge)), invariants=[the_last_never_fails])
    assert "charge(cents=9)" in story(model, check, seed=seed, histories=200)


def test_a_step_may_happen_and_yet_run_out_of_attempts(story):
    @flow
    async def trusting(run: Run) -> None:
        await ship("tea")

    def failed_means_unshipped(scene):
        return not (scene.state(trusting, "a").failure and scene.world.count(ship))

    world = Services(Idempotent(ship))
    model = Model(
        [trusting], world, commands=[trusting.start()], invariants=[failed_means_unshipped]
    )
    assert "runs out of attempts (though it has happened)" in story(model, faults=1)


def test_a_step_can_be_said_never_to_refuse():
    @flow
    async def paying(run: Run) -> None:
        await charge(1)

    only = {"commands": [paying.start()]}
    for refuses, expected in ((None, {None, "step_failed"}), (False, {None})):
        seen = set()
        model = Model(
            [paying],
            Services(Service(charge, refuses=refuses)),
            invariants=[lambda s, seen=seen: seen.add(s.state(paying, "a").failure)],
            **only,
        )
        explore(model)
        assert {it and it.code for it in seen} == expected


def test_a_flow_that_retries_by_itself_charges_twice_unless_the_service_goes_by_a_key(story):
    @step(retry=Retry(attempts=1))
    def pay(attempt: Attempt, order: str) -> None: ...

    @flow
    async def retrying(run: Run) -> None:
        try:
            await pay(run.key)
        except StepFailed:
            await pay(run.key)

    def once(service):
        return Model([retrying], Services(service), invariants=[lambda s: s.world.count(pay) < 2])

    assert "is broken" in story(once(Idempotent(pay)))
    explore(once(Idempotent(pay, key=lambda order: order)))


class Receipt(msgspec.Struct, frozen=True):
    id: str


@pytest.mark.parametrize(("refunded", "left"), [((0, 1), []), ((0, 0), [2]), ((1,), [1])])
def test_an_undo_is_for_the_call_that_its_arguments_refer_to(refunded, left):
    @step
    def pay(attempt: Attempt, cents: int) -> Receipt: ...

    @flow
    async def twice(run: Run) -> None:
        receipts = [await pay(1), await pay(2)]
        for place in refunded:
            await refund(receipts[place].id)

    assert standing_in_the_end(twice, Idempotent(pay, undo=refund), pay, "cents") == left


@pytest.mark.parametrize(
    ("named", "left"), [("payment", []), ("key", []), ("item", [5]), ("other", [5])]
)
def test_an_equal_amount_does_not_make_up_for_the_wrong_payment(named, left):
    @step
    def pay(attempt: Attempt, cents: int, item: str) -> str: ...

    @step
    def repay(attempt: Attempt, payment: str, cents: int, reason: str) -> None: ...

    @flow
    async def paying(run: Run) -> None:
        names = {"payment": await pay(5, "tea"), "key": run.key, "item": "tea", "other": "jam"}
        await repay(names[named], 5, "sold out")

    assert standing_in_the_end(paying, Idempotent(pay, undo=repay), pay, "cents") == left


def standing_in_the_end(it, service, of, argument):
    seen = []

    def note(scene):
        if scene.state(it, "a").done:
            seen.append([it.arguments[argument] for it in scene.world.calls(of) if not it.undone])

    explore(Model([it], Services(service), commands=[it.start()], invariants=[note]), faults=0)
    (only,) = seen
    return only


def test_an_undo_is_for_one_call_and_can_be_matched_by_a_function():
    @flow
    async def shipping(run: Run) -> None:
        for item in ("tea", "tea", "jam"):
            await ship(item)
        await recall("tea")
        await recall("JAM")

    def ignoring_case(call, undo):
        return call.arguments["item"] == undo.arguments["item"].lower()

    assert standing_in_the_end(shipping, Idempotent(ship, undo=recall), ship, "item") == [
        "tea",
        "jam",
    ]
    service = Idempotent(ship, undo=recall, matches=ignoring_case)
    assert standing_in_the_end(shipping, service, ship, "item") == ["tea"]


def test_each_run_has_its_own_count():
    def each_is_even(scene):
        done = [key for key, it in scene.states(order).items() if it.done]
        return all(scene.world.standing(charge, it) == scene.world.count(ship, it) for it in done)

    world = Services(Idempotent(charge, undo=refund), Idempotent(ship))
    options = {"commands": [order.start(5, "tea")], "invariants": [each_is_even]}
    explore(Model([order], world, keys=["a", "b"], **options), faults=0)


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


@pytest.mark.parametrize(
    ("annotation", "results"),
    [
        (bool, {False, True}),
        (int | None, {0, 1, None}),
        (Colour, set(Colour)),
        (tuple[bool, ...], {(), (False,)}),
        (Annotated[str, msgspec.Meta(max_length=1)], {"a", "b"}),
        (NoReturn, {"step_failed"}),
    ],
)
def test_results_are_made_up_from_the_annotation(annotation, results):
    @step
    def ask(attempt: Attempt) -> annotation: ...

    @flow
    async def asking(run: Run) -> annotation:
        return await ask()

    assert endings([asking], faults=0, commands=1) == results


@pytest.mark.parametrize("returns", [["x", "7"], lambda cents: ["x", str(cents)]])
def test_results_can_be_given(returns):
    @flow
    async def paying(run: Run) -> str:
        return await charge(7)

    world = Services(Service(charge, returns=returns))
    assert endings([paying], world, faults=0, commands=1) == {"x", "7"}


def test_when_an_unread_message_came_makes_no_state():
    def states(count):
        @flow(receives=[Approve])
        async def late(run: Run) -> None:
            for cents in range(count):
                await charge(cents)
            await run.receive(Approve)

        model = Model([late], commands=[late.start(), Approve(True)])
        return explore(model, commands=2, faults=0).states

    assert states(6) - states(4) == states(4) - states(2)


def test_messages_and_timeouts_are_explored():
    @flow(receives=[Approve])
    async def waiting(run: Run) -> bool | None:
        await run.sleep(60)
        answer = await run.receive(Approve, timeout=3600)
        return answer and answer.yes

    assert endings([waiting], faults=0, commands=2) == {True, False, None, "cancelled"}


def test_a_pause_ages_the_time_that_a_run_has_read():
    @flow
    async def quoting(run: Run) -> bool:
        began = run.now()
        await charge(1)
        return run.now() - began > timedelta(minutes=10)

    assert endings([quoting], faults=1, commands=1) == {False, True, "step_failed"}


@pytest.mark.parametrize("kind", [datetime, float])
def test_a_pause_passes_a_deadline_that_a_run_was_given(kind):
    @flow
    async def due(run: Run, deadline: kind) -> bool:
        await charge(1)
        return (run.now() if kind is datetime else run.now().timestamp()) > deadline

    deadline = datetime(2024, 1, 1, tzinfo=UTC)
    starts = [due.start(deadline if kind is datetime else deadline.timestamp())]
    assert endings([due], faults=1, commands=1, starts=starts) == {False, True, "step_failed"}


@flow
async def payment(run: Run, cents: int) -> str:
    return await charge(cents)


@flow
async def parent(run: Run) -> str:
    try:
        await payment(5)
    except ChildFailed as error:
        return f"child {error.code}"
    return "paid"


def test_a_child_comes_with_its_parent_and_only_the_parent_sends_to_it():
    assert endings([parent], faults=1) == {
        "paid",
        "child step_failed",
        "child cancelled",
        "cancelled",
    }
    explore(Model([parent], invariants=[lambda s: "a" not in s.states(payment)]), faults=0)


def test_a_child_is_told_of_in_the_words_of_the_flow(story):
    told = story(Model([parent], invariants=[lambda s: s.state(parent, "a").phase != "succeeded"]))
    assert f"awaits the child payment(cents=5) at {line(parent, 'payment(')}" in told
    assert "parent 'a' sends payment.start(cents=5) to payment 'a/#1'" in told
    assert "payment 'a/#1' sends how it has ended to parent 'a'" in told
    assert "parent 'a' has returned 'paid'" in told


@pytest.mark.thorough
def test_a_flow_is_checked_beside_a_machine_in_a_world_of_the_users():
    @flow
    async def asking(run: Run) -> str:
        await charge(1)
        try:
            await run.send(volume, "a", Request(7))
        except Refused as refusal:
            return refusal.code
        return "sent"

    world = World(frozenset(), [create])
    assert endings([asking], world, faults=0, commands=2) == {"sent", "cancelled"}
    assert endings([asking, volume], world, faults=0, commands=2) == {"sent", "cancelled"}
    seen = set()
    rules = [lambda s: seen.add(s.state(asking, "a").output)]
    both = Model([asking, volume], world, commands=[asking.start(), Request(1)], invariants=rules)
    explore(both, faults=0)
    assert '"size_conflict"' in seen


def test_a_handler_that_is_written_for_a_step_fails_as_the_step_does():
    def decline(effect: charge.effect, attempt, scene):
        yield Outcome(StepFailed("declined"))

    assert endings([payment], World(None, [decline]), faults=0, commands=1) == {"step_failed"}


def test_a_mistake_in_the_code_is_a_counterexample(story):
    @step
    def count(attempt: Attempt) -> int: ...

    @flow
    async def dividing(run: Run) -> float:
        return 1 / await count()

    where = line(dividing, "1 /")
    assert f"mistake in its code: ZeroDivisionError at {where}" in story(Model([dividing]))


def test_a_helper_that_is_never_awaited_is_a_counterexample(story):
    async def pay():
        await charge(1)

    @flow
    async def hasty(run: Run) -> None:
        pay()

    assert f"{line(hasty, 'pay()')}: pay was called, but never awaited" in story(Model([hasty]))


def test_a_loop_that_polls_is_explored_to_its_end():
    @step
    def is_ready(attempt: Attempt) -> bool: ...

    @flow
    async def polling(run: Run) -> int:
        polls = 1
        while not await is_ready():
            polls += 1
        return polls

    assert endings([polling], faults=0, commands=1) == {1, 2, 3, 5}  # The fourth has its turn.
    assert max(endings([polling], faults=1, commands=1) - {"step_failed"}) > 5


def test_a_flow_that_never_ends_is_refused_unless_there_is_a_depth():
    @flow
    async def ticking(run: Run) -> None:
        await run.sleep(60)
        run.restart(ticking.start())

    with pytest.raises(LimitExceeded, match=f"100 waits, as at {line(ticking, 'sleep')}.*depth"):
        explore(Model([ticking]), faults=0)
    assert not explore(Model([ticking]), faults=0, strict=False).complete
    assert explore(Model([ticking]), depth=5).complete


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_change_of_a_flow_is_checked_across_its_deploy(is_marked, story):
    @flow(name="job")
    async def old(run: Run) -> None:
        await charge(1)

    @flow(name="job")
    async def new(run: Run) -> None:
        if not is_marked or run.changed("ship first"):
            await ship("tea")
        await charge(1)

    world, rules = Services(Idempotent(charge)), [lambda s: s.world.count(charge) < 2]
    model = Model([old], world, new=[new], invariants=rules)
    if is_marked:
        explore(model, commands=1, faults=1)
    else:
        assert "does not fit its history" in story(model, commands=1, faults=0)


@step
def odd(attempt: Attempt) -> Annotated[str, msgspec.Meta(pattern="^x+$")]: ...


@flow
async def oddly(run: Run) -> None:
    await odd()


@flow
async def picky(run: Run, name: Annotated[str, msgspec.Meta(pattern="^x+$")]) -> None: ...


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: Service(charge.body), "takes a @step"),
        (lambda: Service(charge, undo=charge), "another @step"),
        (lambda: Service(charge, matches=min), "needs undo="),
        (lambda: Service(charge, returns="ok"), "must be a list"),
        (lambda: Service(charge, returns=[]), "is empty"),
        (lambda: Service(charge, returns=[1]), "can't be stored"),
        (lambda: Idempotent(charge, key=lambda: 1), r"a function of \(cents\)"),
        (lambda: Services(charge), "takes a Service"),
        (lambda: Services(Service(charge), Idempotent(charge)), "charge twice"),
        (lambda: Model([order], Idempotent(charge)), r"Services\(Idempotent"),
        (lambda: Model([payment], Services(Service(ship))), "no flow of this model calls"),
        (lambda: Model([order], starts=order.start(1, "a")), "must be a list"),
        (lambda: Model([order], starts=[Cancel()]), "must be a list"),
        (lambda: Model([order], starts=[payment.start(1)]), "payment is not among"),
        (lambda: explore(Model([oddly])), r"Service\(odd, returns="),
        (lambda: simulate(Model([oddly])), r"Service\(odd, returns="),
        (lambda: explore(Model([picky])), r"starts=\[picky.start"),
    ],
)
def test_a_wrong_model_is_refused_with_its_cause(define, words):
    with pytest.raises(DefinitionError, match=words):
        define()


def test_a_scenario_needs_no_results():
    assert given(oddly).when(oddly.start()).state.waits[0].name == "odd"


def test_a_step_that_is_not_described_has_no_count(story):
    model = Model([order], invariants=[lambda s: s.world.count(charge) < 2])
    assert "keeps no count of charge: give the Model Services(Idempotent(charge))" in story(model)
