"""`threads` and `around_attempt`."""

import contextlib
import logging
import sys
import threading
import types

import pytest

from durafold import Effect, Handler, Machine, Retry, Send, UsageError, blocking
from tests.support.machines import (
    Finish,
    Task,
    Want,
    Work,
    decide_task,
    evolve_task,
    is_done,
    task,
)
from tests.support.programs import eventually


class Chore(Effect):
    name: str


def pending_chore(state) -> list[Chore]:
    return [Chore(name) for name in state.wanted]


chore = Machine("chore", Task, decide_task, evolve_task, pending_chore)


class Gate:
    """Holds the attempts of both machines, and counts them."""

    def __init__(self):
        self.inside, self.most, self.lock = [], 0, threading.Lock()
        self.passes, self.chore_passes = threading.Semaphore(0), threading.Semaphore(0)

    def work(self, effect: Work, attempt):
        with self.lock:
            self.inside.append(attempt.machine)
            self.most = max(self.most, len(self.inside))
        assert (self.passes if attempt.machine == "task" else self.chore_passes).acquire(timeout=60)
        with self.lock:
            self.inside.remove(attempt.machine)
        return Finish()

    def chore(self, effect: Chore, attempt):
        return self.work(effect, attempt)


def wants(machine, count):
    return [Send(machine, str(key), Want()) for key in range(count)]


def test_no_more_attempts_run_than_there_are_threads(front, location):
    async def scenario():
        async with front.open(location, [task], handlers=[gate.work], threads=3) as engine:
            await front.call(engine.send_all(wants(task, 20)))
            await front.until(lambda: len(gate.inside) == 3)
            gate.passes.release(20)
            await front.until(lambda: not engine.pending_effects())

    gate = Gate()
    front.run(scenario)
    assert gate.most == 3


def test_a_busy_handler_leaves_another_one_thread_at_once_and_then_its_share(tmp_path):
    gate = Gate()
    handlers = [gate.work, gate.chore]
    with blocking.open_engine(tmp_path, [task, chore], handlers=handlers, threads=6) as engine:
        engine.send_all(wants(task, 40))
        eventually(lambda: len(gate.inside) == 6)
        engine.send_all(wants(chore, 40))
        eventually(lambda: gate.inside.count("chore") == 1)
        gate.passes.release(4)
        eventually(lambda: len(engine.pending_effects()) == 76)
        eventually(lambda: sorted(gate.inside) == ["chore"] * 3 + ["task"] * 3)
        gate.passes.release(36)
        gate.chore_passes.release(40)
        eventually(lambda: not engine.pending_effects())
    assert gate.most == 7


@pytest.mark.parametrize("concurrency", [12, None])
def test_a_handler_with_a_concurrency_of_its_own_gets_it(tmp_path, concurrency):
    gate = Gate()
    handler = Handler(gate.work, concurrency=concurrency)
    with blocking.open_engine(tmp_path, [task], handlers=[handler], threads=2) as engine:
        engine.send_all(wants(task, 12))
        eventually(lambda: len(gate.inside) == 12)
        gate.passes.release(12)


@pytest.mark.parametrize("child", [task, chore], ids=["same handler", "another"])
def test_attempts_that_wait_starve_nothing(location, child):
    def work(effect: Work, attempt, engine):
        if len(attempt.key) < 3:
            engine.send(child, f"{attempt.key}+", Want(), command_id="once")
            engine.wait(child, f"{attempt.key}+", is_done)
        return Finish()

    def do_chore(effect: Chore, attempt):
        return Finish()

    handlers = [work, do_chore]
    with blocking.open_engine(location, [task, chore], handlers=handlers, threads=1) as engine:
        engine.send_all(wants(task, 5))
        for key in "01234":
            engine.wait(task, key, is_done, timeout=60)


def test_the_hook_is_around_each_attempt_in_its_thread(front, tmp_path):
    seen = []

    @contextlib.contextmanager
    def around(attempt):
        if attempt.number == 1:
            raise OSError
        seen.append(("in", attempt.number, threading.get_ident()))
        try:
            yield
        finally:
            seen.append(("out", attempt.number, threading.get_ident()))

    def work(effect: Work, attempt):
        seen.append(("work", attempt.number, threading.get_ident()))
        return Finish() if attempt.number == 3 else 1 / 0

    async def scenario():
        handlers = [Handler(work, retry=Retry(delay=0))]
        async with front.open(tmp_path, [task], handlers=handlers, around_attempt=around) as engine:
            await front.call(engine.send(task, "a", Want()))
            await front.call(engine.wait(task, "a", is_done, timeout=60))

    front.run(scenario)
    assert [it[:2] for it in seen] == [(at, n) for n in (2, 3) for at in ("in", "work", "out")]
    assert len({it[1:] for it in seen}) == 2


def undecorated(attempt):
    yield


@contextlib.asynccontextmanager
async def asynchronous(attempt):
    yield


@pytest.mark.parametrize("hook", [3, lambda: None, undecorated, asynchronous])
def test_a_hook_that_could_never_work_is_refused(tmp_path, hook):
    with pytest.raises(UsageError, match="around_attempt must be a plain function"):
        blocking.declare_engine(tmp_path, [task], around_attempt=hook)


@pytest.mark.parametrize("threads", [0, 1.5, True])
def test_threads_is_a_count(tmp_path, threads):
    with pytest.raises(UsageError, match="threads must be a whole number, 1 or more"):
        blocking.declare_engine(tmp_path, [task], threads=threads)


def test_a_result_counts_even_if_djangos_connections_cant_be_closed(tmp_path, monkeypatch, caplog):
    stub = types.SimpleNamespace
    monkeypatch.setitem(sys.modules, "django.conf", stub(settings=stub(configured=True)))
    monkeypatch.setitem(sys.modules, "django.db", stub(connections=stub(close_all=lambda: 1 / 0)))
    (gate := Gate()).passes.release()
    with blocking.open_engine(tmp_path, [task], handlers=[gate.work]) as engine:
        engine.send(task, "a", Want())
        engine.wait(task, "a", is_done, timeout=60)
    assert [it.levelno for it in caplog.records if "Django" in it.message] == [logging.ERROR]
