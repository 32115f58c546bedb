"""The same machines and front ends, on a log in PostgreSQL."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import Send, aio, blocking
from durafold.log.postgres.connection import Connection
from durafold.log.postgres.store import PostgresStore
from durafold.log.reading import read_log
from durafold.runtime.front_ends.portable import portable
from durafold.runtime.host import Host
from durafold.runtime.reads import Reads
from tests.support.machines import (
    Arm,
    Finish,
    Want,
    Work,
    alarm,
    everything,
    is_done,
    journal,
    task,
    write,
)
from tests.support.programs import eventually


@pytest.fixture
def loops_stay_free(monkeypatch):
    """Fails if a connection is made or used in a thread that is running an event loop."""
    offences = []

    def checked(method):
        def call(*arguments, **options):
            if trio.lowlevel.in_trio_run() or asyncio._get_running_loop():
                offences.append((method.__name__, arguments[1:]))
            return method(*arguments, **options)

        return call

    for name in ("__init__", "_run", "notifiers"):
        monkeypatch.setattr(Connection, name, checked(getattr(Connection, name)))
    yield
    assert not offences


@pytest.fixture
def no_news(monkeypatch):
    """Nothing tells an engine of another's commit until it asks."""
    monkeypatch.setattr(Host, "poll_seconds", 1000)
    monkeypatch.setattr(PostgresStore, "listen", lambda *arguments: None)


async def finish(effect: Work, attempt):
    return Finish(effect.name)


async def use_every_method(engine):
    for _ in range(20):  # Enough for a folder's commits to move onto the loop.
        receipt = await engine.send(journal, "k", write("a"), command_id="1")
        await engine.send(journal, "other", write("a"))
    assert receipt.duplicate and engine.version(journal, "k") == 1
    with pytest.raises(durafold.Refused):
        await engine.send_all([Send(journal, "k", write(it)) for it in ("b", "forbidden")])
    await engine.send_all([Send(task, "k", Want()), Send(alarm, "k", Arm(0.01))])
    await engine.wait(task, "k", is_done)
    await engine.wait(alarm, "k", lambda state: state.rang_at)
    async for record in engine.subscribe(machine=task):
        if record.type == "Finished":
            break
    assert (await engine.retry(), engine.seq, engine.state(journal, "k")) == ([], 25, receipt.state)
    assert await engine.get(journal, "k") == receipt.state
    assert engine.pending_effects(task, "k") == []
    assert await engine.compact() == 26
    with pytest.raises(durafold.HistoryCompacted):
        await anext(engine.subscribe())
    return engine.log_id


async def test_the_trio_front_end_never_waits_for_the_server_on_its_loop(place, loops_stay_free):
    async with durafold.open_engine(place.url, everything, handlers=[finish]) as engine:
        log_id = await use_every_method(engine)
    async with durafold.open_engine(place.url, everything) as engine:
        assert engine.log_id == log_id and is_done(await engine.get(task, "k"))


def test_the_asyncio_front_end_never_waits_for_the_server_on_its_loop(place, loops_stay_free):
    async def main():
        async with aio.open_engine(place.url, everything, handlers=[finish]) as engine:
            await use_every_method(engine)

    asyncio.run(main())


def test_the_blocking_front_end_runs_effects_that_are_certain_where_they_were_committed(
    place, loops_stay_free
):
    attempts = []

    def work(effect: Work, attempt, engine):
        attempts.append(attempt)
        engine.send(journal, "k", write("from the handler"))
        return Finish()

    with blocking.open_engine(place.at(lease=60), everything, handlers=[work]) as engine:
        engine.send(task, "k", Want())
        engine.wait(task, "k", is_done)
        records = engine.subscribe()
    [attempt] = attempts
    assert not attempt.uncertain
    assert [it.type for it in records] == ["Wanted", "Written", "Finished"]


async def test_concurrent_senders_share_a_commit_of_one_round_trip(
    place, relay, no_news, monkeypatch
):
    monkeypatch.setattr("durafold.runtime.server.ledger._DECIDING_SECONDS", 1000)
    async with durafold.open_engine(place.at(relay, lease=3600), [journal]) as engine:
        for burst in range(20):  # Until it has done what it does on opening.
            relay.requests.clear()
            async with trio.open_nursery() as nursery:
                for key in range(256):
                    nursery.start_soon(engine.send, journal, f"{burst} {key}", write("a"))
            sent = b"".join(relay.requests)
            if (trips := sent.count(b"S\0\0\0\4")) == sent.count(b"commit_batch("):
                break
    assert trips == sent.count(b"commit_batch(") <= 2


