"""A foreground `up` under systemd, and as the first process of a container."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from durafold.os.notify import Notifier
from durafold.os.processes.identity import read_stat, signal_name
from durafold_projections.cli.hosting import _exit_status
from tests.end_to_end.project import COMMAND, PATIENCE, SLEEP, await_file, until
from tests.support.terminals import Terminal

UNSHARE = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    *("--pid", "--fork", "--mount-proc", "--kill-child"),
]


@contextlib.contextmanager
def listening(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address)
        manager.settimeout(PATIENCE)
        yield manager


def hear(manager):
    return dict(line.split("=", 1) for line in manager.recv(4096).decode().splitlines())


def hear_until(manager, wanted):
    heard = [hear(manager)]
    while not wanted(heard[-1]):
        heard.append(hear(manager))
    return heard


def test_systemd_hears_of_readiness_only_once_each_process_has_had_its_try(project):
    project.configure(
        web={"command": SLEEP, "ready": {"command": "test -e cue", "interval": "50ms"}},
        broken={"command": "exit 1", "restart": "never", "ready": {"command": "false"}},
        behind={"command": SLEEP, "after": ["broken"]},
    )
    address = f"durafold-test-{os.getpid()}"
    with listening(f"\0{address}") as manager:
        up = project.begin("up", env={**os.environ, "NOTIFY_SOCKET": f"@{address}"})
        early = hear_until(manager, lambda it: "broken: exited" in it["STATUS"])
        assert all("EXTEND_TIMEOUT_USEC" in it and "READY" not in it for it in early)
        project.cue()
        ready = hear_until(manager, lambda it: "READY" in it)[-1]
        assert ready["READY"] == "1" and ready["STATUS"].startswith("1 of 3 processes ready")
        assert project.rows()["web"]["ready"] and "NOTIFY_SOCKET" not in project.environment("web")
        up.terminate()
        hear_until(manager, lambda it: it.get("STOPPING") == "1")
        up.communicate(timeout=PATIENCE)
    assert up.returncode == 0
    project.assert_nothing_runs()


@pytest.mark.thorough
def test_an_exit_from_before_the_start_does_not_pass_for_a_failed_try(project):
    def gated(file, **more):
        return {"command": SLEEP, "ready": {"command": f"test -e {file}"}, **more}

    project.cue("db")
    project.apply(db=gated("db"), web=gated("web", after=["db"]))
    until(lambda: project.row("web")["pid"])
    project.run("down")
    (project.folder / "db").unlink()
    address = f"durafold-test-{os.getpid()}"
    with listening(f"\0{address}") as manager:
        up = project.begin("up", env={**os.environ, "NOTIFY_SOCKET": f"@{address}"})
        hear(manager)
        project.cue("db")
        until(lambda: project.row("web")["probe_error"])
        with contextlib.suppress(BlockingIOError):
            manager.setblocking(False)
            while True:
                assert "READY" not in hear(manager)
        manager.settimeout(PATIENCE)
        assert not any("READY" in hear(manager) for _ in range(3))
        project.cue("web")
        assert hear_until(manager, lambda it: "READY" in it)[-1]["STATUS"].startswith("2 of 2")
        up.terminate()
        hear_until(manager, lambda it: "STOPPING" in it)
        up.communicate(timeout=PATIENCE)


def test_a_notification_reaches_a_socket_file_and_a_value_stays_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with listening("notify") as manager:
        Notifier().send(STATUS="a\nREADY=1")
        assert hear(manager) == {"STATUS": "a READY=1"}


@functools.cache
def namespaces_work():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    return False


@pytest.fixture
def container(project):
    """Runs the command as PID 1. The project's fixture ends what is left."""
    if not namespaces_work():
        pytest.skip("the kernel does not let this user make a PID namespace")

    def begin(*arguments, init=()):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        argv = [*UNSHARE, *init, *COMMAND, *arguments]
        return subprocess.Popen(argv, cwd=project.folder, text=True, **pipes)

    return begin


