"""docs/boxes.md says what is so."""

import re
import runpy
from pathlib import Path

from durafold.system.boat.faults import KINDS, ROUTES
from durafold_projections.cli.box import box

MANUAL = (Path(__file__).parents[3] / "docs" / "boxes.md").read_text()


def test_the_manuals_python_example_runs(tmp_path, monkeypatch, capsys):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("example.py")
    assert capsys.readouterr().out.strip() == "hello"


def test_the_manual_names_every_verb_route_and_fault():
    assert [name for name in (*box.commands, *ROUTES, *KINDS) if f"`{name}" not in MANUAL] == []
