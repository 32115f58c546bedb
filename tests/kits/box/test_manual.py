"""docs/boxes.md says what is so."""

from pathlib import Path

from durafold.kits.box.boat.faults import KINDS, ROUTES
from durafold_projections.cli.box import box

MANUAL = (Path(__file__).parents[3] / "docs" / "boxes.md").read_text()


def test_the_manual_names_every_verb_route_and_fault():
    assert [name for name in (*box.commands, *ROUTES, *KINDS) if f"`{name}" not in MANUAL] == []
