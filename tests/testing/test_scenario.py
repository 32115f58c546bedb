from functools import partial
from unittest.mock import ANY

import pytest

from durafold import Timer, UsageError
from durafold.testing import given
from fixtures.examples.volume import Confirm, Create, Created, Request, Requested, Volume, volume
from tests.model import engine_workload as w
from tests.testing.examples import Became, Cell, Go, cell, table


def test_a_decision_is_compared_with_the_expected_events():
    given(volume).when(Request(1)).then(Requested(1))
    with pytest.raises(AssertionError, match=r"expected: Requested\(size=2\)\n  found: +Requested"):
        given(volume).when(Request(1)).then(Requested(2))


def test_then_without_events_means_that_the_command_was_ignored():
    given(volume, Requested(1)).when(Request(1)).then()
    with pytest.raises(AssertionError, match="expected: none"):
        given(volume).when(Request(1)).then()


def test_a_refusal_must_be_expected_by_its_code():
    refused = given(volume, Requested(1)).when(Request(2))
    refused.then_refused("size_conflict").when(Confirm("a")).then(Created("a"))
    with pytest.raises(AssertionError, match="refused for another reason"):
        refused.then_refused("other")
    with pytest.raises(AssertionError, match="was not refused"):
        given(volume).when(Request(2)).then_refused("size_conflict")
    for overlook in (refused.then, refused.then_pending, lambda: refused.when(Request(1))):
        with pytest.raises(AssertionError, match=r"refused \(size_conflict\): the volume already"):
            overlook()


def test_decisions_chain_and_leave_the_scenario_before_them_unchanged():
    asked = given(volume).when(Request(1)).then_pending(Create(1))
    assert asked.when(Confirm("a")).then_pending().state == Volume("ready", 1, "a")
    assert asked.state == Volume("creating", 1)
    with pytest.raises(AssertionError, match="other effects are pending"):
        asked.then_pending()


def test_a_state_that_evolve_changes_in_place_is_not_shared_between_scenarios():
    once = given(w.tally, w.Counted("a"))
    assert once.when(w.Count("a")).state.finished == {"a": 2}
    assert once.state.finished == {"a": 1}


def test_the_key_the_time_and_fresh_ids_reach_decide():
    machine = cell(lambda state, word, ctx: Cell(ctx.key, at=ctx.now, id=ctx.new_id()))
    first = given(machine, key="db").when(Go(), now=5.5).then(Became(Cell("db", at=5.5, id=ANY)))
    second = first.when(Go())
    assert second.state.at == 5.5
    assert len({first.state.id, second.state.id, ""}) == 3


def test_effects_that_the_given_events_made_pending_can_end():
    working = given(w.job, w.Begun("token", 30.0))
    working.then_pending(Timer(30.0, w.Expire(1)), w.Work(1, ANY))
    working.when(w.Cancel()).then(w.Ended("cancelled")).then_pending(w.Release("token"))


def test_the_invariants_of_the_machine_are_checked_after_given_and_after_when():
    def is_good(state):
        return state.phase != "bad"

    machine = cell(table(new_go="bad"), invariants=[is_good])
    with pytest.raises(AssertionError, match="breaks invariant is_good"):
        given(machine).when(Go())
    with pytest.raises(AssertionError, match="breaks invariant is_good"):
        given(machine, Became(Cell("bad")))


def test_an_event_that_could_not_be_stored_fails_the_test():
    with pytest.raises(AssertionError, match="would not be readable from the log"):
        given(volume).when(Request("large"))


def test_misuse_is_named():
    with pytest.raises(UsageError, match="is not an event of machine 'volume'"):
        given(volume, Request(1))
    with pytest.raises(UsageError, match="takes Request, Confirm, not Go"):
        given(volume).when(Go())
    with pytest.raises(UsageError, match=r"call when\(command\) first"):
        given(volume).then()


def test_a_list_in_place_of_its_items_is_named():
    done = given(volume).when(Request(1))
    for mistake in (partial(given, volume), done.then, done.then_pending):
        with pytest.raises(UsageError, match="takes each as an argument, not a list"):
            mistake([Requested(1)])
