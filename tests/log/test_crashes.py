import contextlib
import errno
import itertools
import random
import re
import sys
from pathlib import Path

import pytest

import durafold.log
from durafold import CorruptLog, DiskFull, LogMissing, OutcomeUnknown, StorageError, UsageError
from durafold.testing.disk import Crash, Drive, SimulatedDisk
from durafold.testing.drive import SECTOR, everything, nothing_unsynced, os_error
from tests.log.crashes import SCRIPTS, Crashes, Promises, carry_on, power_cuts
from tests.support.hosts import ROOT, Writer, die_at, read_lines

FIRST = ROOT + "/log/00000001.log"
LOG_SOURCE = Path(durafold.log.__file__).parent
ONLY_ON_A_REAL_DISK = (LOG_SOURCE / "file/table.py", LOG_SOURCE / "file/wiping.py")
"""test_table_files.py removes their fsyncs."""


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.thorough
def test_a_crash_at_any_call_loses_nothing_acknowledged_and_is_never_refused(script):
    crashes = Crashes()
    crashes.run(*SCRIPTS[script])
    assert crashes.outcomes > 5


def _site():
    """The line that asks for this fsync, and the line that called it if that is a helper."""
    frame = sys._getframe(2)
    is_helper = frame.f_code.co_qualname in ("install", "FileStore._sync")
    frames = [frame, frame.f_back] if is_helper else [frame]
    return tuple(f"{Path(it.f_code.co_filename).name}:{it.f_lineno}" for it in frames)


def _without(removed, seen):
    class Forgetful(SimulatedDisk):
        def sync(self, fd):
            seen.add(site := _site())
            if site != removed:
                super().sync(fd)

        def sync_folder(self, path):
            seen.add(site := _site())
            if site != removed:
                super().sync_folder(path)

    return Forgetful


def _scripts_by_site():
    found = {}
    for name, (prepare, script) in SCRIPTS.items():
        crashes = Crashes(_without(None, seen := set()))
        prepare(drive := Drive(), promises := Promises())
        for stopped, promised in crashes.stops(drive, promises, script):
            if not promised.damaged:
                carry_on(crashes.disk_type(stopped), promised)
        for site in seen:
            if not site[0].startswith("database.py"):  # It stands for SQLite's own.
                found.setdefault(site, []).append(name)
    return found


@pytest.mark.soak
def test_the_removal_of_any_one_fsync_is_caught():
    scripts = _scripts_by_site()
    asks_for_one = re.compile(r"(disk\.sync|\.sync_folder|self\._sync|(?<!def) install)\(")
    in_source = {
        f"{path.name}:{number}"
        for path in LOG_SOURCE.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if asks_for_one.search(line) and path not in ONLY_ON_A_REAL_DISK
    }
    assert in_source == set(itertools.chain(*scripts)), "no script reaches that fsync"
    survivors = []
    for site, names in scripts.items():
        with contextlib.suppress(AssertionError, CorruptLog, LogMissing, UsageError):
            for carrying_on, name in itertools.product([False, True], names):
                Crashes(_without(site, set())).run(*SCRIPTS[name], carrying_on)
            survivors.append(site)
    assert survivors == []


