"""The fixture `virtual_time`: real engines and handlers, on a clock that the test moves."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import trio

import durafold
from durafold import (
    Attempt,
    AttemptFailed,
    Command,
    Rate,
    Retry,
    Send,
    UsageError,
    WaitTimeout,
    aio,
    blocking,
)
from durafold.flows import Run, StepFailed, flow, step
from durafold.schedules import Cron, Declare, Schedule
from durafold.testing import VirtualTime

START = datetime(2030, 1, 1, tzinfo=UTC)
DAY = timedelta(days=1)


class Approve(Command):
    pass


@flow(receives=[Approve], retain=30 * DAY)
async def approval(run: Run, seconds: float) -> datetime:
    await run.receive(Approve, timeout=seconds)
    return run.now()


def flow_of(body, **options):
    """A flow that calls that step after a day, and gives when and how it ended."""
    work = step(name="work", **options)(body)

    @flow(steps=[work])
    async def job(run: Run) -> tuple[datetime, str]:
        await run.sleep(DAY)
        try:
            await work()
        except StepFailed as error:
            return run.now(), str(error)
        return run.now(), "done"

    return job


@pytest.mark.parametrize("seconds", [0.1, 1 / 3, 2 * 86400, 86400 * 3650 + 0.7])
def test_a_timeout_comes_at_its_time_and_no_sooner(virtual_time, tmp_path, seconds):
    with blocking.open_engine(tmp_path, [approval], handlers=approval.steps) as engine:
        engine.send(approval, "a", approval.start(seconds))
        virtual_time.advance(timedelta(seconds=seconds) - timedelta(milliseconds=1))
        assert not engine.state(approval, "a").done
        virtual_time.advance(0.001)
        assert engine.state(approval, "a").result == virtual_time.now
        assert virtual_time.now == START + timedelta(seconds=seconds)


def test_time_stands_still_while_the_test_waits(virtual_time, tmp_path):
    with blocking.open_engine(tmp_path, [approval]) as engine:
        engine.send(approval, "a", approval.start(0.001))
        with pytest.raises(WaitTimeout):
            engine.wait(approval, "a", lambda state: state.done, timeout=0.1)
        assert virtual_time.now == START


def test_time_stands_still_while_a_plain_handler_works(virtual_time, tmp_path):
    def work(attempt: Attempt) -> None:
        time.sleep(0.05)

    job = flow_of(work, timeout=0.001)
    with blocking.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        engine.send(job, "a", job.start())
        virtual_time.advance(7 * DAY)
        assert engine.state(job, "a").result == (START + DAY, "done")


def test_an_asyncio_handler_runs_on_the_loop_of_the_test(virtual_time, tmp_path):
    loops = []

    async def work(attempt: Attempt) -> None:
        await asyncio.sleep(0.02)
        loops.append(asyncio.get_running_loop())

    async def main():
        async with aio.open_engine(tmp_path, [job], handlers=job.steps) as engine:
            await engine.send(job, "a", job.start())
            with pytest.raises(UsageError, match=r"await virtual_time\.aadvance"):
                virtual_time.advance(DAY)
            await virtual_time.aadvance(7 * DAY)
            assert engine.state(job, "a").result == (START + DAY, "done")
            assert loops == [asyncio.get_running_loop()]

    job = flow_of(work)
    asyncio.run(main())


async def test_a_trio_engine_is_on_virtual_time_too(virtual_time, tmp_path):
    async def work(attempt: Attempt) -> None:
        await trio.sleep(0.02)

    job = flow_of(work)
    async with durafold.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        await engine.send(job, "a", job.start())
        await virtual_time.asettle()
        await virtual_time.aadvance(7 * DAY)
        assert engine.state(job, "a").result == (START + DAY, "done")


def test_backoffs_have_their_full_length_with_no_jitter(virtual_time, tmp_path):
    times = []

    def work(attempt: Attempt) -> None:
        times.append((virtual_time.now - START - DAY).total_seconds())
        raise AttemptFailed("down")

    job = flow_of(work, retry=Retry(attempts=5, delay=60, factor=2, max_delay=300))
    with blocking.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        engine.send(job, "a", job.start())
        virtual_time.advance(2 * DAY)
    assert times == [0, 60, 180, 420, 720]


def test_a_rate_is_kept(virtual_time, tmp_path):
    days = []

    def work(attempt: Attempt) -> None:
        days.append(virtual_time.now.day)

    job = flow_of(work, rate=Rate(2, per=DAY))
    with blocking.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        engine.send_all([Send(job, str(it), job.start()) for it in range(5)])
        virtual_time.advance(7 * DAY)
    assert days == [2, 2, 3, 3, 4]


def test_a_schedule_sends_each_slot_and_misses_those_with_no_engine(virtual_time, tmp_path):
    daily = Schedule("daily", lambda slot: Send(approval, slot.key, approval.start(0)))
    virtual_time.advance(datetime(2027, 3, 27, tzinfo=UTC))
    with blocking.open_engine(tmp_path, [daily, approval]) as engine:
        engine.send(daily, "a", Declare(Cron("0 6 * * *", "Europe/Berlin")))
        virtual_time.advance(3 * DAY)
    virtual_time.advance(3 * DAY)
    with blocking.open_engine(tmp_path, [daily, approval]) as engine:
        virtual_time.settle()
        times = sorted(it.result for it in engine.states(approval).values())
    assert [f"{it:%d %H}" for it in times] == ["27 05", "28 04", "29 04", "02 00"]


def test_retain_erases_what_has_ended(virtual_time, tmp_path):
    with blocking.open_engine(tmp_path, [approval]) as engine:
        engine.send(approval, "a", approval.start(1))
        virtual_time.advance(30 * DAY)
        assert engine.get(approval, "a")
        virtual_time.advance(61)
        assert engine.get(approval, "a") is None


def test_timers_that_wait_in_the_table_come_on_time(virtual_time, tmp_path, monkeypatch):
    monkeypatch.setattr("durafold.runtime.host.Host.queue_length", 2)
    with blocking.open_engine(tmp_path, [approval]) as engine:
        engine.send_all([Send(approval, str(it), approval.start(it)) for it in range(1, 60)])
        virtual_time.advance(DAY)
        ends = {key: (it.result - START).seconds for key, it in engine.states(approval).items()}
    assert ends == {str(it): it for it in range(1, 60)}


def test_engines_that_share_a_folder_share_the_clock(virtual_time, tmp_path):
    def work(attempt: Attempt) -> None:
        pass

    job = flow_of(work)
    with (
        blocking.open_engine(tmp_path, [job]) as web,
        blocking.open_engine(tmp_path, [job], handlers=job.steps),
        blocking.open_engine(tmp_path, [job], handlers=job.steps),
    ):
        web.send_all([Send(job, str(it), job.start()) for it in range(20)])
        virtual_time.advance(7 * DAY)
        assert [it.result for it in web.states(job).values()] == [(START + DAY, "done")] * 20


def test_time_passes_while_a_handler_waits_on_the_engine(virtual_time, tmp_path):
    def work(attempt: Attempt) -> None:
        engine.send(approval, attempt.key, approval.start(86400))
        engine.wait(approval, attempt.key, lambda state: state.done)
        time.sleep(0.02)

    job = flow_of(work)
    with blocking.open_engine(tmp_path, [job, approval], handlers=job.steps) as engine:
        engine.send_all([Send(job, str(it), job.start()) for it in range(70)])
        virtual_time.advance(7 * DAY)
        assert {it.result for it in engine.states(job).values()} == {(START + 2 * DAY, "done")}


def test_a_handler_that_hangs_is_named_and_times_out_once_it_is_let_run(virtual_time, tmp_path):
    started, released = threading.Event(), threading.Event()

    def hang(attempt: Attempt) -> None:
        started.set()
        released.wait()

    job = flow_of(hang, timeout=3600, retry=Retry(attempts=1))
    with blocking.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        engine.send(job, "a", job.start())
        virtual_time.patience = 0.05
        while not started.is_set():
            with pytest.raises(WaitTimeout):
                virtual_time.advance(DAY)
        with pytest.raises(WaitTimeout, match=r"work is still running for job 'a'.*let_run"):
            virtual_time.advance(1)
        virtual_time.patience = VirtualTime.patience
        virtual_time.let_run(*job.steps)
        virtual_time.advance(DAY)
        [effect] = engine.pending_effects(job, "a")
        assert effect.failures == 0  # A step gives up only once its thread has ended.
        released.set()
        state = engine.wait(job, "a", lambda state: state.done, timeout=60)
        assert "timed out after 3600 s" in state.result[1]


def test_an_async_handler_that_is_let_run_times_out_at_each_attempt(virtual_time, tmp_path):
    async def hang(attempt: Attempt) -> None:
        await asyncio.Event().wait()

    async def main():
        async with aio.open_engine(tmp_path, [job], handlers=job.steps) as engine:
            await engine.send(job, "a", job.start())
            await virtual_time.aadvance(7 * DAY)
            return engine.state(job, "a").result

    job = flow_of(hang, timeout=3600, retry=Retry(attempts=3, delay=0))
    virtual_time.let_run(*job.steps)
    assert asyncio.run(main())[0] == START + DAY + timedelta(hours=3)


def test_a_declared_engine_gets_an_empty_log_each_time_and_its_own_is_left_alone(tmp_path):
    engine = blocking.declare_engine(tmp_path, [approval])
    engine.send(approval, "real", approval.start(3600))
    for _ in range(2):
        with VirtualTime() as virtual_time:
            assert engine.states(approval) == {}
            engine.send(approval, "test", approval.start(3600))
            virtual_time.advance(3600)
            assert engine.state(approval, "test").done
    with engine:
        assert list(engine.states(approval)) == ["real"]


def test_an_engine_that_has_closed_with_its_loop_is_not_passed_over(virtual_time, tmp_path):
    engine = aio.declare_engine(tmp_path, [approval])
    asyncio.run(engine.send(approval, "a", approval.start(1)))
    with pytest.raises(UsageError, match="closed with its event loop"):
        virtual_time.advance(1)


def test_postgresql_is_refused_before_it_is_reached(virtual_time, tmp_path):
    url = f"postgresql:///orders?host={tmp_path}"
    with pytest.raises(UsageError, match="server's clock"), blocking.open_engine(url, [approval]):
        pass


@pytest.mark.parametrize(
    "when", [-1, START - DAY, datetime(2031, 1, 1), float("inf"), float("nan"), "1", None, True]
)
def test_a_bad_time_is_refused(virtual_time, tmp_path, when):
    with blocking.open_engine(tmp_path, [approval]), pytest.raises(UsageError):
        virtual_time.advance(when)
    assert virtual_time.now == START


def test_a_handler_can_not_move_the_time(virtual_time, tmp_path):
    def work(attempt: Attempt) -> None:
        with pytest.raises(UsageError, match="a handler can't"):
            virtual_time.advance(1)

    job = flow_of(work, retry=Retry(attempts=1))
    with blocking.open_engine(tmp_path, [job], handlers=job.steps) as engine:
        engine.send(job, "a", job.start())
        virtual_time.advance(DAY)
        assert engine.state(job, "a").result == (START + DAY, "done")


def test_virtual_time_is_entered_once(virtual_time):
    with pytest.raises(UsageError, match="already"), VirtualTime():
        pass
    with pytest.raises(UsageError, match="`with` block"):
        VirtualTime().advance(1)


@pytest.mark.thorough
def test_a_project_that_does_not_ask_for_the_fixture_imports_no_durafold(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert 'pytest_durafold' in sys.modules and 'durafold' not in sys.modules\n"
    )
    ran = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.thorough
def test_a_handler_that_outlives_its_test_can_not_reach_the_real_log(tmp_path):
    may_go_on, health = threading.Event(), Future()

    def work(attempt: Attempt) -> None:
        may_go_on.wait()
        try:
            engine.send(job, "late", job.start())
        finally:
            health.set_result(engine.health())

    job = flow_of(work)
    engine = blocking.declare_engine(tmp_path / "real", [job], handlers=job.steps, close_timeout=0)
    with VirtualTime() as virtual_time:
        virtual_time.let_run(*job.steps)
        engine.send(job, "a", job.start())
        virtual_time.advance(DAY)
    may_go_on.set()
    assert "outlived" in health.result(60).problem and not (tmp_path / "real").exists()


def test_a_thread_that_outlives_its_test_can_not_open_the_real_log(tmp_path):
    may_go_on, sent = threading.Event(), []

    def work(attempt: Attempt) -> None:
        sent.append(pool.submit(send_later))

    def send_later():
        may_go_on.wait()
        engine.send(job, "late", job.start())

    job = flow_of(work)
    engine = blocking.declare_engine(tmp_path / "real", [job], handlers=job.steps)
    with ThreadPoolExecutor(1) as pool:
        try:
            with VirtualTime() as virtual_time:
                engine.send(job, "a", job.start())
                virtual_time.advance(DAY)
        finally:
            may_go_on.set()
        with pytest.raises(durafold.EngineClosed, match="thread has outlived"):
            sent[0].result(60)
        with VirtualTime():  # The pool still serves the next test.
            pool.submit(send_later).result(60)
    assert not (tmp_path / "real").exists()


def test_an_engine_declared_without_run_effects_runs_them(virtual_time, tmp_path):
    engine = blocking.declare_engine(tmp_path, [approval], run_effects=False)
    engine.send(approval, "a", approval.start(60))
    virtual_time.advance(60)
    assert engine.state(approval, "a").done
