"""Engines that are declared once, and that each process opens for itself."""

import asyncio
import gc
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import durafold
from durafold import (
    DefinitionError,
    EngineClosed,
    Health,
    OutcomeUnknown,
    UsageError,
    aio,
    blocking,
)
from durafold.log.file.disk import Disk
from durafold.runtime.front_ends import process_hooks
from durafold.runtime.telemetry import flushing
from durafold.toolkit import portable
from tests.support.machines import Finish, Want, Work, is_done, journal, task, write
from tests.support.programs import eventually, hear, program, tell


@pytest.fixture(autouse=True)
def _nothing_stays_open():
    before = signal.getsignal(signal.SIGTERM)
    yield
    process_hooks.reset_all()
    signal.signal(signal.SIGTERM, before)


def finish(effect: Work, attempt):
    return Finish(effect.name)


def test_it_opens_at_its_first_use(tmp_path):
    engine = blocking.declare_engine(tmp_path / "data", [task, journal], handlers=[finish])
    assert isinstance(engine, blocking.Engine) and not (tmp_path / "data").exists()
    engine.send(task, "a", Want())
    assert engine.wait(task, "a", is_done, timeout=60).done == ("it",)
    assert engine.seq == 2


def test_threads_that_use_it_first_together_get_one_engine(location):
    asked, together = [], threading.Barrier(6)
    engine = blocking.declare_engine(lambda: asked.append(1) or location, [journal])

    def use(number):
        together.wait()
        engine.send(journal, "a", write(str(number)))

    assert asked == []
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(use, range(6)))
    assert (engine.version(journal, "a"), asked) == (6, [1])


def test_mistakes_show_where_it_is_declared(tmp_path):
    with pytest.raises(DefinitionError, match="not in the annotation"):
        blocking.declare_engine(lambda: tmp_path, [journal], handlers=[finish])
    with pytest.raises(UsageError, match="there is no store for mysql"):
        aio.declare_engine("mysql://127.0.0.1/a", [journal])


def test_a_relative_folder_is_the_one_at_the_declaration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = blocking.declare_engine("data", [journal])
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    engine.open()
    assert (tmp_path / "data").exists() and os.listdir() == []


def test_once_closed_it_stays_so_until_it_is_opened(tmp_path):
    with blocking.declare_engine(tmp_path, [journal]) as engine:
        engine.send(journal, "a", write("one"))
        engine.open()
    with pytest.raises(EngineClosed, match="open"):
        engine.state(journal, "a")
    assert "closed" in engine.health().problem
    with engine:
        assert engine.state(journal, "a").lines == ("one",)


def test_a_handler_can_use_it_while_it_closes(tmp_path):
    began = threading.Event()

    def work(effect: Work, attempt):
        began.set()
        eventually(lambda: engine.health() == Health(False, "the engine is closing"))
        engine.send(journal, "a", write("late"))
        return Finish()

    engine = blocking.declare_engine(tmp_path, [task, journal], handlers=[work], close_timeout=60)
    with engine:
        engine.send(task, "a", Want())
        began.wait()
    with blocking.open_engine(tmp_path, [task, journal]) as other:
        assert is_done(other.state(task, "a")) and other.version(journal, "a") == 1


def test_an_opening_that_failed_is_tried_again(tmp_path):
    (tmp_path / "data").write_text("in the way")
    engine = blocking.declare_engine(tmp_path / "data", [journal])
    with pytest.raises(durafold.Error):
        engine.get(journal, "a")
    assert not engine.health(timeout=60)
    (tmp_path / "data").unlink()
    assert engine.health(timeout=60) == Health(True)


def test_it_opens_again_after_a_failed_fsync(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(5, "Input/output error")

    engine = blocking.declare_engine(tmp_path, [journal])
    engine.send(journal, "a", write("one"))
    with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown):
        patch.setattr(Disk, "sync", fail)
        engine.send(journal, "a", write("two"), command_id="2")
    assert engine.send(journal, "a", write("two"), command_id="2").state.lines == ("one", "two")


def test_one_that_nothing_refers_to_is_still_closed_at_the_end(tmp_path):
    records = blocking.declare_engine(tmp_path, [journal]).subscribe()
    gc.collect()
    process_hooks.close_all()
    assert list(records) == []


def test_without_run_effects_it_only_sends(tmp_path):
    engine = blocking.declare_engine(tmp_path, [task], handlers=[finish], run_effects=False)
    engine.send(task, "a", Want())
    with pytest.raises(durafold.WaitTimeout, match="without task's handlers"):
        engine.wait(task, "a", is_done, timeout=0)


def test_portable_operations_take_it(tmp_path):
    @portable
    async def note(engine, line):
        return (await engine.send(journal, "a", write(line))).version

    async def main():
        return await note(aio.declare_engine(tmp_path, [journal]), "two")

    assert note(blocking.declare_engine(tmp_path, [journal]), "one") == 1
    assert asyncio.run(main()) == 2