def _with_unsynced_batch(size):
    """One durable commit, and one of about `size` bytes that was written but not synced."""
    drive, promises = Drive(), Promises()
    writer = Writer(disk := SimulatedDisk(drive), segment_bytes=1 << 20)
    promises.write(writer, "durable")
    file = drive.find(FIRST)
    start = len(file.data.rstrip(b"\0"))
    die_at(disk, "sync")
    with pytest.raises(Crash):
        promises.write(writer, *(letter * (size // 3 - 130) for letter in "abc"))
    return drive, promises, start, len(file.data.rstrip(b"\0"))


@pytest.mark.parametrize("rest", ["zeros", "nothing"])
def test_a_tail_cut_at_any_byte_keeps_a_copy_and_goes_on(rest):
    drive, promises, start, end = _with_unsynced_batch(600)
    for cut in range(start, end + 1):
        after = drive.clone()
        file = after.find(FIRST)
        file.data[cut:] = bytes(len(file.data) - cut) if rest == "zeros" else b""
        torn = bytes(file.data[start:cut])
        assert len(read_lines(SimulatedDisk(after))) == (4 if cut == end else 1)
        promises.check(after)
        copies = [bytes(file.data) for path, file in after.files() if "/torn-" in path]
        assert copies == ([torn] if start < cut < end else [])


@pytest.mark.thorough
def test_any_subset_of_the_ten_sectors_of_the_last_batch_is_a_tear_or_the_whole_batch():
    drive, promises, start, end = _with_unsynced_batch(9 * SECTOR - 100)
    sectors = range(start // SECTOR, (end - 1) // SECTOR + 1)
    assert len(sectors) == 10
    for kept in itertools.product([False, True], repeat=10):
        after = drive.clone()
        file = after.find(FIRST)
        file.dirty = {n: file.dirty[n] for n, keep in zip(sectors, kept, strict=True) if keep}
        after.power_cut(everything)
        assert len(read_lines(SimulatedDisk(after))) == (4 if all(kept) else 1)
        promises.check(after)


def _a_life(disk, promises, failures):
    """Appends, rolls, a save and a compaction, going on after each error as a caller would."""

    def attempt(step, *lines):
        try:
            return step(*lines)
        except (StorageError, OutcomeUnknown) as error:
            failures.append(error)
            if isinstance(error, StorageError) and lines:
                promises.in_flight = promises.in_flight[:-1]  # It was told: nothing was appended.

    writer = attempt(lambda: Writer(disk)) or Writer(disk)
    for number in range(8):
        attempt(lambda line: promises.write(writer, line), f"line {number}")
        if number == 6 and writer.lines:
            attempt(writer.save)
            attempt(writer.compact)
    writer.ledger.close()


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
@pytest.mark.thorough
def test_an_error_at_any_call_is_reported_truthfully_and_loses_nothing(code):
    _a_life(undisturbed := SimulatedDisk(Drive()), Promises(), [])
    kinds = set()
    for call in range(1, undisturbed.calls + 1):
        drive, promises, failures = Drive(), Promises(), []
        disk = SimulatedDisk(drive, seed=call)
        disk.fail_at(call, code)
        _a_life(disk, promises, failures)
        kinds |= set(map(type, failures))
        assert len(failures) <= 1 or isinstance(failures[0], OutcomeUnknown), failures
        promises.copy().check(drive.clone())
        for after in power_cuts(drive, 3, random.Random(call)):
            promises.check(after)
    assert OutcomeUnknown in kinds and (DiskFull if code == errno.ENOSPC else StorageError) in kinds


def test_short_writes_are_completed():
    disk, promises, failures = SimulatedDisk(drive := Drive()), Promises(), []
    disk.short_writes = True
    _a_life(disk, promises, failures)
    drive.power_cut(nothing_unsynced)
    assert (failures, len(read_lines(SimulatedDisk(drive)))) == ([], 8)


@pytest.mark.parametrize("seed", range(8))
def test_a_frame_whose_fsync_failed_is_written_again_before_anything_rests_on_it(seed):
    drive, promises = Drive(), Promises()
    writer = Writer(disk := SimulatedDisk(drive, seed=seed), segment_bytes=1 << 20)
    promises.write(writer, "durable")

    def fail_then_die(call, path):
        if call == "sync":
            die_at(disk, "truncate")
            raise os_error(errno.EIO)

    disk.before = fail_then_die
    with pytest.raises(Crash):
        promises.write(writer, "x" * 2000)
    promises.write(Writer(SimulatedDisk(drive), segment_bytes=1 << 20), "rests on it")
    drive.power_cut(nothing_unsynced)
    assert read_lines(SimulatedDisk(drive)) == ("durable", "x" * 2000, "rests on it")


def test_damage_that_a_later_frame_vouches_for_is_refused_even_without_a_watermark():
    drive = Drive()
    writer = Writer(disk := SimulatedDisk(drive))
    for line in "abc":
        writer.write(line)
    disk.kill()
    drive.power_cut(nothing_unsynced)
    assert not [path for path, _ in drive.files() if path.endswith("watermark")]
    data = drive.find(FIRST).data
    for position in range(data.index(b"\n") + 1, data.rindex(b'{"seq":3')):
        data[position] ^= 0x10
        before = bytes(data)
        with pytest.raises(CorruptLog):
            Writer(SimulatedDisk(drive))
        assert data == before
        data[position] ^= 0x10
