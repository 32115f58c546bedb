"""One way to drive each of the three front ends, from a test without an event loop."""

import asyncio
import contextlib
import inspect
import time

import pytest
import trio

import durafold
from durafold import aio, blocking
from tests.support import postgres


class Front:
    """`run(scenario)` calls an async function that uses only `open`, `call` and `sleep`."""

    def __init__(self, name):
        self.name = name

    def run(self, scenario):
        return trio.run(scenario) if self.name == "trio" else asyncio.run(scenario())

    @contextlib.asynccontextmanager
    async def open(self, *arguments, **options):
        if self.name == "blocking":
            with blocking.open_engine(*arguments, **options) as engine:
                yield engine
        else:
            opener = durafold.open_engine if self.name == "trio" else aio.open_engine
            async with opener(*arguments, **options) as engine:
                yield engine

    async def call(self, answer):
        return await answer if inspect.isawaitable(answer) else answer

    async def sleep(self, seconds):
        await (trio.sleep if self.name == "trio" else asyncio.sleep)(seconds)

    async def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.005)


@pytest.fixture(params=["trio", "asyncio", "blocking"])
def front(request):
    return Front(request.param)


@pytest.fixture(params=["folder", pytest.param("postgresql", marks=pytest.mark.thorough)])
def location(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "data")
    return postgres.shared().url(schema=postgres.fresh_schema())
