"""A plain `up`: what it stops and what it leaves, and what it says about exits."""

import re
import signal
import socket
import subprocess

import pytest

from tests.end_to_end.project import PATIENCE, SLEEP, alive, await_file, freeze, kill, until
from tests.support.terminals import Terminal

thorough = pytest.mark.thorough

TICKING = "while :; do echo tick; sleep 0.05; done"
JOINED = "joined a supervisor that was already up"
RUNS_ON = "the supervisor runs on"


def read_until(stream, wanted):
    text = ""
    while wanted not in text:
        line = stream.readline()
        assert line, f"it ended without {wanted!r}:\n{text}"
        text += line
    return text


def follow(project, **options):
    """Both streams in one, as on a terminal. Returns once it has printed its table."""
    options = {"stderr": subprocess.STDOUT, "preexec_fn": _hear_hangups, **options}
    up = project.begin("up", **options)
    up.said = read_until(up.stdout, "NAME ")
    return up


def _hear_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def end(up, *numbers, status=0):
    for number in numbers:
        up.send_signal(number)
    said = up.said + up.stdout.read()
    assert up.wait(PATIENCE) == status, said
    return said


def states(project):
    return {name: row["state"] for name, row in project.rows().items()}


def under_systemd():
    """A unit of any type has this variable; `exec` keeps the pid that it names."""
    return ["sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh"]


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(it, marks=thorough) for it in (signal.SIGTERM, signal.SIGHUP))],
)
def test_it_leaves_a_supervisor_that_it_joined_and_says_so(project, number):
    before = project.apply(web={"command": SLEEP})["web"]["pid"]
    said = end(follow(project), number)
    assert f"{JOINED}: Ctrl-C leaves it running" in said and RUNS_ON in said
    assert project.row("web")["pid"] == before and project.client.status()["supervisor"] == "up"


@thorough
def test_replacing_the_owner_or_adopting_orphans_is_still_joining(project):
    before = project.apply(web={"command": SLEEP})["web"]["pid"]
    project.configure(web={"command": SLEEP}, other={"command": SLEEP})
    assert JOINED in end(follow(project), signal.SIGINT)
    kill(project.owner, project.guardian)
    assert JOINED in end(follow(project), signal.SIGINT)
    assert project.row("web", state="running")["pid"] == before


@thorough
def test_it_begins_the_supervisor_if_a_crash_has_left_nothing_running(project):
    child = project.apply(web={"command": SLEEP})["web"]["pid"]
    kill(project.owner, project.guardian, child)
    assert JOINED not in end(follow(project), signal.SIGINT)
    project.assert_nothing_runs()


@thorough
def test_of_several_at_once_exactly_one_has_begun_it(project):
    project.configure(web={"command": SLEEP})
    ups = [project.begin("up", stderr=subprocess.STDOUT) for _ in range(3)]
    for up in ups:
        up.said = read_until(up.stdout, "NAME ")
    project.run("down")
    assert sorted(JOINED in end(up) for up in ups) == [False, True, True]


@thorough
def test_it_leaves_a_supervisor_that_another_began_while_it_was_suspended(project):
    project.configure(web={"command": SLEEP})
    up = follow(project)
    freeze(up.pid)
    project.run("down")
    later = project.apply()["web"]["pid"]
    assert RUNS_ON in end(up, signal.SIGINT, signal.SIGCONT) and alive(later)


def test_closing_its_terminal_stops_what_it_began(project):
    project.configure(web={"command": f"trap 'echo bye; touch left; exit' TERM; {TICKING}"})
    argv = ["env", "--default-signal=HUP", *project.command, "up"]
    with Terminal(argv, cwd=project.folder) as terminal:
        terminal.until(lambda: "tick" in terminal.text)
        terminal.hang_up()
        until((project.folder / "left").exists)
        terminal.process.send_signal(signal.SIGHUP)  # A shell passes its own on.
        assert terminal.process.wait(PATIENCE) == 0
    project.assert_nothing_runs()


