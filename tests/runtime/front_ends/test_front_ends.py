import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import durafold
from durafold import Handler, Retry, Send, aio, blocking
from durafold.log.file.disk import Disk
from tests.support.hosts import read_lines
from tests.support.machines import (
    Arm,
    Drop,
    Finish,
    Want,
    Work,
    alarm,
    is_done,
    journal,
    task,
    write,
)
from tests.support.programs import REPOSITORY, eventually, hear, program

VOLUME = REPOSITORY / "fixtures/examples/volume.py"


def test_the_volume_example_creates_one_volume_however_often_it_runs(tmp_path):
    runs = [subprocess.check_output([sys.executable, VOLUME], cwd=tmp_path) for _ in range(2)]
    (image,) = tmp_path.glob("*.img")
    assert runs == [b"Volume(phase='ready', size=1024, path='%b')\n" % image.name.encode()] * 2


def test_importing_durafold_does_not_import_trio():
    code = "import sys, durafold, durafold.log.reading; sys.exit('trio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_blocking_engine_does_all_that_the_trio_one_does(tmp_path):
    threads = []

    def work(effect: Work, attempt, engine):
        threads.append(threading.current_thread())
        if attempt.number == 1:
            sys.exit("not even this ends the engine")
        engine.send(journal, "k", write("from the handler"))
        return Finish()

    handlers = [Handler(work, retry=Retry(attempts=1))]
    with blocking.open_engine(tmp_path, [task, journal, alarm], handlers=handlers) as engine:
        records = engine.subscribe(machine=task)
        assert engine.send(task, "k", Want(), command_id="1").version == 1
        assert [next(records).type, next(records).event.error][1].endswith("by SystemExit")
        with pytest.raises(durafold.WaitTimeout, match="parked"):
            engine.wait(task, "k", is_done, timeout=0.01)
        assert len(engine.retry()) == 1
        engine.wait(task, "k", is_done)
        engine.send_all([Send(alarm, "k", Arm(0.01))])
        engine.wait(alarm, "k", lambda state: state.rang_at)
        assert [next(records).type, next(records).type] == ["durafold.EffectResumed", "Finished"]
        assert engine.compact() == 8
        assert engine.state(journal, "k").lines == ("from the handler",)
        last = engine.subscribe(7)
    assert threading.current_thread() not in threads and list(last) == []
    for call in (engine.compact, engine.retry, lambda: engine.state(task, "k")):
        with pytest.raises(durafold.EngineClosed):
            call()


def test_threads_share_a_blocking_engine(tmp_path):
    with blocking.open_engine(tmp_path, [journal]) as engine, ThreadPoolExecutor(8) as pool:
        reading = pool.submit(lambda: [next(it).seq for it in [engine.subscribe()] * 400])
        receipts = pool.map(lambda n: engine.send(journal, "k", write(str(n))), range(400))
        assert sorted(it.version for it in receipts) == reading.result() == list(range(1, 401))
    assert sorted(read_lines(Disk(), tmp_path), key=int) == list(map(str, range(400)))


def test_a_thread_that_times_out_is_told_and_never_overlaps_its_retry(tmp_path):
    steps, go = [], threading.Event()

    def work(effect: Work, attempt):
        steps.append("start")
        if attempt.number == 1:
            eventually(lambda: attempt.cancelled and go.is_set())
        steps.append("end")
        return Finish()

    handler = Handler(work, timeout=0.2, retry=Retry(delay=0))
    with blocking.open_engine(tmp_path, [task], handlers=[handler]) as engine:
        engine.send(task, "k", Want())
        assert next(engine.subscribe(1)).event.error == "timed out after 0.2 s"
        go.set()
        assert engine.wait(task, "k", is_done).done == ("it",)
    assert steps[:4] == ["start", "end", "start", "end"]


