"""Runs the examples of the engine's pages, and compares what they print with what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import REPOSITORY

PROGRAM = re.compile(r"```python\n(# (\w+\.py)\n.*?)```\n\n```text\n(.*?)```", re.DOTALL)


@pytest.mark.thorough
def test_the_examples_print_what_the_pages_say(tmp_path):
    pages = ["README.md", "docs/machines.md", "docs/engine.md"]
    found = [it for page in pages for it in PROGRAM.findall((REPOSITORY / page).read_text())]
    assert len(found) == 4
    for code, name, output in found:
        (tmp_path / name).write_text(code)
        assert subprocess.check_output([sys.executable, name], cwd=tmp_path, text=True) == output
    page = (REPOSITORY / "docs/inspecting.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = subprocess.check_output(
        ["sh", "-ec", commands], cwd=tmp_path, env={**os.environ, "PATH": path}, text=True
    )
    assert "replayed, with invariants: lease" in said and "compacted 4 events" in said
