"""What a slow verb says while it waits."""

import itertools
from types import SimpleNamespace

from durafold_projections.cli import hold_ups
from tests.support.programs import eventually


def test_of_many_processes_that_are_not_gone_ten_are_named(monkeypatch):
    rows, said = [{"name": f"web#{it}"} for it in range(500)], []
    monkeypatch.setattr(hold_ups, "INTERVAL", 0.01)
    monkeypatch.setattr(hold_ups, "hold_up", lambda row: f"{row['name']} is not gone yet")
    monkeypatch.setattr(hold_ups.releases, "label", lambda row: row["name"])
    monkeypatch.setattr(hold_ups.click, "echo", lambda line, err: said.append(line))
    with hold_ups.told(SimpleNamespace(statuses=lambda: itertools.repeat({"processes": rows}))):
        eventually(lambda: len(said) > 10)
    assert said[9:] == [
        "durafold: web#9 is not gone yet",
        "durafold: nor are 490 more, which `durafold status` shows",
    ]
