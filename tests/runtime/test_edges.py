"""Races and failures that ordinary use seldom meets, each brought about on purpose."""

import errno
import os
import threading

import msgspec
import pytest
import trio
import trio.testing

import durafold
from durafold import Effect, Machine, Send, blocking
from durafold.log import reading
from durafold.log.compacting import next_base
from durafold.log.file import frames
from durafold.log.file.disk import Disk, opened
from durafold.log.file.folder import BaseHeader, Folder
from durafold.log.file.reader import FileSource
from durafold.log.restore import restore
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.request import Request
from durafold.testing.disk import Drive, SimulatedDisk
from durafold.testing.drive import os_error
from tests.runtime.commit.test_processes import locked
from tests.runtime.commit.test_sending import together
from tests.runtime.effects.test_effects import Worker, history
from tests.support.following import followed
from tests.support.hosts import ROOT, VirtualHost, Writer, die_at, read_lines, simulated
from tests.support.machines import (
    Drop,
    Finish,
    Task,
    Want,
    Work,
    decide_task,
    evolve_task,
    is_done,
    journal,
    task,
    write,
)

WATERMARK = ROOT + "/log/watermark"


def source_on(drive):
    return FileSource(Folder(SimulatedDisk(drive), ROOT))


def written(*lines):
    with Writer(SimulatedDisk(drive := Drive())) as writer:
        for line in lines:
            writer.write(line)
    return drive


async def test_an_idle_engine_polls_less_often_and_writes_nothing(autojump_clock):
    host, calls = VirtualHost(SimulatedDisk(drive := Drive())), []
    async with simulated(drive, [journal], host=host) as engine:
        await engine.send(journal, "k", write("a"))
        await trio.sleep(5)
        host.disk.before = lambda call, path: calls.append(call)
        await trio.sleep(10)
        assert (set(calls), calls.count("read")) == ({"stat", "read"}, 40)


async def test_opening_waits_for_a_writer_that_is_in_the_middle_of_a_commit(autojump_clock):
    drive = written("a")
    writer = Writer(SimulatedDisk(drive))
    assert writer.store.try_lock()
    drive.find(ROOT + "/log/00000001.log").data += b'{"seq":2,"half'

    async def let_go():
        await trio.sleep(1)
        writer.store.unlock()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(let_go)
        async with simulated(drive, [journal]) as engine:
            assert trio.current_time() >= 1 and engine.state(journal, "k").lines == ("a",)


async def test_opening_waits_for_a_repair_and_gives_up(autojump_clock):
    repairer = SimulatedDisk(drive := written("a"))
    assert repairer.try_lock(repairer.open(ROOT + "/log", os.O_RDONLY))
    with pytest.raises(durafold.LockTimeout, match=f"last to write was {os.getpid()}"):
        async with simulated(drive, [journal]):
            pass


def test_a_reader_does_not_take_a_locked_log_without_a_watermark_for_empty(tmp_path, monkeypatch):
    with Writer(Disk(), tmp_path) as writer:
        writer.write("a")
    (tmp_path / "log/watermark").unlink()
    monkeypatch.setattr(reading, "_PATIENCE_SECONDS", 0.02)
    with locked(tmp_path), pytest.raises(durafold.LockTimeout, match=str(os.getpid())):
        reading.read_log(tmp_path, [journal])


async def test_a_subscriber_gets_every_event_even_if_no_watermark_can_be_written(autojump_clock):
    host = VirtualHost(SimulatedDisk(drive := written("a")))

    def refuse(call, path):
        if (call, path) == ("write", WATERMARK):
            raise os_error(errno.EIO)

    async with simulated(drive, [journal], host=host) as engine:
        host.disk.before = refuse
        await engine.send(journal, "k", write("b"))
        records, unread = engine.subscribe(1), engine.subscribe(1)
        other = SimulatedDisk(drive)
        lock = other.open(ROOT, os.O_RDONLY)
        assert other.try_lock(lock)
        with trio.move_on_after(1) as waiting:
            await anext(records)
        other.unlock(lock)
        assert waiting.cancelled_caught and (await anext(records)).seq == 2
        assert other.try_lock(lock)
    with pytest.raises(durafold.EngineClosed):
        await anext(unread)


