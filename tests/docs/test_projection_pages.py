"""Runs the examples of the pages on projections and on inspecting, and compares what they print."""

import re
import runpy
import shlex
import sys

import pytest

from tests.support.programs import REPOSITORY
from tests.support.viewing import call

PROGRAM = re.compile(r"```python\n(# (\w+\.py)\n.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
SESSION = re.compile(r"^\$ durafold (.*) --data-dir data(.*)\n((?:[^$`].*\n)*)", re.MULTILINE)


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def lines(text):
    """With times masked. The order of stdout and stderr is not known."""
    masked = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}|\d{10}\.\d+", "TIME", text)
    return sorted(masked.splitlines(), key=lambda line: line.startswith("durafold: "))


@pytest.mark.parametrize(
    ("name", "counts"), [("projections.md", (3, 3)), ("inspecting.md", (1, 5))]
)
def test_the_examples_print_what_the_page_says(name, counts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    programs, sessions = PROGRAM.findall(page(name)), SESSION.findall(page(name))
    assert (len(programs), len(sessions)) == counts
    programs.insert(0, PROGRAM.findall(page("machines.md"))[0])
    for code, file, _ in programs:
        (tmp_path / file).write_text(code)
    try:
        for _, file, output in programs:
            runpy.run_path(file, run_name="__main__")
            assert capsys.readouterr().out == output
        for before, after, output in sessions:
            status = 1 if "failed on event" in output else 0
            said = call("data", *shlex.split(before + after), status=status)
            assert lines(said.out + said.err) == lines(output)
    finally:
        for _, file, _ in programs:
            sys.modules.pop(file.removesuffix(".py"), None)
