"""Erasure, as far as it is the stores' business: faults, races, copies, exports and repairs."""

import contextlib
import errno
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from trio.testing import MockClock

from durafold import CorruptLog, Error
from durafold.blocking import open_engine
from durafold.core.notices import ERASED, PLACEHOLDER
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.file.repair import repair
from durafold.log.reading import open_source, read_log
from durafold.log.transfer import Export
from durafold.testing.disk import Crash, Drive, SimulatedDisk
from durafold.testing.drive import everything, nothing_unsynced
from tests.log.crashes import GONE, SECRET, secrets_in
from tests.support import postgres
from tests.support.hosts import ROOT, VirtualHost, Writer, read_lines, simulated
from tests.support.machines import journal, write
from tests.support.stored import entries_in, exported, files_with, load


@pytest.fixture(params=["folder", "postgresql"])
def fresh(request, tmp_path):
    """Each call gives a place without a log."""
    numbers = itertools.count()
    if request.param == "folder":
        return lambda: tmp_path / f"data-{next(numbers)}"
    return lambda: postgres.Place(postgres.shared()).url


def history_of(drive, key):
    source = FileSource(Folder(SimulatedDisk(drive), ROOT))
    chunks = source.select(source.first_seq() - 1, "journal", key).chunks()
    return [it for chunk in chunks for it in chunk]


def everywhere():
    """The secret is in the base, two segments, the table and a torn copy."""
    drive = Drive()
    with Writer(SimulatedDisk(drive), segment_bytes=600, guest=False) as writer:
        for number in range(4):
            writer.write(SECRET, key=GONE)
            writer.write(f"line {number}")
            if number == 0:
                writer.compact()
        writer.save()
        last = drive.find(writer.store.folder.path(writer.store.folder.numbers()[-1]))
    last.write(b'{"seq":9,"line":"SECRET', len(last.data))
    drive.power_cut(everything)
    assert len(secrets_in(drive)) >= 4
    return drive


def erasing(drive, disk, arm=lambda: None):
    """Whether `erase` returned. The process ends there, and syncs nothing more."""
    returned = []

    async def main():
        async with simulated(drive, [journal], host=VirtualHost(disk)) as engine:
            arm()
            with contextlib.suppress(Error):
                await engine.erase(journal, GONE)
                returned.append(True)
            disk.kill()

    try:
        trio.run(main, clock=MockClock(autojump_threshold=0))
    except* Crash:
        pass
    return bool(returned)


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["crash", errno.EIO, errno.ENOSPC])
def test_an_erasure_that_meets_a_fault_at_any_call_is_finished_by_the_next_process(fault):
    start, calls, seen = everywhere(), [], set()
    lines, others = read_lines(SimulatedDisk(start)), history_of(start, "k")
    disk = SimulatedDisk(start.clone())
    assert erasing(disk.drive, disk, lambda: setattr(disk, "before", lambda *it: calls.append(it)))

    def check(drive, is_erased):
        assert read_lines(SimulatedDisk(drive), use_table=True) == lines
        assert history_of(drive, "k") == others
        assert not (is_erased and secrets_in(drive))

    for number, (name, _) in enumerate(calls, 1):
        if fault != errno.EIO and name in ("read", "stat", "list", "try_lock"):
            continue  # They change nothing, and need no room.
        chance, disk = random.Random(number), SimulatedDisk(start.clone(), seed=number)
        arm = disk.crash_at if fault == "crash" else lambda n, disk=disk: disk.fail_at(n, fault)
        returned = erasing(disk.drive, disk, lambda: arm(number))  # noqa: B023
        (rebooted := disk.drive.clone()).power_cut(chance.randrange)
        check(rebooted, returned)
        for drive in (disk.drive, rebooted):
            if (files := tuple((at, bytes(it.data)) for at, it in drive.files())) not in seen:
                seen.add(files)
                assert erasing(drive, SimulatedDisk(drive)), calls[number - 1]
                drive.power_cut(chance.choice([nothing_unsynced, chance.randrange]))
                check(drive, True)
    assert len(seen) > 20


def test_a_reader_whose_end_lies_in_a_segment_that_is_scrubbed_before_it_gets_there_goes_on():
    with Writer(disk := SimulatedDisk(Drive()), segment_bytes=1500) as writer:
        while writer.store.folder.numbers() == [1]:
            writer.write("first segment")
        for _ in range(2):
            writer.write("x", key=GONE)
        chunks = FileSource(Folder(disk, ROOT)).reader(0).chunks()
        entries = next(chunks)
        writer.erase(GONE)
        writer.scrub()
        entries += itertools.chain(*chunks)
    assert [it.seq for it in entries] == list(range(1, len(entries) + 1))
    assert [it.type for it in entries[-3:]] == [PLACEHOLDER, PLACEHOLDER, ERASED]


def test_a_history_that_spans_a_segment_without_events_is_scrubbed():
    with Writer(SimulatedDisk(drive := Drive())) as writer:
        writer.write(SECRET, key=GONE)
        for _ in range(2):
            writer._commit(lambda batch: writer.store._roll(writer.store._cursor))
        writer.write(SECRET, key=GONE)
        writer.erase(GONE)
        writer.scrub()
    assert [it.type for it in history_of(drive, GONE)] == [PLACEHOLDER, PLACEHOLDER, ERASED]


