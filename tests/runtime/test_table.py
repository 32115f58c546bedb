"""The table follows changes of code, and nothing that happens to it loses or changes anything."""

import contextlib
import functools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import Command, Event, Machine, Range, Send, State
from durafold.blocking import open_engine
from durafold.log.file import table as sqlite
from durafold.log.reading import read_log
from durafold.log.table import opening, search, sweep
from durafold.runtime.host import Host
from durafold.runtime.upkeep import Upkeep
from durafold.testing.disk import Drive
from tests.runtime.tickets import (
    SMALL,
    Close,
    Note,
    Open,
    address,
    evolve_loudly,
    held,
    host_on,
    opened,
    openings,
    saved,
    ticket,
    tickets,
)
from tests.support.hosts import simulated
from tests.support.machines import journal, write
from tests.support.postgres import place, relay  # noqa: F401
from tests.support.programs import eventually, hear, program

loud, DAY = tickets(evolve_loudly), 86_400


@pytest.fixture
def long_log(monkeypatch):
    """A few events count as many."""
    monkeypatch.setattr(Host, "short_log", 0)
    monkeypatch.setattr(Host, "save_every", 100)
    monkeypatch.setattr(opening, "_NEAR_EVENTS", 0)


def fill(location, count=300, compacts=False):
    with open_engine(location, [ticket]) as engine:
        engine.send_all(openings(count), command_id="all")
        if compacts:
            engine.compact()
        for start in range(0, 40, 10):
            engine.send_all([Send(ticket, f"t{n}", Note()) for n in range(start, count, 40)])
        saved(engine)


def replayed(location, machine):
    return read_log(location, [machine], use_table=False).states(machine)


@pytest.mark.parametrize("compacts", [False, True])
def test_new_code_folds_a_state_when_it_is_needed_and_find_waits_for_all(
    location, long_log, compacts, monkeypatch
):
    gate, step = threading.Event(), sweep.Sweep.step
    monkeypatch.setattr(sweep.Sweep, "step", lambda *it: gate.wait(60) and step(*it))
    fill(location, compacts=compacts)
    with open_engine(location, [loud], **SMALL) as engine, ThreadPoolExecutor(1) as pool:
        assert held(engine, loud) == 0
        assert engine.get(loud, "t40").email == address(40).upper()
        assert engine.send(loud, "t41", Note()).state.email == address(41).upper()
        assert engine.erase(loud, "t80")
        found = pool.submit(engine.find, loud, limit=1000)
        with pytest.raises(TimeoutError):
            found.result(0.05)
        gate.set()
        assert found.result().states == replayed(location, loud)


def test_a_sweep_goes_on_where_another_process_has_left_it(tmp_path, long_log, monkeypatch):
    monkeypatch.setattr(Host, "segment_bytes", 2000)
    monkeypatch.setattr(sweep, "_STEP_EVENTS", 1)
    monkeypatch.setattr(sweep, "_TURN", 0)
    with open_engine(tmp_path, [ticket]) as engine:
        for start in range(0, 200, 20):
            engine.send_all(openings(200)[start : start + 20])
    starts, real = [], sweep.Sweep._from_events

    def from_events(self, after):
        if len(starts) == 3 and is_first:
            raise durafold.StorageError("it gets no further")
        starts.append(after)
        return real(self, after)

    monkeypatch.setattr(sweep.Sweep, "_from_events", from_events)
    for is_first in (True, False):
        with open_engine(tmp_path, [loud], **SMALL) as engine:
            eventually(lambda: len(starts) >= 3)
            if not is_first:
                assert engine.find(loud, limit=200).states == replayed(tmp_path, loud)
    assert len(starts) > 3 and starts == sorted(set(starts))


def test_two_versions_share_a_table_and_each_finds_its_own_states(location, long_log):
    fill(location)
    with (
        open_engine(location, [ticket], **SMALL) as old,
        open_engine(location, [loud], **SMALL) as new,
    ):
        for n in range(0, 300, 60):
            for engine, machine in ((old, ticket), (new, loud)):
                engine.send_all([Send(machine, f"t{n + it}", Note()) for it in range(60)])
                saved(engine)
        old.erase(ticket, "t5")
        new.send(loud, "t5", Open("anew"))
        for engine, machine in ((old, ticket), (new, loud)):
            expected = replayed(location, machine)
            assert engine.find(machine, limit=1000).states == engine.states(machine) == expected
    assert address(6).upper() == expected["t6"].email


