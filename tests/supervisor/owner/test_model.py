from functools import reduce

import pytest

from durafold import Context, Refused, replace
from durafold.supervisor.owner import model as m

UP = [m.OwnerStarted(1, 10, "boot"), m.GuardianStarted(11)]
DOWN = [*UP, m.ShutdownBegun(), m.ProcessesStopped(), m.ShutdownCompleted()]


def after(events):
    state = reduce(m.evolve, events, m.Owner())
    assert all(check(state) for check in m.owner.invariants)
    return state


def decided(history, command):
    return m.decide(after(history), command, Context(m.KEY, 0.0, str))


def test_a_new_owner_records_the_loss_of_the_last_and_raises_the_epoch():
    events = decided(UP, m.Claim(20, "boot", revived=True))
    assert events == [m.OwnerLost(1, 10), m.OwnerStarted(2, 20, "boot")]
    assert m.pending(after(UP + events)) == [m.LinkGuardian(2)]
    assert decided(UP + events, m.NoteGuardian(2, 11)) == [m.GuardianSeenAgain(11)]
    assert decided(UP + events, m.NoteGuardian(2, 21)) == [
        m.GuardianLost(11),
        m.GuardianStarted(21),
    ]


def test_the_epoch_passes_any_that_a_guardian_has_seen():
    assert decided([], m.Claim(20, "boot", False, fenced_at=7)) == [m.OwnerStarted(8, 20, "boot")]


def test_a_guardian_of_an_earlier_boot_is_lost_whatever_its_pid():
    assert m.GuardianLost(11) in decided(UP, m.Claim(10, "next boot", revived=False))


def test_what_an_earlier_owner_reports_is_dropped():
    history = [*UP, m.OwnerStarted(2, 20, "boot"), m.GuardianSeenAgain(11)]
    assert decided(history, m.NoteGuardianLost(1)) == []
    assert decided(history, m.NoteGuardianLost(2)) == [m.GuardianLost(11)]


def test_a_revived_owner_cannot_undo_a_down():
    with pytest.raises(Refused, match="is down"):
        decided(DOWN, m.Claim(20, "boot", revived=True))
    assert decided(DOWN, m.Claim(20, "boot", revived=False)) == [m.OwnerStarted(2, 20, "boot")]


def test_the_next_owner_finishes_going_down_even_if_up_started_it():
    history = [*UP, m.ShutdownBegun()]
    history += decided(history, m.Claim(20, "boot", revived=False))
    with pytest.raises(Refused, match="going down"):
        decided(history, m.KeepUp())
    history += decided(history, m.NoteGuardian(2, 11))
    assert m.AwaitProcesses(2) in m.pending(after(history))
    history += decided(history, m.NoteProcessesStopped(2))
    assert m.pending(after(history)) == [m.DismissGuardian(2)]
    history += decided(history, m.NoteGuardianDismissed(2))
    assert (after(history).phase, m.pending(after(history))) == ("down", [])


OLD, NEW = m.Authority("config", "code"), m.Authority("config", "newer code")
SERVING = [m.OwnerStarted(1, 10, "boot", OLD), m.GuardianStarted(11)]
PREPARE = m.Prepare("r", 1, OLD, NEW, 20, 0, 5.0)
PREPARED = [*SERVING, m.ReplacementPrepared(m.Replacement("r", NEW, 20, 0, 5.0))]
COMMITTED = [*PREPARED, m.ReplacementCommitted("r", 2, 20, NEW, "the code changed")]


def refusal(history, command):
    with pytest.raises(Refused) as raised:
        decided(history, command)
    return raised.value.code


def test_a_replacement_is_a_compare_and_swap_on_authority_and_epoch():
    assert decided(SERVING, PREPARE) == PREPARED[-1:]
    assert decided(PREPARED, m.Commit("r")) == COMMITTED[-1:]
    assert refusal(SERVING, replace(PREPARE, expected=NEW)) == "authority_changed"
    assert refusal(SERVING, replace(PREPARE, epoch=0)) == "authority_changed"
    assert refusal([*SERVING, m.ShutdownBegun()], PREPARE) == "going_down"


def test_repeating_a_prepare_or_a_commit_changes_nothing():
    assert decided(PREPARED, PREPARE) == decided(COMMITTED, PREPARE) == []
    assert decided(COMMITTED, m.Commit("r")) == decided(COMMITTED, m.Abort("r", "late")) == []


@pytest.mark.parametrize("history", [PREPARED, COMMITTED], ids=["prepared", "committed"])
def test_the_incumbent_is_fenced(history):
    for command in (m.KeepUp(), m.KeepAuthority(), m.ShutDown(), replace(PREPARE, id="rival")):
        assert refusal(history, command) == "fenced"


def test_the_heir_takes_the_committed_epoch_and_anyone_else_a_higher_one():
    assert m.pending(after(COMMITTED)) == decided(COMMITTED, m.NoteGuardian(2, 11)) == []
    heir = m.Claim(20, "boot", False, 1, NEW, "r")
    assert decided(COMMITTED, heir) == [m.OwnerStarted(2, 20, "boot", NEW)]
    assert decided(COMMITTED, m.Claim(30, "boot", True, 1, NEW)) == [
        m.OwnerLost(2, 20),
        m.OwnerStarted(3, 30, "boot", NEW),
    ]


def test_a_revived_owner_cannot_undo_a_commit_and_aborts_what_was_only_prepared():
    stale = m.Claim(30, "boot", True, 1, OLD)
    assert refusal(COMMITTED, stale) == "superseded"
    assert decided(PREPARED, stale)[0] == m.ReplacementAborted("r", "another owner took charge")


def test_a_candidate_commits_for_an_incumbent_that_died_after_preparing():
    events = decided(PREPARED, m.Claim(20, "boot", False, 1, NEW, "r"))
    assert events == [COMMITTED[-1], m.OwnerStarted(2, 20, "boot", NEW)]


def test_the_transition_outlasts_a_crash_but_not_a_down():
    history = [*SERVING, *decided(SERVING, m.Claim(20, "boot", False, 1, NEW, "r", "legacy"))]
    history += decided(history, m.Claim(30, "boot", True, 2, NEW))
    assert after(history).transition.mode == "legacy"
    assert after([*history, *DOWN[2:]]).transition is None
