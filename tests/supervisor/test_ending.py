"""When an instance of a built-in machine has ended, so that the engine may erase it."""

from datetime import timedelta

import pytest

from durafold import Refused, cleanup, jobs
from durafold.blocking import open_engine
from durafold.kits.box import registry as r
from durafold.kits.box import vocabulary as b
from durafold.kits.box.model import box
from durafold.kits.cleanup import model as c
from durafold.kits.session import model as s
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.job import model as w
from durafold.supervisor.output import model as o
from durafold.supervisor.output.model import output
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.testing import given

DECLARED = p.ProcessDeclared("spec", p.Policy()), p.StartRequested("up")
SPAWNING = *DECLARED, p.SpawnBegun(1, "g1", "spec")
LEAVING = *SPAWNING, p.StopRequested("removed"), p.StopBegun(1, "SIGTERM", 10.0, 0.0)
REMOVED = *LEAVING, p.SpawnAbandoned(1), p.GenerationEnded(1, 0)
OPENED = (o.LogSessionOpened(1, "s1", 5.0, "stdout", "stderr"),)
PASSED_ON = *OPENED, o.LogSessionRetired(1), o.LogSessionForgotten(1)
LEASED = (c.LeaseTaken("l", (c.Resource("kind", "name"),), ""),)
RUNNING = (
    s.OpenBegun("o1", "a", "7@1@boot", None, False),
    s.RunBegun("r1", "a", "7@1@boot"),
    s.RunLeased("r1"),
    s.RunOpened("r1"),
    s.OpenEnded("o1", "opened"),
)
RETIRED = *RUNNING, s.RunEnded("r1", "closed"), s.RunRetired("r1")
ACCEPTED = (w.WriteAccepted(1, w.Draft("root", "draft", "file", 1, "digest")),)
FAILED = w.WriteFailed(w.Failure(1, "file_error", "no"))
ADOPTED = (b.BoxFound("b1", "account"),)
ORDER = b.Order("name", "{}", 60.0)
CONFIRMED = r.BoxRegistered("ada"), r.DeletionConfirmed("account")

STORIES = {
    "a declared process": (process, DECLARED, False),
    "a removed process, whose output may be there": (process, REMOVED, False),
    "a forgotten process": (process, (*REMOVED, p.ProcessForgotten()), True),
    "output that has been passed on, and is still on disk": (output, PASSED_ON, False),
    "forgotten output": (output, (*PASSED_ON, o.OutputForgotten()), True),
    "a scope with a lease that owes nothing": (c.cleanup, LEASED, False),
    "a vacant scope": (c.cleanup, (*LEASED, c.LeaseEnded("l", ())), True),
    "an open session": (s.session, RUNNING, False),
    "a session whose lease may be there": (s.session, RETIRED, False),
    "a cleared session": (s.session, (*RETIRED, s.RunCleared("r1")), True),
    "a session that is opened again": (
        s.session,
        (*RETIRED, s.RunCleared("r1"), s.OpenBegun("o2", "a", "7@1@boot", None, True)),
        False,
    ),
    "a write under way": (w.workspace, ACCEPTED, False),
    "a path whose only write failed": (w.workspace, (*ACCEPTED, FAILED), True),
    "a path with a version": (w.workspace, (*ACCEPTED, w.FileWritten(1)), False),
    "an owner with a box": (box, ADOPTED, False),
    "an owner that asks for a box": (box, (b.RequestOpened("ready", "a", "call", ORDER),), False),
    "an owner whose box was deleted": (box, (*ADOPTED, b.BoxDeleted("b1")), True),
    "a box that its owner believes to exist": (r.registry, CONFIRMED, False),
    "a box whose deletion goes on": (r.registry, (r.DeletionAccepted("operation"),), False),
    "a deleted box": (r.registry, (*CONFIRMED, r.BoxUnregistered()), True),
}


@pytest.mark.parametrize("story", STORIES)
def test_only_what_has_left_nothing_behind_is_final(story):
    machine, events, is_final = STORIES[story]
    assert machine.final(given(machine, *events).state) is is_final


def test_a_kit_keeps_what_has_ended_for_as_long_as_it_remembers_command_ids():
    kits = [it for it in MACHINES if it.final and it not in (process, output)]
    assert {it.retain for it in kits} == {it.remember_ids for it in kits} == {timedelta(days=7)}


@pytest.mark.parametrize("events", [DECLARED, LEAVING])
def test_a_process_that_is_declared_or_runs_is_not_forgotten(events):
    given(process, *events).when(p.Forget()).then_refused("still_in_use")


def test_a_process_is_forgotten_once_and_then_counts_from_one():
    forgotten = given(process, *REMOVED).when(p.Forget()).then(p.ProcessForgotten())
    forgotten.when(p.Forget()).then()
    assert forgotten.when(p.Declare("spec", p.Policy(), "realm")).state.generation == 1


def test_output_with_lines_to_pass_on_is_not_forgotten():
    given(output, *OPENED, o.LogSessionRetired(1)).when(o.Forget()).then_refused("still_in_use")


def test_forgotten_output_opens_a_session_for_the_first_generation_again():
    given(output, *PASSED_ON).when(o.Open(1)).then()
    forgotten = given(output, *PASSED_ON).when(o.Forget()).then(o.OutputForgotten())
    assert [it.generation for it in forgotten.when(o.Open(1)).state.sessions] == [1]


def test_only_the_retired_run_of_a_session_is_cleared():
    given(s.session, *RUNNING).when(s.NoteCleared("r1")).then()
    given(s.session, *RETIRED).when(s.NoteCleared("r0")).then()
    cleared = given(s.session, *RETIRED).when(s.NoteCleared("r1")).then(s.RunCleared("r1"))
    cleared.when(s.NoteCleared("r1")).then()


def test_a_file_is_written_again_after_the_scope_of_its_drafts_was_erased(tmp_path):
    def write(**options):
        return host.run(jobs.Job("j", jobs.Scope("s", "w"), "files.write", "a", **options))

    with open_engine(tmp_path / "data", jobs.MACHINES, handlers=jobs.HANDLERS) as engine:
        host = jobs.Jobs(engine, tmp_path / "root")
        write(content="1", command_id="first")
        assert engine.erase(cleanup.machine, "workspace/s/w:a")
        assert write(content="1", command_id="first").duplicate
        assert write(content="2", expected_version=1).version == 2
        assert engine.erase(w.workspace, "s/w:a")
        with pytest.raises(Refused) as refusal:
            write(content="1", command_id="first")
        assert refusal.value.code == "command_id_expired"
