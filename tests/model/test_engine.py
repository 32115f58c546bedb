"""The real engine under the checker, with machines that use all of it. `just soak` plays more."""

import subprocess
import sys
from pathlib import Path

import pytest

from durafold.testing import check, explore, simulate
from durafold.testing.rules import RULES
from tests.model import engine_workload as w

pytestmark = pytest.mark.thorough

NOT_IN_THIS_MODEL = {"change_world", "find", "erase"}


def test_the_engine_keeps_its_promises_in_seeded_histories_of_every_rule():
    checked = simulate(w.everything(), histories=80)
    assert set(checked.steps) == set(RULES) - NOT_IN_THIS_MODEL


def test_the_engine_keeps_its_promises_in_the_histories_that_hypothesis_makes_up():
    checked = check(w.everything(), histories=50)
    assert checked.histories == 50
    assert set(checked.steps) == set(RULES) - NOT_IN_THIS_MODEL


def test_the_workload_itself_is_sound():
    assert explore(w.jobs(), commands=4, faults=2).states > 200
    assert explore(w.lamps(), commands=None, faults=None).states > 10


def test_the_soak_plays_the_histories_that_it_is_asked_for():
    command = [sys.executable, "-m", "tests.model.soak", "--histories", "8", "--jobs", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("8 histories, 240 steps, 0 counterexamples")
