"""The recorded log of format 1 goes through all that rewrites a log, on both stores."""

import json
import shutil
import signal
import subprocess

import msgspec
import pytest

from durafold import Refused, Send
from durafold.blocking import open_engine
from durafold.log.reading import read_log
from tests.log.test_postgres import restore_recording
from tests.support import postgres
from tests.support.invoking import invoke
from tests.support.last_release import last_release  # noqa: F401
from tests.support.machines import Want, Written, diary, everything, journal, task, write
from tests.support.programs import ENVIRONMENT, REPOSITORY, hear, started, tell
from tests.support.stored import exported, files_with, load

RECORDING = REPOSITORY / "fixtures/logs/format-1"
APP = ("--app", "tests.support.machines:everything")


@pytest.fixture(params=["folder", "postgresql"])
def recorded(request, tmp_path):
    if request.param == "folder":
        return shutil.copytree(RECORDING, tmp_path / "data")
    place = restore_recording(1)
    return place.url


def assert_whole(location, without=None):
    """Dictionaries are compared as lists, since the order of the instances counts."""
    expected = json.loads(RECORDING.with_suffix(".json").read_text())
    for use_table in (False, True):
        fold = read_log(location, everything, use_table=use_table)
        for machine in everything:
            states = json.loads(msgspec.json.encode(fold.states(machine)))
            wanted = expected["states"][machine.name].items()
            assert list(states.items()) == [it for it in wanted if (machine, it[0]) != without]
        assert json.loads(msgspec.json.encode(fold.pending_effects())) == expected["pending"]
    with open_engine(location, everything) as engine:
        for key in ("compacted", "kept"):
            sends = [Send(diary, key, write("b")), Send(task, key, Want("done"))]
            assert [it.duplicate for it in engine.send_all(sends, command_id="both")] == [True] * 2
            if (journal, key) == without:
                with pytest.raises(Refused, match="erased"):
                    engine.send(journal, key, write("again"), command_id="first")
            else:
                first = engine.send(journal, key, write("again"), command_id="first")
                assert first.duplicate and first.events == (Written("a"), Written("é\n"))


def test_it_is_compacted_as_it_is_and_again(recorded):
    for _ in range(2):
        invoke("compact", *APP, "--data-dir", recorded)
        assert json.loads(exported(recorded).partition(b"\n")[0])["first_seq"] == 27
        assert_whole(recorded)


@pytest.mark.parametrize("key", ["compacted", "kept"])
def test_an_instance_is_erased_from_its_base_or_its_events(recorded, key):
    before = exported(recorded).count("é".encode())
    with open_engine(recorded, everything) as engine:
        assert engine.erase(journal, key)
    assert 0 < exported(recorded).count("é".encode()) < before
    assert_whole(recorded, without=(journal, key))
    with open_engine(recorded, everything) as engine:
        engine.compact()
        assert_whole(recorded, without=(journal, key))
        assert engine.erase(journal, "kept" if key == "compacted" else "compacted")
    assert "é".encode() not in exported(recorded)
    assert isinstance(recorded, str) or files_with(recorded, "é\\n".encode()) == []


def test_it_is_exported_as_it_is_and_imported_into_either_store(recorded, tmp_path):
    export = exported(recorded)
    for copy in (tmp_path / "copy", postgres.Place(postgres.shared()).url):
        load(copy, export)
        assert exported(copy) == export
        assert_whole(copy)


OLD_ENGINE = """
import sys
from durafold.blocking import open_engine
from tests.support.machines import journal, write
with open_engine(sys.argv[1], [journal]) as engine:
    for key in ["z", "gone", "a"]:
        engine.send(journal, key, write(*["SECRET" if key == "gone" else key] * 400))
    if sys.argv[2:]:
        engine.compact()
        engine.send(journal, "m", write(*"m" * 1200))
        print("open", flush=True)
        input()
"""


@pytest.mark.thorough
def test_a_migrated_folder_keeps_no_snapshot(tmp_path, last_release):  # noqa: F811
    subprocess.run([*last_release.python(OLD_ENGINE), tmp_path], env=ENVIRONMENT, check=True)
    assert list(tmp_path.glob("snapshots/*"))
    with open_engine(tmp_path, [journal]):
        assert not list(tmp_path.glob("snapshots/*"))


@pytest.mark.thorough
def test_an_older_engine_that_closes_after_an_erasure_stores_nothing(tmp_path, last_release):  # noqa: F811
    with started([*last_release.python(OLD_ENGINE), tmp_path, "stay"]) as old:
        assert hear(old) == "open"
        refusal = invoke("compact", *APP, "--data-dir", tmp_path, status=1)
        assert "upgrade that first" in refusal.err
        old.send_signal(signal.SIGSTOP)
        with open_engine(tmp_path, [journal]) as engine:
            assert list(engine.states(journal)) == ["z", "gone", "a", "m"]
            assert engine.erase(journal, "gone")
            engine.compact()
        tell(old)
        old.send_signal(signal.SIGCONT)
        old.wait()
    assert files_with(tmp_path, b"SECRET") == []
    assert list(read_log(tmp_path, [journal], use_table=False).states(journal)) == ["z", "a", "m"]