def test_a_restore_that_a_compaction_overtakes_starts_over():
    drive = written("a", "b")
    source, writer = source_on(drive), Writer(SimulatedDisk(drive))

    def reader(after):
        writer.compact()
        del source.reader
        return source.reader(after)

    source.reader = reader
    assert restore(source, [journal], use_table=False)[0].state(journal, "k").lines == (*"ab",)


def test_a_look_at_the_segments_that_a_compaction_overtakes_starts_over():
    drive = written("a", "b")
    source, writer = source_on(drive), Writer(SimulatedDisk(drive))
    source.folder.disk.before = lambda call, path: writer.compact() if call == "list" else None
    assert source.first_seq() == 3


def test_the_state_at_an_event_uses_no_table_that_is_newer():
    with Writer(SimulatedDisk(drive := written("a"))) as writer:
        writer.compact()
        for line in "bcde":
            writer.write(line)
            if line == "c":
                writer.save()
    for until in range(1, 6):
        fold, _ = restore(source_on(drive), [journal], until=until)
        assert fold.state(journal, "k").lines == (*"abcde",)[:until]
    with pytest.raises(durafold.HistoryCompacted):
        restore(source_on(drive), [journal], until=0)


def test_no_base_is_built_from_less_than_the_whole_history():
    building = next_base(source_on(written("a")), [journal], 5, 0)
    with pytest.raises(durafold.Refused, match="could not be read up to event 5"), building:
        pass


@pytest.mark.parametrize(
    ("name", "words"), [("base", "segment is missing"), ("watermark", "another")]
)
def test_an_old_base_or_a_foreign_watermark_is_damage(name, words):
    with Writer(SimulatedDisk(drive := written("a"))) as writer:
        writer.compact()
        wrong = (drive if name == "base" else written("x")).find(f"{ROOT}/log/{name}").data
        writer.write("b")
        writer.compact()
    drive.find(f"{ROOT}/log/{name}").data = wrong
    with pytest.raises(durafold.CorruptLog, match=words):
        read_lines(SimulatedDisk(drive))


def test_a_process_that_is_behind_does_not_set_the_table_back():
    drive = written("a")
    with Writer(SimulatedDisk(drive)) as behind, Writer(SimulatedDisk(drive)) as ahead:
        ahead.write("b")
        ahead.save()
        behind.save()
    with Writer(SimulatedDisk(drive)) as writer:
        assert (writer.ledger.view.fold.table(journal).seq, writer.lines) == (2, ("a", "b"))


def test_following_wakes_on_a_commit(tmp_path):
    with Writer(Disk(), tmp_path) as writer:
        chunks = followed(reading.open_source(tmp_path))
        for seq in (1, 2, 3):
            writer.write(str(seq))
            assert [entry.seq for entry in next(chunks)] == [seq]
        chunks.close()


async def test_a_read_error_while_idle_passes_and_an_interrupt_reloads(autojump_clock):
    host = VirtualHost(SimulatedDisk(drive := Drive()))
    async with simulated(drive, [task], host=host) as engine, simulated(drive, [task]) as other:
        await trio.testing.wait_all_tasks_blocked()
        await other.send(task, "k", Want())

        def interrupt(entries, own):
            del engine._view.apply
            raise KeyboardInterrupt

        engine._view.apply = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.state(task, "k")
        await engine._runtime.upkeep.save()
        assert engine.state(task, "k").wanted == ("it",)
        await other.send(task, "k", Finish())
        host.disk.before = lambda call, path: (_ for _ in ()).throw(os_error(errno.EIO))
        await trio.sleep(1)
        host.disk.before = None
        await engine.wait(task, "k", is_done, timeout=1)


