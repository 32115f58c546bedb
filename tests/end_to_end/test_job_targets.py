"""Which process a stop or a status job means, on a real supervisor."""

import json

import pytest

from durafold.jobs import Exit, Scope
from tests.end_to_end.project import alive, kill, until
from tests.end_to_end.test_jobs import CONFIG, SERVE, Workspace, shared, space
from tests.supervisor.job.site import refused

__all__ = ["shared", "space"]

START, STOP, STATUS = (f"actions/{it}.json" for it in ("start", "stop", "status"))


def write(space, target, **fields):
    space.run("config.write", target, content=json.dumps({"version": 1, **fields}))


def install(space, script=SERVE):
    """`run.json` is a second start file."""
    space.install(script)
    write(space, START, action="start", mode="supervised", executable_key="bin/app")
    write(space, STOP, action="stop", mode="control")
    write(space, STATUS, action="status", mode="control")


def test_start_stop_and_status_work_from_three_action_files_of_one_scope(shared, space):
    neighbour = Workspace(shared, space.scope.workspace + "-2")
    install(space)
    install(neighbour)
    neighbour.run("process.start", START)
    assert space.run("process.status", STATUS).state == "stopped"
    name = space.run("process.start", START).process
    [pid] = space.pids()
    status = space.run("process.status", STATUS)
    assert (status.target, status.state, status.process) == (STATUS, "running", name)
    stopped = space.run("process.stop", STOP)
    assert (stopped.state, stopped.process, alive(pid)) == ("stopped", name, False)
    assert space.run("process.status", STATUS).exit == Exit("requested", None, "SIGTERM")
    assert neighbour.run("process.status", STATUS).state == "running"
    neighbour.run("process.stop", STOP)


def test_a_status_file_reports_the_process_that_ended_last(space):
    install(space, 'exit "${1:-3}"')
    write(space, "other.json", executable_key="bin/app", arguments=["4"])
    for target, code in ((START, 3), ("other.json", 4), (START, 3)):
        space.run("process.start", target)
        until(lambda: space.run("process.status", STATUS).state == "exited")
        assert space.run("process.status", STATUS).exit == Exit("error", code, None)


def test_a_target_that_names_no_process_is_refused_while_the_scopes_server_runs(space):
    install(space)
    space.run("process.start", START)
    write(space, "settings.json", port=25565)
    write(space, "empty.json")
    write(space, "scripted.json", action="stop", executable_key="bin/app")
    for number, key in enumerate(("run.json", "mistyped.json", STOP, "../start.json", ".")):
        write(space, f"{number}.json", action="stop", start_key=key)
    for target, code in (
        ("bin/app", "bad_action"),
        ("settings.json", "bad_action"),
        ("empty.json", "bad_action"),
        ("scripted.json", "bad_action"),
        ("run.json", "no_process"),
        ("0.json", "no_process"),
        ("1.json", "file_not_found"),
        ("2.json", "bad_action"),
        ("3.json", "path_refused"),
        ("4.json", "not_a_file"),
    ):
        for capability in ("process.stop", "process.status"):
            with refused(code):
                space.run(capability, target)
    with refused("bad_action"):
        space.run("process.start", STOP)
    assert space.run("process.status", START).state == "running"
    space.run("process.stop", STOP)


def test_with_several_processes_a_control_file_must_name_one(space):
    install(space)
    names = [space.run("process.start", it).process for it in (START, "run.json")]
    for capability in ("process.stop", "process.status"):
        with refused("ambiguous_target") as caught:
            space.run(capability, STOP)
        assert all(name in str(caught.value) for name in names)
    write(space, "stop-one.json", action="stop", start_key="./run.json")
    assert space.run("process.stop", "stop-one.json").process == names[1]
    assert space.run("process.status", "stop-one.json").state == "stopped"
    assert space.run("process.status", STATUS).state == "running"
    assert space.run("process.stop", STOP).process == names[0]


def test_a_repeated_stop_does_not_stop_a_process_that_was_started_since(space):
    install(space)
    space.run("process.start", START)
    assert space.run("process.stop", STOP, command_id="c").duplicate is False
    for target in (START, "run.json"):
        space.run("process.start", target)
        again = space.run("process.stop", STOP, command_id="c")
        assert (again.duplicate, again.state) == (True, "running")
        space.run("process.stop", STOP)


def test_a_script_finds_its_neighbours_through_its_own_name(space):
    space.install('cd "$(dirname "$0")" && cat neighbour > ../seen')
    space.run("files.write", "bin/neighbour", content="found")
    space.run("process.start")
    assert space.status("exited").exit.code == 0
    assert space.run("files.read", "seen").content == "found"


@pytest.mark.thorough
def test_a_control_file_finds_its_process_after_the_owner_was_killed(project):
    (project.folder / "games").mkdir()
    project.up(CONFIG)
    spaces = [Workspace(project, "w"), Workspace(project, "unused")]
    spaces[1].scope, spaces[1].folder = Scope(server_root="games"), project.folder / "games"
    for it in spaces:
        install(it)
        it.run("process.start", START)
    kill(project.owner)
    for it in spaces:
        [pid] = it.pids()
        assert it.run("process.status", STATUS).state == "running"
        assert it.run("process.stop", STOP).state == "stopped" and not alive(pid)
