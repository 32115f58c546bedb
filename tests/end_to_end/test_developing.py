"""A developer's day: some of the processes, restarts on changes, and colours."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.end_to_end.project import SLEEP, freeze, kill
from tests.support.invoking import invoke
from tests.support.terminals import Terminal

pytestmark = pytest.mark.thorough


def started(project):
    return {name for name, row in project.rows().items() if row["generation"]}


def why(project, name):
    return invoke("why", name, "--data-dir", project.data).out


def test_up_starts_the_named_and_what_they_need_and_a_plain_up_starts_the_rest(project):
    project.configure(
        db={"command": SLEEP, "autostart": False},
        clock={"command": SLEEP, "replicas": 2},
        migrate={"command": "true", "policy": "companion", "task": True},
        mailer={"command": SLEEP, "policy": "companion"},
        worker={"command": SLEEP, "policy": "singleton", "after": ["db"]},
    )
    said = invoke("up", "-d", "-c", project.config, "wroker", status=1)
    assert "Did you mean 'worker'?" in said.err and not project.data.exists()
    project.run("up", "-d", "worker")
    pid = project.row("worker", state="running")["pid"]
    assert started(project) == {"db", "migrate", "worker"}
    assert "named other processes" in why(project, "mailer")

    kill(project.owner)
    project.adopted("db")
    assert started(project) == {"db", "migrate", "worker"}

    project.apply()
    for name in ("clock#0", "clock#1", "mailer"):
        project.row(name, state="running")
    assert project.row("worker")["pid"] == pid and project.row("migrate")["generation"] == 1
    assert "watchfiles" not in Path(f"/proc/{project.owner}/maps").read_text()


def test_watch_restarts_once_for_a_burst_and_misses_nothing_while_the_owner_is_dead(project):
    source = project.folder / "src"
    source.mkdir()
    (source / "mended").write_text("exit 1")
    watching, script = {"watch": ["src"]}, "sh src/mended && exec sleep 600"
    project.apply(
        web={"command": SLEEP, **watching},
        stopped={"command": SLEEP, **watching},
        failed={"command": script, "backoff": {"attempts": 1}, **watching},
        waiting={"command": script, "backoff": {"delay": "1h"}, **watching},
    )
    project.client.ask("stop", name="stopped")
    project.row("failed", state="failed")
    project.row("waiting", state="backoff")

    freeze(owner := project.owner)  # However slow this test is, the owner sees one burst.
    for number in range(50):
        (source / f"{number}.py").write_text("pass")
    (source / "mended").write_text("true")
    os.kill(owner, signal.SIGCONT)
    for name in ("web", "failed", "waiting"):
        project.row(name, state="running", generation=2)
    changes = [it for it in project.history("web") if it.type == "FilesChanged"]
    assert [json.loads(bytes(it.data))["others"] for it in changes] == [50]

    freeze(owner)
    (source / "7.py").write_text("changed unseen")
    kill(owner)
    project.row("web", state="running", generation=3)
    assert "started since src/7.py changed" in why(project, "web")
    assert project.row("stopped", state="stopped")["generation"] == 1


def test_a_plain_up_on_a_terminal_shows_a_real_programs_colours_and_up_d_asks_for_none(project):
    table = [sys.executable, "-c", "import rich; rich.print('[red]stop[/red] go')"]
    project.configure(
        paint={"command": table, "task": True},
        plain={"command": table, "task": True, "env": {"NO_COLOR": "1"}},
        web={"command": SLEEP, "watch": "app.py"},
    )
    (project.folder / "below").mkdir()
    with Terminal([*project.command, "up"], cwd=project.folder / "below") as up:
        up.until(lambda: "paint | stop go" in up.text and "plain | stop go" in up.text)
        assert up.raw.count("\x1b[31mstop\x1b[0m go") == 1
        assert "using ../durafold.toml" in up.text
        (project.folder / "app.py").touch()
        up.until(lambda: "web restarts: app.py changed" in up.text)
        up.type("\x03")
        assert up.wait() == 0
    assert "\x1b" not in invoke("logs", "--data-dir", project.data).out

    with Terminal([*project.command, "up", "-d", "web"], cwd=project.folder) as up:
        up.until(lambda: up.process.poll() is not None)
        assert not [name for name in project.environment("web") if "FORCE_COLOR" in name]
