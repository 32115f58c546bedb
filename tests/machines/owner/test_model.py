from functools import reduce

import pytest

from durafold import Context, Refused
from durafold.machines.owner import model as m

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
