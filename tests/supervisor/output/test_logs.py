"""`durafold logs`, in process, on output that was captured at known times."""

import json
import re
import shutil
import time
import types

import pytest
from click.testing import CliRunner

from durafold import UsageError
from durafold.supervisor.guardian import writer
from durafold.supervisor.output.streams import Chunk, Lookout, Reader, Source
from durafold_projections.cli import logs as command
from durafold_projections.logs.text import Joiner
from durafold_projections.terminal import local_time
from tests.supervisor.output.site import MIB, numbered

NOON = 1_700_000_000.0


@pytest.fixture
def logs(site):
    def run(*arguments):
        arguments = ["--data-dir", str(site.folder), *arguments]
        return CliRunner().invoke(
            command.logs, arguments, standalone_mode=False, catch_exceptions=False
        )

    return run


@pytest.fixture
def write_at(site, monkeypatch):
    def write(at, data, **where):
        monkeypatch.setattr(writer, "time", types.SimpleNamespace(time=lambda: at))
        site.write(data, **where)

    return write


@pytest.fixture
def story(write_at):
    write_at(NOON + 0, b"one\n")
    write_at(NOON + 1, b"two\n", name="db")
    write_at(NOON + 2, b"three\n", stream="stderr")
    write_at(NOON + 3, b"four\nfi")
    write_at(NOON + 4, b"ve")
    write_at(NOON + 5, b"six\n", name="db")
    write_at(NOON + 6, b"seven\n", generation=2)
    return ["one", "two", "three", "four", "five", "six", "seven"]


def test_all_processes_and_streams_are_merged_by_time_with_timestamps(logs, story):
    names = ["web", "db ", "web", "web", "web", "db ", "web"]
    assert logs().stdout.splitlines() == [
        f"{local_time(NOON + n)} {names[n]} | {text}" for n, text in enumerate(story)
    ]
    assert logs("web").stdout.split() == ["one", "three", "four", "five", "seven"]
    assert logs("web", "-t", "--stream", "stderr").stdout == f"{local_time(NOON + 2)} three\n"


def test_on_a_terminal_each_process_has_its_own_colour(logs, story, monkeypatch):
    assert "\x1b" not in logs().stdout
    monkeypatch.setattr(command, "wants_colour", lambda: True)
    pairs = set(re.findall(r"\x1b\[(\d+)m(web|db)", logs().stdout))
    assert len(pairs) == len(dict(pairs)) == 2


def test_n_gives_the_last_lines_across_processes_streams_and_generations(logs, story):
    for count in range(9):
        texts = [line.split()[-1] for line in logs("-n", str(count)).stdout.splitlines()]
        assert texts == story[max(len(story) - count, 0) :]
    assert logs("web", "--raw", "-n", "2").stdout == "fiveseven\n"


def test_n_reaches_back_through_rotated_files_and_then_shows_the_gap(site, logs):
    site.limit(MIB)
    site.write(data := numbered(1, 15000))
    assert logs("web", "-n", "3000").stdout_bytes == numbered(12001, 15000)
    raw = logs("web", "--raw")
    gap = f"{len(data) - len(raw.stdout):,} bytes of stdout are missing from generation 1"
    assert data.endswith(raw.stdout_bytes) and raw.stderr == f"durafold: {gap}\n"
    assert logs("web", "-n", "15000").stdout == f"[durafold: {gap}]\n{raw.stdout}"
    assert json.loads(logs("--json").stdout.splitlines()[0])["type"] == "gap"


def test_since_takes_a_time_or_an_age_and_keeps_lines_whole(logs, story, write_at):
    assert logs("web", "--since", "2023-11-14T22:13:24Z").stdout == "five\nseven\n"
    assert logs("web", "--since", local_time(NOON + 1), "-n", "9").stdout.split()[0] == "three"
    assert logs("--since", "10m").stdout == ""
    write_at(time.time(), b"now\n", generation=2)
    assert logs("web", "--since", "10m").stdout == "now\n"
    for nonsense in ("yesterday", "", "25:61", "10"):
        with pytest.raises(UsageError, match="give an age such as 10m"):
            logs("--since", nonsense)


def test_json_has_a_record_for_each_line_and_loses_no_byte(logs, write_at):
    write_at(NOON, b"\x1b[1mhi\n\xff", stream="stderr")
    common = {"type": "line", "process": "web", "generation": 1, "stream": "stderr", "at": NOON}
    assert list(map(json.loads, logs("--json").stdout.splitlines())) == [
        {**common, "offset": 0, "text": "\x1b[1mhi"},
        {**common, "offset": 7, "text": "\ufffd", "partial": True, "base64": "/w=="},
    ]


def test_output_without_its_times_is_still_shown(site, logs, story):
    for file in site.folder.rglob("*.times"):
        file.unlink()
    assert logs("db", "--since", "1d").stdout == "two\nsix\n"


def test_a_name_covers_its_replicas(logs, write_at):
    for n, key in enumerate(["worker", "worker#1", "worker#0", "workers"]):
        write_at(NOON + n, b"%d\n" % n, name=key)
    assert logs("worker").stdout == "worker   | 0\nworker#1 | 1\nworker#0 | 2\n"
    assert logs("worker#1").stdout == "1\n"
    assert logs("worker#0").stdout == "worker   | 0\nworker#0 | 2\n"


def test_an_unfinished_line_is_shown_early_but_never_half_a_character():
    joiner, source = Joiner(), Source("web", 1, "stdout")

    def feed(data):
        return [it.data for it in joiner.feed(Chunk(source, NOON, 0, data, True), following=True)]

    def wait():
        return [it.data for _ in range(2) for it in joiner.stale()]

    assert (feed(b"a\nprice \xe2\x82"), wait()) == ([b"a\n"], [b"price "])
    assert (feed(b"\xac"), wait()) == ([], ["€".encode()])
    assert feed(b"\n\nb\n") == [b"\n", b"b\n"]


@pytest.mark.parametrize("last_generation", [1, 3])
def test_a_follower_starts_over_with_a_name_that_was_forgotten(site, last_generation):
    reader, lookout = Reader(str(site.folder), "web"), Lookout(str(site.folder))
    site.write(b"old\n", generation=last_generation)
    lookout.watch(lambda: [reader])
    assert [it.data for it in reader.read()] == [b"old\n"]
    site.restart_guardian()
    lookout.may_have_news()
    shutil.rmtree(site.folder / "output" / "web")
    assert lookout.may_have_news() and not list(reader.read())
    shutil.rmtree(site.folder / "children", ignore_errors=True)
    site.write(b"new and longer\n")
    assert [it.data for it in reader.read()] == [b"new and longer\n"]