def test_under_asyncio_each_loop_in_turn_runs_its_handlers(location):
    loops = []

    async def work(effect: Work, attempt):
        loops.append(asyncio.get_running_loop())
        return Finish()

    async def main(key):
        await asyncio.gather(engine.send(task, key, Want()), engine.get(task, key))
        await engine.wait(task, key, is_done, timeout=60)
        assert loops.pop() is asyncio.get_running_loop() and await engine.health(timeout=60)

    engine = aio.declare_engine(location, [task], handlers=[work])
    for key in "ab":
        with pytest.raises(UsageError, match="first use it on its event loop"):
            engine.state(task, key)
        asyncio.run(main(key))


def test_the_end_of_its_loop_is_no_failure_of_a_handler(tmp_path):
    async def work(effect: Work, attempt):
        began.set()
        await asyncio.Event().wait()

    async def straggle():
        try:
            await asyncio.Event().wait()
        finally:
            with pytest.raises(EngineClosed):
                await engine.failed()
            with pytest.raises(EngineClosed, match="its event loop is ending"):
                await engine.get(task, "a")

    async def main():
        straggler = asyncio.create_task(straggle())
        await engine.send(task, "a", Want())
        await began.wait()
        return straggler

    began, engine = asyncio.Event(), aio.declare_engine(tmp_path, [task], handlers=[work])
    assert asyncio.run(main()).cancelled()
    with blocking.open_engine(tmp_path, [task]) as other:
        assert [it.failures for it in other.pending_effects()] == [0]


def test_a_lifespan_lets_async_handlers_finish_and_can_be_entered_again(tmp_path):
    async def work(effect: Work, attempt):
        began.set()
        while (await engine.health()).problem != "the engine is closing":
            await asyncio.sleep(0.005)
        return Finish()

    async def main():
        async with engine.lifespan(None):
            await engine.send(task, "a", Want())
            await began.wait()
        assert not await engine.health()
        async with engine.lifespan(None):
            assert is_done(engine.state(task, "a"))

    began = asyncio.Event()
    engine = aio.declare_engine(tmp_path, [task], handlers=[work], close_timeout=60)
    asyncio.run(main())


DECLARED = """
import multiprocessing, threading
from durafold.blocking import declare_engine
from tests.support.programs import eventually
began = threading.Event()
def work(effect: Work, attempt):
    began.set()
    eventually(lambda: "closing" in (why := engine.health().problem) or "threads" in why)
    return Finish()
engine = declare_engine(sys.argv[1], [task, journal], handlers=[work], close_timeout=60)
def begin():
    engine.send(task, "a", Want())
    began.wait()
"""

ENDINGS = {
    "exit, ahead of earlier hooks": ("import atexit; atexit.register(os._exit, 7); begin()", 7),
    "sigterm": ("begin(); os.kill(os.getpid(), 15); engine.failed()", -signal.SIGTERM),
    "multiprocessing": ("multiprocessing.get_context('fork').Process(target=begin).start()", 0),
}


@pytest.mark.thorough
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_the_process_lets_handlers_finish(tmp_path, ending, capfd):
    code, status = ENDINGS[ending]
    with program(DECLARED + code, tmp_path) as process:
        assert process.wait() == status
    with blocking.open_engine(tmp_path, [task]) as engine:
        assert is_done(engine.state(task, "a"))
    assert capfd.readouterr().err == ""


@pytest.mark.thorough
def test_it_closes_gracefully_where_no_thread_can_start_at_exit(location, capfd):
    """As on Python 3.12."""
    code = """
import atexit, trio
def refuse(*arguments, **options):
    raise RuntimeError("can't create new thread at interpreter shutdown")
async def refuse_later(*arguments, **options):
    refuse()
begin()
atexit.register(setattr, threading.Thread, "start", refuse)
atexit.register(setattr, trio.to_thread, "run_sync", refuse_later)
"""
    with program(DECLARED + code, location) as process:
        assert process.wait() == 0
    with blocking.open_engine(location, [task]) as engine:
        assert is_done(engine.state(task, "a"))
    assert capfd.readouterr().err == ""


def test_a_programs_own_handler_of_sigterm_is_kept(tmp_path):
    def own(*arguments):
        pass

    signal.signal(signal.SIGTERM, own)
    with blocking.declare_engine(tmp_path, [journal]):
        assert signal.getsignal(signal.SIGTERM) is own


FORKS = """
import gc, threading
from durafold.blocking import declare_engine
began, may_end = threading.Event(), threading.Event()
def work(effect: Work, attempt):
    say("runs in", "parent" if os.getpid() == parent else "child")
    began.set()
    may_end.wait()
    return Finish()
parent, engine = os.getpid(), declare_engine(sys.argv[1], [task, journal], handlers=[work])
engine.send(task, "a", Want())
began.wait()
if (child := os.fork()) == 0:
    engine.send(journal, "a", write("child"))
    gc.collect()
    assert engine.health(timeout=60) and engine.find(journal, count=True).count == 1
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
engine.send(journal, "a", write("parent"))
may_end.set()
say(engine.wait(task, "a", is_done).done, engine.version(task, "a"), engine.version(journal, "a"))
"""


