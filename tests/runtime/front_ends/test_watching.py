import pytest
import trio
import trio.testing

import durafold
from durafold import Send
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import EPOCH, VirtualHost, simulated
from tests.support.machines import Written, diary, journal, write


async def collect(records, into):
    async for record in records:
        into.append(record)


async def test_wait_returns_at_once_if_the_state_already_fits():
    async with simulated(Drive(), [journal]) as engine:
        await engine.send(journal, "k", write("a"))
        assert (await engine.wait(journal, "k", lambda s: s.lines, timeout=0)).lines == ("a",)


async def test_wait_sees_a_passing_state_but_none_from_the_middle_of_a_command():
    seen = []
    async with simulated(Drive(), [journal]) as engine, trio.open_nursery() as nursery:

        def has_two(state):
            seen.append(len(state.lines))
            return len(state.lines) == 2

        nursery.start_soon(engine.wait, journal, "k", has_two)
        await trio.testing.wait_all_tasks_blocked()
        await engine.send_all([Send(journal, key, write("a", "b")) for key in ("k", "k", "other")])
    assert seen == [0, 2]


async def test_wait_times_out_with_an_error_that_names_the_instance(autojump_clock):
    async with simulated(Drive(), [journal]) as engine:
        with pytest.raises(TimeoutError, match=r"journal 'k' .* within 5 s") as caught:
            await engine.wait(journal, "k", lambda state: state.lines, timeout=5)
        assert (caught.value.code, trio.current_time()) == ("wait_timeout", 5)


async def test_subscribe_gives_the_past_from_a_sequence_number_then_the_future(autojump_clock):
    host, records = VirtualHost(SimulatedDisk(drive := Drive())), []
    host.segment_bytes = 500
    async with trio.open_nursery() as nursery, simulated(drive, [journal], host=host) as engine:
        for number in range(10):
            await engine.send(journal, "k", write(str(number)), cause="a test")
        nursery.start_soon(collect, engine.subscribe(after=3), records)
        for number in range(10, 30):
            await engine.send(journal, "k", write(str(number)))
    assert [(it.seq, it.event) for it in records] == [
        (n + 1, Written(str(n))) for n in range(3, 30)
    ]
    assert records[0] == durafold.Record(
        4, EPOCH, "journal", "k", "Written", Written("3"), {"line": "3"}, "Write", "a test"
    )


async def test_subscribe_filters_and_follows_another_process(autojump_clock):
    drive, some, every = Drive(), [], []
    async with trio.open_nursery() as nursery, simulated(drive, [journal]) as engine:
        nursery.start_soon(collect, engine.subscribe(machine=journal, key="k"), some)
        nursery.start_soon(collect, engine.subscribe(), every)
        async with simulated(drive, [journal, diary]) as other:
            for machine, key in [(diary, "k"), (journal, "other"), (journal, "k")]:
                await other.send(machine, key, write("a"))
        await trio.sleep(VirtualHost.poll_seconds)
        await trio.testing.wait_all_tasks_blocked()
        assert [it.seq for it in some] == [3]
    assert (len(every), every[0].event, every[0].data) == (3, None, {"line": "a"})


async def test_state_shows_what_another_process_has_just_acknowledged():
    drive = Drive()
    async with simulated(drive, [journal]) as one, simulated(drive, [journal]) as other:
        await one.send(journal, "k", write("a"))
        assert other.state(journal, "k").lines == ("a",)


async def test_closing_ends_a_wait():
    async def wait(engine):
        with pytest.raises(durafold.EngineClosed):
            await engine.wait(journal, "k", lambda state: False)

    async with trio.open_nursery() as nursery, simulated(Drive(), [journal]) as engine:
        nursery.start_soon(wait, engine)
        await trio.testing.wait_all_tasks_blocked()
