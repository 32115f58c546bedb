"""Memory holds only the instances in use, and nobody can tell which those are."""

import gc
import tracemalloc
from datetime import timedelta

import pytest
import trio
import trio.testing

import durafold
from durafold import AttemptFailed, Command, Event, Handler, Machine, Retry, Send, State, Stranded
from durafold.blocking import open_engine
from durafold.core.codec import Codec
from durafold.log.table import cache
from durafold.log.table.reading import Reading
from durafold.runtime import followers
from durafold.runtime.feed import Feed
from durafold.testing.disk import Drive
from tests.runtime.tickets import (
    SMALL,
    Close,
    Closed,
    Note,
    Noted,
    Open,
    Opened,
    Ticket,
    address,
    evolve,
    held,
    host_on,
    opened,
    openings,
    saved,
    ticket,
    tickets,
)
from tests.support.hosts import simulated
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import eventually

DAY = 86_400


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[-1]) or real(*args))
    return calls


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_instances(tmp_path):
    def traced(engine, sends):
        for start in range(0, len(sends), 200):
            engine.send_all(sends[start : start + 200], command_id=sends[start].key)
        saved(engine)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sends = openings(4000)
    with open_engine(tmp_path, [ticket], cache_bytes=1 << 20) as engine:
        tracemalloc.start()
        try:
            few, many = traced(engine, sends[:1600]), traced(engine, sends[1600:])
        finally:
            tracemalloc.stop()
    assert many - few < 300_000 and many < 2 << 20  # They would take 600 bytes each.


def test_every_read_and_send_finds_an_instance_that_is_not_in_memory(front, location):
    async def scenario():
        async with front.open(location, [ticket], **SMALL) as engine:
            await front.call(engine.send_all(openings(600)))
            await front.until(lambda: engine.seq and held(engine) < 100)
            expected = opened(600)
            assert await front.call(engine.get(ticket, "t1")) == expected["t1"]
            assert await front.call(engine.get(ticket, "nobody")) is None
            assert (engine.state(ticket, "t10"), engine.version(ticket, "t11")) == (
                expected["t10"],
                1,
            )
            assert engine.state(ticket, "nobody") == Ticket()
            assert await front.call(engine.wait(ticket, "t12", lambda it: True)) == expected["t12"]
            receipt = await front.call(engine.send(ticket, "t13", Note(), expected_version=1))
            expected["t13"] = Ticket("open", address(13), 13, 1)
            assert receipt.state == expected["t13"]
            assert list(engine.states(ticket).items()) == list(expected.items())
            await front.until(lambda: engine.seq and held(engine) < 100)

    front.run(scenario)


def test_get_sees_what_another_engine_has_just_committed(front, location):
    async def scenario():
        async with front.open(location, [ticket]) as engine:
            with open_engine(location, [ticket]) as other:
                for notes in (1, 2, 3):
                    other.send(ticket, "k", Note())
                    assert (await front.call(engine.get(ticket, "k"))).notes == notes
                    assert (await front.call(engine.find(ticket))).states["k"].notes == notes
                other.send(ticket, "idle", Close(), command_id="no event")
                assert await front.call(engine.get(ticket, "idle")) is None
        with pytest.raises(durafold.EngineClosed):
            await front.call(engine.get(ticket, "k"))

    front.run(scenario)


async def test_get_fails_where_it_cannot_know_that_it_is_fresh():
    host = host_on(drive := Drive())
    async with simulated(drive, [ticket], host=host) as engine, simulated(drive, [ticket]) as other:
        await trio.testing.wait_all_tasks_blocked()
        await other.send(ticket, "k", Note())

        def fail(call, path):
            raise OSError(5, "Input/output error")

        host.disk.before = fail
        with pytest.raises(durafold.StorageError):
            await engine.get(ticket, "k")
        host.disk.before = None
        assert (await engine.get(ticket, "k")).notes == 1


@pytest.mark.parametrize("size", [0, 65535, 1.5, "1 MiB", None])
def test_a_cache_that_cannot_work_is_refused(tmp_path, size):
    with pytest.raises(durafold.UsageError, match="cache_bytes"):
        open_engine(tmp_path, [ticket], cache_bytes=size).__enter__()


def test_opening_loads_no_instance_and_states_that_fit_are_read_once(location, monkeypatch):
    with open_engine(location, [ticket]) as engine:
        engine.send_all(openings(1500))
    with open_engine(location, [ticket]) as engine:
        assert held(engine) == 0
        assert engine.states(ticket) == opened(1500)
        monkeypatch.setattr(Reading, "pages", None)
        with monkeypatch.context() as patch:
            patch.setattr(Reading, "lookup", None)
            assert engine.states(ticket) == opened(1500)
            if location.startswith("postgresql"):
                patch.undo()  # Only the server knows whether another engine has made it since.
            assert engine.get(ticket, "nobody") is None


