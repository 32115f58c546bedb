"""`status`, `why` and `doctor` say what has gone wrong."""

import ctypes
import errno
import json
import struct
import sys

import pytest

from durafold.blocking import open_engine
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from tests.end_to_end.project import SLEEP, kill, until

LIMIT = "its tier's limit is 40 MiB"


def told(project, name):
    """Its line in `status`, and the first line of `why`."""
    [line] = [it for it in project.run("status").stdout.splitlines() if it.startswith(f"{name} ")]
    return line, project.run("why", name).stdout.splitlines()[0]


def test_a_failed_liveness_probe_is_named_after_the_restart_and_not_after_the_next(shared):
    live = {"command": "test ! -e sick", "interval": "50ms", "failures": 1, "timeout": "1m"}
    shared.cue("sick")
    shared.apply(sickly={"command": SLEEP, "live": live, "stop": {"quiet": "rm -f sick"}})
    row = shared.row("sickly", state="running", generation=2)
    assert row["last_exit"]["cause"] == {"reason": "not_live", "detail": "exit code 1"}
    for line in told(shared, "sickly"):
        assert line.count("failed its liveness probe (exit code 1)") == 1
    assert shared.client.ask("restart", name="sickly")["last_exit"]["cause"] is None


@pytest.mark.thorough
def test_a_worker_over_the_memory_limit_is_named_after_the_restart(shared):
    grow = "import time; ballast = b'x' * (64 << 20); time.sleep(600)"
    command = f'[ -e grew ] || {{ touch grew; {sys.executable} -ISc "{grow}"; }}; sleep 600'
    shared.apply(hog={"command": command, "memory": "48MiB"})
    shared.row("hog", state="running", generation=2)
    for line in told(shared, "hog"):
        assert line.count("went over its memory limit") == 1 and "MiB in use" in line


@pytest.mark.thorough
def test_oom_kills_are_named_of_a_worker_and_of_the_child(project):
    """The test reports the kills. tests/os/test_oom.py has how they are noticed."""
    pids = project.apply(master={"command": SLEEP}, victim={"command": SLEEP})
    with open_engine(project.data, [process]) as engine:
        engine.send(process, "master", v.NoteOomKills(1, 2, LIMIT))
        engine.send(process, "victim", v.NoteOomKills(1, 1, LIMIT))
        kill(pids["victim"]["pid"])
    project.row("victim", state="running", generation=2)
    for line in told(project, "victim"):
        assert f"ran out of memory (OOM kill; {LIMIT})" in line and line.count("OOM") == 1
    for line in told(project, "master"):
        assert f"lost 2 processes to the kernel's OOM killer ({LIMIT})" in line
    assert project.client.ask("restart", name="master")["oom_kills"] is None


def refuse_pidfd_signals(number):
    """For this process and its children, as a container's seccomp profile would."""
    load_call, if_equal, give = 0x20, 0x15, 0x06
    pidfd_send_signal, fail, allow = 424, 0x50000, 0x7FFF0000
    steps = [(load_call, 0, 0, 0), (if_equal, 0, 1, pidfd_send_signal)]
    steps += [(give, 0, 0, fail | number), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
    rules = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), rules) == 0


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS])
def test_doctor_notices_that_signals_through_pidfds_are_blocked(project, number):
    done = project.run(
        "doctor", "--json", status=1, preexec_fn=lambda: refuse_pidfd_signals(number)
    )
    [problem] = [it for it in json.loads(done.stdout)["findings"] if it["level"] == "problem"]
    assert "allow pidfd_send_signal" in problem["detail"]


@pytest.mark.thorough
def test_a_stop_says_that_signals_through_pidfds_are_blocked(project):
    project.configure(web={"command": SLEEP, "stop": {"timeout": "10ms"}})
    project.run("up", "-d", preexec_fn=lambda: refuse_pidfd_signals(errno.EPERM))
    stop = project.begin("stop", "web")
    assert "allow pidfd_send_signal" in until(lambda: project.row("web")["error"])
    kill(project.row("web")["pid"])
    stop.communicate()