async def test_a_waiter_sees_the_state_of_an_engine_that_a_compaction_made_reload(autojump_clock):
    drive = Drive()
    async with simulated(drive, [journal]) as engine, simulated(drive, [journal]) as other:

        async def outrun():
            await trio.testing.wait_all_tasks_blocked()
            for line in "ab":
                await other.send(journal, "k", write(line))
                await other.compact()

        state, _ = await together(lambda: engine.wait(journal, "k", lambda s: s.lines[1:]), outrun)
        assert state.lines == ("a", "b")


async def test_retry_and_compaction_see_the_commits_queued_before_them():
    async with simulated(
        Drive(), [task], [Worker(durafold.AttemptFailed("", park=True))]
    ) as engine:
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", lambda state: engine.pending_effects()[0].parked)
        drop = Request(Batch.send, ([Send(task, "k", Drop())], "", ""))
        engine._runtime.pipeline.submit([drop])
        assert await engine.retry() == [] and drop.settled
        engine._runtime.pipeline.submit(
            [Request(Batch.send, ([Send(task, "k", Finish())], "", ""))]
        )
        assert await engine.compact() == 5


async def test_a_failure_of_an_effect_that_is_no_longer_pending_is_not_recorded(autojump_clock):
    drive = Drive()

    async def work(effect: Work, attempt):
        await other.send(task, "k", Drop())
        raise OSError

    async with simulated(drive, [task]) as other, simulated(drive, [task], [work]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(1)
        assert [it.type for it in await history(engine)] == ["Wanted", "Dropped"]


async def test_a_result_whose_fsync_fails_stops_the_engine_and_frees_its_claim(autojump_clock):
    host = VirtualHost(SimulatedDisk(drive := Drive()))

    async def work(effect: Work, attempt):
        die_at(host.disk, "sync", os_error(errno.EIO))
        return Finish()

    async with simulated(drive, [task], [work], host=host) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(1)
        with pytest.raises(durafold.OutcomeUnknown):
            await engine.failed()
        async with simulated(drive, [task], [Worker()]) as other:
            assert (await other.wait(task, "k", is_done, timeout=5)).done == ("it",)


class Huge(Effect):
    text: str


async def test_new_effects_that_cannot_be_recorded_do_not_run(autojump_clock, caplog):
    def pending(state) -> list[Huge]:
        return [Huge("x" * 2_000_000) for _ in state.wanted]

    async def work(effect: Huge, attempt):
        runs.append(effect)

    runs, before = [], Machine("task", Task, decide_task, evolve_task)
    async with simulated(drive := Drive(), [before]) as engine:
        await engine.send(before, "k", Want())
    after = Machine("task", Task, decide_task, evolve_task, pending)
    async with simulated(drive, [after], [work]) as engine:
        await trio.sleep(10)
        await engine.send(after, "k", Drop())
    assert runs == [] and caplog.text.count("can't be recorded") == 1


async def test_a_machine_that_has_lost_its_pending_closes_its_old_effects():
    async with simulated(drive := Drive(), [task]) as engine:
        await engine.send(task, "k", Want())
    plain = Machine("task", Task, decide_task, evolve_task)
    async with simulated(drive, [plain]) as engine:
        await engine.send(plain, "k", Want("another"))
        assert engine.pending_effects() == []


def test_closing_fails_the_senders_that_still_wait_for_the_lock(tmp_path):
    errors = []

    def send():
        try:
            engine.send(journal, "k", write("a"))
        except durafold.Error as error:
            errors.append(error.code)

    with blocking.open_engine(tmp_path, [journal]):
        pass
    with locked(tmp_path), blocking.open_engine(tmp_path, [journal], lock_timeout=60) as engine:
        threads = [threading.Thread(target=send) for _ in range(4)]
        for thread in threads:
            thread.start()
    for thread in threads:
        thread.join()
    late = Request(Batch.send, ([], "", ""))
    engine._runtime.pipeline.submit([late])
    assert [*errors, late.error.code] == ["engine_closed"] * 5


async def test_an_event_of_a_later_engine_is_refused_by_name():
    async with simulated(drive := Drive(), [journal]) as engine:

        def write_notice(batch):
            batch._notify(("journal", "k"), durafold.core.notices.CommandIgnored(), "")
            batch.entries[0].type = "durafold.Invented"

        with pytest.raises(durafold.UnreadableEvent):
            await engine._runtime.pipeline.call(Request(write_notice))
    with pytest.raises(durafold.UnreadableEvent, match=r"1 \(durafold.Invented\).*upgrade"):
        read_lines(SimulatedDisk(drive))


@pytest.mark.parametrize("end", ["dropped", "closed"])
async def test_an_error_in_a_handlers_nursery_as_it_is_cancelled_harms_nothing(end):
    async def fail_on_the_way_out():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    async def work(effect: Work, attempt):
        attempts.append(attempt)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_on_the_way_out)
            await trio.sleep_forever()

    attempts = []
    async with simulated(Drive(), [task], [work]) as engine:
        for command in [Want(), Drop(), Finish("other")] if end == "dropped" else [Want()]:
            await engine.send(task, "k", command)
            await trio.testing.wait_all_tasks_blocked()
    assert [attempt.cancelled for attempt in attempts] == [True]


