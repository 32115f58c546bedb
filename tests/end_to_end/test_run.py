"""`durafold run`: a one-off in a process's environment, on the caller's terminal."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from durafold.os.processes.identity import read_stat
from durafold.supervisor.status import from_log
from tests.end_to_end.deploying import Site
from tests.end_to_end.project import COMMAND, SLEEP, Project, alive, kill, kill_all_in, until
from tests.support.programs import contents
from tests.support.terminals import Terminal

pytestmark = pytest.mark.thorough
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="the kernel lets only root change its user")

TOP = """
env = { SHARED = "all" }
env_file = "common.env"
withhold = ["CLOUD_*"]
umask = "027"
releases.keep = 1
"""
PROCESSES = {
    "db": {"command": SLEEP, "port": "auto"},
    "web": {
        "command": SLEEP,
        "cwd": "app",
        "port": "auto",
        "replicas": 2,
        "after": ["db"],
        "limits": {"open_files": 321},
        "env": {"URL": "http://localhost:${PORT}"},
    },
    "worker": {"command": SLEEP, "policy": "companion"},
}
# One descendant leaves the session, and neither has the variables.
TREE = "(env -i setsid sleep 600 & echo $!); echo $$; exec env -i sleep 600"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("run"))
    (project.folder / "app").mkdir()
    (project.folder / "common.env").write_text("TOKEN=s3cret-of-the-file")
    project.configure(TOP, **PROCESSES)
    try:
        project.run("up", "-d", env={**os.environ, "OF_UP": "1", "CLOUD_KEY": "1", "TERM": "up"})
        yield project
    finally:
        kill_all_in(project.folder)


def variables(result):
    return dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry)


def begin_tree(host, name="web", **options):
    caller = host.begin("run", name, "--", "sh", "-c", TREE, **options)
    return caller, [int(caller.stdout.readline()) for _ in range(2)]


def keeper_of(caller, command):
    children = Path(f"/proc/{caller.pid}/task/{caller.pid}/children")
    if children.exists():
        pids = map(int, children.read_text().split())
    else:
        stats = (read_stat(int(it)) for it in os.listdir("/proc") if it.isdecimal())
        pids = (it.pid for it in stats if it and it.parent == caller.pid)
    [keeper] = set(pids) - {command}
    return keeper


def test_a_one_off_gets_what_the_child_has_and_of_the_callers_only_the_terminal(host):
    caller = {**os.environ, "OF_CALLER": "1", "TERM": "vt100"}
    got, child = host.run("run", "web#1", "--", "env", "-0", env=caller), host.environment("web#1")
    expected = {k: v for k, v in child.items() if k not in ("COLUMNS", "LINES")}
    expected |= {k: caller[k] for k in ("TERM", "COLUMNS", "LINES") if k in caller}
    assert (variables(got), got.stderr) == (expected, "")
    assert child["URL"] == f"http://localhost:{host.row('web#1')['port']}"
    assert {"OF_UP", "SHARED", "TOKEN", "DURAFOLD_PORT_DB"} <= child.keys()
    assert not {"OF_CALLER", "CLOUD_KEY"} & child.keys()


def test_it_has_the_folder_umask_and_limits_of_a_stopped_process_and_the_callers_pipes(host):
    port = host.row("web#0", state="running")["port"]
    host.client.ask("stop", name="web#0")
    script = 'echo "$(pwd -P) $(umask) $(ulimit -n) $PORT $(cat) $0"; yes | head -1 >&2; exit 3'
    caller = host.begin("run", "web", "sh", "-c", script, "s3cret ${PORT}", stdin=subprocess.PIPE)
    said = f"{host.folder}/app 0027 321 {port} piped s3cret ${{PORT}}\n"
    assert (*caller.communicate("piped"), caller.returncode) == (said, "y\n", 3)
    logged = b"".join(contents(host.data / "log").values())
    assert b"status 3" in logged and b"s3cret" not in logged


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["web", "--", "sh", "-c", "kill -KILL $$"], 137, ""),
        (["web", "--", "psql s3cret"], 127, "psql ...: not found on the process's PATH. A line"),
        (["web", "--", "../common.env"], 126, "../common.env: Permission denied"),
        (["web", "--", "A=s3cret", "true"], 127, "To set a variable, put `env` in front"),
        (["wbe", "--", "true"], 125, "Did you mean 'web'?"),
    ],
)
def test_its_exit_status_is_as_a_shell_gives_it(host, arguments, status, said):
    complaint = host.run("run", *arguments, status=status).stderr
    assert said in complaint and bool(said) == bool(complaint)


def test_a_signal_to_the_caller_is_passed_on_and_what_the_command_leaves_is_ended(host):
    caller, pids = begin_tree(host)
    caller.terminate()
    caller.communicate()
    assert caller.returncode == 128 + signal.SIGTERM and not any(map(alive, pids))


@pytest.mark.parametrize("victims", ["its group and the owner", "the caller and the keeper"])
def test_a_killed_caller_leaves_nothing_behind(host, victims):
    caller, pids = begin_tree(host, start_new_session=True)
    keeper = keeper_of(caller, pids[1])
    if "keeper" in victims:
        kill(caller.pid, keeper)
    else:
        kill(host.owner)
        os.killpg(caller.pid, signal.SIGKILL)
    caller.communicate()
    until(lambda: not any(map(alive, [*pids, keeper])), "the one-off to be ended")
    scope = f"run@web+{pids[1]}"
    until(lambda: host.history(scope, machine="cleanup")[-1].type == "LeaseEnded")


def test_ctrl_c_ctrl_z_and_the_window_size_work_under_a_shell(host):
    shell = ["bash", "--norc", "--noediting", "-i"]
    with Terminal(shell, cwd=host.folder, PS1="[ready]", HISTFILE="") as terminal:

        def answer(keys, expected):
            seen = len(terminal.text)
            terminal.type(keys)
            terminal.until(lambda: expected in terminal.text[seen:])

        durafold = " ".join(f"'{word}'" for word in COMMAND)
        answer(f"{durafold} run web -- {sys.executable} -I -S -q\n", ">>> ")
        answer("import os, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2]); 6 * 7\n", "42")
        waiting = "print('wai' + 'ting'); print('from', s.sigwaitinfo([2]).si_pid, 'alone')\n"
        answer(waiting, "waiting")
        answer("\x03", "from 0 alone\r\n>>> ")
        answer("\x1a", "Stopped")
        terminal.until(lambda: terminal.text.endswith("[ready]"))
        terminal.resize(77, 22)
        answer("fg\n", "-I -S -q")
        answer("print(os.get_terminal_size(), s.sigpending())\n", "columns=77, lines=22) set()")
        answer("raise SystemExit(9)\n", "[ready]")
        answer("echo status $?\n", "status 9")


def test_ctrl_c_ends_the_script_around_it_as_it_would_without_durafold(host):
    # Not a shell, which may lose a SIGINT that comes just before its `exec`.
    code = "from signal import *; signal(SIGINT, SIG_DFL); print('begun', flush=True); pause()"
    one_off = [*COMMAND, "run", "web", "--", sys.executable, "-c", code]
    with Terminal(["bash", "-c", '"$@"; echo went on', "-", *one_off], cwd=host.folder) as terminal:
        terminal.until(lambda: "begun" in terminal.text)
        terminal.type("\x03")
        assert terminal.wait() == -signal.SIGINT and "went on" not in terminal.text


def test_a_script_whose_interpreter_is_missing_is_not_said_to_be_missing_itself(host):
    (script := host.folder / "app/saved-on-windows").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    assert "ends with CR LF" in host.run("run", "web", "./saved-on-windows", status=127).stderr


def test_a_hang_up_reaches_the_command_of_a_caller_that_leads_its_session(host):
    argv = [*COMMAND, "run", "web", "--", "sh", "-c", "echo begun; exec sleep 600"]
    with Terminal(argv, cwd=host.folder) as terminal:
        terminal.until(lambda: "begun" in terminal.text)
        terminal.hang_up()
        assert terminal.wait() == 128 + signal.SIGHUP


def test_its_release_stays_referenced_while_it_runs_even_once_replaced_and_pruned(host):
    site = Site(host)
    site.deploy("v1", release="v1", revision="abc123")
    ours = {"id": "v1", "path": str(host.folder / "v1")}
    child = host.environment("worker")
    told = [child[f"DURAFOLD_{it}"] for it in ("PROCESS", "RELEASE", "RELEASE_PATH", "REVISION")]
    assert told == ["worker", "v1", ours["path"], "abc123"]
    caller, pids = begin_tree(host, "worker")
    assert os.readlink(f"/proc/{pids[1]}/cwd") == ours["path"]
    for name in "v2", "v3":
        site.deploy(name, release=name, revision=f"of-{name}")
    until(lambda: "v1" not in [it["id"] for it in site.status()["releases"]], "v1 to be pruned")
    assert ours in site.status()["release_references"] and all(map(alive, pids))
    assert ours in from_log(str(host.data))["release_references"]
    assert f"release_folder {ours['path']}" in host.run("why", f"run@worker+{pids[1]}").stdout
    caller.terminate()
    caller.communicate()
    until(lambda: ours not in site.status()["release_references"])


def test_with_the_supervisor_down_it_runs_in_the_deployed_release_with_this_shells_variables(
    project,
):
    worker = {"command": SLEEP, "policy": "companion", "env": {"OF": "the deploy"}, "after": ["db"]}
    db = {"command": SLEEP, "port": 1}
    script = ["sh", "-c", 'echo "$PWD $OF $DURAFOLD_REVISION $MINE $DURAFOLD_PORT_DB $CLOUD_KEY"']
    shell = {**os.environ, "MINE": "mine", "CLOUD_KEY": "s3cret"}
    project.configure(TOP, worker=worker, db=db)
    result = project.run("run", "worker", "--", *script, env=shell)
    assert result.stdout == f"{project.folder} the deploy  mine 1 \n" and not project.data.exists()
    assert "the supervisor is not running" in result.stderr
    project.apply(TOP, worker={**worker, "after": []})
    Site(project).deploy("v1", revision="abc")
    caller, pids = begin_tree(project, "worker")
    project.run("down")
    assert all(map(alive, pids))
    kill(caller.pid)
    caller.communicate()
    until(lambda: not any(map(alive, pids)), "the keeper to end it")
    project.configure(TOP, worker={**worker, "env": {"OF": "the config"}}, db=db)
    result = project.run("run", "worker", "--", *script, env=shell)
    assert result.stdout == f"{project.folder}/v1 the deploy abc mine  \n"


@as_root
def test_root_becomes_the_processs_user_and_another_caller_must_be_that_user():
    nobody = pwd.getpwnam("nobody")
    project = Project(Path(tempfile.mkdtemp()))  # pytest's folders are closed to other users.
    project.folder.chmod(0o755)
    try:
        top = 'control = { path = "control.sock", mode = "666" }'
        project.apply(top, humble={"command": SLEEP, "user": "nobody"}, proud={"command": SLEEP})
        project.config.chmod(0o644)
        script = ["--", "sh", "-c", "echo $(id -u) $(id -G) $HOME; grep ^Uid /proc/$$/status"]
        ids = f"{nobody.pw_uid} {nobody.pw_gid} {nobody.pw_dir}\nUid:" + f"\t{nobody.pw_uid}" * 4
        assert project.run("run", "humble", *script).stdout == ids + "\n"
        # The installation may be closed to it, so it imports first.
        first = (
            "import os, click._textwrap, durafold_projections.cli.run; os.setgroups([]); "
            f"os.setgid({nobody.pw_gid}); os.setuid({nobody.pw_uid}); "
        )
        project.command = [*COMMAND[:-1], first + COMMAND[-1]]
        assert project.run("run", "humble", *script).stdout == ids + "\n"
        refused = project.run("run", "proud", *script, status=125)
        assert "proud runs as root with gid 0" in refused.stderr and not refused.stdout
    finally:
        kill_all_in(project.folder)
        shutil.rmtree(project.folder)