async def test_other_code_loses_its_states_after_a_day_but_the_last_used_never(autojump_clock):
    async def editions(day, machine, seconds=1):
        host = host_on(drive, offset=day * DAY, save_every=10, poll_seconds=60)
        async with simulated(drive, [machine], host=host) as engine:
            await engine.send(machine, "k", write("x") if machine is journal else Note())
            await engine._runtime.upkeep.save()
            await trio.sleep(seconds)
            return len(engine._view.fold.reading.survey().editions)

    drive = Drive()
    assert [await editions(0, it) for it in (ticket, loud, journal)] == [1, 2, 3]
    assert await editions(5, journal, 601) == 2


class Ratio(State):
    value: float = 0.0


class Turn(Command):
    pass


class Turned(Event):
    pass


def turning(step):
    def decide(state, command: Turn, ctx):
        return [Turned()]

    def evolve(state, event: Turned):
        return Ratio(state.value + step)

    return Machine("ratio", Ratio, decide, evolve)


def test_states_that_no_json_gives_back_are_folded_from_their_events(
    tmp_path, long_log, monkeypatch
):
    monkeypatch.setattr(Host, "segment_bytes", 1000)
    monkeypatch.setattr(sweep, "_STEP_EVENTS", 1)
    for step, value in ((1j, 3j), (2j, 6j)):
        with open_engine(tmp_path, [machine := turning(step)], **SMALL) as engine:
            for _ in range(3 if step == 1j else 0):
                engine.send_all([Send(machine, f"k{n}", Turn()) for n in range(100)])
            saved(engine)
            assert list(engine.find(machine).states.values()) == [Ratio(value)] * 100
            assert engine.get(machine, "k0") == Ratio(value)


def test_an_instance_whose_events_are_far_apart_is_folded_whole(tmp_path, long_log, monkeypatch):
    monkeypatch.setattr("durafold.log.table.cache.GAP", 1)
    with open_engine(tmp_path, [ticket]) as engine:
        for _ in range(3):
            engine.send_all([Send(ticket, key, Note()) for key in "ab" * 40])
            saved(engine)
    monkeypatch.setattr(sweep.Sweep, "step", lambda *_: False)
    with open_engine(tmp_path, [loud]) as engine:
        assert engine.get(loud, "a").notes == 120
        records = engine.subscribe(100, machine=loud, key="b")
        assert [next(records).seq for _ in range(70)] == list(range(102, 241, 2))


def is_whole(engine, expected):
    assert {key: engine.get(ticket, key) for key in expected} == expected
    assert engine.states(ticket) == expected
    assert engine.send_all(openings(len(expected)), command_id="all")[-1].duplicate
    return True


def table_of(folder):
    (path,) = (folder / "table").glob("*.sqlite")
    return path


