import json
import os
import resource
import signal
from pathlib import Path

from tests.end_to_end.project import SLEEP, alive, counter, freeze, kill, program, until

IGNORES_SIGTERM = "trap '' TERM; echo $$ >> ready; exec sleep 600"


def test_up_runs_the_processes_and_down_leaves_nothing(project):
    project.up(web=counter("web"), idle={"command": SLEEP})
    status = json.loads(project.run("status", "--json").stdout)
    assert alive(status["owner"]["pid"]) and alive(status["guardian"]["pid"])
    assert status["active_release"] is None
    web = {"name": "web", "state": "running", "generation": 1, "release": None, "exit_code": None}
    assert web.items() <= status["processes"][1].items()
    assert project.numbers("web.starts", 1) == [status["processes"][1]["pid"]]

    project.run("down")
    project.assert_nothing_runs()
    project.assert_counted_without_loss("web")
    status = json.loads(project.run("status", "--json").stdout)
    assert (status["owner"], status["guardian"]) == (None, None)
    assert [row["state"] for row in status["processes"]] == ["stopped", "stopped"]
    assert all(path.is_file() or path.is_dir() for path in project.data.rglob("*"))
    assert "down already" in project.run("down").stdout


def test_start_and_stop_are_idempotent_and_restart_makes_one_generation(project):
    project.up(web={"command": SLEEP})
    first = project.row("web")
    assert json.loads(project.run("start", "web", "--json").stdout) == first
    project.up()
    assert project.row("web") == first

    for _ in range(2):
        assert project.run("stop", "web").stdout == "web: stopped\n"
        assert not alive(first["pid"])
    assert project.row("web")["last_exit"]["kind"] == "requested"

    second = project.client.ask("start", name="web")
    third = json.loads(project.run("restart", "web", "--json").stdout)
    assert (second["generation"], third["generation"]) == (2, 3)
    assert alive(third["pid"]) and not alive(second["pid"])
    assert project.story("web").count("StopRequested") == 1


def test_exits_are_classified_and_the_policy_says_which_are_restarted(project):
    later = {"delay": "1h"}
    project.up(
        clean={"command": "exit 0", "restart": "on-failure", "backoff": later},
        error={"command": "exit 3", "restart": "on-failure", "backoff": later},
        always={"command": "exit 0", "backoff": later},
        killed={"command": "kill -USR1 $$", "restart": "never"},
    )
    assert project.row("clean", state="exited", exit_code=0)["last_exit"]["kind"] == "clean"
    assert project.row("error", state="backoff", exit_code=3)["last_exit"]["kind"] == "error"
    assert project.row("always", state="backoff")["exit_code"] == 0
    killed = project.row("killed", state="exited", exit_code=None)["last_exit"]
    assert (killed["kind"], killed["signal"]) == ("signal", "SIGUSR1")
    text = project.run("status").stdout
    assert "killed by SIGUSR1" in text and "exit code 3; next try in" in text


def test_a_crash_loop_backs_off_up_to_the_cap_and_then_gives_up(project):
    backoff = {"delay": "10ms", "max_delay": "40ms", "attempts": 5, "reset_after": "1h"}
    project.up(flaky={"command": "echo $$ >> starts; exit 1", "backoff": backoff})
    assert project.row("flaky", state="failed")["generation"] == 5
    delays = [e["data"]["delay"] for e in project.events("flaky") if "delay" in e["data"]]
    assert delays == [0.01, 0.02, 0.04, 0.04]
    assert len(project.numbers("starts")) == 5


def test_stop_cancels_a_pending_restart(project):
    project.up(flaky={"command": "exit 1", "backoff": {"delay": "1h"}})
    project.row("flaky", state="backoff")
    row = project.client.ask("stop", name="flaky")
    assert (row["state"], row["generation"], row["restart_at"]) == ("stopped", 1, None)


def test_a_child_that_ignores_the_stop_signal_is_killed_after_the_timeout(project):
    project.up(deaf={"command": IGNORES_SIGTERM, "stop": {"timeout": "100ms"}})
    [pid] = project.numbers("ready", 1)
    assert "killed by SIGKILL" in project.run("stop", "deaf").stdout
    assert not alive(pid)
    assert "StopTimedOut" in project.story("deaf")


def test_the_stop_signal_reaches_a_program_behind_a_shell_even_if_it_is_suspended(project):
    inner = "trap 'echo bye; exit' USR2; echo $$ > ready; while :; do sleep 0.05; done"
    (project.folder / "inner.sh").write_text(inner)
    project.up(web={"command": "sh inner.sh; true", "stop": {"signal": "USR2", "timeout": "1h"}})
    freeze(*project.numbers("ready", 1))
    project.run("stop", "web")
    assert project.output("web") == b"bye\n"


def test_stop_returns_only_when_a_double_forked_descendant_is_gone(project):
    stay = {"command": program("escape", "stay"), "stop": {"timeout": "100ms"}}
    (project.folder / "other").mkdir()
    project.up(one=stay, other={**stay, "cwd": "other"})
    [escaped], [bystander] = (project.numbers(f"{d}/escaped.pids", 1) for d in (".", "other"))
    kill(project.guardian)  # Now it is not even a descendant of the guardian.
    project.run("stop", "one")
    assert not alive(escaped) and alive(bystander)
    project.run("down")
    project.assert_nothing_runs()


