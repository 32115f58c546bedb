"""`failed` tells a program that its engine can't go on."""

import asyncio
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing

import durafold
from durafold import OutcomeUnknown, aio, blocking
from durafold.log.file.disk import Disk
from tests.support.machines import journal, write


@pytest.fixture
def break_the_disk(monkeypatch):
    def sync(disk, fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    return lambda: monkeypatch.setattr(Disk, "sync", sync)


async def test_failed_raises_the_reason_in_trio(tmp_path, break_the_disk):
    async def watch():
        with pytest.raises(OutcomeUnknown, match="fsync"):
            await engine.failed()

    async with durafold.open_engine(tmp_path, [journal]) as engine, trio.open_nursery() as tasks:
        tasks.start_soon(watch)
        await engine.send(journal, "k", write("sound"))
        await trio.testing.wait_all_tasks_blocked()
        assert tasks.child_tasks
        break_the_disk()
        with pytest.raises(OutcomeUnknown):
            await engine.send(journal, "k", write("lost"))
        await watch()


def test_failed_raises_the_reason_in_asyncio(tmp_path, break_the_disk):
    async def main():
        async with aio.open_engine(tmp_path, [journal]) as engine:
            watching = asyncio.create_task(engine.failed())
            await engine.send(journal, "k", write("sound"))
            assert not watching.done()
            break_the_disk()
            for step in (engine.send(journal, "k", write("lost")), watching, engine.failed()):
                with pytest.raises(OutcomeUnknown, match="fsync"):
                    await step

    asyncio.run(main())


def test_failed_raises_in_a_thread_when_the_engine_is_closed(tmp_path):
    with ThreadPoolExecutor() as threads:
        with blocking.open_engine(tmp_path, [journal]) as engine:
            watching = threads.submit(engine.failed)
            engine.send(journal, "k", write("sound"))
            assert not watching.done()
        assert watching.exception().code == "engine_closed"
