"""Runs docs/testing.md as a new user would, in a folder of its own."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from durafold import UsageError
from durafold.testing import explore, simulate
from tests.testing.examples import careless

REPOSITORY = Path(__file__).parents[2]
PAGE = (REPOSITORY / "docs" / "testing.md").read_text()
DURAFOLD = [sys.executable, "-c", "from durafold_projections.cli.main import main; main()"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def replayed(story, folder):
    command = shlex.split(re.search(r"durafold (replay .*)", story)[1])
    return json.loads(run([*DURAFOLD, *command, "--json"], folder))


def test_ten_lines_are_enough():
    assert len([line for line in blocks("python")[0].splitlines() if line]) <= 10


@pytest.mark.thorough
def test_the_examples_pass_and_print_a_story_whose_last_line_replays_it(tmp_path):
    shutil.copy(REPOSITORY / "fixtures" / "examples" / "volume.py", tmp_path)
    (tmp_path / "test_volume.py").write_text("\n".join(blocks("python")))
    output = run([sys.executable, "-m", "pytest", "-qs", "--basetemp", "temporary"], tmp_path)
    assert "4 passed" in output
    assert blocks("text")[0].partition("  durafold replay")[0] in output
    state = {"phase": "ready", "size": 1, "path": "new.img"}
    assert replayed(output, tmp_path) == {"volume": {"a": state}}


def test_a_counterexample_of_the_checker_is_saved_as_a_log_too(tmp_path):
    with pytest.raises(AssertionError) as raised:
        simulate(careless(), save_to=tmp_path / "new" / "folder")
    assert raised.value.path.parent == tmp_path / "new" / "folder"
    assert replayed(str(raised.value), REPOSITORY)["volume"]["a"]["phase"] == "creating"


def test_a_folder_that_cannot_hold_the_log_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"can't save a counterexample in .*file"):
        explore(careless(), save_to=tmp_path / "file")
