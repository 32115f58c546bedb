import asyncio
import threading

import pytest
import trio

import durafold
from durafold import EngineClosed, aio, session
from durafold.kits.session.clients import Client
from durafold.session import CloseFailed, Session, StartFailed, Status
from tests.kits.session.support import HANDLERS, failing, opened
from tests.support.programs import eventually


async def use(main, provider):
    provider.wont_start.add("b")
    assert (await main.open("a")).open
    with pytest.raises(StartFailed) as caught:
        await main.open("b")
    assert main.status().run_id == caught.value.reopened
    assert await main.execute("x") == "client of a: x"
    await main.close()
    assert (main.status(), provider.on_disk()) == (Status(), [])


def until_cancelled(provider, target):
    provider.during[f"start {target}"] = lambda run: eventually(lambda: run.cancelled)


def is_at_rest(main):
    return main.engine.state(session.MACHINES[0], "main").opening is None


async def test_a_trio_program_awaits_a_session(tmp_path, provider):
    async with durafold.open_engine(tmp_path / "data", session.MACHINES, handlers=HANDLERS) as it:
        await use(Session(it, "main", provider), provider)


def test_an_asyncio_program_awaits_a_session(tmp_path, provider):
    async def run():
        async with aio.open_engine(tmp_path / "data", session.MACHINES, handlers=HANDLERS) as it:
            await use(Session(it, "main", provider), provider)

    asyncio.run(run())


async def test_a_cancelled_trio_task_leaves_no_client_and_reopens_nothing(tmp_path, provider):
    until_cancelled(provider, "b")
    async with durafold.open_engine(tmp_path / "data", session.MACHINES, handlers=HANDLERS) as it:
        main = Session(it, "main", provider)
        await main.open("a")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(main.open, "b")
            await trio.to_thread.run_sync(eventually, lambda: "start b" in provider.calls)
            nursery.cancel_scope.cancel()
        await trio.to_thread.run_sync(eventually, lambda: is_at_rest(main))
        assert (main.status(), provider.on_disk()) == (Status(), [])
    assert provider.calls == ["start a", "close a", "start b", "close b"]


async def test_an_open_whose_caller_left_during_a_slow_release_does_not_keep_the_session_busy(
    tmp_path, provider
):
    gate = threading.Event()
    provider.during["close a"] = lambda run: gate.wait(60)
    async with durafold.open_engine(tmp_path / "data", session.MACHINES, handlers=HANDLERS) as it:
        main = Session(it, "main", provider)
        await main.open("a")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(main.open, "b")
            await trio.to_thread.run_sync(eventually, lambda: "close a" in provider.calls)
            nursery.cancel_scope.cancel()
        with pytest.raises(CloseFailed):
            await Session(it, "main", timeout=0.01).close()
        gate.set()
        await main.close()
    assert (provider.calls, provider.on_disk()) == (["start a", "close a"], [])


def test_a_cancelled_asyncio_task_leaves_no_client(tmp_path, provider):
    until_cancelled(provider, "a")

    async def run():
        async with aio.open_engine(tmp_path / "data", session.MACHINES, handlers=HANDLERS) as it:
            main = Session(it, "main", provider)
            task = asyncio.create_task(main.open("a"))
            await asyncio.to_thread(eventually, lambda: provider.calls)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(eventually, lambda: is_at_rest(main))
            assert (main.status(), provider.on_disk()) == (Status(), [])

    asyncio.run(run())


def test_a_start_that_its_engine_left_behind_is_closed_and_not_repeated(tmp_path, provider):
    until_cancelled(provider, "a")
    errors = []
    with opened(tmp_path) as engine:
        main = Session(engine, "main", provider)
        caller = threading.Thread(target=lambda: errors.append(failing(Exception, main.open, "a")))
        caller.start()
        eventually(lambda: provider.calls)
    caller.join()
    assert isinstance(errors[0], EngineClosed)
    with opened(tmp_path) as engine:
        assert Session(engine, "main", provider).open("b").open
    assert provider.calls == ["start a", "close a", "start b"]


def test_two_engines_of_one_process_start_and_close_each_client_once(
    tmp_path, provider, monkeypatch
):
    def once_both_have_come(method):
        barrier, call = threading.Barrier(2, timeout=30), getattr(Client, method)

        def together(*arguments, **options):
            barrier.wait()
            call(*arguments, **options)
            barrier.wait()

        monkeypatch.setattr(Client, method, together)

    once_both_have_come("start")
    once_both_have_come("close")
    with opened(tmp_path) as one, opened(tmp_path) as two:
        Session(one, "main", provider).open("a")
        assert Session(two, "main").execute("x") == "client of a: x"
        Session(two, "main").close()
    assert provider.calls == ["start a", "execute a", "close a"]
