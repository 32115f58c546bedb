"""`check`, `systemd` and `completion`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from durafold_projections.cli.main import durafold
from tests.end_to_end.project import SLEEP, Project
from tests.support.invoking import invoke
from tests.support.programs import REPOSITORY, contents
from tests.support.terminals import Terminal

PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "shop")
    project.configure(web={"command": SLEEP}, worker={"command": "sleep 600", "replicas": 2})
    monkeypatch.chdir(project.folder)
    return project


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def test_check_accepts_a_sound_config_and_starts_nothing(project):
    assert invoke("check", "--strict").out == "the config is valid: 3 processes\n"
    assert invoke("check", "--json").json["processes"] == ["web", "worker"]
    assert list(project.folder.iterdir()) == [project.config]


def test_check_reports_all_mistakes_and_exits_with_2(project):
    project.configure(web={"command": SLEEP, "restrat": "never", "replicas": -1})
    said = invoke("check", "--json", status=2)
    assert len(said.json["mistakes"]) == 2 and not said.json["ok"]
    assert all(mistake in said.err for mistake in said.json["mistakes"])


def test_check_warns_of_what_this_machine_lacks(project):
    (project.folder / "text").touch()
    (project.folder / "bin").mkdir()
    (project.folder / "bin/own").touch(0o700)
    project.configure(
        a={"command": "no-such-program --port $PORT"},
        b={"command": ["./text"]},
        c={"command": ["./\x1b[2J"]},
        d={"command": SLEEP, "cwd": "nowhere"},
        e={"command": SLEEP, "user": "no-such-user"},
        fine={"command": ["own"], "env": {"PATH": "bin"}},
        unknowable={"command": "cd bin && ./own"},
    )
    assert invoke("check", "--json").json["warnings"] == [
        "a: no-such-program is not on its PATH",
        f"b: {project.folder}/text is not executable",
        f"c: {project.folder}/\x1b[2J does not exist",
        f"d: its folder {project.folder}/nowhere does not exist",
        "e: there is no user no-such-user",
    ]
    assert "\x1b" not in invoke("check", "--strict", status=1).out


def test_check_looks_at_instances_too(project):
    project.configure('proxy.listen = 0\n[instance."a.test"]\ncommand = ["no-such-program"]')
    assert invoke("check").out.splitlines() == [
        "warning: instance a.test: no-such-program is not on its PATH",
        "the config is valid: 0 processes, 1 instance",
    ]


def settings(unit):
    return dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)


def test_the_unit_notifies_delegates_and_lets_durafold_do_the_stopping(project):
    report = invoke("systemd", "--run-as", "shop", "--json").json
    unit = settings(report["unit"])
    assert report["name"] == "durafold-shop.service"
    assert [unit[key] for key in ("Type", "Delegate", "KillMode", "User")] == [
        *("notify", "yes", "mixed", "shop")
    ]
    program, *arguments = unit["ExecStart"].split()
    assert os.access(program, os.X_OK) and arguments == ["up", "-c", str(project.config)]
    own = settings(invoke("systemd", "--user").out)
    assert "User" not in own and own["WantedBy"] == "default.target"


def test_systemd_reads_the_unit_as_it_was_meant(tmp_path):
    require("systemd-analyze")
    project = Project(tmp_path / 'a "b" %h $HOME \\ é;')
    project.configure(web={"command": SLEEP})
    (unit := tmp_path / "durafold-test.service").write_text(
        invoke("systemd", "-c", project.config).out
    )

    def verify(**variables):
        argv = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit]
        done = subprocess.run(argv, capture_output=True, text=True, env={**os.environ, **variables})
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert verify() == ""
    dump = verify(SYSTEMD_LOG_LEVEL="debug")
    assert f"WorkingDirectory: {project.folder}\n" in dump and "Delegate: yes" in dump
    assert f"RequiresMountsFor: {project.data} " in dump


def test_nothing_can_add_a_line_to_the_unit(project, tmp_path):
    invoke("systemd", "--run-as", "me\nUser=root", status=2)
    other = Project(tmp_path / "a\nExecStartPre=evil")
    other.configure(web={"command": SLEEP})
    assert "control character" in invoke("systemd", "-c", other.config, status=2).err


SHELLS = {
    "bash": (["bash", "--norc", "--noprofile"], 'eval "$(durafold completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload -U compinit; compinit -uD; eval "$(durafold completion zsh)"'),
    "fish": (["fish", "--no-config", "--private"], "durafold completion fish | source"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_a_verb_and_a_process_name(project, tmp_path, shell):
    require(shell)
    argv, setup = SHELLS[shell]
    # With this folder there, fish does not start to read all manual pages in the background.
    (tmp_path / "fish/generated_completions").mkdir(parents=True)
    homes = dict.fromkeys(
        ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"), str(tmp_path)
    )
    with Terminal(argv, PATH=PATH, **homes) as terminal:
        terminal.type(f"{setup}; echo set''up\r")
        terminal.until(lambda: "setup" in terminal.text)
        # Ctrl-A puts `echo` in front of the completed line.
        terminal.type("durafold resta\twor\t\x01echo >typed \r")
        typed = project.folder / "typed"
        assert (
            terminal.until(lambda: typed.exists() and typed.read_text())
            == "durafold restart worker\n"
        )


def test_bash_completes_past_the_colon_of_an_app(project):
    shutil.copy(REPOSITORY / "tests/support/machines.py", project.folder)
    words = "durafold send --app machines : journal journal k WriteO"
    script = f"{invoke('completion', 'bash').out}COMP_WORDS=({words}) COMP_CWORD=8\n"
    script += '_durafold_completion durafold; echo "${COMPREPLY[*]}"'
    assert subprocess.check_output(["bash", "-c", script], env={"PATH": PATH}) == b"WriteOnce\n"


def offered(*words):
    found = ShellComplete(durafold, {}, "durafold", "").get_completions(list(words[:-1]), words[-1])
    return [it.value if it.type == "plain" else f"<{it.type}>" for it in found]


def test_completion_knows_options_paths_machines_and_commands(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    before, app = contents(project.folder), ("--app", "tests.support.machines:everything")
    assert offered("logs", "") == offered("wait", "web", "w") == ["web", "worker"]
    assert offered("imp") == ["import"] and offered("top", "--s") == ["--sort"]
    assert offered("status", "--data-dir", "") == ["<dir>"]
    assert offered("tail", "--projection", "t") == ["timers"]
    assert offered("send", *app, "j") == ["journal"]
    assert offered("send", *app, "journal", "k", "") == ["Write", "WriteOnce"]
    assert contents(project.folder) == before


def test_completion_reads_a_procfile_and_is_silent_on_a_broken_config(project):
    project.config.write_text('[process."$(evil)"]\n[process.good]\n')
    assert offered("stop", "") == ["good"]
    project.config.write_text("[broken")
    assert offered("stop", "") == offered("stop", "-c", "missing.toml", "") == []
    project.config.unlink()
    assert offered("stop", "") == []
    (project.folder / "Procfile").write_text("clock: sleep 1\n")
    assert offered("stop", "") == ["clock"]