def test_closing_waits_for_a_thread_that_was_told_to_stop_and_records_no_failure(tmp_path):
    steps = []

    def work(effect: Work, attempt, engine):
        steps.append("start")
        try:
            engine.wait(task, "k", lambda state: steps.append("waiting"))
        finally:
            steps.append("end")

    with blocking.open_engine(tmp_path, [task], handlers=[work], close_timeout=0) as engine:
        engine.send(task, "k", Want())
        eventually(lambda: "waiting" in steps)
    assert steps[-1] == "end"
    with blocking.open_engine(tmp_path, [task]) as engine:
        assert engine.pending_effects()[0].failures == 0


def test_an_async_handler_needs_an_async_engine_unless_it_asks_for_trio(tmp_path):
    async def work(effect: Work, attempt, engine):
        await trio.sleep(0)
        await engine.send(task, "k", Finish())

    with (
        pytest.raises(durafold.DefinitionError, match="work is async"),
        blocking.open_engine(tmp_path, [task], handlers=[work]),
    ):
        pass
    with blocking.open_engine(tmp_path, [task], handlers=[Handler(work, trio=True)]) as engine:
        engine.send(task, "k", Want())
        assert engine.wait(task, "k", is_done).done == ("it",)


def test_an_error_in_opening_reaches_each_kind_of_caller(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path / "file", [task]):
            pass

    (tmp_path / "file").touch()
    with pytest.raises(durafold.StorageError), blocking.open_engine(tmp_path / "file", [task]):
        pass
    with pytest.raises(durafold.StorageError):
        asyncio.run(main())


def test_ctrl_c_at_any_moment_leaves_a_blocking_engine_equal_to_its_log(tmp_path):
    code = """
        import random, signal
        from durafold.log.reading import read_log
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with open_engine(sys.argv[1], [journal]) as engine:
            for round in range(300):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                    while True:
                        engine.send(journal, str(round), write("a", "b"))
                except KeyboardInterrupt:
                    engine.send(journal, str(round), write("c"))
            say(engine.states(journal) == read_log(sys.argv[1], [journal]).states(journal))
    """
    with program(code, tmp_path) as process:
        assert process.communicate(timeout=60)[0] == "True\n"


