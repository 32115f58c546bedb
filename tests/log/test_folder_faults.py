"""A log in a folder, when its disk, its files or its neighbours are not as they should be."""

import contextlib
import errno
import os
import shutil

import pytest

from durafold import (
    CorruptLog,
    DiskFull,
    HistoryCompacted,
    OutcomeUnknown,
    Refused,
    StorageError,
)
from durafold.blocking import open_engine
from durafold.log.file import frames, rates
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.rates import Asking
from durafold.log.reading import open_source, read_log
from tests.log.obstacles import FORMAT_1, locked, with_a_stale_watermark
from tests.support.hosts import Writer, read_lines
from tests.support.machines import everything, journal, write
from tests.support.programs import contents
from tests.support.stored import entries_in, files_with

SECOND = 10**6


def fail(*arguments):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def seqs(selection):
    return [it.seq for chunk in selection.chunks() for it in chunk]


def test_a_store_whose_fsync_has_failed_appends_nothing_more(tmp_path):
    with Writer(disk := Disk(), tmp_path) as writer:
        writer.write("a")
        [entry] = entries_in(tmp_path)
        entry.seq = 2
        assert writer.store.try_lock()
        disk.sync = fail
        with pytest.raises(OutcomeUnknown):
            writer.store.append([entry])
        del disk.sync
        with pytest.raises(StorageError, match="has failed: open the log anew"):
            writer.store.append([entry])
    assert read_lines(Disk(), tmp_path) == ("a",)


