import pytest
import trio

import durafold
from durafold import Machine, Send
from durafold.core import limits
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support.hosts import ROOT, VirtualHost, simulated
from tests.support.machines import Journal, Written, decide_journal, diary, journal, write

TABLE = ROOT + "/table/table.sqlite"


def eager(drive):
    host = VirtualHost(SimulatedDisk(drive))
    host.save_every = 10
    return host


async def fill(drive, lines, machine=journal):
    async with simulated(drive, [machine], host=eager(drive)) as engine:
        for line in lines:
            await engine.send(machine, "k", write(line))
    return drive


async def reopen(drive, machine=journal):
    """The lines, and the event up to which they came from the table."""
    async with simulated(drive, [machine], host=eager(drive)) as engine:
        return "".join(engine.state(machine, "k").lines), engine._view.fold.table(machine).seq


async def test_a_restart_takes_the_table_and_replays_only_the_tail(autojump_clock):
    async with simulated(drive := Drive(), [journal], host=eager(drive)) as engine:
        await engine.send(journal, "k", write(*"0123456789"))
        await trio.sleep(1)
        await engine.send(journal, "k", write(*"ab"))
        crashed = drive.clone()
    assert await reopen(crashed) == ("0123456789ab", 10)
    assert await reopen(drive) == ("0123456789ab", 12)


async def test_machines_whose_rows_differ_in_age_open_together():
    drive = await fill(await fill(await fill(Drive(), "ab"), "xy", diary), "cd")
    async with simulated(drive, [journal, diary]) as engine:
        assert (engine.version(journal, "k"), engine.version(diary, "k")) == (4, 2)


def _flipped(drive, other):
    file = drive.find(TABLE)
    assert b'["a","b","c"]' in file.data
    file.data = file.data.replace(b'["a","b","c"]', b'["a","b","x"]')


def _emptied(drive, other):
    drive.find(TABLE).data = bytearray()


def _halved(drive, other):
    del drive.find(TABLE).data[len(drive.find(TABLE).data) // 2 :]


def _of_another_log(drive, other):
    drive.find(TABLE).data = other.find(TABLE).data


@pytest.mark.parametrize("harm", [_flipped, _emptied, _halved, _of_another_log])
async def test_a_damaged_table_is_rebuilt(harm):
    harm(drive := await fill(Drive(), "abc"), await fill(Drive(), "xyz"))
    assert [await reopen(drive), await reopen(drive)] == [("abc", 0), ("abc", 3)]


@pytest.mark.parametrize("rest", ["", "x", "xyz"])
async def test_a_table_of_a_future_that_a_restored_backup_never_had_is_rebuilt(rest):
    backup = (drive := await fill(Drive(), "ab")).clone()
    await fill(drive, "c"), await fill(backup, rest)
    _of_another_log(backup, drive)
    assert await reopen(backup) == ("ab" + rest, 0)


async def test_a_table_of_another_reducer_is_rebuilt_without_being_told():
    def evolve(state, event: Written):
        return Journal((*state.lines, event.line.upper()))

    drive, shouting = (
        await fill(Drive(), "abc"),
        Machine("journal", Journal, decide_journal, evolve),
    )
    assert [await reopen(drive, shouting), await reopen(drive, shouting)] == [
        ("ABC", 0),
        ("ABC", 3),
    ]


@pytest.mark.parametrize("wrong", [list, len])
async def test_a_state_that_would_not_decode_again_outlives_compaction_as_it_is(wrong):
    def evolve(state, event: Written):
        return Journal(wrong(event.line))

    sloppy = Machine("journal", Journal, decide_journal, evolve)
    async with simulated(drive := await fill(Drive(), "a", sloppy), [sloppy]) as engine:
        assert engine.state(sloppy, "k").lines == wrong("a")
        assert await engine.compact() == 2
    async with simulated(drive, [sloppy]) as engine:
        assert engine.state(sloppy, "k").lines == wrong("a")


async def test_compaction_keeps_states_and_versions_and_an_idle_engine_carries_on():
    drive = await fill(Drive(), "ab")
    async with simulated(drive, [journal]) as idle, simulated(drive, [journal]) as engine:
        for line in "cd":
            await engine.send(journal, "k", write(line))
            assert await engine.compact() == engine.version(journal, "k") + 1
        assert await engine.compact() == 5
        with pytest.raises(durafold.HistoryCompacted, match="before 5"):
            engine.subscribe()
        receipt = await idle.send(journal, "k", write("e"), expected_version=4)
        assert receipt.state.lines == (*"abcde",)


def history_bytes(drive):
    return sum(len(file.data) for path, file in drive.files() if path.endswith(".log"))


@pytest.mark.parametrize("limit", [None, 65536])
async def test_history_is_kept_unless_a_limit_is_given(autojump_clock, limit):
    drive, most = Drive(), 0
    async with simulated(drive, [journal], history_limit=limit) as engine:
        for number in range(100):
            await engine.send_all([Send(journal, str(number), write("x" * 2000))])
            await trio.sleep(0.1)
            most = max(most, history_bytes(drive))
    assert most > 200_000 if limit is None else limit / 2 < most <= limit
    async with simulated(drive, [journal]) as engine:
        assert len(engine.states(journal)) == 100


async def test_a_limit_that_cannot_be_kept_is_reported_and_drops_nothing(autojump_clock, caplog):
    drive = await fill(Drive(), "a", diary)
    async with simulated(drive, [journal], history_limit=65536) as engine:
        for _ in range(10):
            await engine.send(journal, "k", write("x" * 9000))
        await trio.sleep(1)
    assert caplog.text.count("past its history_limit") == 1 and history_bytes(drive) > 90_000


async def test_remembered_states_are_bounded_and_their_ids_outlast_them(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_STATE_BYTES", 100_000)
    async with simulated(drive := Drive(), [journal], host=eager(drive)) as engine:
        for number in range(300):
            await engine.send(journal, "k", write("x" * 50), command_id=str(number))
    assert len(drive.find(TABLE).data) < 900_000  # A state for each id would take 2,400,000.
    async with simulated(drive, [journal]) as engine:
        again = [await engine.send(journal, "k", write(), command_id=str(n)) for n in range(300)]
    assert [(it.duplicate, it.version, len(it.events)) for it in again] == [
        (True, n + 1, 1) for n in range(300)
    ]
    assert all(len(it.state.lines) in (it.version, 300) for it in again)
    assert 20 < sum(len(it.state.lines) == it.version for it in again) < 150
