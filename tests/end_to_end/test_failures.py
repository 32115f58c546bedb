"""What the supervisor does, and says, when it fails itself."""

from tests.end_to_end.installation import Installation
from tests.end_to_end.project import SLEEP, alive, exit_on_cue, kill, until

FAILING_DISK = """
import errno, os

def fdatasync(descriptor, real=os.fdatasync):
    try:
        os.unlink({cue!r})
    except FileNotFoundError:
        return real(descriptor)
    raise OSError(errno.EIO, os.strerror(errno.EIO))

os.fdatasync = fdatasync
"""


def test_an_owner_whose_engine_fails_exits_and_is_brought_back(project, tmp_path):
    failing = FAILING_DISK.format(cue=str(project.folder / "cue"))
    project.command = (
        Installation(tmp_path / "venv").edit(failing, "supervisor/owner/serving.py").command
    )
    project.up(web={"command": SLEEP}, other={"command": SLEEP})
    first, other = project.owner, project.row("other")
    project.cue()
    assert project.client.ask("restart", name="web", id="once")["generation"] == 2
    assert not alive(first) and project.owner not in (None, first)
    assert project.adopted("other") == other
    assert "Input/output error" in (project.data / "run/diagnostics.txt").read_text()


def test_without_owner_and_guardian_commands_say_so_and_an_exit_is_marked_as_unattended(project):
    pid = project.apply(last={"command": exit_on_cue(5), "restart": "never"})["last"]["pid"]
    kill(project.owner, project.guardian)
    assert "its processes may still run" in str(project.refusal("stop", name="last"))
    project.cue()
    until(lambda: not alive(pid))
    project.apply()
    project.row("last", state="exited")
    [exited] = [it for it in project.events("last") if it["type"] == "ProcessExited"]
    assert exited["data"]["unattended"]


def test_a_request_that_both_died_over_is_said_to_have_an_unknown_outcome(shared):
    fatal = "[ -e victims ] && kill -STOP $(cat victims) && kill -KILL $(cat victims)"
    shared.apply(fatal={"command": SLEEP, "stop": {"quiet": f"{fatal}; rm victims"}})
    (shared.folder / "victims").write_text(f"{shared.owner} {shared.guardian}")
    assert "may or may not have been carried out" in str(shared.refusal("stop", name="fatal"))


def test_files_of_the_user_in_the_data_folder_are_left_alone(shared):
    shared.apply(tidy={"command": SLEEP})
    theirs = shared.data / "specs/openapi.json"
    theirs.write_text("{}")
    shared.apply()
    assert theirs.read_text() == "{}"
    theirs.unlink()
