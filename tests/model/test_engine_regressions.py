"""Faults of the engine that the checker found, each tried at every I/O call."""

import contextlib
import errno
import itertools

import pytest
from msgspec import Raw

from durafold import HistoryCompacted, OutcomeUnknown, StorageError
from durafold.log.base import NewBase
from durafold.log.entry import Entry
from durafold.log.file.folder import Folder
from durafold.log.file.store import FileStore
from durafold.testing.audit import ROOT, read_all, source_on
from durafold.testing.disk import Crash, SimulatedDisk
from durafold.testing.drive import Drive, everything, nothing_unsynced, os_error

pytestmark = pytest.mark.thorough

ids = (f"{number:036}" for number in itertools.count())


def locked_store(disk):
    """Every append but the first rolls a segment."""
    store = FileStore(Folder(disk, ROOT), lambda: next(ids), segment_bytes=1)
    assert store.prepare() and store.try_lock()
    list(store.cursor(0).chunks())
    return store


def append(store, seq):
    store.append([Entry(seq, 0, "machine", "key", "Happened", Raw(b"{}"))])


def test_a_reader_that_compaction_has_outrun_reports_a_read_error_as_a_storage_error():
    for call in itertools.count(1):
        drive = Drive()
        store = locked_store(SimulatedDisk(drive))
        append(store, 1)
        source = source_on(drive)
        reader = source.reader(1)
        with contextlib.closing(store.upkeep()) as upkeep:
            upkeep.draft(NewBase(store.compaction_point(0), {}, []))
            upkeep.install()
        append(store, 2)
        store.unlock()
        before = source.folder.disk.calls
        source.folder.disk.fail_at(call)
        with contextlib.suppress(StorageError, HistoryCompacted):
            assert [entry.seq for chunk in reader.chunks() for entry in chunk] == [2]
        if source.folder.disk.calls < before + call:
            break
    assert call > 10


def test_a_roll_that_is_repeated_after_a_failed_fsync_of_its_seal_outlives_a_power_cut():
    for call in itertools.count(1):
        drive = Drive()
        first = SimulatedDisk(drive)
        store = locked_store(first)
        append(store, 1)

        def store_the_seal_but_fail(name, path, drive=drive):
            if name == "sync" and path.endswith("00000001.log"):
                drive.find(path).flush(everything)
                raise os_error(errno.EIO)

        first.before = store_the_seal_but_fail
        with pytest.raises(OutcomeUnknown):
            append(store, 2)
        first.kill()
        second = SimulatedDisk(drive)
        store = locked_store(second)
        second.crash_at(call)
        with contextlib.suppress(Crash):
            append(store, 2)
        finished = not second.dead
        drive.power_cut(nothing_unsynced)
        assert [entry.seq for entry in read_all(source_on(drive))[1]] in ([1], [1, 2])
        if finished:
            break
    assert call > 5


def test_a_writer_whose_lock_call_fails_does_not_keep_its_place_in_line():
    for call in itertools.count(1):
        drive = Drive()
        unlucky = locked_store(disk := SimulatedDisk(drive))
        unlucky.unlock()
        disk.fail_at(call)
        with contextlib.suppress(StorageError):
            if unlucky.try_lock() and not disk._faults:
                unlucky.unlock()
        if disk._faults:
            break
        assert FileStore(Folder(SimulatedDisk(drive), ROOT), lambda: next(ids)).try_lock()
    assert call > 2


@pytest.mark.parametrize("seed", range(8))
def test_what_a_reader_gets_after_a_failed_fsync_of_recovery_outlives_a_power_cut(seed):
    def in_sync(trouble):
        def before(name, path):
            if name == "sync":
                raise trouble

        return before

    drive = Drive()
    store = locked_store(killed := SimulatedDisk(drive))
    killed.before = in_sync(Crash())
    with pytest.raises(Crash):
        append(store, 1)
    unlucky = SimulatedDisk(drive, seed=seed)
    unlucky.before = in_sync(os_error(errno.EIO))
    with pytest.raises(OutcomeUnknown):
        locked_store(unlucky)
    unlucky.kill()
    _, seen = read_all(source_on(drive))
    drive.power_cut(nothing_unsynced)
    assert len(seen) == 1 and read_all(source_on(drive))[1] == seen