def test_ctrl_c_ends_a_blocking_wait_and_closes_the_engine(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with open_engine(sys.argv[1], [journal]) as engine:
                engine.wait(journal, "k", lambda state: say("waiting"))
        except KeyboardInterrupt:
            say("interrupted")
    """
    with program(code, tmp_path) as process:
        assert hear(process) == "waiting"
        os.kill(process.pid, signal.SIGINT)
        assert (hear(process), process.wait()) == ("interrupted", 0)


def test_the_asyncio_engine_runs_handlers_on_the_callers_loop(tmp_path):
    loops = []

    async def work(effect: Work, attempt, engine):
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(60 if attempt.number == 1 else 0)
        await engine.send(journal, "k", write("from the handler"))
        return Finish()

    async def main():
        handlers = [Handler(work, timeout=0.3, retry=Retry(attempts=1))]
        async with aio.open_engine(tmp_path, [task, journal], handlers=handlers) as engine:
            await engine.send_all([Send(task, "k", Want())])
            assert (await anext(engine.subscribe(1))).type == "durafold.EffectParked"
            with pytest.raises(durafold.WaitTimeout):
                await engine.wait(task, "k", is_done, timeout=0.01)
            await engine.retry()
            await engine.wait(task, "k", is_done)
            with pytest.raises(durafold.Refused):
                await engine.send(journal, "k", write("forbidden"))
            assert await engine.compact() == 6
            assert engine.state(journal, "k").lines == ("from the handler",)
            last = engine.subscribe(5)
        assert set(loops) == {asyncio.get_running_loop()} and [it async for it in last] == []

    asyncio.run(main())


def test_asyncio_senders_are_batched_and_a_cancelled_one_harms_nobody(tmp_path):
    async def main():
        async with aio.open_engine(tmp_path, [journal]) as engine:
            for key in "abc":
                sends = [
                    asyncio.create_task(engine.send(journal, key, write("x"))) for _ in range(99)
                ]
                await asyncio.sleep(0)
                sends.pop().cancel()
                assert [it.version for it in await asyncio.gather(*sends)] == list(range(1, 99))
            elsewhere = engine.send(journal, "d", write("from another loop"))
            assert (await asyncio.to_thread(asyncio.run, elsewhere)).version == 1

    asyncio.run(main())
    assert (tmp_path / "log/00000001.log").read_bytes().count(b'"check"') == 5


def test_an_asyncio_handler_is_cancelled_when_its_effect_leaves_or_the_engine_closes(tmp_path):
    async def main():
        steps = asyncio.Queue()

        async def work(effect: Work, attempt):
            steps.put_nowait("start")
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(0)
                steps.put_nowait("end")

        async with aio.open_engine(tmp_path, [task], handlers=[work], close_timeout=0) as engine:
            for command, step in [(Want(), "start"), (Drop(), "end"), (Want(), "start")]:
                await engine.send(task, "k", command)
                assert await steps.get() == step
        assert steps.get_nowait() == "end"

    asyncio.run(main())


async def test_a_plain_function_serves_an_async_engine_from_a_thread(tmp_path):
    def work(effect: Work, attempt):
        return Finish(str(threading.current_thread() is threading.main_thread()))

    async with durafold.open_engine(tmp_path, [task], handlers=[work]) as engine:
        await engine.send(task, "k", Want("False"))
        assert (await engine.wait(task, "k", is_done)).done == ("False",)


@pytest.mark.parametrize("front_end", ["blocking", "asyncio", "trio"])
def test_a_slow_predicate_on_a_busy_instance_does_not_outlast_the_timeout(tmp_path, front_end):
    calls = []

    def slow(state):
        if not calls:
            with blocking.open_engine(tmp_path, [journal]) as other:
                other.send_all([Send(journal, "k", write("a"))] * 200)
            engines[0].state(journal, "k")
        calls.append(time.sleep(0.02))

    async def wait(opening):
        async with opening as engine:
            engines.append(engine)
            await engine.wait(journal, "k", slow, timeout=0.3)

    engines = []
    with pytest.raises(durafold.WaitTimeout):
        if front_end == "asyncio":
            asyncio.run(wait(aio.open_engine(tmp_path, [journal])))
        elif front_end == "trio":
            trio.run(wait, durafold.open_engine(tmp_path, [journal]))
        else:
            with blocking.open_engine(tmp_path, [journal]) as engine:
                engines.append(engine)
                engine.wait(journal, "k", slow, timeout=0.3)
    assert len(calls) < 50


def test_an_asyncio_engine_wakes_a_wait_and_a_subscription_on_another_loop(tmp_path):
    waiting = threading.Event()

    async def elsewhere(engine):
        written = asyncio.create_task(engine.wait(journal, "k", lambda it: it.lines))
        record = asyncio.ensure_future(anext(engine.subscribe()))
        for _ in range(5):
            await asyncio.sleep(0)
        waiting.set()
        return (await written).lines, (await record).seq

    async def main():
        async with aio.open_engine(tmp_path, [journal]) as engine:
            results = []
            run = lambda: results.append(asyncio.run(elsewhere(engine), debug=True))  # noqa: E731
            (thread := threading.Thread(target=run, daemon=True)).start()
            await asyncio.to_thread(waiting.wait, 60)
            await engine.send(journal, "k", write("x"))
            await asyncio.to_thread(thread.join, 30)
            assert results == [(("x",), 1)]

    asyncio.run(main())


def test_ctrl_c_just_before_the_pipeline_is_woken_strands_no_later_commit(tmp_path, monkeypatch):
    with blocking.open_engine(tmp_path, [journal]) as engine:
        pipeline = engine._runtime.pipeline

        def interrupted():
            monkeypatch.undo()
            raise KeyboardInterrupt

        monkeypatch.setattr(pipeline, "commit_here", lambda requests: False)
        monkeypatch.setattr(pipeline._bell, "ring", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.send(journal, "k", write("x"))
        # As an effect's result does, this comes from the engine's own loop.
        (compacting := threading.Thread(target=engine.compact, daemon=True)).start()
        compacting.join(30)
        assert not compacting.is_alive()
