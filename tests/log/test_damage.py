import os
import shutil

import pytest

from durafold import CorruptLog, Refused, StorageError, UnreadableEvent, UnsupportedFormat
from durafold.log.base import PART_BYTES
from durafold.log.file import frames
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder, Place, watermark_frame
from durafold.log.file.repair import repair
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import ROOT, Writer, read_lines
from tests.support.invoking import invoke
from tests.support.programs import contents

LINES = tuple(f"line {number}" for number in range(20))


def make_log(root, lines=LINES):
    with Writer(Disk(), root) as writer:
        for line in lines:
            writer.write(line)
    return root


def segment(root, number):
    return root / "log" / f"{number:08}.log"


def files(root):
    return contents(root / "log")


@pytest.mark.parametrize("flip", [0x01, 0x20, 0xFF])
def test_any_flipped_byte_gives_the_same_events_or_an_error_with_file_and_offset(flip):
    drive = Drive()
    with Writer(SimulatedDisk(drive), segment_bytes=400) as writer:
        writer.write("a")
        writer.compact()
        writer.write("b", "c")
        writer.save()
        writer.write("d")
    refused = set()
    for path, file in drive.files(ROOT + "/log"):
        for position in range(len(file.data)):
            file.data[position] ^= flip
            try:
                assert read_lines(SimulatedDisk(drive)) == (*"abcd",)
            except CorruptLog as damage:
                assert damage.file == path and 0 <= position - damage.offset < 400
                assert f"{path} at offset {damage.offset}" in str(damage)
                refused.add((path, position))
            file.data[position] ^= flip
    data = [(path, file) for path, file in drive.files() if path.endswith((".log", "base"))]
    assert len(data) == 3 and len(refused) == sum(len(file.data) for _, file in data)


def with_a_base_of_three_parts(root):
    with Writer(Disk(), root) as writer:
        for key in "ijk":
            writer.write(key * PART_BYTES, key=key)
        writer.compact()
    return (root / "log/base").read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda own, other: own[:-1],
        lambda own, other: own[:2],
        lambda own, other: [*own, b"\n"],
        lambda own, other: [*own[:2], *own[3:]],
        lambda own, other: [own[0], own[2], own[1], *own[3:]],
        lambda own, other: [own[0], other[1], *own[2:]],
        lambda own, other: [*own[:-1], other[-1]],
    ],
    ids=["no list", "cut", "longer", "part lost", "swapped", "foreign part", "foreign list"],
)
def test_a_base_whose_frames_are_not_its_own_is_an_error_that_no_repair_hides(tmp_path, spoil):
    own, other = (with_a_base_of_three_parts(tmp_path / it) for it in ("own", "other"))
    assert list(map(len, own[:4])) == [256, *[len(other[1])] * 3]
    (tmp_path / "own/log/base").write_bytes(b"".join(spoil(own, other)))
    with pytest.raises(CorruptLog, match="the base snapshot fails its checksum"):
        read_lines(Disk(), tmp_path / "own")
    with pytest.raises(Refused, match="all history rests on"):
        repair(Folder(Disk(), str(tmp_path / "own")))


def test_verify_finds_damage_in_a_part_of_the_base_that_the_table_spares_an_engine(tmp_path):
    own = with_a_base_of_three_parts(tmp_path)
    with Writer(Disk(), tmp_path) as writer:
        writer.write("after the base")
        writer.save()
    (tmp_path / "log/base").write_bytes(b"".join(own).replace(b"jjj", b"JJJ", 1))
    assert "base snapshot fails" in invoke("verify", "--data-dir", tmp_path, status=3).err


def test_a_closed_log_cut_short_at_any_byte_is_an_error():
    drive = Drive()
    with Writer(SimulatedDisk(drive), segment_bytes=400) as writer:
        for line in "abc":
            writer.write(line)
    for path, file in drive.files():
        whole = bytes(file.data)
        for size in range(len(whole)) if path.endswith(".log") else ():
            file.data = bytearray(whole[:size])
            with pytest.raises(CorruptLog) as caught:
                read_lines(SimulatedDisk(drive))
            assert caught.value.file == path
        file.data = bytearray(whole)


def _missing(number):
    return lambda root, other: segment(root, number).unlink()


def _foreign(number):
    return lambda root, other: shutil.copy(segment(other, number), segment(root, number))


def _copied(source, target):
    return lambda root, other: shutil.copy(segment(root, source), segment(root, target))


def _all_missing(root, other):
    for path in (root / "log").glob("*.log"):
        path.unlink()


def _last_missing_with_the_watermark(root, other):
    segment(root, 4).unlink()
    (root / "log/watermark").unlink()


def _seal_cut_off_with_the_watermark(root, other):
    data = segment(root, 2).read_bytes()
    segment(root, 2).write_bytes(data[: data.index(frames.SEAL)])
    (root / "log/watermark").unlink()


def _frame_repeated(root, other):
    lines = segment(root, 2).read_bytes().splitlines(keepends=True)
    segment(root, 2).write_bytes(b"".join([*lines[:3], lines[2], *lines[4:]]))


