"""A sender or a writer that has been alone is quick, at no cost to the others."""

import asyncio
import contextlib
import errno
import os

import pytest
import trio

import durafold.aio
import durafold.blocking
from durafold.log.file.disk import Disk
from durafold.log.file.folder import Folder
from durafold.log.file.locks import WriteLock
from durafold.runtime.commit import folder_ledger
from durafold.runtime.commit.folder_ledger import FolderLedger
from durafold.runtime.effects.polling import Poller
from durafold.runtime.front_ends.engine import open_with
from durafold.runtime.front_ends.wiring import Options
from durafold.runtime.host import Host
from tests.support.machines import journal, write
from tests.support.programs import eventually


class QuickDisk(Disk):
    syncs = 0

    def sync(self, fd):
        self.syncs += 1


@pytest.fixture(autouse=True)
def quick_however_busy_the_machine_is(monkeypatch):
    monkeypatch.setattr(folder_ledger, "_QUICK_SECONDS", float("inf"))


async def alone_for_a_while(engine):
    for _ in range(100):
        await engine.send(journal, "warm", write("x"))


def on_a_quick_disk(folder):
    host = Host()
    host.disk = QuickDisk()
    return host.disk, open_with(Options(folder, [journal], host=host))


async def test_a_lone_sender_that_is_cancelled_appends_nothing(tmp_path):
    async with on_a_quick_disk(tmp_path)[1] as engine:
        await alone_for_a_while(engine)
        with trio.CancelScope() as scope:
            scope.cancel()
            await engine.send(journal, "k", write("cancelled"))
        assert scope.cancelled_caught and engine.version(journal, "k") == 0


async def test_senders_that_join_a_lone_one_are_batched_in_order(tmp_path):
    disk, opening = on_a_quick_disk(tmp_path)
    called = []

    async def sender(name):
        for number in range(20):
            called.append(line := f"{name}.{number}")
            await engine.send(journal, "k", write(line))

    async with opening as engine:
        await alone_for_a_while(engine)
        disk.syncs = 0
        async with trio.open_nursery() as nursery:
            for name in range(50):
                nursery.start_soon(sender, name)
        assert engine.state(journal, "k").lines == tuple(called)
        assert disk.syncs <= 2 * 20 + 1


def test_asyncio_senders_that_join_a_lone_one_are_batched_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(Host, "disk", disk := QuickDisk())
    # A poll from the engine's own thread may take the mutex at any moment, and split a batch.
    monkeypatch.setattr(Poller, "run", lambda poller: trio.sleep_forever())
    called = []

    async def sender(engine, name):
        for number in range(20):
            called.append(line := f"{name}.{number}")
            await engine.send(journal, "k", write(line))

    async def main():
        async with durafold.aio.open_engine(tmp_path, [journal]) as engine:
            await alone_for_a_while(engine)
            disk.syncs = 0
            await asyncio.gather(*(sender(engine, name) for name in range(50)))
            assert engine.state(journal, "k").lines == tuple(called)
            assert disk.syncs <= 2 * 20 + 1

    asyncio.run(main())


def test_a_lone_asyncio_sender_that_is_cancelled_gives_up_its_place_in_line(tmp_path, monkeypatch):
    monkeypatch.setattr(Host, "disk", QuickDisk())

    def gets_in(lock):
        try:
            return lock.acquire()
        finally:
            lock.release()

    async def main():
        async with durafold.aio.open_engine(tmp_path, [journal]) as engine:
            await alone_for_a_while(engine)
            with contextlib.closing(WriteLock(Folder(Disk(), str(tmp_path)))) as other:
                assert other.acquire()
                sending = asyncio.create_task(engine.send(journal, "k", write("x")))
                await asyncio.sleep(0)
                sending.cancel()
                await asyncio.wait([sending])
                other.release()
                await asyncio.to_thread(eventually, lambda: gets_in(other))

    asyncio.run(main())


def test_a_writer_that_was_alone_lets_a_waiter_in_within_eight_turns(tmp_path):
    busy, waiter = (WriteLock(Folder(Disk(), str(tmp_path))) for _ in range(2))
    try:
        for _ in range(200):
            assert busy.acquire()
            busy.release()
        assert busy.acquire() and not waiter.acquire()
        for _ in range(8):
            busy.release()
            if not busy.acquire():
                break
        assert not busy.held and waiter.acquire()
    finally:
        busy.close()
        waiter.close()


def test_a_commit_is_synced_although_the_hint_to_the_disk_is_refused(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "not here")

    monkeypatch.setattr(os, "posix_fadvise", refuse, raising=False)
    monkeypatch.setattr(Host, "disk", disk := QuickDisk())
    with durafold.blocking.open_engine(tmp_path, [journal]) as engine:
        disk.syncs = 0
        assert engine.send(journal, "k", write("x")).version == disk.syncs == 1


def test_the_table_is_saved_although_every_poll_meets_a_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(Host, "save_every", 10)
    monkeypatch.setattr(
        FolderLedger, "current", property(lambda _: True, lambda *_: None), raising=False
    )
    with durafold.blocking.open_engine(tmp_path, [journal]) as engine:
        for _ in range(10):
            engine.send(journal, "k", write("x"))
        eventually(lambda: engine._view.fold.saved == 10)
