"""What every store must do. It runs on the real disk, the simulated one and PostgreSQL."""

import contextlib
import copy
import uuid

import pytest
from msgspec import Raw

from durafold import HistoryCompacted, LogMissing, Refused
from durafold.core import notices
from durafold.log.base import BaseReplaced, Maker, NewBase, StoredInstance, into_parts
from durafold.log.entry import Entry, Opened
from durafold.log.erasure import Erasing, Target
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.file.store import FileStore
from durafold.log.reading import open_store
from durafold.log.server import Proposal
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support import postgres
from tests.support.stored import whole_base

_FOLDERS = ["real disk", "simulated disk"]
in_a_folder = pytest.mark.parametrize("connect", _FOLDERS, indirect=True)
on_a_server = pytest.mark.parametrize("connect", ["postgresql"], indirect=True)


@pytest.fixture(params=[*_FOLDERS, "postgresql"])
def connect(request, tmp_path):
    """Each call gives another process's store on the same log."""
    drive, stores, schema = Drive(), [], postgres.fresh_schema()

    def open_one():
        if request.param == "postgresql":
            return open_store(postgres.shared().url(schema=schema, lease=60))
        disk = Disk() if request.param == "real disk" else SimulatedDisk(drive)
        return FileStore(Folder(disk, str(tmp_path / "a/b")), lambda: str(uuid.uuid4()), 1000)

    def connect(prepare=True):
        stores.append(store := open_one())
        if prepare:
            assert store.prepare()
            follow = store.cursor if isinstance(store, FileStore) else store.reader
            store.position = follow(store.first_seq() - 1)
        return store

    yield connect
    for store in stores:
        store.close()


def entry(seq, **more):
    return Entry(seq, 5, "m", "k", "T", Raw(b'{"n":%d}' % seq), **more)


def drain(reader):
    return [entry for chunk in reader.chunks() for entry in chunk]


@contextlib.contextmanager
def turn(store):
    """Gives what others have appended. A server has no lock to hold."""
    if isinstance(store, FileStore):
        assert store.try_lock()
        yield drain(store.position)
        store.unlock()
    else:
        yield drain(store.position)
        store.look([], 0)


def propose(store, *entries, fences=()):
    store.look([], 0)
    return store.commit(Proposal(list(map(copy.copy, entries)), [], [], [], [], (), fences), 0)


def append(store, *entries):
    with turn(store) as caught_up:
        if isinstance(store, FileStore):
            store.append(list(entries))
        else:
            assert propose(store, *entries).outcome == "done"
            drain(store.position)
    return caught_up


def fill(store, count):
    for seq in range(1, count + 1):
        append(store, entry(seq))


def test_there_is_no_log_until_it_is_prepared(connect):
    with pytest.raises(LogMissing):
        connect(prepare=False).identity()


def test_a_new_log_is_empty_and_has_one_identity(connect):
    one, other = connect(), connect()
    assert (drain(one.reader(0)), one.first_seq(), one.last_seq(), one.base()) == ([], 1, 0, None)
    assert one.identity() == other.identity()


def test_entries_come_back_whole_and_in_order(connect):
    opened = (Opened("id", "Effect", Raw(b'{"check":"0"}')),)
    entries = [
        entry(1, v=3, command="C", cause='a\nb,"check":"', command_id="\u2028\0", opened=opened),
        entry(2, commit=1, part=1, closed=("id",)),
    ]
    append(connect(), *entries)
    assert drain(connect().reader(0)) == entries


def test_a_reader_can_start_after_any_sequence_number(connect):
    fill(store := connect(), 40)
    append(store, entry(41), entry(42, commit=41))
    assert not isinstance(store, FileStore) or len(store.folder.numbers()) > 3
    for after in range(45):
        assert [it.seq for it in drain(store.reader(after))] == list(range(after + 1, 43))
    assert store.last_seq() == 42


