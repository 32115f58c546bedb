"""`durafold export` and `import`."""

import gzip
import io
import itertools
import json
import os
import random
import shutil
import subprocess
import threading
import tracemalloc
import zlib

import msgspec
import pytest

from durafold import Error, LogMissing, Refused, Send
from durafold.blocking import open_engine
from durafold.log import transfer
from durafold.log.entry import Entry
from durafold.log.file.folder import Folder
from durafold.log.file.reader import FileSource
from durafold.log.file.store import FileStore
from durafold.log.reading import open_source, open_store, read_log
from durafold.log.transfer import Export, Import
from durafold.testing.disk import Crash, SimulatedDisk
from durafold.testing.drive import Drive, nothing_unsynced
from tests.support.hosts import ROOT, SeededHost, Writer
from tests.support.invoking import invoke
from tests.support.machines import Finish, Want, Work, diary, is_done, journal, task, write
from tests.support.postgres import PASSWORD, place, postgres_url  # noqa: F401
from tests.support.programs import DURAFOLD, REPOSITORY, contents, eventually, program, started
from tests.support.stored import whole_base

MACHINES = [journal, diary, task]
HOSTILE = '\x1b[2J \x9b \x7f \\u009b \\\x9b \u2028 é "check"'


@pytest.fixture
def data(tmp_path):
    """A compacted log, with a pending effect and a command id on each side of its base."""
    with open_engine(tmp_path / "data", MACHINES) as engine:
        engine.send(journal, "k", write("one"), command_id="early")
        engine.send(task, "old", Want())
        engine.compact()
        engine.send(journal, "k", write("two", HOSTILE), command_id="late", cause="a test")
        engine.send_all([Send(task, "new", Want()), Send(diary, "d", write("three"))])
    return tmp_path / "data"


@pytest.fixture
def file(data):
    invoke("export", data.parent / "log.jsonl", "--data-dir", data)
    return data.parent / "log.jsonl"


def quiet(done, total):
    pass


def whole(source):
    """All that a log holds."""
    chunks = source.reader(source.first_seq() - 1).chunks()
    return (
        source.identity(),
        whole_base(source.base()),
        [entry for chunk in chunks for entry in chunk],
    )


def holds_nothing(location):
    try:
        return open_source(location).last_seq() == 0
    except LogMissing:
        return True


def signed(lines):
    """The lines with checksums that fit, as only a program could make them."""
    crc, result = 0, b""
    for line in lines:
        body = line.rpartition(b',"check":')[0]
        crc = zlib.crc32(body, crc)
        result += b'%b,"check":"%08x"}\n' % (body, crc)
    return result


def fill(location, events):
    data = msgspec.Raw(b'{"line":"%b"}' % (b"x" * 10_000))
    chunks = (
        [Entry(seq, 0, "journal", "k", "Written", data) for seq in range(first, first + 10)]
        for first in range(1, events, 10)
    )
    store = open_store(location)
    store.load("some-log", None, chunks)
    store.close()


