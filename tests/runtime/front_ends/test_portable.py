import asyncio

import pytest
import trio

import durafold
from durafold import aio, blocking
from durafold.runtime.front_ends.portable import (
    last_state,
    portable,
    portable_method,
    require_handlers,
)
from tests.support.machines import alarm, journal, write


@portable
async def append(engine, line, seconds=0):
    await trio.sleep(seconds)
    return (await engine.send(journal, "k", write(line))).version


class Notebook:
    def __init__(self, engine):
        self.engine = engine

    @portable_method
    async def greet(self, name):
        await trio.sleep(0)
        return f"hello {name}"


def test_one_trio_function_serves_every_front_end(tmp_path):
    async def use(opening):
        async with opening as engine:
            return await append(engine, "a"), await Notebook(engine).greet("you")

    with blocking.open_engine(tmp_path, [journal]) as engine:
        assert (append(engine, "a"), Notebook(engine).greet("you")) == (1, "hello you")
        with pytest.raises(durafold.Refused):
            append(engine, "forbidden")
    assert asyncio.run(use(aio.open_engine(tmp_path, [journal]))) == (2, "hello you")
    assert trio.run(use, durafold.open_engine(tmp_path, [journal])) == (3, "hello you")
    assert Notebook.greet.__name__ == "greet"
    with pytest.raises(durafold.EngineClosed):
        append(engine, "a")
    assert last_state(engine, journal, "k").lines == ("a",)


def test_cancelling_an_asyncio_caller_cancels_the_operation(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path, [journal]) as engine:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(append(engine, "late", 60), 0.01)
            assert await append(engine, "a") == 1

    asyncio.run(main())


async def test_an_operation_names_a_wrong_engine_and_missing_handlers(tmp_path):
    with pytest.raises(durafold.UsageError, match="not str"):
        append("engine", "a")
    async with durafold.open_engine(tmp_path, [journal, alarm]) as engine:
        require_handlers(engine, alarm, "none")
        with pytest.raises(durafold.UsageError, match="open it with HANDLERS"):
            require_handlers(engine, journal, "HANDLERS")
