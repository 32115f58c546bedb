import pytest

from durafold.kits.cleanup.model import (
    MOST_RESOURCES,
    CleanupFailed,
    Disown,
    Hold,
    Identify,
    KeepChosen,
    LeaseEnded,
    LeaseExtended,
    LeaseTaken,
    NoteFailure,
    NoteHolderGone,
    NoteReleased,
    OutliveHolder,
    Release,
    ReleaseBegun,
    ReleaseResource,
    RequireClear,
    Resource,
    ResourceIdentified,
    ResourceReleased,
    ResourceWithdrawn,
    ResourceWrittenOff,
    Withdraw,
    WriteOff,
    cleanup,
)
from durafold.testing import given

A, B, C = Resource("a", "1"), Resource("b", "2"), Resource("c", "3")
HOLDER = "7@100@boot"
TAKEN = LeaseTaken("job", (A, B), "")
BEGUN = ReleaseBegun("job", "asked")


def test_a_held_lease_owes_nothing():
    given(cleanup).when(Hold("job", (A, B))).then(TAKEN).then_pending()


def test_holding_the_same_resources_again_changes_nothing():
    given(cleanup, TAKEN).when(Hold("job", (B, A))).then()


@pytest.mark.parametrize(("position", "order"), [(0, (C, A, B)), (1, (A, C, B)), (9, (A, B, C))])
def test_later_resources_go_where_they_are_asked_to(position, order):
    done = given(cleanup, TAKEN).when(Hold("job", (C,), position=position))
    assert done.then(LeaseExtended("job", (C,), position)).state.leases[0].resources == order


def test_only_the_present_step_can_be_confirmed_or_failed():
    releasing = given(cleanup, TAKEN, BEGUN).then_pending(ReleaseResource("job", A))
    releasing.when(NoteReleased("job", B)).then()
    given(cleanup, TAKEN, BEGUN).when(NoteFailure("job", B, "no")).then()
    given(cleanup, TAKEN).when(NoteReleased("job", A)).then()


def test_a_failure_lists_the_leftovers_and_leaves_the_same_effect_pending():
    failed = given(cleanup, TAKEN, BEGUN).when(NoteFailure("job", A, "busy"))
    failed.then(CleanupFailed("job", "busy", (A, B))).then_pending(ReleaseResource("job", A))


def test_the_lease_ends_with_its_last_step():
    last = given(cleanup, TAKEN, BEGUN, ResourceReleased("job", A)).when(NoteReleased("job", B))
    assert not last.then(ResourceReleased("job", B), LeaseEnded("job", ())).state.leases


def test_a_second_release_adds_nothing():
    given(cleanup, TAKEN, BEGUN).when(Release("job")).then()
    given(cleanup).when(Release("job")).then()


@pytest.mark.parametrize(
    "command",
    [
        Hold("other", (C,)),
        Hold("job", (C,)),
        RequireClear(),
        Disown("job"),
        Identify("job", Resource("a", "1", "x")),
    ],
)
def test_a_scope_with_an_unfinished_release_takes_nothing_more(command):
    given(cleanup, TAKEN, BEGUN).when(command).then_refused("cleanup_pending")


def test_a_held_lease_leaves_its_scope_clear_but_not_vacant():
    given(cleanup, TAKEN).when(RequireClear()).then()
    given(cleanup, TAKEN).when(RequireClear(vacant=True)).then_refused("scope_in_use")


def test_kept_kinds_are_passed_over_until_the_choice_is_stated_afresh():
    history = TAKEN, BEGUN, KeepChosen("job", ("a",))
    given(cleanup, *history).when(Release("job")).then().then_pending(ReleaseResource("job", B))
    done = given(cleanup, *history).when(NoteReleased("job", B))
    done.then(ResourceReleased("job", B), LeaseEnded("job", (A,)))
    afresh = given(cleanup, *history).when(Release("job", ()))
    afresh.then(KeepChosen("job", ())).then_pending(ReleaseResource("job", A))


def test_a_disowned_lease_ends_with_all_that_it_held():
    given(cleanup, TAKEN).when(Disown("job")).then(LeaseEnded("job", (A, B))).then_pending()


def test_an_identity_is_filled_in_once_and_never_changed():
    known = Resource("a", "1", "x")
    identified = ResourceIdentified("job", known)
    given(cleanup, TAKEN).when(Identify("job", known)).then(identified)
    given(cleanup, TAKEN, identified).when(Identify("job", known)).then()
    other = Resource("a", "1", "y")
    given(cleanup, TAKEN, identified).when(Identify("job", other)).then_refused("not_held")
    given(cleanup, TAKEN, identified).when(Hold("job", (other,))).then_refused("lease_conflict")
    given(cleanup).when(Identify("job", known)).then_refused("not_held")


def test_withdrawing_the_only_resource_ends_the_lease():
    given(cleanup, TAKEN).when(Withdraw("job", A)).then(ResourceWithdrawn("job", A))
    last = given(cleanup, TAKEN, ResourceWithdrawn("job", A)).when(Withdraw("job", B))
    last.then(ResourceWithdrawn("job", B), LeaseEnded("job", ()))
    given(cleanup, TAKEN, BEGUN).when(Withdraw("job", A)).then()


def test_only_the_death_of_its_own_holder_releases_a_lease():
    taken = LeaseTaken("job", (A,), HOLDER)
    given(cleanup, taken).then_pending(OutliveHolder("job", HOLDER))
    given(cleanup, taken).when(NoteHolderGone("job", "7@101@boot")).then()
    given(cleanup, taken).when(NoteHolderGone("job", HOLDER)).then(
        ReleaseBegun("job", "holder_gone")
    )
    given(cleanup, taken).when(Hold("job", (B,))).then_refused("lease_conflict")


@pytest.mark.parametrize(
    "command",
    [
        Hold("", (A,)),
        Hold("job", ()),
        Hold("job", (Resource("", "1"),)),
        Hold("job", (Resource("no spaces", "1"),)),
        Hold("job", (Resource("a", ""),)),
        Hold("job", (A,), position=-1),
        Hold("job", (A,), holder="1234"),
        Hold("job", tuple(Resource("a", str(n)) for n in range(MOST_RESOURCES + 1))),
    ],
)
def test_a_malformed_lease_is_refused(command):
    given(cleanup).when(command).then_refused("bad_lease")


def test_a_resource_is_written_off_wherever_it_is_and_only_once():
    gone = ResourceWrittenOff("job", B)
    given(cleanup, TAKEN).when(WriteOff("job", (B, C))).then(gone).then_pending()
    given(cleanup, TAKEN, gone).when(WriteOff("job", (B,))).then()
    given(cleanup).when(WriteOff("job", (B,))).then()


def test_a_successor_of_a_resource_is_not_written_off():
    given(cleanup, TAKEN).when(WriteOff("job", (Resource("a", "1", "earlier"),))).then()


def test_a_lease_ends_when_all_that_it_owes_is_written_off():
    keeping = given(cleanup, TAKEN, BEGUN, KeepChosen("job", ("b",))).when(WriteOff("job", (A,)))
    keeping.then(ResourceWrittenOff("job", A), LeaseEnded("job", (B,)))


@pytest.mark.parametrize(("gone", "step", "error"), [(A, B, ""), (B, A, "busy")])
def test_a_write_off_forgets_an_error_only_with_its_step(gone, step, error):
    failed = given(cleanup, TAKEN, BEGUN, CleanupFailed("job", "busy", (A, B)))
    done = failed.when(WriteOff("job", (gone,))).then_pending(ReleaseResource("job", step))
    assert done.state.leases[0].error == error
