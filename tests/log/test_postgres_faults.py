"""A log in PostgreSQL, when its rows, its connection or an older engine are in the way."""

import contextlib

import pytest

from durafold import CorruptLog, LogMissing, Refused, Unreachable
from durafold.blocking import open_engine
from durafold.log.following import stretches
from durafold.log.host_id import this_host
from durafold.log.location import find
from durafold.log.postgres.connection import Connection, lock_key
from durafold.log.reading import open_source, open_store, read_log
from tests.log.test_postgres import fill, restore_recording
from tests.support.machines import journal, write
from tests.support.postgres import place, relay
from tests.support.stored import entries_in, exported, load

__all__ = ["place", "relay"]


@contextlib.contextmanager
def older_engine(place):
    """The session of an engine of schema 1, which shares the lock "presence"."""
    with contextlib.closing(Connection(address := find(place.url), writable=True)) as session:
        session.call(("SELECT pg_advisory_lock_shared($1)", lock_key(address, "presence")))
        yield
        session.call(("SELECT pg_advisory_unlock_all()",))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE {}.revisions SET crc = crc + 1", "`revisions` fails its checksum"),
        ("UPDATE {}.events SET entry = left(entry, 20) WHERE seq = 2", "event 2.* its checksum"),
    ],
    ids=["revision", "event"],
)
def test_a_row_that_was_changed_is_named_as_damage(place, damage, problem):
    fill(place.url)
    place.sql(damage)
    with pytest.raises(CorruptLog, match=problem):
        read_log(place.url, [journal], use_table=False)


@pytest.mark.parametrize("rows", ["true", "last_seq = 0"], ids=["all", "the first"])
def test_an_engine_does_not_open_a_log_that_has_lost_appends(place, rows):
    fill(place.url)
    place.sql(f"DELETE FROM {{}}.appends WHERE {rows}")
    with (
        pytest.raises(CorruptLog, match=r"`appends` .*are missing"),
        open_engine(place.url, [journal]) as engine,
    ):
        engine.send(journal, "k", write("refused"))
    assert place.sql("SELECT max(seq) FROM {}.events") == [(3,)]


@pytest.mark.parametrize("rows", ["true", "last_seq = 0"], ids=["all", "the first"])
def test_a_store_that_is_open_notices_that_appends_were_lost(place, rows):
    fill(place.url)
    with contextlib.closing(open_store(place.url)) as store:
        assert store.prepare() and store.look([], 0).outlook.seq == 3
        place.sql(f"DELETE FROM {{}}.appends WHERE {rows}")
        with pytest.raises(CorruptLog, match=r"`appends` .*are missing"):
            store.look([], 0)


def test_schema_1_is_not_migrated_for_upkeep_while_an_older_engine_is_connected():
    place = restore_recording(1)
    with contextlib.closing(open_store(place.url)) as store:
        assert store.prepare()
        with older_engine(place), pytest.raises(Refused, match="older"):
            store.migrate()
        assert place.sql("SELECT version FROM {}.log") == [(1,)]
        store.migrate()
    assert place.sql("SELECT version FROM {}.log") == [(2,)]


def test_an_import_is_refused_while_an_older_engine_is_connected(place, tmp_path):
    fill(tmp_path)
    with older_engine(place), pytest.raises(Refused, match="stop it first"):
        load(place.url, exported(tmp_path))
    load(place.url, exported(tmp_path))
    assert entries_in(place.url) == entries_in(tmp_path)


def test_an_import_that_loses_its_connection_midway_is_known_to_have_left_nothing(
    place, relay, tmp_path
):
    fill(tmp_path)

    def chunks():
        yield (entries := entries_in(tmp_path))[:1]
        relay.cut()
        yield entries[1:]

    with contextlib.closing(open_store(place.at(relay))) as store, pytest.raises(Unreachable):
        store.load("copy", None, chunks(), [])
    with pytest.raises(LogMissing):
        open_source(place.url)


def test_a_reader_that_does_not_follow_fails_when_the_server_goes_away(place, relay):
    fill(place.url)
    with contextlib.closing(open_source(place.at(relay))) as source:
        read = stretches(source, 0, follow=False, on_gap=pytest.fail)
        assert [it.seq for entries, _ in read for it in entries] == [1, 2, 3]
        relay.cut()
        with pytest.raises(Unreachable):
            list(stretches(source, 0, follow=False, on_gap=pytest.fail))


def test_a_connection_that_was_closed_says_so_and_sends_nothing(place):
    fill(place.url)
    connection = Connection(find(place.url), writable=True)
    connection.close()
    with pytest.raises(Unreachable, match="it was closed"):
        connection.call(("DELETE FROM events",))
    assert len(entries_in(place.url)) == 3


def test_a_statement_larger_than_the_buffers_of_the_socket_arrives_whole(place):
    with contextlib.closing(Connection(find(place.url), writable=True)) as connection:
        asking = ("SELECT length($1::bytea)::text", bytes(16 << 20))
        assert connection.call(asking) == [[b"%d" % (16 << 20)]]


def test_a_host_goes_by_the_name_that_its_environment_gives_it(monkeypatch):
    monkeypatch.setenv("DURAFOLD_HOST_ID", "north-1.example")
    assert this_host.__wrapped__() == "north-1.example"  # Past the cache, which other tests share.
