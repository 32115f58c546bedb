"""run/diagnostics.txt under one long-lived owner."""

import pytest

from durafold.supervisor import layout
from durafold.supervisor.guardian import diagnostics
from tests.end_to_end.project import until

FLOOD = "yes $(printf %0999d 0) | head -n 5000; echo the end; exec sleep 600"
SINK = """
import os
def printing(batch):
    for line in batch.lines:
        print(line.text)
        if os.fstat(2).st_size > 1 << 20: open("../too large", "w").close()
def bypassing(batch):
    os.write(2, b"".join(line.data for line in batch.lines))
"""


@pytest.mark.parametrize(
    "sink", ["printing", pytest.param("bypassing", marks=pytest.mark.thorough)]
)
def test_diagnostics_keep_their_newest_part_within_the_bound(project, sink):
    (project.folder / "sinks.py").write_text(SINK)
    project.apply(f'output.sink = "sinks:{sink}"', flood={"command": FLOOD})
    file = project.data / layout.DIAGNOSTICS
    until(lambda: file.read_text().endswith("the end\n"), "the last line")
    until(lambda: file.stat().st_size <= diagnostics.MOST_BYTES)
    assert file.read_text().startswith("[durafold: older lines were dropped]\n")
    assert not (project.folder / "too large").exists()
