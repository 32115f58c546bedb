"""Every event says who asked for it."""

import asyncio
import os

import pytest
import trio

import durafold
from durafold import Handler, aio
from durafold.runtime.front_ends.portable import portable
from durafold.runtime.host import Host
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write


def in_a_thread(effect: Work, attempt, engine):
    engine.send(journal, "k", write(attempt.idempotency_key))
    return Finish()


async def in_a_task(effect: Work, attempt, engine):
    await engine.send(journal, "k", write(attempt.idempotency_key))
    return Finish()


@portable
async def library_call(engine, line):
    await engine.send(journal, "k", write(line))


def by_a_library_in_a_thread(effect: Work, attempt, engine):
    library_call(engine, attempt.idempotency_key)
    return Finish()


async def by_a_library_in_a_task(effect: Work, attempt, engine):
    await library_call(engine, attempt.idempotency_key)
    return Finish()


async def causes(opening):
    async with opening as engine:
        await engine.send(task, "k", Want())
        await engine.wait(task, "k", is_done)
        await engine.send(journal, "k", write("given"), cause="the night shift")
        assert engine.seq == 4
        key, records = engine.state(journal, "k").lines[0], engine.subscribe()
    found = [record.cause async for record in records]
    assert found == [Host().caller(), f"during:{key}", f"effect:{key}", "the night shift"]


@pytest.mark.parametrize("handler", [in_a_thread, in_a_task, Handler(in_a_task, trio=True)])
def test_a_command_without_a_cause_names_its_program_or_its_handler(tmp_path, handler):
    trio.run(causes, durafold.open_engine(tmp_path / "a", [task, journal], handlers=[handler]))
    asyncio.run(causes(aio.open_engine(tmp_path / "b", [task, journal], handlers=[handler])))


@pytest.mark.parametrize("handler", [by_a_library_in_a_thread, by_a_library_in_a_task])
def test_what_a_library_sends_for_a_handler_is_that_handlers(tmp_path, handler):
    trio.run(causes, durafold.open_engine(tmp_path / "a", [task, journal], handlers=[handler]))
    asyncio.run(causes(aio.open_engine(tmp_path / "b", [task, journal], handlers=[handler])))


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        (["/srv/office.py", "--token", "secret"], "office.py"),
        (["/srv/office/__main__.py"], "office"),
        (["-c"], "python"),
        (["\udcff"], "python"),
        ([], "python"),
    ],
)
def test_a_program_is_named_without_its_folder_and_arguments(monkeypatch, argv, name):
    monkeypatch.setattr("sys.argv", argv)
    assert Host().caller() == f"{name} by pid {os.getpid()}, uid {os.geteuid()}"