def children(pid):
    stats = (read_stat(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [stat for stat in stats if stat and stat.parent == pid]


def outer_pid(first, inner):
    """The pid here of the process that has `inner` in the namespace of `first`."""
    for stat in children(first):
        with contextlib.suppress(OSError):
            if f"\t{stat.pid}\t{inner}\n" in Path(f"/proc/{stat.pid}/status").read_text():
                return stat.pid
        if found := outer_pid(stat.pid, inner):
            return found
    return None


def test_as_pid_1_it_reaps_orphans_and_stops_in_order_on_sigterm(project, container):
    project.configure(web={"command": "trap 'echo bye; exit' TERM; echo >ran; sleep 600 & wait"})
    outer = container("up")
    project.lines("ran", 1)
    (first,) = children(outer.pid)
    # The guardian is the owner's child, so it falls to PID 1, which has to reap it in its turn.
    for role in ("owner", "guardian"):
        old = project.client.holder(role)
        victim = outer_pid(first.pid, old)
        assert role == "owner" or read_stat(victim).parent == first.pid
        os.kill(victim, signal.SIGKILL)
        until(lambda victim=victim: read_stat(victim) is None, "it to be reaped")
        until(lambda role=role, old=old: project.client.holder(role) not in (None, old))
    os.kill(first.pid, signal.SIGTERM)
    out, err = outer.communicate(timeout=PATIENCE)
    assert outer.returncode == 0 and "bye" in out and err.endswith("durafold is down\n"), err
    assert project.lines("ran") == [""] and project.client.status()["supervisor"] == "down"


def test_a_container_with_nothing_left_to_run_ends_as_its_first_failure_did(project, container):
    project.configure(
        fine={"command": "true", "restart": "never"},
        migrate={"command": "touch failed; exit 7", "task": True, "restart": "never"},
        later={"command": f"{await_file('cue')}; kill -9 $$", "task": True},
        web={"command": SLEEP, "after": ["migrate"], "essential": False},
    )
    outer = container("up")
    until((project.folder / "failed").exists)
    project.row("migrate", state="exited")
    project.cue()
    err = outer.communicate(timeout=PATIENCE)[1]
    assert outer.returncode == 7 and "no process is left to run (migrate: exited" in err
    assert "durafold is going down\n" in err and "Ctrl-C" not in err


def failing(id, status, **processes):
    marks = [] if id == "gave up" else [pytest.mark.thorough]
    return pytest.param(processes, status, id=id, marks=marks)


@pytest.mark.parametrize(
    ("processes", "status"),
    [
        failing("gave up", 9, main={"command": "exit 9", "backoff": {"attempts": 2}}),
        failing("killed", 137, main={"command": "kill -9 $$", "restart": "never"}),
        failing("no program", 1, main={"command": ["no-such-program"], "restart": "never"}),
        failing(
            "of a release", 9, main={"command": "exit 9", "restart": "never", "policy": "companion"}
        ),
        failing(
            "waited for",
            4,
            main={"command": "exit 4", "task": True},
            between={"command": "true", "task": True, "after": ["main"]},
            web={"command": SLEEP, "after": ["between"]},
        ),
    ],
)
def test_a_container_ends_when_a_service_has_failed_for_good(project, container, processes, status):
    project.configure(helper={"command": SLEEP}, **processes)
    outer = container("up")
    err = outer.communicate(timeout=PATIENCE)[1]
    assert outer.returncode == status and "the container can't go on (main" in err, err
    assert "helper was stopped" in err and project.client.status()["supervisor"] == "down"


@pytest.mark.thorough
def test_a_container_outlives_what_is_not_essential_has_succeeded_or_is_retried(project, container):
    project.configure(
        side={"command": "exit 3", "backoff": {"attempts": 1}, "essential": False},
        chore={"command": "exit 4", "task": True},
        done={"command": "true", "restart": "on-failure"},
        flaky={"command": "exit 5"},
        main={"command": f"{await_file('cue')}; exit 6", "restart": "never"},
    )
    outer = container("up")
    project.row("side", state="failed")
    project.row("chore", state="exited")
    until(lambda: project.rows()["flaky"]["generation"] > 4)  # That takes it several looks.
    project.cue()
    outer.communicate(timeout=PATIENCE)
    assert outer.returncode == 6


@pytest.mark.thorough
def test_a_failure_that_is_not_essential_does_not_spoil_a_containers_success(project, container):
    project.configure(
        side={"command": "exit 3", "backoff": {"attempts": 1}, "essential": False},
        main={"command": "true", "restart": "never"},
    )
    outer = container("up")
    assert "no process is left" in outer.communicate(timeout=PATIENCE)[1] and not outer.returncode


@pytest.mark.thorough
def test_a_failed_deploy_does_not_end_a_container(project, container):
    project.configure(
        worker={"command": "test ! -e broken && sleep 600", "policy": "companion"},
        check={"command": "test ! -e broken", "policy": "companion", "restart": "never"},
    )
    (project.folder / "v2").mkdir()
    project.cue("v2/broken")
    outer = container("up")
    before = project.row("worker", state="running")["pid"]
    assert "v2 failed" in project.run("deploy", "v2", status=1).stderr
    until(lambda: project.client.status()["releases"][-1]["state"] == "failed")
    assert project.row("worker")["pid"] == before
    os.kill(children(outer.pid)[0].pid, signal.SIGTERM)
    assert "can't go on" not in outer.communicate(timeout=PATIENCE)[1] and not outer.returncode


@pytest.mark.thorough
def test_as_pid_1_neither_a_taken_port_nor_sighup_ends_it(project, container):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        project.configure(f"[proxy]\nlisten = {port}", db={"command": SLEEP})
        outer = container("up")
        assert "durafold is up" in outer.stdout.readline()
        before, (first,) = project.row("db")["pid"], children(outer.pid)
        os.kill(first.pid, signal.SIGHUP)
    until(lambda: project.client.status()["proxy"]["port"] == port, "the proxy to get its port")
    assert project.row("db", state="running")["pid"] == before
    os.kill(first.pid, signal.SIGQUIT)
    assert "db was stopped" in outer.communicate(timeout=PATIENCE)[1] and outer.returncode == 0


@pytest.mark.thorough
def test_behind_the_init_of_docker_a_container_ends_in_the_same_way(project, container):
    if not shutil.which("tini"):
        pytest.skip("tini is missing: install Debian's tini")
    project.configure(helper={"command": SLEEP}, main={"command": "exit 9", "restart": "never"})
    outer = container("up", init=["tini", "--"])
    outer.communicate(timeout=PATIENCE)
    assert outer.returncode == 9


def test_as_pid_1_a_detached_up_is_refused(project, container):
    project.configure(web={"command": SLEEP})
    outer = container("up", "-d")
    assert "leave out -d" in outer.communicate(timeout=PATIENCE)[1] and outer.returncode == 2


def first_process(code):
    prelude = "import os, signal, sys, time; from durafold.os import init; init.split()\n"
    return [*UNSHARE, sys.executable, "-c", prelude + code]


def test_pid_1_reaps_a_burst_of_orphans_and_reports_a_signal_as_a_shell_does(container):
    code = """
os.system("for i in $(seq 50); do (true &); done")
while len([name for name in os.listdir("/proc") if name.isdigit()]) > 2: time.sleep(0.01)
os.kill(1, signal.SIGUSR1)
time.sleep(600)
"""
    assert subprocess.run(first_process(code), timeout=PATIENCE).returncode == 128 + signal.SIGUSR1


def test_ctrl_c_in_a_containers_terminal_comes_once_and_ctrl_z_does_not_hang_it(container):
    code = """
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGCONT, signal.SIGUSR2})
print("listening", flush=True)
signal.sigwait({signal.SIGCONT})
print("continued", flush=True)
signal.sigwait({signal.SIGINT})
os.kill(1, signal.SIGUSR2)  # PID 1 takes its signals in the order of their numbers.
signal.sigwait({signal.SIGUSR2})
sys.exit(9 if signal.SIGINT in signal.sigpending() else 5)
"""
    *unshare, python, _, program = first_process(code)
    # As a runtime does it: PID 1 leads the terminal's session.
    with Terminal([*unshare, "setsid", "--ctty", python, "-c", program], lead=False) as terminal:
        terminal.until(lambda: "listening" in terminal.text)
        terminal.type("\x1a")
        terminal.until(lambda: "continued" in terminal.text)
        terminal.type("\x03")
        assert terminal.wait() == 5


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGRTMIN + 2])
def test_a_process_that_a_signal_killed_gives_128_plus_its_number(number):
    assert _exit_status({"last_exit": {"signal": signal_name(number)}}) == 128 + number
