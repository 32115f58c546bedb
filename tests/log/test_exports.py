"""Exports of format 1, and exports and imports that meet another process at work."""

import contextlib
import json
import os
import time
import zlib
from types import SimpleNamespace

import msgspec
import pytest

from durafold import Refused
from durafold.log import transfer
from durafold.log.file import loading
from durafold.log.file.disk import Disk
from durafold.log.reading import open_source, read_log
from tests.log.obstacles import FORMAT_1, locked, with_a_stale_watermark
from tests.support.hosts import Writer, read_lines
from tests.support.invoking import invoke
from tests.support.machines import everything
from tests.support.stored import entries_in, exported, load


def lines_of_format_1():
    """The recorded log as its release exports it, less the checks."""
    header, base = map(json.loads, (FORMAT_1 / "log/base").read_bytes().splitlines())
    del base["check"]
    events = [json.loads(msgspec.json.encode(it)) for it in entries_in(FORMAT_1)]
    bounds = {"first_seq": events[0]["seq"], "last_seq": events[-1]["seq"]}
    first = {"durafold_export": 1, "log": header["log"], **bounds}
    return [first, {"base": base}, *events, {"end": events[-1]["seq"]}]


def with_checks(lines):
    text, crc = b"", 0
    for line in lines:
        crc = zlib.crc32(body := msgspec.json.encode(line)[:-1], crc)
        text += b'%b,"check":"%08x"}\n' % (body, crc)
    return text


def instead_of_pausing(monkeypatch, module, action):
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: action())
    monkeypatch.setattr(module, "time", clock)


def pieces(export):
    return b"".join(export.pieces(lambda done, total: None))


def test_a_compacted_export_of_format_1_is_imported_with_its_states_and_effects(tmp_path):
    invoke("import", "-", "--data-dir", tmp_path, given=with_checks(lines_of_format_1()))
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    fold = read_log(tmp_path, everything)
    states = {it.name: fold.states(it) for it in everything}
    assert json.loads(msgspec.json.encode(states)) == expected["states"]
    assert json.loads(msgspec.json.encode(fold.pending_effects())) == expected["pending"]


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda lines: lines[0].update(last_seq=0), "line 1 .* last_seq that lies before"),
        (lambda lines: lines[1]["base"].update(seq=1), "line 2 .* has a base at event 1, not"),
    ],
    ids=["ends before it starts", "base of another event"],
)
def test_an_export_that_contradicts_itself_is_refused_by_line(tmp_path, spoil, problem):
    spoil(lines := lines_of_format_1())
    with pytest.raises(Refused, match=problem):
        load(tmp_path, with_checks(lines))
    assert not os.listdir(tmp_path)


def test_an_export_starts_from_the_base_that_a_compaction_installs_as_it_begins(tmp_path):
    with Writer(Disk(), tmp_path / "a") as writer:
        writer.write("a", "b")
        with contextlib.closing(open_source(tmp_path / "a")) as source:

            def outdated_base():
                del source.base
                base = source.base()
                writer.compact()
                writer.write("c")
                return base

            source.base = outdated_base
            export = transfer.Export(source)
            load(tmp_path / "b", pieces(export))
    assert (export.header.first_seq, export.header.last_seq) == (3, 3)
    assert read_lines(Disk(), tmp_path / "b") == ("a", "b", "c")


def test_an_export_waits_for_a_writer_that_is_recovering_the_last_events(tmp_path, monkeypatch):
    whole = exported(with_a_stale_watermark(tmp_path))
    with contextlib.closing(open_source(tmp_path)) as source:
        export = transfer.Export(source)
        with locked(tmp_path) as release:
            instead_of_pausing(monkeypatch, transfer, release)
            assert pieces(export) == whole


def test_an_export_fails_rather_than_leave_out_what_a_stuck_writer_hides(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_PATIENCE_SECONDS", -1)
    with contextlib.closing(open_source(with_a_stale_watermark(tmp_path))) as source:
        export = transfer.Export(source)
        with locked(tmp_path), pytest.raises(Refused, match="up to event 2: try again"):
            pieces(export)


@pytest.fixture
def export(tmp_path):
    with Writer(Disk(), tmp_path / "original") as writer:
        writer.write("a", "b")
    (tmp_path / "copy").mkdir()
    return exported(tmp_path / "original")


def test_an_import_waits_for_a_reader_that_looks_at_the_folder(tmp_path, export, monkeypatch):
    with locked(tmp_path / "copy", shared=True) as release:
        instead_of_pausing(monkeypatch, loading, release)
        load(tmp_path / "copy", export)
    assert exported(tmp_path / "copy") == export


def test_an_import_that_never_gets_the_lock_leaves_the_folder_empty(tmp_path, export, monkeypatch):
    instead_of_pausing(monkeypatch, loading, lambda: None)
    with locked(tmp_path / "copy", shared=True), pytest.raises(Refused, match="stop it first"):
        load(tmp_path / "copy", export)
    assert not list(tmp_path.glob("copy/log/*")) + list(tmp_path.glob("copy/log.loading"))
    load(tmp_path / "copy", export)
    assert exported(tmp_path / "copy") == export