def test_a_reader_goes_on_from_where_it_stopped_across_segments(connect):
    store, reader = connect(), connect().reader(0)
    for seq in range(1, 40):
        append(store, entry(seq))
        assert (drain(reader), drain(reader), reader.caught_up) == ([entry(seq)], [], True)


def test_a_commit_larger_than_a_segment_and_a_read_comes_in_one_chunk(connect):
    entries = [entry(seq, cause="x" * 500) for seq in range(1, 1000)]
    append(connect(), *entries)
    assert list(connect().reader(0).chunks()) == [entries]


def test_writers_that_take_turns_each_catch_up_with_the_other(connect):
    stores = [connect(), connect()]
    for seq in range(1, 40):
        assert append(stores[seq % 2], entry(seq)) == ([entry(seq - 1)] if seq > 1 else [])


@in_a_folder
def test_the_lock_admits_one_and_names_it(connect):
    one, other = connect(), connect()
    assert one.try_lock() and not other.try_lock()
    assert "process" in other.holder()
    one.unlock()
    assert other.try_lock()


@in_a_folder
def test_a_busy_writer_cannot_get_in_ahead_of_a_waiter(connect):
    busy, waiter = connect(), connect()
    assert busy.try_lock() and not waiter.try_lock()
    busy.unlock()
    assert not busy.try_lock()
    assert waiter.try_lock()


@in_a_folder
def test_a_waiter_that_stops_polling_does_not_block_the_others_for_long(connect):
    busy, waiter = connect(), connect()
    assert busy.try_lock() and not waiter.try_lock()
    busy.unlock()
    assert any(busy.try_lock() for _ in range(50))


@in_a_folder
def test_reading_goes_on_while_a_writer_holds_the_lock(connect):
    fill(store := connect(), 3)
    assert store.try_lock()
    assert len(drain(connect().reader(0))) == 3


@in_a_folder
def test_a_shard_has_one_claimant_at_a_time(connect):
    one, other = connect(), connect()
    claim = one.claim("m", 3)
    assert claim.valid() and other.claim("m", 3) is None
    for free in (other.claim("m", 4), other.claim("n", 3)):
        free.release()
    claim.release()
    other.claim("m", 3).release()


@on_a_server
def test_a_server_numbers_the_events_and_the_commits_that_they_are_in(connect):
    stores = [connect(), connect()]
    for store in stores:
        assert propose(store, entry(70), entry(71, commit=70), entry(72)).outcome == "done"
    found = [(it.seq, it.commit) for it in drain(stores[0].reader(0))]
    assert found == [(1, 0), (2, 1), (3, 0), (4, 0), (5, 4), (6, 0)]


@on_a_server
def test_a_session_that_has_ended_fences_a_commit(connect):
    session = (store := connect()).begin_session()
    assert propose(store, entry(1), fences=[session.id]).outcome == "done"
    store.end_session(session)
    assert propose(store, entry(2), fences=[session.id]).outcome == "fenced"
    assert store.last_seq() == 1


def base_at(seq, state=b'"its state"'):
    items = [(key, StoredInstance(Raw(state), 1, None)) for key in "jk"]
    parts = [part for item in items for part in into_parts("m", 1, [item])]
    return NewBase(seq, {"m": Maker(1, "reducer", 0, seq)}, parts)


def compact(store, keep_bytes):
    with contextlib.closing(store.upkeep()) as upkeep:
        with turn(store):
            upkeep.draft(base := base_at(store.compaction_point(keep_bytes)))
            upkeep.install()
        upkeep.sweep()
    drain(store.position)
    return base


def test_compaction_keeps_the_base_and_the_events_after_it(connect):
    fill(store := connect(), 60)
    base = compact(store, 2500)
    assert 30 < base.seq < 55
    other = connect()
    assert (whole_base(other.base()), other.first_seq()) == (base, base.seq + 1)
    assert [it.seq for it in drain(other.reader(base.seq))] == list(range(base.seq + 1, 61))
    with pytest.raises(HistoryCompacted):
        other.reader(base.seq - 1)


