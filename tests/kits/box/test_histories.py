"""The box machine and its real handlers, in a world that loses replies."""

import pytest

from durafold import replace
from durafold.kits.box import model as rules
from durafold.kits.box import vocabulary as v
from durafold.testing import Counterexample, check, explore, scripts, simulate
from tests.kits.box.world import (
    DAY,
    EVERY_VERB,
    TROUBLES,
    accidents,
    calls_end,
    everything,
    model,
    unfit,
)
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

THROTTLED = {"wishes": 2, "troubles": ["429", "429 with Retry-After"], "changes": ()}
FAILING = {"wishes": 2, "changes": (calls_end, accidents)}

SCENARIOS = {
    "refusals": (3, {"wishes": 2, "troubles": TROUBLES, "changes": (), "trial": True}),
    "failing calls and vanishing boxes": (3, FAILING),
    "a day passes, and another account calls": (
        3,
        {"wishes": 3, "accounts": ("ours", "theirs"), "changes": (), "waits": [DAY]},
    ),
    "a provider with no keys": (
        3,
        {"wishes": 2, "troubles": TROUBLES, "changes": (), "key_seconds": 0.0},
    ),
    "boxes that are about to stop": (
        3,
        {"wishes": 4, "verbs": ("ensure", "stop"), "changes": (unfit,)},
    ),
    "every verb": (1, {"wishes": 4, "verbs": EVERY_VERB, "changes": ()}),
    "two owners": (
        1,
        {"wishes": 3, "verbs": ("ensure", "adopt"), "owners": ("ada", "bob"), "changes": ()},
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_box_is_doubled_lost_or_wrongly_deleted_in_any_order_of_events(name):
    faults, options = SCENARIOS[name]
    found = explore(model(**options), faults=faults)
    print(f"{name}: {found.states:,} states")
    assert found.complete and found.states > 1000


@pytest.mark.parametrize("play", [check, simulate])
def test_the_real_engine_keeps_the_rules_through_crashes_and_a_failing_disk(play):
    # A box takes a dozen commits to make and to delete, so histories are long rather than many.
    played = play(everything(), histories=6, steps=200).steps
    assert played["run_effect"] and played["lose_reply"]


def key_discarded_after_a_429(state, command, ctx):
    if isinstance(command, v.NoteSetback) and command.problem.code == "rate_limited":
        state, command = replace(state, uncertain=False), replace(command, uncertain=False)
    return rules.decide(state, command, ctx)


def rollback_of_a_recovered_box(state, command, ctx):
    if isinstance(command, v.RollBack):
        state = replace(state, creator=command.call)
    return rules.decide(state, command, ctx)


def uncertainty_forgotten_between_calls(state, command, ctx):
    return rules.decide(replace(state, uncertain=False), command, ctx)


PLANTED = [
    (key_discarded_after_a_429, THROTTLED, "no_box_is_lost_track_of"),
    (uncertainty_forgotten_between_calls, THROTTLED, "no_box_is_lost_track_of"),
    (rollback_of_a_recovered_box, FAILING, "recovered or given is deleted"),
]


@pytest.mark.parametrize(("fault", "options", "problem"), PLANTED)
def test_the_explorer_catches_a_planted_fault(monkeypatch, tmp_path, fault, options, problem):
    monkeypatch.setattr(rules.box, "decide", fault)
    with pytest.raises(Counterexample, match=problem):
        explore(model(**options), faults=3, save_to=tmp_path)


@pytest.mark.parametrize(
    ("fault", "options", "problem", "seed"),
    [
        (
            key_discarded_after_a_429,
            {"troubles": ["429 with Retry-After"], "owners": ("ada", "bob", "cy"), "changes": ()},
            "no_box_is_lost_track_of",
            14438,
        ),
        (rollback_of_a_recovered_box, {}, "recovered or given is deleted", 3334),
    ],
)
def test_the_checker_catches_a_planted_fault(monkeypatch, tmp_path, fault, options, problem, seed):
    monkeypatch.setattr(scripts, "_MOST_SHRINKING_RUNS", 0)  # Each would play 120 steps again.
    monkeypatch.setattr(rules.box, "decide", fault)
    with pytest.raises(Counterexample, match=problem):
        simulate(model(30, **options), seed=seed, histories=500, steps=120, save_to=tmp_path)
