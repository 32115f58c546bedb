import functools
from collections.abc import Iterator
from pathlib import Path

import pytest

from durafold import (
    Command,
    DefinitionError,
    Event,
    Handler,
    Machine,
    Retry,
    State,
    Timer,
    Upcaster,
)
from durafold.core.invariants import broken_invariant
from tests.support.machines import Finish, Task, Want, Wanted, Work, task


def decide(state, command: Want, ctx) -> list[Wanted]:
    return []


def evolve(state, event: Wanted):
    return state


def annotated(role, **annotations):
    """A function for that role with these annotations."""
    function = {
        "decide": lambda state, command, ctx: [],
        "evolve": lambda state, event: state,
        "pending": lambda state: [],
    }[role]
    function.__annotations__ = {key.rstrip("_"): value for key, value in annotations.items()}
    return {role: function}


class NoDefault(State):
    size: int


class WrongDefault(State):
    size: int = "big"


class HoldsPath(Event):
    where: tuple[Path, ...]


class Twin(Event, name="Wanted"):
    pass


class Reserved(Event, name="durafold.Mine"):
    pass


class Third(Event, version=3):
    pass


class Ambiguous(Event):
    either: Want | Finish


class MyTimer(Timer):
    pass


async def async_decide(state, command: Want, ctx):
    return []


def always_pending(state) -> list[Work]:
    return [Work("it")]


def failing_pending(state) -> list[Work]:
    raise KeyError("oops")


THIRD = annotated("evolve", event=Wanted | Third)
FAULTS = {
    "can't name a machine": {"name": "two words"},
    "must be a subclass of durafold.State": {"state": dict},
    "every field needs a default.*size": {"state": NoDefault},
    "a default of WrongDefault is wrong.*size": {"state": WrongDefault},
    "decide must be a function": {"decide": None},
    r"decide must take \(state, command, ctx\), but takes \(state, event\)": {"decide": evolve},
    "decide must be pure, not async": {"decide": async_decide},
    "decide's second parameter has no annotation": annotated("decide"),
    "is annotated `Command`": annotated("decide", command=Command),
    "names Wanted, which does not derive from durafold.Command": annotated(
        "decide", command=Wanted
    ),
    "'Nowhere', which can't be evaluated": annotated("decide", command="Nowhere"),
    "decide may return Twin, which evolve does not take": annotated(
        "decide", command=Want, return_=list[Twin]
    ),
    "evolve takes a Wanted first, but the state is Task": annotated(
        "evolve", state=Wanted, event=Task
    ),
    "HoldsPath.where holds a Path": annotated("evolve", event=Wanted | HoldsPath),
    "Ambiguous can't be stored": annotated("evolve", event=Wanted | Ambiguous),
    "Wanted and Twin are both stored as 'Wanted'": annotated("evolve", event=Wanted | Twin),
    "are reserved": annotated("evolve", event=Wanted | Reserved),
    "pending's result has no annotation": annotated("pending"),
    "MyTimer stands in for durafold.Timer": annotated("pending", return_=list[MyTimer]),
    "for the initial state": {"pending": always_pending},
    "pending fails on the initial state: KeyError": {"pending": failing_pending},
    "nothing reads version 2": {**THIRD, "upcasters": [Upcaster(Third, 1, dict)]},
    "two upcasters": {**THIRD, "upcasters": [Upcaster(Third, 1, dict), Upcaster(Third, 1, dict)]},
    "higher version=": {"upcasters": [Upcaster(Wanted, 1, dict)]},
    "an upcaster is for Third": {"upcasters": [Upcaster(Third, 1, dict)]},
    "is not an Upcaster": {"upcasters": [dict]},
    r"invariant evolve must take \(state\)": {"invariants": [evolve]},
    "invariants= takes a list": {"invariants": evolve},
    "command_window must be 1 or more": {"command_window": 0},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_badly_defined_machine_fails_at_definition_naming_the_fault(fault):
    sound = {"name": "m", "state": Task, "decide": decide, "evolve": evolve}
    Machine(**sound)
    with pytest.raises(DefinitionError, match=fault) as caught:
        Machine(**{**sound, **FAULTS[fault]})
    assert caught.value.code == "bad_definition"


@pytest.mark.parametrize("options", [{"version": 0}, {"name": ""}, {"frozen": False}, {"nme": "x"}])
def test_a_badly_declared_class_fails_at_definition(options):
    with pytest.raises(DefinitionError, match="Bad"):

        class Bad(Event, **options):
            pass


def test_types_are_read_from_unions_strings_generators_and_partials():
    def flexible(state, command: "Want | Finish", ctx, switch=False) -> Iterator[Wanted]:
        yield Wanted("it")

    def pending(state) -> tuple[Work | Timer, ...]:
        return ()

    machine = Machine("m", Task, functools.partial(flexible, switch=True), evolve, pending)
    assert (machine.commands, machine.effects) == ((Want, Finish), (Work, Timer))
    assert repr(task) == "<Machine task>"


def test_an_invariant_that_gives_a_generator_is_broken_rather_than_always_true():
    def all_are_named(state):
        return (name for name in state.wanted)

    machine = Machine("m", Task, decide, evolve, invariants=[all_are_named])
    assert "is all(...) missing?" in broken_invariant(machine, Task())


def test_values_are_frozen():
    with pytest.raises(AttributeError):
        Task().wanted = ("it",)


def work(effect: Work, attempt):
    return None


def for_timers(effect: Timer, attempt):
    return None


@pytest.mark.parametrize(
    ("fault", "make"),
    [
        ("first parameter has no annotation", lambda: Handler(lambda effect, attempt: None)),
        (r"must take \(effect, attempt\) or", lambda: Handler(lambda effect: None)),
        ("the engine runs itself", lambda: Handler(for_timers)),
        ("timeout must be more than 0", lambda: Handler(work, timeout=0)),
        ("concurrency must be 1 or more", lambda: Handler(work, concurrency=0)),
        ("retry must be a Retry", lambda: Handler(work, retry=3)),
        ("attempts must be 1 or more", lambda: Retry(attempts=0)),
        ("delay must be", lambda: Retry(delay=float("nan"))),
        ("jitter must be from 0 to 1", lambda: Retry(jitter=2)),
    ],
)
def test_a_badly_defined_handler_names_the_fault(fault, make):
    with pytest.raises(DefinitionError, match=fault):
        make()


def test_backoff_stays_at_its_cap_however_many_failures_there_are():
    assert Retry(max_delay=7).backoff(10**6) == 7
