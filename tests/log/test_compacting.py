"""The base is built as a stream, and must say what a plain replay says."""

import contextlib
import errno
import random
import shutil
import tempfile
import tracemalloc

import pytest
from msgspec import Raw

from durafold import DiskFull, Machine, Send, StorageError
from durafold.blocking import open_engine
from durafold.log import base, compacting, sorting
from durafold.log.compacting import next_base
from durafold.log.entry import Entry
from durafold.log.reading import open_source, open_store, read_log
from durafold.log.sorting import Sorter
from durafold.log.transfer import Export, Import
from durafold.testing.drive import os_error
from tests.support.machines import (
    Journal,
    Want,
    Written,
    decide_journal,
    diary,
    everything,
    evolve_journal,
    journal,
    task,
    write,
)

DAY = 86_400 * 10**6


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sorting, "_RUN_BYTES", 3000)
    monkeypatch.setattr(sorting, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(base, "PART_BYTES", 400)
    monkeypatch.setattr(compacting, "_AT_ONCE", 3)


def written(seq, key, **more):
    return Entry(seq, more.pop("at", 1), "journal", key, "Written", Raw(b'{"line":"x"}'), **more)


def test_entries_are_sorted_by_instance_and_keep_their_order_within_one(small, tmp_path):
    chance = random.Random(0)
    entries = [written(seq, chance.choice("abcé\U0001f600\uffff")) for seq in range(1, 200)]
    with contextlib.closing(Sorter(str(tmp_path))) as sorter:
        for start in range(0, 200, 7):
            sorter.add(entries[start : start + 7])
        assert list(sorter) == sorted(entries, key=lambda it: it.key)
        assert len(sorter._runs) > 5 and not list(tmp_path.iterdir())


def test_a_sort_that_the_disk_fails_says_so(small, monkeypatch):
    def fail(*arguments):
        raise os_error(errno.EIO)

    entries = [written(seq, "k") for seq in range(1, 50)]
    with contextlib.closing(Sorter(None)) as sorter, monkeypatch.context() as patch:
        sorter.add(entries)
        patch.setattr("os.pread", fail)
        with pytest.raises(StorageError, match="sort the events"):
            list(sorter)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with contextlib.closing(Sorter(None)) as sorter, pytest.raises(DiskFull):
        sorter.add(entries)


def seen(data):
    fold = read_log(data, everything, use_table=False)
    return [list(fold.states(it).items()) for it in everything], fold.pending_effects()


@pytest.mark.parametrize("seed", range(2))
def test_no_compaction_changes_a_state_an_effect_an_answer_or_the_order(small, tmp_path, seed):
    chance, answers = random.Random(seed), {}
    for round in range(3):
        with open_engine(tmp_path, everything) as engine:
            for sends, (id, first) in answers.items():
                again = engine.send_all(sends, command_id=id)
                assert [(it.duplicate, it.events, it.version) for it in again] == [
                    (True, it.events, it.version) for it in first
                ]
            for number in range(15):
                key, id = chance.choice("abcdefg"), f"{round} {number}"
                sends = (
                    Send(chance.choice([journal, diary]), key, write(*[id] * chance.randrange(6))),
                    Send(task, key, Want(id)),
                )
                answers[sends] = id, engine.send_all(sends, command_id=id)
            before = seen(tmp_path)
            engine.compact()
        assert seen(tmp_path) == before
        shutil.rmtree(tmp_path / "table", ignore_errors=True)


class Lines(tuple):
    """No JSON gives it back."""


def evolve_oddly(state, event: Written):
    return Journal(Lines((*state.lines, event.line)))


def test_a_long_history_whose_state_cannot_be_stored_is_kept_as_its_events(small, tmp_path):
    odd = Machine("odd", Journal, decide_journal, evolve_oddly)
    with open_engine(tmp_path, [odd]) as engine:
        engine.send(odd, "k", write(*"erased"))
        engine.erase(odd, "k")
        for lines in ("abcdefg", "h", "ijklm"):
            engine.send(odd, "k", write(*lines))
            engine.compact()
    lines = read_log(tmp_path, [odd], use_table=False).state(odd, "k").lines
    assert (type(lines), "".join(lines)) == (Lines, "abcdefghijklm")


def compact(data, machines, now):
    with contextlib.closing(open_store(data)) as store:
        assert store.prepare() and store.try_lock()
        list(store.cursor(store.last_seq()).chunks())
        with contextlib.closing(store.upkeep()) as upkeep:
            with next_base(store, machines, store.compaction_point(0), now) as new:
                upkeep.draft(new)
            upkeep.install()
            upkeep.sweep()


def fill(data, chunks):
    with contextlib.closing(open_store(data)) as store:
        store.load("some-log", None, chunks)


def test_a_base_keeps_the_command_ids_of_seven_days_and_always_those_of_the_window(tmp_path):
    machine = Machine("journal", Journal, decide_journal, evolve_journal, command_window=2)
    fill(tmp_path, [[written(n, f"k{n}", at=n * DAY, command_id="id") for n in range(1, 7)]])
    for day, kept in [(7, "123456"), (10, "3456"), (100, "56"), (200, "56")]:
        compact(tmp_path, [machine], day * DAY)
        with contextlib.closing(open_source(tmp_path)) as source:
            (part,) = source.base().tables("journal")
        assert [it.key for it in part.remembered] == [f"k{n}" for n in kept]
        assert len(part.instances) == 6


def test_a_machine_that_is_only_in_the_base_is_carried_over_without_its_code(tmp_path):
    fill(tmp_path, [[written(1, "k")]])
    compact(tmp_path, [journal], 0)
    compact(tmp_path, [diary], 0)
    assert read_log(tmp_path, [journal]).state(journal, "k").lines == ("x",)


def peaks(folder, count):
    def quiet(done, total):
        pass

    def export():
        with contextlib.closing(open_source(folder / "data")) as source, file.open("wb") as out:
            out.writelines(Export(source).pieces(quiet))

    def load():
        with file.open("rb") as text, contextlib.closing(open_store(folder / "copy")) as store:
            given = Import(text, "it")
            store.load(given.header.log, given.base, given.chunks(quiet), given.revisions)

    file, starts = folder / "export", range(1, count, 500)
    fill(folder / "data", ([written(n, f"{n:0100}") for n in range(it, it + 500)] for it in starts))
    for work in (lambda: compact(folder / "data", [journal], 0), export, load):
        tracemalloc.start()
        try:
            work()
            yield tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.thorough
def test_compaction_export_and_import_need_no_memory_for_each_instance(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_RUN_BYTES", 1 << 20)
    few, many = list(peaks(tmp_path / "few", 5000)), list(peaks(tmp_path / "many", 20_000))
    assert all(more - less < 15_000 * 30 for less, more in zip(few, many, strict=True)), (few, many)
