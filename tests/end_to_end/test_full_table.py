"""The table of instances and erasure, on a small file system that is filled."""

import os
import subprocess

import pytest

from durafold import DiskFull, Send
from durafold.blocking import open_engine
from durafold.runtime import erasing
from tests.end_to_end.test_full_disk import disk as disk
from tests.runtime.tickets import Open, opened, openings, ticket
from tests.support.programs import eventually

SECRET = "ada.lovelace@example.test"


def has_secret(folder):
    """By another process, since closing a descriptor of a file drops this one's locks on it."""
    return subprocess.run(["grep", "-rqF", SECRET, folder]).returncode == 0


@pytest.mark.parametrize("room", [0, 8192, 40_000])
def test_a_table_that_finds_no_room_leaves_nothing_and_is_made_later(disk, room):
    data = disk.folder / "data"
    (spare := disk.folder / "spare").write_bytes(bytes(room))
    with open_engine(data, [ticket]) as engine:
        engine.send_all(openings(300))
        disk.fill()
        spare.unlink()
        assert len(engine.find(ticket, where={"phase": "open"}, limit=500).states) == 300
        assert os.listdir(data / "table") == []
        disk.free()
        assert engine.find(ticket, limit=500).states == opened(300)
        assert list(data.glob("table/*.sqlite"))


def test_a_scrub_is_put_off_on_a_full_disk_and_resumes(disk, monkeypatch, caplog):
    def fill_first(*arguments):
        monkeypatch.setattr(erasing._Scrub, "rewrite", rewrite)
        disk.fill()
        rewrite(*arguments)

    data, rewrite = disk.folder / "data", erasing._Scrub.rewrite
    monkeypatch.setattr(erasing._Scrub, "rewrite", fill_first)
    monkeypatch.setattr(erasing, "_QUIET_SECONDS", 0.05)
    with open_engine(data, [ticket]) as engine:
        engine.send_all([*openings(300), Send(ticket, "k", Open(SECRET))])
        with pytest.raises(DiskFull):
            engine.erase(ticket, "k")
        eventually(lambda: "an erasure is put off" in caplog.text)
        assert engine.get(ticket, "k") is None and has_secret(data)
        assert not list(data.glob("log/*.tmp"))
        disk.free()
        eventually(lambda: not (data / "log/erasing").exists())
        assert not has_secret(data) and engine.states(ticket) == opened(300)
