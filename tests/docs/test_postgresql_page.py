"""Runs the examples of the page on a real server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.test_engine_pages import PROGRAM
from tests.support.postgres import place
from tests.support.programs import REPOSITORY

__all__ = ["place"]


@pytest.mark.thorough
def test_the_examples_print_what_the_page_says(place, tmp_path):
    def run(*argv):
        return subprocess.check_output(argv, cwd=tmp_path, env=environment, text=True)

    place.sql("CREATE DATABASE {}")
    environment = {
        **os.environ,
        "DATABASE_URL": place.server.url(database=place.schema),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    page = (REPOSITORY / "docs/postgresql.md").read_text()
    machine, *_ = PROGRAM.findall((REPOSITORY / "docs/machines.md").read_text())
    (tmp_path / machine[1]).write_text(machine[0])
    examples = PROGRAM.findall(page)
    assert len(examples) == 2
    for code, name, output in examples:
        (tmp_path / name).write_text(code)
        assert run(sys.executable, name) == output
    said = run("sh", "-ec", "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)))
    assert "replayed, with invariants: lease" in said and said.count("imported 2 events") == 2