def test_a_reader_that_compaction_outran_is_told_and_one_that_had_read_it_all_goes_on(connect):
    fill(store := connect(), 5)
    behind, level = store.reader(0), store.reader(0)
    drain(level)
    assert compact(store, 0).seq == 5
    append(store, entry(6))
    assert drain(level) == [entry(6)]
    with pytest.raises(HistoryCompacted, match="before 6"):
        drain(behind)


def test_a_store_says_when_its_history_nears_a_limit(connect):
    fill(store := connect(), 60)
    assert store.outgrown(8000)
    compact(store, 4000)
    assert not store.outgrown(8000)


def test_a_selection_gives_one_machine_key_or_instance_and_goes_on_later(connect):
    store = connect()
    # The last two have the same CRC-32.
    keys = ["k", "\0", "\u00e9" * 1024, "plumless", "buckeroo"]
    entries = [
        Entry(seq, 5, "mn"[seq % 2], keys[seq % 5], "T", Raw(b'{"key":"k"}'))
        for seq in range(1, 61)
    ]
    filters = [(machine, key) for machine in (None, "m", "other") for key in (None, *keys)]
    append(store, *entries[:30])
    selections = [store.select(7, *it) for it in filters]
    found = [drain(it) for it in selections]
    append(store, *entries[30:])
    for (machine, key), selection, first in zip(filters, selections, found, strict=True):
        wanted = [
            it for it in entries[7:] if machine in (None, it.machine) and key in (None, it.key)
        ]
        assert (first + drain(selection), selection.seq) == (wanted, 60)


@pytest.mark.parametrize("size", [1, 1500])
def test_a_long_history_comes_in_several_lists_that_split_no_commit(connect, size):
    store, count = connect(), 9000 if size == 1 else 3000
    for first in range(1, count, 300):
        commit = [entry(seq, cause="x" * size, commit=first) for seq in range(first, first + 300)]
        append(store, *commit)
    for reader in (store.reader(0), store.select(0, "m", None), store.select(0, None, "k")):
        chunks = [chunk for chunk in reader.chunks() if chunk]
        assert [it.seq for chunk in chunks for it in chunk] == list(range(1, count + 1))
        assert all(len(chunk) % 300 == 0 for chunk in chunks)
    assert len(chunks) > 1


@pytest.mark.parametrize("base", [None, base_at(7)])
def test_a_loaded_log_has_the_identity_base_and_entries_it_was_given(connect, base):
    start = base.seq if base else 0
    chunks = [[entry(start + 1)], [entry(start + 2), entry(start + 3, commit=start + 2)]]
    connect(prepare=False).load("its identity", base, iter(chunks))
    store = connect()
    assert (store.identity(), whole_base(store.base())) == ("its identity", base)
    assert append(store, entry(start + 4)) == [*chunks[0], *chunks[1]]
    with pytest.raises(Refused) as refusal:
        connect(prepare=False).load("another", None, [])
    assert refusal.value.code in ("log_not_empty", "log_in_use")
    assert store.last_seq() == start + 4


def test_a_load_that_fails_leaves_no_log(connect):
    def chunks():
        yield [entry(1)]
        raise KeyError

    with pytest.raises(KeyError):
        connect(prepare=False).load("its identity", None, chunks())
    with pytest.raises(LogMissing):
        connect(prepare=False).identity()


def test_one_process_at_a_time_may_rewrite_the_past(connect):
    one, other = connect(), connect()
    with contextlib.closing(one.upkeep()):
        assert other.upkeep() is None and one.upkeep() is None
    other.upkeep().close()