HARMS = {
    "deleted": lambda folder: shutil.rmtree(folder / "table"),
    "emptied": lambda folder: os.truncate(table_of(folder), 0),
    "halved": lambda folder: os.truncate(it := table_of(folder), it.stat().st_size // 2),
    "overwritten": lambda folder: table_of(folder).write_bytes(b"garbage " * 9000),
}


@pytest.mark.parametrize("compacts", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_table_is_rebuilt(tmp_path, harm, compacts):
    fill(tmp_path, compacts=compacts)
    HARMS[harm](tmp_path)
    with open_engine(tmp_path, [ticket], **SMALL) as engine:
        assert is_whole(engine, expected := replayed(tmp_path, ticket))
        assert engine.find(ticket, limit=1000).states == expected


@pytest.mark.parametrize("seed", range(8))
def test_flipped_bytes_in_the_table_change_no_state_and_no_receipt(tmp_path, seed):
    fill(tmp_path, 60)
    chance, expected = random.Random(seed), replayed(tmp_path, ticket)
    data = bytearray((path := table_of(tmp_path)).read_bytes())
    for place_ in chance.sample([n for n, it in enumerate(data) if it], 6):
        data[place_] ^= 1 << chance.randrange(8)
    path.write_bytes(data)
    with open_engine(tmp_path, [ticket], **SMALL if seed % 2 else {}) as engine:
        assert is_whole(engine, expected)


def test_a_damaged_index_is_noticed_and_rebuilt(tmp_path):
    fill(tmp_path, 60)
    data = (path := table_of(tmp_path)).read_bytes()
    at = data.rindex(b"sopen")
    path.write_bytes(data[:at] + b"sopem" + data[at + 5 :])
    with open_engine(tmp_path, [ticket]) as engine:
        eventually(lambda: not path.exists())
        assert engine.find(ticket, where={"phase": "open"}, order_by="rank", count=True).count == 60


def test_a_copied_folder_and_an_older_log_do_not_trust_the_table(tmp_path):
    fill(folder := tmp_path / "data")
    shutil.copytree(folder, tmp_path / "copy")
    expected = replayed(folder, ticket)
    with open_engine(folder, [ticket]) as engine:
        engine.send(ticket, "t1", Note())
        saved(engine)
    shutil.rmtree(folder / "log")
    shutil.copytree(tmp_path / "copy/log", folder / "log")
    for it in (folder, tmp_path / "copy"):
        with open_engine(it, [ticket], **SMALL) as engine:
            assert is_whole(engine, expected)


USES = {
    "send": lambda engine: engine.send(ticket, "t1", Note()).version == 2,
    "get": lambda engine: engine.get(ticket, "t1").rank == 1,
    "wait": lambda engine: engine.wait(ticket, "t1", lambda it: it.rank == 1, timeout=30),
    "find": lambda engine: engine.find(ticket, count=True).count == 300,
    "erase": lambda engine: engine.erase(ticket, "t1"),
}


@pytest.mark.parametrize("use", USES)
def test_a_table_that_is_deleted_under_open_engines_is_rebuilt(location, use):
    fill(location)
    with (
        open_engine(location, [ticket], **SMALL) as engine,
        open_engine(location, [ticket], **SMALL) as other,
    ):
        assert engine.get(ticket, "t2") and other.get(ticket, "t2")
        if "://" in location:
            engine._ledger.store.database.discard()
        else:
            shutil.rmtree(f"{location}/table")
        assert USES[use](engine)
        assert other.states(ticket) == engine.states(ticket) == replayed(location, ticket)


def test_senders_readers_savers_and_losses_of_the_table_do_not_disturb_each_other(location):
    def work(number):
        engine, chance, mine = engines[number % 2], random.Random(number), {}
        for n in range(60):
            key = f"t{chance.randrange(75) * 4 + number}"
            mine[key] = mine.get(key, 0) + 1
            assert engine.send(ticket, key, Note(), command_id=str(n)).state.notes == mine[key]
            assert engines[n % 2].get(ticket, key).notes == mine[key]
            assert engines[n % 2].send(ticket, key, Note(), command_id=str(n)).duplicate
            if n % 15 == number:
                assert engine.find(ticket, count=True).count == len(engine.states(ticket)) == 300
            if (number, n) == (0, 30):
                engine._ledger.store.database.discard()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        engines = [stack.enter_context(open_engine(location, [ticket], **SMALL)) for _ in range(2)]
        engines[0].send_all(openings(300))
        list(pool.map(work, range(4)))
        assert sum(it.notes for it in engines[1].states(ticket).values()) == 240


async def test_where_the_table_cannot_be_written_all_else_goes_on(autojump_clock, caplog, long_log):
    def full(call, path):
        if "/table" in path and call == "write":
            raise OSError(28, "No space left on device")

    async with simulated(drive := Drive(), [ticket], cache_bytes=5000) as engine:
        await engine.send_all(openings(50))
    (host := host_on(drive)).disk.before = full
    async with simulated(drive, [ticket], host=host, cache_bytes=5000) as engine:
        await engine.send_all(openings(300))
        await trio.sleep(10)
        assert (await engine.find(ticket, limit=300)).states == opened(300)
        assert held(engine) == 300 and caplog.text.count("instances stay in memory") == 1
    async with simulated(drive, [loud], host=host, cache_bytes=5000) as engine:
        assert engine.states(loud)["t7"].email == address(7).upper()
        host.disk.before = None
        await trio.sleep(40)
        assert held(engine, loud) < 10 and (await engine.find(loud, count=True)).count == 300


def test_a_base_that_has_no_table_gets_one_at_closing(tmp_path, long_log):
    fill(tmp_path, 50)
    with open_engine(tmp_path, [ticket]) as engine:
        engine.compact()
    shutil.rmtree(tmp_path / "table")
    with open_engine(tmp_path, [ticket]):
        pass
    assert table_of(tmp_path)


def test_closing_ends_a_find_that_waits_for_a_sweep(location, long_log, monkeypatch):
    fill(location)
    monkeypatch.setattr(sweep.Sweep, "step", lambda *_: False)
    with ThreadPoolExecutor(1) as pool:
        with open_engine(location, [loud]) as engine:
            found = pool.submit(engine.find, loud)
        assert isinstance(found.exception(30), durafold.EngineClosed)


@pytest.mark.thorough
def test_during_an_outage_a_cold_read_fails_and_never_gives_the_initial_state(place, relay):  # noqa: F811
    fill(place.url)
    with open_engine(place.at(relay), [ticket], lock_timeout=0.2, **SMALL) as engine:
        relay.refuse()
        relay.cut()
        for read in (engine.state, engine.version, engine.get, lambda it, _: engine.find(it)):
            with pytest.raises(durafold.Unreachable):
                read(ticket, "t1")
        relay.heal()
        eventually(lambda: engine._ledger.outage is None)
        assert engine.get(ticket, "t1").rank == 1


FORKING = """
import durafold
from tests.runtime.tickets import *
with open_engine(sys.argv[1], [ticket], **SMALL) as engine:
    engine.get(ticket, "t1")
    if not os.fork():
        try:
            engine.get(ticket, "t2")
        except durafold.EngineClosed:
            with open_engine(sys.argv[1], [ticket], **SMALL) as own:
                own.erase(ticket, "t2")
        os._exit(0)
    os.wait()
    say(engine.get(ticket, "t2"), engine.find(ticket, count=True).count)
"""


def test_a_forked_child_uses_the_table_through_an_engine_of_its_own(location):
    fill(location)
    with program(FORKING, location) as process:
        assert hear(process) == "None 299"


@pytest.mark.thorough
def test_no_statement_costs_more_in_a_table_of_four_times_the_size(tmp_path, monkeypatch):
    def counted(connection, statement):
        steps = []
        connection.set_progress_handler(lambda: steps.append(1), 100)
        try:
            return real(connection, statement)
        finally:
            connection.set_progress_handler(None, 0)
            costs.append(len(steps))

    def dearest(count):
        with open_engine(tmp_path / str(count), [machine]) as engine:
            engine.send_all(openings(count, machine))
        with open_engine(tmp_path / str(count), [machine]) as engine:
            for work in (
                lambda: engine.send(machine, "t9", Close(), command_id="id") and saved(engine),
                lambda: (engine.stranded(), engine.retry(), engine.pending_effects()),
                lambda: engine._reads.call(engine._runtime.upkeep._tidy),
                lambda: engine.find(machine, where={"phase": "closed"}, count=True),
                *(functools.partial(two_pages, engine, *it) for it in queries),
            ):
                costs.clear()
                work()
                yield max(costs)

    def two_pages(engine, where, order_by):
        page = engine.find(machine, where=where, order_by=order_by, limit=5)
        engine.find(machine, where=where, order_by=order_by, limit=5, after=page.next)

    broad, narrow = Range(above=3), Range(at_least=990, below=999)
    queries = [
        *(({}, it) for it in ("key", "-rank")),
        *(({"phase": {"open", "closed"}}, it) for it in ("key", "phase", "-rank")),
        *(({"phase": "open", "rank": it}, "rank") for it in (broad, narrow)),
        *(({"rank": it}, by) for it in (broad, narrow) for by in ("key", "email")),
        ({"email": address(999)}, "rank"),
        ({"email": {address(n) for n in range(970, 999)}}, "key"),
    ]
    machine, costs, real = tickets(index=("phase", "rank", "email")), [], sqlite.run
    monkeypatch.setattr(sqlite, "run", counted)
    monkeypatch.setattr(Upkeep, "_keep_tidying", lambda _: trio.sleep_forever())
    monkeypatch.setattr(search, "_MOST_SORTED", 100)
    few, many = list(dearest(1200)), list(dearest(4800))
    assert [(n, few[n], it) for n, it in enumerate(many) if it > few[n] + 3] == []


def test_an_engine_says_once_that_it_is_building_a_large_table(tmp_path, monkeypatch, caplog):
    with open_engine(tmp_path, [ticket]) as engine:
        engine.send_all(openings(300))
        engine.send_all(openings(300))
    monkeypatch.setattr("durafold.log.table.opening.CACHE_BYTES", 0)
    for _ in range(2):
        with open_engine(tmp_path, [ticket], **SMALL):
            pass
    assert caplog.text.count("is being built from the log") == 1