def test_an_imported_log_is_the_exported_one(data, file, tmp_path):
    said = invoke("import", file, "--data-dir", tmp_path / "copy")
    assert said.out.startswith("imported 4 events and the base snapshot at event 2 into ")
    assert whole(open_source(tmp_path / "copy")) == whole(open_source(data))
    assert invoke("export", "--data-dir", tmp_path / "copy").out.encode() == file.read_bytes()
    invoke("verify", "--data-dir", tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o077 == file.stat().st_mode & 0o077 == 0


def test_an_imported_log_keeps_idempotency_keys_and_command_ids(data, file, tmp_path):
    keys = {it.key: it.idempotency_key for it in read_log(data, MACHINES).pending_effects()}
    invoke("import", "-", "--data-dir", tmp_path / "copy", given=file.read_bytes())
    seen = {}

    def work(effect: Work, attempt):
        seen[attempt.key] = attempt.idempotency_key, attempt.uncertain
        return Finish()

    with open_engine(tmp_path / "copy", MACHINES, handlers=[work]) as engine:
        for key in ("old", "new"):
            engine.wait(task, key, is_done, timeout=60)
        for command_id in ("early", "late"):
            assert engine.send(journal, "k", write("again"), command_id=command_id).duplicate
        engine.compact()
    assert seen == {key: (it, True) for key, it in keys.items()}
    assert read_log(tmp_path / "copy", MACHINES).state(journal, "k").lines == (
        "one",
        "two",
        HOSTILE,
    )


def test_an_export_is_json_lines_without_terminal_escapes_and_changes_nothing(data):
    before = contents(data)
    text = invoke("export", "--data-dir", data).out
    header, revisions, base, *rest = map(json.loads, text.split("\n")[:-1])
    *parts, no_more, two, hostile, _, _, end = rest
    assert [it["part"]["machine"] for it in parts] == ["journal", "task"] and not no_more["part"]
    assert "journal" in {it["machine"] for it in revisions["revisions"]}
    assert (header["first_seq"], base["makers"]["task"]["seq"], end["end"]) == (3, 2, 6)
    assert (two["cause"], two["command_id"], hostile["data"]) == (
        "a test",
        "late",
        {"line": HOSTILE},
    )
    assert not set("\x1b\x9b\x7f") & set(text) and contents(data) == before


def test_the_recorded_log_of_format_1_goes_through(tmp_path):
    shutil.copytree(REPOSITORY / "fixtures/logs/format-1", tmp_path / "old")
    report = invoke("export", tmp_path / "file", "--json", "--data-dir", tmp_path / "old").json
    assert (
        invoke("import", tmp_path / "file", "--json", "--data-dir", tmp_path / "new").json == report
    )
    assert whole(open_source(tmp_path / "new")) == whole(open_source(tmp_path / "old"))


@pytest.mark.parametrize("compacted", [False, True])
def test_a_log_without_events_goes_through(tmp_path, compacted):
    with open_engine(tmp_path / "data", MACHINES) as engine:
        if compacted:
            engine.send(journal, "k", write("one"))
            engine.compact()
    text = invoke("export", "--data-dir", tmp_path / "data").out
    invoke("import", "-", "--data-dir", tmp_path / "copy", given=text)
    with open_engine(tmp_path / "copy", MACHINES) as engine:
        assert engine.send(journal, "k", write("two")).version == 1 + compacted


def test_a_log_moves_to_postgresql_and_back(data, file, tmp_path, postgres_url):  # noqa: F811
    cut = file.read_bytes()[:-20]
    assert "cut short" in invoke("import", "-", "--data-dir", postgres_url, given=cut, status=1).err
    assert holds_nothing(postgres_url)
    assert PASSWORD not in invoke("import", file, "--data-dir", postgres_url).out
    assert "empty" in invoke("import", file, "--data-dir", postgres_url, status=1).err
    assert invoke("export", "--data-dir", postgres_url).out.encode() == file.read_bytes()
    app = ("--app", "tests.support.machines:everything")
    invoke("send", "journal", "k", "WriteOnce", '{"line": "far"}', *app, "--data-dir", postgres_url)
    assert len(invoke("top", "--json", "--data-dir", postgres_url).json["pending"]) == 2
    assert "5 events are sound" in invoke("doctor", "--data-dir", postgres_url).out
    text = invoke("export", "--data-dir", postgres_url).out
    invoke("import", "-", "--data-dir", tmp_path / "back", given=text)
    identity, base, entries = whole(open_source(tmp_path / "back"))
    assert (identity, base, entries[:-1]) == whole(open_source(data))
    assert entries[-1].data == msgspec.Raw(b'{"line":"far"}')


def test_an_export_of_a_live_log_has_whole_commits_and_all_that_was_acknowledged(tmp_path):
    acknowledged, stop = [], threading.Event()

    def write_on(engine):
        for number in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            engine.send_all([Send(it, str(number), write("x")) for it in (journal, diary)])
            acknowledged.append(str(number))
            if number % 20 == 10:
                engine.compact()

    with open_engine(tmp_path / "data", MACHINES) as engine:
        writer = threading.Thread(target=write_on, args=(engine,))
        writer.start()
        try:
            for copy in range(6):
                eventually(lambda: len(acknowledged) > 9 * copy)  # noqa: B023
                before = set(acknowledged)
                invoke("export", tmp_path / "file", "--data-dir", tmp_path / "data")
                invoke("import", tmp_path / "file", "--data-dir", tmp_path / str(copy))
                fold = read_log(tmp_path / str(copy), MACHINES)
                assert before <= fold.states(journal).keys() == fold.states(diary).keys()
        finally:
            stop.set()
            writer.join()


def overtake(monkeypatch, data, times):
    """Compacts the log just after each of the next exports has begun."""
    pieces, left = Export.pieces, iter(range(times))

    def overtaken(export, progress):
        if next(left, None) is not None:
            with open_engine(data, MACHINES) as engine:
                engine.send(journal, "k", write("meanwhile"))
                engine.compact()
        return pieces(export, progress)

    monkeypatch.setattr(Export, "pieces", overtaken)


def test_an_export_to_a_file_starts_over_when_compaction_overtakes_it(data, file, monkeypatch):
    overtake(monkeypatch, data, 1)
    assert invoke("export", file, "--json", "--data-dir", data).json["first_seq"] == 8
    invoke("import", file, "--data-dir", data.parent / "copy")


def test_an_overtaken_export_to_a_pipe_fails_and_cant_be_imported(data, monkeypatch):
    overtake(monkeypatch, data, 1)
    said = invoke("export", "--data-dir", data, status=1)
    assert "is not whole" in said.err
    invoke("import", "-", "--data-dir", data.parent / "copy", given=said.out, status=1)


def test_a_failed_export_leaves_the_earlier_file(data, file):
    segment = max((data / "log").glob("*.log"))
    segment.write_bytes(segment.read_bytes().replace(b"three", b"THREE"))
    before = contents(data.parent)
    invoke("export", file, "--data-dir", data, status=3)
    assert contents(data.parent) == before
    assert "name a file" in invoke("export", data, "--data-dir", data, status=2).err
    said = invoke("export", data / "no/file", "--data-dir", data, status=1)
    assert "No such file" in said.err and "partial" not in said.err


def test_a_file_that_is_cut_or_changed_at_any_byte_is_refused(file):
    text = file.read_bytes()

    def refusal(changed):
        with pytest.raises(Refused) as raised:
            list(Import(io.BytesIO(changed), "it").chunks(quiet))
        return str(raised.value)

    for at in range(1, len(text) - 1):
        assert "cut short" in refusal(text[:at])
        line = text.count(b"\n", 0, at) + 1
        said = refusal(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        assert f"line {line} " in said or (line == 1 and "does not begin" in said)


def replaced(old, new):
    return lambda lines: signed(line.replace(old, new) for line in lines)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda lines: b"", "is empty"),
        (lambda lines: b"".join(lines[:-1]), "is cut short after line 10"),
        (lambda lines: b"".join(lines).replace(b"two", b"2"), "line 7 of standard input fails"),
        (lambda lines: b"".join(lines[:3] + lines[4:]), "line 4 of standard input fails"),
        (lambda lines: b"".join(lines * 2), "ends the export, but more follows"),
        (lambda lines: b"".join(lines[2:]), "does not begin as"),
        (lambda lines: gzip.compress(b"".join(lines)), "is compressed"),
        (lambda lines: b"".join(lines).decode().encode("utf-16"), "UTF-16"),
        (replaced(b'_export":2', b'_export":3'), "upgrade durafold"),
        (replaced(b'"log":"', b'"log":"../'), "is malformed"),
        (replaced(b'"seq":4', b'"seq":5'), "has event 5, where 4 belongs"),
        (replaced(b'"commit":3', b'"commit":2'), "continues commit 2"),
        (replaced(b'"last":"old"', b'"last":"a"'), "a part of the base that is out of order"),
        (lambda lines: signed(lines[:4] + lines[3:]), "a part of the base that is out of order"),
        (replaced(b'"instances"', b'"things"'), "malformed base"),
        (replaced(b'{"line":"two"}', b"2"), "its data is impossible"),
        (replaced(b'"two"', b'"\xff"'), "is not UTF-8"),
        (replaced(b'"two"', b"[" * 100_000), "is not an event"),
        (replaced(b'"end":6', b'"end":7'), "ends the log at event 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spoilt_file_is_refused_and_leaves_no_log(file, tmp_path, spoil, complaint):
    text = spoil(file.read_bytes().splitlines(keepends=True))
    said = invoke("import", "-", "--data-dir", tmp_path / "copy", given=text, status=1)
    assert complaint in said.err
    assert not list(tmp_path.glob("copy/log*/*")) and holds_nothing(tmp_path / "copy")


def test_an_endless_line_is_refused(file, monkeypatch):
    monkeypatch.setattr(transfer, "_ENTRY_BYTES", 100)
    said = invoke("import", file, "--data-dir", file.parent / "copy", status=1)
    assert "has more than 100 bytes" in said.err


def test_converted_line_endings_do_no_harm(data, file, tmp_path):
    text = b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    invoke("import", "-", "--data-dir", tmp_path / "copy", given=text)
    assert whole(open_source(tmp_path / "copy")) == whole(open_source(data))


def test_import_takes_only_an_empty_log_that_nobody_has_open(data, file, tmp_path):
    before = contents(data)
    assert "has events, up to 6" in invoke("import", file, "--data-dir", data, status=1).err
    assert contents(data) == before
    with open_engine(tmp_path / "empty", MACHINES):
        assert (
            "stop it first"
            in invoke("import", file, "--data-dir", tmp_path / "empty", status=1).err
        )
    invoke("import", file, "--data-dir", tmp_path / "empty")
    assert whole(open_source(tmp_path / "empty")) == whole(open_source(data))


def test_import_leaves_a_projects_own_log_folder_alone(file, tmp_path):
    (tmp_path / "app/log").mkdir(parents=True)
    (tmp_path / "app/log/production.log").write_text("mine")
    assert "production.log" in invoke("import", file, "--data-dir", tmp_path / "app", status=1).err
    assert (tmp_path / "app/log/production.log").read_text() == "mine"


def test_a_killed_import_leaves_no_log_and_can_be_repeated(tmp_path):
    fill(tmp_path / "data", 100)
    text, copy = invoke("export", "--data-dir", tmp_path / "data").out, tmp_path / "copy"
    with started([*DURAFOLD, "import", "-", "--data-dir", copy]) as importer:
        importer.stdin.write(text[:-100])
        importer.stdin.flush()
        eventually(lambda: sum(map(len, contents(copy).values())) > 500_000)
        assert (
            "stop it first" in invoke("import", "-", "--data-dir", copy, given=text, status=1).err
        )
    assert importer.returncode == -9 and holds_nothing(copy)
    assert "unfinished import" in invoke("doctor", "--data-dir", copy).out
    invoke("import", "-", "--data-dir", copy, given=text)
    assert whole(open_source(copy)) == whole(open_source(tmp_path / "data"))
    assert not (copy / "log.loading").exists()


def test_a_killed_import_into_postgresql_leaves_no_log_and_can_be_repeated(tmp_path, place):  # noqa: F811
    def sessions():  # Those that have written events, and not committed them.
        return place.server.sql(
            "SELECT 1 FROM pg_stat_activity "
            "WHERE state = 'idle in transaction' AND query LIKE 'SELECT append_events%'"
        )

    fill(tmp_path / "data", 100)
    text = invoke("export", "--data-dir", tmp_path / "data").out
    with started([*DURAFOLD, "import", "-", "--data-dir", place.url]) as importer:
        importer.stdin.write(text[:-100])
        importer.stdin.flush()
        eventually(sessions)
        assert holds_nothing(place.url)
    eventually(lambda: not sessions())
    assert importer.returncode == -9 and holds_nothing(place.url)
    invoke("import", "-", "--data-dir", place.url, given=text)
    assert invoke("export", "--data-dir", place.url).out == text


def test_an_export_to_a_descriptor_keeps_what_the_shell_has_put_there(data, file, tmp_path):
    with (tmp_path / "both").open("ab", 0) as both:
        both.write(b"earlier\n")
        invoke("export", f"/dev/fd/{both.fileno()}", "--data-dir", data)
    assert (tmp_path / "both").read_bytes() == b"earlier\n" + file.read_bytes()


@pytest.mark.parametrize(
    ("mishap", "existing"),
    [("kill", False), ("power cut", True), ("all unsynced lost", False), ("disk error", True)],
)
def test_an_import_is_all_or_nothing_at_every_system_call(data, mishap, existing):
    wanted = identity, base, entries = whole(open_source(data))

    def load(disk):
        store = FileStore(Folder(disk, ROOT), SeededHost(disk).new_id, 300)
        try:
            store.load(identity, base, [entries[:2], entries[2:]])
        finally:
            store.close()

    def found(drive):
        try:
            log = whole(FileSource(Folder(SimulatedDisk(drive), ROOT)))
        except LogMissing:
            return None
        return log if log[1] or log[2] else None

    outcomes = set()
    for call in itertools.count(1):
        drive = Drive()
        if existing:
            with Writer(SimulatedDisk(drive)):
                pass
        disk = SimulatedDisk(drive)
        (disk.fail_at if mishap == "disk error" else disk.crash_at)(call)
        try:
            load(disk)
            done = True
        except (Crash, Error, OSError):
            done = False
        finished = disk.calls < call
        disk.kill()
        if mishap == "power cut":
            drive.power_cut(random.Random(call).randrange)
        elif mishap == "all unsynced lost":
            drive.power_cut(nothing_unsynced)
        outcomes.add(found(drive) is None)
        if found(drive) is None and not done:
            load(SimulatedDisk(drive))
        assert found(drive) == wanted, call
        if finished:
            break
    assert outcomes == {True, False}


def test_memory_does_not_grow_with_the_log(tmp_path):
    fill(tmp_path / "data", 1500)
    invoke("export", os.devnull, "--data-dir", tmp_path / "data")  # Imports are not to count.
    tracemalloc.start()
    try:
        invoke("export", tmp_path / "file", "--data-dir", tmp_path / "data")
        invoke("import", tmp_path / "file", "--data-dir", tmp_path / "copy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "file").stat().st_size / 2
    assert open_source(tmp_path / "copy").last_seq() == 1500


def test_export_is_quiet_on_a_closed_pipe_and_does_without_trio(tmp_path):
    fill(tmp_path / "data", 100)
    argv = [
        DURAFOLD[0],
        "-X",
        "importtime",
        *DURAFOLD[1:],
        "export",
        "--data-dir",
        tmp_path / "data",
    ]
    with started(argv, stderr=subprocess.PIPE) as exporter:
        exporter.stdout.close()
        said = exporter.stderr.read().splitlines()
        assert exporter.wait() == 0
    assert all(line.startswith("import time:") and not line.endswith(" trio") for line in said)


KILLED_EXPORT = """
    import signal
    from durafold.log.file.disk import Disk
    from durafold_projections.cli.main import main
    with open_engine(sys.argv[1], [journal]) as engine:
        engine.send(journal, "k", write("a"))
    Disk.sync = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    sys.argv[1:] = ["export", sys.argv[2], "--data-dir", sys.argv[1]]
    main()
"""


def test_an_export_that_is_killed_leaves_nothing_behind(tmp_path):
    (backups := tmp_path / "backups").mkdir()
    with program(KILLED_EXPORT, tmp_path / "data", backups / "log.jsonl") as exporting:
        assert exporting.wait() == -9
    assert list(backups.iterdir()) == []
