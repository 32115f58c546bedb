"""Runs the examples of docs/operating.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import REPOSITORY


@pytest.mark.thorough
def test_the_commands_print_what_the_page_says(tmp_path):
    page = (REPOSITORY / "docs/operating.md").read_text()
    examples = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 2
    shutil.copy(REPOSITORY / "fixtures/examples/volume.py", tmp_path)
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for commands, output in examples:
        argv = ["sh", "-ec", commands]
        assert subprocess.check_output(argv, cwd=tmp_path, env=variables, text=True) == output
