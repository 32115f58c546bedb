"""`strict`, `headroom` and `commit_stats`."""

import os

import pytest

from durafold import (
    Command,
    Event,
    Machine,
    Send,
    State,
    UnreadableEvent,
    UsageError,
    open_engine,
)
from durafold.log.file.headroom import Headroom

MIB = 1 << 20


class Note(State):
    length: int = 0


class Write(Command):
    text: str


class Written(Event):
    text: str


class Signed(Event):
    pass


def decide(state, command: Write, ctx):
    return [Written(command.text) if command.text else Signed()]


def evolve(state, event: Written | Signed):
    return Note(state.length + 1)


def evolve_unsigned(state, event: Written):
    return Note(state.length + 1)


note = Machine("note", Note, decide, evolve)


def log_files(folder):
    return sorted(path for path in (folder / "log").iterdir() if path.name[0].isdigit())


def allocated_ahead(folder):
    found = log_files(folder)[-1].stat()
    return found.st_blocks * 512 - found.st_size


async def test_a_strict_engine_raises_where_another_strands_the_instance(tmp_path):
    async with open_engine(tmp_path, [note]) as engine:
        await engine.send(note, "a", Write(""))
    older = Machine("note", Note, decide, evolve_unsigned)
    with pytest.raises(UnreadableEvent):
        async with open_engine(tmp_path, [older], strict=True):
            pass
    async with open_engine(tmp_path, [older]) as engine:
        assert [error.key for error in engine.stranded()] == ["a"]


async def test_commit_stats_count_commits_and_stay_as_they_were_given(tmp_path):
    async with open_engine(tmp_path, [note]) as engine:
        await engine.send_all([Send(note, key, Write("x")) for key in "ab"])
        first = engine.commit_stats()
        await engine.send(note, "a", Write("y"))
        second = engine.commit_stats()
    assert [(stats.commits, sum(stats.buckets)) for stats in (first, second)] == [(1, 1), (2, 2)]
    assert 0 < first.seconds < second.seconds and len(first.buckets) == len(first.bounds) + 1


async def test_headroom_is_allocated_on_opening_and_grows_only_if_the_disk_has_room(tmp_path):
    headroom = Headroom(MIB)
    async with open_engine(tmp_path, [note], headroom=headroom):
        if not headroom._can_allocate:
            pytest.skip("this file system can't allocate ahead")
        assert 0.75 * MIB < allocated_ahead(tmp_path) < 2 * MIB
        headroom.size = 3 * MIB
        headroom.allocate()
        assert 2 * MIB < allocated_ahead(tmp_path) < 4 * MIB
        disk = os.statvfs(tmp_path)
        assert not headroom.has_room(2 * disk.f_blocks * disk.f_frsize)
        headroom.has_room = lambda size: False
        headroom.allocate(8 * MIB)
        assert allocated_ahead(tmp_path) < 4 * MIB


@pytest.mark.parametrize("is_full", [True, False])
async def test_the_log_stays_in_the_file_with_the_headroom_while_the_disk_is_full(
    tmp_path, is_full
):
    headroom = Headroom(MIB)
    headroom.is_disk_full = lambda: is_full
    async with open_engine(tmp_path, [note], history_limit=MIB, headroom=headroom) as engine:
        for _ in range(4):
            await engine.send(note, "a", Write(os.urandom(30_000).hex()))
        assert (len(log_files(tmp_path)) == 1) is is_full
        assert not headroom._can_allocate or allocated_ahead(tmp_path) > MIB // 2


@pytest.mark.parametrize(
    ("location", "headroom"),
    [("data", MIB), ("data", Headroom(-1)), ("postgresql://127.0.0.1/none", Headroom())],
)
async def test_headroom_that_cannot_be_kept_is_refused_before_anything_is_made(
    tmp_path, monkeypatch, location, headroom
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"[Hh]eadroom"):
        async with open_engine(location, [note], headroom=headroom):
            pass
    assert not list(tmp_path.iterdir())
