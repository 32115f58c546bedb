from unittest.mock import ANY

import pytest

from durafold import Reaction
from durafold.kits.cleanup.model import LeaseTaken, Resource, cleanup
from durafold.kits.session.model import (
    AwaitRelease,
    Cancel,
    Close,
    HandOver,
    Lineage,
    LineageSeen,
    NoteHandedOver,
    NoteLeased,
    NoteNotReleased,
    NoteReleased,
    NoteStarted,
    NoteStartFailed,
    Observe,
    Open,
    OpenBegun,
    OpenEnded,
    Reclaim,
    RunBegun,
    RunEnded,
    RunFailedToStart,
    RunLeased,
    RunOpened,
    RunRetired,
    StartClient,
    TakeLease,
    session,
)
from durafold.kits.session.reactions import take_lease
from durafold.testing import given

ME, YOU = "7@100@boot", "8@100@boot"
BEGUN = OpenBegun("o1", "a", ME, None, False), RunBegun("r1", "a", ME)
STARTING = *BEGUN, RunLeased("r1")
OPEN = *STARTING, RunOpened("r1"), OpenEnded("o1", "opened")
CLOSED = *OPEN, RunEnded("r1", "closed"), RunRetired("r1")
SWITCHING = *OPEN, OpenBegun("o2", "b", ME, "a", False), RunEnded("r1", "switched")


def test_a_client_is_started_only_after_its_lease_is_taken():
    given(session, *BEGUN).then_pending(TakeLease("r1", ME)).when(NoteStarted("r1")).then()
    leased = given(session, *BEGUN).when(NoteLeased("r1")).then(RunLeased("r1"))
    leased.then_pending(StartClient("r1", ME, "o1", "a", reopening=False))


def test_a_switch_waits_for_the_release_that_it_began_and_does_not_retry_it():
    handed = given(session, *SWITCHING).then_pending(HandOver("r1")).when(NoteHandedOver("r1"))
    handed.then(RunRetired("r1")).then_pending(AwaitRelease("r1", ME, "o2", retry=False))


def test_an_open_after_a_close_awaits_that_release_and_has_nothing_to_fall_back_on():
    begun = given(session, *CLOSED).when(Open("o2", "b", YOU))
    begun.then(OpenBegun("o2", "b", YOU, None, True)).then_pending(
        AwaitRelease("r1", YOU, "o2", retry=True)
    )


def test_only_a_release_lets_the_next_run_begin():
    waiting = *SWITCHING, RunRetired("r1")
    given(session, *waiting).when(NoteNotReleased("r1")).then(OpenEnded("o2", "blocked"))
    given(session, *waiting).when(NoteReleased("r1")).then(RunBegun(ANY, "b", ME))
    given(session, *SWITCHING).when(NoteReleased("r1")).then()


@pytest.mark.parametrize(
    "command",
    [
        NoteStarted("r0"),
        NoteStartFailed("r0", "no"),
        NoteHandedOver("r0"),
        Observe("r0", "unhealthy"),
        Cancel("o0"),
        Reclaim(YOU),
    ],
)
def test_what_concerns_an_earlier_run_open_or_holder_is_dropped(command):
    given(session, *STARTING).when(command).then()


def test_seeing_the_same_thing_again_adds_no_event():
    lineage = Lineage(41, 40)
    given(session, *OPEN, LineageSeen("r1", lineage)).when(Observe("r1", "healthy", lineage)).then()


@pytest.mark.parametrize("history", [STARTING, OPEN, SWITCHING])
@pytest.mark.parametrize("command", [Open("o9", "a", YOU), Close(YOU)])
def test_another_process_is_refused_while_the_holder_lives(history, command):
    given(session, *history).when(command).then_refused("session_in_use")


def test_a_holder_that_dies_in_mid_open_has_its_run_handed_to_the_lease():
    reclaimed = given(session, *STARTING).when(Reclaim(ME))
    reclaimed.then(RunEnded("r1", "holder_gone"), OpenEnded("o1", "holder_gone"))
    reclaimed.then_pending(HandOver("r1"))


def test_a_run_fails_to_start_while_its_scope_has_another_lease():
    other = LeaseTaken("other", (Resource("thing", "t"),), "")
    begun = given(session, *BEGUN, key="main").and_given(cleanup, other, key="session/main")
    error = "scope_in_use: 'session/main' is in use by lease 'other'"
    begun.when_served(Reaction(take_lease)).then(
        RunFailedToStart("r1", error), RunEnded("r1", "start_failed")
    )