def test_a_draft_changes_nothing_and_a_replaced_base_says_so(connect):
    fill(store := connect(), 5)
    first, other = compact(store, 0), connect()
    with contextlib.closing(store.upkeep()) as upkeep:
        upkeep.draft(base_at(5, b'"dropped"'))
    old = other.base()
    assert whole_base(old) == first
    with contextlib.closing(store.upkeep()) as upkeep:
        upkeep.draft(second := base_at(5, b'"next state"'))
        upkeep.install()
        upkeep.sweep()
    with pytest.raises(BaseReplaced, match="try again"):
        old.check()
    assert whole_base(other.base()) == second
    found = [list(other.base().only("m", key).instances) for key in "ajkz"]
    assert found == [[], ["j"], ["k"], []]


@in_a_folder
def test_the_note_of_an_erasure_is_kept_until_it_is_taken_back(connect):
    store, other = connect(), connect()
    assert store.try_lock() and drain(store.position) == []
    for note in (None, Erasing(1, 2, 3), Erasing(2, 4, 3), None):
        store.note_erasing(note)
        assert other.erasing() == note


def scrub(store, key, seq):
    with turn(store):
        store.seal(seq)
    with contextlib.closing(store.upkeep()) as upkeep:
        upkeep.scrub({("m", key): Target(seq, [1, seq - 1])})


def mixed(seq, size=0):
    """The first two keys have the same CRC-32."""
    machine, key = [("m", "plumless"), ("m", "buckeroo"), ("n", "plumless")][seq % 3]
    return Entry(seq, 5, machine, key, "T", Raw(b'{"n":"%b"}' % (b"x" * size)), cause="a cause")


def after_the_scrub(entries, before):
    return [
        Entry(it.seq, 5, "m", "plumless", notices.PLACEHOLDER, Raw(b"{}"))
        if it.seq % 3 == 0 and it.seq < before
        else it
        for it in entries
    ]


def test_a_scrub_leaves_placeholders_of_one_instance_up_to_its_erasure(connect):
    store, entries = connect(), [mixed(seq) for seq in range(1, 901)]
    for start in range(0, 900, 100):
        append(store, *entries[start : start + 100])
    for _ in range(2):
        scrub(store, "plumless", 750)
        assert drain(connect().reader(0)) == after_the_scrub(entries, 750)


@pytest.mark.parametrize("size", [0, 57, 300])
def test_readers_and_idle_writers_anywhere_in_a_scrubbed_history_find_their_place(connect, size):
    store, entries, waiting = connect(), [mixed(seq, size) for seq in range(1, 14)], []
    for it in entries[:-1]:
        append(store, it)
        idle = connect()
        readers = [idle.position, store.reader(0), store.select(0, "m", None)]
        waiting.append((it.seq, idle, readers, store.reader(it.seq)))
        for reader in readers:
            drain(reader)
    scrub(store, "plumless", 13)
    left = after_the_scrub(entries[:-1], 13)
    for seq, _, (_, reader, selection), unused in waiting:
        assert drain(reader) == drain(unused) == left[seq:]
        assert drain(selection) == [it for it in left[seq:] if it.machine == "m"]
    for seq, idle, _, _ in waiting:
        new = mixed(len(left) + 1)
        assert append(idle, new) == left[seq:]
        left.append(new)
    assert drain(connect().reader(0)) == left


def test_a_reader_in_the_middle_of_a_scrubbed_stretch_gives_each_event_once(connect):
    store, entries = connect(), [mixed(seq, 3000) for seq in range(1, 401)]
    store._segment_bytes = 1 << 22
    for start in range(0, 400, 10):
        append(store, *entries[start : start + 10])
    chunks = connect().reader(0).chunks()
    first = next(chunks)
    scrub(store, "plumless", 400)
    rest = [it for chunk in chunks for it in chunk]
    assert rest and rest == after_the_scrub(entries, 400)[len(first) :]
    for after in range(0, 400, 37):
        assert drain(store.reader(after)) == after_the_scrub(entries, 400)[after:]