@thorough
def test_under_nohup_a_hangup_changes_nothing(project):
    project.configure(web={"command": f"{await_file('cue')}; echo cued; exec sleep 600"})
    up = follow(project, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    up.send_signal(signal.SIGHUP)
    project.cue()
    assert "going down" not in read_until(up.stdout, "cued")
    assert project.row("web")["state"] == "running"
    end(up, signal.SIGTERM)


@thorough
def test_a_second_signal_at_once_does_not_keep_the_first_from_stopping_it(project):
    project.configure(web={"command": SLEEP})
    up = follow(project)
    freeze(up.pid)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
        up.send_signal(number)
    assert up.wait(PATIENCE) == 130
    until(lambda: project.client.status()["supervisor"] == "down")


def test_a_closed_pipe_stops_nothing_and_ctrl_c_still_does(project):
    project.configure(web={"command": TICKING})
    up = follow(project, stderr=subprocess.PIPE)
    before = project.row("web", state="running")["pid"]
    up.stdout.close()
    read_until(up.stderr, "nobody reads the output")
    up.stderr.close()
    project.client.ask("restart", name="web")  # There is nowhere to tell of this.
    assert project.row("web", state="running")["pid"] != before and up.poll() is None
    up.send_signal(signal.SIGINT)
    assert up.wait(PATIENCE) == 0
    project.assert_nothing_runs()


@thorough
def test_one_that_joined_ends_with_its_pipe(project):
    before = project.apply(web={"command": TICKING})["web"]["pid"]
    up = follow(project)
    up.stdout.close()
    assert up.wait(PATIENCE) == 0 and project.row("web", state="running")["pid"] == before


@thorough
def test_output_to_a_full_disk_stops_nothing(project):
    project.configure(web={"command": TICKING})
    with open("/dev/full", "w") as full:
        up = project.begin("up", stdout=full)
    read_until(up.stderr, "not everything can be shown")
    assert project.row("web", state="running") and up.poll() is None
    up.terminate()
    assert up.communicate(timeout=PATIENCE)[1].endswith("durafold is down\n") and not up.returncode


def test_stop_and_scale_outlast_sigterm_and_not_ctrl_c(project):
    project.configure(
        mailer={"command": SLEEP},
        worker={"command": SLEEP},
        idle={"command": SLEEP, "replicas": 2},
    )
    up = follow(project)
    project.client.ask("stop", name="mailer")
    project.client.ask("scale", name="worker", replicas=3)
    project.client.ask("stop", name="worker#1")
    project.client.ask("scale", name="idle", replicas=0)
    wanted = states(project)
    assert sorted(wanted.values()) == ["running"] * 2 + ["stopped"] * 3
    end(up, signal.SIGTERM)
    project.assert_nothing_runs()
    up = follow(project)
    assert states(project) == wanted
    end(up, signal.SIGINT)
    project.apply()
    assert states(project) == dict.fromkeys(("idle#0", "idle#1", "mailer", "worker"), "running")


@thorough
@pytest.mark.parametrize("deployed", [False, True])
def test_stop_and_scale_of_a_releases_processes_outlast_shutdowns_until_down(project, deployed):
    project.configure(
        clock={"command": SLEEP, "policy": "singleton"},
        worker={"command": SLEEP, "policy": "companion"},
    )
    up = follow(project)
    if deployed:
        (project.folder / "v2").mkdir()
        project.run("deploy", "v2")
        until(lambda: len(project.client.status()["processes"]) == 2)
    project.client.ask("stop", name="clock")
    project.client.ask("scale", name="worker", replicas=2)
    for number in (signal.SIGTERM, signal.SIGHUP):
        end(up, number)
        up = follow(project)
        assert states(project) == {"clock": "stopped", "worker#0": "running", "worker#1": "running"}
    project.run("down")
    end(up)
    project.apply()
    assert states(project) == {"clock": "running", "worker": "running"}


@thorough
def test_a_shutdown_that_finds_no_owner_keeps_them_too(project):
    project.configure(worker={"command": SLEEP})
    up = follow(project)
    project.client.ask("scale", name="worker", replicas=2)
    freeze(up.pid)
    kill(project.owner, project.guardian)
    end(up, signal.SIGTERM, signal.SIGCONT)
    assert list(project.apply()) == ["worker#0", "worker#1"]


def test_it_prints_each_exit_and_restart(project):
    project.configure(
        bad={
            "command": f"{await_file('cue')}; echo last words; exit 77",
            "backoff": {"delay": "10ms", "attempts": 3, "reset_after": "1h"},
        },
        once={"command": "true", "task": True},
        web={"command": SLEEP},
    )
    up = follow(project)
    project.cue()
    up.said += read_until(up.stdout, "bad has failed")
    kill(project.row("web")["pid"])
    up.said += read_until(up.stdout, "web restarted")
    said = re.sub(r"pid \d+", "pid N", end(up, signal.SIGINT))

    def told(name):
        return re.findall(f"^durafold: {name} (.*)", said, re.MULTILINE)

    assert told("bad") == [
        *("exited with code 77", "restarts in 0.01s", "restarted: pid N, generation 2"),
        *("exited with code 77", "restarts in 0.02s", "restarted: pid N, generation 3"),
        *("exited with code 77", "has failed, and is not restarted"),
    ]
    assert told("web") == [
        *("was killed by SIGKILL", "restarts in 0.25s", "restarted: pid N, generation 2"),
        "was stopped (SIGTERM)",
    ]
    assert told("once")[-1] == "exited with code 0"
    assert said.index("| last words") < said.index("bad exited")


@thorough
def test_it_says_why_a_process_was_stopped_or_did_not_start(project):
    project.configure(
        sick={"command": SLEEP, "live": {"command": "false", "interval": "50ms", "failures": 1}},
        lost={"command": ["no-such-program"], "backoff": {"attempts": 2}},
    )
    up = follow(project)
    project.row("lost", state="failed")
    up.said += read_until(up.stdout, "sick restarted")
    said = end(up, signal.SIGINT)
    assert "sick failed its liveness probe" in said
    assert re.search("lost did not start: .*no-such-program", said) and "lost has failed" in said


@thorough
def test_under_systemd_sigterm_stops_even_what_it_joined(project):
    project.apply(web={"command": SLEEP})
    project.command = [*under_systemd(), *project.command]
    assert f"{JOINED}: SIGTERM stops it" in end(follow(project), signal.SIGTERM)
    project.assert_nothing_runs()


def test_under_systemd_no_taken_port_stray_signal_or_closed_pipe_ends_it(project):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        project.configure(f"[proxy]\nlisten = {port}", db={"command": TICKING})
        project.command = [*under_systemd(), *project.command]
        up = follow(project)
        assert str(port) in up.said
        before = project.row("db", state="running")["pid"]
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            up.send_signal(number)
        up.stdout.close()
    until(lambda: project.client.status()["proxy"]["port"] == port, "the proxy to get its port")
    assert up.poll() is None and project.row("db")["pid"] == before
    up.terminate()
    assert up.wait(PATIENCE) == 0
    project.assert_nothing_runs()


@thorough
def test_under_systemd_a_second_sigterm_does_not_cut_the_stop_short(project):
    command = f"trap '{await_file('cue')}; exit' TERM; {TICKING}"
    project.configure(web={"command": command, "stop": {"timeout": "1h"}})
    project.command = [*under_systemd(), *project.command]
    up = follow(project)
    read_until(up.stdout, "tick")
    up.terminate()
    read_until(up.stdout, "going down")
    up.terminate()
    project.cue()
    assert end(up).endswith("durafold is down\n")


@thorough
def test_in_a_terminal_a_taken_port_fails_it_and_it_says_what_runs_on(project):
    with socket.create_server(("127.0.0.1", 0)) as other:
        project.configure(f"[proxy]\nlisten = {other.getsockname()[1]}", db={"command": SLEEP})
        assert RUNS_ON in project.run("up", status=1).stderr
    project.row("db", state="running")