def test_a_file_system_that_reads_a_few_bytes_at_a_time_gives_the_whole_log(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
        writer.compact()
        writer.write("b", "c")
    disk = Disk()
    disk.read = lambda fd, size, offset: os.pread(fd, min(size, 7), offset)
    assert read_lines(disk, tmp_path) == ("a", "b", "c")


def test_a_scrub_leaves_the_last_room_on_the_disk_to_commits(tmp_path):
    with Writer(disk := Disk(), tmp_path) as writer:
        writer.write("SECRET", key="gone")
        writer.erase("gone")
        disk.is_short_of_room = lambda: True
        with pytest.raises(DiskFull):
            writer.scrub()
        writer.write("a")
        del disk.is_short_of_room
        writer.scrub()
    assert files_with(tmp_path, b"SECRET") == [] and read_lines(Disk(), tmp_path) == ("a",)


def test_a_guest_erases_from_a_log_of_format_1_only_once_it_is_alone(tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "data")
    folder = Folder(Disk(), str(root))
    with Writer(Disk(), root) as writer:
        with locked(root / "log", shared=True), pytest.raises(Refused, match="older"):
            writer.erase("kept")
        assert folder.chain()[-1].durafold == 1
        assert "kept" in read_log(root, [journal]).states(journal)
        writer.erase("kept")
    assert folder.chain()[-1].durafold == 2
    assert "kept" not in read_log(root, [journal]).states(journal)


def test_a_base_of_format_1_that_is_cut_after_its_header_is_damage(tmp_path):
    base = shutil.copytree(FORMAT_1, tmp_path / "data") / "log/base"
    base.write_bytes(base.read_bytes().splitlines(keepends=True)[0])
    with pytest.raises(CorruptLog, match="the base snapshot fails its checksum"):
        read_log(tmp_path / "data", everything)


def test_the_revisions_of_another_log_are_damage(tmp_path):
    for name in ("own", "other"):
        with open_engine(tmp_path / name, [journal]) as engine:
            engine.send(journal, "k", write("a"))
    shutil.copy(tmp_path / "other/log/revisions", tmp_path / "own/log/revisions")
    with pytest.raises(CorruptLog, match=r"revisions.* belongs to another log"):
        read_log(tmp_path / "own", [journal])


def test_a_log_of_another_user_is_refused_and_left_as_it_is(tmp_path, monkeypatch):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
    if uid := os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    else:
        os.chown(tmp_path / "log", 12345, -1)
    before = contents(tmp_path)
    with pytest.raises(Refused, match="run this as that user"), open_engine(tmp_path, [journal]):
        pass
    assert contents(tmp_path) == before


def test_a_reader_at_the_end_notices_that_its_segment_was_swapped_for_one_as_long(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
    with contextlib.closing(open_source(tmp_path)) as source:
        reader = source.reader(0)
        assert seqs(reader) == [1]
        path, own = tmp_path / "log/00000001.log", reader.header.frame()
        body = own[: -frames.OVERHEAD - 1].replace(b'"first":1', b'"first":7') + b"}"
        path.write_bytes(frames.encode(body) + path.read_bytes()[len(own) :])
        with pytest.raises(CorruptLog, match="it was replaced"):
            seqs(reader)


def test_an_event_that_is_stored_twice_is_damage_to_a_reader_of_one_key(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
        with contextlib.closing(open_source(tmp_path)) as source:
            selection = source.select(0, "journal", "k")
            assert seqs(selection) == [1]
            again = entries_in(tmp_path)
            assert writer.store.try_lock()
            writer.store.append(again)
            with pytest.raises(CorruptLog, match="the events after 1 are out of sequence"):
                seqs(selection)


def test_the_history_of_a_key_is_never_cut_short_by_a_writer_that_is_recovering(tmp_path):
    with contextlib.closing(open_source(with_a_stale_watermark(tmp_path))) as source:
        with locked(tmp_path), pytest.raises(StorageError, match="up to event 2: try again"):
            list(source.events("journal", "k", [1, 2]))
        assert [it.seq for some in source.events("journal", "k", [1, 2]) for it in some] == [1, 2]


def test_the_history_of_a_key_comes_from_the_log_where_the_table_has_none(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
        writer.save()
        writer.write("b")
        assert seqs(writer.store.select(1, "journal", "k")) == [2]
        assert seqs(writer.store.select(0, "diary", "k")) == []


def test_the_history_of_a_key_says_where_compaction_has_cut_it(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a", "b")
        writer.save()
        writer.compact()
        with pytest.raises(HistoryCompacted) as caught:
            writer.store.select(0, "journal", "k")
    assert caught.value.first_kept == 3


def test_a_writer_learns_of_a_compaction_that_ends_while_it_looks_for_one(tmp_path):
    with Writer(Disk(), tmp_path) as other:
        other.write("a", "b")
        with Writer(disk := Disk(), tmp_path) as writer:
            assert writer.store.follow_first_seq() == 1
            other.compact()
            other.write("c")
            looks = []

            def stat(file):
                if file == writer.store.folder.base_path and len(looks) < 2:
                    looks.append(file)
                    if len(looks) == 2:
                        other.compact()
                return os.stat(file)

            disk.stat = stat
            assert [writer.store.follow_first_seq() for _ in range(2)] == [4, 4]


def test_a_start_that_cannot_be_counted_is_not_granted(tmp_path):
    asking = Asking("mail", limit=1, window=SECOND, wanted=1)
    with Writer(disk := Disk(), tmp_path) as writer:
        disk.write = fail
        with pytest.raises(StorageError, match="count an attempt"):
            writer.store.take_starts(asking, SECOND)
        del disk.write
        assert [writer.store.take_starts(asking, SECOND).starts for _ in range(2)] == [1, 0]


def test_the_reason_why_effects_are_held_back_expires_with_its_engine(tmp_path):
    reasons = {("task", "Work"): "its rate is used up"}
    with Writer(Disk(), tmp_path) as writer:
        writer.store.note_held_back(reasons, now=0, span=SECOND)
        assert rates.held_back(writer.store.folder, SECOND - 1) == reasons
        assert rates.held_back(writer.store.folder, SECOND) == {}


def test_a_reason_that_another_engine_is_writing_is_left_to_it(tmp_path):
    work, rest = ("task", "Work"), ("task", "Rest")
    with Writer(Disk(), tmp_path) as writer:
        writer.store.note_held_back({work: "theirs"}, now=0, span=SECOND)
        with locked(next(tmp_path.glob("locks/held-*"))):
            writer.store.note_held_back({work: "ours", rest: "ours"}, now=0, span=SECOND)
        assert rates.held_back(writer.store.folder, 0) == {work: "theirs", rest: "ours"}
