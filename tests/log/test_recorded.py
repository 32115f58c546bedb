"""Every released format must open, whole, for ever. The recordings are never made again."""

import json
import shutil

import msgspec
import pytest

from durafold import Send
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from tests.support.machines import Want, Written, diary, everything, journal, task, write
from tests.support.programs import REPOSITORY


@pytest.mark.parametrize("version", [1])
def test_a_recorded_log_opens_whole_and_can_be_appended_to(tmp_path, version):
    recording = REPOSITORY / f"fixtures/logs/format-{version}"
    data = shutil.copytree(recording, tmp_path / "data")
    fold = read_log(data, everything)
    found = {
        "last_seq": fold.seq,
        "states": {machine.name: fold.states(machine) for machine in everything},
        "pending": fold.pending_effects(),
    }
    expected = json.loads(recording.with_suffix(".json").read_text())
    assert json.loads(msgspec.json.encode(found)) == expected and len(expected["pending"]) == 6
    with open_engine(data, everything) as engine:
        for key in ("compacted", "kept"):
            first = engine.send(journal, key, write("again"), command_id="first")
            assert first.duplicate and first.events == (Written("a"), Written("é\n"))
            sends = [Send(diary, key, write("b")), Send(task, key, Want("done"))]
            assert [it.duplicate for it in engine.send_all(sends, command_id="both")] == [True] * 2
            assert engine.send(journal, key, write("new")).version == 3