def test_what_a_child_leaves_behind_is_gone_before_the_next_generation(project):
    project.up(
        leaky={
            "command": program("escape"),
            "stop": {"timeout": "50ms"},
            "backoff": {"delay": 3600},
        }
    )
    assert project.row("leaky", state="backoff")["last_exit"]["kind"] == "clean"
    assert not alive(*project.numbers("escaped.pids"))


def test_a_process_that_cannot_start_says_why_and_harms_no_other(project):
    (project.folder / "plain.txt").write_text("not a program")
    result = project.up(
        missing={"command": ["no-such-program"], "backoff": {"delay": "1h"}},
        denied={"command": ["./plain.txt"], "restart": "never"},
        homeless={"command": SLEEP, "cwd": "nowhere", "restart": "never"},
        fine={"command": SLEEP},
    )
    assert "no-such-program: No such file or directory" in result.stderr
    assert "./plain.txt: Permission denied" in result.stderr
    assert f"can't be entered: {project.folder}/nowhere" in result.stderr
    states = {name: row["state"] for name, row in project.rows().items()}
    assert states == {
        "missing": "backoff",
        "denied": "failed",
        "homeless": "failed",
        "fine": "running",
    }
    assert "no-such-program" in project.run("start", "missing", status=1).stderr

    (project.folder / "nowhere").mkdir()
    project.up()
    assert project.rows()["homeless"]["state"] == "running"


def test_a_child_starts_clean_whatever_up_inherited(project):
    def ignore_signals():
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    (project.folder / "sub").mkdir()
    project.configure(web={"command": SLEEP, "cwd": "sub", "env": {"BOTH": "config", "NUMBER": 80}})
    env = {**os.environ, "BOTH": "shell", "SHELL_ONLY": "yes"}
    project.run("up", "-d", env=env, preexec_fn=ignore_signals)
    pid = project.row("web")["pid"]
    proc = Path(f"/proc/{pid}")
    variables = until(lambda: (proc / "environ").read_bytes()).split(b"\0")
    assert {b"BOTH=config", b"NUMBER=80", b"SHELL_ONLY=yes"} <= set(variables)
    assert (proc / "cwd").readlink() == project.folder / "sub"
    until(lambda: sorted(os.listdir(proc / "fd")) == ["0", "1", "2"], "only the standard streams")
    assert str((proc / "fd/0").readlink()).startswith("pipe:")
    masks = dict(line.split(":\t", 1) for line in (proc / "status").read_text().splitlines())
    assert int(masks["SigIgn"], 16) & 0x7FFFFFFF == int(masks["SigBlk"], 16) == 0
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE)[0] == 200
    assert os.getsid(pid) == pid


def test_up_applies_a_changed_config_and_leaves_the_rest_alone(project):
    same = {"command": SLEEP}
    project.up(same=same, changed=same, removed={"command": "echo kept; exec sleep 600"})
    before = project.rows()
    until(lambda: project.output("removed"))
    project.up(same={**same, "restart": "never"}, changed={**same, "env": {"A": "1"}}, added=same)
    after = project.rows()
    assert {name: row["generation"] for name, row in after.items() if row["pid"]} == {
        "added": 1,
        "changed": 2,
        "same": 1,
    }
    assert "removed" not in after and after["same"]["pid"] == before["same"]["pid"]
    assert not alive(before["changed"]["pid"]) and not alive(before["removed"]["pid"])
    assert project.run("logs", "removed").stdout == "kept\n"


def test_a_stopped_process_stays_stopped_until_up_follows_a_down(project):
    project.up(web={"command": SLEEP})
    project.client.ask("stop", name="web")
    project.up()
    assert project.row("web")["state"] == "stopped"
    project.run("down")
    project.up()
    row = project.row("web")
    assert (row["state"], row["generation"]) == ("running", 2)


def test_nothing_can_be_started_while_going_down_and_up_waits_its_turn(project):
    project.up(deaf={"command": IGNORES_SIGTERM, "stop": {"timeout": "1h"}}, web={"command": SLEEP})
    [deaf] = project.numbers("ready", 1)
    down = project.begin("down")
    project.row("web", state="stopped")
    assert "going down" in project.run("start", "web", status=1).stderr
    up = project.begin("up", "-d")
    kill(deaf)
    for command in (down, up):
        _, errors = command.communicate()
        assert command.returncode == 0, errors
    assert [(r["state"], r["generation"]) for r in project.rows().values()] == [("running", 2)] * 2


def test_more_processes_than_the_soft_limit_on_open_files_allows_for(project):
    project.configure(**{f"p{number}": {"command": SLEEP} for number in range(60)})
    limits = 40, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    project.run("up", "-d", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    assert len({project.row(f"p{number}", state="running")["pid"] for number in range(60)}) == 60
    project.run("down")
    project.assert_nothing_runs()
