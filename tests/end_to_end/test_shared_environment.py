"""What the top of the config gives to all: variables, what is withheld, a umask and limits."""

import os
import resource

import pytest

from tests.end_to_end.project import SLEEP

pytestmark = pytest.mark.thorough

TOP = """
env = { A = "top", B = "top", SECRET = "shared" }
env_file = ["one.env", "two.env"]
withhold = ["CLOUD_*"]
umask = "027"
limits = { open_files = 300, core_size = 0 }
"""
REPORT = 'echo "$DURAFOLD_PROCESS $A $B $SECRET/$CLOUD_KEY $(umask) $(ulimit -Sn):$(ulimit -Hn)"'


def test_a_child_its_probe_and_its_hook_get_the_shared_keys_and_its_own(project):
    (project.folder / "one.env").write_text("B=one")
    (project.folder / "two.env").write_text("B=${B}+two")
    own = {"env": {"A": "own"}, "withhold": "SECRET", "umask": "077"}
    own |= {"limits": {"open_files": {"soft": 100, "hard": 200}}}
    errands = {"ready": {"command": f"{REPORT} > probe"}, "stop": {"drain": f"{REPORT} > hook"}}
    project.configure(
        TOP,
        plain={"command": f"{REPORT} > plain; exec sleep 600"},
        own={"command": f"{REPORT} > own; exec sleep 600", **own, **errands},
        greedy={"command": SLEEP, "limits": {"open_files": 1 << 40}, "restart": "never"},
    )
    project.run("up", "-d", env={**os.environ, "CLOUD_KEY": "s3cret"})
    assert project.lines("plain", 1) == ["plain top one+two shared/ 0027 300:300"]
    assert resource.prlimit(project.row("plain")["pid"], resource.RLIMIT_CORE) == (0, 0)
    project.row("own", state="running")
    project.client.ask("stop", name="own")
    for file in "own", "probe", "hook":
        assert project.lines(file, 1) == ["own own one+two / 0077 100:200"]
    error = project.row("greedy", state="failed")["error"]
    assert f"open_files = {1 << 40} is above the hard limit" in error

    scope = project.data / "workspaces/s/w"
    scope.mkdir(parents=True)
    (scope / "go").write_text(f"#!/bin/sh\n{REPORT} > {project.folder}/job")
    (scope / "go").chmod(0o700)
    (scope / "go.json").write_text('{"version": 1, "executable_key": "go"}')
    job = {"id": "j", "scope": {"server": "s", "workspace": "w"}, "target": "go.json"}
    project.client.ask("job", job={**job, "capability": "process.start"})
    assert project.lines("job", 1)[0].endswith("   / 0027 300:300")

    (project.folder / "two.env").write_text("B='s3cret")
    refusal = str(project.refusal("restart", name="plain"))
    assert "left running, since its env file two.env can't be used: line 1" in refusal