def test_effects_that_are_listed_again_and_again_are_loaded_if_they_fit(tmp_path):
    with open_engine(tmp_path, [task]) as engine:
        engine.send_all([Send(task, str(n), Want()) for n in range(1100)])
        expected = engine.pending_effects()
    for options, count in ((SMALL, 0), ({}, 1100)):
        with open_engine(tmp_path, [task], **options) as engine:
            assert [engine.pending_effects() for _ in range(3)] == [expected] * 3
            assert held(engine, task) == count


def test_parked_effects_are_listed_and_retried_from_the_table(location):
    broken = [True]

    def work(effect: Work, attempt):
        if broken:
            raise AttemptFailed("not now")
        return Finish()

    keys, handlers = [f"k{n}" for n in range(120)], [Handler(work, retry=Retry(attempts=1))]
    with open_engine(location, [task], handlers=handlers, **SMALL) as engine:
        engine.send_all([Send(task, key, Want()) for key in keys])
        eventually(lambda: all(it.parked for it in engine.pending_effects()))
        eventually(lambda: saved(engine) or held(engine, task) < 50)
        assert [it.key for it in engine.pending_effects(task)] == keys
        assert [it.error for it in engine.pending_effects(task, "k0")] == ["not now"]
        broken.clear()
        assert [it.key for it in engine.retry(task, "k1")] == ["k1"]
        assert len(engine.retry()) == 119
        eventually(lambda: not engine.pending_effects())
        assert all(engine.wait(task, key, is_done, timeout=30) for key in keys)


def test_stranded_instances_are_listed_from_the_table(location):
    def picky(state, event: Opened | Noted | Closed):
        if isinstance(event, Opened) and event.rank % 100 == 7:
            raise ValueError
        return evolve(state, event)

    with open_engine(location, [ticket]) as engine:
        engine.send_all(openings(300))
    with open_engine(location, [new := tickets(picky)], **SMALL) as engine:
        eventually(lambda: engine.seq == 303)
        saved(engine)
        assert [(it.key, it.reason) for it in engine.stranded()] == [
            (key, "failing") for key in ("t107", "t207", "t7")
        ]
        assert len(engine.states(new)) == engine.find(new, count=True).count == 297
        for read in (engine.get, engine.state):
            with pytest.raises(Stranded):
                read(new, "t107")
        assert engine.erase(new, "t107") and len(engine.stranded(new)) == 2


async def test_one_large_state_is_not_saved_and_loaded_for_each_command(monkeypatch):
    monkeypatch.setattr(cache, "_LARGE_BYTES", 10_000)
    async with simulated(Drive(), [journal], cache_bytes=20_000) as engine:
        await engine.send(journal, "k", write("x" * 30_000))
        await trio.testing.wait_all_tasks_blocked()
        encoded = counting(monkeypatch, Codec, "encode_state")
        decoded = counting(monkeypatch, Codec, "decode_state")
        for _ in range(20):
            await engine.send(journal, "k", write("y"))
            await trio.testing.wait_all_tasks_blocked()
        assert (engine._view.fold.saved, encoded, decoded) == (1, [], [])


def test_senders_are_slowed_while_the_table_is_far_behind(tmp_path):
    with open_engine(tmp_path, [ticket], **SMALL) as engine:
        with engine._view.fold.saving:
            engine.send_all(openings(20))
            assert engine._ledger.pause == 0
            engine.send_all(openings(200))
            assert engine._ledger.pause == pytest.approx(0.04)
        saved(engine)
        engine.send(ticket, "k", Note())
        assert engine._ledger.pause == 0


@pytest.mark.parametrize("between", ["nothing", "saving", "compaction"])
async def test_a_command_id_lasts_seven_days_and_at_least_its_window(between):
    machine, host = tickets(command_window=3), host_on(Drive())
    async with simulated(None, [machine], host=host, cache_bytes=1 << 20) as engine:

        async def is_known(*ids):
            if between != "nothing":
                await (
                    engine.compact() if between == "compaction" else engine._runtime.upkeep.save()
                )
            return [(await engine.send(machine, "k", Note(), command_id=n)).duplicate for n in ids]

        assert await is_known(*"abcdefgh") == [False] * 8
        host.offset = 7 * DAY - 60
        assert await is_known(*"ah") == [True, True]
        host.offset = 7 * DAY + 60
        assert await is_known(*"fghe") == [True, True, True, False]