def test_an_erasure_takes_torn_copies_and_drafts_and_leaves_files_that_are_not_ours(tmp_path):
    with open_engine(tmp_path, [journal]) as engine:
        engine.send(journal, GONE, write(SECRET))
    with (tmp_path / "log/00000001.log").open("ab") as segment:
        segment.write(b'{"seq":2,"data":"SECRET')
    (tmp_path / "log.loading").mkdir()
    for name in ("log/base.tmp", "log/00000001.log.tmp", "log.loading/base", "log/my.log.tmp"):
        (tmp_path / name).write_text(SECRET)
    with open_engine(tmp_path, [journal]) as engine:
        assert list(tmp_path.glob("log/torn-*"))
        engine.erase(journal, GONE)
    assert files_with(tmp_path, SECRET.encode()) == ["log/my.log.tmp"]


def test_an_export_from_before_the_scrub_is_scrubbed_after_its_import(tmp_path, fresh):
    with Writer(Disk(), tmp_path / "from") as writer:
        writer.write(SECRET, key=GONE)
        writer.compact()
        writer.write(SECRET, key=GONE)
        writer.write("kept")
        writer.erase(GONE)
    export = exported(tmp_path / "from")
    assert export.count(SECRET.encode()) == 2
    load(copy := fresh(), export)
    with open_engine(copy, [journal]) as engine:
        assert engine.get(journal, GONE) is None and not engine.erase(journal, GONE)
        assert engine.get(journal, "k").lines == ("kept",)
    assert SECRET.encode() not in exported(copy)


def test_an_export_that_a_scrub_overtakes_is_scrubbed_after_its_import(tmp_path, fresh):
    with Writer(Disk(), tmp_path / "from", segment_bytes=1) as writer:
        for _ in range(3):
            writer.write(SECRET, key=GONE)
        with contextlib.closing(open_source(tmp_path / "from")) as source:
            pieces, export = Export(source).pieces(lambda done, total: None), b""
            while SECRET.encode() not in export:
                export += next(pieces)
            writer.erase(GONE)
            writer.scrub()
            export += b"".join(pieces)
    assert PLACEHOLDER.encode() in export and ERASED.encode() not in export
    load(copy := fresh(), export)
    with open_engine(copy, [journal]) as engine:
        assert not engine.erase(journal, GONE)
    assert SECRET.encode() not in exported(copy)


@pytest.mark.thorough
def test_compactions_that_race_with_erasures_bring_nothing_back(fresh):
    where, keys = fresh(), [f"k{number}" for number in range(12)]
    with open_engine(where, [journal]) as eraser, open_engine(where, [journal]) as compactor:
        for key in keys:
            eraser.send(journal, key, write(f"<{key}>"), command_id=f"<{key}>")
        with ThreadPoolExecutor(1) as pool:
            for number, key in enumerate(keys[1:]):
                compactor.send(journal, "busy", write("x"))
                compaction = pool.submit(compactor.compact)
                for _ in range(number % 6):  # So the erasure comes at different steps of it.
                    eraser.send(journal, key, write(f"<{key}>"))
                assert eraser.erase(journal, key)
                compaction.result()
        compactor.compact()
        assert set(compactor.states(journal)) == {"k0", "busy"}
    assert set(read_log(where, [journal], use_table=False).states(journal)) == {"k0", "busy"}
    assert [key for key in keys if f"<{key}>".encode() in exported(where)] == ["k0"]


def test_a_scrubbed_log_can_be_repaired_and_erased_from_again(tmp_path):
    with open_engine(tmp_path, [journal]) as engine:
        engine.send(journal, "k", write("kept"))
        engine.send(journal, GONE, write(SECRET))
        engine.erase(journal, GONE)
        engine.send(journal, "k", write("damaged"))
    assert repair(Folder(Disk(), str(tmp_path))) is None
    for number, text, kept in [(2, b"damaged", 3), (1, b'{"next"', 3)]:
        segment = tmp_path / f"log/{number:08}.log"
        segment.write_bytes(segment.read_bytes().replace(text, text.upper()))
        with pytest.raises(CorruptLog):
            entries_in(tmp_path)
        assert repair(Folder(Disk(), str(tmp_path))).kept == kept
    with open_engine(tmp_path, [journal]) as engine:
        assert engine.states(journal).keys() == {"k"}
        engine.send(journal, GONE, write(SECRET))
        assert engine.erase(journal, GONE)
    assert files_with(tmp_path, SECRET.encode()) == []


def test_a_scrub_never_gives_damage_a_new_checksum(tmp_path):
    with Writer(Disk(), tmp_path, segment_bytes=1) as writer:
        writer.write(SECRET, key=GONE)
        writer.erase(GONE)
        segment = tmp_path / "log/00000001.log"
        segment.write_bytes(damaged := segment.read_bytes().replace(b'"at":1', b'"at":2'))
    with pytest.raises(CorruptLog), open_engine(tmp_path, [journal]) as engine:
        engine.erase(journal, GONE)
    assert segment.read_bytes() == damaged
