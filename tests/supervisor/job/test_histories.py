"""Two writers of one file, with crashes, lost replies and renames that fail."""

from typing import NamedTuple

import pytest

from durafold import Context, Machine, replace
from durafold.supervisor.job import model
from durafold.supervisor.job.model import (
    Draft,
    Failure,
    File,
    FileEvent,
    NoteNotWritten,
    NoteWritten,
    Publish,
    Write,
    WriteAccepted,
    WriteFailed,
)
from durafold.testing import Counterexample, Model, Outcome, World, check, explore, given
from tests.testing.conftest import draws_depend_only_on_the_seed  # noqa: F401

pytestmark = pytest.mark.thorough

BLIND, CAREFUL = (Draft("root", name, "f", inode, name) for inode, name in enumerate("bc"))


class Disk(NamedTuple):
    landed: tuple = ()
    """The number and the draft of each write that was renamed into place."""


def build(workspace):
    def publish(effect: Publish, attempt, scene):
        write, landed = (effect.write, effect.draft), scene.world.landed
        if landed[-1:] == (write,):
            yield Outcome(NoteWritten(effect.write))
        else:
            yield Outcome(NoteWritten(effect.write), Disk((*landed, write)))
            yield Outcome(NoteNotWritten(Failure(effect.write, "file_error", "")), fault=True)

    def the_version_counts_what_has_landed(scene):
        state = scene.state(workspace, "a")
        return len(scene.world.landed) - state.version in ((0, 1) if state.draft else (0,))

    def no_update_is_lost(scene):
        return all(draft == BLIND for _, draft in scene.world.landed[1:])

    def every_writer_is_told_the_truth(scene):
        state, landed = scene.state(workspace, "a"), dict(scene.world.landed)
        ended = [it for it in range(1, state.writes + 1) if model.has_ended(state, it)]
        return all((model.failure_of(state, it) is None) == (it in landed) for it in ended)

    return Model(
        [workspace],
        World(Disk(), [publish]),
        commands=[Write(BLIND), Write(CAREFUL, 0), Write(CAREFUL, checksum_matches=False)],
        invariants=[
            the_version_counts_what_has_landed,
            no_update_is_lost,
            every_writer_is_told_the_truth,
        ],
    )


def test_every_write_lands_once_or_fails_and_its_writer_learns_which():
    assert explore(build(model.workspace), commands=4, faults=3).states > 50
    check(build(model.workspace), histories=10)


def test_a_machine_that_compares_versions_during_a_write_is_caught(tmp_path):
    def decide(
        state: File, command: Write | NoteWritten | NoteNotWritten, ctx: Context
    ) -> list[FileEvent]:
        hasty = replace(state, draft=None) if isinstance(command, Write) else state
        return model.decide(hasty, command, ctx)

    faulty = Machine("workspace", File, decide, model.evolve, model.pending)
    with pytest.raises(Counterexample, match="is broken"):
        explore(build(faulty), save_to=tmp_path)


def test_a_failure_that_is_forgotten_never_passes_for_a_success():
    events = []
    for write in range(1, model.REMEMBERED_FAILURES + 2):
        events += [WriteAccepted(write, BLIND), WriteFailed(Failure(write, "file_error", ""))]
    state = given(model.workspace, *events).state
    assert [model.failure_of(state, it).code for it in (1, 2)] == [
        "command_id_expired",
        "file_error",
    ]
