import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import EngineClosed, UsageError, aio, blocking
from durafold.runtime.portable import portable
from tests.support.programs import hear, program


@portable
async def divide(engine, number, *, by):
    assert isinstance(engine, durafold.Engine)
    await trio.lowlevel.checkpoint()
    return number / by


@portable
async def linger(engine, begun, unwound):
    try:
        begun()
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(0.01)
        unwound.append(True)


def test_one_operation_serves_all_three_front_ends(tmp_path):
    async def use(open_engine):
        async with open_engine(tmp_path, []) as engine:
            with pytest.raises(ZeroDivisionError):
                await divide(engine, 6, by=0)
            return await divide(engine, 6, by=3)

    with blocking.open_engine(tmp_path, []) as engine:
        with pytest.raises(ZeroDivisionError):
            divide(engine, 6, by=0)
        assert divide(engine, 6, by=3) == 2
    assert trio.run(use, durafold.open_engine) == asyncio.run(use(aio.open_engine)) == 2


def test_a_cancelled_asyncio_task_waits_for_the_operation_to_unwind(tmp_path):
    async def main():
        begun, unwound = threading.Event(), []
        async with aio.open_engine(tmp_path, []) as engine:
            task = asyncio.create_task(linger(engine, begun.set, unwound))
            await asyncio.to_thread(begun.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert unwound

    asyncio.run(main())


def test_closing_the_engine_ends_an_operation_and_refuses_the_next(tmp_path):
    begun, unwound = threading.Event(), []
    with ThreadPoolExecutor() as pool:
        with blocking.open_engine(tmp_path, []) as engine:
            waiting = pool.submit(linger, engine, begun.set, unwound)
            begun.wait()
        assert isinstance(waiting.exception(), EngineClosed) and unwound
    with pytest.raises(EngineClosed):
        divide(engine, 6, by=3)


def test_anything_but_an_engine_is_refused():
    with pytest.raises(UsageError, match="expected an engine"):
        divide("data", 6, by=3)


def test_ctrl_c_waits_for_the_operation_to_unwind(tmp_path):
    code = """
        from tests.runtime.test_portable import linger
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        unwound = []
        with open_engine(sys.argv[1], []) as engine:
            try:
                linger(engine, lambda: say("begun"), unwound)
            except KeyboardInterrupt:
                say(unwound)
    """
    with program(code, tmp_path) as process:
        assert hear(process) == "begun"
        process.send_signal(signal.SIGINT)
        assert hear(process) == "[True]"
