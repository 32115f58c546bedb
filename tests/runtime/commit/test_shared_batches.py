"""Commits that are decided together each get an outcome of their own."""

import errno

import pytest
import trio
import trio.testing

from durafold import (
    LimitExceeded,
    Machine,
    OutcomeUnknown,
    Send,
    StorageError,
)
from durafold.core import limits
from durafold.log.table.database import TableLost
from durafold.runtime.commit import folder_ledger
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.request import Request
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support import composed
from tests.support.hosts import VirtualHost, Writer, simulated
from tests.support.machines import (
    Journal,
    Write,
    Written,
    diary,
    evolve_journal,
    journal,
    write,
)


@pytest.fixture
def one_commit_a_batch(monkeypatch):
    monkeypatch.setattr(folder_ledger, "FULL_BYTES", 1)


def sending(line):
    return Request(Batch.send, ([Send(journal, "k", write(line))], "", ""))


def raising(error):
    def work(batch):
        raise error

    return Request(work)


async def test_a_full_disk_fails_only_the_senders_that_were_not_yet_written(
    autojump_clock, one_commit_a_batch
):
    host, outcomes = VirtualHost(SimulatedDisk(drive := Drive())), {}

    def fill_up(call, path):
        if "write" in call and engine._view.fold.seq == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    async def send(line):
        try:
            await engine.send(journal, "k", write(line))
            outcomes["written"] = line
        except StorageError:
            outcomes["refused"] = line

    async with simulated(drive, [journal], host=host) as engine:
        await engine.send(journal, "k", write("first"))
        host.disk.before = fill_up
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, "a")
            nursery.start_soon(send, "b")
        host.disk.before = None
    assert sorted(outcomes.values()) == ["a", "b"]
    async with simulated(drive, [journal]) as engine:
        assert engine.state(journal, "k").lines == ("first", outcomes["written"])


def test_an_interrupt_leaves_a_written_commit_its_receipt(one_commit_a_batch):
    written, interrupted = sending("a"), raising(KeyboardInterrupt())
    with Writer(SimulatedDisk(Drive())) as writer:
        with pytest.raises(KeyboardInterrupt):
            writer.ledger.commit([written, interrupted])
        assert written.unwrap()[0].state.lines == ("a",)
        with pytest.raises(OutcomeUnknown, match="repeat it by its id"):
            interrupted.unwrap()
        writer.write("b")
        assert writer.lines == ("a", "b")


def test_a_lost_table_has_only_the_unwritten_commits_decided_again(one_commit_a_batch):
    written, meeting, behind = sending("a"), raising(TableLost("it was deleted")), sending("b")
    with Writer(SimulatedDisk(Drive())) as writer:
        writer.ledger.commit([written, meeting, behind])
        assert written.unwrap()[0].state.lines == ("a",)
        assert not meeting.settled and not behind.settled
        writer.ledger.commit([behind])
        assert writer.lines == ("a", "b")


async def test_commands_that_are_too_large_together_are_all_refused(autojump_clock, monkeypatch):
    monkeypatch.setattr(limits, "COMMIT_BYTES", 1000)
    sends = [Send(journal, key, write("x" * 500)) for key in "ab"]
    async with simulated(Drive(), [journal]) as engine:
        with pytest.raises(LimitExceeded, match="the limit is 1,000: split it"):
            await engine.send_all(sends)
        assert engine.states(journal) == {}
        for send in sends:
            await engine.send_all([send])
        assert engine.seq == 2


async def test_decide_may_yield_its_events(autojump_clock):
    def decide(state, command: Write, ctx):
        yield from map(Written, command.lines)

    yielding = Machine("journal", Journal, decide, evolve_journal)
    async with simulated(Drive(), [yielding]) as engine:
        receipt = await engine.send(yielding, "k", write("a", "b"))
    assert receipt.events == (Written("a"), Written("b"))


async def test_a_reader_of_all_states_sees_earlier_commits_of_that_machine_only(autojump_clock):
    def list_journals(reader):
        return write(*sorted(reader.states(journal)))

    async with simulated(Drive(), [journal, diary]) as engine:
        requests = [
            engine._send_all_request([Send(journal, "a", write("x"))], None, ""),
            engine._send_all_request([Send(diary, "b", write("x"))], None, ""),
            engine._read_and_send_request(diary, "list", list_journals, None, ""),
        ]
        with engine._ledger.mutex:
            engine._ledger.commit(requests)
        assert engine.state(diary, "list").lines == ("a",)


async def test_a_reaction_that_is_withdrawn_leaves_another_waiting_for_the_same(autojump_clock):
    task = composed.task
    async with simulated(Drive(), [task], [composed.awaiting]) as engine:
        await engine.send_all([Send(task, key, composed.Begin(("needed",))) for key in "ab"])
        await trio.sleep(1)
        await engine.send(task, "a", composed.Begin(()))
        await engine.send(task, "needed", composed.Finish())
        await engine.wait(task, "b", lambda it: it.done, timeout=1)
        assert not engine.state(task, "a").done