@pytest.mark.thorough
def test_a_forked_child_opens_its_own_and_leaves_its_parents_alone(location, capfd):
    with program(FORKS, location) as process:
        assert process.stdout.read() == "runs in parent\n('it',) 2 2\n"
        assert process.wait() == 0
    assert capfd.readouterr().err == ""


ORPHAN = """
import threading
from durafold.blocking import declare_engine
began = threading.Event()
def work(effect: Work, attempt):
    began.set()
    return Finish() if os.getpid() != parent else time.sleep(600)
parent, engine = os.getpid(), declare_engine(sys.argv[1], [task], handlers=[work])
engine.send(task, "a", Want())
began.wait()
if os.fork():
    os._exit(0)
input()
say(engine.wait(task, "a", is_done, timeout=60).done)
"""


@pytest.mark.soak
def test_a_child_takes_over_from_a_parent_that_died(location):
    with program(ORPHAN, location + ("&lease=1" if "://" in location else "")) as process:
        process.wait()
        tell(process)
        assert hear(process) == "('it',)"


def test_a_log_that_has_vanished_is_not_started_afresh(tmp_path):
    places = [tmp_path / "data"]
    engine = blocking.declare_engine(lambda: places[-1], [journal])

    def lose_it():
        engine.send(journal, "a", write("one"))
        places[-1].rename(tmp_path / "away")
        eventually(lambda: "is gone, or another" in engine.health().problem)
        for call in (engine.open, lambda: engine.send(journal, "a", write("two"))):
            with pytest.raises(durafold.LogMissing, match="put it back"):
                call()
        assert not places[-1].exists()

    lose_it()
    with blocking.open_engine(places[0], [journal]):
        assert "is gone, or another" in engine.health(timeout=60).problem
    shutil.rmtree(places[0])
    (tmp_path / "away").rename(places[0])
    assert engine.version(journal, "a") == 1
    lose_it()
    shutil.rmtree(tmp_path / "away")
    places.append(tmp_path / "other")
    lose_it()
    engine.close()
    with engine:
        assert engine.seq == 0


@pytest.mark.thorough
def test_a_forked_child_does_not_start_a_vanished_log_afresh(tmp_path):
    code = """
engine.open()
os.rename(sys.argv[1], sys.argv[1] + ".away")
if os.fork() == 0:
    say(engine.health(timeout=60).problem)
    os._exit(0)
os.wait()
"""
    with program(DECLARED + code, tmp_path / "data") as process:
        assert "is gone, or another" in hear(process)
        process.wait()
    assert not (tmp_path / "data").exists()


@pytest.mark.thorough
def test_a_handler_can_use_an_executor_as_python_exits(tmp_path):
    code = "from concurrent.futures import ThreadPoolExecutor\nbegin()"
    pooled = DECLARED.replace("Finish()", "ThreadPoolExecutor().submit(Finish).result()")
    with program(pooled + code, tmp_path) as process:
        assert process.wait() == 0
    with blocking.open_engine(tmp_path, [task]) as engine:
        assert is_done(engine.state(task, "a"))


@pytest.mark.thorough
def test_a_thread_that_outlives_the_main_one_can_use_it(tmp_path):
    code = """
def late():
    threading.main_thread().join()
    say(engine.send(journal, "a", write("late")).version)
engine.open()
threading.Thread(target=late).start()
"""
    with program(DECLARED + code, tmp_path) as process:
        assert hear(process) == "1"


def test_a_failure_that_pythons_exit_causes_is_no_attempt(tmp_path, monkeypatch, caplog):
    def work(effect: Work, attempt):
        calls.append(attempt.number)
        refusal = RuntimeError("cannot schedule new futures after interpreter shutdown")
        raise ValueError from refusal

    calls = []
    with blocking.declare_engine(tmp_path, [task], handlers=[work]) as engine:
        monkeypatch.setattr(threading, "_SHUTTING_DOWN", True)
        engine.send(task, "a", Want())
        eventually(lambda: "Python is exiting" in caplog.text)
        monkeypatch.undo()
    with blocking.open_engine(tmp_path, [task]) as other:
        assert [it.failures for it in other.pending_effects()] == [0] and calls == [1]


@pytest.mark.thorough
def test_sigterm_exports_the_spans_that_are_held(tmp_path):
    pytest.importorskip("opentelemetry.sdk", reason="OpenTelemetry's SDK is not installed")
    code = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
exporter = export.ConsoleSpanExporter()
provider.add_span_processor(export.BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
begin(); os.kill(os.getpid(), 15); engine.failed()
"""
    with program(DECLARED + code, tmp_path) as process:
        assert '"attempt task' in process.stdout.read()
        assert process.wait() == -signal.SIGTERM


def test_an_exporter_that_hangs_does_not_hold_up_the_end(monkeypatch):
    trace = pytest.importorskip("opentelemetry.trace", reason="OpenTelemetry is not installed")
    began, may_end = threading.Event(), threading.Event()
    provider = SimpleNamespace(force_flush=lambda: began.set() or may_end.wait())
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(flushing, "_FLUSH_SECONDS", 0.01)
    process_hooks._close_and_flush()
    assert began.wait(60)
    may_end.set()
