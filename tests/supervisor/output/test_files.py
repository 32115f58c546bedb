"""Rotation, retention, following an adopted process's files, and where lines end."""

import os
import random
import shutil

import pytest

from durafold.supervisor.guardian.capture import Capture
from durafold.supervisor.guardian.loop import Loop
from durafold.supervisor.output import lines
from durafold.supervisor.output.streams import Chunk, Gap, Lookout, Reader, names
from tests.supervisor.output.site import MIB, numbered


def read(site, name="web", stream="stdout"):
    items = list(Reader(str(site.folder), name, [stream]).read())
    gaps = [(it.offset, it.size) for it in items if isinstance(it, Gap)]
    return gaps, b"".join(it.data for it in items if isinstance(it, Chunk))


def test_output_never_exceeds_its_limit_and_the_newest_is_kept_after_a_gap(site):
    site.limit(MIB)
    site.write(b"rare\n", stream="stderr")
    data = os.urandom(3 * MIB)
    for start in range(0, len(data), 50_000):
        site.write(data[start : start + 50_000])
        assert site.used() <= MIB
        if start % 500_000 == 0:
            site.restart_guardian()
    gaps, kept = read(site)
    assert len(kept) > MIB // 2 and data.endswith(kept) and gaps == [(0, len(data) - len(kept))]
    assert read(site, stream="stderr") == ([], b"rare\n")


def test_a_lowered_limit_holds_from_the_next_write(site):
    site.write(bytes(2 * MIB), stream="stderr")
    site.limit(MIB)
    site.write(b"one\n")
    site.write(b"two\n", stream="stderr")
    assert read(site, stream="stderr") == ([(0, 2 * MIB)], b"two\n")


def test_a_follower_is_woken_by_new_processes_generations_and_lines_and_by_nothing_else(site):
    lookout, folder = Lookout(str(site.folder)), str(site.folder)
    for where in ({}, {}, {"generation": 2}, {"generation": 2}, {"name": "db"}):
        lookout.watch(lambda: [Reader(folder, name) for name in names(folder)])
        lookout.may_have_news()
        assert not lookout.may_have_news()
        site.write(b"line\n", **where)
        assert lookout.may_have_news()


def test_the_limit_covers_all_generations_of_a_crash_loop(site):
    site.limit(MIB)
    for generation in range(1, 201):
        site.write(b"%d\n" % generation, generation=generation)
    gaps, kept = read(site)
    numbers = list(map(int, kept.split()))
    assert gaps == [(0, None)] and numbers == list(range(numbers[0], 201))
    assert 20 < len(numbers) == len(list((site.folder / "output/web").glob("*/"))) < 100


def test_each_process_has_its_own_limit_which_its_replicas_share_the_setting_of(site):
    site.limit(MIB, big=None)
    data = numbered(1, 15000)
    for name in ("big#1", "small"):
        site.write(data, name=name)
    assert read(site, "big#1") == ([], data) and site.used("small") <= MIB


def test_offsets_go_on_rising_when_files_are_emptied_or_deleted_even_with_the_guardian_dead(site):
    site.write(b"one\n")
    (site.folder / "output/web/1/stdout.0").write_bytes(b"")
    site.write(b"two\n")
    assert read(site) == ([(0, 4)], b"two\n")
    shutil.rmtree(site.folder / "output")
    site.restart_guardian()
    site.write(b"three\n")
    [(_, size)], kept = read(site)
    assert size >= 8 and kept == b"three\n"


def test_a_reader_follows_through_rotation_without_losing_or_repeating_a_byte(site):
    site.limit(MIB)
    reader, data, seen = Reader(str(site.folder), "web"), os.urandom(2 * MIB), b""
    for start in range(0, len(data), 1 << 15):
        site.write(data[start : start + (1 << 15)])
        seen += b"".join(it.data for it in reader.read())
    assert seen == data


class Adopted:
    def __init__(self, site, **files):
        self.site, self.loop = site, Loop()
        self.links = site.folder / "children" / "id"
        self.links.mkdir(parents=True)
        for stream, file in files.items():
            (self.links / stream).symlink_to(file)
        self.captures = []
        self.start_guardian()

    def start_guardian(self):
        self.close()
        folder = self.site.folder / "output/web/1"
        self.captures = [
            Capture(self.loop, str(self.links / stream), f"{folder}/{stream}.0")
            for stream in ("stdout", "stderr")
        ]

    def close(self):
        while self.captures:
            self.captures.pop().close()

    def shows(self, wanted):
        for _ in range(10):
            if read(self.site)[1] != wanted:
                self.loop.turn(3)
        assert read(self.site) == ([], wanted)


def test_an_adopted_file_is_followed_once_through_restarts_truncation_and_renaming(site):
    with open(file := site.folder / "app.log", "ab", buffering=0) as process:
        process.write(b"before\n")
        adopted = Adopted(site, stdout=file, stderr=file)
        adopted.shows(b"before\n")
        process.write(b"woken\n")
        adopted.shows(b"before\nwoken\n")
        adopted.close()
        process.write(b"unseen\n")
        adopted.start_guardian()
        adopted.shows(so_far := b"before\nwoken\nunseen\n")
        process.truncate(0)
        process.write(b"cut\n")
        adopted.shows(so_far + b"cut\n")
        adopted.start_guardian()
        file.rename(site.folder / "app.log.1")
        process.write(b"last")
        assert [it.drain() for it in adopted.captures] == [0, 0]
        adopted.close()
    assert read(site) == ([], so_far + b"cut\nlast") and read(site, stream="stderr") == ([], b"")


def test_an_adopted_stream_that_goes_nowhere_is_empty(site):
    adopted = Adopted(site, stdout=os.devnull, stderr=os.devnull)
    assert [it.drain() for it in adopted.captures] == [0, 0]
    adopted.close()
    assert not (site.folder / "output").exists()


@pytest.mark.parametrize("seed", range(3))
def test_where_a_line_ends_does_not_depend_on_how_it_was_read(seed, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 8)
    chance = random.Random(seed)
    for _ in range(200):
        data = b"".join(chance.choices([b"a", b"bc", b"\n", "€".encode(), b"\x80"], k=40))
        whole, start, found = list(lines.ends(data, closed=True)), 0, []
        for stop in [*sorted(chance.sample(range(len(data)), 6)), len(data)]:
            cuts = list(lines.ends(data[start:stop], closed=stop == len(data)))
            size = cuts[-1] if cuts else 0
            assert lines.measure(data[start:stop], stop == len(data)) == (size, len(cuts))
            assert list(lines.ends(data[start : start + size], closed=True)) == cuts
            found += (start + cut for cut in cuts)
            start += size
        assert found == whole and whole[-1] == len(data)