def test_subscribers_skip_no_event_while_writers_race(place):
    def send(engine, name):
        for number in range(40):
            engine.send_all([Send(journal, it, write(f"{name} {number}")) for it in "ab"])

    def subscribe(engine):
        return [(it.seq, it.key, it.data) for it in itertools.islice(engine.subscribe(), 480)]

    with (
        ThreadPoolExecutor(9) as pool,
        blocking.open_engine(place.url, [journal], lock_timeout=100) as one,
        blocking.open_engine(place.url, [journal], lock_timeout=100) as two,
        blocking.open_engine(place.url, [journal], lock_timeout=100) as three,
    ):
        seen = [pool.submit(subscribe, it) for it in (one, two, three)]
        list(pool.map(send, [one, two, three] * 2, range(6)))
        first, second, third = (it.result() for it in seen)
        assert first == second == third and [it[0] for it in first] == list(range(1, 481))
        assert one.state(journal, "a") == three.state(journal, "b")
        assert len(set(two.state(journal, "a").lines)) == 240


def test_a_notification_wakes_an_engine_that_does_not_poll(place, monkeypatch):
    monkeypatch.setattr(Host, "poll_seconds", 1000)
    with (
        blocking.open_engine(place.at(lease=3600), [journal]) as writer,
        blocking.open_engine(place.at(lease=3600), [journal]) as reader,
    ):
        records = reader.subscribe()
        for line in "abcde":
            writer.send(journal, "k", write(line))
            assert next(records).event.line == line


async def test_state_off_the_loop_and_wait_on_it_miss_no_commit_that_was_acknowledged(
    place, no_news
):
    @portable
    async def lines(engine):
        return engine.state(journal, "k").lines

    async with (
        durafold.open_engine(place.at(lease=3600), [journal]) as writer,
        durafold.open_engine(place.at(lease=3600), [journal]) as reader,
    ):
        await reader.wait(journal, "k", lambda state: True)
        await writer.send(journal, "k", write("a"))
        assert (await trio.to_thread.run_sync(reader.state, journal, "k")).lines == ("a",)
        await writer.send(journal, "k", write("b"))
        assert (await reader.wait(journal, "k", lambda state: True)).lines == ("a", "b")
        await writer.send(journal, "k", write("c"))
        assert await lines(reader) == ("a", "b", "c")
        assert await reader.wait(journal, "k", lambda state: True, timeout=0)


def test_engines_that_open_an_empty_database_at_once_make_one_log(place):
    barrier = threading.Barrier(4)

    def identity(_):
        barrier.wait()
        with blocking.open_engine(place.url, [journal], lock_timeout=100) as engine:
            engine.send(journal, "k", write("a"))
            return engine.log_id

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(identity, range(4)))) == 1
    assert read_log(place.url, []).seq == 4


def test_the_table_and_a_history_limit_work_as_in_a_folder(place, monkeypatch):
    monkeypatch.setattr(Host, "save_every", 10)
    with blocking.open_engine(place.url, [journal], history_limit=64 << 10) as engine:
        for number in range(100):
            engine.send(journal, "k", write(f"{number:1000}"))
        eventually(lambda: place.sql("SELECT count(*) < 60 FROM {}.events")[0][0])
        state = engine.send(journal, "k", write("last")).state
    assert place.sql("SELECT key FROM {}.table_states WHERE key > ''") == [("k",)]
    assert read_log(place.url, [journal]).state(journal, "k") == state
    place.sql("UPDATE {}.table_states SET data = 'damaged'")
    assert read_log(place.url, [journal]).state(journal, "k") == state


@pytest.mark.parametrize("listing", ["pending_effects", "states", "find"])
async def test_a_state_on_an_event_loop_is_never_older_than_a_list_before_it(
    place, no_news, monkeypatch, listing
):
    def finish_elsewhere():
        with blocking.open_engine(place.url, everything) as other:
            other.send(task, "k", Finish())

    def late(*arguments):
        finish_elsewhere()
        return find(*arguments)

    find = Reads.find
    monkeypatch.setattr(Reads, "find", late)
    async with durafold.open_engine(place.at(lease=3600), everything) as engine:
        await engine.send(task, "k", Want())
        if listing == "find":
            assert [is_done(it) for it in (await engine.find(task)).states.values()] == [True]
        else:
            await trio.to_thread.run_sync(finish_elsewhere)
            if listing == "states":
                assert is_done(engine.states(task)["k"])
            else:
                assert engine.pending_effects() == []
        assert is_done(engine.state(task, "k"))
