"""Stop hooks, `signal` and `wait`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.end_to_end.project import COMMAND, PATIENCE, SLEEP, alive, await_file, kill, until
from tests.support.cgroups import unkillable

LISTENER = {
    "command": """
        trap 'echo signal >> steps; exit 0' TERM
        trap 'echo hup >> steps' HUP
        sleep 600 & echo $! > helper
        while :; do wait; done
    """,
    "ready": {"command": "test -s helper", "interval": "20ms"},
}


def start(project, name, **stop):
    project.apply(**{name: {**LISTENER, "stop": stop}})
    return project.row(name, state="running")["pid"]


def test_a_stop_runs_the_quiet_hook_then_the_drain_hook_then_sends_the_signal(shared):
    quiet = "echo quiet $DURAFOLD_PID >> steps; echo hush; exit 1"
    pid = start(shared, "orderly", quiet=quiet, drain=["sh", "-c", "echo drain >> steps"])
    assert shared.client.ask("stop", name="orderly")["last_exit"]["kind"] == "requested"
    assert shared.lines("steps") == [f"quiet {pid}", "drain", "signal"]
    assert shared.output("orderly") == b"hush\n"


def test_a_stop_hook_takes_the_place_of_the_signal_and_leftovers_still_go(shared):
    start(shared, "hooked", command="kill -KILL $DURAFOLD_PID", timeout="unlimited")
    shared.client.ask("stop", name="hooked")
    assert shared.lines("steps") == []
    assert not alive(shared.numbers("helper")[0])


def test_a_stop_hook_that_fails_is_followed_by_the_signal(shared):
    start(shared, "unhooked", command=["/no/such/program"])
    shared.client.ask("stop", name="unhooked")
    assert shared.lines("steps") == ["signal"]


def test_each_step_is_bounded_and_sigkill_comes_last(shared):
    hang = {"quiet": "sleep 600", "quiet_timeout": "50ms", "drain": "setsid sleep 600 & sleep 600"}
    unheeded = {"command": "sleep 600", "signal": "SIGCONT", "timeout": "50ms"}
    start(shared, "stubborn", **hang, **unheeded)
    assert shared.client.ask("stop", name="stubborn")["last_exit"]["signal"] == "SIGKILL"
    ended = [it for it in shared.events("stubborn") if it["type"] == "HookEnded"]
    assert [(it["data"]["hook"], it["data"]["failure"]) for it in ended] == [
        ("quiet", "no result within 0.05 s"),
        ("drain", "no result within 0.05 s"),
        ("stop", "no result within 0.05 s"),
    ]


@pytest.mark.parametrize("victim", ["owner", "guardian"])
def test_an_unbounded_drain_outlasts_the_timeout_and_a_kill_and_runs_once(shared, victim):
    name, drain = f"drained_{victim}", f"echo drain >> steps; {await_file('go')}"
    pid = start(shared, name, drain=drain, drain_timeout="unlimited", timeout="1ms")
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(shared.client.ask, "stop", name=name)
        try:
            shared.lines("steps", 1)
            kill(getattr(shared, victim))
            assert shared.adopted(name)["stop_step"] == "drain" and alive(pid)
        finally:
            shared.cue("go")
        assert stop.result()["state"] == "stopped"
    assert shared.lines("steps").count("drain") == 1


def test_a_removed_process_is_drained_as_it_was_configured_and_then_its_secrets_go(shared):
    drain = f"{await_file('go')}; echo $WORD > steps"
    shared.apply(leaving={"command": SLEEP, "env": {"WORD": "s3cret"}, "stop": {"drain": drain}})
    with ThreadPoolExecutor() as pool:
        pool.submit(shared.apply, "# Nothing.")
        try:
            shared.row("leaving", stop_step="drain")
        finally:
            shared.cue("go")
    assert shared.lines("steps", 1) == ["s3cret"]
    until(lambda: not list((shared.data / "specs").glob("*.json")), "the specs to go")


def test_no_hook_is_given_a_pid_that_is_no_longer_the_childs(project):
    quiet = f"echo quiet >> steps; {await_file('go')}"
    pid = start(project, "web", quiet=quiet, quiet_timeout="1h", drain="echo drain >> steps")
    stop = project.begin("stop", "web")
    project.lines("steps", 1)
    kill(project.owner, project.guardian, pid)
    stop.communicate()
    project.cue("go")
    project.run("down")
    assert project.lines("steps") == ["quiet"]
    project.assert_nothing_runs()


def test_no_hook_runs_for_a_child_that_ended_by_itself(shared):
    kill(start(shared, "crashing", drain="echo drain >> steps"))
    shared.row("crashing", generation=2)
    assert shared.lines("steps") == []


def test_signal_reaches_the_child_alone_once_for_each_id(shared):
    pid = start(shared, "hupped")
    assert f"pid {pid}" in shared.run("signal", "hupped", "hup").stdout
    shared.lines("steps", 1)
    for _ in range(2):
        shared.client.ask("signal", name="hupped", signal="SIGHUP", id="again")
    assert shared.lines("steps", 2) == ["hup", "hup"]
    assert [it.type for it in shared.history("hupped")].count("SignalPassed") == 2
    assert alive(shared.numbers("helper")[0])
    assert shared.refusal("signal", name="hupped", signal="LOUD").code == "bad_request"
    shared.client.ask("stop", name="hupped")
    assert shared.refusal("signal", name="hupped", signal="HUP").code == "not_running"


def test_the_child_of_a_one_program_line_is_the_program_and_not_a_shell(shared):
    pid = shared.apply(direct={"command": "sleep '600' 2>&1"})["direct"]["pid"]
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")


def test_wait_gives_up_at_its_timeout_and_returns_at_an_exit(shared):
    shared.apply(errand={"command": f"{await_file('go')}; exit 4", "task": True})
    late = shared.run("wait", "errand", "--for", "exit", "--timeout", "50ms", status=1)
    assert "gave up after 0.05 s: errand: running" in late.stderr
    waiting = shared.begin("wait", "errand", "--for", "exit", "--json")
    shared.cue("go")
    assert json.loads(waiting.communicate()[0])["exit_code"] == 4


def test_down_waits_for_a_process_that_outlives_sigkill_and_says_so(project):
    pid = project.apply(stuck={"command": SLEEP, "stop": {"timeout": "10ms"}})["stuck"]["pid"]
    hasty = "from durafold_projections.cli import hold_ups; hold_ups.INTERVAL = 0.05; "
    command = [*COMMAND[:-1], hasty + COMMAND[-1], "down"]
    with unkillable(pid):
        down = subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, text=True)
        assert f"stuck (pid {pid}) is not gone yet: waiting for SIGKILL to take effect" in (
            line.removeprefix("durafold: ").strip() for line in down.stderr
        )
        assert down.poll() is None
    down.communicate(timeout=PATIENCE)
    assert down.returncode == 0
    project.assert_nothing_runs()
