import functools
import json
import os
import re
import resource
import shlex
import signal
import stat
import subprocess
import sys

import pytest

from tests.end_to_end.project import COMMAND, SLEEP, Project, alive, kill, running_in, until

POLITE = "trap 'echo bye; exit' TERM; echo hello; while :; do sleep 0.05; done 2> /dev/null"


def read_until(stream, wanted):
    for line in stream:
        if line == wanted:
            return
    pytest.fail(f"the output ended without {wanted!r}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_plain_up_follows_the_output_and_goes_down_when_interrupted(project, number):
    project.configure(web={"command": POLITE})
    up = project.begin("up", start_new_session=True)
    read_until(up.stdout, "web | hello\n")
    os.killpg(up.pid, number)  # As a terminal does.
    assert up.stdout.read() == "web | bye\n"
    assert up.communicate()[1].endswith("durafold is down\n") and up.returncode == 0
    project.assert_nothing_runs()


def test_plain_up_is_a_survivor_too_and_ends_when_another_runs_down(project):
    project.configure(web={"command": POLITE})
    up = project.begin("up")
    read_until(up.stdout, "web | hello\n")
    before = project.row("web")
    kill(project.owner, project.guardian)
    assert project.adopted("web") == before
    project.run("down")
    assert up.communicate(timeout=30)[0] == "web | bye\n" and up.returncode == 0


def test_plain_up_goes_down_although_nobody_reads_its_output(project):
    project.configure(web={"command": "seq 100000; exec sleep 600"})
    up = project.begin("up")
    read_until(up.stdout, "web | 1\n")
    up.send_signal(signal.SIGTERM)
    until(lambda: project.client.status()["supervisor"] == "down")
    assert up.stdout.read().endswith("web | 100000\n")
    up.communicate()
    assert up.returncode == 0


def test_a_second_interrupt_stops_waiting_and_the_supervisor_goes_down_by_itself(project):
    command = "trap '' TERM; echo $$; exec sleep 600"
    project.configure(deaf={"command": command, "stop": {"timeout": "1h"}})
    up = project.begin("up")
    pid = int(until(lambda: project.output("deaf")))
    up.send_signal(signal.SIGINT)
    project.row("deaf", state="stopping")
    up.send_signal(signal.SIGINT)
    up.communicate(timeout=30)
    assert up.returncode == 130 and alive(pid)
    kill(pid)
    until(lambda: not running_in(project.folder))


def test_secrets_stay_out_of_the_log_and_the_data_folder_is_private(project):
    project.configure(
        web={
            "command": "echo $TOKEN $INHERITED; exec sleep 600 # s3cret-1",
            "env": {"TOKEN": "s3cret-2"},
        },
        broken={"command": ["s3cret-3"], "restart": "never"},
    )
    project.run("up", "-d", env={**os.environ, "INHERITED": "s3cret-4"}, umask=0)
    assert until(lambda: project.output("web")) == b"s3cret-2 s3cret-4\n"
    for pid in (project.owner, project.guardian):
        with open(f"/proc/{pid}/cmdline", "rb") as arguments:
            assert b"s3cret" not in arguments.read()
    files = [path for path in project.data.rglob("*") if path.is_file()]
    telling = [path for path in files if b"s3cret" in path.read_bytes()]
    assert {path.relative_to(project.data).parts[0] for path in telling} == {"specs", "output"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in telling} == {0o600}
    assert stat.S_IMODE(project.data.stat().st_mode) == 0o700

    project.up(web={"command": SLEEP})
    assert not any(b"s3cret" in path.read_bytes() for path in project.data.glob("specs/*"))


def test_a_folder_too_deep_for_a_socket_address_works(project, tmp_path):
    deep = Project(tmp_path / ("d" * 120) / "sp ace é")
    deep.up(f'[control]\npath = "{"s" * 120}.sock"', web={"command": SLEEP})
    assert stat.S_ISSOCK((deep.folder / f"{'s' * 120}.sock").stat().st_mode)
    assert "generation 2" in deep.run("restart", "web").stdout
    deep.run("down")
    assert sorted(os.listdir(deep.folder)) == [".durafold", "durafold.toml"]


def test_a_broken_config_changes_nothing_and_leaves_the_supervisor_in_reach(project, tmp_path):
    project.up('data_dir = "state"', web={"command": SLEEP})
    before = project.run("status", "--json").stdout
    project.config.write_text('data_dir = "state"\n[process.web\n')
    assert "durafold.toml: this is not valid TOML" in project.run("up", "-d", status=2).stderr
    assert project.run("status", "--json").stdout == before
    elsewhere = Project(tmp_path / "elsewhere")
    assert elsewhere.run("status", "--json", "-c", project.config).stdout == before
    assert (
        elsewhere.run("status", "--json", "--data-dir", project.folder / "state").stdout == before
    )
    project.run("down")
    project.assert_nothing_runs()


def test_wrong_use_gets_a_reason_and_creates_nothing(project):
    for arguments, status, reason in [
        (["up", "-d"], 2, "there is no config file"),
        (["status"], 2, "there is no durafold.toml here"),
        (["status", "--data-dir", "typo"], 1, "there is no data folder at typo"),
        (["down", "--data-dir", "postgresql://u:secret@host/db"], 2, "not a URL"),
    ]:
        errors = project.run(*arguments, status=status).stderr
        assert reason in errors and "Traceback" not in errors and "secret" not in errors
    project.configure(web={"command": SLEEP})
    assert project.run("status").stdout == "durafold is down\n"
    assert "start it with `durafold up`" in project.run("start", "web", status=1).stderr
    project.run("down")
    few = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    assert "the hard limit is 64" in project.run("up", "-d", status=1, preexec_fn=few).stderr
    assert os.listdir(project.folder) == ["durafold.toml"]


def test_up_refuses_a_damaged_log_with_status_3(project):
    project.up(web={"command": SLEEP})
    project.run("down")
    segment = next(project.data.glob("log/*.log"))
    segment.write_bytes(segment.read_bytes().replace(b"ProcessStarted", b"ProcessStartle"))
    assert not (project.data / "table").exists(), "with a table, the owner would skip those events"
    assert "the log is damaged" in project.run("up", "-d", status=3).stderr
    project.assert_nothing_runs()


def test_reading_imports_no_trio_and_neither_it_nor_idling_writes(project):
    project.up(web={"command": SLEEP})

    def files():
        return {path: path.stat().st_mtime_ns for path in project.data.rglob("*")}

    def read():
        for verb in ("status", "logs"):
            env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
            imported = re.findall(r"\| +(\w+)$", project.run(verb, env=env).stderr, re.MULTILINE)
            assert "click" in imported and not {"trio", "rich"} & set(imported)

    before = files()
    read()
    kill(project.owner, project.guardian)
    read()
    assert files() == before


def test_the_owner_does_without_click():
    code = "import sys, durafold.supervisor.owner.__main__, durafold.supervisor.owner.serving\n"
    code += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "trio" in modules and "click" not in modules


def test_status_answers_while_the_owner_is_suspended(project):
    project.up(web={"command": SLEEP})
    before = json.loads(project.run("status", "--json").stdout)
    os.kill(project.owner, signal.SIGSTOP)
    assert json.loads(project.run("status", "--json").stdout) == before


@pytest.mark.thorough
def test_the_demo_passes_its_checks_leaves_nothing_running_and_can_be_replayed(project):
    env = {**os.environ, "TMPDIR": str(project.folder)}
    shown = project.run("demo", env=env, patience=300).stdout  # It is dozens of commands.
    assert "the counter was started exactly once" in shown and "lines were kept" in shown
    assert "each reached the application once" in shown and "a_missing_module" in shown
    project.assert_nothing_runs()
    hints = [shlex.split(line)[1:] for line in shown.splitlines() if "--data-dir" in line]
    assert [hint[0] for hint in hints] == ["tail", "why", "replay"]
    for hint in hints:
        assert "counter" in subprocess.check_output([*COMMAND, *hint], text=True)


def test_text_that_the_locale_lacks_is_spelled_out_and_json_stays_valid(project):
    project.configure(web={"command": ["Du\u00eb"]})
    locale = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "Du\\u00eb is not on its PATH" in project.run("check", env=locale).stdout
    [warning] = json.loads(project.run("check", "--json", env=locale).stdout)["warnings"]
    assert "Du\u00eb is not on its PATH" in warning