HARM = {
    "first missing": (_missing(1), "00000001.log", "missing"),
    "middle missing": (_missing(2), "00000002.log", "missing"),
    "last missing": (_missing(4), "00000004.log", "missing"),
    "all missing": (_all_missing, "00000001.log", "missing"),
    "last and watermark missing": (_last_missing_with_the_watermark, "00000004.log", "missing"),
    "seal and watermark missing": (_seal_cut_off_with_the_watermark, "00000002.log", "seal"),
    "repeated in the middle": (_copied(2, 3), "00000003.log", "copy of segment 2"),
    "repeated at the end": (_copied(4, 5), "00000005.log", "copy of segment 4"),
    "frame repeated": (_frame_repeated, "00000002.log", "checksum"),
    "first foreign": (_foreign(1), "00000001.log", "another log"),
    "middle foreign": (_foreign(2), "00000002.log", "another log"),
    "last foreign": (_foreign(4), "00000004.log", "another log"),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_missing_repeated_or_foreign_segment_is_refused_and_nothing_changes(tmp_path, harm):
    root, other = make_log(tmp_path / "ours"), make_log(tmp_path / "theirs")
    damage, file, problem = HARM[harm]
    damage(root, other)
    before = files(root)
    for use in (read_lines, Writer):
        with pytest.raises(CorruptLog, match=f"{file}.*{problem}"):
            use(Disk(), root)
    assert files(root) == before


@pytest.mark.parametrize("harm", HARM)
def test_repair_keeps_the_sound_beginning_and_a_copy_of_the_rest(tmp_path, harm):
    root, other = make_log(tmp_path / "ours"), make_log(tmp_path / "theirs")
    HARM[harm][0](root, other)
    before = files(root)
    if HARM[harm][1] == "00000001.log":
        with pytest.raises(Refused, match="would keep nothing"):
            repair(Folder(Disk(), str(root)))
        assert files(root) == before
        return
    done = repair(Folder(Disk(), str(root)))
    with Writer(Disk(), root) as writer:
        assert done.kept >= 5 and writer.lines == LINES[: done.kept]
        writer.write("new")
    after = files(root)
    for path, data in before.items():
        assert after.get(path) == data or contents(done.copy)[root / done.copy / path.name] == data


def test_a_segment_from_a_copy_that_diverged_is_refused(tmp_path):
    root = make_log(tmp_path / "ours", LINES[:3])
    other = shutil.copytree(root, tmp_path / "fork")
    make_log(root), make_log(other)
    shutil.copy(segment(other, 2), segment(root, 2))
    with pytest.raises(CorruptLog, match=r"00000002\.log.*a copy of this one"):
        read_lines(Disk(), root)


def test_repair_refuses_a_log_that_an_engine_has_open(tmp_path):
    with Writer(Disk(), make_log(tmp_path)), pytest.raises(Refused, match=str(os.getpid())):
        repair(Folder(Disk(), str(tmp_path)))


def test_a_log_of_a_later_format_is_refused_by_name(tmp_path):
    segment(make_log(tmp_path), 1).write_bytes(frames.encode(b'{"durafold":3,"shape":"new"}'))
    with pytest.raises(UnsupportedFormat, match=r"format 3.*upgrade"):
        Writer(Disk(), tmp_path)


def add_sound_frame(root, body):
    folder, data = Folder(Disk(), str(root)), segment(root, 1).read_bytes()
    header = folder.header(1)
    data += frames.encode(body, len(data), frames.seed_after(data), header.salt)
    segment(root, 1).write_bytes(data)
    (root / "log/watermark").write_bytes(watermark_frame(header.log, Place(1, len(data))))


def test_a_sound_frame_that_does_not_decode_is_a_schema_error_and_never_a_tear(tmp_path):
    add_sound_frame(make_log(tmp_path, ["a"]), b'{"seq":2,"at":"noon"}')
    (tmp_path / "log/watermark").unlink()
    before = segment(tmp_path, 1).read_bytes()
    with pytest.raises(UnreadableEvent, match="event 2"):
        Writer(Disk(), tmp_path)
    assert segment(tmp_path, 1).read_bytes() == before


def test_a_gap_in_the_sequence_numbers_is_an_error(tmp_path):
    body = b'{"seq":3,"at":0,"machine":"m","key":"k","type":"T","data":{}}'
    add_sound_frame(make_log(tmp_path, ["a"]), body)
    with pytest.raises(CorruptLog, match="out of sequence"):
        read_lines(Disk(), tmp_path)


@pytest.mark.parametrize("harm", ["deleted", "replaced", "truncated", "segment deleted"])
def test_a_writer_whose_log_is_taken_from_under_it_acknowledges_nothing(tmp_path, harm):
    root = tmp_path / "data"
    with Writer(Disk(), root) as writer:
        writer.write("a")
        if harm == "truncated":
            os.truncate(segment(root, 1), 200)
        elif harm == "segment deleted":
            segment(root, 1).unlink()
        else:
            shutil.rmtree(root)
        if harm == "replaced":
            make_log(root, ["a"])
        with pytest.raises((CorruptLog, StorageError)):
            writer.write("b")
    assert root.exists() == (harm != "deleted")


def test_a_deleted_watermark_comes_back(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
        (tmp_path / "log/watermark").unlink()
        assert read_lines(Disk(), tmp_path) == ("a",)
        writer.write("b")
        assert writer.store.try_lock()
        assert read_lines(Disk(), tmp_path) == ("a", "b")
