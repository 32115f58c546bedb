"""What a change to its files does to a process, at any moment."""

import pytest

from durafold.supervisor.process import vocabulary as v
from durafold.testing import Outcome, explore
from tests.supervisor.process import world


@pytest.mark.thorough
def test_a_change_at_any_moment_doubles_nothing_and_starts_nothing_that_was_stopped(monkeypatch):
    def watch_files(effect: v.WatchFiles, attempt, scene):
        yield Outcome(v.NoteFilesChanged(effect.generation, "app.py", 0), fault=True)

    monkeypatch.setattr(world, "HANDLERS", [*world.HANDLERS, watch_files])
    policy = v.Policy("never", watch=("./src",))
    steps = explore(world.supervisor(policy), commands=2, faults=1).transitions
    changed = [it for it in steps if any(isinstance(e, v.FilesChanged) for e in it.events)]
    assert changed and all(it.before.wanted == "up" for it in changed)
