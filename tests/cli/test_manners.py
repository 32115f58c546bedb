"""What holds for every view of tail, replay and diff."""

import contextlib
import json
import os
import pty
import sys
import tracemalloc
from unittest import mock

import pytest

from durafold import AttemptFailed
from durafold.blocking import open_engine
from durafold.log.file import reader
from durafold_projections.cli.main import main
from tests.support.machines import Armed, Want, Work, Written, journal, task, write
from tests.support.programs import contents, eventually
from tests.support.viewing import APP, call, record, seqs

HOSTILE = "\x1b[2J\x9b\u202e\n\x7f\U000e0001é"
COUNTS = "tests.projections.examples:counts"
VIEWS = [
    ["tail"],
    ["tail", "--projection", "effects"],
    ["tail", "--projection", COUNTS],
    ["replay"],
    ["replay", "--step"],
    ["replay", "--until", "event.type=Wanted"],
    ["replay", "--projection", "effects"],
    ["replay", "--projection", COUNTS],
    ["diff", "0"],
    ["diff", "0", "--projection", COUNTS],
]
every_view = pytest.mark.parametrize("view", VIEWS, ids=" ".join)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def work(effect: Work, attempt):
        raise AttemptFailed(HOSTILE, park=True)

    folder = tmp_path_factory.mktemp("manners") / "data"
    with open_engine(folder, [journal, task], handlers=[work]) as engine:
        engine.send(journal, HOSTILE, write(HOSTILE), cause=HOSTILE)
        engine.send(task, HOSTILE, Want(HOSTILE))
        eventually(lambda: engine.pending_effects()[0].parked)
        engine.send(journal, HOSTILE, write("wrong"))
    return folder


def run_main(location, arguments, **streams):
    argv = ["durafold", *arguments, *APP, "--data-dir", str(location)]
    with mock.patch.multiple(sys, argv=argv, **streams), pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0


def on_a_terminal(location, arguments, stream):
    """What it writes there. The other stream goes to a file."""
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, open(location.parent / "rest", "w") as rest:
        run_main(location, arguments, **{"stdout": rest, "stderr": rest, stream: terminal})
    said = b""
    with open(ours, "rb", 0) as master, contextlib.suppress(OSError):
        while more := master.read(4096):
            said += more
    return said.decode()


@every_view
def test_event_text_cannot_drive_a_terminal_and_nothing_changes_on_disk(data, view):
    before = contents(data)
    text, as_json = (call(data, *view, *APP, *more) for more in ([], ["--json"]))
    for said in (text, as_json):
        assert (said.out + said.err).replace("\n", "").isprintable() and "é" in said.out
    assert r"\x9b\u202e" in repr([json.loads(it) for it in as_json.out.splitlines()])
    assert contents(data) == before


def test_nor_can_it_in_the_report_of_a_failure(data):
    said = call(data, "replay", "--check", *APP, status=1)
    assert (said.out + said.err).replace("\n", "").isprintable() and "é" in said.out


@every_view
def test_a_terminal_gets_colour_unless_no_color_is_set(data, view, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for no_color in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_color)
        assert ("\x1b[" in on_a_terminal(data, view, "stdout")) == (not no_color)


@every_view
def test_a_closed_pipe_is_no_failure(data, view):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        run_main(data, view, stdout=pipe)


def alarms(count):
    return ((0, "alarm", str(number % 10), Armed(number)) for number in range(count))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Both are several times as long as what a reader takes at once."""
    folder = tmp_path_factory.mktemp("lengths")
    return [record(folder / str(count), alarms(count)) for count in (600, 2400)]


@pytest.fixture
def small_reads(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK_BYTES", 16 << 10)


LONG_VIEWS = [
    ["tail"],
    ["tail", "--projection", "timers"],
    ["replay", "--check"],
    ["replay", "--step", "--json"],
    ["diff", "1", "now"],
]


@pytest.mark.parametrize("view", LONG_VIEWS, ids=" ".join)
def test_long_work_shows_progress_on_a_terminal_and_clears_it(logs, small_reads, view, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("_PATIENCE_SECONDS", "_REDRAW_SECONDS"):
        monkeypatch.setattr(f"durafold_projections.terminal.{name}", 0)
    said = on_a_terminal(logs[0], view, "stderr")
    assert " of 600 events)" in said or " of 599 events)" in said
    assert said.partition("durafold:")[0].endswith(" \r")
    assert "events)" not in call(logs[0], *view, *APP).err


@pytest.mark.parametrize("view", LONG_VIEWS, ids=" ".join)
def test_memory_does_not_grow_with_the_length_of_the_log(logs, small_reads, view):
    def peak(log):
        tracemalloc.start()
        try:
            run_main(log, view, stdout=sink, stderr=sink)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with open(os.devnull, "w") as sink:
        run_main(logs[0], view, stdout=sink, stderr=sink)  # Imports are not measured.
        short, long = map(peak, logs)
    assert long - short < 1800 * 30, "that is 30 bytes an event"


def test_one_instance_s_history_decodes_only_its_own_events(tmp_path, monkeypatch):
    mine = [(0, "journal", "mine", Written("x"))]
    data = record(tmp_path, [*mine, *alarms(3000), *mine])
    decode, decoded = reader._decode_entries, []
    monkeypatch.setattr(
        reader, "_decode_entries", lambda lines: decoded.append(lines.count(b"\n")) or decode(lines)
    )
    for view in (["tail"], ["replay", "--step"]):
        assert seqs(data, *view, "--key", "mine", *APP) == [1, 3002]
    assert "version 0 -> 2" in call(data, "diff", 0, "--key", "mine", *APP).out
    assert sum(decoded) < 300
