"""No effect is lost when there are more of them than the engine's lists in memory hold."""

import trio

from durafold import Handler, Send
from durafold.runtime.commit import ledger
from durafold.runtime.effects import comparing, upgrading
from durafold.testing.disk import Drive, SimulatedDisk
from tests.support import orders
from tests.support.hosts import VirtualHost, simulated
from tests.support.machines import Finish, Want, Work, is_done, task

KEYS = [f"k{n}" for n in range(12)]


def calm(drive, machines, handlers=(), **options):
    host = VirtualHost(SimulatedDisk(drive))
    host.poll_seconds = 1
    return simulated(drive, machines, handlers, host, **options)


async def test_every_declined_effect_runs_once_its_pool_takes_it(autojump_clock, monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_DECLINED", 2)
    pool, ran = None, []

    async def work(effect: Work, attempt):
        ran.append(attempt.key)
        return Finish()

    async with calm(Drive(), [task], [Handler(work, pool=lambda effect: pool)]) as engine:
        await engine.send_all([Send(task, key, Want()) for key in KEYS])
        await trio.sleep(3)
        assert not ran
        pool = "house"
        for key in KEYS:
            await engine.wait(task, key, is_done, timeout=70)
    assert sorted(ran) == sorted(KEYS)


async def test_the_oldest_of_too_many_new_effects_start_as_uncertain(autojump_clock, monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_FRESH", 10)
    uncertain = {}

    async def work(effect: Work, attempt):
        uncertain[attempt.key] = attempt.uncertain
        return Finish()

    async with calm(Drive(), [task], [work]) as engine:
        await engine.send_all([Send(task, key, Want()) for key in KEYS])
        for key in KEYS:
            await engine.wait(task, key, is_done, timeout=5)
    assert uncertain == {key: key == KEYS[0] for key in KEYS}


async def test_a_rollback_takes_over_every_instance_of_the_newer_code(autojump_clock, monkeypatch):
    monkeypatch.setattr(upgrading, "_MOST_WAITING", 2)
    old, new = orders.version(), orders.version(beside=orders.Thank)
    drive, charged = Drive(), []

    async def charge(effect: orders.Charge, attempt):
        charged.append(attempt.key)
        return orders.Finish("Charge")

    async with calm(drive, [old], [charge], rollback_after=2) as engine:
        async with calm(drive, [new]) as newer:
            await newer.send_all([Send(new, key, orders.Place()) for key in KEYS])
            await trio.sleep(3)
            assert not charged
        for key in KEYS:
            await engine.wait(old, key, orders.is_charged, timeout=30)
    assert sorted(charged) == sorted(KEYS)
