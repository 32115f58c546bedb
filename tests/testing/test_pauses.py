"""Time that passes by itself in an exploration."""

import pytest

from durafold import Command, Effect, Event, Machine, State, Timer, UsageError
from durafold.testing import Model, Outcome, World, explore


class Order(State):
    at: float = 0.0
    paid: bool = False


class Pay(Command):
    pass


class Confirm(Command):
    pass


class Changed(Event):
    at: float
    paid: bool = False


class Charge(Effect):
    at: float


def shop(asks_again, expiry=None):
    """A second `Pay` moves the time in the effect, and so its key, if `asks_again(age)`."""

    def decide(state, command: Pay | Confirm, ctx):
        if isinstance(command, Confirm):
            return [Changed(state.at, paid=True)]
        again = not state.paid and asks_again(ctx.now - state.at)
        return [Changed(ctx.now)] if again or not state.at else []

    def evolve(state, event: Changed):
        return Order(event.at, event.paid)

    def pending(state) -> list[Charge | Timer]:
        if state.paid or not state.at:
            return []
        return [Charge(state.at), *([Timer(state.at + expiry, Confirm())] if expiry else [])]

    def charge(effect: Charge, attempt, scene):
        yield Outcome(Confirm(), scene.world | {attempt.idempotency_key})

    order = Machine("order", Order, decide, evolve, pending)
    world = World(frozenset(), [charge])
    return Model([order], world, commands=[Pay()], invariants=[lambda it: len(it.world) <= 1])


@pytest.mark.parametrize(
    ("asks_again", "expiry", "pause"),
    [
        (lambda age: True, None, "1 s pass"),
        (lambda age: age < 5, None, "1 s pass"),
        (lambda age: age > 30 * 86400, None, "400 days pass"),
        (lambda age: age > 300, 600, "599 s pass"),
        (lambda age: True, 0.2, "0.1 s pass"),
    ],
)
@pytest.mark.parametrize("bounds", [{}, {"commands": None, "faults": None}])
def test_a_fault_that_needs_time_between_two_commands_is_found(asks_again, expiry, pause, bounds):
    found = explore(shop(asks_again, expiry), strict=False, **bounds).counterexample
    assert pause in found.steps


def test_a_sound_model_with_times_still_has_an_end_without_bounds():
    assert explore(shop(lambda age: False), commands=None, faults=None).complete


def test_a_pause_does_not_run_past_a_timer():
    assert explore(shop(lambda age: age > 600, expiry=600)).complete


def test_pauses_bounds_how_often_time_passes():
    model = shop(lambda age: age == 2)
    assert explore(model, faults=3).complete
    assert explore(model, faults=3, pauses=2, strict=False).counterexample
    assert explore(shop(lambda age: True), pauses=0).complete
    with pytest.raises(UsageError, match="pauses must be a whole number"):
        explore(model, pauses=None)