async def test_one_handler_listed_twice_counts_once():
    handler = durafold.Handler(worker := Worker())
    async with simulated(Drive(), [task], [handler, handler]) as engine:
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", is_done)
    assert len(worker.attempts) == 1


async def test_a_subscriber_is_never_ahead_of_the_state(autojump_clock):
    drive = Drive()
    async with simulated(drive, [journal]) as engine, simulated(drive, [journal]) as other:
        await engine.send(journal, "k", write("a"))
        await trio.sleep(1)
        records = engine.subscribe()
        await other.send(journal, "k", write("b"))
        for seq in (1, 2):
            assert (await anext(records)).seq == seq <= engine._view.fold.seq


def test_a_base_that_does_not_meet_its_segment_is_damage():
    with Writer(SimulatedDisk(drive := written("a"))) as writer:
        writer.compact()
        wrong = BaseHeader(writer.store.identity(), 2, 7)
    drive.find(ROOT + "/log/base").data = bytearray(frames.encode(msgspec.json.encode(wrong)))
    with pytest.raises(durafold.CorruptLog, match="starts at event 2, not 8"):
        source_on(drive).first_seq()


def test_a_segment_that_starts_at_the_wrong_event_is_damage():
    with Writer(SimulatedDisk(drive := Drive()), segment_bytes=100) as writer:
        writer.write("a"), writer.write("b")
        wrong = durafold.replace(writer.store.folder.header(2), first=9)
    drive.find(ROOT + "/log/00000002.log").data = bytearray(wrong.frame())
    with pytest.raises(durafold.CorruptLog, match="starts at 9, not 2"):
        read_lines(SimulatedDisk(drive))


def test_a_folder_above_the_log_that_is_closed_to_us_does_not_stop_its_creation():
    def refuse(call, path):
        if (call, path) == ("sync_folder", "/"):
            raise os_error(errno.EACCES)

    disk = SimulatedDisk(Drive())
    disk.before = refuse
    with Writer(disk) as writer:
        writer.write("a")
        assert writer.lines == ("a",)


def test_a_lock_that_nobody_holds_has_no_holder(tmp_path):
    with opened(disk := Disk(), str(tmp_path)) as fd:
        assert disk.lock_holder(fd) is None


def test_an_engine_never_waits_for_itself_when_its_mutex_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("durafold.runtime.commit.folder_ledger._REFRESH_PATIENCE", 0.01)
    with blocking.open_engine(tmp_path, [journal]) as engine:
        engine.send(journal, "k", write("a"))
        with engine._ledger.mutex:
            assert engine.version(journal, "k") == 1
