"""Timers, backoffs and long backlogs wait in the table, and come from it in their turn."""

from collections import Counter

import pytest
import trio

from durafold import AttemptFailed, Effect, Handler, Machine, Retry, Send
from durafold.blocking import open_engine
from durafold.log.table.rows import shard_number
from durafold.runtime.host import Host
from durafold.testing.disk import Drive
from tests.runtime.tickets import SMALL, held, host_on
from tests.support.hosts import EPOCH, simulated
from tests.support.machines import (
    Arm,
    Finish,
    Task,
    Want,
    Work,
    alarm,
    decide_task,
    evolve_task,
    task,
)
from tests.support.programs import eventually

KEYS = [f"k{n}" for n in range(120)]


def paging(drive, machines, handlers=(), host=None):
    host = host or host_on(drive)
    host.queue_length, host.save_every, host.poll_seconds = 4, 100, 1
    return simulated(drive, machines, handlers, host, cache_bytes=10_000)


def alarms(first=100):
    return [Send(alarm, key, Arm(first + n * 7 % 120)) for n, key in enumerate(KEYS)]


@pytest.mark.parametrize("restarts", [False, True])
async def test_timers_wait_in_the_table_and_each_fires_once_on_time(autojump_clock, restarts):
    async def check(engine):
        await trio.sleep(50)
        assert held(engine, alarm) <= 40 and len(engine.pending_effects()) == 120
        await trio.sleep(200)
        rung = engine.states(alarm)
        for it in alarms():
            assert rung[it.key].rang_at == pytest.approx([EPOCH + it.command.seconds], abs=0.01)
        assert not engine._runtime.effects.backlog.is_paging

    async with paging(drive := Drive(), [alarm]) as engine:
        await engine.send_all(alarms())
        if not restarts:
            await check(engine)
            return
    async with paging(drive, [alarm]) as engine:
        await check(engine)


@pytest.mark.parametrize("restarts", [False, True])
async def test_timers_in_the_table_keep_their_length_when_the_clock_is_set_back(
    autojump_clock, restarts
):
    host = host_on(drive := Drive())
    async with paging(drive, [alarm], host=host) as engine:
        await engine.send_all(alarms())
        await trio.sleep(10)
        host.offset = -3600
        if not restarts:
            await trio.sleep(89)
            assert len(engine.pending_effects()) == 120
            await trio.sleep(125)
            assert not engine.pending_effects()
            return
    async with paging(drive, [alarm], host=host_on(drive, offset=-3600)) as engine:
        await trio.sleep(99)
        assert len(engine.pending_effects()) == 120
        await trio.sleep(125)
        assert not engine.pending_effects()


async def test_effects_that_back_off_do_not_keep_the_others_waiting(autojump_clock):
    attempts = Counter()

    async def work(effect: Work, attempt):
        attempts[attempt.key] += 1
        if attempt.number == 1:
            raise AttemptFailed("later", retry_after=100)
        return Finish()

    async with paging(Drive(), [task], [work]) as engine:
        await engine.send_all([Send(task, key, Want()) for key in KEYS])
        await trio.sleep(50)
        assert attempts == dict.fromkeys(KEYS, 1) and held(engine, task) <= 40
        await trio.sleep(100)
        assert attempts == dict.fromkeys(KEYS, 2) and not engine.pending_effects()


async def test_a_backlog_runs_oldest_first_in_each_shard_and_is_certain(autojump_clock):
    gate, seen = trio.Event(), []

    async def work(effect: Work, attempt):
        seen.append(attempt)
        await gate.wait()
        await trio.sleep(1)
        return Finish()

    async with paging(Drive(), [task], [Handler(work, concurrency=1)]) as engine:
        keys = [key for n in range(400) if shard_number(key := f"k{n}") == 0]
        for key in keys:
            await engine.send(task, key, Want())
            await trio.sleep(0.1)
        assert len(engine._runtime.effects._board.jobs) <= 6
        gate.set()
        await trio.sleep(len(keys) + 5)
    assert [it.key for it in seen] == keys
    assert not any(it.uncertain for it in seen[1:])


class Hurry(Effect):
    name: str


def pending_both(state) -> list[Work | Hurry]:
    return [Hurry(name) if name == "hurry" else Work(name) for name in state.wanted]


async def test_one_handlers_backlog_does_not_hold_up_another_handler(autojump_clock):
    async def stuck(effect: Work, attempt):
        await trio.sleep_forever()

    async def hurry(effect: Hurry, attempt):
        return Finish("hurry")

    both = Machine("task", Task, decide_task, evolve_task, pending_both)
    async with paging(Drive(), [both], [Handler(stuck, concurrency=1), hurry]) as engine:
        await engine.send_all([Send(both, key, Want()) for key in KEYS])
        await trio.sleep(5)
        await engine.send_all([Send(both, key, Want("hurry")) for key in KEYS[::2]])
        await trio.sleep(5)
        assert Counter(it.effect for it in engine.pending_effects()) == {"Work": 120}


async def test_effects_in_the_table_run_although_states_loads_them_first(autojump_clock):
    seen = []

    async def work(effect: Work, attempt):
        seen.append(attempt)
        return Finish()

    async with simulated(drive := Drive(), [task], host=host_on(drive, save_every=10)) as engine:
        await engine.send_all([Send(task, key, Want()) for key in KEYS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("durafold.log.table.opening._FEW_INSTANCES", 10)
        async with simulated(drive, [task], [work]) as engine:
            assert (held(engine, task), len(engine.states(task))) == (0, 120)
            await trio.sleep(5)
    assert sorted(it.key for it in seen) == sorted(KEYS) and all(it.uncertain for it in seen)


async def test_effects_that_new_code_wants_are_found_in_the_table(autojump_clock):
    async def work(effect: Work, attempt):
        return Finish()

    idle = Machine("task", Task, decide_task, evolve_task)
    async with paging(drive := Drive(), [idle]) as engine:
        await engine.send_all([Send(idle, key, Want()) for key in KEYS])
    async with paging(drive, [task], [work], host_on(drive, short_log=0)) as engine:
        await trio.sleep(20)
        assert engine.states(task) == dict.fromkeys(KEYS, Task((), ("it",)))


async def test_a_backlog_goes_on_once_the_table_can_be_read_again(autojump_clock, caplog):
    def fail(call, path):
        if "/table/" in path and call == "open":
            raise OSError(5, "Input/output error")

    host = host_on(drive := Drive())
    async with paging(drive, [alarm], host=host) as engine:
        await engine.send_all(alarms(10))
        await trio.sleep(5)
        host.disk.before = fail
        await trio.sleep(60)
        host.disk.before = None
        await trio.sleep(100)
        assert [len(it.rang_at) for it in engine.states(alarm).values()] == [1] * 120
    assert caplog.text.count("some effects wait") == 1


def test_two_engines_work_through_a_backlog_with_each_effect_done_once(location, monkeypatch):
    monkeypatch.setattr(Host, "queue_length", 8)
    keys = Counter()

    def work(effect: Work, attempt):
        keys[attempt.key] += 1
        if attempt.number == 1 and attempt.key.endswith("3"):
            raise AttemptFailed("again")
        return Finish()

    options = {"handlers": [Handler(work, retry=Retry(delay=0.01), concurrency=8)], **SMALL}
    with open_engine(location, [task], **options) as one, open_engine(location, [task], **options):
        one.send_all([Send(task, f"k{n}", Want()) for n in range(400)])
        eventually(lambda: len(keys) == 400 and not one.pending_effects(), 100)
        assert list(one.states(task).values()) == [Task((), ("it",))] * 400