def test_a_command_id_outlasts_its_window_and_memory(location):
    machine = tickets(command_window=2)
    with open_engine(location, [machine], **SMALL) as engine:
        first = engine.send(machine, "k", Open("first"), command_id="first")
        engine.send(machine, "k", Note())
        engine.send_all(openings(300, machine), command_id="many")
        saved(engine)
        in_memory = engine._view.fold.table(machine).receipts
        assert in_memory is None or not in_memory.recent
        again = engine.send(machine, "k", Open("second"), command_id="first")
        assert again == durafold.replace(first, duplicate=True)
        assert all(
            it.duplicate for it in engine.send_all(openings(300, machine), command_id="many")
        )


async def test_forgotten_ids_leave_the_table_also_in_programs_that_never_stay_open():
    machine, drive = tickets(command_window=2, remember_ids=timedelta(hours=1)), Drive()
    for day in range(3):
        host = host_on(drive, offset=day * DAY, save_every=100)
        async with simulated(drive, [machine], host=host) as engine:
            for n in range(10):
                await engine.send(machine, "k", Note(), command_id=f"{day} {n}")
    count = "SELECT CAST(count(*) AS text) FROM table_receipts WHERE seq > 0"
    assert engine._ledger.store.database.read((count,)) == [b"10"]


class Board(State):
    cards: dict[str, list[int]] = {}  # noqa: RUF012


class Pin(Command):
    number: int


class Pinned(Event):
    number: int


def pin(state, command: Pin, ctx):
    return [Pinned(command.number)]


def pinned(state, event: Pinned):
    state.cards[f"{event.number:500}"] = [event.number]
    return state


async def test_a_replay_with_command_ids_does_not_cost_the_square_of_a_state(monkeypatch):
    monkeypatch.setattr(durafold.core.limits, "REMEMBERED_STATE_BYTES", 50_000)
    board, drive = Machine("board", Board, pin, pinned), Drive()
    async with simulated(drive, [board]) as engine:
        for n in range(200):
            await engine.send(board, "k", Pin(n), command_id=str(n))
    copies, encoded, real = counting(monkeypatch, board, "_copy"), [], Codec.encode_state
    monkeypatch.setattr(Codec, "encode_state", lambda *it: encoded.append(real(*it)) or encoded[-1])
    async with simulated(drive, [board]) as engine:
        assert len(copies) < 5 and 0 < sum(map(len, encoded)) < 400_000  # All would take 10 MB.
        assert (await engine.send(board, "k", Pin(0), command_id="77")).version == 78


async def test_a_replay_keeps_the_latest_of_many_large_states(monkeypatch):
    async with simulated(drive := Drive(), [journal]) as engine:
        await engine.send(journal, "k", write("x" * 20_000))
        for n in range(150):
            await engine.send(journal, "k", write("y"), command_id=str(n))
    encoded = counting(monkeypatch, Codec, "encode_state")
    async with simulated(drive, [journal]) as engine:
        assert 20 < len(encoded) < 40
        assert len((await engine.send(journal, "k", write(), command_id="130")).state.lines) == 132


async def test_a_send_costs_nothing_for_the_subscribers_of_other_keys(monkeypatch):
    async def listen(key):
        async for record in engine.subscribe(machine=ticket, key=key):
            heard.append((key, record.seq))

    heard = []
    async with simulated(Drive(), [ticket]) as engine, trio.open_nursery() as nursery:
        for n in range(1000):
            nursery.start_soon(listen, f"t{n}")
        await trio.testing.wait_all_tasks_blocked()
        takes, hands = (
            counting(monkeypatch, Feed, "take"),
            counting(monkeypatch, followers, "_hand"),
        )
        for key in ("other", "t5", "other"):
            await engine.send(ticket, key, Note())
            await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert heard == [("t5", 2)] and len(hands) == 1 and len(takes) <= 3


async def test_a_slow_subscriber_costs_no_memory_and_misses_nothing():
    async with simulated(Drive(), [ticket]) as engine:
        records = engine.subscribe(key="k")
        await engine.send(ticket, "k", Note())
        assert (await anext(records)).seq == 1
        with trio.move_on_after(0.01):
            await anext(records)
        for _ in range(30):
            await engine.send_all([Send(ticket, key, Note()) for key in "kx" * 5])
        assert len(records._feed._follower.entries) < 80
        assert [(await anext(records)).seq for _ in range(150)] == list(range(2, 302, 2))


async def test_an_interrupt_before_an_event_is_handed_out_does_not_lose_it():
    async with simulated(drive := Drive(), [ticket]) as engine, simulated(drive, [ticket]) as other:
        records = engine.subscribe()
        assert records._feed.take(records._bell.ring) is None

        def interrupt(entries):
            del engine._view.followers.hand_out
            raise KeyboardInterrupt

        other._ledger.commit([other._send_request(ticket, "k", Note(), None, None, "")])
        engine._view.followers.hand_out = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.state(ticket, "k")
        await engine.send(ticket, "k", Note())
        assert (await anext(records)).seq == 1
