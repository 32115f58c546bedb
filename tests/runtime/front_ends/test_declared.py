"""Engines that are declared once, and that each process opens for itself."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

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
